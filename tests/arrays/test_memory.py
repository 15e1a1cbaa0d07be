"""A window of any size takes bounded memory."""

import numpy as np
import pytest
import scipy.ndimage
import scipy.stats
from helpers import assert_same, python, random_array

import graph_ops
from graph_ops.runtime import pieces, plan

# RLIMIT_DATA counts private memory and not the shared maps, so exceeding the bound fails an allocation.
SCRIPT = """
import re, resource, sys, numpy, graph_ops
how, size, dtype, *shape = sys.argv[1:]
x = numpy.memmap("x", "uint8", "w+", shape=tuple(map(int, shape)))
y = numpy.memmap("y", dtype, "w+", shape=x.shape)
x[:] = numpy.random.default_rng(0).integers(0, 256, (len(x) // 10, 1, x.shape[2]), "uint8").repeat(10, 0)
graph_ops.rolling(numpy.zeros((400, 400), "uint8"), "max", 3)  # starts the threads and the compiler
used = int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
resource.setrlimit(resource.RLIMIT_DATA, (used + (128 << 20), -1))
graph_ops.rolling(x, how, int(size), dtype=dtype, out=y)
reach = int(size) // 2
for at in (0, 0, 0), (100, 255, 256), (199, 300, 511):
    window = x[tuple(slice(max(n - reach, 0), n + reach + 1) for n in at)]
    assert abs(y[at] - getattr(window, how)()) <= (0.5 if dtype == "uint8" else 1e-4), at
"""


@pytest.mark.slow
@pytest.mark.parametrize("call", [("std", 15, "float32", 200, 512, 512), ("mean", 31, "uint8", 200, 1024, 1024)])
def test_a_volume_takes_under_128_mb(call, tmp_path):
    python("-c", SCRIPT, *call, cwd=tmp_path, GRAPH_OPS_THREADS="2")
    for name in "xy":
        (tmp_path / name).unlink()


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["reflect", "wrap", "constant"])
def test_pieces_give_the_whole_arrays_result(mode, monkeypatch):
    launches, launch = [], pieces._Run._launch
    monkeypatch.setattr(pieces._Run, "_launch", lambda *given: launches.append(launch(*given)))
    for module in (pieces, plan):
        monkeypatch.setattr(module, "MOST_WORKSPACE_BYTES", 4 << 20)
    x = random_array((90, 100, 260), "float64")
    expected = scipy.ndimage.uniform_filter(x, (41, 40, 43), mode=mode)
    assert_same(graph_ops.rolling(x, "mean", (41, 40, 43), mode=mode), expected, looseness=1000)
    assert len(launches) > 1


def _growth(script):
    """By how many megabytes the last line raises the process's peak."""
    *setup, call = script.strip().splitlines()
    peak = "resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10"
    lines = ["import resource, numpy as np, graph_ops", "random = np.random.default_rng(0)", *setup]
    return int(python("-c", "\n".join([*lines, f"before = {peak}", call, f"print(({peak}) - before)"])).stdout)


MASKED = """
def masked(): return np.ma.array(np.ones((10_000, 10_000), np.uint8), mask=np.ones((10_000, 10_000), bool))
"""
BOUNDED = {
    "one block's median": """
x = random.integers(0, 256, (4096, 4096), np.uint8)
assert graph_ops.coarsen(x, "median", 4096, dtype="f8") == 127
""",
    "one block's mode": """
x = random.integers(0, 60_000, (6000, 6000), np.uint64); x[::7, 5] = 123; x *= 2**40 + 1
assert graph_ops.coarsen(x, "mode", 6000) == 123 * (2**40 + 1)
""",
    "a masked out": MASKED + "x, out = masked(), masked()\ngraph_ops.rolling(x, 'max', 3, out=out)",
    "two masks": MASKED + "x, y = masked(), masked()\ngraph_ops.coarsen((x, y), 'weighted_mean', 100)",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", BOUNDED)
def test_calls_that_stay_within_the_manuals_bound(name):
    assert _growth(BOUNDED[name]) < 48


@pytest.mark.parametrize("dtype", ["float32", "uint8", "int16", "int64", "float64"])
@pytest.mark.parametrize("spread", [3, 10**4, 10**9])
def test_the_order_statistics_of_large_blocks(dtype, spread):
    x = np.random.default_rng(spread).integers(-spread, spread, (3, 9000)).astype(dtype)
    x[1, ::3] = np.inf if "float" in dtype else np.iinfo(dtype).max
    blocks = [x[:, :5000], x[:, 5000:]]
    for method in ("lower", "higher"):
        actual = graph_ops.coarsen(x, "quantile", 5000, axes=1, q=0.6665, method=method)
        np.testing.assert_array_equal(actual.T, [np.quantile(each, 0.6665, 1, method=method) for each in blocks])
    medians = [np.median(each.astype(float), 1) for each in blocks]
    np.testing.assert_allclose(graph_ops.coarsen(x, "median", 5000, axes=1, dtype="f8").T, medians)
    modes = [scipy.stats.mode(each, 1).mode for each in blocks]
    np.testing.assert_array_equal(graph_ops.coarsen(x, "mode", 5000, axes=1).T, modes)


@pytest.mark.slow
def test_a_mode_among_more_values_than_the_table_holds():
    x = np.random.default_rng(0).random(3_000_000)
    x[[5, 6, 7, 8]] = 0.75, 0.75, 0.5, 0.5
    assert graph_ops.coarsen(x, "mode", len(x)) == 0.5
