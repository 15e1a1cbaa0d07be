"""Our functions on torch tensors: torch.library operators, their gradients, and ONNX export."""
