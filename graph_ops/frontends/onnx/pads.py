"""Folds padding that comes before a pool into its window."""

from __future__ import annotations

from dataclasses import replace
from typing import TypeAlias

import numpy as np

from graph_ops.definitions.dtypes import FLOATS, limits, numpy_dtype
from graph_ops.definitions.windows import MAX_ATTRIBUTE
from graph_ops.frontends.onnx.graph import Graph, argument, attribute
from graph_ops.graph.dataflow import Node
from graph_ops.graph.operators import PoolOperator

_PAD_MODES = {b"constant": "constant", b"reflect": "mirror", b"edge": "nearest", b"wrap": "wrap"}

Padding: TypeAlias = tuple[str, list[tuple[int, int]], float]  # the mode, each spatial axis's sides, and a constant


def padding_of(graph: Graph, pad: Node, rank: int) -> Padding | None:
    pads = graph.integers(pad, "pads" if graph.opset > 1 else "paddings", 1)
    axes = graph.integers(pad, "axes", 3) if argument(pad, 3) else list(range(rank + 2))
    mode = _PAD_MODES.get(attribute(pad, "mode", b"constant"))
    has_value = argument(pad, 2) and mode == "constant"
    value = graph.constant(argument(pad, 2)) if has_value else np.asarray(attribute(pad, "value", 0.0))
    if mode is None or pads is None or axes is None or value is None:
        return None
    if len(pads) != 2 * len(axes) or value.size != 1 or not all(0 <= size < MAX_ATTRIBUTE // 2 for size in pads):
        return None
    by_axis = {axis % (rank + 2): (pads[n], pads[n + len(axes)]) for n, axis in enumerate(axes)}
    sides = [by_axis.get(axis, (0, 0)) for axis in range(rank + 2)]
    return (mode, sides[2:], value.item()) if sides[:2] == [(0, 0)] * 2 else None


def _with_padding(
    pool: PoolOperator, added: list[tuple[int, int]], value: float, dtype: str | None
) -> PoolOperator | None:
    """The same pool with the Pad folded into its own padding, or None if that would change the result."""
    axes, reduction = pool.axes, pool.reduction
    # ceil_mode drops a last window that starts in the padding, but not one that starts in a Pad's output.
    if axes[0].has_automatic_padding or (axes[0].fit == "ceil" and any(end for _, end in added)):
        return None
    is_padded = any(axis.begin or axis.end for axis in axes)
    if reduction.name == "avg_pool" and value == 0 and (reduction.count_padding or not is_padded):
        reduction = reduction._replace(count_padding=True)
    elif not (
        (pool.is_maximum and value == limits(dtype or "float32")[0])
        or (reduction.name == "norm" and value == 0 and (reduction.argument or 0) > 0)
        or (reduction.name == "sum" and value == 0)
    ):
        return None
    longer = tuple(
        a._replace(begin=a.begin + begin, end=a.end + end) for a, (begin, end) in zip(axes, added, strict=True)
    )
    return replace(pool, axes=longer, reduction=reduction)


def with_border(
    pool: PoolOperator, mode: str, added: list[tuple[int, int]], value: float, dtype: str | None
) -> PoolOperator | None:
    is_taken = any(axis.mode and any(sides) for axis, sides in zip(pool.axes, added, strict=True))
    if is_taken or (mode == "constant" and pool.fill is not None):
        return None
    axes = tuple(
        a._replace(border=sides, mode=mode) if any(sides) else a for a, sides in zip(pool.axes, added, strict=True)
    )
    if mode != "constant":
        return replace(pool, axes=axes)
    pool = replace(pool, empty_axes=(*pool.empty_axes, *(number for number, sides in enumerate(added) if any(sides))))
    if (folded := _with_padding(pool, added, value, dtype)) or dtype is None:
        return folded
    fill = float(np.array(value).astype(numpy_dtype(dtype))) if dtype in FLOATS else int(value)
    return replace(pool, axes=axes, fill=fill)
