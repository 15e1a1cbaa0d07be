"""Our kernels as operators inside ONNX Runtime: for `compile_onnx`, and as a library that stands alone."""
