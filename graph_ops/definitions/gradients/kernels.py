"""The kernels of a backward pass, and the tensors that pass between them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from graph_ops._schedules.window import Axis, Sliding, spatial
from graph_ops.definitions.dtypes import INTEGERS
from graph_ops.definitions.geometry import Geometry
from graph_ops.definitions.reducers.traced import TracedReducer
from graph_ops.definitions.specs import (
    Border,
    Branch,
    ChainRuleSpec,
    CorrelationSpec,
    IndexSpec,
    PoolSpec,
    Problem,
    bounds_of,
)
from graph_ops.definitions.terms import Term, leaves, mentions, substituted, subterms
from graph_ops.definitions.windows import Shape


class Value(NamedTuple):
    """A tensor that the backward pass reads or writes."""

    name: str
    shape: Shape
    dtype: str

    @property
    def gradient(self) -> Value:
        return self._replace(name=f"gradient of {self.name}")


@dataclass(frozen=True)
class GradientKernel:
    """If the input has `borders`, the kernel writes their gradients too, and those must be folded into the input's."""

    problem: Problem
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    borders: tuple[Border | None, ...] = ()  # of each dimension, in memory order
    bordered: int = 0  # how many of the results, from the first, include those borders


class KernelList:
    """`axes` and `forward` are the forward pass's window and reducer. Every pool here is given its `parameters`."""

    def __init__(
        self, geometry: Geometry, axes: Sequence[Axis], forward: TracedReducer, parameters: Sequence[Value], wide: str
    ) -> None:
        self._geometry, self._axes, self._forward, self._wide = geometry, axes, forward, wide
        own = len(forward.parameter_dtypes)
        self._parameters, self._bounds = parameters[:own], parameters[own:]
        self.kernels: list[GradientKernel] = []

    def launch(
        self,
        spec: IndexSpec | PoolSpec | ChainRuleSpec | CorrelationSpec,
        reads: Sequence[Value],
        writes: Sequence[Value],
        has_border: bool = False,
        more_parameters: Sequence[Value] = (),
    ) -> None:
        """With `has_border`, the kernel writes at every position that the forward pass read."""
        geometry, borders = self._geometry, tuple[Border | None, ...]()
        if not isinstance(spec, IndexSpec):
            reads = [*reads, *[*self._parameters, *more_parameters][: len(spec.branch.reducer.parameter_dtypes)]]
        reads = [*reads, *self._bounds] if bounds_of(spec) else reads
        bordered = has_border * (len(spec.wanted) if isinstance(spec, ChainRuleSpec) else len(writes))
        outputs = tuple(
            geometry.shape(geometry.bordered) if n < bordered else value.shape for n, value in enumerate(writes)
        )
        (read, inputs, input_dtypes), (written, _, dtypes) = zip(*reads, strict=True), zip(*writes, strict=True)
        if has_border and geometry.borders():
            pairs = zip(geometry.windows, geometry.spatial, strict=True)
            pooled_borders = [
                Border(size, axis.border[0], axis.mode) if axis and axis.mode else None for axis, size in pairs
            ]
            borders = (*[None] * len(geometry.planes), *pooled_borders, *[None] * len(geometry.channels))
        problem = Problem(spec, geometry.counts, inputs, outputs, dtypes, input_dtypes, order=geometry.order)
        self.kernels.append(GradientKernel(problem, read, written, borders, bordered if borders else 0))

    def pool(
        self,
        axes: Sequence[Axis] | None,
        sources: Sequence[Value],
        reducer: TracedReducer,
        results: dict[Value, Term],
        operands: Sequence[Value] = (),
    ) -> None:
        """Reduces over `axes`, or with None over the transposed windows, which also cover the input's border.

        An element's "count" is that of the forward window at the tap.
        """
        if axes is None and operands and self._axes[0].is_global and not {v.dtype for v in operands} & {*INTEGERS}:
            self._spread(sources, reducer, results, operands)
            return
        taps, dtypes = self._geometry.taps, self._forward.parameter_dtypes
        if taps and axes is None:
            taps = replace(taps, is_transposed=True)
        elif taps:  # this window has no taps to read weights at, so they are left out
            dtypes, taps = dtypes[: taps.weight_axes.count(None) if taps.weight_axes else None], None
        reducer = replace(
            reducer,
            results=tuple(results.values()),
            result_dtypes=tuple(value.dtype for value in results),
            count_padding=self._forward.count_padding,
            parameter_dtypes=dtypes,
        ).with_parameters_in_the_state()
        window = [axis.transposed() for axis in self._axes] if axes is None else axes
        counted = self._axes if mentions(reducer.element, "count") else ()
        branch = Branch.of(window, reducer, [Term("source", self._wide)], counted, taps)
        spec = PoolSpec(tuple(v.dtype for v in sources), branch, operands=tuple(v.dtype for v in operands))
        self.launch(spec, [*sources, *operands], list(results), axes is None)

    def _spread(
        self, sources: Sequence[Value], reducer: TracedReducer, results: dict[Value, Term], operands: Sequence[Value]
    ) -> None:
        """A global window's transpose has one tap, so it is elementwise work with a parameter for each source."""
        parameters = leaves("parameter", len(sources), len(self._parameters))
        totals = substituted(reducer.element, dict(zip(leaves("source", len(sources)), parameters, strict=True)))
        moved = {Term("total", value=n): total.cast(reducer.state_dtypes[n]) for n, total in enumerate(totals)}
        read = [node for node in subterms(results.values()) if node.op == "operand"]
        moved |= {node: Term("total", value=node.value).cast(node.dtype or self._wide) for node in read}
        spreading = replace(
            TracedReducer.of_sums(self._wide, leaves("source", len(operands)), substituted([*results.values()], moved)),
            result_dtypes=tuple(value.dtype for value in results),
            parameter_dtypes=(*self._forward.parameter_dtypes, *(value.dtype for value in sources)),
        )
        branch = Branch.of(self.elementwise([self._axes[0].size]), spreading, [Term("source", self._wide)], self._axes)
        self.launch(PoolSpec(tuple(v.dtype for v in operands), branch), operands, list(results), False, sources)

    def elementwise(self, sizes: Sequence[int]) -> tuple[Axis, ...]:
        return self._geometry.with_channels([Sliding(size, size) for size in sizes])

    def at_each_window(self, name: str, sources: Sequence[Value], terms: Sequence[Term]) -> list[Value]:
        """Tensors of the output's shape that hold these terms of the `sources`. Equal terms share one."""
        found = {each: Value(f"{name} {terms.index(each)}", sources[0].shape, self._wide) for each in terms}
        if list(found) == [Term("source")] and sources[0].dtype == self._wide:
            return [sources[0]] * len(terms)
        if found and not any(found[terms[0]].name in kernel.writes for kernel in self.kernels):
            results = {value: Term("total", value=number) for number, value in enumerate(found.values())}
            axes = self.elementwise([axis.out for axis in spatial(self._axes)])
            self.pool(axes, sources, TracedReducer.of_sums(self._wide, list(found)), results)
        return [found[each] for each in terms]
