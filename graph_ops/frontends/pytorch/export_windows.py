"""Sums and maxima over a window, in calls that PyTorch's exporters write as ONNX nodes that suit any input size.

Neither exporter keeps a branch that was taken on a size: the older one records only the side that ran, and the default
one drops its guards. So a size is used here only in arithmetic, unless it is known to be fixed.
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from graph_ops._schedules.window import stored_positions
from graph_ops.definitions.windows import AxisWindow, Window
from graph_ops.frontends.pytorch.export_nodes import gathered, is_fixed, length_of, onnx_node, quotient, steps
from graph_ops.frontends.pytorch.jit_sizes import untraced


def is_global(window: Window) -> bool:
    with untraced():
        return all(axis.fit == "bins" and axis.bins == 1 for axis in window.pooled)


def sliding_arguments(axes: Sequence[AxisWindow]) -> list[list[int]]:
    """The kernel's sizes, the strides and the dilations, as the plain integers that a node's attributes are."""
    return [[*map(int, each)] for each in zip(*(axis[:3] for axis in axes), strict=True)]


def function_named(name: str, x: Tensor) -> Any:
    """PyTorch's function for the pooled axes of `x`. Its `max_pool1d` would fix a dynamic length, so 2-D stands in."""
    if name != "max_pool" or x.dim() != 3 or not isinstance(x.shape[2], torch.SymInt):
        return getattr(functional, f"{name}{x.dim() - 2}d")

    def over_one_row(x: Tensor, *window: Any, **options: Any) -> Any:
        sizes = [[first, *given] for first, given in zip((1, 1, 0, 1), window, strict=False)]
        found = functional.max_pool2d(x.unsqueeze(2), *sizes, *window[4:], **options)
        return tuple(y.squeeze(2) for y in found) if isinstance(found, tuple) else found.squeeze(2)

    return over_one_row


@contextlib.contextmanager
def _reading_length(x: Tensor, number: int, size: Any) -> Iterator[Any]:
    """Gives the size as a tensor if it is dynamic. If it is fixed, what is computed from it becomes a constant."""
    with untraced() if is_fixed(size) else contextlib.nullcontext():
        yield size if is_fixed(size) else length_of(x, number)


def _at_least_zero(size: Any) -> Any:
    return size.clamp(min=0) if isinstance(size, Tensor) else torch.sym_max(size, 0)


def floor_pads(axis: AxisWindow, size: Any) -> tuple[Any, Any]:
    """The pads with which rounding the number of outputs down gives the same windows."""
    if not axis.has_automatic_padding:
        return axis.begin, axis.floor_end
    total = axis.extent - 1 if axis.stride == 1 else axis.extent - 1 - (axis.bordered(size) - 1) % axis.stride
    total = total if axis.extent >= axis.stride else _at_least_zero(total)
    return (total // 2, total - total // 2) if axis.fit == "same_upper" else (total - total // 2, total // 2)


class AxisOrder:
    """Moves an array's pooled dimensions last, after exactly two others."""

    def __init__(self, window: Window, x: Tensor) -> None:
        windows = window.over(x.dim())
        self._order = sorted(range(x.dim()), key=lambda number: windows[number] is not None)
        self._leading, self._is_moved = windows.count(None), self._order != sorted(self._order)
        self._sizes = [x.shape[number] for number in self._order[: self._leading]]

    def apply(self, x: Tensor) -> Tensor:
        x = x.permute(self._order) if self._is_moved else x
        if self._leading < 2:
            return x[(None,) * (2 - self._leading)]
        return x.flatten(0, self._leading - 2) if self._leading > 2 else x

    def undo(self, y: Tensor) -> Tensor:
        y = y if self._leading == 2 else y.reshape([*self._sizes, *y.shape[2:]])
        return y.permute([*map(self._order.index, range(y.dim()))]) if self._is_moved else y


class ExportedWindows:
    """Pools tensors that have a batch, channels, and then the pooled axes.

    A standard pool is used where ONNX Runtime has one for the type. Otherwise the taps are gathered or sliced.
    """

    def __init__(self, window: Window, sizes: Sequence[Any]) -> None:
        self._axes, self._rank, self._sizes = window.pooled, len(window.pooled), sizes
        self._is_layer = window.most_fixed_channels is None
        self.is_global = is_global(window)
        self._has_bins = any(axis.fit == "bins" for axis in self._axes)
        self._kernel, self._stride, self._dilation = sliding_arguments(self._axes)
        self._footprint = window.footprint_array().reshape(self._kernel) if window.footprint else None
        self._pads = [*map(floor_pads, self._axes, self._sizes)]
        self._has_native_pads = all(
            is_fixed(begin) and is_fixed(end) and begin == end <= length // 2
            for (begin, end), length in zip(self._pads, self._kernel, strict=True)
        )
        self.is_padded = not self._has_native_pads or any(begin for begin, _ in self._pads)

    def _sides(self, pads: Sequence[tuple[Any, Any]]) -> list[Any]:
        return [side for pair in reversed(pads) for side in pair]

    def with_constant_border(self, x: Tensor, fill: float) -> Tensor:
        sides = [axis.border if axis.mode == "constant" else (0, 0) for axis in self._axes]
        return functional.pad(x, self._sides(sides), value=fill) if any(map(any, sides)) else x

    def _torch_mode(self, x: Tensor, axis: AxisWindow, size: Any) -> str:
        """PyTorch's name for a border that repeats elements, if a Pad node gives it at every size."""
        is_mirror = axis.mode == "mirror" and is_fixed(size) and max(axis.border) < size
        may_pad = x.is_floating_point() and self._rank <= 3
        return "" if not may_pad else "replicate" if axis.mode == "nearest" else "reflect" if is_mirror else ""

    def _bordered(self, x: Tensor) -> Tensor:
        """Adds the borders that repeat elements. They come last, next to the pool that they will be fused into."""
        modes = [self._torch_mode(x, axis, size) for axis, size in zip(self._axes, self._sizes, strict=True)]
        for mode in dict.fromkeys(filter(None, modes)):
            sides = [axis.border if own == mode else (0, 0) for axis, own in zip(self._axes, modes, strict=True)]
            x = functional.pad(x, self._sides(sides), mode)
        for number, (axis, size, mode) in enumerate(zip(self._axes, self._sizes, modes, strict=True), 2):
            if axis.mode not in ("", "constant") and not mode:
                with _reading_length(x, number, size) as length:
                    positions = steps(-axis.border[0], length + axis.border[1], axis.bordered(size), x)
                    positions = stored_positions(positions, torch.as_tensor(length), axis.mode)
                x = gathered(x, number, positions)
        return x

    def _padded(self, x: Tensor, value: float) -> Tensor:
        return functional.pad(x, self._sides(self._pads), value=value) if self.is_padded else x

    def _natively(self, name: str, x: Tensor, value: float) -> tuple[Any, Tensor, list[int]]:
        """PyTorch's function of this name, its input, and the padding that is left for it to do."""
        function = function_named(name, x)
        if self._has_native_pads:
            return function, x, [begin for begin, _ in self._pads]
        return function, self._padded(x, value), [0] * self._rank

    @property
    def _is_a_pool(self) -> bool:
        return self._rank <= 3 and not self._has_bins and self._footprint is None

    def has_a_mean(self, dtype: torch.dtype) -> bool:
        """Whether one average pool gives the mean over the real taps."""
        pairs = zip(self._pads, self._kernel, strict=True)
        has_attributes = all(is_fixed(side) and side < length for sides, length in pairs for side in sides)
        is_native = self._is_a_pool and has_attributes and max(self._dilation) == 1
        return dtype == torch.float32 and (is_native or (self.is_global and self._rank <= 3))

    def mean(self, x: Tensor) -> Any:
        x = self._bordered(x)
        if self.is_global and torch.compiler.is_exporting():  # this exporter would write it as a ReduceMean
            shape = (*x.shape[:2], *[1] * self._rank)
            return torch.onnx.ops.symbolic("GlobalAveragePool", (x,), dtype=x.dtype, shape=shape)
        if self.is_global:
            return getattr(functional, f"adaptive_avg_pool{self._rank}d")(x, 1)
        if self._has_native_pads:
            return function_named("avg_pool", x)(
                x, self._kernel, self._stride, [a for a, _ in self._pads], False, False
            )
        pads = [int(sides[side]) for side in (0, 1) for sides in self._pads]
        windows = zip(x.shape[2:], self._pads, self._kernel, self._stride, strict=True)
        shape = (*x.shape[:2], *((size + sum(sides) - length) // step + 1 for size, sides, length, step in windows))

        def compute(x: Tensor) -> Any:
            pool = function_named("avg_pool", x)
            total, count = (pool(self._padded(each, 0), self._kernel, self._stride) for each in (x, torch.ones_like(x)))
            return total / count

        attributes = {"kernel_shape": self._kernel, "strides": self._stride, "pads": pads}
        return onnx_node("AveragePool", (x,), attributes, shape, compute)

    def count(self, x: Tensor, dtype: torch.dtype, counts_padding: bool) -> Any:
        """Each window's taps, which is at least 1. `x` is an input with its constant border."""
        if self.is_global:
            return x.new_ones((), dtype=dtype) * functools.reduce(operator.mul, self._sizes)
        if self._has_bins and all(
            axis.fit == "bins" or axis.extent == 1 + axis.begin + axis.end == 1 for axis in self._axes
        ):
            lengths = (self._bins(x, n)[1].to(dtype) for n, axis in enumerate(self._axes, 2) if axis.fit == "bins")
            return functools.reduce(operator.mul, lengths)
        ones = torch.ones_like(x, dtype=dtype)
        overhangs = [(0, max(axis.floor_end - axis.end, 0)) for axis in self._axes]
        if not self._has_bins and (not self.is_padded or (counts_padding and not any(map(any, overhangs)))):
            return ones.new_ones(()) * int(
                math.prod(self._kernel) if self._footprint is None else self._footprint.sum()
            )
        if counts_padding and not self._has_bins:  # taps beyond the padding, which ceil mode adds, never count
            pads = [(begin, end - beyond) for (begin, end), (_, beyond) in zip(self._pads, overhangs, strict=True)]
            padded = functional.pad(
                functional.pad(self._bordered(ones), self._sides(pads), value=1), self._sides(overhangs)
            )
            return self._reduced(padded, "sum", 0).clamp(min=1)
        return self.total(ones).round().clamp(min=1)

    def total(self, x: Tensor, weights: Tensor | None = None) -> Any:
        if self.is_global and self.has_a_mean(x.dtype):
            return self.mean(x) * functools.reduce(operator.mul, self._sizes)
        x = self._bordered(x)
        if not (self._is_a_pool and x.dtype == torch.float32):
            return self._reduced(self._padded(x, 0), "sum", 0, weights)
        if weights is None and max(self._dilation) == 1:
            function, x, padding = self._natively("avg_pool", x, 0)
            return function(x, self._kernel, self._stride, padding) * math.prod(self._kernel)
        function, x, padding = self._natively("conv", x, 0)
        weights = x.new_ones(self._kernel) if weights is None else weights.to(x.dtype).reshape(self._kernel)
        with untraced():  # a layer's channels do not change
            channels = int(x.shape[1]) if self._is_layer and not isinstance(x.shape[1], torch.SymInt) else 1
        planes = x if channels > 1 else x.flatten(0, 1).unsqueeze(1)
        y = function(
            planes, weights.expand(channels, 1, *self._kernel), None, self._stride, padding, self._dilation, channels
        )
        return y if channels > 1 else y.reshape([*x.shape[:2], *y.shape[2:]])

    def maximum(self, x: Tensor) -> Any:
        x, lowest = self._bordered(x), -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
        if not (self._is_a_pool and x.is_floating_point()):
            return self._reduced(self._padded(x, lowest), "amax", lowest)
        function, x, padding = self._natively("max_pool", x, lowest)
        return function(x, self._kernel, self._stride, padding, self._dilation)

    def _reduced(self, x: Tensor, reduction: str, identity: float, weights: Tensor | None = None) -> Tensor:
        """`reduction` is "sum" or "amax", and `x` is padded already."""
        reduce = getattr(torch, reduction)
        if self.is_global:
            x = reduce(x, list(range(2, 2 + self._rank)), keepdim=True)
        elif self._footprint is not None or weights is not None:
            combine = torch.add if reduction == "sum" else torch.maximum
            places = np.argwhere(np.ones(self._kernel) if self._footprint is None else self._footprint).tolist()
            weights = None if weights is None else weights.to(x.dtype).reshape(self._kernel)
            taps = (self._tap(x, at) if weights is None else self._tap(x, at) * weights[tuple(at)] for at in places)
            x = functools.reduce(combine, taps)
        else:
            for number, axis in enumerate(self._axes, 2):
                if axis.fit == "bins" or axis.extent > 1 or axis.stride > 1:
                    x, is_real = self._gathered(x, number)
                    x = x if axis.fit != "bins" else torch.where(is_real, x, x.new_full((), identity))
                    x = reduce(x, number + 1)
        return x

    def _tap(self, x: Tensor, numbers: Sequence[int]) -> Tensor:
        """The tap with these numbers, of every window."""
        offsets = [number * axis.dilation for number, axis in zip(numbers, self._axes, strict=True)]
        return x[
            (..., *(slice(at, at - a.extent + 1 or None, a.stride) for at, a in zip(offsets, self._axes, strict=True)))
        ]

    def _bins(self, x: Tensor, number: int) -> tuple[Tensor, Tensor]:
        """The starts and the lengths of the bins along a dimension, shaped to broadcast against a result."""
        bins = self._axes[number - 2].bins
        with _reading_length(x, number, self._sizes[number - 2]) as length:
            outputs = torch.arange(bins, device=x.device)[(..., *[None] * (self._rank + 1 - number))]
            starts = quotient(outputs * length, bins)
            return starts, quotient((outputs + 1) * length + (bins - 1), bins) - starts

    def _gathered(self, x: Tensor, number: int) -> tuple[Tensor, Any]:
        """Replaces a dimension of a padded input with two: the outputs, and their taps. Also says which are real."""
        axis, (begin, end), size = self._axes[number - 2], self._pads[number - 2], self._sizes[number - 2]
        size = axis.bordered(size) + begin + end
        with _reading_length(x, number, size) as length:
            if axis.fit == "bins":
                starts, lengths = (each.reshape(-1, 1) for each in self._bins(x, number))
                longest = quotient(length + (2 * axis.bins - 1), axis.bins)
                taps = steps(0, longest, (size + 2 * axis.bins - 1) // axis.bins, x)
                is_real = taps < lengths
                positions = (starts + taps) * is_real.long()
            else:
                starts = steps(0, length - (axis.extent - 1), (size - axis.extent) // axis.stride + 1, x, axis.stride)
                positions = starts.unsqueeze(1) + torch.arange(0, axis.extent, axis.dilation, device=x.device)
                is_real = (positions >= begin) & (positions < length - end)
            is_real = is_real[(..., *[None] * (x.dim() - 1 - number))]
        return gathered(x, number, positions), is_real

    def taps(self, x: Tensor) -> tuple[Tensor, list[int], Tensor | None]:
        """Every window's taps, the dimensions that they lie along, and which are real unless all are."""
        x = self._bordered(x)
        if self.is_global:
            return x, list(range(2, x.dim())), None
        x, dimensions, masks = self._padded(x, 0), list[int](), []
        for number, axis in reversed([*enumerate(self._axes, 2)]):
            if axis.fit == "bins" or axis.extent > 1 or axis.stride > 1 or self._footprint is not None:
                x, is_real = self._gathered(x, number)
                dimensions = [number + 1, *(each + 1 for each in dimensions)]
                masks += [is_real] * (axis.fit == "bins" or self.is_padded)
        if self._footprint is not None:
            sizes = [size for length in self._kernel for size in (1, length)]
            masks.append(torch.from_numpy(self._footprint.reshape(sizes)).to(x.device))
        return x, dimensions, functools.reduce(operator.and_, masks) if masks else None
