import re

import numpy as np
import pytest
from graph_ops._schedules.cpu.rules import small_planes
from helpers import assert_same, awkward_array, random_array, run_kernel
from layers import LAYERS, Layer
from sanitiser import run_sanitised

from graph_ops import compiler
from graph_ops.runtime import cpu
from graph_ops.runtime.cpu import cxx


@pytest.mark.parametrize("name", LAYERS)
def test_specialised_and_run_time_sizes_give_the_same_bits(name):
    problem, x, expected = LAYERS[name].make()
    (fixed, kernel), (free, other) = (run_kernel(problem, [x], "cpu", any_size=flag) for flag in (False, True))
    assert_same(fixed, expected, LAYERS[name].looseness)
    assert kernel.order == other.order and "general" not in kernel.rules
    assert [a.tobytes() for a in fixed] == [a.tobytes() for a in free]


@pytest.mark.parametrize("name", list(LAYERS)[::2])
def test_the_general_rule(name):
    problem, x, expected = LAYERS[name].make()
    assert_same(run_kernel(problem, [x], "cpu", "general")[0], expected, LAYERS[name].looseness)


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(
    "isa", [isa for isa in cxx.host_architecture().levels if isa != cpu.host_instruction_sets()[-1]]
)
def test_the_other_instruction_sets(name, isa, monkeypatch):
    problem, x, expected = LAYERS[name].make()
    if isa not in cpu.host_instruction_sets():
        # The host cannot run the real build, so it runs the same lanes and shuffles as split vectors.
        if name in ("stride 2, halves", "stride 3, indices", "global"):
            assert cpu.CpuKernel.build(problem.spec, isa).binary.startswith(b"\x7fELF")
        source, details = compiler.generate(problem.spec, "cpu", isa)
        source = re.sub(
            r"#pragma (GCC target|clang attribute).*|(?<=imum)_(unless_nan|of_screened)(?=\(\w+, \w+\);\n)", "", source
        )
        source = re.sub(r"(?<=#define POOL_VECTOR_BYTES )\d+", "16", source)
        monkeypatch.setattr(cxx, "FLAGS", (*cxx.FLAGS, "-O0"))  # optimising a split shuffle takes half a minute
        monkeypatch.setattr(compiler, "generate", lambda *arguments: (source, details))
    assert_same(run_kernel(problem, [x], "cpu", variant=isa)[0], expected, LAYERS[name].looseness)


@pytest.mark.parametrize(
    ("layer", "levels"),
    [
        (Layer("max", (3, 13, 19, 19), (13, 13), 1, 6), None),
        (Layer("avg", (1, 21, 9, 10), (5, 7), 1, 2, dtype="float16"), None),
        (Layer("argmax", (2, 9, 7, 12), (3, 4), (2, 3), 1), 2),
        (Layer("max", (1, 19, 3, 5, 6), (2, 3, 3), 1, 1, dtype="uint8"), 1),
        (Layer("avg", (5, 3, 31), (9,), 2, 4, 2, dtype="float64"), None),
    ],
)
@pytest.mark.slow
def test_planes_in_lanes_give_the_bits_of_rows(layer, levels, monkeypatch):
    monkeypatch.setattr(small_planes, "_TRANSPOSITION_COST", 0)
    problem, x, expected = layer.make()
    (in_lanes, kernel), (in_rows, other) = (
        run_kernel(problem, [x], "cpu", rule, variant=cpu.host_instruction_sets()[:levels][-1])
        for rule in ("small_planes", "separable")
    )
    assert_same(in_lanes, expected, layer.looseness)
    assert kernel.order == other.order and [a.tobytes() for a in in_lanes] == [a.tobytes() for a in in_rows]


def test_a_nan_in_any_place_survives_the_optimistic_maximum():
    layer = Layer("max", (1, 1, 12, 21), (5, 5), 1, 2)
    problem, x = layer.make()[0], random_array(layer.shape)
    (y,), kernel = run_kernel(problem, [x], "cpu")
    for row, column in np.ndindex(12, 21):
        marked, expected = x.copy(), np.zeros(x.shape, bool)
        marked[0, 0, row, column] = np.nan
        expected[..., max(row - 2, 0) : row + 3, max(column - 2, 0) : column + 3] = True
        kernel.prepare(2, problem.counts, 1, 1, 0)([marked.ctypes.data, y.ctypes.data], 0)
        np.testing.assert_array_equal(np.isnan(y), expected)


@pytest.mark.parametrize("kernel", [(3, 3), (99, 99), (31, 31, 31), (5000,)])
def test_scratch_memory_does_not_grow_with_the_image(kernel):
    def scratch_bytes(elements):
        shape = (1, 1, *[round(elements ** (1 / len(kernel)))] * len(kernel))
        details = compiler.generate(Layer("argmax", (), kernel, 1, 1).problem(shape, "float32").spec, "cpu", "avx512")[
            1
        ]
        assert "general" not in details["rules"]
        return details["scratch_bytes"]

    assert scratch_bytes(1e12 / 2) <= 1.5 * scratch_bytes(1e10) < 3 << 20


@pytest.mark.slow
@pytest.mark.parametrize(("number", "name"), list(enumerate(LAYERS)))
def test_under_address_sanitizer(number, name, tmp_path):
    problem, x, expected = LAYERS[name].make()
    result = run_sanitised(problem, [x, *expected], number % 3 == 2, tmp_path)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("name", ["stride 11", "global", "bins", "stride 3, indices"])
def test_gradients_under_address_sanitizer(name, tmp_path):
    _, x, pooled = LAYERS[name].make()
    result = run_sanitised(LAYERS[name].gradient_problem(x.shape, "float32"), [*pooled, x], False, tmp_path)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("fault", [{"shorten": 64}, {"shorten_buffers": 1024}])
def test_address_sanitizer_sees_a_short_buffer(fault, tmp_path):
    problem, _, expected = LAYERS["small planes"].make()
    result = run_sanitised(problem, [awkward_array(problem.input_shapes[0]), *expected], False, tmp_path, **fault)
    assert "ERROR: AddressSanitizer" in result.stderr
