// Registers a model's steps as custom operators, checks each call's tensors, and runs it on ONNX Runtime's threads.
#include <math.h>
#include <stdio.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <string>
#include <vector>

// Set by compile_onnx, which chooses CPU kernels and runs the other targets'.
extern "C" { __attribute__((visibility("default"))) void (*graph_ops_host)(Call*); }

namespace {

using Shape = std::vector<int64_t>;
constexpr int64_t elements_per_share = 1 << 15, most_shares = 256, most_remembered = 4096;
enum { float32 = 1, int32 = 6, int64 = 7, float16 = 10, float64 = 11, bfloat16 = 16 };
constexpr int type_bytes[] = {0, 4, 1, 1, 2, 2, 4, 8, 0, 1, 2, 8, 4, 8, 0, 0, 2};

void* const* table;
#define DEFINE(position, name, ...) \
  template <class... Given> Status* name(Given... given) { return ((Status * (*)(__VA_ARGS__)) table[position])(given...); }
API_ENTRIES(DEFINE)
#define TRY(call) if (Status* const status = call) return status

struct Operator : CustomOp {
  const Step* step;
  bool is_on_gpu;
};
const Step& step_of(const CustomOp* op) { return *static_cast<const Operator*>(op)->step; }

struct Node {
  const Operator* op;
  int64_t number;
  std::mutex lock;
  std::map<Shape, const CpuKernel*> settled;  // by sizes: the kernels that the host will not replace
};

std::string text_of(const Shape& shape) {
  std::string text = "(";
  for (const int64_t& size : shape) text += (&size == shape.data() ? "" : ", ") + std::to_string(size);
  return text + ")";
}
int64_t elements_of(const Shape& shape) {
  uint64_t count = 1;
  for (const int64_t size : shape) count *= size;
  return count;
}
Status* refuse(const std::string& text) { return CreateStatus(invalid_argument, text.c_str()); }

Status* read_input(void* context, int number, Shape& shape, void*& address) {
  void *value, *info;
  size_t rank = 0;
  TRY(KernelContext_GetInput(context, number, &value));
  if (!value) return refuse("an input is missing");
  TRY(GetTensorTypeAndShape(value, &info));
  Status* failure = GetDimensionsCount(info, &rank);
  shape.resize(rank);
  failure = failure ? failure : GetDimensions(info, shape.data(), rank);
  ReleaseTensorTypeAndShapeInfo(info);
  return failure ? failure : GetTensorMutableData(value, &address);
}

double number_at(const void* values, int type, int64_t at) {
  if (type == float64) return ((const double*)values)[at];
  if (type == float32) return ((const float*)values)[at];
  const int bits = ((const uint16_t*)values)[at], fraction = type == float16 ? 10 : 7, top = 0x7fff >> fraction;
  const int exponent = bits >> fraction & top, digits = bits % (1 << fraction) + (exponent ? 1 << fraction : 0);
  return (bits >> 15 ? -1 : 1) * (exponent == top ? INFINITY : ldexp(digits, std::max(exponent, 1) - top / 2 - fraction));
}

// For values in host memory. On a GPU the kernels check them.
Status* check_values(const Step& step, const int64_t* addresses, int64_t count, int64_t batch, int64_t outputs) {
  const void* values = (const void*)addresses[1];
  for (int64_t at = 0; step.kind == unpool && at < count; ++at) {
    const int64_t index = step.types[1] == int32 ? ((const int32_t*)values)[at] : ((const int64_t*)values)[at];
    if (index < 0 || index >= outputs)
      return refuse("indices holds " + std::to_string(index) + ", but the positions it may name are 0 to " + std::to_string(outputs - 1));
  }
  for (int64_t at = 0, least = 0; step.kind == segments && at < count; least = ((const int64_t*)values)[at++])
    if (((const int64_t*)values)[at] < least) return refuse("offsets is negative or decreases at position " + std::to_string(at));
  const int width = step.inputs == 3 ? 4 : 5;  // the batch indices are an input of their own, or start each row
  for (int64_t at = 0; step.kind == roi && at < count; ++at) {
    const int64_t box = at / width;
    if (!isfinite(number_at(values, step.types[1], at))) return refuse("box " + std::to_string(box) + " is not finite");
    const double image = width == 4 ? ((const int64_t*)addresses[2])[box] : number_at(values, step.types[1], box * width);
    if (image < 0 || image >= batch)
      return refuse("the batch index of box " + std::to_string(box) + " is out of range; it must be from 0 to " + std::to_string(batch - 1));
  }
  return nullptr;
}

Status* compute(void* kernel, void* context) {
  Node& node = *(Node*)kernel;
  const Step& step = *node.op->step;
  const int tensors = step.inputs + step.outputs;
  std::vector<Shape> shapes(step.inputs + step.takes_shape);
  Shape arguments(tensors + step.integers), bytes(tensors), described(step.shape_words);
  void* address;
  for (size_t number = 0; number < shapes.size(); ++number) {
    TRY(read_input(context, number, shapes[number], address));
    arguments[number] = (int64_t)address;
  }
  Shape given = shapes[0];
  int64_t rank = given.size();
  const char* problem = nullptr;
  if (step.kind == roi || step.kind == segments) given.push_back(shapes[1].empty() ? 0 : shapes[1][0]);
  if (step.takes_shape && elements_of(shapes.back()) != rank) problem = "output_shape must have a value for each axis";
  else if (step.takes_shape) given.insert(given.end(), (int64_t*)address, (int64_t*)address + rank);
  if (problem || (problem = step.describe(given.data(), rank, described.data(), &arguments[tensors])))
    return refuse("the input has shape " + text_of(shapes[0]) + "; " + problem);
  auto word = described.begin();
  const auto next_shape = [&] {
    const auto first = word + 1;
    return Shape(first, word = first + *word);
  };
  const Shape output = next_shape();
  for (int number = 1; number < step.inputs; ++number) {
    const Shape wanted = next_shape();
    if (shapes[number] != wanted)
      return refuse((step.kind == pool ? "an input" : step.kind == segments ? "offsets" : step.kind != roi ? "indices" : number == 1 ? "rois" : "batch_indices") + (" has shape " + text_of(shapes[number])) +
                    "; it must be " + text_of(wanted));
  }
  if (step.kind != pool && !node.op->is_on_gpu)
    TRY(check_values(step, arguments.data(), elements_of(shapes[1]), given[0], elements_of(output)));

  Call call = {given.data(), rank, node.number, arguments.data(), nullptr, node.op->is_on_gpu};
  call.step = &step, call.bytes = bytes.data(), call.context = context, call.memory = &node;
  for (int number = 0; number < tensors; ++number) {
    const int64_t elements = elements_of(number < step.inputs ? shapes[number] : output);
    bytes[number] = elements * type_bytes[step.types[number]], call.elements += elements;
    if (number < step.inputs) continue;
    void* value;
    TRY(KernelContext_GetOutput(context, number - step.inputs, output.data(), output.size(), &value));
    if (!value) return refuse("an output is missing");
    TRY(GetTensorMutableData(value, &address));
    arguments[number] = (int64_t)address;
  }
  if (call.is_on_gpu) TRY(KernelContext_GetGPUComputeStream(context, &call.stream));
  problem = elements_of(output) ? execute(call) : nullptr;
  return problem ? refuse(problem) : nullptr;
}

Operator operator_for(const Step& step, bool is_on_gpu) {
  Operator op = {{api_version}, &step, is_on_gpu};
  op.GetName = [](const CustomOp* op) { return step_of(op).name; };
  op.GetExecutionProviderType = [](const CustomOp* op) -> const char* {
    return static_cast<const Operator*>(op)->is_on_gpu ? "CUDAExecutionProvider" : "CPUExecutionProvider";
  };
  op.GetInputTypeCount = [](const CustomOp* op) -> size_t { return step_of(op).inputs + step_of(op).takes_shape; };
  op.GetOutputTypeCount = [](const CustomOp* op) -> size_t { return step_of(op).outputs; };
  op.GetInputType = [](const CustomOp* op, size_t n) -> int { return n < step_of(op).inputs ? step_of(op).types[n] : int64; };
  op.GetOutputType = [](const CustomOp* op, size_t n) { return step_of(op).types[step_of(op).inputs + n]; };
  op.GetInputCharacteristic = op.GetOutputCharacteristic = [](const CustomOp*, size_t) { return 0; };
  op.GetInputMemoryType = [](const CustomOp* op, size_t n) { return n < step_of(op).inputs ? 0 : in_cpu_memory; };
  op.CreateKernelV2 = [](const CustomOp* op, const void*, const void* info, void** kernel) -> Status* {
    int64_t number;
    TRY(KernelInfoGetAttribute_int64(info, "number", &number));
    return *kernel = new Node{static_cast<const Operator*>(op), number}, nullptr;
  };
  op.KernelDestroy = [](void* kernel) { delete (Node*)kernel; };
  op.KernelComputeV2 = compute;
  return op;
}

// Not thread-local, which would keep the library loaded for as long as any thread lives.
struct {
  std::mutex lock;
  struct Spare : std::vector<Scratch> {
    ~Spare() { for (Scratch& scratch : *this) free(scratch.memory); }
  } spare;
  Scratch take() {
    const std::lock_guard<std::mutex> held(lock);
    if (spare.empty()) return {};
    const Scratch scratch = spare.back();
    return spare.pop_back(), scratch;
  }
  void give(const Scratch& scratch) {
    const std::lock_guard<std::mutex> held(lock);
    spare.push_back(scratch);
  }
} scratches;

struct Shares {
  const CpuKernel& kernel;
  const int64_t* arguments;
  uint8_t* workspace;
  int64_t step, items, count;
  std::atomic<int> status;
};

void run_share(void* shared, size_t share) {
  Shares& shares = *(Shares*)shared;
  const int64_t begin = shares.items * share / shares.count, end = shares.items * (share + 1) / shares.count;
  Scratch scratch = scratches.take();
  const int status = scratch.prepare(shares.kernel)
                         ? shares.kernel.run(shares.step, shares.arguments, begin, end, scratch.memory, shares.workspace, nullptr)
                         : out_of_memory;
  if (status) shares.status = status;
  scratches.give(scratch);
}

}  // namespace

const char* run_on_cpu(Call& call, const CpuKernel& kernel) {
  const int64_t bytes = kernel.workspace_bytes(call.arguments);
  const Workspace workspace(bytes);
  Shares shares = {kernel, call.arguments, workspace.memory};
  shares.status = bytes && !shares.workspace ? out_of_memory : 0;
  for (; shares.step < kernel.steps && !shares.status; ++shares.step) {
    shares.items = kernel.items(shares.step, call.arguments);
    shares.count = std::min({shares.items, call.elements / elements_per_share, most_shares});
    if (shares.count <= 1) shares.count = 1, run_share(&shares, 0);
    else if (KernelContext_ParallelFor(call.context, run_share, shares.count, 0, &shares)) shares.status = out_of_memory;
  }
  return shares.status == out_of_memory ? "there is no memory for the kernel's workspace" : shares.status ? "index out of range" : nullptr;
}

const char* ask_the_host(Call& call) {
  Node& node = *(Node*)call.memory;
  const int64_t* const integers = call.arguments + call.step->inputs + call.step->outputs;
  const Shape sizes(integers + call.step->counts, integers + call.step->integers);
  std::unique_lock<std::mutex> held(node.lock);
  const auto found = node.settled.find(sizes);
  call.kernel = found == node.settled.end() ? nullptr : found->second;
  held.unlock();
  if (!call.kernel) {
    graph_ops_host(&call);
    if (!call.has_succeeded) return "graph_ops failed";
  }
  if (call.is_final) {
    const std::lock_guard<std::mutex> held(node.lock);
    if (node.settled.size() >= most_remembered) node.settled.clear();
    node.settled[sizes] = call.kernel;
  }
  return call.kernel ? run_on_cpu(call, *call.kernel) : nullptr;
}

extern "C" __attribute__((visibility("default"))) Status* RegisterCustomOps(void* options, const ApiBase* base) {
  if (!(table = base->table(api_version))) return table = base->table(1), refuse("these kernels need ONNX Runtime 1.17 or later");
  // ONNX Runtime holds both by address, for as long as any session uses them.
  static std::vector<Operator> operators;
  static void* registered;
  static std::mutex lock;
  const std::lock_guard<std::mutex> held(lock);
  if (!registered) {
    void* made;
    operators.clear();
    for (int number = 0; number < step_count; ++number)
      for (int is_on_gpu = 0; is_on_gpu <= serves_gpu; ++is_on_gpu) operators.push_back(operator_for(steps[number], is_on_gpu));
    TRY(CreateCustomOpDomain(domain, &made));
    for (const Operator& op : operators) TRY(CustomOpDomain_Add(made, &op));
    registered = made;
  }
  return AddCustomOpDomain(options, registered);
}
