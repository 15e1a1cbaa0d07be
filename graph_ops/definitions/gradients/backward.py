"""Reverse-mode differentiation of a request: what its forward pass saves, and the kernels of its backward pass.

| Gradient of | Method |
|---|---|
| An input, through a sum | Each element gathers the gradients of the windows that hold it, by the transposed windows |
| An input, through an extreme | The forward pass saves each winner's position, and the gradient is routed there |
| An input, through an order statistic | The same, once the first tap with the saved value is found |
| An input, through any other state | The chain rule over running totals, in `compiler/nodes/chain_rule.py` |
| Weights that a sum is linear in | The correlation of the input with the result's gradient |
| Other weights | The chain rule, as for an input |
| A parameter | The forward pass saves the result's derivative by it, and a dot product with the gradient follows |
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from graph_ops import memo
from graph_ops._schedules.window import Axis, Sliding, Whole, power_of_two_from, spatial
from graph_ops.definitions.dtypes import FLOATS, limits, require_dtype
from graph_ops.definitions.geometry import Geometry
from graph_ops.definitions.gradients.tangents import (
    degree_in,
    one,
    tangents,
    total_of,
    with_state_tangents,
    without_surrogates,
)
from graph_ops.definitions.index_problems import fractional_gradient_problem
from graph_ops.definitions.problems import fill_of, pool_problem, problem_of, reducer_of
from graph_ops.definitions.reducers.indices import position_dtype, with_position
from graph_ops.definitions.reducers.traced import WEIGHT, TracedReducer, weight_product
from graph_ops.definitions.requests import Request
from graph_ops.definitions.specs import (
    Border,
    Branch,
    ChainRuleSpec,
    CorrelationSpec,
    IndexSpec,
    PoolSpec,
    Problem,
    source_terms,
)
from graph_ops.definitions.terms import ZERO, Term, leaves, mentions, substituted, subterms, term
from graph_ops.definitions.windows import AxisWindow, Shape, Window


class Value(NamedTuple):
    """A tensor that the backward pass reads or writes."""

    name: str
    shape: Shape
    dtype: str


@dataclass(frozen=True)
class GradientKernel:
    """If the input has `borders`, the kernel writes their gradients too, and those must be folded into the input's."""

    problem: Problem
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    borders: tuple[Border | None, ...] = ()  # of each dimension, in memory order
    bordered: int = 0  # how many of the results, from the first, include those borders


@dataclass(frozen=True)
class Backward:
    """A differentiated request. The kernels read the values that `inputs` names, and write those of `outputs`."""

    forward: Problem
    kernels: Sequence[GradientKernel]
    inputs: Sequence[str]
    outputs: Sequence[str]


class Saving(NamedTuple):
    """What a backward pass needs from the forward one. It does not depend on the input's size."""

    dtypes: tuple[str, ...]  # of the saved tensors, which have the result's shape
    keeps_inputs: bool


class _Derivation:
    def __init__(self, request: Request, shape: Shape, dtypes: Sequence[str]) -> None:
        assert request.gradient
        whole = reducer_of(request, dtypes[0], has_surrogates=True)
        self._geometry = geometry = Geometry.of(request, shape)
        require_dtype(whole.result_dtypes[0], FLOATS, "the gradient")
        self._reducer = replace(whole, results=whole.results[:1], result_dtypes=whole.result_dtypes[:1], failure="")
        self._saving = self._reducer  # it grows the parts of the state that the saved values need
        self._wide = "float64" if "float64" in (*dtypes[:1], *whole.state_dtypes) else "float32"
        self._axes, self._fill = geometry.axes(not whole.ranks), fill_of(request.window, dtypes[0])
        self._index_dtype = request.reduction.index_dtype or request.gradient.index_dtype
        count, needs = len(dtypes) - request.parameters, request.gradient.needs
        self.arrays = [Value(f"input {n}", geometry.input_shape, dtype) for n, dtype in enumerate(dtypes[:count])]
        shapes = geometry.parameter_shapes(request.parameters)
        self.parameters = [Value(f"input {count + n}", shapes[n], t) for n, t in enumerate(whole.parameter_dtypes)]
        self._weights = [number for number, own in enumerate(request.weight_axes) if own is not None]
        self._gradient = Value("gradient", geometry.output_shape, whole.result_dtypes[0])
        self.saved: dict[Term, Value] = {}
        self.kernels: list[GradientKernel] = []
        wanted = [number for number in range(count) if needs[number]]
        self.is_plain_extreme = (whole.element, whole.results) == ((Term("x"),), (Term("total"),)) and (
            whole.simple_operators in (("max",), ("min",)) and self._gradient.dtype == dtypes[0]
        )
        wanted_weights = [number for number in self._weights if needs[count + number]]
        self._unweighted, self._is_weighted = self._linear_form(len(request.tangents) > 0)
        if wanted and self.is_plain_extreme:
            self._route(0, self._gradient, _gradient_of(self.arrays[0]))
        elif self._has_simple_slopes():
            if wanted:
                self._through_sums_and_extremes(whole.operators, wanted)
            for number in wanted_weights:
                self._to_weights(number)
        elif wanted or wanted_weights:
            self._through_any_reducer(wanted, wanted_weights)
        for number in (n for n in range(request.parameters) if needs[count + n] and n not in self._weights):
            self._to_parameter(number)
        results = without_surrogates([whole.results[0], *self.saved, *whole.results[1:]])
        types = (whole.result_dtypes[0], *(value.dtype for value in self.saved.values()), *whole.result_dtypes[1:])
        saving = replace(self._saving, results=results, result_dtypes=types, failure=whole.failure)
        if mentions(whole.results, "with_gradient_of"):
            saving = saving.without_unused_parts()
        branch = Branch.of(self._axes, saving, source_terms(dtypes[:count]), (), geometry.taps)
        self.forward = pool_problem(geometry, [branch], dtypes[:count], self._fill)

    def _linear_form(self, has_tangents: bool) -> tuple[tuple[Term, ...], list[bool | None]]:
        """Each part of the element with a weight of 1, and whether the weight multiplies it. None means neither."""
        element = self._reducer.element
        if not self._weights:
            return element, [False] * len(element)
        if has_tangents:
            return element, [None] * len(element)
        element = substituted(element, {weight_product(self._weights[0], len(self._weights)): WEIGHT})
        degrees = [degree_in(part, WEIGHT) for part in element]
        return substituted(element, {WEIGHT: one(self._wide)}), [None if n not in (0, 1) else n == 1 for n in degrees]

    def _parts_with_slopes(self) -> list[int]:
        totals, results = leaves("total", len(self._reducer.element)), self._reducer.results
        return [
            part
            for part, total in enumerate(totals)
            if self._reducer.state_dtypes[part] in FLOATS and tangents(results, {total: one(self._wide)})[0]
        ]

    def _has_simple_slopes(self) -> bool:
        """Whether the gradient passes only through sums that are linear in any weights, and extremes that have none."""
        operators, is_weighted = self._reducer.operators, self._is_weighted
        return all(
            is_weighted[part] is not None
            if operators[part] == "add"
            else operators[part] and is_weighted[part] is False
            for part in self._parts_with_slopes()
        )

    def _save(self, result: Term, dtype: str) -> Value:
        return self.saved.setdefault(result, Value(f"saved {len(self.saved)}", self._gradient.shape, dtype))

    def _launch(
        self,
        spec: IndexSpec | PoolSpec | ChainRuleSpec | CorrelationSpec,
        reads: Sequence[Value],
        writes: Sequence[Value],
        has_border: bool = False,
    ) -> None:
        """With `has_border`, the kernel writes at every position that the forward pass read."""
        geometry, borders = self._geometry, tuple[Border | None, ...]()
        reads = reads if isinstance(spec, IndexSpec) else [*reads, *self.parameters[: len(spec.parameters)]]
        bordered = has_border * (len(spec.wanted) if isinstance(spec, ChainRuleSpec) else len(writes))
        outputs = tuple(
            geometry.shape(geometry.bordered) if n < bordered else value.shape for n, value in enumerate(writes)
        )
        (read, inputs, input_dtypes), (written, _, dtypes) = zip(*reads, strict=True), zip(*writes, strict=True)
        if has_border and geometry.borders():
            pairs = zip(geometry.windows, geometry.spatial, strict=True)
            own = [Border(size, axis.border[0], axis.mode) if axis and axis.mode else None for axis, size in pairs]
            borders = (*[None] * len(geometry.planes), *own, *[None] * len(geometry.channels))
        problem = Problem(spec, geometry.counts, inputs, outputs, dtypes, input_dtypes, order=geometry.order)
        self.kernels.append(GradientKernel(problem, read, written, borders, bordered if borders else 0))

    def _sum(
        self,
        axes: Sequence[Axis],
        sources: Sequence[Value],
        element: Sequence[Term],
        results: dict[Value, Term],
        operands: Sequence[Value] = (),
        has_border: bool = False,
        is_transposed: bool = False,
    ) -> None:
        """Sums the terms of `element` over these windows. Their "count" is that of the forward window at the tap."""
        reducer = replace(
            TracedReducer.of_sums(self._wide, element, tuple(results.values())),
            result_dtypes=tuple(value.dtype for value in results),
            count_padding=self._reducer.count_padding,
            parameter_dtypes=self._reducer.parameter_dtypes,
        )
        counted = self._axes if mentions(element, "count") else ()
        taps = self._geometry.taps
        if taps and is_transposed:
            taps = replace(taps, is_transposed=True)
        elif taps:  # this window has no taps to read weights at, so they are left out
            taps, reducer = (
                None,
                replace(reducer, parameter_dtypes=reducer.parameter_dtypes[: min(self._weights, default=None)]),
            )
        branch = Branch.of(axes, reducer, [Term("source", self._wide)], counted, taps)
        spec = PoolSpec(tuple(v.dtype for v in sources), (branch,), operands=tuple(v.dtype for v in operands))
        self._launch(spec, [*sources, *operands], list(results), has_border)

    def _elementwise(self, sizes: Sequence[int]) -> tuple[Axis, ...]:
        return self._geometry.with_channels([Sliding(size, size) for size in sizes])

    def _total_gradients(self, parts: Sequence[int]) -> tuple[list[Value], list[Term]]:
        """The gradients of these parts of a window's total, as terms, and the tensors that are their sources.

        A slope that depends on the total is saved by the forward pass.
        """
        sources, gradients, results = {self._gradient: Term("source")}, [], self._reducer.results
        for total in (Term("total", value=part) for part in parts):
            slope = tangents(results, {total: one(self._wide)})[0] or ZERO
            if mentions([slope], "total"):
                saved = sources.setdefault(self._save(slope, self._wide), Term("source", value=len(sources)))
                gradients.append(Term("source") * saved)
            else:
                gradients.append(tangents(results, {total: Term("source")})[0] or ZERO)
        return list(sources), gradients

    def _weighted_gradients(self, parts: Sequence[int]) -> tuple[list[Value], list[Term]]:
        """As `_total_gradients`, for what each of a window's taps receives."""
        sources, gradients = self._total_gradients(parts)
        pairs = zip(parts, gradients, strict=True)
        return sources, [
            weight_product(self._weights[0], len(self._weights)) * g if self._is_weighted[p] else g for p, g in pairs
        ]

    def _to_weights(self, number: int) -> None:
        parts, weights = (
            [part for part in self._parts_with_slopes() if self._is_weighted[part]],
            self.parameters[number],
        )
        sources, gradients = self._total_gradients(parts)
        shares = [Value(f"weighted {part}", self._gradient.shape, self._wide) for part in parts]
        if gradients == [Term("source")] and self._gradient.dtype == self._wide:
            shares = sources
        elif parts and not any(shares[0].name in kernel.writes for kernel in self.kernels):
            outputs = self._elementwise([axis.out for axis in spatial(self._axes)])
            self._sum(outputs, sources, gradients, dict(zip(shares, leaves("total", len(shares)), strict=True)))
        others = [Term("parameter", value=other) for other in self._weights if other != number]
        element = [functools.reduce(Term.__mul__, [*others, self._unweighted[part]]) for part in parts]
        if not parts:
            self._through_any_reducer([], [number])
            return
        reducer = replace(TracedReducer.of_sums(self._wide, element), parameter_dtypes=self._reducer.parameter_dtypes)
        dtypes, geometry = tuple(value.dtype for value in self.arrays), self._geometry
        branch = Branch(self._axes, reducer, tuple(source_terms(dtypes)), (), (), geometry.taps)
        spec = CorrelationSpec(dtypes, (branch,), geometry.borders(), self._fill, (), number)
        self._launch(spec, [*self.arrays, *shares], [_gradient_of(weights)])

    def _route(self, part: int, gradient: Value, result: Value) -> None:
        """Sends each window's `gradient` to the element that won this part of its state."""
        if self._reducer.ranks:
            index = self._first_tap_with(part)
        else:
            rank_dtype = position_dtype(self._reducer.state_dtypes[part], self._geometry.plane_size)
            self._saving, position = with_position(self._saving, part, rank_dtype)
            index = self._save(position, self._index_dtype)
        spec = IndexSpec("extreme_gradient", gradient.dtype, index.dtype, self._axes)
        self._launch(spec, [gradient, index], [result], has_border=True)

    def _first_tap_with(self, part: int) -> Value:
        """Finds the position of the first tap that has a selected key, or -1."""
        reducer, geometry, dtype = self._reducer, self._geometry, position_dtype(self._wide, self._geometry.plane_size)
        key, nowhere = (
            self._save(Term("total", value=part), reducer.state_dtypes[part]),
            Term.constant(limits(dtype)[1]),
        )
        is_selected = term(
            "logical_and", term("eq", reducer.element[part], Term("operand")), term("lt", ZERO, reducer.element[0])
        )
        finding = TracedReducer(
            (nowhere,),
            (term("where", is_selected, Term("position"), nowhere),),
            (term("min", Term("earlier"), Term("later")),),
            (term("where", term("eq", Term("total"), nowhere), Term.constant(-1), Term("total")),),
            (dtype,),
            (dtype,),
            commutative=True,
        )
        dtypes, index = tuple(value.dtype for value in self.arrays), Value(f"index {part}", key.shape, dtype)
        branch = Branch.of(self._axes, finding, source_terms(dtypes), (), geometry.taps)
        self._launch(
            PoolSpec(dtypes, (branch,), geometry.borders(), self._fill, (), (key.dtype,)), [*self.arrays, key], [index]
        )
        return index

    def _through_sums_and_extremes(self, operators: Sequence[str], wanted: Sequence[int]) -> None:
        """First the gradient of each part of an element's state is found, and then `map`'s slopes are applied."""
        reducer, unit, x = self._reducer, one(self._wide), self.arrays[0]
        slopes = [tangents(self._unweighted, {Term("x", value=number): unit}) for number in wanted]
        parts = [
            part
            for part, total in enumerate(leaves("total", len(operators)))
            if any(own[part] for own in slopes) and tangents(reducer.results, {total: unit})[0]
        ]
        added, extremes = ([part for part in parts if (operators[part] == "add") == flag] for flag in (True, False))
        in_memory = {part: Value(f"part {part}", x.shape, self._wide) for part in extremes}
        if extremes:
            shares = [Value(f"share {part}", self._gradient.shape, self._wide) for part in extremes]
            outputs = self._elementwise([axis.out for axis in spatial(self._axes)])
            self._sum(
                outputs, *self._total_gradients(extremes), dict(zip(shares, leaves("total", len(shares)), strict=True))
            )
            for part, share in zip(extremes, shares, strict=True):
                self._route(part, share, in_memory[part])
        transposed, totals = [axis.transposed() for axis in self._axes], leaves("total", len(added))
        reads_inputs = mentions([own[part] or ZERO for own in slopes for part in parts], "x")
        if added and self._geometry.borders() and (extremes or reads_inputs):
            # The last kernel reads tensors that have no border, so the sums are folded before it.
            sums = {part: Value(f"part {part}", x.shape, self._wide) for part in added}
            results = dict(zip(sums.values(), totals, strict=True))
            self._sum(transposed, *self._weighted_gradients(added), results, has_border=True, is_transposed=True)
            in_memory, added = in_memory | sums, []
        if added:
            axes, (sources, element), operands = transposed, self._weighted_gradients(added), list(in_memory.values())
            arriving = dict(zip((*added, *in_memory), (*totals, *leaves("operand", len(operands))), strict=True))
        else:
            borders = self._geometry.borders() or [None] * len(self._axes)
            axes = list(self._elementwise([(b or a).size for a, b in zip(spatial(self._axes), borders, strict=False)]))
            sources, operands = list(in_memory.values()) or [x], []
            element, arriving = (
                list(leaves("source", len(sources))),
                dict(zip(in_memory, leaves("total", len(sources)), strict=False)),
            )
        # Adding zero turns -0.0 into 0.0, so that the sign does not depend on how a schedule pads.
        found = [
            (total_of(own[p] and share * (own[p] or ZERO) for p, share in arriving.items()) or ZERO) + ZERO
            for own in slopes
        ]
        read = [node for node in subterms(found) if node.op == "x"]
        gradients = substituted(found, dict(zip(read, leaves("operand", len(read), len(operands)), strict=True)))
        results = dict(zip((_gradient_of(self.arrays[number]) for number in wanted), gradients, strict=True))
        operands += [self.arrays[int(node.value)] for node in read]
        self._sum(axes, sources, element, results, operands, has_border=bool(added), is_transposed=bool(added))

    def _through_any_reducer(self, wanted: Sequence[int], weights: Sequence[int]) -> None:
        # A bound that depends on the input's size is rounded up, so that few kernels serve all sizes.
        taps = [min(power_of_two_from(a.max_taps() or 1), a.taps_at_any_size() or 2**62) for a in spatial(self._axes)]
        dtypes = tuple(value.dtype for value in self.arrays)
        reducer = replace(self._reducer, results=without_surrogates(self._reducer.results))
        branch, borders = (
            Branch(self._axes, reducer, tuple(source_terms(dtypes)), (), (), self._geometry.taps),
            self._geometry.borders(),
        )
        spec = ChainRuleSpec(dtypes, (branch,), borders, self._fill, (), tuple(taps), tuple(wanted), tuple(weights))
        results = [_gradient_of(self.arrays[n]) for n in wanted] + [_gradient_of(self.parameters[n]) for n in weights]
        self._launch(spec, [self._gradient, *self.arrays], results, has_border=bool(wanted))

    def _to_parameter(self, number: int) -> None:
        parameter, guards_zeros = self.parameters[number], not self._reducer.simple_operators
        seeds = {Term("parameter", value=number): one(parameter.dtype)}
        self._saving, slope = with_state_tangents(self._saving, seeds, guards_zeros)
        axes = self._geometry.with_channels([Whole(math.prod(self._geometry.pooled))])
        sources, (gradient, saved) = [self._gradient, self._save(slope, self._wide)], leaves("source", 2)
        self._sum(axes, sources, [gradient * saved], {_gradient_of(parameter): Term("total")})


def _gradient_of(value: Value) -> Value:
    return value._replace(name=f"gradient of {value.name}")


@memo.remembered
def _saving(request: Request, dtypes: tuple[str, ...], has_border: bool) -> Saving:
    derivation = _Derivation(request, (1,), dtypes)
    reads_inputs = any(name.startswith("input") for kernel in derivation.kernels for name in kernel.reads)
    # Second derivatives need the inputs too, unless the pool is linear or its indices say where each result came from.
    is_selection = derivation.is_plain_extreme and not has_border
    saved = tuple(value.dtype for value in derivation.saved.values())
    return Saving(saved, reads_inputs or len(dtypes) > 1 or (bool(saved) and not is_selection))


def saving_of(request: Request, dtypes: Sequence[str]) -> Saving:
    """The answer is the same for any geometry, so it is derived for one element. Symbolic sizes then stay symbolic."""
    if request.reduction.name == "fractional_max":
        return Saving(("int64",), False)
    window, taps = request.window, request.taps or request.window.tap_count()
    gradient = request.gradient and request.gradient._replace(input_sizes=())
    weight_axes = tuple(own and (0,) for own in request.weight_axes)
    trivial = request._replace(
        window=Window((AxisWindow(),)), order=(), taps=taps, gradient=gradient, weight_axes=weight_axes
    )
    return _saving(trivial, tuple(dtypes), any(axis.mode for axis in window.pooled))


def backward_of(request: Request, shape: Shape, dtypes: Sequence[str]) -> Backward:
    """Both passes of a request that has a `gradient`. The shape and types are those of the forward pass's inputs."""
    assert request.gradient
    inputs = [f"input {number}" for number in range(len(dtypes))]
    outputs = [f"gradient of {name}" for name, need in zip(inputs, request.gradient.needs, strict=True) if need]
    if request.reduction.name == "fractional_max":
        forward, saved = problem_of(request, [shape], dtypes), ["saved 0"]
        kernels = [GradientKernel(fractional_gradient_problem(forward), ("gradient", *saved), tuple(outputs))]
    else:
        derivation = _Derivation(request, shape, dtypes)
        forward, saved, kernels = derivation.forward, [v.name for v in derivation.saved.values()], derivation.kernels
    if request.recomputes:
        again = [GradientKernel(forward, tuple(inputs), ("result", *saved))] * bool(saved)
        return Backward(forward, [*again, *kernels], ["gradient", *inputs], outputs)
    return Backward(forward, kernels, ["gradient", *saved, *inputs * saving_of(request, dtypes).keeps_inputs], outputs)
