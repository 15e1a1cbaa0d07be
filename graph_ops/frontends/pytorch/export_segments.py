"""Exports `segments` as a ScatterElements that reduces. Ids are sorted first, so that there is one form to recognise.

Every shape is taken from the rows or from the offsets, and never as a number, so the nodes suit any lengths.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from graph_ops.definitions.requests import Request
from graph_ops.frontends.pytorch.export_nodes import onnx_node, refusal
from graph_ops.frontends.pytorch.export_taps import finished_variance

_STATISTICS = ("sum", "mean", "max", "min", "var", "std")
_IN_TORCH = {"add": "sum", "max": "amax", "min": "amin"}
_IDENTITIES = {"add": 0.0, "max": -math.inf, "min": math.inf}
_NO_POSITION = 2**62  # in place of a negative one, which ONNX would count from the end


def _scattered(start: Tensor, axis: int, positions: Tensor, values: Tensor, op: str) -> Tensor:
    def compute(start: Tensor, positions: Tensor, values: Tensor) -> Tensor:
        return start.scatter_reduce(axis, positions, values, _IN_TORCH[op])

    return onnx_node(
        "ScatterElements", (start, positions, values), {"axis": axis, "reduction": op}, start.shape, compute
    )


def _tally(positions: Tensor, zeros: Tensor) -> Tensor:
    """How often each position of `zeros` occurs. Any other position is an error when the model runs."""
    checked = torch.where(positions < 0, positions.new_full((), _NO_POSITION), positions)
    return _scattered(zeros, 0, checked, torch.ones_like(positions), "add")


def sorted_ids(ids: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The arrays of "sorted_ids" bounds, in calls that can be exported. ONNX's TopK keeps ties in their order."""
    ids = ids.long()
    ends = _tally(ids, ids.new_zeros(count)).cumsum(0)
    return ids, ids.topk(ids.shape[0], largest=False).indices, torch.cat([ends.new_zeros(1), ends])


def _along(axis: int, values: Tensor, x: Tensor) -> Tensor:
    return values[(*[None] * axis, ..., *[None] * (x.dim() - 1 - axis))]


def _zeros_without(x: Tensor, dimensions: Sequence[int]) -> Tensor:
    """They have the shape of `x` with 1 on these dimensions, even if those are empty."""
    nothing = x[tuple(slice(0 if number in dimensions else None) for number in range(x.dim()))]
    return nothing.sum(list(dimensions), True) if dimensions else torch.zeros_like(x)


def _ids(x: Tensor, axis: int, offsets: Tensor) -> Tensor:
    """Each row's segment, from 1. Rows before the first offset have 0, and those after the last have one more."""
    column = _zeros_without(x, [number for number in range(x.dim()) if number != axis]).reshape(-1)
    return _tally(offsets, functional.pad(torch.zeros_like(column, dtype=torch.int64), (0, 1))).cumsum(0)[:-1]


def _reduced(x: Tensor, axis: int, offsets: Tensor, op: str) -> Tensor:
    positions = _along(axis, _ids(x, axis, offsets), x) + torch.zeros_like(x, dtype=torch.int64)
    identities = torch.full_like(functional.pad(offsets, (0, 1)), _IDENTITIES[op], dtype=x.dtype)
    start = _along(axis, identities, x) + _zeros_without(x, [axis])
    return _scattered(start, axis, positions, x, op)[(*[slice(None)] * axis, slice(1, -1))]


def pool(request: Request, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    (x, *arrays), reduction, bounds = tensors, request.reduction, request.window.bounds
    if bounds is None or not bounds.are_disjoint:
        raise refusal("of the windows that the data defines, ONNX can express only segments")
    if reduction.name not in _STATISTICS or reduction.skips_taps or reduction.result_dtype or not x.is_floating_point():
        raise refusal(f"segments are exported for floats, with no skipna, where or dtype, as one of {_STATISTICS}")
    axis = next(number for number, window in enumerate(request.window.over(x.dim())) if window)
    dtype, offsets = x.dtype, arrays[-1].long()
    x = x.float() if x.itemsize < 4 else x
    x = x.index_select(axis, arrays[1]) if bounds.kind == "sorted_ids" else x
    count = _along(axis, (offsets[1:] - offsets[:-1]).to(x.dtype), x)
    y = _reduced(x, axis, offsets, reduction.name if reduction.name in ("max", "min") else "add")
    y = y / count if reduction.name in ("mean", "var", "std") else y
    if reduction.name in ("var", "std"):
        means = functional.pad(y, [0, 0] * (x.dim() - 1 - axis) + [1, 1])
        distances = x - means.index_select(axis, _ids(x, axis, offsets))
        y = finished_variance(_reduced(distances * distances, axis, offsets, "add"), count, reduction)
    if fewest := max(reduction.min_count, reduction.name != "sum"):
        y = torch.where(count >= int(fewest), y, y.new_full((), math.nan if reduction.fill is None else reduction.fill))
    return [y if y.dtype == dtype else y.to(dtype)]
