"""Translates the arguments of torch.nn.functional's pooling into requests, and checks each of them."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from graph_ops.definitions.dtypes import dtype_name
from graph_ops.definitions.reducers.user import check_parameter
from graph_ops.definitions.requests import Reduction, Request
from graph_ops.definitions.windows import AxisWindow, Shape, check_rank, into_bins, is_symbolic, layer_window
from graph_ops.errors import ArgumentError, ArgumentTypeError
from graph_ops.frontends.array_kinds import is_torch
from graph_ops.frontends.checks import as_python, exact, integers, is_integer, per_axis
from graph_ops.frontends.options import NO_OPTIONS, StatisticOptions
from graph_ops.frontends.taps import TapArguments


def spatial_shape(shape: Sequence[Any], rank: int, channels_last: bool = False) -> Shape:
    if len(shape) not in (rank + 1, rank + 2):
        raise ArgumentError(
            f"the input has shape {tuple(shape)}; {rank}-D pooling takes {rank + 2} axes, or {rank + 1} unbatched"
        )
    return tuple(shape[len(shape) - channels_last - rank : len(shape) - channels_last])


def _memory_order(x: Any, rank: int, channels_last: bool) -> tuple[int, ...]:
    """The channels go last if PyTorch would call the tensor channels-last, so that the result is one too.

    Its test is that the strides grow from the channels, through the spatial axes from the last, to the batch.
    """
    if channels_last or not is_torch(x) or rank > 3 or x.dim() != rank + 2 or x.stride(1) == 0:
        return ()
    least = x.stride(1)
    for axis in (1, *range(rank + 1, 1, -1), 0):
        if x.shape[axis] == 0 or x.stride(axis) < least or (axis == 0 and least == x.stride(1)):
            return ()
        least = x.stride(axis) * x.shape[axis]
    return (*range(1, rank + 1), 0)


def sliding_axes(
    rank: int, kernel_size: Any, stride: Any, padding: Any, dilation: Any = 1, ceil_mode: bool = False
) -> list[AxisWindow]:
    check_rank(rank)
    kernel, fit = integers("kernel_size", kernel_size, rank), "ceil" if ceil_mode else "floor"
    is_default = stride is None or (isinstance(stride, (list, tuple)) and len(stride) == 0)
    strides, dilations = (
        kernel if is_default else integers("stride", stride, rank),
        integers("dilation", dilation, rank),
    )
    if isinstance(padding, str):
        if padding not in ("same", "valid"):
            raise ArgumentError(f"padding is {padding!r}; the names it takes are 'same' and 'valid'")
        fit, padding = "same_upper" if padding == "same" else fit, 0
    if rank == 1 and isinstance(padding, (list, tuple)) and len(padding) == 2:
        padding = [padding]
    pads = [integers("padding", item, 2, lowest=0) for item in per_axis("padding", padding, rank)]
    return [AxisWindow(kernel[n], strides[n], dilations[n], pads[n][0], pads[n][1], 0, fit) for n in range(rank)]


def _adaptive_axes(rank: int, output_size: Any) -> list[AxisWindow]:
    check_rank(rank)
    sizes = per_axis("output_size", output_size, rank)
    return [AxisWindow() if size is None else into_bins(integers("output_size", size, 1, 0, True)[0]) for size in sizes]


def _divisor(value: Any) -> int | None:
    if value is not None and not is_integer(value):
        raise ArgumentTypeError(f"divisor_override is {value!r}; it must be an integer or None")
    if value is not None and not 0 < abs(value) < 2**63:
        raise ArgumentError(f"divisor_override is {value}; it must be a 64-bit integer other than zero")
    return None if value is None else int(value)


def _norm(value: Any) -> float:
    if not isinstance(value, numbers.Real):
        raise ArgumentTypeError(f"norm_type is {value!r}; it must be a number")
    if value == 0 or math.isnan(value):
        raise ArgumentError(f"norm_type is {value}; it must be a number other than zero")
    return float(value)


class PoolArguments(NamedTuple):
    name: str  # of the statistic, or empty for a user's reducer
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
    argument: Any = None  # divisor_override, norm_type, or the recorded text of a user's reducer
    taps: TapArguments | None = None
    mode: str = ""  # if given, the padding is a border in this mode
    options: StatisticOptions = NO_OPTIONS
    prefers_planar: bool = False

    def key(self) -> tuple[Any, ...]:
        size, stride, padding, dilation, argument = self.size, self.stride, self.padding, self.dilation, self.argument
        return (
            self.name, self.rank, self.adaptive, self.taps, self.mode, self.options, self.prefers_planar,
            not self.channels_last, not self.ceil_mode, not self.indices, not self.count_include_pad,
            size if type(size) is int else exact(size),
            stride if stride is None or type(stride) is int else exact(stride),
            padding if type(padding) is int else exact(padding),
            dilation if type(dilation) is int else exact(dilation),
            argument if argument is None or type(argument) is str else exact(argument),
        )  # fmt: skip

    @property
    def channel_axis(self) -> int:
        """Counted from the end."""
        return -1 if self.channels_last else -1 - self.rank

    def _reduction(self, others: Sequence[Any]) -> Reduction:
        if self.name == "avg_pool":
            return Reduction(self.name, "", _divisor(as_python(self.argument)), bool(self.count_include_pad))
        if self.name == "lp_pool":
            return Reduction(self.name, "", _norm(self.argument))
        return self.options.added_to(
            Reduction(self.name, self.argument or "", index_dtype="int64" if self.indices else ""),
            [dtype_name(x) for x in others],
        )

    def request(self, arrays: Sequence[Any]) -> Request:
        x, rank, last = arrays[0], self.rank, bool(self.channels_last)
        if self.adaptive:
            axes = _adaptive_axes(rank, self.size)
        else:
            axes = sliding_axes(rank, self.size, self.stride, self.padding, self.dilation, self.ceil_mode)
        reduction, inputs = (
            self._reduction(arrays[1 : self.options.inputs]),
            self.options.inputs + self.options.has_where,
        )
        spatial_shape(x.shape, rank, last)
        for parameter in arrays[inputs : len(arrays) - (self.taps.arrays if self.taps else 0)]:
            check_parameter(parameter, x.shape, self.channel_axis)
        if self.mode:
            axes = [axis._replace(begin=0, end=0, border=(axis.begin, axis.end), mode=self.mode) for axis in axes]
        window, dimensions = layer_window(axes, last), [number + (not last) for number in range(rank)]
        window = self.taps.with_footprint(window, dimensions) if self.taps else window
        request = Request(
            window, reduction, len(arrays) - inputs, _memory_order(x, rank, last), prefers_planar=self.prefers_planar
        )
        return self.taps.with_weights(request, dimensions, dtype_name(x)) if self.taps else request


class UnpoolArguments(NamedTuple):
    rank: int
    channels_last: bool
    kernel_size: Any
    stride: Any
    padding: Any
    output_size: Any

    def key(self) -> tuple[Any, ...]:
        return "unpool", exact(self)

    def axes(self) -> list[AxisWindow]:
        """The windows of the pool that is undone."""
        axes = sliding_axes(self.rank, self.kernel_size, self.stride, self.padding)
        if axes[0].has_automatic_padding:
            raise ArgumentError("padding is 'same', which unpooling cannot invert; give the pads as numbers")
        return axes

    def sizes(self, shape: Sequence[Any]) -> list[Any]:
        """The default output size, or the one that is asked for if pooling it would give the input's."""
        axes, rank, asked = self.axes(), self.rank, self.output_size
        spatial = spatial_shape(shape, rank, bool(self.channels_last))
        sizes = default = [axis.unpooled_size(size) for axis, size in zip(axes, spatial, strict=True)]
        if asked is not None:
            if not isinstance(asked, (list, tuple)) or len(asked) not in (rank, rank + 2):
                raise ArgumentError(f"output_size is {asked!r}; it must have {rank} or {rank + 2} values")
            sizes = [
                as_python(n) for n in (asked if len(asked) == rank else spatial_shape(asked, rank, self.channels_last))
            ]
            if any(size is None or isinstance(size, (str, float)) for size in sizes):
                raise ArgumentTypeError(f"output_size is {asked!r}; it must hold integers")
            gaps, strides = [a - b for a, b in zip(sizes, default, strict=True)], tuple(axis.stride for axis in axes)
            if any(not is_symbolic(gap) and abs(gap) >= stride for gap, stride in zip(gaps, strides, strict=True)):
                raise ArgumentError(f"output_size is {sizes}; it must be less than a stride {strides} from {default}")
        if any(not is_symbolic(size) and size < 1 for size in sizes):
            raise ArgumentError(f"the output's spatial shape would be {tuple(sizes)}; each size must be above 0")
        return [size.item() if isinstance(size, np.generic) or is_torch(size) else size for size in sizes]

    def request(self, arrays: Sequence[Any]) -> Request:
        (x, indices), last = arrays, bool(self.channels_last)
        window = layer_window([into_bins(size) for size in self.sizes(x.shape)], last)
        if is_torch(x) and indices.shape != x.shape:  # a traced call has no problem yet, which would check this
            raise ArgumentError(f"indices has shape {tuple(indices.shape)}, but the input has shape {tuple(x.shape)}")
        return Request(window, Reduction("unpool"), 0, _memory_order(x, self.rank, last) if self.rank < 3 else ())


class FractionalArguments(NamedTuple):
    rank: int
    kernel_size: Any
    output_size: Any
    output_ratio: Any

    def key(self) -> tuple[Any, ...]:
        return "fractional_max", exact(self)

    def _sizes(self, spatial: Shape) -> Sequence[int]:
        if self.output_size is not None:
            return integers("output_size", self.output_size, self.rank, keeps_symbols=True)
        ratios = per_axis("output_ratio", self.output_ratio, self.rank)
        if not all(isinstance(ratio, numbers.Real) and 0 < float(ratio) <= 1 for ratio in ratios):
            raise ArgumentError(
                f"output_ratio is {self.output_ratio!r}; give output_size, or ratios above 0 and up to 1"
            )
        return [int(size * ratio) for size, ratio in zip(spatial, ratios, strict=True)]

    def request(self, arrays: Sequence[Any]) -> Request:
        kernel, sizes = (
            integers("kernel_size", self.kernel_size, self.rank),
            self._sizes(spatial_shape(arrays[0].shape, self.rank)),
        )
        axes = [AxisWindow(k, bins=size, fit="bins") for k, size in zip(kernel, sizes, strict=True)]
        return Request(layer_window(axes), Reduction("fractional_max", index_dtype="int64"))
