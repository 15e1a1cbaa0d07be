// Stands between ONNX Runtime and a library of ours, and passes its CUDA operators off as the CPU's.
#include <dlfcn.h>
#include <stdint.h>
#include <string.h>

namespace {

enum { add_operator = 27, tensor_data = 51, gpu_stream = 193, tensor_bytes = 318, entries = 319, provider_field = 3 };
void *library, *stream, *patched[entries];
void* const* real;
double (*tell)(const char*, const char*, const int64_t*, const int64_t*);
struct Base { void* const* (*table)(uint32_t); };

void* add(void* domain, const char* (**op)(void*)) {
  if (strcmp(op[provider_field](op), "CUDAExecutionProvider")) return nullptr;
  op[provider_field] = [](void*) { return "CPUExecutionProvider"; };
  return ((void* (*)(void*, void*))real[add_operator])(domain, op);
}
void* lend(void* value, void** to) {
  int64_t values[8];
  ((void* (*)(void*, void*))real[tensor_data])(value, to);
  ((void* (*)(void*, void*))real[tensor_bytes])(value, values + 1);
  return values[0] = (int64_t)*to, tell("lend", "", values, nullptr), nullptr;
}
void* stream_of(void*, void** to) { return *to = stream, nullptr; }

}  // namespace

extern "C" void mock_provider(const char* path, void* given_stream, decltype(tell) listener) {
  library = dlopen(path, RTLD_NOW), stream = given_stream, tell = listener;
}
extern "C" void* RegisterCustomOps(void* options, const Base* base) {
  memcpy(patched, real = base->table(23), sizeof patched);
  patched[add_operator] = (void*)add, patched[tensor_data] = (void*)lend, patched[gpu_stream] = (void*)stream_of;
  const Base own = {[](uint32_t) -> void* const* { return patched; }};
  return ((void* (*)(void*, const Base*))dlsym(library, "RegisterCustomOps"))(options, &own);
}
