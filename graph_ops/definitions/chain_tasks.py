"""The input's gradient for any associative reducer, an axis at a time.

A window's total is `before + tap + after`, whatever `+` is, so the chain rule needs only those three states. Each
window's taps are laid out along a new first axis, where `before` and `after` are themselves sliding windows.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

from hidet.ir.compute import tensor_input

from graph_ops._schedules.generate import Definition
from graph_ops._schedules.nodes import (
    Expr,
    Monoid,
    State,
    cast,
    fold,
    grid,
    index_var,
    select,
    size_symbol,
    window,
)
from graph_ops._schedules.window import Axis, Int, Sliding, least, most, spatial
from graph_ops.definitions.arithmetic import Arithmetic
from graph_ops.definitions.derivatives import is_zero, one, plus, tangents, term, times, where
from graph_ops.definitions.dtypes import FLOATS
from graph_ops.definitions.elementwise import Translation
from graph_ops.definitions.specs import ChainSpec
from graph_ops.definitions.tasks import monoid_of, parameter_inputs, parameters_at, window_count
from graph_ops.definitions.terms import Term, leaves, substituted

States = Callable[[Sequence[Int]], State]  # at a plane and a position on each axis
_ZERO = Term.constant(0.0)


def _kept(shape: Sequence[Int], dtypes: Sequence[str], states: States) -> States:
    coords = [index_var("at") for _ in shape]
    grids = [
        grid("state", shape, coords, value, d, is_kept=True) for value, d in zip(states(coords), dtypes, strict=True)
    ]
    return lambda at: tuple(each[tuple(at)] for each in grids)


def _pulled_back(outputs: Sequence[Term], inputs: Sequence[Term], dtype: str) -> list[Term]:
    """The gradient of each input, given those of the outputs as the leaves `operand`."""
    pulled = []
    for leaf in inputs:
        pairs = zip(leaves("operand", len(outputs)), tangents(outputs, {leaf: one(dtype)}, careful=True), strict=True)
        shares = (where(is_zero(given), None, times(given, slope)) for given, slope in pairs if slope)
        pulled.append(functools.reduce(plus, shares, None) or _ZERO)
    return pulled


def _around(arithmetic: Arithmetic) -> tuple[Term, ...]:
    """`before + x + after`, where the leaves `has` say whether each side holds any tap."""
    count = len(arithmetic.combined)
    state = leaves("x", count)
    for number, side in enumerate(("before", "after")):
        pair = (*leaves(side, count), *state) if side == "before" else (*state, *leaves(side, count))
        joined = substituted(
            arithmetic.combined, dict(zip((*leaves("earlier", count), *leaves("later", count)), pair, strict=True))
        )
        state = tuple(term("Where", Term("has", value=number), *both) for both in zip(joined, state, strict=True))
    return state


class _Pass:
    """Over the axis that is dimension `dimension` of `states`, whose windows have at most `taps`."""

    def __init__(
        self,
        arithmetic: Arithmetic,
        monoid: Monoid,
        states: States,
        shape: Sequence[Int],
        dimension: int,
        axis: Axis,
        taps: int,
    ) -> None:
        self._arithmetic, self._shape, self._dimension, self._axis, self._taps = (
            arithmetic,
            shape,
            dimension,
            axis,
            taps,
        )
        self.shape, dtypes = self._moved(shape, axis.out), arithmetic.state_dtypes

        def tap(at: Sequence[Int]) -> State:
            first, count = axis.reach(at[1 + dimension])
            state = states(self._moved(at[1:], first + at[0] * axis.step))
            return tuple(
                select(at[0] < count, cast(a, d), b) for a, b, d in zip(state, monoid.identity, dtypes, strict=True)
            )

        self._each = each = _kept([taps, *self.shape], dtypes, tap)

        def running(begin: int) -> States:
            def total(at: Sequence[Int]) -> State:
                reach, number = Sliding(taps, taps, taps, begin=begin, end=taps - 1 - begin), index_var("tap")
                return fold(monoid, {number: window(reach, at[0])}, each([number, *at[1:]]))

            return _kept([taps, *self.shape], dtypes, total)

        self._up_to, self._from = running(taps - 1), running(0)

    def _moved(self, at: Sequence[Int], value: Int) -> list[Int]:
        return [*at[: self._dimension], value, *at[self._dimension + 1 :]]

    def totals(self, at: Sequence[Int]) -> State:
        return self._from([0, *at])

    def gradients(self, of_totals: States, dtype: str) -> States:
        axis, count, last = self._axis, len(self._arithmetic.combined), self._taps - 1
        pulled = _pulled_back(_around(self._arithmetic), leaves("x", count), dtype)
        pulled = [
            value if own in FLOATS else _ZERO for value, own in zip(pulled, self._arithmetic.state_dtypes, strict=True)
        ]
        adding = monoid_of(Arithmetic.of_sums(dtype, tuple(pulled), ()))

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

        return _kept(self._shape, [dtype] * count, gathered)


def chain_gradient(spec: ChainSpec, sizes: list[Expr]) -> Definition:
    reducer, arithmetic, planes = spec.reducer, spec.reducer.arithmetic, size_symbol("planes")
    monoid, count = monoid_of(arithmetic), len(arithmetic.element)
    wide = "float64" if "float64" in (spec.dtype, *arithmetic.state_dtypes) else "float32"
    shape = [planes, *(axis.size for axis in spec.axes)]
    gradient = tensor_input("gradient", reducer.gives[0], [planes, *(axis.out for axis in spec.axes)])
    x, parameters = tensor_input("x", spec.dtype, shape), parameter_inputs(reducer.parameters, [planes], spec.axes)

    def evaluated(terms: Sequence[Term], at: Sequence[Int], **known: Sequence[Expr]) -> State:
        return tuple(
            map(Translation({"parameter": parameters_at(parameters, at[:1], at[1:], spec.axes), **known}), terms)
        )

    passes: list[_Pass] = []
    for number, axis in reversed(list(enumerate(spatial(spec.axes)))):  # the last first, which keeps row-major order
        states = passes[-1].totals if passes else lambda at: evaluated(arithmetic.element, at, x=[x[tuple(at)]])
        passes.append(
            _Pass(
                arithmetic, monoid, states, passes[-1].shape if passes else shape, 1 + number, axis, spec.taps[number]
            )
        )

    def of_totals(at: Sequence[Int]) -> State:
        taps = window_count(spec.axes, at[1:], reducer.count_padding, wide)
        pulled = _pulled_back(arithmetic.results, leaves("total", count), wide)
        return evaluated(pulled, at, total=passes[-1].totals(at), count=[taps], operand=[gradient[tuple(at)]])

    gradients = _kept(passes[-1].shape, [wide] * count, of_totals)
    for each in reversed(passes):
        gradients = each.gradients(gradients, wide)
    coords = [index_var("at") for _ in shape]
    (value,) = evaluated(
        _pulled_back(arithmetic.element, [Term("x")], wide), coords, x=[x[tuple(coords)]], operand=gradients(coords)
    )
    return Definition([gradient, x, *parameters], [grid("result", shape, coords, value, spec.dtype)], [planes, *sizes])
