"""Emits the parts of kernels that several rules share."""
