"""A small input needs small tiles to fill the card, and a large one large tiles to save work.

The batch is not known when compiling, so a stage is built in a few variants, and the host launches one of them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..integers import Int, product
from ..ir import Condition, all_of, negated
from . import cost
from .estimates import nominal
from .kernel import Candidate, CudaKernel, Offer

_MOST_VARIANTS = 3
_WORTH_A_VARIANT = 0.03  # of the score, averaged over sizes; each adds to the time that a build takes
_RUNNERS_UP = 3
_FEWEST_OUTPUTS = 100_000  # below this, and
_FEWEST_BYTES = 1 << 20  # this, a launch's own cost is all that matters
_DOUBLINGS = 11
# Issue hides behind memory, or behind the launch, only while it is well below them.
_EASY_ISSUE, _EASY_MICROSECONDS = 0.45, 1.5
_CAUTIOUS_ELEMENTS = 24


@dataclass(frozen=True)
class Variant:
    label: str
    kernel: CudaKernel
    condition: Condition


def _scores(card: cost.Card, candidate: Candidate, planes: cost.Number) -> cost.Number:
    """The counts are estimates, so of two launches that memory limits, the one with more to spare is better."""
    assert candidate.estimate
    estimate = candidate.estimate
    blocks = np.ceil(planes * estimate.blocks)
    times = cost.times(card, estimate.block, blocks, planes * estimate.memory_bytes)
    score = times.whole + 0.6 * times.issue + 0.3 * times.second_cache + 0.15 * times.first_cache
    score += 3 * np.maximum(times.issue - np.maximum(_EASY_ISSUE * times.memory, _EASY_MICROSECONDS), 0)
    return score * np.where(blocks < card.multiprocessors, 2 + card.multiprocessors / blocks, 1)


def _cheapest_runs(losses: cost.Number) -> list[tuple[int, int]]:
    """Cuts the columns into runs, each served by one row. Returns each run's first column, and its row."""
    columns = losses.shape[1]
    best: list[tuple[float, list[tuple[int, int]]]] = [(0, []), *[(np.inf, [])] * columns]
    for _ in range(_MOST_VARIANTS):
        for stop in range(columns, 0, -1):
            for start in range(stop):
                totals = losses[:, start:stop].sum(axis=1)
                total = best[start][0] + totals.min() + _WORTH_A_VARIANT * columns
                if total < best[stop][0]:
                    best[stop] = total, [*best[start][1], (start, int(totals.argmin()))]
    return best[-1][1]


class Choice:
    """`steps` gives the outputs from which each candidate serves. `alternatives` are for tuning to try."""

    def __init__(self, offer: Offer, card: cost.Card) -> None:
        self.order, self._reduction = offer.order, offer.reduction
        self.steps: list[tuple[int, Candidate]] = [(0, offer.candidates[0])]
        self.alternatives: list[Candidate] = []
        self._cautious = offer.candidates[0]
        if offer.reduction and len(offer.candidates) > 1:
            self._rank(offer.candidates, card)

    def _rank(self, candidates: Sequence[Candidate], card: cost.Card) -> None:
        assert self._reduction and candidates[0].estimate
        outputs = product(axis.out for axis in nominal(self._reduction.axes))
        fewest = max(min(_FEWEST_OUTPUTS / outputs, _FEWEST_BYTES / candidates[0].estimate.memory_bytes), 1)
        planes = np.ceil(fewest * 2.0 ** np.arange(_DOUBLINGS))
        if isinstance(self._reduction.planes, int):
            planes = np.array([max(self._reduction.planes, 1)])
        scores = np.array([_scores(card, candidate, planes) for candidate in candidates])
        losses = (scores / scores.min(axis=0)) ** 2
        runs = _cheapest_runs(losses)
        self.steps = [(int(planes[start]) * outputs if start else 0, candidates[row]) for start, row in runs]
        elements = np.array([candidate.estimate.elements for candidate in candidates if candidate.estimate])
        is_small = elements <= max(_CAUTIOUS_ELEMENTS, 1.3 * elements.min())
        self._cautious = candidates[int(np.where(is_small, losses.sum(axis=1), np.inf).argmin())]
        others = [row for row in losses[:, -1].argsort() if row not in dict(runs).values()][:_RUNNERS_UP]
        self.alternatives = [candidates[row] for row in (*dict(runs).values(), *others)]

    def variants(self, alternative: int = 0) -> list[Variant]:
        """Exactly one condition holds. From 1 on, an `alternative` serves every size."""
        steps = self.steps
        if alternative and self.alternatives:
            steps = [(0, self.alternatives[min(alternative, len(self.alternatives)) - 1])]
        outputs: Int = self._reduction.planes * product(self._reduction.outs) if self._reduction else 0
        variants = []
        for (start, candidate), stop in zip(steps, [*(start for start, _ in steps[1:]), 0], strict=True):
            candidate.build(kernel := CudaKernel(cautious=False))
            condition = all_of(not start or outputs >= start, not stop or outputs < stop, *kernel.assumptions)
            variants.append(Variant(candidate.label, kernel, condition))
        if any(variant.kernel.assumptions for variant in variants):
            self._cautious.build(kernel := CudaKernel(cautious=True))
            rest = all_of(*(negated(variant.condition) for variant in variants))
            variants.append(Variant(f"{self._cautious.label}, cautious", kernel, rest))
        return variants
