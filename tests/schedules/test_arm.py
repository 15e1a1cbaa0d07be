"""NEON kernels, cross-built and run under QEMU. With GRAPH_OPS_TEST_ARM=1, every other test checks them too."""

import subprocess

import arm
import emulation
import numpy as np
import onnx
import pytest
from graph_ops._schedules.cpu import source as cpu
from helpers import ROOT, assert_same, parse, run_kernel
from layers import LAYERS
from rule_cases import CASES

import graph_ops
from graph_ops import memo
from graph_ops.cli import main

pytestmark = [pytest.mark.slow, arm.needs_emulation]


@pytest.fixture
def launched():
    """The rules that have run on Arm, where they gave AVX2's bits."""
    with pytest.MonkeyPatch.context() as patch:
        memo.forget()
        arm.on_arm(patch)
        arm.LAUNCHED.clear()
        yield arm.LAUNCHED
    memo.forget()


def run_on_arm(binary, folder):
    (program := folder / "program").write_bytes(binary)
    program.chmod(0o700)
    return subprocess.run([*emulation.emulator("neon"), program], capture_output=True, text=True)


def test_the_primitives_agree_with_scalar_code(tmp_path):
    checks = cpu.with_vector_headers("neon", [(ROOT / "tests/support/primitives.cc").read_text()])
    source = f"#include <stdio.h>\n{checks}\nint main() {{ return check_primitives(); }}"
    result = run_on_arm(emulation.built(source, "neon"), tmp_path)
    assert (result.stdout, result.returncode) == ("", 0)


@pytest.mark.parametrize("rule", [rule.__name__ for rule in cpu.RULES])
def test_every_rule(rule, launched):
    outputs, kernel = run_kernel(*CASES[rule](), "cpu", rule)
    assert launched == kernel.rules and all(output.any() for output in outputs)


@pytest.mark.parametrize("name", list(LAYERS)[1::3])
def test_layers(name, launched):
    problem, x, expected = LAYERS[name].make()
    assert_same(run_kernel(problem, [x], "cpu")[0], expected, LAYERS[name].looseness)
    assert launched


@pytest.mark.parametrize(("how", "dtype"), [("max", "float32"), ("min", "float64"), ("sum", "float16")])
def test_denormals_zeros_and_nan(how, dtype, launched):
    tiny = np.finfo(dtype).smallest_subnormal
    x = np.random.default_rng(0).choice(np.array([0, -0.0, tiny, -3 * tiny, 5 * tiny], dtype), (20, 70))
    x[7, 31] = np.nan
    expected = getattr(np, how)(np.lib.stride_tricks.sliding_window_view(x, (2, 2)), axis=(2, 3))
    np.testing.assert_array_equal(graph_ops.rolling(x, how, 2, mode="valid"), expected)
    assert launched


@pytest.mark.parametrize(("how", "dtype"), [("max", "float32"), ("min", "float64")])
def test_a_footprint_over_zeros_and_nan(how, dtype, launched):
    """Arm's own extremes serve until a -0 or a NaN comes. `launched` compares the bits."""
    x, cross = np.random.default_rng(0).choice(np.array([0, 1, -1], dtype), (20, 70)), np.eye(3) + np.eye(3)[::-1] > 0
    for odd in (0, -0.0, np.nan):
        x[::3, 5::4] = odd
        expected = getattr(np, how)(np.lib.stride_tricks.sliding_window_view(x, (3, 3))[..., cross], axis=2)
        np.testing.assert_array_equal(graph_ops.rolling(x, how, footprint=cross, mode="valid"), expected)
    assert launched == ["streamed_rows"] * 3


def test_one_wrong_instruction_is_noticed(launched, monkeypatch):
    built = emulation.built
    monkeypatch.setattr(emulation, "built", lambda text, *rest: built(text.replace('"fcmgt', '"facgt'), *rest))
    with pytest.raises(AssertionError, match="Arm gives"):
        run_kernel(*CASES["register_tiles"](), "cpu", "separable")


@pytest.fixture
def model(tmp_path):
    text = "g (float[N, 1, W] x) => (y) { y = MaxPool<kernel_shape = [3], strides = [3]>(x) }"
    onnx.save(parse(text), path := tmp_path / "model.onnx")
    return str(path)


def test_emitted_source_runs(model, tmp_path):
    assert main(["emit", model, "--target", "cpu", "--arch", "neon", "--output", str(tmp_path)]) == 0
    program = """#include <stdio.h>
    int main() {
        float x[] = {1, 9, 3, 4, 2, 5}, y[2];
        const int64_t shape[] = {1, 1, 6};
        pool0_run(shape, x, y);
        printf("%g %g", y[0], y[1]);
    }"""
    source = "".join((tmp_path / name).read_text() for name in ("pool0.cc", "pools.h")) + program
    assert run_on_arm(emulation.built(source, "neon"), tmp_path).stdout == "9 5"


def test_a_model_is_cross_built(model, tmp_path, monkeypatch, capsys):
    command = ["build", model, "--arch", "neon", "--output", str(folder := tmp_path / "built")]
    assert main(command) == 1 and not folder.exists()
    assert "set CXX to a compiler for it, such as aarch64-linux-gnu-g++" in capsys.readouterr().err
    monkeypatch.setenv("CXX", "aarch64-linux-gnu-g++")
    assert main(command) == 0
    listing = subprocess.check_output(["readelf", "-hW", "--dyn-syms", folder / "kernels.so"], text=True)
    assert "AArch64" in listing and "RegisterCustomOps" in listing
