"""The gradients of the built-in pools, from what saved programs keep: nothing, the indices, or the result and input."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from graph_ops._schedules.window import Axis
from graph_ops.definitions.arithmetic import Arithmetic, TracedReducer, arithmetic_of
from graph_ops.definitions.derived import Derived, sums
from graph_ops.definitions.dtypes import FLOATS, require_dtype, widened
from graph_ops.definitions.pools import Pool
from graph_ops.definitions.reducers import Average, IndexedExtreme, Norm
from graph_ops.definitions.specs import IndexSpec, PoolSpec, Problem
from graph_ops.definitions.terms import Term


def _norm_gradient(norm: Norm, dtype: str, backward: tuple[Axis, ...], forward: tuple[Axis, ...]) -> PoolSpec:
    """dy/dx = (volume / count) * y**(1 - p) * x**(p - 1), and 0 where y is 0."""
    wide = widened(dtype)
    gradient, y = (Term("source", dtype, value=index).cast(wide) for index in range(2))
    zero = Term.constant(0.0, wide)

    def times(a: Term, b: Term) -> Term:
        return Term("Mul", wide, (a, b))

    def power(base: Term, exponent: float) -> Term:
        return Term("Pow", wide, (base,), repr(exponent))

    share = times(times(gradient, Term.constant(float(norm.volume or 1), wide)), power(y, 1.0 - norm.p))
    element = Term("Where", wide, (Term("Equal", "bool", (y, zero)), zero, share))
    result = times(Term("total"), power(Term("operand", dtype).cast(wide), norm.p - 1.0))
    arithmetic = Arithmetic.of_sums(
        wide, (Term("Div", args=(element, Term("count"))),), (Term("Add", args=(result, zero)),)
    )
    return sums(backward, forward, (dtype, dtype), (dtype,), TracedReducer(arithmetic, gives=(dtype,)))


def gradient_problem(pool: Pool, shape: Sequence[int], dtype: str) -> Problem:
    """The gradient for an input of `shape`, gathered from the windows that hold each element.

    Its inputs are the output's gradient, then an extreme's indices, or a norm's output and input.
    """
    layout, reducer, shape, pooled_shape = pool.layout(shape), pool.reducer, tuple(shape), pool.output_shape(shape)
    require_dtype(dtype, FLOATS, "the gradient")
    forward = layout.with_channels(pool.window.axes(layout.spatial))
    if isinstance(reducer, IndexedExtreme):
        routed = IndexSpec("extreme_gradient", dtype, pool.index_dtype, forward)
        return Problem(routed, layout.counts, (pooled_shape,) * 2, (shape,), (dtype,), (dtype, pool.index_dtype))
    if isinstance(reducer, Average):
        traced = TracedReducer(arithmetic_of(reducer, dtype), reducer.count_padding, gives=(dtype,))
        return Derived(replace(pool, reducer=traced), shape, dtype, True, ()).backward[0].problem
    assert isinstance(reducer, Norm)
    spec = _norm_gradient(reducer, dtype, tuple(axis.transposed() for axis in forward), forward)
    return Problem(spec, layout.counts, (pooled_shape, pooled_shape, shape), (shape,), (dtype,), (dtype,) * 3)
