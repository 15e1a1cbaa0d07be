"""`fuse`: a function of arrays, compiled whole."""

from __future__ import annotations

import functools
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from graph_ops import forks
from graph_ops.definitions.chains import NUMBER_DTYPES
from graph_ops.errors import ArgumentError, ArgumentTypeError, importing_for, type_name
from graph_ops.frontends import dispatch
from graph_ops.frontends.array_kinds import ArrayStandIn, is_cupy, is_instance, is_torch
from graph_ops.frontends.fusing.explaining import explanation
from graph_ops.frontends.fusing.numpy_arrays import NumpyTrace
from graph_ops.frontends.fusing.trace import Trace, TracedArray, has_more_than_values
from graph_ops.runtime.chains import prepared_chain
from graph_ops.runtime.memory.host import HOST
from graph_ops.runtime.targets import check_target

_PLAIN = (int, float, bool, str, type(None))
_LIBRARIES = tuple(f"{os.sep}{name}{os.sep}" for name in ("graph_ops", "numpy", "torch", "xarray", "cupy", "scipy"))


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """Applies `change` to each thing inside tuples, lists and dicts."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, (tuple, list)):
        parts = [_mapped(each, change) for each in value]
        return type(value)(*parts) if hasattr(value, "_fields") else parts if type(value) is list else tuple(parts)
    if type(value) is dict:
        return {key: _mapped(each, change) for key, each in value.items()}
    return change(value)


def _is_lazy(x: Any) -> bool:
    return is_instance(x, "dask.array", "Array") or is_instance(x, "zarr", "Array")


def _with_data(value: Any, change: Callable[[Any], Any]) -> Any:
    """xarray keeps its labels and follows its own rules, around whatever array it holds."""
    if type(value) is np.ndarray or not is_instance(value, "xarray", "DataArray"):
        return change(value)
    data = change(value.data)
    return value if data is value.data else value.copy(deep=False, data=data)


def _arrays_in(arguments: Any) -> list[Any]:
    found: list[Any] = []

    def note(value: Any) -> Any:
        if type(value) is np.ndarray or is_torch(value):
            found.append(value)
        elif has_more_than_values(value) or is_instance(value, "hidet", "Tensor"):
            raise ArgumentTypeError(
                f"an argument is a {type_name(value)}; a fused function takes arrays and DataArrays"
            )
        elif isinstance(value, (np.ndarray, ArrayStandIn)) or is_cupy(value) or _is_lazy(value):
            found.append(value)
        return value

    _mapped(arguments, lambda value: _with_data(value, note))
    return found


def _for_torch() -> Any:
    with dispatch.importing():
        from graph_ops.frontends.fusing import torch_tensors
    return torch_tensors


def _at_the_users_line(error: Exception) -> Exception:
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not any(map(frame.filename.__contains__, _LIBRARIES))
    ]
    if not frames:
        return error
    return type(error)(f"{error}\n  at {frames[-1].filename}, line {frames[-1].lineno}: {frames[-1].line}")


class FusedCall:
    """One call, traced. `results` are the rows that it must compute."""

    def __init__(self, function: Callable[..., Any], arguments: Any, arrays: Sequence[Any]) -> None:
        tensors, on_gpu = [each for each in arrays if is_torch(each)], [each for each in arrays if is_cupy(each)]
        self.trace: Trace = (
            _for_torch().TorchTrace(tensors[0]) if tensors else NumpyTrace(on_gpu[0] if on_gpu else np.empty(0))
        )
        traced = tensors or on_gpu or arrays  # beside those, NumPy's arrays can only be weights

        def stand_in(value: Any) -> Any:
            return self.trace.array(_as_array(value), "an argument") if any(value is each for each in traced) else value

        positional, keywords = _mapped(arguments, lambda value: _with_data(value, stand_in))
        self._returned = function(*positional, **keywords)
        self.results: list[int] = []
        self.trace.is_open = False
        _mapped(self._returned, lambda value: _with_data(value, self._note))

    def _note(self, value: Any) -> Any:
        if isinstance(value, TracedArray) and not value.is_given and value.row not in self.results:
            self.results.append(self.trace.operand(value).row)
        return value

    def returning(self, computed: Sequence[Any]) -> Any:
        """What the function returned, with these arrays in place of the results."""

        def real(value: Any) -> Any:
            if not isinstance(value, TracedArray):
                return value
            return value.given("a result") if value.is_given else computed[self.results.index(value.row)]

        return _mapped(self._returned, lambda value: _with_data(value, real))


def _as_array(value: Any) -> Any:
    if isinstance(value, np.ndarray) or is_torch(value) or not _is_lazy(value):
        return value
    return _lazy().as_dask("an argument", value)


def _lazy() -> Any:
    with forks.postponed, importing_for("a Zarr array"):
        from graph_ops.frontends.fusing import lazy
    return lazy


def _numbers(trace: Trace) -> Iterator[Any]:
    return (
        np.array(each, dtype) for each, dtype in zip((trace.reals, trace.integers), NUMBER_DTYPES, strict=True) if each
    )


class Fused:
    """What `fuse` returns. Call it as you would the function."""

    def __init__(self, function: Callable[..., Any], target: str | None) -> None:
        self._function, self._target = function, target

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else Fused(self._function.__get__(instance), self._target)

    def __getattr__(self, name: str) -> Any:
        """torch.export and `inspect` look at a function's code and signature."""
        if name not in ("__code__", "__wrapped__", "__name__"):
            raise AttributeError(name)
        return self._function if name == "__wrapped__" else getattr(self._function, name)

    def __reduce__(self) -> Any:
        """A decorated function is pickled by its name, since that name no longer leads to the function itself."""
        name = getattr(self, "__qualname__", "")
        return (
            name
            if getattr(sys.modules[self.__module__], name, None) is self
            else (fuse, (self._function, self._target))
        )

    def __call__(self, *positional: Any, **keywords: Any) -> Any:
        arrays = _arrays_in((positional, keywords))
        if _runs_as_written(arrays):
            return self._function(*positional, **keywords)
        call = self._traced((positional, keywords), arrays)
        return call.returning(self._run(call.trace, call.results) if call.results else ())

    def _traced(self, arguments: Any, arrays: Sequence[Any]) -> FusedCall:
        try:
            return FusedCall(self._function, arguments, arrays)
        except (ArgumentError, ArgumentTypeError) as error:
            raise _at_the_users_line(error).with_traceback(error.__traceback__) from None

    def _run(self, trace: Trace, results: Sequence[int]) -> Sequence[Any]:
        if not isinstance(trace, NumpyTrace):
            found: Sequence[Any] = _for_torch().run(trace, results, self._target)
            return found
        chain, inputs = trace.chain(results), [*trace.arrays, *_numbers(trace)]
        if all(isinstance(each, np.ndarray) for each in inputs):
            return prepared_chain(chain, HOST, inputs, self._target)(HOST, inputs)  # type: ignore[no-any-return]
        if any(map(_is_lazy, inputs)):
            return _lazy().run(chain, inputs, self._target)  # type: ignore[no-any-return]
        with (memory := dispatch.memory_of(next(filter(is_cupy, inputs)))).current():
            return prepared_chain(chain, memory, inputs, self._target)(memory, inputs)  # type: ignore[no-any-return]

    def explain(self, *positional: Any, **keywords: Any) -> str:
        """What a call with these arguments would group, and where and why it would store a whole array."""
        if not (arrays := _arrays_in((positional, keywords))):
            raise ArgumentError("no argument is an array, so there is nothing to fuse")
        call = self._traced((positional, keywords), arrays)
        if not call.results:
            return "it computes nothing from its arrays"
        trace, chain = call.trace, call.trace.chain(call.results)
        if not isinstance(trace, NumpyTrace):
            return "\n".join(_for_torch().explanation(trace, chain, self._target))
        inputs = [*trace.arrays, *_numbers(trace)]
        lines = _lazy().explanation if any(map(_is_lazy, inputs)) else explanation
        return "\n".join(lines(chain, inputs, self._target))


def _runs_as_written(arrays: Sequence[Any]) -> bool:
    """Inside another fused function, its steps join that one's. An exporter wants to see each step."""
    if not arrays or any(isinstance(each, ArrayStandIn) for each in arrays):
        return True
    return any(is_torch(each) for each in arrays) and bool(_for_torch().is_exported(arrays))


def fuse(function: Callable[..., Any] | None = None, target: str | None = None) -> Any:
    """Compiles a function of arrays whole, so that its windows and elementwise steps make one pass over memory.

    It may use operators, elementwise functions, `where`, `clip`, `astype` or `to`, and the functions of graph_ops. It
    gives what it would give undecorated. The result has `.explain(*arguments)`.
    """
    check_target(target)
    if function is None:
        return functools.partial(fuse, target=target)
    if not callable(function):
        raise ArgumentTypeError(f"function is {function!r}; it must be callable")
    return functools.update_wrapper(Fused(function, target), function, updated=())
