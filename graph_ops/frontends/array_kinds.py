"""Tells NumPy, PyTorch, CuPy and hidet arrays apart, without importing a library that the program does not use."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from graph_ops.errors import ArgumentTypeError, type_name

_ARRAY_TYPES = (
    ("NumPy", "numpy", "ndarray"),
    ("PyTorch", "torch", "Tensor"),
    ("CuPy", "cupy", "ndarray"),
    ("hidet", "hidet", "Tensor"),
)


class ArrayStandIn:
    """What a fused function is given in place of an array. `like` is a real array of its kind, on its device."""

    like: Any

    def pooled(self, arguments: Any, arrays: Sequence[Any]) -> list[Any]:
        """Records a call of one of our functions."""
        raise NotImplementedError

    def beside(self, value: Any) -> Any:
        """A stand-in for another input of that call."""
        raise NotImplementedError

    def given(self, name: str) -> Any:
        """The real array, which is needed as the argument with this name."""
        raise NotImplementedError


def like(x: Any) -> Any:
    return x.like if isinstance(x, ArrayStandIn) else x


def given(name: str, value: Any) -> Any:
    return value.given(name) if isinstance(value, ArrayStandIn) else value


def stand_in_among(arrays: Sequence[Any]) -> ArrayStandIn | None:
    for array in arrays:
        if isinstance(array, ArrayStandIn):
            return array
    return None


def is_torch(x: object) -> bool:
    """Also what stands for a tensor while torch.fx traces."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, (torch.Tensor, torch.fx.Proxy))


def is_instance(x: object, module: str, name: str) -> bool:
    return isinstance(x, getattr(sys.modules.get(module), name, ()))


def is_cupy(x: object) -> bool:
    return is_instance(x, "cupy", "ndarray")


def is_lazy(x: object) -> bool:
    return is_instance(x, "dask.array", "Array") or is_instance(x, "zarr", "Array")


def is_labelled(x: object) -> bool:
    return is_instance(x, "xarray", "DataArray") or is_instance(x, "xarray", "Dataset")


def kind_of(x: object) -> str:
    for kind, module, name in _ARRAY_TYPES:
        if is_instance(like(x), module, name):
            return kind
    raise ArgumentTypeError(f"an input is a {type_name(x)}; it must be a NumPy, PyTorch, CuPy or hidet array")
