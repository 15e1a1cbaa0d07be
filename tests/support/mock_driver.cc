// A libcuda.so.1 with no GPU behind it, for the real cuda.core and cuda.bindings to call. Device memory is the host's.
// It refuses what a driver refuses, and tells a listener about everything else, which is how kernels get to run.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <algorithm>
#include <chrono>
#include <map>
#include <string>
#include <utility>
#include <vector>

namespace {

enum Status { ok, invalid_value, no_device = 100, invalid_device, invalid_image = 200, invalid_context, no_binary = 209,
              launch_failed = 719, not_supported = 801 };
struct Context { int device; bool exists; };
struct Kernel { const std::string* image; std::string name; std::map<int, int> most_shared_bytes; };
struct Launch { Kernel* kernel; int64_t blocks, threads, device, stream, shared_bytes; std::vector<int64_t> arguments; };
struct Stream { Context* context; std::vector<Launch>* captured; };
struct LaunchConfig { unsigned grid[3], block[3], shared_bytes; Stream* stream; };
struct Event { double at; };
// Gives the microseconds that the device takes, or a negative number for a fault.
typedef double (*Listener)(const char* what, const char* name, const int64_t* values, const int64_t* arguments);

constexpr int most_devices = 8;
int version = 13000, device_count = 1, architectures[most_devices] = {90};
Context contexts[most_devices];
thread_local std::vector<Context*> stack;
Listener listener;
double busy_until;  // the device's clock
std::map<std::string, void*> functions;

Context* current() { return stack.empty() ? nullptr : stack.back(); }
bool is_default(Stream* stream) { return (uintptr_t)stream <= 2; }
Context* context_of(Stream* stream) { return is_default(stream) ? current() : stream->context; }
double now() { return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now().time_since_epoch()).count(); }
double tell(const char* what, std::vector<int64_t> values = {}, const char* name = "", const int64_t* arguments = nullptr) {
  values.resize(8);
  return listener ? listener(what, name, values.data(), arguments) : 0;
}
template <class T, class V> int give(T* to, V value) { return *to = (T)value, ok; }
template <class T> T field(const std::string& image, int offset) { return *(const T*)(image.data() + offset); }
bool is_from_cuda_13(const std::string& image) { return image[8] >= 8; }  // the ELF header's ABI version
int architecture_of(const std::string& image) { return field<uint32_t>(image, 48) >> (is_from_cuda_13(image) ? 8 : 0) & 0xff; }
bool is_ptx(const std::string& image) { return image[0] != '\177'; }
bool runs_on(const std::string& image, int card) {
  if (is_ptx(image)) return atoi(image.c_str() + image.find(".target sm_") + 11) <= card;
  return architecture_of(image) / 10 == card / 10 && architecture_of(image) <= card;
}

int run(const Launch& launch, double queued) {
  const std::string& image = *launch.kernel->image;
  const std::vector<int64_t> values = {(int64_t)image.data(), (int64_t)image.size(), launch.blocks, launch.threads, launch.device, launch.stream, launch.shared_bytes};
  const double taken = tell("launch", values, launch.kernel->name.c_str(), launch.arguments.data());
  busy_until = std::max(busy_until, queued) + taken;
  return taken < 0 ? launch_failed : ok;
}
int allocate(void** address, size_t bytes) {
  if (!current()) return invalid_context;
  tell("allocate", {(int64_t)(*address = aligned_alloc(256, (bytes + 255) / 256 * 256)), (int64_t)bytes});
  return ok;
}
int release(void* address) { return tell("free", {(int64_t)address}), free(address), ok; }
std::vector<std::string> unknown;
template <int Number> int refuse() { return fprintf(stderr, "the mock driver lacks %s\n", unknown[Number].c_str()), not_supported; }
template <int... Numbers> void* refusal(std::integer_sequence<int, Numbers...>, const char* name) {
  unknown.push_back(name);
  return std::vector<void*>{(void*)refuse<Numbers>...}[std::min(unknown.size(), sizeof...(Numbers)) - 1];
}
int accept() { return ok; }

#define DRIVER(name, ...)                                         \
  int name(__VA_ARGS__);                                          \
  const bool has_##name = functions[#name] = (void*)name;         \
  int name(__VA_ARGS__)
const bool has_trivial = [] {
  for (const char* name : {"cuDevicePrimaryCtxRelease", "cuStreamDestroy", "cuEventDestroy", "cuLibraryUnload", "cuGraphDestroy",
                           "cuGraphExecDestroy", "cuMemPoolSetAttribute", "cuUserObjectCreate",
                           "cuGraphRetainUserObject", "cuUserObjectRelease", "cuUserObjectRetain", "cuGraphReleaseUserObject",
                           "cuThreadExchangeStreamCaptureMode"})
    functions[name] = (void*)accept;
  return true;
}();

DRIVER(cuInit, unsigned) { return device_count ? ok : no_device; }
DRIVER(cuDriverGetVersion, int* to) { return give(to, version); }
DRIVER(cuGetErrorName, int status, const char** to) { return give(to, status == no_device ? "CUDA_ERROR_NO_DEVICE" : "CUDA_ERROR"); }
DRIVER(cuGetErrorString, int, const char** to) { return give(to, "from the mock driver"); }
DRIVER(cuDeviceGetCount, int* to) { return give(to, device_count); }
DRIVER(cuDeviceGet, int* to, int device) { return device < device_count ? give(to, device) : invalid_device; }
DRIVER(cuDeviceGetName, char* to, int length, int device) { return snprintf(to, length, "Mock %d", architectures[device]), ok; }
DRIVER(cuDeviceGetAttribute, int* to, int attribute, int device) {
  constexpr int major = 75, minor = 76;
  return give(to, attribute == major ? architectures[device] / 10 : attribute == minor ? architectures[device] % 10 : 1);
}
DRIVER(cuDevicePrimaryCtxRetain, Context** to, int device) {
  if (!contexts[device].exists) tell("context", {device});
  contexts[device] = {device, true};
  return give(to, &contexts[device]);
}
DRIVER(cuCtxGetCurrent, Context** to) { return give(to, current()); }
DRIVER(cuCtxSetCurrent, Context* context) {
  if (!stack.empty()) stack.pop_back();
  if (context) stack.push_back(context);
  return ok;
}
DRIVER(cuCtxPushCurrent, Context* context) { return stack.push_back(context), ok; }
DRIVER(cuCtxPopCurrent, Context** to) { return stack.empty() ? invalid_context : (to && give(to, current()), stack.pop_back(), ok); }
DRIVER(cuCtxGetDevice, int* to) { return current() ? give(to, current()->device) : invalid_context; }
DRIVER(cuCtxGetStreamPriorityRange, int* least, int* greatest) { return give(least, 0), give(greatest, 0); }
DRIVER(cuStreamCreateWithPriority, Stream** to, unsigned, int) { return current() ? give(to, new Stream{current()}) : invalid_context; }
DRIVER(cuStreamCreate, Stream** to, unsigned flags) { return cuStreamCreateWithPriority(to, flags, 0); }
DRIVER(cuStreamGetCtx, Stream* stream, Context** to) { return context_of(stream) ? give(to, context_of(stream)) : invalid_context; }
DRIVER(cuStreamSynchronize, Stream* stream) { return context_of(stream) ? (tell("wait"), busy_until = 0, ok) : invalid_context; }

DRIVER(cuDeviceGetMemPool, void** to, int device) { return give(to, &contexts[device]); }
DRIVER(cuMemPoolGetAttribute, void*, int, uint64_t* to) { return give(to, 0); }
DRIVER(cuMemAllocFromPoolAsync, void** to, size_t bytes, void*, Stream* stream) {
  return !is_default(stream) && stream->captured ? not_supported : allocate(to, bytes);
}
DRIVER(cuMemAllocAsync, void** to, size_t bytes, Stream*) { return allocate(to, bytes); }
DRIVER(cuMemHostAlloc, void** to, size_t bytes, unsigned) {
  return current() ? (tell("pin", {(int64_t)(*to = aligned_alloc(256, 256)), (int64_t)bytes}), ok) : invalid_context;
}
DRIVER(cuMemFreeAsync, void* address, Stream*) { return release(address); }
DRIVER(cuMemcpyAsync, void* to, void* from, size_t bytes, Stream* stream) {
  return context_of(stream) ? (memcpy(to, from, bytes), tell("copy", {(int64_t)to, (int64_t)bytes}), ok) : invalid_context;
}

DRIVER(cuLibraryLoadData, std::string** to, const char* data) {
  if (memcmp(data, "\177ELF", 4)) return strstr(data, ".target sm_") ? give(to, new std::string(data)) : invalid_image;
  const std::string header(data, 64);
  if (is_from_cuda_13(header) && version < 13000) return invalid_image;
  const auto end = [&](int start, int entries) { return field<uint64_t>(header, start) + field<uint16_t>(header, entries) * field<uint16_t>(header, entries + 2); };
  return give(to, new std::string(data, std::max(end(32, 54), end(40, 58))));  // the later of its two tables
}
DRIVER(cuLibraryGetKernel, Kernel** to, std::string* image, const char* name) {
  return image->find(is_ptx(*image) ? std::string(".entry ") + name + '(' : std::string(".text.") + name + '\0') == std::string::npos ? invalid_value : give(to, new Kernel{image, name});
}
DRIVER(cuLaunchKernelEx, const LaunchConfig* config, Kernel* kernel, int64_t** parameters, void**) {
  const Context* context = context_of(config->stream);
  if (!context) return invalid_context;
  if (!runs_on(*kernel->image, architectures[context->device])) return no_binary;
  if (!config->grid[0] || config->block[0] > 1024) return invalid_value;
  if (config->shared_bytes > std::max(kernel->most_shared_bytes[context->device], 48 << 10)) return invalid_value;
  if (!listener) return ok;
  Launch launch = {kernel, config->grid[0], config->block[0], context->device, is_default(config->stream) ? 0 : (int64_t)config->stream, config->shared_bytes};
  const auto words_of = [&](int64_t parameter) {  // 0 past the last one
    return (int)tell("parameter", {(int64_t)kernel->image->data(), (int64_t)kernel->image->size(), parameter}, kernel->name.c_str());
  };
  for (int number = 0, words; (words = words_of(number)) > 0; ++number)
    launch.arguments.insert(launch.arguments.end(), parameters[number], parameters[number] + words);
  if (!is_default(config->stream) && config->stream->captured) return config->stream->captured->push_back(launch), ok;
  return run(launch, now());
}
DRIVER(cuLaunchKernel, Kernel* kernel, unsigned x, unsigned y, unsigned z, unsigned width, unsigned height, unsigned depth,
       unsigned shared_bytes, Stream* stream, int64_t** parameters, void**) {
  const LaunchConfig config = {{x, y, z}, {width, height, depth}, shared_bytes, stream};
  return cuLaunchKernelEx(&config, kernel, parameters, nullptr);
}
DRIVER(cuKernelSetAttribute, int attribute, int bytes, Kernel* kernel, int device) {
  constexpr int most_dynamic_shared_bytes = 8;
  const int card = architectures[device], kilobytes = card < 80 ? 64 : card == 80 ? 163 : card / 10 == 9 || card / 10 == 10 ? 227 : 99;
  return attribute != most_dynamic_shared_bytes || bytes > kilobytes << 10 ? invalid_value : give(&kernel->most_shared_bytes[device], bytes);
}

DRIVER(cuEventCreate, Event** to, unsigned) { return give(to, new Event); }
DRIVER(cuEventRecord, Event* event, Stream*) { return give(&event->at, busy_until = std::max(busy_until, now())); }
DRIVER(cuEventSynchronize, Event*) { return tell("wait"), ok; }
DRIVER(cuEventElapsedTime, float* to, Event* start, Event* stop) { return give(to, (stop->at - start->at) / 1000); }

DRIVER(cuStreamIsCapturing, Stream* stream, int* to) { return give(to, !is_default(stream) && stream->captured); }
DRIVER(cuStreamBeginCapture, Stream* stream, int) { return give(&stream->captured, new std::vector<Launch>); }
DRIVER(cuStreamGetCaptureInfo, Stream* stream, int* status, uint64_t*, void** graph) {
  return graph && give(graph, stream->captured), give(status, stream->captured != nullptr);
}
DRIVER(cuStreamEndCapture, Stream* stream, void** graph) { return give(graph, stream->captured), give(&stream->captured, nullptr); }
DRIVER(cuGraphInstantiateWithParams, void** to, void* graph, char* settings) { return memset(settings + 24, 0, 4), give(to, graph); }
DRIVER(cuGraphLaunch, std::vector<Launch>* graph, Stream*) {
  const double queued = now();
  for (const Launch& launch : *graph)
    if (const int status = run(launch, queued)) return status;
  return ok;
}

}  // namespace

extern "C" int cuGetProcAddress_v2(const char* name, void** to, int, uint64_t, int* found) {
  if (found) *found = 0;
  if (!functions.count(name)) functions[name] = refusal(std::make_integer_sequence<int, 700>(), name);
  return give(to, functions[name]);
}
extern "C" void mock_machine(int driver_version, int count, const int* given) {
  version = driver_version, device_count = count, std::copy_n(given, count, architectures);
}
extern "C" void mock_listen(Listener given) { listener = given; }
