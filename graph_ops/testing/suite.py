"""The conformance suite as a pytest class."""

from __future__ import annotations

from typing import Any

import pytest

from graph_ops.testing.conformance import draw_cases, judge, minimal
from graph_ops.testing.engines import engine_for
from graph_ops.testing.features import FEATURES, Feature


class PoolingSuite:
    """Subclass this as `TestSomething` and set `backend`. Each feature becomes one test."""

    backend: Any  # an ONNX Backend, or a name that `graph-ops conform` takes
    cases = 20
    seed = 0
    strict = False  # also fail on points that ONNX's text does not settle

    @pytest.mark.parametrize("feature", FEATURES, ids=lambda feature: feature.name)
    def test_feature(self, feature: Feature) -> None:
        engine = engine_for(self.backend)
        for case in draw_cases(feature, self.cases, self.seed):
            outcome = judge(engine, case)
            if outcome.verdict != "right":
                outcome = minimal(engine, feature, outcome, {})
                message = f"{outcome.verdict}: {outcome.case}: {outcome.detail}"
                if feature.dispute and not self.strict:
                    pytest.xfail(f"{feature.dispute}. {message}")
                pytest.fail(message, pytrace=False)
