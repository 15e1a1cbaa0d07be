"""A user's reducer as elementwise steps on every tap, for forward mode and for derivatives beyond the first."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from graph_ops._schedules.window import Axis
from graph_ops.definitions.arithmetic import TracedReducer
from graph_ops.definitions.dtypes import dtype_name, widened
from graph_ops.definitions.extreme_ranges import with_full_range
from graph_ops.definitions.terms import Term, number_of, parts_of
from graph_ops.definitions.tracing import BINARY_OPERATORS, COMPARISONS
from graph_ops.pytorch.settings import Settings, pool_of

State = list[Tensor]


def _divided(a: Tensor, b: Tensor) -> Tensor:
    return a / b if a.is_floating_point() or b.is_floating_point() else torch.div(a, b, rounding_mode="trunc")


_OPERATORS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(operator, f"__{name}__") for name in (*BINARY_OPERATORS, *COMPARISONS)},
    **dict.fromkeys(("Div", "truediv", "floordiv"), _divided),
    **{
        name: getattr(torch, name.lower())
        for name in ("Add", "Sub", "Mul", "Neg", "Abs", "Sqrt", "exp", "log", "log1p", "pow", "Less")
    },
    **{name: getattr(torch, f"logical_{name.lower()}") for name in ("And", "Or", "Not")},
    **dict.fromkeys(("mod", "Rem"), torch.fmod),
    "round": torch.round,
    "Equal": torch.eq,
    "Xor": torch.ne,
    "LessOrEqual": torch.le,
    "BitwiseNot": torch.bitwise_not,
    "Max": lambda a, b: torch.where((b > a) | (b != b), b, a),
    "Min": lambda a, b: torch.where((b < a) | (b != b), b, a),
    "Where": lambda condition, a, b: torch.where(condition.bool(), a, b),
    "Cast": lambda x: x,
}


def _evaluated(roots: Sequence[Term], known: Mapping[str, Sequence[Tensor]], device: torch.device) -> State:
    values: dict[Term, Tensor] = {}
    for term in parts_of(roots):
        if term.op == "constant":  # with no axes, so that it takes the type of what it meets
            number = number_of(term)
            value = torch.full((), number, dtype=torch.float64 if isinstance(number, float) else None, device=device)
        else:
            value = (
                known[term.op][int(term.value)]
                if term.op in known
                else _OPERATORS[term.op](*(values[arg] for arg in term.args))
            )
        values[term] = (
            value.to(getattr(torch, term.dtype)).to(getattr(torch, widened(term.dtype))) if term.dtype else value
        )
    return [values[root] for root in roots]


def _reduced(state: State, dimension: int, axis: Axis, combine: Callable[[State, State], State]) -> State:
    """Neighbours are joined in pairs. A tap that is not real repeats one that is, and its result is dropped."""
    device, trailing = state[0].device, [1] * (state[0].dim() - dimension - 1)
    firsts, counts = torch.tensor([axis.reach(output) for output in range(axis.out)], device=device).T
    numbers = torch.arange(taps := max(axis.max_taps() or 1, 1), device=device)[:, None]
    positions = (firsts + torch.minimum(numbers, counts - 1) * axis.step).clamp(0, axis.size - 1).flatten()
    state = [torch.unflatten(part.index_select(dimension, positions), dimension, (taps, axis.out)) for part in state]
    is_real = (numbers < counts).view(taps, axis.out, *trailing)
    while taps > 1:
        earlier, later = (
            [part[(slice(None),) * dimension + (slice(first, taps // 2 * 2, 2),)] for part in state] for first in (0, 1)
        )
        joined = [torch.where(is_real[1::2], a, b) for a, b in zip(combine(earlier, later), earlier, strict=True)]
        state = [
            torch.cat([a, b.narrow(dimension, taps // 2 * 2, taps % 2)], dimension)
            for a, b in zip(joined, state, strict=True)
        ]
        is_real, taps = is_real[::2], (taps + 1) // 2
    return [part.squeeze(dimension) for part in state]


def unrolled(settings: Settings, x: Tensor, *parameters: Tensor) -> Tensor:
    pool, rank = pool_of(settings._replace(size=[*map(int, settings.size)]), dtype_name(x)), len(settings.size)
    reducer = pool.reducer
    assert isinstance(reducer, TracedReducer)
    reducer = with_full_range(reducer)
    arithmetic, axes = (
        reducer.arithmetic,
        pool.window.axes([*map(int, pool.layout(x.shape).spatial)], may_flatten=False),
    )
    x = (x.movedim(-1, -1 - rank) if settings.channels_last else x).to(getattr(torch, widened(dtype_name(x))))
    spread = [parameter[(..., *[None] * rank)] for parameter in parameters]

    def as_state(terms: Sequence[Term], like: Tensor, **known: Any) -> State:
        values = _evaluated(terms, {"parameter": spread, **known}, x.device)
        return [v.to(getattr(torch, d)).expand_as(like) for v, d in zip(values, arithmetic.state_dtypes, strict=True)]

    state, count = as_state(arithmetic.element, x, x=[x]), x.new_ones(())
    for dimension, axis in reversed(list(enumerate(axes, x.dim() - rank))):
        state = _reduced(state, dimension, axis, lambda a, b: as_state(arithmetic.combined, a[0], earlier=a, later=b))
        rows = [(axis.count(output, reducer.count_padding), axis.reach(output)[1]) for output in range(axis.out)]
        counted, real = torch.tensor(rows, device=x.device).T[(..., *[None] * (x.dim() - dimension - 1))]
        state = [
            torch.where(real > 0, a, b) for a, b in zip(state, as_state(arithmetic.identity, state[0]), strict=True)
        ]
        count = count * counted
    (y,) = _evaluated(arithmetic.results[:1], {"total": state, "count": [count], "parameter": spread}, x.device)
    y = y.expand_as(state[0]).to(getattr(torch, reducer.gives[0]))
    return (y.movedim(-1 - rank, -1) if settings.channels_last else y).contiguous()
