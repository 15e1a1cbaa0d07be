"""Exports variances and medians, which no sum of taps gives accurately, as reductions of gathered taps."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from graph_ops.definitions.dtypes import FLOATS, dtype_name
from graph_ops.definitions.problems import reducer_of
from graph_ops.definitions.requests import Reduction, Request
from graph_ops.frontends.pytorch.export_nodes import onnx_node, refusal
from graph_ops.frontends.pytorch.export_windows import AxisOrder, ExportedWindows
from graph_ops.frontends.pytorch.jit_sizes import is_tracing

STATISTICS = ("var", "std", "median")
_MOST_SORTED_TAPS = 128


def finished_variance(squares: Tensor, count: Any, reduction: Reduction) -> Tensor:
    """From the sum of the squared distances to the mean."""
    freedom = count - reduction.ddof if reduction.ddof else count
    variance: Tensor = squares / (freedom.clamp(min=0) if reduction.ddof > 1 else freedom)
    return variance.sqrt() if reduction.name == "std" else variance


def _squeezed(values: Tensor, along: list[int]) -> Tensor:
    """The older exporter takes one dimension at a time."""
    return functools.reduce(torch.squeeze, reversed(along), values)


def _variance(taps: Tensor, along: list[int], is_real: Tensor | None, count: Tensor, reduction: Reduction) -> Tensor:
    def total(values: Tensor) -> Tensor:
        return (values if is_real is None else torch.where(is_real, values, taps.new_zeros(()))).sum(along, True)

    distances = taps - total(taps) / count
    return finished_variance(total(distances * distances), count, reduction)


def _median(taps: Tensor, along: list[int], is_real: Tensor | None, count: Tensor, volume: int, skipna: bool) -> Tensor:
    def in_a_row(values: Tensor) -> Tensor:
        others = [n for n in range(taps.dim()) if n not in along]
        moved = values.permute([*others, *along])
        if is_tracing():
            return moved.flatten(len(others))
        # The default exporter would derive the other sizes from the model's inputs. In a Reshape, 0 keeps a size.
        shape, kept = (*moved.shape[: len(others)], volume), torch.tensor([0] * len(others) + [volume])
        return onnx_node("Reshape", (moved, kept), {}, shape, torch.reshape)

    rows = in_a_row(taps if is_real is None else torch.where(is_real, taps, taps.new_full((), math.inf)))
    lowest = rows.topk(volume // 2 + 1, largest=False).values
    if is_real is None:
        middle = [lowest[..., n] for n in dict.fromkeys([(volume - 1) // 2, volume // 2])]
    else:
        counts = _squeezed(count, along).unsqueeze(-1) + torch.zeros_like(lowest[..., :1])
        ranks = ((counts - 1).clamp(min=0) * 0.5, counts * 0.5)
        middle = [lowest.gather(-1, rank.long())[..., 0] for rank in ranks]
    median = middle[0] * 0.5 + middle[1] * 0.5 if middle[1:] else middle[0]
    # ONNX leaves the order of NaN open, so a window's NaN is added afterwards.
    return median if skipna else median + torch.where(rows.isnan(), rows, rows.new_zeros(())).sum(-1)


def pool(request: Request, x: Tensor, sizes: Sequence[Any]) -> Sequence[Tensor]:
    """`sizes` are those of the pooled axes."""
    reduction, window, dtype = request.reduction, request.window, dtype_name(x)
    (result_dtype,), volume = reducer_of(request, dtype).result_dtypes[:1], math.prod(a.kernel for a in window.pooled)
    if reduction.weights or reduction.is_masked or reduction.has_where or reduction.count_padding:
        raise refusal(f"{reduction.name!r} is exported without weights, masks, where or count_include_pad")
    if result_dtype not in FLOATS:
        raise refusal(f"ONNX pools floats, and this {reduction.name!r} gives {result_dtype}")
    if reduction.name == "median" and (volume > _MOST_SORTED_TAPS or any(a.fit == "bins" for a in window.pooled)):
        raise refusal(f"a median is exported for windows of a fixed size, up to {_MOST_SORTED_TAPS} taps")
    layout, windows = AxisOrder(window, x), ExportedWindows(window, sizes)
    carrier = torch.float64 if "float64" in (dtype, result_dtype) else torch.float32
    taps, along, is_real = windows.taps(
        windows.with_constant_border(layout.apply(x if x.dtype == carrier else x.to(carrier)), window.fill)
    )
    if not along:
        taps, along = taps.unsqueeze(-1), [taps.dim()]
    if reduction.skipna:
        is_real = ~taps.isnan() if is_real is None else is_real & ~taps.isnan()
    if is_real is None:
        count = taps.new_ones(()) * (functools.reduce(operator.mul, sizes) if windows.is_global else volume)
    else:
        count = is_real[(None,) * (taps.dim() - is_real.dim())].to(carrier).sum(along, True)
    if reduction.name == "median":
        y = _median(taps, along, is_real, count, volume, reduction.skipna)
    else:
        y = _variance(taps, along, is_real, count, reduction)
        y = y if windows.is_global else _squeezed(y, along)
    if reduction.skipna or reduction.min_count > 1 or (is_real is not None and window.tap_count().may_be_empty):
        is_enough = (_squeezed(count, along) if count.dim() and not windows.is_global else count) >= max(
            reduction.min_count, 1
        )
        y = torch.where(is_enough, y, y.new_full((), math.nan if reduction.fill is None else reduction.fill))
    return [layout.undo(y if dtype_name(y) == result_dtype else y.to(getattr(torch, result_dtype)))]
