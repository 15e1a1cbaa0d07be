"""A reducer's gradient, derived from its terms.

A parameter has one value in a window, so the result's derivative by it is carried forwards beside the state. The
input's gradient is gathered backwards: by transposed windows for sums, by index for extremes, and otherwise by
`chain_tasks`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from graph_ops._schedules.window import Axis, Sliding, Whole, spatial
from graph_ops.definitions.arithmetic import Arithmetic, TracedReducer
from graph_ops.definitions.derivatives import one, plus, tangents, term, times
from graph_ops.definitions.layouts import Shape
from graph_ops.definitions.pools import INT32_PLANE, Pool
from graph_ops.definitions.reducers import Context, IndexedExtreme
from graph_ops.definitions.specs import Branch, ChainSpec, IndexSpec, PoolSpec, Problem
from graph_ops.definitions.terms import Term, leaves, mentions, substituted
from graph_ops.definitions.tracing import term_of, traced

_ZERO = Term.constant(0.0)


@dataclass(frozen=True)
class Value:
    """A tensor that the gradient's kernels read or write."""

    name: str
    shape: Shape
    dtype: str


@dataclass(frozen=True)
class Launch:
    problem: Problem
    reads: tuple[str, ...]
    writes: tuple[str, ...]


def sums(
    axes: Sequence[Axis],
    counted: Sequence[Axis],
    sources: Sequence[str],
    operands: Sequence[str],
    reducer: TracedReducer,
) -> PoolSpec:
    """Of any number of tensors. `count` is that of the `counted` windows at a tap."""
    results = tuple(Term("pooled", dtype, value=number) for number, dtype in enumerate(reducer.gives))
    branch = Branch.of(
        tuple(axes), reducer, Term("source", reducer.arithmetic.state_dtypes[0]), results, tuple(counted)
    )
    return PoolSpec(tuple(sources), (branch,), tuple(operands), parameters=reducer.parameters)


def _with_tangents(arithmetic: Arithmetic, parameter: Term, dtype: str, careful: bool) -> tuple[Arithmetic, Term]:
    """With the state's derivative by the parameter as more parts of it; and the result's derivative."""
    count, seed = len(arithmetic.element), {parameter: one(dtype)}
    entering = tangents(arithmetic.element, seed)
    moving = [part for part, tangent in enumerate(entering) if tangent]

    def seeds(*sides: str) -> dict[Term, Term]:
        return {Term(s, value=part): Term(s, value=count + n) for s in sides for n, part in enumerate(moving)}

    for _ in range(count):
        joined = tangents(arithmetic.combined, seeds("earlier", "later"), careful)
        moving = sorted({*moving, *(part for part, tangent in enumerate(joined) if tangent)})
    joined = tangents(arithmetic.combined, seeds("earlier", "later"), careful)
    wider = replace(
        arithmetic,
        state_dtypes=(*arithmetic.state_dtypes, *(arithmetic.state_dtypes[part] for part in moving)),
        identity=(*arithmetic.identity, *[_ZERO] * len(moving)),
        element=(*arithmetic.element, *(entering[part] or _ZERO for part in moving)),
        combined=(*arithmetic.combined, *(joined[part] or _ZERO for part in moving)),
    )
    return wider, tangents(arithmetic.results[:1], seed | seeds("total"), careful)[0] or _ZERO


def _with_rank(arithmetic: Arithmetic, part: int, largest: bool, dtype: str) -> tuple[Arithmetic, Term]:
    """With the position of an extreme as one more part of the state; and its index."""
    reducer, rank = IndexedExtreme(largest, dtype), len(arithmetic.element)
    context = Context(traced(Term("position")), None, None, ())
    earlier, later, total = (
        (traced(Term(s, value=part)), traced(Term(s, value=rank))) for s in ("earlier", "later", "total")
    )
    value, position = map(term_of, reducer.combine(earlier, later))
    ranked = replace(
        arithmetic,
        state_dtypes=(*arithmetic.state_dtypes, dtype),
        identity=(*arithmetic.identity, Term.constant(reducer.identity("float32")[1])),
        element=(*arithmetic.element, term_of(reducer._enter(traced(arithmetic.element[part]), context)[1])),
        combined=(*arithmetic.combined[:part], value, *arithmetic.combined[part + 1 :], position),
    )
    return ranked, term_of(reducer._leave(total, context)[1])


class Derived:
    """`forward` gives the result, then `saved`. The `backward` launches also read x, gradient and the parameters.

    They write the input's gradient as "x gradient", and those of the `wanted` parameters as "parameter N gradient".
    """

    def __init__(self, pool: Pool, shape: Shape, dtype: str, wants_input: bool, wanted: Sequence[int]) -> None:
        assert isinstance(pool.reducer, TracedReducer)
        whole, self._layout = pool.reducer, pool.layout(shape)
        self._own = self._training = arithmetic = replace(whole.arithmetic, results=whole.arithmetic.results[:1])
        self._reducer = replace(whole, arithmetic=arithmetic, gives=whole.gives[:1], failure="")
        self._wide = "float64" if "float64" in (dtype, *arithmetic.state_dtypes) else "float32"
        self._x, self._gradient = (
            Value("x", shape, dtype),
            Value("gradient", pool.output_shape(shape), self._reducer.gives[0]),
        )
        self._axes = self._layout.with_channels(pool.window.axes(self._layout.spatial))
        self._saved: dict[Term, Value] = {}
        self.backward: list[Launch] = []
        if wants_input and arithmetic.kinds:
            self._through_sums_and_extremes(arithmetic.kinds)
        elif wants_input:
            self._through_any_reducer()
        for number in wanted:
            self._to_parameter(number)
        training = replace(self._training, results=(*arithmetic.results, *self._saved, *whole.arithmetic.results[1:]))
        gives = (whole.gives[0], *(value.dtype for value in self._saved.values()), *whole.gives[1:])
        self.forward = replace(pool, reducer=replace(whole, arithmetic=training, gives=gives)).problem(shape, dtype)
        self.saved = [value.name for value in self._saved.values()]

    def _save(self, result: Term, dtype: str) -> Value:
        return self._saved.setdefault(result, Value(f"saved {len(self._saved)}", self._gradient.shape, dtype))

    def _launch(self, spec: IndexSpec | PoolSpec | ChainSpec, reads: Sequence[Value], writes: Sequence[Value]) -> None:
        dtypes = () if isinstance(spec, IndexSpec) else self._reducer.parameters
        reads = [*reads, *(Value(f"parameter {n}", self._layout.unpooled, dtype) for n, dtype in enumerate(dtypes))]
        shapes, types = (
            [tuple(getattr(v, field) for v in group) for group in (reads, writes)] for field in ("shape", "dtype")
        )
        problem = Problem(spec, self._layout.counts, shapes[0], shapes[1], types[1], types[0])
        self.backward.append(Launch(problem, tuple(v.name for v in reads), tuple(v.name for v in writes)))

    def _sum(
        self,
        axes: Sequence[Axis],
        sources: Sequence[Value],
        element: Sequence[Term],
        operands: Sequence[Value],
        results: dict[Value, Term],
    ) -> None:
        arithmetic = Arithmetic.of_sums(self._wide, tuple(element), tuple(results.values()))
        gives = tuple(value.dtype for value in results)
        reducer = replace(self._reducer, arithmetic=arithmetic, gives=gives, homogeneity=None)
        counted = self._axes if mentions(element, "count") else ()
        self._launch(
            sums(axes, counted, [v.dtype for v in sources], [v.dtype for v in operands], reducer),
            [*sources, *operands],
            list(results),
        )

    def _elementwise(self, sizes: Sequence[int]) -> tuple[Axis, ...]:
        return self._layout.with_channels([Sliding(size, size) for size in sizes])

    def _shares(self, parts: Sequence[int]) -> tuple[list[Value], list[Term]]:
        """The gradient of these parts of a window's total, as terms of some sources."""
        sources, shares, results = {self._gradient: Term("source")}, [], self._own.results
        for total in (Term("total", value=part) for part in parts):
            slope = tangents(results, {total: one(self._wide)})[0] or _ZERO
            if mentions([slope], "total"):
                shares.append(
                    times(
                        Term("source"),
                        sources.setdefault(self._save(slope, self._wide), Term("source", value=len(sources))),
                    )
                )
            else:
                shares.append(tangents(results, {total: Term("source")})[0] or _ZERO)
        return list(sources), shares

    def _routed(self, parts: Sequence[int], kinds: Sequence[str]) -> list[Value]:
        """What reaches each element as the extreme of its windows."""
        shares = [Value(f"share {part}", self._gradient.shape, self._wide) for part in parts]
        outs = self._elementwise([axis.out for axis in spatial(self._axes)])
        self._sum(outs, *self._shares(parts), (), dict(zip(shares, leaves("total", len(parts)), strict=True)))
        rank = "int64" if self._wide == "float64" or math.prod(self._layout.spatial) > INT32_PLANE else "int32"
        routed = [Value(f"routed {part}", self._x.shape, self._wide) for part in parts]
        for part, share, result in zip(parts, shares, routed, strict=True):
            self._training, index = _with_rank(self._training, part, kinds[part] == "Max", rank)
            self._launch(
                IndexSpec("extreme_gradient", self._wide, rank, self._axes), [share, self._save(index, rank)], [result]
            )
        return routed

    def _through_sums_and_extremes(self, kinds: Sequence[str]) -> None:
        slopes = tangents(self._own.element, {Term("x"): one(self._wide)})
        moving = [
            p
            for p, slope in enumerate(slopes)
            if slope and tangents(self._own.results, {Term("total", value=p): one(self._wide)})[0]
        ]
        added, extremes = ([part for part in moving if (kinds[part] == "Add") == wanted] for wanted in (True, False))
        routed = self._routed(extremes, kinds) if extremes else []
        if added:
            axes, (sources, element), operands = [axis.transposed() for axis in self._axes], self._shares(added), routed
            arriving = [*leaves("total", len(added)), *leaves("operand", len(routed))]
        else:
            axes, sources, operands = (
                list(self._elementwise([axis.size for axis in spatial(self._axes)])),
                routed or [self._x],
                [],
            )
            element, arriving = list(leaves("source", len(sources))), list(leaves("total", len(routed)))
        products = (times(share, slopes[part] or _ZERO) for share, part in zip(arriving, added + extremes, strict=True))
        result = term("Add", functools.reduce(plus, products, None) or _ZERO, _ZERO)  # never -0, however it is padded
        operands = [*operands, self._x] if mentions([result], "x") else operands
        (result,) = substituted([result], {Term("x"): Term("operand", value=len(operands) - 1)})
        self._sum(axes, sources, element, operands, {replace(self._x, name="x gradient"): result})

    def _through_any_reducer(self) -> None:
        taps = tuple(
            min(1 << ((a.max_taps() or 1) - 1).bit_length(), a.taps_at_any_size() or 2**62) for a in spatial(self._axes)
        )
        spec = ChainSpec(self._x.dtype, self._axes, taps, self._reducer)
        self._launch(spec, [self._gradient, self._x], [replace(self._x, name="x gradient")])

    def _to_parameter(self, number: int) -> None:
        dtype = self._reducer.parameters[number]
        self._training, slope = _with_tangents(
            self._training, Term("parameter", value=number), dtype, not self._own.kinds
        )
        axes = self._layout.with_channels([Whole(math.prod(axis.out for axis in spatial(self._axes)))])
        result = Value(f"parameter {number} gradient", self._layout.unpooled, dtype)
        self._sum(
            axes,
            [self._gradient, self._save(slope, self._wide)],
            [term("Mul", *leaves("source", 2))],
            (),
            {result: Term("total")},
        )
