"""The road that every Python function takes: its arguments and arrays go to the code for that kind of array."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.ma  # NumPy would import it inside a first call, where another thread might fork

from graph_ops import forks
from graph_ops.definitions.dtypes import Array, dtype_name
from graph_ops.definitions.reducers.user import recorded
from graph_ops.errors import ArgumentError, ArgumentTypeError, ToolError, one_line
from graph_ops.frontends.array_kinds import is_cupy, is_torch, kind_of, like, stand_in_among
from graph_ops.runtime.memory import Memory
from graph_ops.runtime.memory.cupy import CupyMemory
from graph_ops.runtime.memory.host import HOST
from graph_ops.runtime.memory.outputs import as_outputs
from graph_ops.runtime.prepared import Arguments, prepared

OLDEST_TORCH = "2.9"
torch_frontend: Any = None  # once `for_torch` has imported it


def importing() -> Any:
    """A context for an import, which a fork must not interrupt. torch.compile can follow an import, but not a lock."""
    return contextlib.nullcontext() if sys.modules["torch"].compiler.is_dynamo_compiling() else forks.postponed


def for_torch() -> Any:
    """The PyTorch frontend. Importing it registers our operators."""
    global torch_frontend
    if torch_frontend is None:
        try:
            with importing():
                import graph_ops.frontends.pytorch.functions
        except (ImportError, AttributeError) as error:  # it uses a few of PyTorch's private names
            raise ToolError(
                f"graph_ops cannot take the tensors of PyTorch {sys.modules['torch'].__version__}, "
                f"and needs {OLDEST_TORCH} or later: {one_line(error)}"
            ) from error
        torch_frontend = graph_ops.frontends.pytorch.functions
    return torch_frontend


def memory_of(x: Any) -> Memory:
    """The adapter for a NumPy, PyTorch or CuPy array."""
    if isinstance(x, np.ndarray):
        return HOST
    memory: Memory = for_torch().memory_of(x) if is_torch(x) else CupyMemory(x.device)
    return memory


def shared_memory(arrays: Sequence[Any], out: Any, what: str) -> Memory:
    """The adapter for inputs that must be of one kind, and carry no mask and no gradient. `what` takes them."""
    kinds = [*map(kind_of, arrays)]
    if len(set(kinds)) > 1:
        raise ArgumentTypeError(f"the inputs are of the kinds {kinds}; use one")
    if any(isinstance(array, np.ma.MaskedArray) for array in arrays):
        raise ArgumentTypeError("the input is a masked array, whose mask would be lost; pass its .filled(value)")
    if "PyTorch" in kinds:
        for_torch().refuse_gradients(what if out is None else "out=", [*arrays, *(as_outputs(out) or ())])
    return memory_of(arrays[0]) if arrays else HOST


def run(arguments: Arguments, arrays: Sequence[Any], out: Any, target: str | None, tune: bool = False) -> Any:
    """Returns the result, or a tuple if there are several."""
    x, out = arrays[0], out if out is None else as_outputs(out)
    if type(x) is np.ndarray and type(arrays[-1]) is np.ndarray:
        results = prepared(arguments, HOST, arrays, target, tune)(HOST, arrays, out)
    elif (stand_in := stand_in_among(arrays)) is not None:
        if out is not None:
            raise ArgumentError("out is given, but a fused function cannot write to an array; return the result")
        results = stand_in.pooled(arguments, arrays)
    elif is_torch(x):
        results = for_torch().run(arguments, arrays, out, target, tune)
    elif all(kind_of(array) == "hidet" for array in arrays):
        with forks.postponed:
            from graph_ops.frontends.hidet.operator import run_in_hidet
        results = run_in_hidet(arguments, arrays, out)
    else:
        # Beside a CuPy input, parameters may be NumPy arrays. The gate refuses one in any other place.
        placed = [each for each in arrays if type(each) is not np.ndarray] if is_cupy(x) else arrays
        with (memory := shared_memory(placed, out, "the call")).current():
            results = prepared(arguments, memory, arrays, target, tune)(memory, arrays, out)
    return results[0] if len(results) == 1 else tuple(results)


def as_array_like(x: Any, values: Array) -> Any:
    if kind_of(x) == "hidet":
        raise ArgumentTypeError("the input is a hidet tensor, which cannot take a tensor parameter or random samples")
    with (memory := memory_of(like(x))).current():
        return memory.from_numpy(values)


def record_for_host(
    reducer: Any, inputs: Sequence[Any], channel_axis: int | None = None, is_weighted: bool = False
) -> tuple[str, list[Array]]:
    """A user's reducer as text, and copies of its tensors as NumPy arrays."""
    text, tensors = recorded(reducer, *map(dtype_name, inputs), is_weighted=is_weighted)
    arrays = []
    for tensor in tensors:
        values = for_torch().flattened(tensor.detach(), inputs[0], channel_axis)
        # NumPy has no bfloat16 of its own, and a kernel reads that type as float32 anyway.
        arrays.append((values.float() if dtype_name(values) == "bfloat16" else values).numpy(force=True).copy())
    return text, arrays


def record(
    reducer: Any, inputs: Sequence[Any], channel_axis: int | None = None, is_weighted: bool = False
) -> tuple[str, list[Any]]:
    """A user's reducer as text, and its tensors as arrays that go with the input's kind."""
    if type(x := like(inputs[0])) is np.ndarray or is_cupy(x):
        return record_for_host(reducer, inputs, channel_axis, is_weighted)
    if is_torch(x):
        found: tuple[str, list[Any]] = for_torch().record(reducer, inputs, channel_axis, is_weighted)
        return found
    kind_of(x)
    text, arrays = record_for_host(reducer, inputs, channel_axis, is_weighted)
    return text, [as_array_like(x, array) for array in arrays]
