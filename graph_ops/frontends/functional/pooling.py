"""Pooling functions with the names, argument order and defaults of torch.nn.functional.

Extras are keyword-only: `out`, `channels_last`, `target`, `tune`, and `dilation` for averages.
Each family is written once, and bound to its ranks at the end of the file.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from graph_ops.definitions.reducers import Reducer
from graph_ops.definitions.reducers.statistics import STATISTICS
from graph_ops.errors import ArgumentError
from graph_ops.frontends import dispatch
from graph_ops.frontends.array_kinds import is_torch
from graph_ops.frontends.checks import choice
from graph_ops.frontends.fusing import Fused
from graph_ops.frontends.inputs import as_inputs, broadcast_inputs, input_names
from graph_ops.frontends.layer_arguments import PoolArguments
from graph_ops.frontends.options import are_several, options_of
from graph_ops.frontends.tap_arrays import read_taps, weights_like

Sizes: TypeAlias = int | Sequence[int]
Pads: TypeAlias = int | str | Sequence[int | Sequence[int]]
OutputSizes: TypeAlias = int | Sequence[int | None]
Function = TypeVar("Function", bound=Callable[..., Any])


def named(function: Function, name: str) -> Function:
    """Gives a generated function its public name, for help, tracebacks and pickle."""
    function.__name__ = function.__qualname__ = name
    function.__module__ = "graph_ops"
    return function


def _layer(fields: tuple[Any, ...], x: Any, out: Any, target: str | None, tune: bool) -> Any:
    """`fields` are those of a `PoolArguments`, which a warm call on a tensor has no need to make."""
    frontend = dispatch.torch_frontend
    if frontend is None or type(x) is not frontend.Tensor:  # a warm call has no time for the next line's functions
        frontend = dispatch.for_torch() if type(x) is not np.ndarray and is_torch(x) else None
    if frontend is None:
        return dispatch.run(PoolArguments(*fields), (x,), out, target, tune)
    return frontend.warm_layer(fields, x, out, target, tune)


def _extreme_pool(kind: str, rank: int) -> Callable[..., Any]:
    def function(
        input: Any,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Pads = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
        *,
        out: Any = None,
        channels_last: bool = False,
        target: str | None = None,
        tune: bool = False,
    ) -> Any:
        """The extreme of each window, and on request its offset in its plane. NaN wins; padding never does."""
        fields = kind, rank, channels_last, kernel_size, False, stride, padding, dilation, ceil_mode, return_indices
        return _layer(fields, input, out, target, tune)

    return named(function, f"{kind}_pool{rank}d")


def _avg_pool(rank: int) -> Callable[..., Any]:
    def function(
        input: Any,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Pads = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
        *,
        dilation: Sizes = 1,
        out: Any = None,
        channels_last: bool = False,
        target: str | None = None,
        tune: bool = False,
    ) -> Any:
        """The mean of each window. Taps beyond the padding, which `ceil_mode` can add, never count."""
        window = (kernel_size, False, stride, padding, dilation, ceil_mode)
        fields = "avg_pool", rank, channels_last, *window, False, count_include_pad, divisor_override
        return _layer(fields, input, out, target, tune)

    return named(function, f"avg_pool{rank}d")


def _lp_pool(rank: int) -> Callable[..., Any]:
    def function(
        input: Any,
        norm_type: float,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        ceil_mode: bool = False,
        *,
        padding: Pads = 0,
        dilation: Sizes = 1,
        out: Any = None,
        channels_last: bool = False,
        target: str | None = None,
        tune: bool = False,
    ) -> Any:
        """`(kernel volume * mean(x ** p)) ** (1 / p)` over each window, as PyTorch defines it."""
        window = (kernel_size, False, stride, padding, dilation, ceil_mode)
        return _layer(("lp_pool", rank, channels_last, *window, False, False, norm_type), input, out, target, tune)

    return named(function, f"lp_pool{rank}d")


def _adaptive_avg_pool(rank: int) -> Callable[..., Any]:
    def function(
        input: Any,
        output_size: OutputSizes,
        *,
        out: Any = None,
        channels_last: bool = False,
        target: str | None = None,
        tune: bool = False,
    ) -> Any:
        """The mean of each of `output_size` bins. None keeps an axis."""
        return _layer(("avg_pool", rank, channels_last, output_size, True), input, out, target, tune)

    return named(function, f"adaptive_avg_pool{rank}d")


def _adaptive_max_pool(rank: int) -> Callable[..., Any]:
    def function(
        input: Any,
        output_size: OutputSizes,
        return_indices: bool = False,
        *,
        out: Any = None,
        channels_last: bool = False,
        target: str | None = None,
        tune: bool = False,
    ) -> Any:
        """The maximum of each of `output_size` bins. None keeps an axis."""
        fields = "max", rank, channels_last, output_size, True, None, 0, 1, False, return_indices
        return _layer(fields, input, out, target, tune)

    return named(function, f"adaptive_max_pool{rank}d")


def pool(
    input: Any,
    reducer: Reducer | str | Sequence[str],
    kernel_size: Sizes | None = None,
    stride: Sizes | None = None,
    padding: Pads = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    *,
    output_size: OutputSizes | None = None,
    footprint: Any = None,
    weights: Any = None,
    where: Any = None,
    fill: float | None = None,
    q: float | Sequence[float] | None = None,
    method: str = "linear",
    ddof: float = 0,
    out: Any = None,
    channels_last: bool = False,
    target: str | None = None,
    tune: bool = False,
) -> Any:
    """Pools with your own reducer or a named statistic, over sliding windows or into `output_size` bins.

    The size has one value for each pooled axis. A single number pools every axis after the batch and the channels.
    A `footprint` or `weights` may stand for `kernel_size`, as in `rolling`. The input may be a tuple of arrays that
    broadcast to the first. Elements where `where` is false do not count, and a window with none left gives `fill`.
    """
    taps, options, inputs = None, options_of(q, method, ddof, fill), as_inputs(input)
    if are_several(reducer, options):
        sizes = kernel_size, stride, padding, dilation, ceil_mode
        shared = {
            "output_size": output_size,
            "footprint": footprint,
            "weights": weights,
            "channels_last": channels_last,
            "where": where,
            "fill": fill,
        }

        def each_statistic(x: Any) -> tuple[Any, ...]:
            each = options.for_each(reducer)
            return tuple(
                [pool(x, how, *sizes, q=o.q, method=o.method, ddof=o.ddof, out=out, **shared) for how, o in each]
            )

        return Fused(each_statistic, target)(input)
    weight_arrays: list[Any] = []
    arrays = inputs if where is None else [*inputs, where]
    if len(arrays) > 1:
        arrays = broadcast_inputs(input_names("input", len(inputs), where is not None), arrays)
        inputs, options = arrays[: len(inputs)], options._replace(inputs=len(inputs), has_where=where is not None)
    input = inputs[0]
    if footprint is not None or weights is not None:
        taps, weight_arrays = read_taps("kernel_size", kernel_size, footprint, weights, input, reducer)
        kernel_size, weight_arrays = taps.shape, weights_like(input, weight_arrays)
    is_adaptive = output_size is not None
    if is_adaptive == (kernel_size is not None):
        raise ArgumentError(f"kernel_size is {kernel_size!r} and output_size is {output_size!r}; give exactly one")
    if is_adaptive and (stride is not None or padding != 0 or dilation != 1 or ceil_mode):
        raise ArgumentError("output_size is given, so stride, padding, dilation and ceil_mode have no meaning")
    size = output_size if is_adaptive else kernel_size
    rank = len(size) if isinstance(size, (list, tuple)) else getattr(input, "ndim", 3) - 2
    window = (size, is_adaptive, stride, padding, dilation, ceil_mode)
    parameters: list[Any] = []
    if isinstance(reducer, str):
        name, text = choice("reducer", reducer, [*STATISTICS], ", or a graph_ops.Reducer"), None
    else:
        name, axis = "", -1 if channels_last else -1 - rank
        text, parameters = dispatch.record(reducer, inputs, axis, weights is not None)
    arguments = PoolArguments(name, rank, channels_last, *window, False, False, text, taps, "", options)
    return dispatch.run(arguments, (*arrays, *parameters, *weight_arrays), out, target, tune)


max_pool1d, max_pool2d, max_pool3d = (_extreme_pool("max", rank) for rank in (1, 2, 3))
min_pool1d, min_pool2d, min_pool3d = (_extreme_pool("min", rank) for rank in (1, 2, 3))
avg_pool1d, avg_pool2d, avg_pool3d = (_avg_pool(rank) for rank in (1, 2, 3))
lp_pool1d, lp_pool2d, lp_pool3d = (_lp_pool(rank) for rank in (1, 2, 3))
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = (_adaptive_avg_pool(rank) for rank in (1, 2, 3))
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = (_adaptive_max_pool(rank) for rank in (1, 2, 3))
