"""Tells NumPy, PyTorch, CuPy and hidet arrays apart, without importing a library that the program does not use."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.ma  # NumPy would import it inside a first call, where another thread might fork

from graph_ops import forks
from graph_ops.errors import ArgumentTypeError, ToolError, one_line, type_name
from graph_ops.runtime.device_arrays import CupyMemory
from graph_ops.runtime.host_arrays import HOST
from graph_ops.runtime.memory import Memory
from graph_ops.runtime.outputs import as_outputs

OLDEST_TORCH = "2.12.1"
_ARRAY_TYPES = (
    ("NumPy", "numpy", "ndarray"),
    ("PyTorch", "torch", "Tensor"),
    ("CuPy", "cupy", "ndarray"),
    ("hidet", "hidet", "Tensor"),
)
_torch_frontend: Any = None


def is_torch(x: object) -> bool:
    """Also what stands for a tensor while torch.fx traces."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, (torch.Tensor, torch.fx.Proxy))


def importing_for_torch() -> contextlib.AbstractContextManager[object]:
    """Keeps forks out of an import, except under torch.compile, which can follow an import but not a lock."""
    return contextlib.nullcontext() if sys.modules["torch"].compiler.is_dynamo_compiling() else forks.postponed


def for_torch() -> Any:
    """The PyTorch frontend. Importing it registers our operators."""
    global _torch_frontend
    if _torch_frontend is None:
        try:
            with importing_for_torch():
                import graph_ops.pytorch.functions
        except (ImportError, AttributeError) as error:  # it uses a few of PyTorch's private names
            raise ToolError(
                f"graph_ops cannot take the tensors of PyTorch {sys.modules['torch'].__version__}, "
                f"and needs {OLDEST_TORCH} or later: {one_line(error)}"
            ) from error
        _torch_frontend = graph_ops.pytorch.functions
    return _torch_frontend


def kind_of(x: object) -> str:
    for kind, module, name in _ARRAY_TYPES:
        if isinstance(x, getattr(sys.modules.get(module), name, ())):
            return kind
    raise ArgumentTypeError(f"an input is a {type_name(x)}; it must be a NumPy, PyTorch, CuPy or hidet array")


def memory_of(x: Any) -> Memory:
    """The adapter for a NumPy, PyTorch or CuPy array."""
    if isinstance(x, np.ndarray):
        return HOST
    memory: Memory = for_torch().memory_of(x) if is_torch(x) else CupyMemory(x.device)
    return memory


def shared_memory(arrays: Sequence[Any], out: Any = None) -> Memory:
    """The adapter for inputs that must be of one kind, and carry no mask and no gradient."""
    kinds = [*map(kind_of, arrays)]
    if len(set(kinds)) > 1:
        raise ArgumentTypeError(f"the inputs are of the kinds {kinds}; use one")
    if any(isinstance(array, np.ma.MaskedArray) for array in arrays):
        raise ArgumentTypeError("the input is a masked array, whose mask would be lost; pass its .filled(value)")
    if "PyTorch" in kinds:
        for_torch().refuse_gradients([*arrays, *(as_outputs(out) or ())])
    return memory_of(arrays[0]) if arrays else HOST
