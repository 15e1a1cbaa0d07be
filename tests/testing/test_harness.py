import onnx
import pytest
from graph_ops._schedules.cpu.passes import inner_axis  # imports hidet, so the compiler runs here and meets the faults
from helpers import assert_same
from onnx import numpy_helper

from graph_ops import scalar
from graph_ops._schedules import window
from graph_ops.cli import main
from graph_ops.definitions.reducers import statistics
from graph_ops.runtime import cache
from graph_ops.testing import PoolingSuite, reference
from graph_ops.testing.conformance import check_feature, judge
from graph_ops.testing.drawing import draw_cases
from graph_ops.testing.engines import engine_for
from graph_ops.testing.features import BY_NAME


@pytest.mark.slow
class TestTheSimulator(PoolingSuite):
    backend, cases, strict = "cuda-sim", 5, True


@pytest.mark.slow
class TestTheCpu(PoolingSuite):
    backend, cases, strict = "cpu", 5, True


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "feature"),
    [
        ("onnxruntime", "SAME with dilation"),
        ("onnxruntime", "SAME with a long stride"),
        ("onnx.reference", "ceil mode"),
        ("onnxruntime", "NaN"),
        ("onnxruntime", "infinity"),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_it_finds_the_known_faults_of_other_engines(engine, feature):
    report = check_feature(engine_for(engine), BY_NAME[feature], 20, seed=0)
    assert report.counts["wrong"] > 0
    assert report.failures[0].case.inputs[0].size <= 8


@pytest.mark.parametrize(
    "feature", ["windows", "dilation", "ceil mode", "SAME", "divisor", "indices", "Lp", "RoI", "unpool"]
)
def test_onnx_runtime_agrees_with_the_reference_elsewhere(feature):
    assert check_feature(engine_for("onnxruntime"), BY_NAME[feature], 20, seed=0).counts == {"right": 20}


FAULTS = {
    "a pad off by one": (
        "windows",
        window.Sliding,
        "origin",
        lambda self, index: index * self.stride - max(self.begin - 1, 0),
    ),
    "a schedule's gap too short": ("windows", inner_axis, "padding_gap", lambda axis: 0),
    "a wrong divisor": ("divisor in ceil mode", window.Sliding, "count", lambda self, index, padding: self.kernel),
    "a dropped NaN": ("NaN", statistics.Extreme, "combine", lambda self, a, b: scalar.where(b > a, b, a)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_it_catches_faults_planted_in_our_own_code(fault, monkeypatch, fresh_kernels):
    feature, *patch = FAULTS[fault]
    monkeypatch.setattr(*patch)
    monkeypatch.setattr(cache, "_generator_digest", lambda: fault)
    engine = engine_for("cpu" if "schedule" in fault or "NaN" in fault else "cuda-sim")
    assert any(judge(engine, case).verdict == "wrong" for case in draw_cases(BY_NAME[feature], 20, seed=0))


UNRULY = """import os, time
from onnxruntime import backend as runtime
class backend:
    def prepare(model, device):
        node = model.graph.node[0]
        if node.op_type == "MaxUnpool":
            os.abort()
        if node.op_type == "MaxRoiPool" and not os.path.exists("hung"):
            open("hung", "w").close()
            time.sleep(600)
        return runtime.prepare(model, device)"""


@pytest.mark.slow
def test_crashes_and_hangs_do_not_end_the_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("graph_ops.testing.conformance._SHRINKING_SECONDS", 1)
    (tmp_path / "unruly.py").write_text(UNRULY)
    features = [f"--feature={name}" for name in ("unpool", "RoI", "infinity")]
    assert main(["conform", "--backend", "unruly:backend", "--cases", "2", "--timeout", "3", *features]) == 1
    settled, disputed = (" ".join(part.split()) for part in capsys.readouterr().out.split("Where the text"))
    assert "| unpool | 0 | 0 | 0 | 2 |" in settled
    assert "| RoI | 1 | 0 | 0 | 1 |" in disputed
    saved = next((tmp_path / "conformance-failures").glob("infinity-wrong-*"))
    x, y = (
        numpy_helper.to_array(onnx.load_tensor(saved / f"test_data_set_0/{role}_0.pb")) for role in ("input", "output")
    )
    node = onnx.load(saved / "model.onnx").graph.node[0]
    assert_same(reference.run_node(node.op_type, {a.name: list(a.ints) for a in node.attribute}, [x])[0], y)


@pytest.mark.parametrize("name", ["nonesuch", "nonesuch:backend", "os:path"])
def test_a_backend_that_cannot_load_is_named(name, capsys):
    assert main(["conform", "--backend", name]) == 1
    assert f"cannot load backend {name!r}" in capsys.readouterr().err
