"""Reverse-mode differentiation of a request: what its forward pass saves, and the kernels of its backward pass.

| Gradient of | Method |
|---|---|
| An input, through a sum | Each element gathers the gradients of the windows that hold it, by the transposed windows |
| An input, through rescaled sums | The same, with a monoid that rescales those gradients; see `rescaled.py` |
| An input, through an extreme or the k largest | The forward pass saves positions, and the gradient is routed there |
| An input, through an order statistic | The same, once the first tap with the saved value is found |
| An input, through any other state | The chain rule, tap by tap, in `compiler/nodes/chain_rule.py` |
| Weights that a sum is linear in | The correlation of the input with the result's gradient |
| Other weights | The chain rule, as for an input |
| A parameter | The forward pass saves the result's derivative by it, and a dot product with the gradient follows |
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from graph_ops import memo
from graph_ops._schedules.window import Whole, power_of_two_from, spatial
from graph_ops.definitions.dtypes import FLOATS, limits, require_dtype
from graph_ops.definitions.geometry import Geometry
from graph_ops.definitions.gradients import rescaled
from graph_ops.definitions.gradients.kernels import GradientKernel, KernelList, Value
from graph_ops.definitions.gradients.selections import with_positions
from graph_ops.definitions.gradients.structure import PartGroup, groups_of
from graph_ops.definitions.gradients.tangents import (
    degree_in,
    one,
    tangents,
    total_of,
    with_state_tangents,
    without_surrogates,
    zero_where_zero,
)
from graph_ops.definitions.index_problems import fractional_gradient_problem
from graph_ops.definitions.problems import check_inputs, fills_of, pool_problem, problem_of, reducer_of
from graph_ops.definitions.reducers.decay import weight_powers
from graph_ops.definitions.reducers.indices import position_dtype, with_position
from graph_ops.definitions.reducers.resolve import value_count
from graph_ops.definitions.reducers.statistics import STATISTICS
from graph_ops.definitions.reducers.traced import WEIGHT, TracedReducer, weight_product
from graph_ops.definitions.requests import Request
from graph_ops.definitions.specs import (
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
from graph_ops.errors import ArgumentError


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


class _WindowGradients:
    """Terms for the gradient of each window's total. `sources` are the tensors that they read."""

    def __init__(self, derivation: _Derivation) -> None:
        self._derivation, self.sources = derivation, list(derivation.gradients)

    def saved(self, value: Term, dtype: str) -> Term:
        """A term of the total, which the forward pass then saves."""
        if (tensor := self._derivation.save(value, dtype)) not in self.sources:
            self.sources.append(tensor)
        return Term("source", value=self.sources.index(tensor))

    def along(self, direction: Mapping[Term, Term]) -> Term:
        """The gradient in this direction among the total's parts."""
        reducer, shares = self._derivation.reducer, list[Term | None]()
        for given, result in zip(leaves("source", reducer.values), reducer.results, strict=True):
            (slope,) = tangents([result], direction)
            if slope and mentions([slope], "total"):
                share = given * self.saved(slope, self._derivation.wide)
                shares.append(zero_where_zero([given], share) if self._derivation.has_undefined_windows else share)
            else:
                shares += tangents([result], {total: given * component for total, component in direction.items()})
        return total_of(shares) or ZERO

    def of_part(self, part: int) -> Term:
        return self.along({Term("total", value=part): one(self._derivation.wide)})


class _Derivation:
    def __init__(self, request: Request, shape: Shape, dtypes: Sequence[str]) -> None:
        assert request.gradient
        check_inputs(request.reduction, dtypes)
        whole = reducer_of(request, dtypes[0], has_surrogates=True)
        if whole.pivot:
            raise ArgumentError(f"a tensor requires grad, but {request.reduction.name!r} has no gradient")
        self._geometry = geometry = Geometry.of(request, shape)
        require_dtype(result := whole.result_dtypes[0], FLOATS, "the gradient")
        values, count, needs = whole.values, len(dtypes) - request.parameters, request.gradient.needs
        self.reducer = replace(whole, results=whole.results[:values], result_dtypes=(result,) * values, failure="")
        self._saving = self.reducer  # it grows the parts of the state that the saved values need
        self.wide = "float64" if "float64" in (*dtypes[:count], *whole.state_dtypes) else "float32"
        # A statistic of too few taps is NaN, and so is its slope, which must not reach a loss that leaves it out.
        self.has_undefined_windows = request.reduction.name in STATISTICS
        self._axes, self._fills = geometry.axes(not whole.ranks), fills_of(request, dtypes[0])
        self._has_border = any(axis.mode for axis in request.window.pooled)
        self._index_dtype = request.reduction.index_dtype or request.gradient.index_dtype
        self._arrays = [Value(f"input {n}", geometry.input_shape, dtype) for n, dtype in enumerate(dtypes[:count])]
        shapes = geometry.parameter_shapes(request.parameters)
        types = whole.parameter_dtypes + (geometry.bounds.dtypes if geometry.bounds else ())
        self._parameters = [Value(f"input {count + n}", shapes[n], dtype) for n, dtype in enumerate(types)]
        self._weights = [number for number, weight_axes in enumerate(request.weight_axes) if weight_axes is not None]
        self.gradients = [Value(f"gradient {n}", geometry.output_shape, result) for n in range(values)]
        self.saved: dict[Term, Value] = {}
        self._list = KernelList(geometry, self._axes, self.reducer, self._parameters, self.wide)
        self.kernels, wanted = self._list.kernels, [number for number in range(count) if needs[number]]
        self.is_plain_extreme = (whole.element, whole.results) == ((Term("x"),), (Term("total"),)) and (
            whole.simple_operators in (("max",), ("min",)) and result == dtypes[0] and count == 1
        )
        wanted_weights = [number for number in self._weights if needs[count + number]]
        self._unweighted, self._weight_powers = self._linear_form(len(request.tangents) > 0)
        self._groups = [group for group in groups_of(self.reducer) if any(map(self._has_slope, group.parts))]
        if wanted and self.is_plain_extreme:
            self._route(self._positions(self._groups[0]), self.gradients, self._arrays[0].gradient)
        elif request.centre is None and all(map(self._has_a_method, self._groups)):
            if wanted:
                self._to_inputs(wanted)
            for number in wanted_weights:
                self._to_weights(number)
        elif wanted or wanted_weights:
            self._through_any_reducer(wanted, wanted_weights)
        own = range(len(whole.parameter_dtypes))
        for number in (n for n in own if needs[count + n] and n not in self._weights):
            self._to_parameter(number)
        results = without_surrogates([*self.reducer.results, *self.saved, *whole.results[values:]])
        types = (*self.reducer.result_dtypes, *(v.dtype for v in self.saved.values()), *whole.result_dtypes[values:])
        saving = replace(self._saving, results=results, result_dtypes=types, failure=whole.failure)
        if mentions(whole.results, "with_gradient_of"):
            saving = saving.without_unused_parts()
        branch = Branch.of(self._axes, saving, source_terms(dtypes[:count]), (), geometry.taps)
        self.forward = pool_problem(geometry, branch, dtypes[:count], self._fills)

    def _linear_form(self, has_tangents: bool) -> tuple[tuple[Term, ...], list[int | None]]:
        """Each part of the element with a weight of 1, and the power of the weight that multiplies it, if one does."""
        element = self.reducer.element
        if mentions(element, "weight"):  # the weights decay
            return substituted(element, {WEIGHT: one(self.wide)}), [*weight_powers(element)]
        if not self._weights:
            return element, [0] * len(element)
        if has_tangents:
            return element, [None] * len(element)
        element = substituted(element, {weight_product(self._weights[0], len(self._weights)): WEIGHT})
        degrees = [degree_in(part, WEIGHT) for part in element]
        return substituted(element, {WEIGHT: one(self.wide)}), [n if n in (0, 1, 2) else None for n in degrees]

    def _has_slope(self, part: int) -> bool:
        slopes = tangents(self.reducer.results, {Term("total", value=part): one(self.wide)})
        return self.reducer.state_dtypes[part] in FLOATS and any(slopes)

    def _has_a_method(self, group: PartGroup) -> bool:
        """Only sums may have weights. Rescaled gradients cannot be folded in from a border."""
        if group.kind == "sum":
            return self._weight_powers[group.parts[0]] is not None
        has_weights = any(self._weight_powers[part] != 0 for part in group.parts)
        return not has_weights and (group.kind == "selection" or (group.kind == "rescaled" and not self._has_border))

    def save(self, result: Term, dtype: str) -> Value:
        return self.saved.setdefault(result, Value(f"saved {len(self.saved)}", self.gradients[0].shape, dtype))

    def _to_weights(self, number: int) -> None:
        parts = [group.parts[0] for group in self._groups if self._weight_powers[group.parts[0]]]
        if not parts:
            self._through_any_reducer([], [number])
            return
        windows, powers = _WindowGradients(self), tuple(self._weight_powers[part] or 0 for part in parts)
        shares = self._list.at_each_window("weighted", windows.sources, [*map(windows.of_part, parts)])
        others = [Term("parameter", value=other) for other in self._weights if other != number]
        element = [
            functools.reduce(Term.__mul__, [*others * power, self._unweighted[part]])
            for part, power in zip(parts, powers, strict=True)
        ]
        reducer = replace(TracedReducer.of_sums(self.wide, element), parameter_dtypes=self.reducer.parameter_dtypes)
        dtypes, geometry = tuple(value.dtype for value in self._arrays), self._geometry
        branch = Branch(self._axes, reducer, tuple(source_terms(dtypes)), (), (), geometry.taps)
        spec = CorrelationSpec(dtypes, branch, geometry.borders(), self._fills, (), number, powers)
        self._list.launch(spec, [*self._arrays, *shares], [self._parameters[number].gradient])

    def _position_dtype(self, group: PartGroup) -> str:
        return position_dtype(self.reducer.state_dtypes[group.parts[0]], self._geometry.plane_size)

    def _positions(self, group: PartGroup) -> list[Value]:
        """For each part of a selection, the position of the tap that it came from, or -1."""
        if self.reducer.ranks:
            return [self._first_tap_with(group.parts[0])]
        if self.reducer.operators[group.parts[0]]:  # a lone extreme follows PyTorch's rule for NaN
            self._saving, *indices = with_position(self._saving, group.parts[0], self._position_dtype(group))
        else:
            self._saving, indices = with_positions(self._saving, group, self._position_dtype(group))
        return [self.save(index, self._index_dtype) for index in indices]

    def _route(self, indices: Sequence[Value], gradients: Sequence[Value], result: Value) -> None:
        spec = IndexSpec("extreme_gradient", gradients[0].dtype, indices[0].dtype, self._axes, routes=len(indices))
        spec = replace(spec, is_plain_extreme=self.is_plain_extreme and not self._geometry.taps)
        self._list.launch(spec, [*gradients, *indices], [result], has_border=True)

    def _first_tap_with(self, part: int) -> Value:
        """Finds the position of the first tap that has a selected key, or -1."""
        reducer, geometry, dtype = self.reducer, self._geometry, position_dtype(self.wide, self._geometry.plane_size)
        key, none = self.save(Term("total", value=part), reducer.state_dtypes[part]), Term.constant(limits(dtype)[1])
        is_present = term("lt", Term.constant(0), reducer.element[0])
        is_selected = term("logical_and", term("eq", reducer.element[part], Term("operand")), is_present)
        finding = TracedReducer(
            (none,),
            (term("where", is_selected, Term("position"), none),),
            (term("min", Term("earlier"), Term("later")),),
            (term("where", term("eq", Term("total"), none), Term.constant(-1), Term("total")),),
            (dtype,),
            (dtype,),
            commutative=True,
        )
        dtypes, index = tuple(value.dtype for value in self._arrays), Value(f"index {part}", key.shape, dtype)
        branch = Branch.of(self._axes, finding, source_terms(dtypes), (), geometry.taps)
        spec = PoolSpec(dtypes, branch, geometry.borders(), self._fills, (), (key.dtype,))
        self._list.launch(spec, [*self._arrays, key], [index])
        return index

    def _routes(self, moving: Collection[int]) -> dict[int, tuple[list[Value], list[Value]]]:
        """For each `moving` part of an element that selections take: their indices, and their gradients."""
        windows, found = _WindowGradients(self), list[tuple[int, Value, Term]]()
        for group in (group for group in self._groups if group.kind == "selection" and set(group.origins) & {*moving}):
            for part, origin, index in zip(group.parts, group.origins, self._positions(group), strict=True):
                if origin is not None and origin in moving and self._has_slope(part):
                    found.append((origin, index, windows.of_part(part)))
        shares = self._list.at_each_window("share", windows.sources, [gradient for *_, gradient in found])
        routes: dict[int, tuple[list[Value], list[Value]]] = {}
        for (origin, index, _), share in zip(found, shares, strict=True):
            # The ranks of one order statistic all take the same key.
            indices, gradients = routes.setdefault(min(origin, 1) if self.reducer.ranks else origin, ([], []))
            indices.append(index)
            gradients.append(share)
        return routes

    def _gathering(self, added: Sequence[int], windows: _WindowGradients) -> TracedReducer:
        """The reducer that sums, for each element, what these parts of its windows' totals pass to it."""
        shares = [*map(windows.of_part, added)]
        for number, part in enumerate(added):
            for _ in range(self._weight_powers[part] or 0):
                weight = weight_product(self._weights[0], len(self._weights)) if self._weights else WEIGHT
                shares[number] = weight * shares[number]
        return TracedReducer.of_sums(self.wide, shares)

    def _with_rescaled(
        self, gathering: TracedReducer, group: PartGroup, windows: _WindowGradients
    ) -> tuple[TracedReducer, Sequence[Term]]:
        dtypes = [self.reducer.state_dtypes[group.parts[0]], *[self.wide] * len(group.parts[1:])]
        element = [
            windows.saved(Term("total", value=group.parts[0]), dtypes[0]),
            *map(windows.of_part, group.parts[1:]),
        ]
        if not rescaled.is_blind_to_the_peak(self.reducer, group):
            dtypes += [self._position_dtype(group), self.wide]
            self._saving, position = rescaled.with_peak_position(self._saving, group, dtypes[-2])
            element.append(windows.saved(position, "int32" if self._index_dtype == "uint16" else self._index_dtype))
            element.append(windows.along(rescaled.tangents_by_the_peak(group, self.wide)))
        return rescaled.with_gathering(gathering, group, element, dtypes)

    def _to_inputs(self, wanted: Sequence[int]) -> None:
        """First the gradient of each part of an element's state is found, and then `map`'s slopes are applied."""
        x, seeds = self._arrays[0], [{Term("x", value=number): one(self.wide)} for number in wanted]
        slopes = [tangents(self._unweighted, seed) for seed in seeds]
        moving = {part for by_part in slopes for part, slope in enumerate(by_part) if slope}
        groups = [group for group in self._groups if moving & set(group.parts)]
        added = [group.parts[0] for group in groups if group.kind == "sum"]
        routes, first = self._routes(moving), self._arrays[wanted[0]]
        if len(wanted) == len(routes) == len(groups) == 1 and first.dtype == self.wide:
            ((part, route),) = routes.items()
            if slopes[0][part] == one(self.wide):
                return self._route(*route, first.gradient)
        in_memory = {part: Value(f"part {part}", x.shape, self.wide) for part in routes}
        for part, route in routes.items():
            self._route(*route, in_memory[part])
        windows, totals = _WindowGradients(self), leaves("total", len(added))
        gathering = self._gathering(added, windows)
        reads_inputs = mentions([by_part[part] or ZERO for by_part in slopes for part in (*added, *routes)], "x")
        if added and self._geometry.borders() and (routes or reads_inputs):
            # The last kernel reads tensors that have no border, so the sums are folded before it.
            sums = {part: Value(f"part {part}", x.shape, self.wide) for part in added}
            self._list.pool(None, windows.sources, gathering, dict(zip(sums.values(), totals, strict=True)))
            in_memory, added, gathering = in_memory | sums, [], TracedReducer.of_sums(self.wide, [])
        shares: list[list[Term | None]] = [[] for _ in wanted]
        for group in (group for group in groups if group.kind == "rescaled"):
            gathering, gathered = self._with_rescaled(gathering, group, windows)
            for summands, seed in zip(shares, seeds, strict=True):
                summands.append(rescaled.element_gradient(self.reducer, group, gathered, seed))
        if gathering.element:
            axes, sources, operands = None, windows.sources, list(in_memory.values())
            arriving = dict(
                zip((*added, *in_memory), (*totals[: len(added)], *leaves("operand", len(operands))), strict=True)
            )
        else:
            borders = self._geometry.borders() or [None] * len(self._axes)
            axes = self._list.elementwise([(b or a).size for a, b in zip(spatial(self._axes), borders, strict=False)])
            sources, operands = list(in_memory.values()) or [x], []
            gathering = TracedReducer.of_sums(self.wide, leaves("source", len(sources)))
            arriving = dict(zip(in_memory, leaves("total", len(sources)), strict=False))
        for summands, slope in zip(shares, slopes, strict=True):
            summands += [slope[part] and share * (slope[part] or ZERO) for part, share in arriving.items()]
        # Adding zero turns -0.0 into 0.0, so that the sign does not depend on how a schedule pads.
        found = [(total_of(summands) or ZERO) + ZERO for summands in shares]
        read = [node for node in subterms(found) if node.op == "x"]
        places = {x: Term("operand", x.dtype, value=len(operands) + number) for number, x in enumerate(read)}
        results = dict(zip((self._arrays[n].gradient for n in wanted), substituted(found, places), strict=True))
        operands += [self._arrays[int(node.value)] for node in read]
        return self._list.pool(axes, sources, gathering, results, operands)

    def _through_any_reducer(self, wanted: Sequence[int], weights: Sequence[int]) -> None:
        if (bounds := self._geometry.bounds) and not bounds.are_disjoint:
            raise ArgumentError(
                "a tensor requires grad, but this statistic's state is not made of sums and extremes; it has a "
                "gradient in segments, and not in overlapping windows that the data defines"
            )
        # A bound that depends on the input's size is rounded up, so that few kernels serve all sizes.
        taps = [min(power_of_two_from(a.max_taps() or 1), a.taps_at_any_size() or 2**62) for a in spatial(self._axes)]
        dtypes, geometry = tuple(value.dtype for value in self._arrays), self._geometry
        reducer = replace(self.reducer, results=without_surrogates(self.reducer.results))
        branch = Branch(self._axes, reducer, tuple(source_terms(dtypes)), (), (), geometry.taps)
        fields = geometry.borders(), self._fills, (), tuple(taps), tuple(wanted), tuple(weights)
        results = [self._arrays[n].gradient for n in wanted] + [self._parameters[n].gradient for n in weights]
        self._list.launch(
            ChainRuleSpec(dtypes, branch, *fields), [*self.gradients, *self._arrays], results, bool(wanted)
        )

    def _to_parameter(self, number: int) -> None:
        parameter, guards_zeros = self._parameters[number], not self.reducer.simple_operators
        seeds = {Term("parameter", value=number): one(parameter.dtype)}
        self._saving, slopes = with_state_tangents(self._saving, seeds, guards_zeros)
        windows = _WindowGradients(self)
        pairs = zip(leaves("source", len(slopes)), slopes, strict=True)
        product = total_of(given * windows.saved(slope, self.wide) for given, slope in pairs) or ZERO
        axes = self._geometry.with_channels([Whole(math.prod(self._geometry.pooled))])
        summing = TracedReducer.of_sums(self.wide, [product])
        self._list.pool(axes, windows.sources, summing, {parameter.gradient: Term("total")})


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
    weight_axes = tuple(weight_axes and (0,) for weight_axes in request.weight_axes)
    has_border = any(axis.mode for axis in window.pooled)
    trivial = request._replace(
        window=Window((AxisWindow(mode="wrap" * has_border, bounds=window.bounds),)),
        order=(),
        taps=taps,
        gradient=gradient,
        weight_axes=weight_axes,
        centre=request.centre and (),
    )
    return _saving(trivial, tuple(dtypes), has_border)


def backward_of(request: Request, shape: Shape, dtypes: Sequence[str]) -> Backward:
    """Both passes of a request that has a `gradient`. The shape and types are those of the forward pass's inputs."""
    assert request.gradient
    inputs = [f"input {number}" for number in range(len(dtypes))]
    outputs = [f"gradient of {name}" for name, need in zip(inputs, request.gradient.needs, strict=True) if need]
    gradients = [f"gradient {number}" for number in range(value_count(request.reduction, dtypes[0]))]
    if request.reduction.name == "fractional_max":
        forward, saved = problem_of(request, [shape], dtypes), ["saved 0"]
        kernels = [GradientKernel(fractional_gradient_problem(forward), (*gradients, *saved), tuple(outputs))]
    else:
        reducer_of(request, dtypes[0], shape)  # refuses a window with too many taps
        derivation = _Derivation(request, shape, dtypes)
        forward, saved, kernels = derivation.forward, [v.name for v in derivation.saved.values()], derivation.kernels
    if request.recomputes:
        again = [GradientKernel(forward, tuple(inputs), (*(f"unused {name}" for name in gradients), *saved))] * bool(
            saved
        )
        return Backward(forward, [*again, *kernels], [*gradients, *inputs], outputs)
    return Backward(forward, kernels, [*gradients, *saved, *inputs * saving_of(request, dtypes).keeps_inputs], outputs)
