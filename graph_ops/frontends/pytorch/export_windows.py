"""Sums and maxima over a window, in calls that PyTorch's exporters write as ONNX nodes that suit any input size.

Neither exporter keeps a branch that was taken on a size: the older one records only the side that ran, and the default
one drops its guards. So a size is used here only in arithmetic, unless it is known to be fixed.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from graph_ops._schedules.window import stored_positions
from graph_ops.definitions.windows import AxisWindow, Window
from graph_ops.errors import ArgumentError
from graph_ops.frontends.pytorch.jit_sizes import untraced


def refusal(reason: str) -> ArgumentError:
    return ArgumentError(f"this pool cannot be exported to ONNX: {reason}")


def is_fixed(size: Any) -> bool:
    """The default exporter gives a dynamic size as a symbol. The older one gives every size as a tensor."""
    return type(size) is int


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


def _as_tensor(size: Any, like: Tensor) -> Tensor:
    return size if isinstance(size, Tensor) else torch.full((), size, dtype=torch.int64, device=like.device)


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
        self._is_global = is_global(window)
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

    def bordered(self, x: Tensor, fill: float) -> Tensor:
        for number, axis in ((number, axis) for number, axis in enumerate(self._axes) if axis.mode):
            sides = self._sides([axis.border if n == number else (0, 0) for n in range(self._rank)])
            size, may_pad = self._sizes[number], x.is_floating_point() and self._rank <= 3
            if axis.mode == "constant":
                x = functional.pad(x, sides, value=fill)
            elif may_pad and axis.mode == "nearest":
                x = functional.pad(x, sides, "replicate")
            elif may_pad and axis.mode == "mirror" and is_fixed(size) and max(axis.border) < size:
                x = functional.pad(x, sides, "reflect")
            else:
                positions = torch.arange(-axis.border[0], size + axis.border[1], device=x.device)
                x = x.index_select(2 + number, stored_positions(positions, _as_tensor(size, x), axis.mode))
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
        is_native = self._is_a_pool and self._has_native_pads and max(self._dilation) == 1
        return dtype == torch.float32 and (is_native or (self._is_global and self._rank <= 3))

    def mean(self, x: Tensor) -> Any:
        if self._is_global and torch.compiler.is_exporting():  # this exporter would write it as a ReduceMean
            shape = (*x.shape[:2], *[1] * self._rank)
            return torch.onnx.ops.symbolic("GlobalAveragePool", (x,), dtype=x.dtype, shape=shape)
        if self._is_global:
            return getattr(functional, f"adaptive_avg_pool{self._rank}d")(x, 1)
        function, x, padding = self._natively("avg_pool", x, 0)
        return function(x, self._kernel, self._stride, padding, False, False)

    def count(self, ones: Tensor, counts_padding: bool) -> Any:
        """Each window's taps, which is at least 1. `ones` has the shape of a bordered input."""
        if self._is_global:
            return ones.new_ones(()) * functools.reduce(operator.mul, self._sizes)
        overhangs = [(0, max(axis.floor_end - axis.end, 0)) for axis in self._axes]
        if not self._has_bins and (not self.is_padded or (counts_padding and not any(map(any, overhangs)))):
            return ones.new_ones(()) * int(
                math.prod(self._kernel) if self._footprint is None else self._footprint.sum()
            )
        if counts_padding and not self._has_bins:  # taps beyond the padding, which ceil mode adds, never count
            pads = [(begin, end - beyond) for (begin, end), (_, beyond) in zip(self._pads, overhangs, strict=True)]
            padded = functional.pad(functional.pad(ones, self._sides(pads), value=1), self._sides(overhangs))
            return self._reduced(padded, "sum", 0).clamp(min=1)
        return self.total(ones).round().clamp(min=1)

    def total(self, x: Tensor, weights: Tensor | None = None) -> Any:
        if self._is_global and self.has_a_mean(x.dtype):
            return self.mean(x) * functools.reduce(operator.mul, self._sizes)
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
        lowest = -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
        if not (self._is_a_pool and x.is_floating_point()):
            return self._reduced(self._padded(x, lowest), "amax", lowest)
        function, x, padding = self._natively("max_pool", x, lowest)
        return function(x, self._kernel, self._stride, padding, self._dilation)

    def _reduced(self, x: Tensor, reduction: str, identity: float, weights: Tensor | None = None) -> Tensor:
        """`reduction` is "sum" or "amax", and `x` is padded already."""
        reduce = getattr(torch, reduction)
        if self._is_global:
            x = reduce(x, list(range(2, 2 + self._rank)), keepdim=True)
        elif self._footprint is not None or weights is not None:
            combine = torch.add if reduction == "sum" else torch.maximum
            places = np.argwhere(np.ones(self._kernel) if self._footprint is None else self._footprint).tolist()
            weights = None if weights is None else weights.to(x.dtype).reshape(self._kernel)
            taps = (self._tap(x, at) if weights is None else self._tap(x, at) * weights[tuple(at)] for at in places)
            x = functools.reduce(combine, taps)
        else:
            for number, axis in enumerate(self._axes, 2):
                x = reduce(self._gathered(x, number, axis, identity), number + 1)
        return x

    def _tap(self, x: Tensor, numbers: Sequence[int]) -> Tensor:
        """The tap with these numbers, of every window."""
        offsets = [number * axis.dilation for number, axis in zip(numbers, self._axes, strict=True)]
        return x[
            (..., *(slice(at, at - a.extent + 1 or None, a.stride) for at, a in zip(offsets, self._axes, strict=True)))
        ]

    @staticmethod
    def _gathered(x: Tensor, number: int, axis: AxisWindow, identity: float) -> Tensor:
        """Replaces a dimension with two: the outputs, and their taps."""
        size, steps = x.shape[number], functools.partial(torch.arange, device=x.device)
        if axis.fit == "bins":
            length, count = _as_tensor(size, x), _as_tensor(axis.bins, x)
            outputs = steps(axis.bins).unsqueeze(1)
            positions = outputs * length // count + steps((size + axis.bins - 1) // axis.bins + 1)
            is_real = positions < ((outputs + 1) * length + count - 1) // count
            positions = positions * is_real.long()
        else:
            positions = steps(0, size - axis.extent + 1, axis.stride).unsqueeze(1) + steps(axis.kernel) * axis.dilation
        taps = x.index_select(number, positions.flatten())
        taps = taps.reshape([*x.shape[:number], *positions.shape, *x.shape[number + 1 :]])
        if axis.fit != "bins":
            return taps
        return torch.where(is_real[(..., *[None] * (x.dim() - 1 - number))], taps, x.new_full((), identity))
