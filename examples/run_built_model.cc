// Runs what `graph-ops build` wrote, on an image of ones. It needs ONNX Runtime, and nothing of graph_ops.
//   g++ run_built_model.cc -I ONNXRUNTIME/include -L ONNXRUNTIME/lib -lonnxruntime -o run_built_model
//   ./run_built_model FOLDER HEIGHT WIDTH
#include <filesystem>
#include <iostream>
#include <vector>

#include "onnxruntime_cxx_api.h"

int main(int count, char** arguments) try {
  if (count != 4) throw std::invalid_argument("give a built folder, a height and a width");
  const std::filesystem::path folder = std::filesystem::absolute(arguments[1]);
  Ort::Env environment;
  Ort::SessionOptions options;
  options.RegisterCustomOpsLibrary((folder / "kernels.so").c_str());
  Ort::Session session(environment, (folder / "model.onnx").c_str(), options);

  const int64_t shape[] = {1, 3, std::stol(arguments[2]), std::stol(arguments[3])};
  std::vector<float> image(3 * shape[2] * shape[3], 1);
  const auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
  const auto input = Ort::Value::CreateTensor(memory, image.data(), image.size(), shape, 4);
  Ort::AllocatorWithDefaultOptions allocator;
  const auto input_name = session.GetInputNameAllocated(0, allocator), output_name = session.GetOutputNameAllocated(0, allocator);
  const char *inputs[] = {input_name.get()}, *outputs[] = {output_name.get()};
  const auto results = session.Run(Ort::RunOptions(), inputs, &input, 1, outputs, 1);

  std::cout << outputs[0];
  for (const int64_t size : results[0].GetTensorTypeAndShapeInfo().GetShape()) std::cout << ' ' << size;
  std::cout << ": " << results[0].GetTensorData<float>()[0] << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
