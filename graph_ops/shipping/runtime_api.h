// The part of ONNX Runtime's C interface that we use. Its table of functions only grows, so positions are stable.
#include <stddef.h>
#include <stdint.h>

constexpr uint32_t api_version = 17;  // ONNX Runtime 1.17
constexpr int invalid_argument = 2, in_cpu_memory = -2;
struct Status;
struct ApiBase {
  void* const* (*table)(uint32_t version);
};

#define API_ENTRIES(entry)                                                                 \
  entry(0, CreateStatus, int, const char*)                                                 \
  entry(26, CreateCustomOpDomain, const char*, void**)                                     \
  entry(27, CustomOpDomain_Add, void*, const void*)                                        \
  entry(28, AddCustomOpDomain, void*, void*)                                               \
  entry(51, GetTensorMutableData, void*, void**)                                           \
  entry(61, GetDimensionsCount, void*, size_t*)                                            \
  entry(62, GetDimensions, void*, int64_t*, size_t)                                        \
  entry(65, GetTensorTypeAndShape, void*, void**)                                          \
  entry(86, KernelInfoGetAttribute_int64, const void*, const char*, int64_t*)              \
  entry(90, KernelContext_GetInput, void*, size_t, void**)                                 \
  entry(91, KernelContext_GetOutput, void*, size_t, const int64_t*, size_t, void**)        \
  entry(99, ReleaseTensorTypeAndShapeInfo, void*)                                          \
  entry(193, KernelContext_GetGPUComputeStream, void*, void**)                             \
  entry(274, KernelContext_ParallelFor, void*, void (*)(void*, size_t), size_t, size_t, void*)

struct CustomOp {
  uint32_t version;
  void* CreateKernel;
  const char* (*GetName)(const CustomOp*);
  const char* (*GetExecutionProviderType)(const CustomOp*);
  int (*GetInputType)(const CustomOp*, size_t);
  size_t (*GetInputTypeCount)(const CustomOp*);
  int (*GetOutputType)(const CustomOp*, size_t);
  size_t (*GetOutputTypeCount)(const CustomOp*);
  void* KernelCompute;
  void (*KernelDestroy)(void*);
  int (*GetInputCharacteristic)(const CustomOp*, size_t);
  int (*GetOutputCharacteristic)(const CustomOp*, size_t);
  int (*GetInputMemoryType)(const CustomOp*, size_t);
  void* variadic[4];
  Status* (*CreateKernelV2)(const CustomOp*, const void* api, const void* info, void** kernel);
  Status* (*KernelComputeV2)(void* kernel, void* context);
  void* later[3];
};
