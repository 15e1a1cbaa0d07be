"""A pool as the arguments of our torch.library operators. Saved programs hold these, so they never change."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from graph_ops.definitions.calls import pool_from, reducer_over, sliding_window
from graph_ops.definitions.layouts import Layout, Shape
from graph_ops.definitions.pools import Pool
from graph_ops.definitions.reducers import Average, IndexedExtreme, Norm
from graph_ops.definitions.windows import AdaptiveWindow, Window
from graph_ops.errors import ArgumentError


class Settings(NamedTuple):
    """A pool in the types that an operator's schema allows."""

    kind: str
    size: Sequence[int]  # the kernel's; or the output's, with -1 to keep an axis
    stride: Sequence[int]  # empty if adaptive
    padding: Sequence[int]  # begin and end of each axis; empty for "same"
    dilation: Sequence[int]
    ceil_mode: bool
    count_include_pad: bool
    divisor: int | None
    norm: float | None
    channels_last: bool
    index_dtype: str  # empty for no indices
    target: str | None
    tune: bool

    @staticmethod
    def of(arguments: Sequence[Any]) -> Settings:
        return Settings._make(tuple(value) if isinstance(value, list) else value for value in arguments)


def geometry_of(window: Window) -> tuple[list[int], list[int], list[int], list[int], bool]:
    if isinstance(window, AdaptiveWindow):
        return [-1 if size is None else size for size in window.output], [], [], [], False
    padding = [side for pads in window.padding if not isinstance(pads, str) for side in pads]
    return list(window.kernel), list(window.stride), padding, list(window.dilation), window.ceil_mode


def settings_of(kind: str, pool: Pool, target: str | None, tune: bool) -> Settings:
    reducer, geometry = pool.reducer, geometry_of(pool.window)
    divisor = reducer.divisor if isinstance(reducer, Average) else None
    arithmetic = reducer.count_padding, divisor, reducer.p if isinstance(reducer, Norm) else None
    index_dtype = pool.index_dtype if isinstance(reducer, IndexedExtreme) else ""
    return Settings(kind, *geometry, *arithmetic, pool.channels_last, index_dtype, target, tune)


SCHEMA = (
    "str kind, int[] size, int[] stride, int[] padding, int[] dilation, bool ceil_mode, bool count_include_pad, "
    "int? divisor, float? norm, bool channels_last, str index_dtype, str? target, bool tune"
)


def window_of(settings: Settings) -> Window:
    """Anyone may call an operator, so its arguments are checked."""
    s = settings
    if s.stride:
        padding = list(zip(s.padding[::2], s.padding[1::2], strict=True)) or "same"
        return sliding_window(len(s.size), s.size, s.stride, padding, s.dilation, s.ceil_mode)
    return AdaptiveWindow(tuple(None if size < 0 else size for size in s.size))


def pooled_shape(settings: Settings, shape: Shape) -> Shape:
    layout = Layout.of(shape, len(settings.size), settings.channels_last)
    return layout.resized(window_of(settings).output_sizes(layout.spatial))


def pool_of(s: Settings, dtype: str) -> Pool:
    """The kind of a user's reducer is its recorded text."""
    if s.kind.startswith("["):
        return Pool(window_of(s), reducer_over(window_of(s), s.kind, dtype), s.channels_last)
    if s.kind not in ("max", "min", "avg", "lp"):
        raise ArgumentError(f"kind is {s.kind!r}; it must be max, min, avg or lp")
    parameter = s.norm if s.kind == "lp" else s.divisor
    return pool_from(s.kind, window_of(s), s.channels_last, s.index_dtype, s.count_include_pad, parameter)
