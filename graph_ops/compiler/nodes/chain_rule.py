"""The input's gradient for any associative reducer, an axis at a time.

A window's total is `before + tap + after`, whatever `+` is, so the chain rule needs only those three states. Each
window's taps are laid out along a new first axis, where `before` and `after` are themselves sliding windows.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from hidet.ir.compute import tensor_input

from graph_ops._schedules.generate import Definition
from graph_ops._schedules.nodes import (
    Expr,
    State,
    cast,
    fold,
    grid,
    index_var,
    select,
    size_symbol,
    window,
)
from graph_ops._schedules.window import Axis, Int, Sliding, flatten, least, most, spatial
from graph_ops.compiler.nodes.expressions import Translation
from graph_ops.compiler.nodes.pooling import monoid_of, parameter_inputs, parameters_at, source_inputs, window_count
from graph_ops.definitions.dtypes import FLOATS
from graph_ops.definitions.gradients.tangents import one, tangents, total_of, zero_where_zero
from graph_ops.definitions.reducers.traced import TracedReducer
from graph_ops.definitions.specs import ChainRuleSpec
from graph_ops.definitions.terms import ZERO, Term, leaves, substituted, term

States = Callable[[Sequence[Int]], State]  # given a plane, and a position on each axis


def _stored(shape: Sequence[Int], dtypes: Sequence[str], states: States) -> States:
    """The same states, computed once into a workspace."""
    coords = [index_var("at") for _ in shape]
    grids = [
        grid("state", shape, coords, value, d, is_kept=True) for value, d in zip(states(coords), dtypes, strict=True)
    ]
    return lambda at: tuple(each[tuple(at)] for each in grids)


def _pulled_back(outputs: Sequence[Term], inputs: Sequence[Term], dtype: str) -> list[Term]:
    """The gradient of each input. The outputs' gradients are the "operand" leaves."""
    pulled = []
    for leaf in inputs:
        slopes = tangents(outputs, {leaf: one(dtype)}, guards_zeros=True)
        pairs = zip(leaves("operand", len(outputs)), slopes, strict=True)
        pulled.append(total_of(slope and zero_where_zero([given], given * slope) for given, slope in pairs) or ZERO)
    return pulled


def _around(reducer: TracedReducer) -> tuple[Term, ...]:
    """The terms for `before + x + after`. The two "has" leaves say whether each side holds any tap."""
    count = len(reducer.combined)
    state = leaves("x", count)
    for number, side in enumerate(("before", "after")):
        pair = (*leaves(side, count), *state) if side == "before" else (*state, *leaves(side, count))
        joined = substituted(
            reducer.combined, dict(zip((*leaves("earlier", count), *leaves("later", count)), pair, strict=True))
        )
        state = tuple(term("where", Term("has", value=number), *both) for both in zip(joined, state, strict=True))
    return state


class _AxisPass:
    """The reduction along one `dimension` of `states`, and its gradient. No window has more than `taps`."""

    def __init__(
        self, reducer: TracedReducer, states: States, shape: Sequence[Int], dimension: int, axis: Axis, taps: int
    ) -> None:
        self._reducer, self._shape, self._dimension, self._axis, self._taps = reducer, shape, dimension, axis, taps
        monoid = monoid_of(reducer)
        self.shape, dtypes = self._moved(shape, axis.out), reducer.state_dtypes

        def tap(at: Sequence[Int]) -> State:
            first, count = axis.reach(at[1 + dimension])
            state = states(self._moved(at[1:], first + at[0] * axis.step))
            return tuple(
                select(at[0] < count, cast(a, d), b) for a, b, d in zip(state, monoid.identity, dtypes, strict=True)
            )

        self._each = each = _stored([taps, *self.shape], dtypes, tap)

        def running(begin: int) -> States:
            def total(at: Sequence[Int]) -> State:
                reach, number = Sliding(taps, taps, taps, begin=begin, end=taps - 1 - begin), index_var("tap")
                return fold(monoid, {number: window(reach, at[0])}, each([number, *at[1:]]))

            return _stored([taps, *self.shape], dtypes, total)

        self._up_to, self._from = running(taps - 1), running(0)

    def _moved(self, at: Sequence[Int], value: Int) -> list[Int]:
        return [*at[: self._dimension], value, *at[self._dimension + 1 :]]

    def totals(self, at: Sequence[Int]) -> State:
        return self._from([0, *at])

    def gradients(self, of_totals: States, dtype: str) -> States:
        axis, count, last = self._axis, len(self._reducer.combined), self._taps - 1
        pulled = _pulled_back(_around(self._reducer), leaves("x", count), dtype)
        pulled = [
            value if own in FLOATS else ZERO for value, own in zip(pulled, self._reducer.state_dtypes, strict=True)
        ]
        adding = monoid_of(TracedReducer.of_sums(dtype, pulled))

        def gathered(at: Sequence[Int]) -> State:
            position, output = at[self._dimension], index_var("window")
            (first, taps), there = axis.reach(output), self._moved(at, output)
            tap = least(most(position - first, 0) // axis.step, last)
            known: Mapping[str, Sequence[Expr]] = {
                "x": self._each([tap, *there]),
                "before": self._up_to([most(tap - 1, 0), *there]),
                "after": self._from([least(tap + 1, last), *there]),
                "has": [tap > 0, tap + 1 < taps],
                "operand": of_totals(there),
            }
            return fold(adding, {output: window(axis.transposed(), position)}, list(map(Translation(known), pulled)))

        return _stored(self._shape, [dtype] * count, gathered)


def chain_gradient(spec: ChainRuleSpec, sizes: list[Expr]) -> Definition:
    (branch,), planes = spec.branches, size_symbol("planes")
    reducer, axes = branch.reducer, branch.axes
    wide = "float64" if "float64" in (*spec.sources, *reducer.state_dtypes) else "float32"
    shape = [planes, *(axis.size for axis in axes)]
    gradient = tensor_input("gradient", reducer.result_dtypes[0], [planes, *(axis.out for axis in axes)])
    sources, parameters = source_inputs(spec, [planes], axes), parameter_inputs(spec.parameters, [planes], axes)

    def evaluated(terms: Sequence[Term], at: Sequence[Int], **known: Sequence[Expr]) -> State:
        position = cast(flatten(at[1 : 1 + len(spatial(axes))], shape[1 : 1 + len(spatial(axes))]), "int64")
        placed = {"parameter": parameters_at(parameters, at[:1], at[1:], axes), "position": [position]}
        return tuple(map(Translation(placed | known), terms))

    def elements(at: Sequence[Int]) -> State:
        return evaluated(reducer.element, at, x=[source[tuple(at)] for source in sources])

    passes: list[_AxisPass] = []
    for number, axis in reversed(list(enumerate(spatial(axes)))):  # the last axis first, which keeps row-major order
        states, before = (passes[-1].totals, passes[-1].shape) if passes else (elements, shape)
        passes.append(_AxisPass(reducer, states, before, 1 + number, axis, spec.taps[number]))

    def of_totals(at: Sequence[Int]) -> State:
        taps = window_count(axes, at[1:], reducer.count_padding, wide)
        pulled = _pulled_back(reducer.results, leaves("total", len(reducer.element)), wide)
        return evaluated(pulled, at, total=passes[-1].totals(at), count=[taps], operand=[gradient[tuple(at)]])

    gradients = _stored(passes[-1].shape, [wide] * len(reducer.element), of_totals)
    for each in reversed(passes):
        gradients = each.gradients(gradients, wide)
    coords = [index_var("at") for _ in shape]
    pulled = _pulled_back(reducer.element, [Term("x", value=number) for number in spec.wanted], wide)
    values = evaluated(pulled, coords, x=[source[tuple(coords)] for source in sources], operand=gradients(coords))
    outputs = [grid("result", shape, coords, v, spec.sources[n]) for v, n in zip(values, spec.wanted, strict=True)]
    return Definition([gradient, *sources, *parameters], outputs, [planes, *sizes])
