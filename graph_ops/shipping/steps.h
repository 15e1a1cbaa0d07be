// What is shared by the operator and the code that is generated for one model.
#pragma GCC visibility push(hidden)

enum Kind { pool, unpool, roi, segments };

// A descriptor, as graph_ops/graph/descriptors.py defines it.
struct Step {
  const char* name;
  Kind kind;
  int inputs, outputs, takes_shape, counts, integers, shape_words;
  const int* types;  // ONNX's numbers, for the kernel's inputs and then its outputs
  const char* (*describe)(const int64_t* given, int64_t rank, int64_t* shapes, int64_t* integers);
};

struct Call {
  const int64_t* given;
  int64_t rank, node;  // the node's number in its model
  int64_t* arguments;  // addresses, then integers
  void* stream;
  int64_t is_on_gpu;
  const CpuKernel* kernel;  // graph_ops fills in these three
  int64_t is_final, has_succeeded;
  const Step* step;
  const int64_t* bytes;  // of each tensor
  int64_t elements;      // of them all
  void *context, *memory;
  char message[200];
};

struct Image {
  int architecture;  // 0: PTX, which the driver compiles
  const char* code;
};
struct Grid {
  int64_t blocks, threads, shared_bytes;
  int64_t* integers;  // room for the kernel's `most_integers`
};
struct GpuKernel {
  const Image* images;
  int cuda_version;  // the major version that built them, which the driver must have
  bool checks_indices;  // then each launch takes a fault record after the workspaces
  int workspaces, launches, most_integers;
  void (*size_workspaces)(const int64_t* integers, bool is_aligned, int64_t* bytes);
  void (*size_grid)(int launch, const int64_t* integers, bool is_aligned, Grid* grid);
};

// Generated. Each function here returns what went wrong, or null.
extern const char domain[];
extern const Step steps[];
extern const int step_count;
extern const bool serves_gpu;
const char* execute(Call& call);

// The three ways to run a call: on the CPU, on a GPU, or by asking graph_ops.
const char* ask_the_host(Call& call);
const char* run_on_cpu(Call& call, const CpuKernel& kernel);
const char* run_on_gpu(Call& call, const GpuKernel& kernel);

#pragma GCC visibility pop
