"""The default run catches each planted bug, and passes what is right."""

import functools

import numpy as np
import planted
import pytest
from helpers import ROOT

from graph_ops.cli import main
from graph_ops.testing import PoolingSuite, reference
from graph_ops.testing.cases import Case
from graph_ops.testing.comparison import difference
from graph_ops.testing.conformance import judge
from graph_ops.testing.drawing import draw_cases
from graph_ops.testing.engines import engine_for
from graph_ops.testing.features import BY_NAME, FEATURES


@functools.cache
def default_cases():
    return [
        (feature, case) for feature in FEATURES for case in draw_cases(feature, PoolingSuite.cases, PoolingSuite.seed)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("name", planted.ENGINES)
def test_the_default_cases_catch(name):
    engine = engine_for(planted.ENGINES[name])
    assert any(judge(engine, case).fails(feature) for feature, case in default_cases())


DISPUTED = [feature for feature in FEATURES if feature.dispute]


@pytest.mark.parametrize("feature", DISPUTED, ids=lambda feature: feature.name)
def test_a_dispute_excuses_only_its_own_point(feature):
    def off_by_one(*node):
        y, *indices = reference.run_node(*node)
        return [planted.nudged(y) if y.size else np.zeros(1, y.dtype), *indices]

    engine = engine_for(planted.engine(off_by_one))
    assert any(judge(engine, case).fails(feature) for case in draw_cases(feature, 5, 0))


def last_of_ties(op, attributes, inputs):
    """Adding a tiny ramp makes the last of equal values win."""
    x = inputs[0]
    ramped = x + np.arange(x.size).reshape(x.shape) * 1e-9
    return [reference.run_node(op, attributes, inputs)[0], reference.run_node(op, attributes, [ramped])[1]]


@pytest.mark.parametrize(
    ("name", "run"),
    [
        ("index ties", last_of_ties),
        ("storage order", lambda op, attributes, x: reference.run_node(op, attributes | {"storage_order": 0}, x)),
        ("NaN", lambda op, attributes, x: reference.run_node(op, attributes, [np.nan_to_num(x[0])])),
        ("VALID in ceil mode", lambda op, attributes, x: reference.run_node(op, attributes | {"ceil_mode": 0}, x)),
    ],
)
def test_another_reading_of_a_disputed_point_is_excused(name, run):
    outcomes = [judge(engine_for(planted.engine(run)), case) for case in draw_cases(BY_NAME[name], 10, 0)]
    assert any(outcome.verdict == "wrong" for outcome in outcomes)
    assert not any(outcome.fails(BY_NAME[name]) for outcome in outcomes if outcome.verdict == "wrong")


@pytest.mark.slow
def test_the_default_cases_reach_the_sizes_where_engines_break():
    cases = [case for _, case in default_cases()]
    shapes = [case.inputs[0].shape for case in cases]
    assert {shape[0] for shape in shapes} >= {0, 1, 2, 3, 8}
    for axis in (1, -1):
        assert {shape[axis] for shape in shapes} >= {7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 70}
    assert max(max(case.attributes.get("kernel_shape", [0])) for case in cases) > 16
    assert {case.inputs[0].dtype.name for case in cases} >= {"float16", "bfloat16", "float64"}


@pytest.fixture
def conform(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "tests/support")
    return lambda backend, *options: main(["conform", "--backend", backend, *options])


@pytest.mark.slow
def test_the_reference_passes_the_default_run(conform):
    assert conform("reference") == 0


@pytest.mark.parametrize("name", ["overwrites_its_input", "raises_on_every_case", "refuses_everything"])
def test_the_command_fails(name, conform, capsys):
    assert conform(f"planted:{name}", "--cases", "1", "--feature", "windows") == 1
    cause = {"overwrites_its_input": "changed input 0", "raises_on_every_case": "IndexError"}.get(name, "ran no case")
    assert cause in "".join(capsys.readouterr())


def test_refusals_and_declared_features_are_no_failure(conform, capsys):
    assert conform("planted:modest", "--cases", "2", "--unsupported", "RoI") == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "| Lp | 0 | 0 | 2 | 0 |" in printed and "Declared unsupported: RoI, bfloat16" in printed


def suite(backend, **settings):
    return type("Suite", (PoolingSuite,), {"backend": backend, "cases": 2, **settings})()


def test_pytest_has_the_same_rules():
    for name in ("Lp", "bfloat16", "RoI"):
        with pytest.raises(pytest.skip.Exception):
            suite(planted.modest, unsupported=["RoI"]).test_feature(BY_NAME[name])
    suite(planted.modest).test_something_ran()
    with pytest.raises(pytest.fail.Exception, match="ran no case"):
        suite(planted.refuses_everything).test_something_ran()
    with pytest.raises(pytest.fail.Exception, match="IndexError"):
        suite(planted.raises_on_an_empty_batch).test_feature(BY_NAME["empty batch"])


def test_each_element_is_held_to_its_own_window():
    assert difference([np.float32([1e6, 4])], [np.float32([1e6, 0])])
    case = Case("AveragePool", {"kernel_shape": [2], "strides": [2]}, (np.float32([[[1e6, -1e6, 1, -1]]]),))
    assert case.difference([np.float32([[[4, 0]]])]) is None
    assert "[0, 0, 1]" in case.difference([np.float32([[[0, 1e-4]]])])
