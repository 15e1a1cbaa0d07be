// A built CPU kernel, and the memory that running it takes. Arguments are the tensors' addresses, then the integers.
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

constexpr int out_of_memory = 2;

typedef int RunItems(int64_t step, const int64_t* arguments, int64_t begin, int64_t end, uint8_t* scratch,
                     uint8_t* workspace, bool (*is_interrupted)());
typedef int64_t CountItems(int64_t step, const int64_t* arguments);
typedef int64_t WorkspaceBytes(const int64_t* arguments);
struct CpuKernel {
  RunItems* run;
  CountItems* items;
  WorkspaceBytes* workspace_bytes;
  int64_t steps, scratch_bytes;
};

// For one thread at a time.
struct Scratch {
  uint8_t* memory = nullptr;
  int64_t bytes = 0;
  RunItems* user = nullptr;
  bool prepare(const CpuKernel& kernel) {
    if (kernel.scratch_bytes > bytes) {
      free(memory);
      memory = (uint8_t*)aligned_alloc(64, kernel.scratch_bytes);
      bytes = memory ? kernel.scratch_bytes : 0, user = nullptr;
      if (!memory) return false;
    }
    // Spare lanes compute on whatever is here, and another kernel's NaNs or denormals would slow them.
    if (user != kernel.run && kernel.scratch_bytes) memset(memory, 0, kernel.scratch_bytes), user = kernel.run;
    return true;
  }
};

// It aligns a plain allocation itself. glibc cannot reuse a freed aligned block for another of the same size, so with
// aligned_alloc the heap would grow with each piece of a large array.
struct Workspace {
  void* const allocation;
  uint8_t* const memory;  // null if none was asked for, or none is left

  explicit Workspace(int64_t bytes)
      : allocation(bytes ? malloc(bytes + 63) : nullptr), memory((uint8_t*)(((uintptr_t)allocation + 63) & -64)) {
    constexpr int64_t huge_page = 2 << 20;
    if (memory && bytes >= 2 * huge_page)  // or faulting its pages in takes longer than the kernel
      madvise(memory + -(uintptr_t)memory % huge_page, bytes - huge_page, MADV_HUGEPAGE);
  }
  Workspace(const Workspace&) = delete;
  ~Workspace() { free(allocation); }
};
