"""The pooling operators of a graph, before the shapes of their inputs are known."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from graph_ops.definitions.bounds import Bounds
from graph_ops.definitions.chain_problems import chain_problem
from graph_ops.definitions.chains import TermChain
from graph_ops.definitions.dtypes import FLOATS, require_dtype, widened
from graph_ops.definitions.problems import problem_of
from graph_ops.definitions.requests import Reduction, Request
from graph_ops.definitions.specs import Problem
from graph_ops.definitions.terms import Term
from graph_ops.definitions.windows import AxisWindow, Shape, Window, check_rank, into_bins, is_symbolic, layer_window
from graph_ops.errors import ArgumentError


@dataclass(frozen=True)
class PoolOperator:
    axes: tuple[AxisWindow, ...]  # empty for a global pool, over however many axes the input has
    reduction: Reduction
    channels_last: bool = False
    batched: bool = True
    empty_axes: tuple[int, ...] = ()  # spatial axes that may be empty, because this came from a Pad or a reduction
    fill: float | None = None  # the value in a constant border
    over: tuple[int, ...] = ()  # for a global pool that is no layer's: the dimensions that it reduces
    weight_axes: tuple[tuple[int, ...], ...] = ()  # for each input after the first: the spatial axes of those weights

    @property
    def is_maximum(self) -> bool:
        return self.reduction.name == "max"

    @property
    def keeps_size(self) -> bool:
        """Whether the output has the input's shape, with no border to make it so."""
        return bool(self.axes) and all(axis.keeps_size and not axis.mode for axis in self.axes)

    def request(self, shape: Shape, dtype: str) -> Request:
        rank = len(shape) - 1 - self.batched
        if not self.is_maximum:
            require_dtype(dtype, FLOATS)
        if self.over:
            return Request(
                Window(tuple(into_bins(1) if n in self.over else None for n in range(len(shape)))), self.reduction
            )
        if rank != (len(self.axes) or max(rank, 1)):
            wanted = f"{len(self.axes)}, as kernel_shape has" if self.axes else "at least 1"
            raise ArgumentError(f"the input has shape {tuple(shape)}; its spatial axes must number {wanted}")
        check_rank(rank)
        window = layer_window(self.axes or [into_bins(1)] * rank, self.channels_last)
        along = tuple(tuple(axis + (not self.channels_last) for axis in axes) for axes in self.weight_axes)
        window = window._replace(fill=0 if self.fill is None else self.fill)
        return Request(window, self.reduction, len(along), weight_axes=along)

    def pooled_axes(self, rank: int) -> Sequence[int]:
        return self.over or range(self.batched + (not self.channels_last), rank - self.channels_last)

    def without_indices(self) -> PoolOperator:
        return replace(self, reduction=self.reduction._replace(index_dtype="", index_numbering=""))


@dataclass(frozen=True)
class UnpoolOperator:
    axes: tuple[AxisWindow, ...]

    def problem(self, shape: Shape, dtypes: Sequence[str], requested: Shape) -> Problem:
        """`requested` is the output's shape, if the node has that input."""
        if len(shape) != len(self.axes) + 2:
            raise ArgumentError(f"the input has shape {tuple(shape)}, but kernel_shape has {len(self.axes)} values")
        if dtypes[2:]:
            require_dtype(dtypes[2], ("int64",), "output_shape")
        result = [*shape[:2], *(requested[2:] if dtypes[2:] else map(AxisWindow.unpooled_size, self.axes, shape[2:]))]
        if len(result) != len(shape) or any(not is_symbolic(n) and n < 1 for n in result[2:]):
            raise ArgumentError(f"the output's shape would be {result[:12]}, which does not suit an input of {shape}")
        # The indices address the whole tensor, so it is one plane.
        window = Window(tuple(map(into_bins, result)))
        return problem_of(Request(window, Reduction("unpool")), [shape, shape], dtypes[:2])


@dataclass(frozen=True)
class RoiOperator:
    axes: tuple[AxisWindow, ...]
    reduction: Reduction

    def problem(self, shape: Shape, dtypes: Sequence[str], boxes: Shape) -> Problem:
        """RoiAlign has the batch indices as a third input, and MaxRoiPool in front of each box."""
        shapes = [(*boxes, 4), boxes] if dtypes[2:] else [(*boxes, 5)]
        return problem_of(Request(Window(self.axes), self.reduction), [shape, *shapes], dtypes)


@dataclass(frozen=True)
class LrnOperator:
    """Local response normalisation: `x / (bias + scale * sum(x ** 2)) ** beta`, summed over nearby channels."""

    window: AxisWindow
    scale: float
    beta: float
    bias: float
    axes: tuple[AxisWindow, ...] = ()  # it pools no spatial axis

    def problem(self, shape: Shape, dtypes: Sequence[str], more: Shape) -> Problem:
        require_dtype(dtypes[0], FLOATS)
        if len(shape) < 2:
            raise ArgumentError(f"the input has shape {tuple(shape)}; it must have a batch and channels")
        wide = widened(dtypes[0])

        def applied(op: str, *args: Term | float) -> Term:
            return Term(op, wide, tuple(each if isinstance(each, Term) else Term.constant(each, wide) for each in args))

        x = Term("array", dtypes[0], value=0).cast(wide)
        total = Term("result", wide, (Term("pool", "", (applied("mul", x, x),), 0),), 0)
        base = applied("add", applied("mul", total, self.scale), self.bias)
        root = applied("sqrt", base)  # the usual exponents need no logarithm
        powers = {0.5: root, 0.75: applied("mul", root, applied("sqrt", root)), 1.0: base}
        result = applied("div", x, powers.get(self.beta) or applied("pow", base, self.beta)).cast(dtypes[0])
        request = Request(Window((self.window, *[None] * (len(shape) - 2))), Reduction("sum"))
        return chain_problem(TermChain(tuple(dtypes), (request,), (result,)), [shape])


@dataclass(frozen=True)
class SegmentOperator:
    """Pools the rows between neighbouring offsets, which are its second input."""

    axis: int
    statistic: str
    fill: float  # the result of an empty segment
    axes: tuple[AxisWindow, ...] = ()  # it has no fixed window

    def problem(self, shape: Shape, dtypes: Sequence[str], offsets: Shape) -> Problem:
        window = AxisWindow(bins=offsets[0] - 1, fit="bins", bounds=Bounds("offsets"))
        axes = (window, *[None] * (len(shape) - 1 - self.axis))
        request = Request(Window(axes, may_be_empty=True), Reduction(self.statistic, fill=self.fill), 1)
        return problem_of(request, [shape, *request.parameter_shapes(shape)], dtypes)


Operator: TypeAlias = PoolOperator | UnpoolOperator | RoiOperator | LrnOperator | SegmentOperator
