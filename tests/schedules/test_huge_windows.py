"""Windows that fit no tile. The peers are SciPy's filters, whose cost does not grow with the window either."""

import ctypes
import shutil
import subprocess

import numpy as np
import pytest
from helpers import assert_same, awkward_array, check_against_runtime, parse, random_array, run_kernel
from layers import LAYERS, Layer
from scipy import ndimage

import graph_ops
from graph_ops import compiler
from graph_ops.definitions.specs import erase_sizes
from graph_ops.runtime.cpu import cxx
from graph_ops.testing import reference

HUGE = {
    "a long row": Layer("max", (1, 2, 9000), (4001,), 1, 2000),
    "blocks of blocks": Layer("avg", (1, 1, 700_000), (300_001,), 1, 150_000),
    "bytes": Layer("max", (2, 1, 5000), (1501,), 1, 750, dtype="uint8"),
    "a long column": Layer("avg", (1, 19, 80_000), (70_001,), 1, 35_000, channels_last=True),
    "longer than the row": Layer("avg", (1, 3, 500), (1_000_001,), 1, 500_000),
    "a plane": Layer("avg", (1, 1, 700, 650), (601, 601), 1, 300),
    "a volume": Layer("max", (1, 1, 70, 80, 90), (61, 61, 61), 1, 30, dtype="float64"),
    "one axis of two": Layer("max", (1, 2, 5, 4000), (1, 3001), 1, (0, 1500)),
}


@pytest.mark.slow
@pytest.mark.parametrize("any_size", [False, True])
@pytest.mark.parametrize("name", HUGE)
@pytest.mark.by_turns("any_size")
def test_against_scipy(name, any_size, target):
    layer = HUGE[name]
    x, size = abs(random_array(layer.shape) * 50).astype(layer.dtype), (1, 1, *layer.size)
    if layer.kind == "max":
        expected = ndimage.maximum_filter(x, size, mode="constant")
    else:
        total, count = (ndimage.uniform_filter(a, size, np.float64, "constant") for a in (x, np.ones_like(x)))
        expected = (total / count).astype(x.dtype)
    x, expected = (np.moveaxis(a, 1, -1).copy() if layer.channels_last else a for a in (x, expected))
    (result,), kernel = run_kernel(layer.problem(x.shape, layer.dtype), [x], target, any_size=any_size)
    assert "general" not in kernel.rules
    assert_same(result, expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layer",
    [
        Layer("argmax", (1, 2, 2500), (1100,), 1, 300),
        Layer("argmax", (1, 1, 90, 70), (51, 51), 1, 25),
        Layer("argmax", (1, 2, 3000), (1200,), 3, 100),
        Layer("avg", (1, 2, 3000), (1100,), 1, 100, 2),
        Layer("max", (1, 3, 2000), (300,), 7, 10, 3, channels_last=True),
        Layer("avg", (1, 1, 150, 20), (40, 3), 1, 20, 3),
        Layer("avg", (1, 2, 100), (50,), 1, 70),
        Layer("max", (1, 1, 50_000), (3,), 1, 9000, 20_000),
    ],
    ids=str,
)
def test_indices_strides_and_dilations(layer, target):
    problem, x, expected = layer.make()
    results, kernel = run_kernel(problem, [x], target)
    assert "general" not in kernel.rules
    assert_same(results, expected)


class Last(graph_ops.Reducer):
    """The last value that is not zero, which does not commute."""

    def identity(self, dtype):
        return 0

    def combine(self, earlier, later):
        return graph_ops.scalar.where(later == 0, earlier, later)


@pytest.mark.parametrize("kernel", [(1500,), (40, 45)])
def test_long_windows_keep_their_order(kernel, target):
    x = random_array((1, 1, *(2 * size for size in kernel)))
    x[np.random.default_rng(0).random(x.shape) < 0.998] = 0
    positions = np.where(x != 0, np.arange(x.size).reshape(x.shape), -1)
    (last, _) = reference.extreme(positions, [reference.sliding(2 * size, size, 1, 1, (0, 0)) for size in kernel])
    assert_same(graph_ops.pool(x, Last(), kernel, 1, target=target), np.append(x, 0)[last].astype(x.dtype))


def test_a_nan_reaches_only_the_windows_that_hold_it(target):
    x = np.ones((1, 1, 9000), np.float32)
    x[..., 4000] = np.nan
    result = graph_ops.avg_pool1d(x, 2000, 1, target=target)
    assert np.flatnonzero(result != 1).tolist() == list(range(2001, 4001))


@pytest.mark.slow
@pytest.mark.parametrize("size", [(65, 65), (11, 11, 11), (121, 121, 121), (8001,), (1_000_000,), (7, 7, 7, 7)])
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.by_turns("channels_last")
def test_no_stride_1_window_reaches_the_general_rule(size, channels_last):
    spatial = [2 * taps + 3 for taps in size]
    shape = (2, *spatial, 6) if channels_last else (2, 6, *spatial)
    spec = Layer("argmax", (), size, 1, "same", channels_last=channels_last).problem(shape, "float32").spec
    for each in (spec, erase_sizes(spec)[0]):
        for target, variant in (("cuda", "sm_90"), ("cpu", "avx2")):
            assert "general" not in compiler.generate(each, target, variant)[1]["rules"]


def test_a_long_chain_of_pools_builds_few_kernels(fresh_kernels):
    nodes = " ".join(f"y{n + 1} = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(y{n})" for n in range(30))
    model = parse(f"g (float[1, 2, 70, 70] y0) => ({', '.join(f'y{n + 1}' for n in range(30))}) {{ {nodes} }}")
    check_against_runtime(model, {"y0": np.nan_to_num(awkward_array((1, 2, 70, 70)))})
    assert len(fresh_kernels) <= 2


@pytest.mark.slow
def test_emitted_source_allocates_its_own_workspaces(tmp_path):
    problem, x, (expected,) = LAYERS["long axis"].make()
    source, declaration = compiler.standalone_source(
        problem.spec, "cpu", next(iter(cxx.host_architecture().levels)), "pool0"
    )
    assert declaration == "int pool0(const float* source, float* result, int64_t planes)"
    (tmp_path / "pool.so").write_bytes(cxx.compile_source(source, ["-shared"]))
    y = np.zeros_like(expected)
    assert ctypes.CDLL(tmp_path / "pool.so").pool0(x.ctypes, y.ctypes, ctypes.c_int64(*problem.counts)) == 0
    assert_same(y, expected)
    if shutil.which("nvcc"):
        (tmp_path / "pool.cu").write_text(compiler.standalone_source(problem.spec, "cuda", "sm_90", "pool0")[0])
        subprocess.run(["nvcc", "-c", "pool.cu"], cwd=tmp_path, check=True)
