"""Tells NumPy, PyTorch, CuPy and hidet arrays apart, without importing a library that the program does not use."""

from __future__ import annotations

import sys

from graph_ops.errors import ArgumentTypeError, type_name

_ARRAY_TYPES = (
    ("NumPy", "numpy", "ndarray"),
    ("PyTorch", "torch", "Tensor"),
    ("CuPy", "cupy", "ndarray"),
    ("hidet", "hidet", "Tensor"),
)


def is_torch(x: object) -> bool:
    """Also what stands for a tensor while torch.fx traces."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, (torch.Tensor, torch.fx.Proxy))


def is_instance(x: object, module: str, name: str) -> bool:
    return isinstance(x, getattr(sys.modules.get(module), name, ()))


def is_cupy(x: object) -> bool:
    return is_instance(x, "cupy", "ndarray")


def kind_of(x: object) -> str:
    for kind, module, name in _ARRAY_TYPES:
        if is_instance(x, module, name):
            return kind
    raise ArgumentTypeError(f"an input is a {type_name(x)}; it must be a NumPy, PyTorch, CuPy or hidet array")
