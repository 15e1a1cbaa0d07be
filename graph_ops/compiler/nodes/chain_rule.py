"""The input's gradient for any associative reducer.

A window's total is `before + tap + after`, whatever `+` is, so the chain rule needs only those three states. Each
window's taps are laid out along a new first axis, where `before` and `after` are themselves sliding windows.

A small window needs no such layout. Its reduction is unrolled, and run forwards and then backwards in registers.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from hidet.ir import expr
from hidet.ir.compute import tensor_input

from graph_ops._schedules.generate import Definition
from graph_ops._schedules.nodes import (
    Expr,
    Monoid,
    State,
    all_of,
    between,
    cast,
    fold,
    grid,
    index_var,
    select,
    size_symbol,
    unguarded,
    window,
    within,
)
from graph_ops._schedules.window import Axis, Covering, Int, Sliding, ceil_div, flatten, least, most, spatial, unflatten
from graph_ops.compiler.nodes.bounded import Ranged
from graph_ops.compiler.nodes.expressions import Translation
from graph_ops.compiler.nodes.pooling import (
    Parameters,
    border_leaf,
    count_leaves,
    fold_window,
    monoid_of,
    or_identity,
    source_inputs,
    window_count,
    with_bounds,
)
from graph_ops.definitions.dtypes import FLOATS
from graph_ops.definitions.gradients.tangents import one, tangents, total_of, zero_where_zero
from graph_ops.definitions.reducers.traced import TracedReducer
from graph_ops.definitions.specs import ChainRuleSpec, TapLayout
from graph_ops.definitions.terms import ZERO, Term, leaves, substituted, subterms, term

States = Callable[[Sequence[Int]], State]  # given a plane, and a position on each axis
_MOST_UNROLLED_TAPS, _MOST_UNROLLED_TERMS = 27, 400  # beyond these, the build takes seconds


def _stored(shape: Sequence[Int], dtypes: Sequence[str], states: States) -> States:
    """The same states, computed once into a workspace."""
    coords = [index_var("at") for _ in shape]
    grids = [
        grid("state", shape, coords, value, d, is_kept=True) for value, d in zip(states(coords), dtypes, strict=True)
    ]
    return lambda at: tuple(each[tuple(at)] for each in grids)


def _read_once(values: Sequence[Expr], dtypes: Sequence[str], is_real: Expr = True) -> list[Expr]:
    """Guards each read by itself. Otherwise every `where` above it becomes a branch, which shares no arithmetic."""
    pairs = zip(values, dtypes, strict=True)
    return [unguarded(value if is_real is True else select(is_real, value, cast(0, dtype))) for value, dtype in pairs]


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


def _tap_gradient(reducer: TracedReducer, known: Mapping[str, Sequence[Expr]], dtype: str) -> State:
    """The gradient of a tap's state. The leaves are those of `_around`, and the total's gradient as "operand"."""
    pulled = _pulled_back(_around(reducer), leaves("x", len(reducer.combined)), dtype)
    floats = (
        value if part_dtype in FLOATS else ZERO for value, part_dtype in zip(pulled, reducer.state_dtypes, strict=True)
    )
    return tuple(map(Translation(known), floats))


class _TapRows:
    """Each window's taps along a new first axis, and the totals before and after each of them."""

    def __init__(self, reducer: TracedReducer, taps: int, shape: Sequence[Int], tap: States) -> None:
        self._reducer, self._last, dtypes, monoid = reducer, taps - 1, reducer.state_dtypes, monoid_of(reducer)
        self._each = each = _stored([taps, *shape], dtypes, tap)

        def running(begin: int) -> States:
            def total(at: Sequence[Int]) -> State:
                reach, number = Sliding(taps, taps, taps, begin=begin, end=taps - 1 - begin), index_var("tap")
                return fold(monoid, {number: window(reach, at[0])}, each([number, *at[1:]]))

            return _stored([taps, *shape], dtypes, total)

        self._up_to, self._from = running(taps - 1), running(0)

    def totals(self, at: Sequence[Int]) -> State:
        return self._from([0, *at])

    def tap_gradient(
        self, tap: Int, output: Sequence[Int], count: Int, of_total: State, dtype: str, is_real: Expr = True
    ) -> State:
        """The gradient of one tap's state, in a window of `count` taps whose total has the gradient `of_total`."""
        types = self._reducer.state_dtypes
        known: Mapping[str, Sequence[Expr]] = {
            "x": _read_once(self._each([tap, *output]), types, is_real),
            "before": _read_once(self._up_to([most(tap - 1, 0), *output]), types, is_real),
            "after": _read_once(self._from([least(tap + 1, self._last), *output]), types, is_real),
            "has": [tap > 0, tap + 1 < count],
            "operand": _read_once(of_total, [dtype] * len(types), is_real),
        }
        return _tap_gradient(self._reducer, known, dtype)


def _adding(dtype: str, parts: int) -> Monoid:
    return monoid_of(TracedReducer.of_sums(dtype, [ZERO] * parts))


class _AxisPass:
    """The reduction along one `dimension` of `states`, and its gradient. No window has more than `taps`."""

    def __init__(
        self, reducer: TracedReducer, states: States, shape: Sequence[Int], dimension: int, axis: Axis, taps: int
    ) -> None:
        self._parts, self._shape, self._dimension, self._axis, self._taps = (
            len(reducer.element),
            shape,
            dimension,
            axis,
            taps,
        )
        self.shape = self._moved(shape, axis.out)

        def tap(at: Sequence[Int]) -> State:
            first, count = axis.reach(at[1 + dimension])
            state = states(self._moved(at[1:], first + at[0] * axis.step))
            return tuple(or_identity(at[0] < count, state, monoid_of(reducer)))

        self.rows = _TapRows(reducer, taps, self.shape, tap)

    def _moved(self, at: Sequence[Int], value: Int) -> list[Int]:
        return [*at[: self._dimension], value, *at[self._dimension + 1 :]]

    def gradients(self, of_totals: States, dtype: str) -> States:
        def gathered(at: Sequence[Int]) -> State:
            axis, position, output = self._axis, at[self._dimension], index_var("window")
            (first, count), there = axis.reach(output), self._moved(at, output)
            tap = least(most(position - first, 0) // axis.step, self._taps - 1)
            share = self.rows.tap_gradient(tap, there, count, of_totals(there), dtype, within(output, axis.out))
            return fold(_adding(dtype, self._parts), {output: window(axis.transposed(), position)}, share)

        return _stored(self._shape, [dtype] * self._parts, gathered)


def _gathered(
    axes: Sequence[Axis], planes: Int, taps: Sequence[Sequence[int]], shares: States, part: int, parts: int, dtype: str
) -> Callable[[Sequence[Int]], Expr]:
    """Sums each element's shares, which are stored by window and tap.

    Each phase of the last axis's stride is summed separately, so that every read is contiguous.
    """
    *outer, last = axes

    def of_phase(phase: int, at: Sequence[Int]) -> Expr:
        total = cast(0, dtype)
        for number, tap in enumerate(taps):
            shift, own_phase = divmod(tap[-1] * last.dilation, last.stride)
            if own_phase == phase:
                gaps = [place + a.begin - n * a.dilation for a, place, n in zip(outer, at[1:], tap, strict=False)]
                outputs = [*(gap // a.stride for gap, a in zip(gaps, outer, strict=True)), at[-1] - shift]
                tests = [all_of(gap >= 0, gap % a.stride == 0) for gap, a in zip(gaps, outer, strict=True)]
                is_real = all_of(*tests, *(within(output, a.out) for output, a in zip(outputs, axes, strict=True)))
                total = expr.Add(
                    total, select(is_real, shares([at[0], *outputs])[number * parts + part], cast(0, dtype))
                )
        return total

    if last.stride == 1:
        return lambda at: of_phase(0, [*at[:-1], at[-1] + last.begin])
    steps, phases = ceil_div(last.size + last.begin, last.stride), range(last.stride)
    shape = [planes, *(a.size for a in outer), steps]
    kept = _stored(shape, [dtype] * last.stride, lambda at: tuple(of_phase(phase, at) for phase in phases))

    def interleaved(at: Sequence[Int]) -> Expr:
        spreading, step = Covering(steps, last.size, last.stride, last.stride, 1, last.begin), index_var("step")
        value, *others = fold(_adding(dtype, last.stride), {step: window(spreading, at[-1])}, kept([*at[:-1], step]))
        for phase, other in enumerate(others, 1):
            value = select(cast((at[-1] + last.begin) % last.stride, "int32") == phase, other, value)
        return value

    return interleaved


class _ChainRule:
    def __init__(self, spec: ChainRuleSpec, planes: Expr) -> None:
        (self.branch, bounds), self._spec = with_bounds(spec.branch), spec
        self._reducer, self._axes = self.branch.reducer, self.branch.axes
        self._wide = "float64" if "float64" in (*spec.sources, *self._reducer.state_dtypes) else "float32"
        self._shape, self._outs = [planes, *(a.size for a in self._axes)], [planes, *(a.out for a in self._axes)]
        self._gradients = [tensor_input("gradient", dtype, self._outs) for dtype in self._reducer.result_dtypes]
        self._sources, self._parameters = source_inputs(spec, [planes], self._axes), Parameters(self.branch, [planes])
        self.inputs = [*self._gradients, *self._sources, *self._parameters.tensors, *bounds]

    def _leaves(self, at: Sequence[Int], numbers: Sequence[Int] = ()) -> dict[str, Sequence[Expr]]:
        pooled = slice(1, 1 + len(spatial(self._axes)))
        position = cast(flatten(at[pooled], self._shape[pooled]), "int64")
        parameters = [
            parameter if parameter is None else unguarded(parameter)
            for parameter in self._parameters.at(at[:1], at[1:], numbers)
        ]
        return {
            "parameter": parameters,
            "position": [position],
            "x": self._inputs(at),
            **border_leaf(self._spec, at[1:]),
        }

    def _inputs(self, at: Sequence[Int]) -> State:
        return tuple(source[tuple(at)] for source in self._sources)

    def _evaluated(self, terms: Sequence[Term], at: Sequence[Int], **known: Any) -> State:
        return tuple(map(Translation(self._leaves(at) | known), terms))

    def _of_total(self, at: Sequence[Int], total: State) -> State:
        taps = window_count(self._axes, at[1:], self._reducer.count_padding, self._wide)
        pulled = _pulled_back(self._reducer.results, leaves("total", len(self._reducer.element)), self._wide)
        given = [unguarded(gradient[tuple(at)]) for gradient in self._gradients]
        counts = [taps, *count_leaves(self.branch, at[1:])[1:]]
        return self._evaluated(pulled, at, total=[*map(unguarded, total)], count=counts, operand=given)

    def _of_totals(self, totals: States) -> States:
        return _stored(self._outs, [self._wide] * len(self._reducer.element), lambda at: self._of_total(at, totals(at)))

    def _is_output(self, at: Sequence[Int]) -> Expr:
        return all_of(*(within(output, axis.out) for output, axis in zip(at[1:], self._axes, strict=True)))

    def _at_tap(
        self,
        terms: Sequence[Term],
        monoid: Monoid,
        numbers: Sequence[Int],
        at: Sequence[Int],
        positions: Sequence[Int] = (),
        **known: Any,
    ) -> State:
        """The terms at the tap with these `numbers` of the window `at`, or the identity if that tap is not real.

        A caller may give the tap's `positions`. If it goes from a tap to its windows, some of those may not exist.
        """
        axes, types = self._axes, [source.type.dtype for source in self._sources]
        is_output = not positions or self._is_output(at)
        positions = positions or [a.origin(o) + n * a.dilation for a, o, n in zip(axes, at[1:], numbers, strict=True)]
        inside = (within(position, a.size) for a, position in zip(axes, positions, strict=True) if a.is_padded)
        is_real = all_of(self._parameters.is_in_footprint(numbers), *inside)
        placed = self._leaves([at[0], *positions], numbers)
        placed["x"] = _read_once(placed["x"], types, is_real)
        if centres := self._parameters.centres(self._sources, at[:1], at[1:]):
            placed["center"] = _read_once(centres, types, is_output)
        return tuple(or_identity(is_real, [*map(Translation(placed | known), terms)], monoid))

    def _results(self, values: States) -> list[Expr]:
        coords, types = [index_var("at") for _ in self._shape], [self._spec.sources[n] for n in self._spec.wanted]
        return [grid("result", self._shape, coords, *pair) for pair in zip(values(coords), types, strict=False)]

    def axis_by_axis(self) -> list[Expr]:
        reducer, passes = self._reducer, list[_AxisPass]()
        states: States = functools.partial(self._evaluated, reducer.element)
        for number, axis in reversed(list(enumerate(spatial(self._axes)))):  # the last first, for row-major order
            shape = passes[-1].shape if passes else self._shape
            passes.append(_AxisPass(reducer, states, shape, 1 + number, axis, self._spec.taps[number]))
            states = passes[-1].rows.totals
        gradients = self._of_totals(states)
        for each in reversed(passes):
            gradients = each.gradients(gradients, self._wide)
        pulled = _pulled_back(reducer.element, [Term("x", value=number) for number in self._spec.wanted], self._wide)
        return self._results(lambda at: self._evaluated(pulled, at, operand=gradients(at)))

    def over_whole_planes(self) -> list[Expr]:
        """A single window needs no new axis for its taps: the running totals lie along the plane itself."""
        reducer, (taps,), size, monoid = self._reducer, self._spec.taps, self._shape[1], monoid_of(self._reducer)

        def running(begin: int) -> States:
            def total(at: Sequence[Int]) -> State:
                reach, tap = Sliding(size, size, taps, begin=begin, end=taps - 1 - begin), index_var("tap")
                return fold(
                    monoid, {tap: window(reach, at[1])}, self._evaluated(reducer.element, [at[0], tap, *at[2:]])
                )

            return _stored(self._shape, reducer.state_dtypes, total)

        up_to, onwards = running(taps - 1), running(0)
        of_totals = self._of_totals(lambda at: onwards([at[0], 0, *at[2:]]))
        of_inputs = _pulled_back(reducer.element, [Term("x", value=n) for n in self._spec.wanted], self._wide)

        def gradients(at: Sequence[Int]) -> State:
            def beside(states: States, has_any: Expr, step: int) -> list[Expr]:
                return [*map(unguarded, or_identity(has_any, states([at[0], at[1] + step, *at[2:]]), monoid))]

            has = [at[1] > 0, at[1] + 1 < size]
            state, of_total = (
                [*map(unguarded, values)]
                for values in (self._evaluated(reducer.element, at), of_totals([at[0], 0, *at[2:]]))
            )
            known = {"x": state, "before": beside(up_to, has[0], -1), "after": beside(onwards, has[1], 1), "has": has}
            return self._evaluated(
                of_inputs, at, operand=_tap_gradient(reducer, known | {"operand": of_total}, self._wide)
            )

        return self._results(gradients)

    def over_segments(self, axis: Ranged) -> list[Expr]:
        """Each row has one window. The totals before and after it there are moving windows, in the segments' order."""
        reducer, monoid, owners, size = self._reducer, monoid_of(self._reducer), axis.transposed(), axis.size

        def element(at: Sequence[Int], row: Expr) -> State:
            return self._evaluated(reducer.element, [at[0], row, *at[2:]])

        def beside(is_after: bool) -> States:
            def total(at: Sequence[Int]) -> State:
                (first, stop), tap = axis.ends(owners.owner(axis.row_at(at[1]))[1]), index_var("tap")
                ends = (at[1] + 1, most(stop, at[1] + 1)) if is_after else (least(first, at[1]), at[1])
                return fold(monoid, {tap: between(*ends, size, "rising")}, element(at, axis.row_at(tap)))

            return _stored(self._shape, reducer.state_dtypes, total)

        def total(at: Sequence[Int]) -> State:
            return axis.fold(monoid, at[1], functools.partial(element, at), "total")

        before, after, of_totals = (
            beside(False),
            beside(True),
            self._of_totals(_stored(self._outs, reducer.state_dtypes, total)),
        )
        row = index_var("row")
        places = grid("place", [size], [row], axis.place_of(row, owners.owner(row)[1]), "int64", is_kept=True)
        of_inputs = _pulled_back(reducer.element, [Term("x", value=n) for n in self._spec.wanted], self._wide)

        def gradients(at: Sequence[Int]) -> State:
            (has_owner, owner), place = owners.owner(at[1]), places[at[1]]
            (first, stop), there = axis.ends(owner), [at[0], place, *at[2:]]
            states = {"x": element(at, at[1]), "before": before(there), "after": after(there)}
            states |= {"operand": of_totals([at[0], owner, *at[2:]]), "has": (first < place, place + 1 < stop)}
            known = {name: [*map(unguarded, values)] for name, values in states.items()}
            found = self._evaluated(of_inputs, at, operand=_tap_gradient(reducer, known, self._wide))
            return tuple(select(has_owner, unguarded(value), 0) for value in found)

        return self._results(gradients)

    def in_registers(self) -> list[Expr]:
        reducer, wide, wanted = self._reducer, self._wide, [Term("x", value=n) for n in self._spec.wanted]
        taps, monoid, count = (
            list(itertools.product(*(range(a.kernel) for a in self._axes))),
            monoid_of(reducer),
            len(reducer.element),
        )
        footprint = self.branch.taps.footprint if self.branch.taps else ""
        taps = [tap for tap, bit in zip(taps, footprint or "1" * len(taps), strict=True) if bit == "1"]
        of_sides = _pulled_back(reducer.combined, (*leaves("earlier", count), *leaves("later", count)), wide)
        of_inputs = _pulled_back(reducer.element, wanted, wide)

        def shares(at: Sequence[Int]) -> State:
            states = [tuple(map(cast, self._at_tap(reducer.element, monoid, tap, at), monoid.types)) for tap in taps]
            running = list(itertools.accumulate(states, monoid.combine))
            gradient, found = self._of_total(at, running[-1]), list[Expr]()
            for number in reversed(range(len(taps))):
                of_element = gradient
                if number:
                    sides = Translation({"earlier": running[number - 1], "later": states[number], "operand": gradient})
                    gradient, of_element = (tuple(map(sides, half)) for half in (of_sides[:count], of_sides[count:]))
                found[:0] = self._at_tap(of_inputs, _adding(wide, len(wanted)), taps[number], at, operand=of_element)
            return tuple(found)

        kept = _stored(self._outs, [wide] * (len(taps) * len(wanted)), shares)
        gathered = [
            _gathered(self._axes, self._shape[0], taps, kept, part, len(wanted), wide) for part in range(len(wanted))
        ]
        return self._results(lambda at: tuple(gather(at) for gather in gathered))

    def _is_centre(self, numbers: Sequence[Int]) -> Expr:
        assert self.branch.taps
        centre = zip(self._parameters.long_axes, self.branch.taps.centre or (), strict=True)
        return all_of(*(numbers[axis] == number for axis, number in centre))

    def tap_by_tap(self) -> list[Expr]:
        """A footprint or weights do not factor by axis, so all of a window's taps are laid out at once."""
        reducer, axes, wide, spec = self._reducer, self._axes, self._wide, self._spec
        kernels = [axis.kernel for axis in axes]
        taps = math.prod(kernels)

        def numbers_of(tap: Int) -> list[Int]:
            return [0 if kernel == 1 else n for n, kernel in zip(unflatten(tap, kernels), kernels, strict=True)]

        def over_taps(monoid: Monoid, states: Callable[..., State], at: Sequence[Int]) -> State:
            def at_tap(positions: list[Expr]) -> State:
                return states(self._parameters.tap_numbers(at[1:], positions), at, positions)

            return fold_window(monoid, axes, at[1:], at_tap)

        monoid, count = monoid_of(reducer), len(spec.wanted)
        element = functools.partial(self._at_tap, reducer.element, monoid)
        has_centre = self.branch.taps is not None and self.branch.taps.centre is not None
        wanted = [Term("x", value=n) for n in spec.wanted] + [Term("parameter", value=n) for n in spec.wanted_weights]
        wanted += [Term("center", value=n) for n in spec.wanted] * has_centre
        pulled, adding = _pulled_back(reducer.element, wanted, wide), _adding(wide, len(wanted))
        if has_centre and set(reducer.operators) == {"add"}:  # a tap's gradient is then its total's, so none is stored
            of_totals = self._of_totals(functools.partial(over_taps, monoid, element))

            def shares(numbers: Sequence[Int], at: Sequence[Int], positions: Sequence[Int] = (), **known: Any) -> State:
                given = _read_once(of_totals(at), [wide] * len(monoid.types), not positions or self._is_output(at))
                return self._at_tap(pulled, adding, numbers, at, positions, operand=given, **known)
        else:
            rows = _TapRows(reducer, taps, self._outs, lambda at: element(numbers_of(at[0]), at[1:]))
            of_totals = self._of_totals(rows.totals)

            def share(at: Sequence[Int]) -> State:
                of_state = rows.tap_gradient(at[0], at[1:], taps, of_totals(at[1:]), wide)
                return self._at_tap(pulled, adding, numbers_of(at[0]), at[1:], operand=of_state)

            stored = _stored([taps, *self._outs], [wide] * len(wanted), share)

            def shares(numbers: Sequence[Int], at: Sequence[Int], positions: Sequence[Int] = (), **known: Any) -> State:
                return stored([flatten(numbers, kernels), *at])

        transposed = replace(self.branch, axes=tuple(a.transposed() for a in axes), taps=TapLayout(is_transposed=True))

        inputs: States = self._inputs
        if has_centre and any(spec.borders):  # the fast rules cannot read a border at an output's own position
            inputs = _stored(self._shape, [source.type.dtype.name for source in self._sources], inputs)

        def gathered(at: Sequence[Int]) -> State:
            def element(outputs: list[Expr]) -> State:
                numbers = Parameters(transposed, at[:1]).tap_numbers(at[1:], outputs)
                found = shares(numbers, there := [at[0], *outputs], at[1:], x=[*map(unguarded, inputs(at))])[:count]
                if not has_centre:
                    return found
                is_centre, own = (
                    self._is_centre(numbers),
                    _read_once(of_centres(there), [wide] * count, self._is_output(there)),
                )
                return tuple(map(expr.Add, found, or_identity(is_centre, own, _adding(wide, count))))

            return fold_window(_adding(wide, count), transposed.axes, at[1:], element)

        def of_centre(at: Sequence[Int]) -> State:
            return over_taps(_adding(wide, count), lambda *tap: shares(*tap)[-count:], at)

        if has_centre and count:
            of_centres = _stored(self._outs, [wide] * count, of_centre)
        results = self._results(gathered) if count else []
        for part, parameter in enumerate(spec.wanted_weights, count):
            tap_numbers, plane, outputs = (
                self._parameters.along[parameter] or [],
                index_var("plane"),
                [index_var("at") for _ in axes],
            )
            numbers = [index_var("number") for _ in axes]
            others = {numbers[n]: kernels[n] for n in range(len(axes)) if n not in tap_numbers}
            value = shares(numbers, [plane, *outputs])[part]
            (total,) = fold(_adding(wide, 1), others | dict(zip((plane, *outputs), self._outs, strict=True)), [value])
            shape, coords = [kernels[n] for n in tap_numbers], [numbers[n] for n in tap_numbers]
            results.append(grid("result", shape, coords, total, spec.parameters[parameter]))
        return results


def chain_gradient(spec: ChainRuleSpec, sizes: list[Expr]) -> Definition:
    rule = _ChainRule(spec, planes := size_symbol("planes"))
    branch = rule.branch
    taps, terms = math.prod(a.kernel for a in branch.axes), subterms(branch.reducer.element + branch.reducer.combined)
    is_small = taps <= _MOST_UNROLLED_TAPS and taps * len(terms) <= _MOST_UNROLLED_TERMS
    if (
        is_small
        and all(a.is_regular and a.stride <= _MOST_UNROLLED_TAPS for a in branch.axes)
        and not spec.wanted_weights
        and not (branch.taps and branch.taps.centre is not None)
    ):
        results = rule.in_registers()
    elif isinstance(branch.axes[0], Ranged):
        results = rule.over_segments(branch.axes[0])
    elif branch.axes[0].is_global:
        results = rule.over_whole_planes()
    else:
        results = rule.tap_by_tap() if branch.taps else rule.axis_by_axis()
    return Definition(rule.inputs, results, [planes, *sizes])
