"""Builds a stage in a few variants, of which the host launches one.

A small input needs small tiles to fill the GPU, and a large input needs large tiles to save work. The batch is not
known when compiling.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ...ir.builder import Condition, all_of, negated
from ...ir.integers import Int, product
from ...ir.selection import Selection
from .. import cost
from ..kernel import Candidate, LaunchSequence, Offer
from .estimates import nominal

_MOST_VARIANTS = 3
_WORTH_A_VARIANT = 0.03  # a variant must improve the mean score by this much, since it adds to the build time
_RUNNERS_UP = 3
_FEWEST_OUTPUTS = 100_000  # for fewer outputs, only the launch's overhead matters
_FEWEST_BYTES = 1 << 20  # likewise for fewer bytes
_DOUBLINGS = 11
# Instruction issue is hidden only if it takes less than this fraction of the memory time, or less than this many
# microseconds.
_EASY_ISSUE, _EASY_MICROSECONDS = 0.45, 1.5
_CONSERVATIVE_ELEMENTS = 24
_MODEL_ERROR = 0.1  # a later rule must beat the first by this much
# Of the instructions that run at half rate, in kernels of extremes or selections, and in others.
_COMPARING_SHARE, _USUAL_SHARE = 0.85, 0.2


@dataclass(frozen=True)
class Variant:
    candidate: Candidate
    kernel: LaunchSequence
    condition: Condition


def _scores(card: cost.GpuModel, candidate: Candidate, planes: cost.Number) -> cost.Number:
    """The modelled time, with penalties that favour more headroom, since the counts are estimates."""
    assert candidate.estimate
    estimate = candidate.estimate
    blocks = np.ceil(planes * estimate.blocks)
    times = cost.times(card, estimate.block, blocks, planes * estimate.memory_bytes)
    score = times.whole + 0.6 * times.issue + 0.3 * times.l2 + 0.15 * times.l1
    score += 3 * np.maximum(times.issue - np.maximum(_EASY_ISSUE * times.memory, _EASY_MICROSECONDS), 0)
    return score * np.where(blocks < card.multiprocessors, 2 + card.multiprocessors / blocks, 1)


def _cheapest_runs(losses: cost.Number, most_runs: int) -> list[tuple[int, int]]:
    """Assigns candidates (rows) to ranges of sizes (columns). Returns each range's first column, and its row."""
    columns = losses.shape[1]
    best: list[tuple[float, list[tuple[int, int]]]] = [(0, []), *[(np.inf, [])] * columns]
    for _ in range(most_runs):
        for stop in range(columns, 0, -1):
            for start in range(stop):
                totals = losses[:, start:stop].sum(axis=1)
                total = best[start][0] + totals.min() + _WORTH_A_VARIANT * columns
                if total < best[stop][0]:
                    best[stop] = total, [*best[start][1], (start, int(totals.argmin()))]
    return best[-1][1]


def _times(card: cost.GpuModel, offer: Offer, candidate: Candidate, planes: cost.Number) -> cost.Number:
    assert candidate.estimate and offer.reduction
    estimate, block, monoid = candidate.estimate, candidate.estimate.block, offer.reduction.monoid
    if not block.half_rate_instructions:
        share = _COMPARING_SHARE if monoid.idempotent or isinstance(monoid, Selection) else _USUAL_SHARE
        block = replace(block, half_rate_instructions=share * block.instructions)
    return cost.fitted_time(card, block, np.ceil(planes * estimate.blocks), planes * estimate.memory_bytes)


def _batch_sizes(offer: Offer) -> cost.Number:
    """The numbers of planes at which to compare candidates."""
    assert offer.reduction and offer.candidates[0].estimate
    if isinstance(offer.reduction.planes, int):
        return np.array([max(offer.reduction.planes, 1)])
    outputs = product(axis.out for axis in nominal(offer.reduction))
    fewest = max(min(_FEWEST_OUTPUTS / outputs, _FEWEST_BYTES / offer.candidates[0].estimate.memory_bytes), 1)
    return np.ceil(fewest * 2.0 ** np.arange(_DOUBLINGS))


def judged(card: cost.GpuModel, offers: dict[str, Offer]) -> tuple[str, Offer]:
    """The rule with the shortest modelled time, among those that give the first one's bits."""
    name, first = next(iter(offers.items()))
    if len(equals := {name: offer for name, offer in offers.items() if offer.order == first.order}) == 1:
        return name, first
    planes = _batch_sizes(first)

    def loss(candidate: Candidate) -> float:
        return float(np.log(_times(card, first, candidate, planes)).mean())

    best = {name: min(offer.candidates, key=loss) for name, offer in equals.items()}
    name = min(best, key=lambda name: loss(best[name]) + _MODEL_ERROR * (offers[name] is not first))
    return name, replace(offers[name], rivals=[candidate for other, candidate in best.items() if other != name])


class VariantChoice:
    """`steps` lists the chosen candidates, each with the number of outputs from which it is used.

    `alternatives` are the candidates that tuning times.
    """

    def __init__(self, offer: Offer, card: cost.GpuModel) -> None:
        self.order, self._reduction = offer.order, offer.reduction
        self.steps: list[tuple[int, Candidate]] = [(0, offer.candidates[0])]
        self.alternatives: list[Candidate] = []
        self._conservative = offer.candidates[0]
        if offer.reduction and len(offer.candidates) > 1:
            self._rank(offer, card)
        self.alternatives += offer.rivals
        self._by_planes = [
            (condition, VariantChoice(alternative, card).steps[0][1]) for condition, alternative in offer.by_planes
        ]

    def _rank(self, offer: Offer, card: cost.GpuModel) -> None:
        assert self._reduction
        candidates, planes = offer.candidates, _batch_sizes(offer)
        outputs = product(axis.out for axis in nominal(self._reduction))
        scores = np.array(
            [
                _scores(card, each, planes) if offer.has_variants else _times(card, offer, each, planes)
                for each in candidates
            ]
        )
        losses = (scores / scores.min(axis=0)) ** 2
        runs = _cheapest_runs(losses, _MOST_VARIANTS if offer.has_variants else 1)
        self.steps = [(int(planes[start]) * outputs if start else 0, candidates[row]) for start, row in runs]
        elements = np.array([candidate.estimate.elements for candidate in candidates if candidate.estimate])
        is_small = elements <= max(_CONSERVATIVE_ELEMENTS, 1.3 * elements.min())
        self._conservative = candidates[int(np.where(is_small, losses.sum(axis=1), np.inf).argmin())]
        others = [row for row in losses[:, -1].argsort() if row not in dict(runs).values()][:_RUNNERS_UP]
        self.alternatives = [candidates[row] for row in (*dict(runs).values(), *others)]

    def variants(self, alternative: int = 0) -> list[Variant]:
        """The variants, of which exactly one's condition holds. An `alternative` above 0 is used for every size."""
        steps = self.steps
        if alternative and self.alternatives:
            steps = [(0, self.alternatives[min(alternative, len(self.alternatives)) - 1])]
        outputs: Int = self._reduction.planes * product(self._reduction.outs) if self._reduction else 0
        by_planes, variants = self._by_planes * (not alternative), []
        is_usual, chosen = all_of(*(negated(condition) for condition, _ in by_planes)), list(by_planes)
        for (start, candidate), stop in zip(steps, [*(start for start, _ in steps[1:]), 0], strict=True):
            chosen.append((all_of(is_usual, not start or outputs >= start, not stop or outputs < stop), candidate))
        for condition, candidate in chosen:
            candidate.build(kernel := LaunchSequence(conservative=False))
            variants.append(Variant(candidate, kernel, all_of(condition, *kernel.assumptions)))
        if any(variant.kernel.assumptions for variant in variants):
            self._conservative.build(kernel := LaunchSequence(conservative=True))
            rest = all_of(*(negated(variant.condition) for variant in variants))
            variants.append(
                Variant(replace(self._conservative, label=f"{self._conservative.label}, conservative"), kernel, rest)
            )
        return variants
