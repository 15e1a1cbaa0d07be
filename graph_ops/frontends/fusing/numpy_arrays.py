"""Traces by NumPy's rules, which CuPy, Dask and xarray follow too. NumPy itself is asked for every type."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graph_ops import memo
from graph_ops.definitions.dtypes import ALL, FLOATS, dtype_name, float_info, limits, numpy_dtype, require_dtype
from graph_ops.definitions.terms.elementwise import FUNCTIONS
from graph_ops.errors import ArgumentError, ArgumentTypeError, one_line, type_name
from graph_ops.frontends import dispatch
from graph_ops.frontends.array_kinds import is_cupy, is_instance, is_torch
from graph_ops.frontends.fusing.trace import Trace, TracedArray, has_more_than_values, untraceable
from graph_ops.frontends.inputs import read_by_numpy

_WEAK = {int: 0, float: 0.0, bool: False}
_SYNONYMS = {"radians": "deg2rad", "degrees": "rad2deg", "true_divide": "divide", "expit": "sigmoid"}
# The functions that NumPy has no ufunc for, and one whose types they share.
_TYPED_AS = {"at_least": "maximum", "at_most": "minimum", "sigmoid": "exp", "erf": "exp"}
_ranges = memo.remembered(limits)


@memo.remembered
def _types(name: str, operands: tuple[Any, ...]) -> tuple[tuple[str, ...], str]:
    """An operand is a type's name, or the class of a Python number."""
    try:
        if name in ("where", "nan_to_num"):
            values = operands[1:] if name == "where" else operands[:1]
            dtype = np.result_type(
                *(numpy_dtype(each) if isinstance(each, str) else _WEAK[each] for each in values)
            ).name
            return ("bool", dtype, dtype) if name == "where" else (dtype,) * len(operands), dtype
        given = (each if each in (int, float) else numpy_dtype("bool" if each is bool else each) for each in operands)
        *dtypes, dtype = (each.name for each in getattr(np, _TYPED_AS.get(name, name)).resolve_dtypes((*given, None)))
    except TypeError as error:
        raise ArgumentTypeError(one_line(error)) from None
    require_dtype(dtype, ALL, f"the result of {name}")
    return tuple(dtypes), dtype


class NumpyTraced(TracedArray):
    __array_priority__ = 100

    @property
    def dtype(self) -> np.dtype[Any]:
        return numpy_dtype(self.type_name)

    @property
    def size(self) -> int:
        return int(math.prod(self.shape))

    @property
    def T(self) -> TracedArray:
        return self.transpose()

    def astype(self, dtype: Any, copy: bool = True) -> TracedArray:
        name = np.dtype(dtype).name
        return self if name == self.type_name and not copy else self.trace.converted(self, name)

    def copy(self) -> TracedArray:
        return self.astype(self.dtype)

    def __deepcopy__(self, _: Any = None) -> TracedArray:
        return self.copy()

    def transpose(self, *axes: Any) -> TracedArray:
        order = axes[0] if len(axes) == 1 and not isinstance(axes[0], int) else axes
        return self.with_axes([range(self.ndim)[axis] for axis in order] if order else range(self.ndim)[::-1])

    def clip(self, min: Any = None, max: Any = None) -> TracedArray:
        return _clip(self, min, max)

    def round(self, decimals: int = 0) -> TracedArray:
        if self.type_name not in FLOATS and decimals >= 0:
            return self.copy()
        if self.type_name not in FLOATS:
            raise untraceable("rounding integers to tens")
        scale, apply = 10.0 ** abs(decimals), self.trace.apply
        if decimals < 0:
            return apply("multiply", apply("rint", apply("divide", self, scale)), scale)
        return (
            apply("divide", apply("rint", apply("multiply", self, scale)), scale) if decimals else apply("rint", self)
        )

    def _elementwise(self, name: str, operands: Sequence[Any], options: dict[str, Any]) -> Any:
        name = _SYNONYMS.get(name, name)
        if any(is_instance(each, "xarray", "DataArray") for each in operands):
            return NotImplemented
        if name == "clip" and not options:
            return _clip(*operands)
        if name not in FUNCTIONS:
            raise untraceable(name)
        if options:
            raise untraceable(f"the argument {next(iter(options))} of {name}", "use its result, and astype for a type")
        return self.trace.apply(name, *operands)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if method != "__call__":
            raise untraceable(f"{ufunc.__name__}.{method}")
        return self._elementwise(ufunc.__name__, operands, options)

    def __cupy_override_elementwise_kernel__(self, kernel: Any, *operands: Any, **options: Any) -> Any:
        return self._elementwise(kernel.name.removeprefix("cupy_"), operands, options)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if function.__name__ not in _FUNCTIONS or options.get("out") is not None:
            raise untraceable(f"numpy.{function.__name__}" + " with out" * (function.__name__ in _FUNCTIONS))
        options.pop("out", None)
        return _FUNCTIONS[function.__name__](*arguments, **options)


def _trace_of(*values: Any) -> Trace:
    return next(value.trace for value in values if isinstance(value, TracedArray))


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> TracedArray:
    low, high = (first if second is None else second for first, second in ((a_min, min), (a_max, max)))
    trace = _trace_of(a, low, high)
    result = trace.operand(a)
    for name, bound, side in (("at_least", low, 0), ("at_most", high, 1)):
        dtype = getattr(result, "type_name", "bool")
        if type(bound) is int and dtype not in (*FLOATS, "bool") and (bound - _ranges(dtype)[side]) * (side - 0.5) > 0:
            bound = _ranges(dtype)[side]  # NumPy takes a bound that lies beyond the type's range
        result = result if bound is None else trace.apply(name, result, bound)
    return trace.apply("positive", result) if result is a else result


def _where(condition: Any, *values: Any) -> TracedArray:
    if len(values) != 2:
        raise untraceable("numpy.where without its two choices")
    return _trace_of(condition, *values).apply("where", condition, *values)


def _nan_to_num(x: NumpyTraced, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if not copy:
        raise untraceable("numpy.nan_to_num with copy=False")
    if x.type_name not in FLOATS:
        return x.copy()
    largest = float(float_info(x.type_name).max)
    return x.trace.apply(
        "nan_to_num", x, nan, largest if posinf is None else posinf, -largest if neginf is None else neginf
    )


def _full_like(x: NumpyTraced, fill_value: Any, dtype: Any = None) -> TracedArray:
    value = np.asarray(fill_value).astype(x.dtype if dtype is None else dtype)[()]
    return x.trace.apply("where", x.trace.apply("isnan", x), value, value)


def _with_leading_axes(x: NumpyTraced, shape: Sequence[int]) -> TracedArray:
    added = len(shape) - x.ndim
    if tuple(shape) != (*[1] * added, *x.shape):
        raise untraceable("numpy.broadcast_to", "the operators broadcast by themselves")
    return x.with_axes([*[None] * added, *range(x.ndim)])


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "where": _where,
    "clip": _clip,
    "nan_to_num": _nan_to_num,
    "round": NumpyTraced.round,
    "around": NumpyTraced.round,
    "astype": NumpyTraced.astype,
    "copy": NumpyTraced.copy,
    "transpose": lambda x, axes=None: x.transpose(axes),
    "broadcast_to": _with_leading_axes,
    "full_like": _full_like,
    "zeros_like": lambda x, dtype=None: _full_like(x, 0, dtype),
    "ones_like": lambda x, dtype=None: _full_like(x, 1, dtype),
    "shape": lambda x: x.shape,
    "ndim": lambda x: x.ndim,
    "result_type": lambda *given: np.result_type(*(x.dtype if isinstance(x, TracedArray) else x for x in given)),
}


class NumpyTrace(Trace):
    array_class = NumpyTraced

    def describe(self, operand: Any) -> Any:
        if isinstance(operand, TracedArray):
            return operand.type_name
        return dtype_name(operand) if isinstance(operand, np.generic) else type(operand)

    def types(self, name: str, operands: tuple[Any, ...]) -> tuple[tuple[str, ...], str]:
        return _types(name, operands)

    def fits(self, name: str, number: Any, dtype: str) -> bool:
        if (
            type(number) is not int
            or dtype in FLOATS
            or dtype == "bool"
            or _ranges(dtype)[0] <= number <= _ranges(dtype)[1]
        ):
            return True
        if FUNCTIONS[name].kind == "test":
            return False
        raise ArgumentError(f"the Python integer {number} is out of bounds for {dtype}")

    def lifted(self, value: Any) -> Any:
        if isinstance(value, np.generic):
            require_dtype(dtype_name(value), ALL, "a number")
            return value
        return self.beside(value)

    def beside(self, value: Any) -> TracedArray:
        if is_torch(value) or has_more_than_values(value):
            raise untraceable(f"a {type_name(value)} among NumPy's arrays", "convert it first")
        if is_instance(value, "dask.array", "Array") or is_cupy(value):
            return self.array(value)
        array = read_by_numpy("an operand", value)
        return self.array(dispatch.as_array_like(self.like, array) if is_cupy(self.like) else array)
