"""Between memory maps, a window of any size takes bounded memory."""

import pytest
import scipy.ndimage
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
