"""The conformance suite as a pytest class."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import pytest

from graph_ops.testing.conformance import check_feature, features_named, judge
from graph_ops.testing.drawing import draw_case
from graph_ops.testing.engines import declared_unsupported, engine_for
from graph_ops.testing.features import FEATURES, OnnxFeature


class PoolingSuite:
    """Subclass this as `TestSomething` and set `backend`. Each feature becomes one test."""

    backend: Any  # an ONNX Backend, or a name that `graph-ops conform` takes
    cases = 20
    seed = 0
    strict = False  # also fail on points that ONNX's text does not settle
    unsupported: Sequence[str] = ()  # features to skip, beside those that the backend itself names

    def _is_supported(self, feature: OnnxFeature) -> bool:
        return feature not in features_named([*self.unsupported, *declared_unsupported(self.backend)], "unsupported")

    @pytest.mark.parametrize("feature", FEATURES, ids=lambda feature: feature.name)
    def test_feature(self, feature: OnnxFeature) -> None:
        if not self._is_supported(feature):
            pytest.skip("declared unsupported")
        report = check_feature(engine_for(self.backend), feature, self.cases, self.seed)
        for outcome in report.failures:
            message = f"{outcome.verdict}: {outcome.case}: {outcome.detail}"
            if outcome.fails(feature, self.strict):
                pytest.fail(message, pytrace=False)
            pytest.xfail(f"{feature.dispute}. {message}")
        if not report.counts["right"]:
            pytest.skip("every case was refused")

    def test_something_ran(self) -> None:
        engine, features = engine_for(self.backend), filter(self._is_supported, FEATURES)
        cases = (draw_case(feature, number, self.seed) for feature in features for number in range(self.cases))
        if all(judge(engine, case).verdict == "refused" for case in cases):
            pytest.fail("the engine ran no case", pytrace=False)
