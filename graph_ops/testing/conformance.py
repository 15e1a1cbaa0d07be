"""Runs an engine over a feature's cases, and shrinks what it gets wrong."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import hypothesis

from graph_ops.testing import strategies
from graph_ops.testing.cases import Case
from graph_ops.testing.comparison import difference
from graph_ops.testing.engines import Engine, EngineCrashError
from graph_ops.testing.features import Feature
from graph_ops.testing.shrinking import shrink

VERDICTS = ("right", "wrong", "refused", "crashed")
_SHRINKING_SECONDS = 10


@dataclass(frozen=True)
class Outcome:
    case: Case
    verdict: str
    detail: str = ""


@dataclass
class Report:
    feature: Feature
    counts: Counter[str] = field(default_factory=Counter)
    failures: list[Outcome] = field(default_factory=list)  # shrunk, without repeats


def draw_cases(feature: Feature, count: int, seed: int) -> list[Case]:
    """Hypothesis starts with near-identical tiny cases, so more are drawn and thinned evenly."""
    found: dict[str, Case] = {}
    only_generate = hypothesis.settings(
        max_examples=3 * count,
        database=None,
        deadline=None,
        derandomize=False,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )

    @hypothesis.seed(seed)
    @only_generate
    @hypothesis.given(strategies.cases(feature.name))
    def collect(case: Case) -> None:
        found[repr(case)] = case

    collect()
    return list(found.values())[:: -max(len(found) // count, 1)][:count]


def judge(engine: Engine, case: Case) -> Outcome:
    model, expected = case.model(), case.expected()
    try:
        outputs = list(engine(model, [array.copy() for array in case.inputs]))
    except EngineCrashError as crash:
        return Outcome(case, "crashed", str(crash))
    except Exception as error:
        return Outcome(case, "refused", str(error)[:300])
    cause = difference(outputs, expected)
    return Outcome(case, "wrong" if cause else "right", cause or "")


def minimal(engine: Engine, feature: Feature, failure: Outcome, known: dict[object, Outcome]) -> Outcome:
    """`known` remembers outcomes, since one feature's failures shrink along the same paths."""

    def outcome(case: Case) -> Outcome:
        key = (repr(case), *(array.tobytes() for array in case.inputs))
        if key not in known:
            known[key] = judge(engine, case)
        return known[key]

    case = shrink(
        failure.case, lambda c: feature.admits(c) and outcome(c).verdict == failure.verdict, _SHRINKING_SECONDS
    )
    return failure if case is failure.case else outcome(case)


def check_feature(
    engine: Engine, feature: Feature, count: int, seed: int, advance: Callable[[], object] = lambda: None
) -> Report:
    report, known = Report(feature), dict[object, Outcome]()
    failures: dict[str, Outcome] = {}
    for case in draw_cases(feature, count, seed):
        outcome = judge(engine, case)
        report.counts[outcome.verdict] += 1
        if outcome.verdict != "right":
            outcome = minimal(engine, feature, outcome, known)
            failures.setdefault(repr(outcome.case), outcome)
        advance()
    report.failures = sorted(
        failures.values(), key=lambda outcome: (outcome.verdict != "wrong", outcome.case.inputs[0].size)
    )
    return report
