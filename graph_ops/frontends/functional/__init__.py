"""The Python functions, with the signatures of torch.nn.functional."""
