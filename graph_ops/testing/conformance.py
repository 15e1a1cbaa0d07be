"""Runs an engine over a feature's cases, and shrinks what it gets wrong."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from graph_ops.errors import ArgumentError
from graph_ops.testing.cases import Case
from graph_ops.testing.drawing import draw_cases
from graph_ops.testing.engines import ChangedInputError, Engine, EngineCrashError, RefusalError, attempt
from graph_ops.testing.features import BY_NAME, OnnxFeature
from graph_ops.testing.shrinking import shrink

VERDICTS = ("right", "wrong", "refused", "crashed")
_SHRINKING_SECONDS = 3
_MOST_SHRUNK = 2  # how many failures of each kind to shrink in a feature; more would show the same fault


@dataclass(frozen=True)
class Outcome:
    case: Case
    verdict: str
    detail: str = ""
    outputs: Sequence[Any] | None = None  # what the engine gave, if that differs from the reference

    def breach(self, feature: OnnxFeature) -> str | None:
        """What is wrong apart from the feature's disputed point, if anything. A crash is always wrong."""
        if self.outputs is not None:
            return feature.settled(self.case, self.outputs)
        return self.detail if self.verdict in ("wrong", "crashed") else None

    def fails(self, feature: OnnxFeature, strict: bool = False) -> bool:
        return self.verdict in ("wrong", "crashed") and (strict or self.breach(feature) is not None)


@dataclass
class Report:
    feature: OnnxFeature
    counts: Counter[str] = field(default_factory=Counter)
    failures: list[Outcome] = field(default_factory=list)  # shrunk, without repeats


def features_named(names: Iterable[str], argument: str) -> list[OnnxFeature]:
    for name in set(names) - set(BY_NAME):
        raise ArgumentError(f"{argument} is {name!r}; it must be one of {list(BY_NAME)}")
    return [BY_NAME[name] for name in names]


def judge(engine: Engine, case: Case) -> Outcome:
    try:
        outputs = attempt(engine, case.model(), case.inputs)
    except (EngineCrashError, RefusalError, ChangedInputError) as error:
        verdict = {EngineCrashError: "crashed", RefusalError: "refused", ChangedInputError: "wrong"}[type(error)]
        return Outcome(case, verdict, str(error)[:300])
    cause = case.difference(outputs)
    return Outcome(case, "wrong", cause, outputs) if cause else Outcome(case, "right")


def minimal(engine: Engine, feature: OnnxFeature, failure: Outcome, known: dict[object, Outcome]) -> Outcome:
    """Shrinks a failing case. `known` caches outcomes, since one feature's failures shrink along the same paths."""
    kind = failure.verdict, failure.fails(feature)

    def outcome(case: Case) -> Outcome:
        key = (repr(case), *(array.tobytes() for array in case.inputs))
        if key not in known:
            known[key] = judge(engine, case)
        return known[key]

    def still_fails(case: Case) -> bool:
        found = outcome(case) if feature.admits(case) else None
        return found is not None and (found.verdict, found.fails(feature)) == kind

    case = shrink(failure.case, still_fails, _SHRINKING_SECONDS)
    return failure if case is failure.case else outcome(case)


def check_feature(
    engine: Engine, feature: OnnxFeature, count: int, seed: int, advance: Callable[[], object] = lambda: None
) -> Report:
    report, known = Report(feature), dict[object, Outcome]()
    failures, kinds = dict[str, Outcome](), Counter[tuple[str, bool]]()
    for case in draw_cases(feature, count, seed):
        outcome = judge(engine, case)
        report.counts[outcome.verdict] += 1
        kinds[kind := (outcome.verdict, outcome.fails(feature))] += 1
        if outcome.verdict in ("wrong", "crashed") and kinds[kind] <= _MOST_SHRUNK:
            outcome = minimal(engine, feature, outcome, known)
            outcome = replace(outcome, detail=outcome.breach(feature) or outcome.detail)
            failures.setdefault(repr(outcome.case), outcome)
        advance()
    report.failures = sorted(
        failures.values(),
        key=lambda outcome: (not outcome.fails(feature), outcome.verdict != "wrong", outcome.case.inputs[0].size),
    )
    return report
