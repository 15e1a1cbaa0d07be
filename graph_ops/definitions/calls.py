"""Turns torch.nn.functional's arguments into windows and reducers, checking each."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from graph_ops.definitions.outcomes import Counting
from graph_ops.definitions.pools import Pool
from graph_ops.definitions.recording import reducer_from
from graph_ops.definitions.reducers import Average, Extreme, IndexedExtreme, Norm, Reducer
from graph_ops.definitions.specs import Problem
from graph_ops.definitions.windows import (
    MAX_ELEMENTS,
    AdaptiveWindow,
    Padding,
    SlidingWindow,
    Window,
    check_range,
    check_rank,
    is_symbolic,
)
from graph_ops.errors import ArgumentError, ArgumentTypeError


class Call(NamedTuple):
    """A pooling function's arguments as given."""

    kind: str  # "max", "min", "avg", "lp" or "user"
    rank: int
    channels_last: bool
    size: Any  # the kernel's, or the output's if adaptive
    adaptive: bool = False
    stride: Any = None
    padding: Any = 0
    dilation: Any = 1
    ceil_mode: bool = False
    indices: bool = False
    count_include_pad: bool = False
    parameter: Any = None  # divisor_override, norm_type or the text of a user's reducer

    @property
    def channel_axis(self) -> int:
        """Counted from the end."""
        return -1 if self.channels_last else -1 - self.rank

    def window_key(self) -> tuple[Any, ...]:
        """Equal only for calls that are checked alike: 2.0 equals 2, but is not a valid size."""
        _, rank, last, size, adaptive, stride, padding, dilation, ceil, _, _, _ = self
        return (
            *(rank, last, adaptive, ceil),
            size if type(size) is int else exact(size),
            stride if stride is None or type(stride) is int else exact(stride),
            padding if type(padding) is int else exact(padding),
            dilation if type(dilation) is int else exact(dilation),
        )

    def key(self) -> tuple[Any, ...]:
        parameter = None if self.parameter is None else exact(self.parameter)
        return self.window_key(), self.kind, self.indices, self.count_include_pad, parameter


def exact(value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        return tuple([item if type(item) is int else exact(item) for item in value])
    return exact(value.tolist()) if isinstance(value, np.ndarray) else (type(value), value)


def is_integer(value: object) -> bool:
    """torch's symbolic integers count. Tensors do not: they can change after a plan is remembered."""
    if isinstance(value, (int, numbers.Integral)):
        return not isinstance(value, bool)
    return hasattr(value, "__index__") and not hasattr(value, "shape")


def _is_symbol(value: object) -> bool:
    """torch.compile shows its symbols as ints."""
    return type(value) is int or not isinstance(value, numbers.Integral)


def per_axis(name: str, value: Any, rank: int) -> list[Any]:
    value = value.tolist() if isinstance(value, np.ndarray) else value
    values = list(value) if isinstance(value, list | tuple) else [value]
    if len(values) not in (1, rank):
        raise ArgumentError(f"{name} is {value!r}; it must have one value, or {rank} (one for each axis)")
    return values * (rank // len(values))


def integers(name: str, value: Any, rank: int, lowest: int = 1, keeps_symbols: bool = False) -> tuple[int, ...]:
    values = per_axis(name, value, rank)
    if not all(is_integer(item) for item in values):
        raise ArgumentTypeError(f"{name} is {value!r}; it must be an integer or a sequence of integers")
    whole = tuple(item if keeps_symbols and _is_symbol(item) else int(item) for item in values)
    check_range(name, whole, lowest)
    return whole


def paddings(value: Any, rank: int) -> tuple[Padding, ...]:
    if isinstance(value, str):
        if value not in ("same", "valid"):
            raise ArgumentError(f"padding is {value!r}; the names it takes are 'same' and 'valid'")
        return ("same_upper" if value == "same" else (0, 0),) * rank
    if rank == 1 and isinstance(value, list | tuple) and len(value) == 2:
        value = [value]
    pairs = [integers("padding", item, 2, lowest=0) for item in per_axis("padding", value, rank)]
    return tuple((begin, end) for begin, end in pairs)


def sliding_window(
    rank: int, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> SlidingWindow:
    check_rank(rank)
    kernel = integers("kernel_size", kernel_size, rank)
    defaulted = stride is None or (isinstance(stride, list | tuple) and len(stride) == 0)
    strides = kernel if defaulted else integers("stride", stride, rank)
    return SlidingWindow(
        kernel, strides, integers("dilation", dilation, rank), paddings(padding, rank), bool(ceil_mode)
    )


def window_of(call: Call) -> Window:
    if not call.adaptive:
        return sliding_window(call.rank, call.size, call.stride, call.padding, call.dilation, call.ceil_mode)
    check_rank(call.rank)
    sizes = per_axis("output_size", call.size, call.rank)
    return AdaptiveWindow(
        tuple(None if size is None else integers("output_size", size, 1, 0, True)[0] for size in sizes)
    )


def checked_divisor(value: Any) -> int | None:
    if value is not None and not is_integer(value):
        raise ArgumentTypeError(f"divisor_override is {value!r}; it must be an integer or None")
    if value is not None and not 0 < abs(value) < 2**63:
        raise ArgumentError(f"divisor_override is {value}; it must be a 64-bit integer other than zero")
    return None if value is None else int(value)


def checked_norm(value: Any) -> float:
    if not isinstance(value, numbers.Real):
        raise ArgumentTypeError(f"norm_type is {value!r}; it must be a number")
    if value == 0 or math.isnan(value):
        raise ArgumentError(f"norm_type is {value}; it must be a number other than zero")
    return float(value)


def pool_from(
    kind: str, window: Window, channels_last: bool, index_dtype: str, count_padding: bool, parameter: Any
) -> Pool:
    """`index_dtype` is empty for no indices."""
    reducer: Reducer
    if kind in ("max", "min"):
        reducer = (IndexedExtreme if index_dtype else Extreme)(kind == "max")
    elif kind == "avg":
        reducer = Average(count_padding, checked_divisor(parameter))
    elif kind == "lp":
        p = checked_norm(parameter)
        if math.isinf(p):
            return Pool(window, Extreme(p > 0), channels_last, absolute=True)
        assert isinstance(window, SlidingWindow)
        reducer = Norm(p, math.prod(window.kernel))
    else:
        reducer = parameter
    return Pool(window, reducer, channels_last, index_dtype=index_dtype or "int64")


def reducer_over(window: Window, text: str, dtype: str) -> Reducer:
    """A recorded reducer, with types that hold the state of any of this window's outputs."""
    taps = math.prod(window.kernel) if isinstance(window, SlidingWindow) else MAX_ELEMENTS
    return reducer_from(text, dtype, Counting(taps))


def problem_of(call: Call, shape: Sequence[int], dtype: str) -> Problem:
    parameter = reducer_over(window_of(call), call.parameter, dtype) if call.kind == "user" else call.parameter
    return pool_of(call._replace(parameter=parameter)).problem(shape, dtype)


def pool_of(call: Call) -> Pool:
    flags = bool(call.channels_last), "int64" if call.indices else "", bool(call.count_include_pad)
    return pool_from(call.kind, window_of(call), *flags, call.parameter)


def fractional_sizes(sizes: Sequence[int], output_size: Any, output_ratio: Any) -> tuple[int, ...]:
    if output_size is not None:
        return integers("output_size", output_size, len(sizes), keeps_symbols=True)
    ratios = per_axis("output_ratio", output_ratio, len(sizes))
    if not all(isinstance(ratio, numbers.Real) and 0 < float(ratio) <= 1 for ratio in ratios):
        raise ArgumentError(f"output_ratio is {output_ratio!r}; give output_size, or ratios above 0 and up to 1")
    return tuple(int(size * ratio) for size, ratio in zip(sizes, ratios, strict=True))


def unpooled_sizes(window: SlidingWindow, sizes: Sequence[int], output_size: Any) -> tuple[int, ...]:
    """The default size, or the one asked for if pooling it would give the input's."""
    if any(isinstance(padding, str) for padding in window.padding):
        raise ArgumentError("padding is 'same', which unpooling cannot invert; give the pads as numbers")
    default = window.unpooled_sizes(sizes)
    if output_size is not None:
        if not isinstance(output_size, list | tuple) or len(output_size) not in (window.rank, window.rank + 2):
            raise ArgumentError(
                f"output_size is {output_size!r}; it must have {window.rank} or {window.rank + 2} values"
            )
        asked = list(output_size[-window.rank :])
        if any(isinstance(size, str | float) or size is None for size in asked):
            raise ArgumentTypeError(f"output_size is {output_size!r}; it must hold integers")
        if any(
            not is_symbolic(a - d) and abs(a - d) >= stride
            for a, d, stride in zip(asked, default, window.stride, strict=True)
        ):
            raise ArgumentError(f"output_size is {asked}; it must be less than a stride {window.stride} from {default}")
        default = asked
    if any(not is_symbolic(size) and size < 1 for size in default):
        raise ArgumentError(f"the output's spatial shape would be {tuple(default)}; each size must be above 0")
    return tuple(default)
