"""Checks a user's reducer on sample values, since schedules regroup, reorder and repeat states as its laws allow.

Two states count as equal if `finish` gives the same result for them.
"""

from __future__ import annotations

import functools
import itertools
import math
import random
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from graph_ops.definitions.dtypes import FLOATS, value_range
from graph_ops.definitions.reducers.traced import TracedReducer
from graph_ops.definitions.terms.evaluation import evaluated
from graph_ops.errors import ArgumentError

_FLOAT_SAMPLES, _INTEGER_SAMPLES = (1.0, 2.0, 3.0, 0.25, 7.5, 0.0, -1.0, -2.0), (1, 2, 3, 7, 100, 0, -1, -2)
# A parameter's real value may be on a GPU or unknown, so a law counts as broken only if it fails for each of these.
_PARAMETER_SAMPLES = (0.75, 2.5)
_TRIALS = 64


def _weight_of(x: Any) -> Any:
    """Any positive weight that varies between the samples will do."""
    return np.float64(0.5 + abs(x) % 1.25)


class _State(NamedTuple):
    parts: list[Any]
    taps: int


class _Sampler:
    """The reducer's methods on Python numbers."""

    def __init__(self, reducer: TracedReducer, parameters: Sequence[Any], other_dtypes: Sequence[str]) -> None:
        self._reducer, self._other_dtypes = reducer, other_dtypes
        self._evaluated = functools.partial(evaluated, parameter=parameters)
        self.identity = _State(evaluated(reducer.identity), 0)

    def _element(self, x: Any) -> _State:
        """The other inputs are often weights or masks, so they get positive values."""
        x = np.float64(x) if isinstance(x, float) else x
        others = [
            _weight_of(x) + number if dtype in FLOATS else min(1 + int(abs(x)) % 3, value_range(dtype)[1])
            for number, dtype in enumerate(self._other_dtypes)
        ]
        return _State(self._evaluated(self._reducer.element, x=[x, *others], weight=[_weight_of(x)]), 1)

    def combine(self, *states: _State) -> _State:
        """Combines the states from left to right."""
        total, *rest = states
        for state in rest:
            parts = self._evaluated(self._reducer.combined, earlier=total.parts, later=state.parts)
            total = _State(parts, total.taps + state.taps)
        return total

    def state(self, elements: Sequence[Any]) -> _State:
        return self.combine(*map(self._element, elements))

    def finish(self, state: _State) -> Any:
        results = self._evaluated(self._reducer.results, total=state.parts, count=[state.taps])
        values = tuple(result.item() if isinstance(result, np.generic) else result for result in results)
        return values if len(values) > 1 else values[0]


def _agree(a: Any, b: Any) -> bool:
    if isinstance(a, tuple):
        return all(map(_agree, a, b))
    if isinstance(a, float) or isinstance(b, float):
        return (a != a and b != b) or math.isclose(a, b, rel_tol=1e-6, abs_tol=1e-6)
    return bool(a == b)


def _differ(a: Any, b: Any) -> bool:
    """Whether two results differ. A NaN or an infinity never counts, since the sample may be outside the domain."""
    if isinstance(a, tuple):
        return any(map(_differ, a, b))
    return all(not isinstance(each, float) or math.isfinite(each) for each in (a, b)) and not _agree(a, b)


def _counterexamples(
    sampler: _Sampler, reducer: TracedReducer, samples: Sequence[Any], far: Sequence[Any]
) -> Iterator[str]:
    combine, finish, identity = sampler.combine, sampler.finish, sampler.identity
    pairs, draw = [list(pair) for pair in itertools.product(samples, repeat=2)], random.Random(0)
    for elements in [*pairs, *([x, x] for x in far)]:
        state = sampler.state(elements)
        for joined in (combine(identity, state), combine(state, identity)):
            if _differ(finish(state), finish(joined)):
                yield (
                    f"its identity is not one: the elements {elements} give {finish(state)}, "
                    f"and combined with the identity {finish(joined)}"
                )
    triples = [[[x] for x in [*samples, *samples][:3]], *([[a], [b], [b]] for a, b in pairs)]
    triples += [[draw.choices(samples, k=draw.randint(1, 2)) for _ in range(3)] for _ in range(_TRIALS)]
    for runs in triples:
        a, b, c = map(sampler.state, runs)
        if _differ(left := finish(combine(a, b, c)), right := finish(combine(a, combine(b, c)))):
            yield (
                f"its combine is not associative: ({runs[0]} {runs[1]}) {runs[2]} gives {left}, "
                f"and {runs[0]} ({runs[1]} {runs[2]}) gives {right}"
            )
        for tail, rest in (((), ""), ((c,), f" before {runs[2]}")):
            found = finish(combine(a, b, *tail))
            if reducer.commutative and _differ(found, swapped := finish(combine(b, a, *tail))):
                yield (
                    f"it is declared commutative, but {runs[0]} then {runs[1]}{rest} gives {found}, "
                    f"and the other order {swapped}"
                )
        twice = combine(a, a)._replace(taps=a.taps)
        if reducer.idempotent and _differ(once := finish(combine(a, b)), again := finish(combine(twice, b))):
            yield (
                f"it is declared idempotent, but {runs[0] + runs[1]} gives {once}, "
                f"and with {runs[0]} combined twice {again}"
            )


def _identity_is_exact(sampler: _Sampler, samples: Sequence[Any]) -> bool:
    empties = sampler.identity, sampler.combine(sampler.identity, sampler.identity)
    for state, empty in itertools.product((sampler.state([x]) for x in samples), empties):
        joined = sampler.combine(empty, state), sampler.combine(state, empty)
        if not all(_agree(sampler.finish(state), sampler.finish(each)) for each in joined):
            return False
    return True


@np.errstate(all="ignore")
def check_laws(reducer: TracedReducer, dtype: str, other_dtypes: Sequence[str]) -> bool:
    """Raises with a counter-example if a law fails. Returns whether the identity is safe to use for missing taps.

    It is not safe if it changes a lone element (a hypotenuse's 0 turns -1 into 1), or if combining it with itself gives
    NaN.
    """
    (low, high), parameters = value_range(dtype), reducer.parameter_dtypes
    samples = _FLOAT_SAMPLES if dtype in FLOATS else [x for x in _INTEGER_SAMPLES if low <= x <= high]
    far = (-1000.0, 1000.0) if dtype in FLOATS else (low, high)
    samplers = [
        _Sampler(
            reducer,
            [np.float64(value) if parameter_dtype in FLOATS else math.ceil(value) for parameter_dtype in parameters],
            other_dtypes,
        )
        for value in _PARAMETER_SAMPLES[: None if parameters else 1]
    ]
    found = [next(_counterexamples(sampler, reducer, samples, far), None) for sampler in samplers]
    if all(found):
        raise ArgumentError(found[0])
    return all(_identity_is_exact(sampler, samples) for sampler in samplers)
