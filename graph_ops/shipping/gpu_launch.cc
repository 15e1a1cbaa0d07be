// Launches a built model's CUDA kernels through the driver alone, which is loaded on the first call.
#include <dlfcn.h>
#include <stdio.h>

#include <map>
#include <mutex>
#include <string>
#include <vector>

namespace {

constexpr int driver_version = 12000, major_attribute = 75, minor_attribute = 76, alignment = 16;
constexpr int portable_and_mapped = 3, relaxed_capture = 2, shared_bytes_attribute = 8, size_bits = 41;
struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  void *stream, *attributes;
  unsigned attribute_count;
};

void* driver_function(const char* name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  static const auto find = library ? (int (*)(const char*, void**, int, uint64_t, int*))dlsym(library, "cuGetProcAddress_v2") : nullptr;
  void* function = nullptr;
  return find && !find(name, &function, driver_version, 0, nullptr) ? function : nullptr;
}

// Does nothing once the call has a message, unless it is cleaning up.
template <class... Given> void invoke(Call& call, bool cleans_up, const char* name, void* function, Given... given) {
  if (call.message[0] && !cleans_up) return;
  const int status = function ? ((int (*)(Given...))function)(given...) : -1;
  if (!status || call.message[0]) return;
  const char* reason = "an unknown error";
  if (const auto describe = (int (*)(int, const char**))driver_function("cuGetErrorName"); function && describe) describe(status, &reason);
  snprintf(call.message, sizeof call.message, function ? "CUDA failed in %s with %s (%d)" : "these kernels need an NVIDIA driver for CUDA 12 or later", name, reason, status);
}
#define DRIVER_CALL(cleans_up, name, ...) \
  invoke(call, cleans_up, #name, [] { static void* const function = driver_function(#name); return function; }(), __VA_ARGS__)
#define DRIVER(...) DRIVER_CALL(false, __VA_ARGS__)
#define CLEAN_UP(...) DRIVER_CALL(true, __VA_ARGS__)

std::mutex lock;

// The stream's, or else the thread's, or else the first device's.
void* context_for(Call& call) {
  static void* primary;
  void* context = nullptr;
  DRIVER(cuInit, 0);
  if (call.stream) DRIVER(cuStreamGetCtx, call.stream, &context);
  else DRIVER(cuCtxGetCurrent, &context);
  if (context) return context;
  const std::lock_guard<std::mutex> held(lock);
  if (!primary) DRIVER(cuDevicePrimaryCtxRetain, &primary, 0);
  return primary;
}

// For the current device. Machine code runs on later minor versions of its architecture.
std::vector<void*> loaded(Call& call, const GpuKernel& kernel) {
  static std::map<std::pair<const GpuKernel*, int>, std::vector<void*>> known;
  int device = 0, major = 0, minor = 0, version = 0;
  DRIVER(cuCtxGetDevice, &device);
  const std::lock_guard<std::mutex> held(lock);
  if (const auto found = known.find({&kernel, device}); found != known.end()) return found->second;
  DRIVER(cuDeviceGetAttribute, &major, major_attribute, device);
  DRIVER(cuDeviceGetAttribute, &minor, minor_attribute, device);
  if (!call.message[0] && major * 10 + minor < kernel.images->architecture)
    snprintf(call.message, sizeof call.message, "GPU %d is sm_%d%d, and these kernels need sm_%d or later", device, major, minor, kernel.images->architecture);
  DRIVER(cuDriverGetVersion, &version);
  if (!call.message[0] && version / 1000 < kernel.cuda_version)
    snprintf(call.message, sizeof call.message, "the driver is for CUDA %d.%d, and these kernels were built with CUDA %d; update it", version / 1000, version / 10 % 100, kernel.cuda_version);
  const Image* image = kernel.images;
  while (image->architecture && (image->architecture / 10 != major || image->architecture % 10 > minor)) ++image;
  void* library = nullptr;
  std::vector<void*> functions(kernel.launches);
  DRIVER(cuLibraryLoadData, &library, image->code, nullptr, nullptr, 0u, nullptr, nullptr, 0u);
  for (int number = 0; number < kernel.launches; ++number)
    DRIVER(cuLibraryGetKernel, &functions[number], library, ("pool_" + std::to_string(number)).c_str());
  return call.message[0] ? functions : known[{&kernel, device}] = functions;
}

// Where kernels report an index out of range: pinned host memory, which they can write. See scalars.h. All threads
// share it, since the call that finds a report may be made by another.
volatile int64_t* fault_record(Call& call) {
  static int64_t* record;
  const std::lock_guard<std::mutex> held(lock);
  if (record) return record;
  int mode = relaxed_capture;  // or the driver would refuse to allocate while a graph is being captured
  DRIVER(cuThreadExchangeStreamCaptureMode, &mode);
  DRIVER(cuMemHostAlloc, &record, 2 * sizeof *record, portable_and_mapped);
  CLEAN_UP(cuThreadExchangeStreamCaptureMode, &mode);
  if (record) *record = 0;
  return record;
}

}  // namespace

// Under the CUDA provider nothing is waited for, so a later call reports a bad index. Under the CPU's, tensors are copied over and back.
const char* run_on_gpu(Call& call, const GpuKernel& kernel) {
  const int inputs = call.step->inputs, tensors = inputs + call.step->outputs;
  const int64_t* const integers = call.arguments + tensors;
  void* context = context_for(call);
  DRIVER(cuCtxPushCurrent, context);
  if (call.message[0]) return call.message;
  const std::vector<void*> functions = loaded(call, kernel);
  std::vector<int64_t> addresses(tensors + kernel.workspaces), bytes(call.bytes, call.bytes + tensors);
  bool is_aligned = true;
  for (int number = 0; number < tensors && call.is_on_gpu; ++number)
    is_aligned &= (addresses[number] = call.arguments[number]) % alignment == 0, bytes[number] = 0;
  bytes.resize(addresses.size());
  kernel.size_workspaces(integers, is_aligned, bytes.data() + tensors);
  for (size_t number = 0; number < bytes.size(); ++number) {
    if (bytes[number]) DRIVER(cuMemAllocAsync, &addresses[number], bytes[number], call.stream);
    if (bytes[number] && number < inputs) DRIVER(cuMemcpyAsync, addresses[number], call.arguments[number], bytes[number], call.stream);
  }
  volatile int64_t* fault = kernel.checks_indices ? fault_record(call) : nullptr;
  std::vector<int64_t> launch_integers(kernel.most_integers);
  Grid grid = {0, 0, 0, launch_integers.data()};
  std::vector<void*> parameters;
  for (int64_t& address : addresses) parameters.push_back(&address);
  if (kernel.checks_indices) parameters.push_back(&fault);
  for (int64_t& integer : launch_integers) parameters.push_back(&integer);
  for (int number = 0; number < kernel.launches; ++number) {
    kernel.size_grid(number, integers, is_aligned, &grid);
    if (grid.blocks > INT32_MAX) snprintf(call.message, sizeof call.message, "the input needs too many blocks; split the batch");
    const LaunchConfig config = {{(unsigned)grid.blocks, 1, 1}, {(unsigned)grid.threads, 1, 1}, (unsigned)grid.shared_bytes, call.stream};
    if (grid.shared_bytes) {
      int device = 0;
      DRIVER(cuCtxGetDevice, &device);
      DRIVER(cuKernelSetAttribute, shared_bytes_attribute, (int)grid.shared_bytes, functions[number], device);
    }
    if (grid.blocks) DRIVER(cuLaunchKernelEx, &config, functions[number], parameters.data(), nullptr);
  }
  for (int number = inputs; number < tensors; ++number)
    if (bytes[number]) DRIVER(cuMemcpyAsync, call.arguments[number], addresses[number], bytes[number], call.stream);
  for (size_t number = 0; number < bytes.size(); ++number)
    if (bytes[number] && addresses[number]) CLEAN_UP(cuMemFreeAsync, addresses[number], call.stream);
  if (!call.is_on_gpu) CLEAN_UP(cuStreamSynchronize, call.stream);
  if (fault && fault[0]) {
    snprintf(call.message, sizeof call.message, "an index or a box holds %lld, but must be finite and from 0 to %lld",
             (long long)fault[1], (long long)(fault[0] % (INT64_C(1) << size_bits)) - 1);
    fault[0] = 0;
  }
  CLEAN_UP(cuCtxPopCurrent, &context);
  return call.message[0] ? call.message : nullptr;
}
