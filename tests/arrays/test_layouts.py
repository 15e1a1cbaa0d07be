"""Crops, other views, and `out=`."""

import tracemalloc

import numpy as np
import pytest
import torch
from helpers import assert_same, python, seeds
from windows_by_numpy import MODES, assert_matches, coarsened, rolled, values

import graph_ops
from graph_ops.frontends.arrays import arguments
from graph_ops.runtime import pieces, plan
from graph_ops.runtime.memory.host import HOST

VIEWS = {
    "crop": lambda x: x[..., 1:-2, 4:-4],
    "leading crop": lambda x: x[:, 1:],
    "every other row": lambda x: x[..., ::2, :],
    "upside down": lambda x: x[..., ::-1, :],
    "broadcast": lambda x: np.broadcast_to(x[:1], x.shape),
    "transposed": lambda x: x.T,
    "every other column": lambda x: x[..., ::2],
    "big-endian": lambda x: x.astype(x.dtype.newbyteorder(">")),
}
IN_PLACE = list(VIEWS)[:5]


@pytest.fixture
def copies(monkeypatch):
    """Makes small arrays count as large. Lists the bytes of each copy that is made of an input."""
    made, dense = [], HOST.dense

    def recorded(array):
        made.extend([array.nbytes] * ((result := dense(array)) is not array))
        return result

    for module in (plan, pieces, arguments):
        monkeypatch.setattr(module, "SMALL_BYTES", 0)
    monkeypatch.setattr(type(HOST), "dense", staticmethod(recorded))
    monkeypatch.setattr(pieces, "_HOST_PIECE_BYTES", 600)
    return made


@pytest.mark.parametrize("seed", seeds(len(VIEWS)))
def test_rolling_and_coarsen_on_views(seed, target, copies):
    random, view = np.random.default_rng(seed), list(VIEWS)[seed % len(VIEWS)]
    x = VIEWS[view](values(random, (3, 4, 14, 32)[seed // 3 % 2 :], ("float32", "int16")[seed // 2 % 2]))
    sizes = [1] * x.ndim
    for axis in random.permutation(x.ndim)[:2]:
        sizes[axis] = int(random.integers(2, 5))
    if seed % 3 == 2:
        actual, expected = graph_ops.coarsen(x, "mean", sizes, target=target), coarsened(x, "mean", sizes)
    else:
        options = {"mode": str(random.choice(MODES)), "cval": 3}
        actual, expected = (
            graph_ops.rolling(x, "mean", sizes, target=target, **options),
            rolled(x, "mean", sizes, **options),
        )
    assert_matches(actual, expected)
    assert target == "cuda" or bool(copies) == (view not in (*IN_PLACE, "transposed"))
    assert max(copies, default=0) < x.nbytes / 2


POOLS = [
    lambda x, **more: graph_ops.avg_pool2d(x, 3, 2, 1, ceil_mode=True, **more),
    lambda x, **more: graph_ops.max_pool2d(x, 3, 1, 1, return_indices=True, **more),
    lambda x, **more: graph_ops.adaptive_avg_pool2d(x, 1, **more),
    lambda x, **more: graph_ops.max_pool2d(x, 2, channels_last=True, **more),
    lambda x, **more: graph_ops.adaptive_max_pool1d(x[0], 1, **more),
]


@pytest.mark.parametrize("seed", seeds(7))
def test_the_pooling_functions_on_views(seed, target, copies):
    view, pool = list(VIEWS)[seed % len(VIEWS)], POOLS[(seed + seed // 40) % len(POOLS)]
    x = VIEWS[view](values(np.random.default_rng(seed), (3, 4, 14, 32), "float32"))
    actual = pool(x, target=target)
    assert target == "cuda" or view not in IN_PLACE or not copies
    assert max(copies, default=0) < x.nbytes / 2
    assert_same(actual, pool(torch.from_numpy(x.astype(np.float32, order="C")).numpy()))


@pytest.mark.parametrize("mode", MODES)
def test_out_may_be_any_view(mode, copies):
    x, room = values(np.random.default_rng(0), (40, 130), "float32"), np.zeros((42, 260), np.float32)
    out = room[1:-1, ::2]
    assert graph_ops.rolling(x, "sum", (3, 4), mode=mode, cval=2, out=out) is out
    assert_matches(out, rolled(x, "sum", (3, 4), mode, 2), 10)
    assert not room[:, 1::2].any()
    assert not room[[0, -1]].any()


def test_a_cropped_tensor_is_read_in_place(monkeypatch):
    x = torch.randn(2, 3, 100, 120, requires_grad=True)
    expected = torch.nn.functional.max_pool2d(x[..., 3:-3, 5:-5], 3, 2)
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "contiguous", lambda *_: pytest.fail("it was copied"))
        actual = graph_ops.max_pool2d(x[..., 3:-3, 5:-5], 3, 2)
        rolled_up = graph_ops.rolling(x.detach()[..., 3:-3, 5:-5], "max", 3, axes=(2, 3))
    assert torch.equal(actual, expected)
    assert torch.equal(rolled_up[..., 1:-1:2, 1:-1:2], expected)
    assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in (actual, expected)))


def test_a_long_window_down_a_crop():
    x = values(np.random.default_rng(0), (9000, 6, 9), "int16")[:, 1:5, 2:7]
    totals = np.cumsum(np.pad(x, ((7000, 0), (0, 0), (0, 0))), 0)
    actual = graph_ops.rolling(x, "sum", 7000, axes=0, align="trailing")
    np.testing.assert_array_equal(actual, totals[7000:] - totals[:-7000])


def test_the_check_for_overflow_takes_little_memory():
    x, out = np.ones((4000, 4000), np.int64), np.empty((4000, 4000), np.int64)
    graph_ops.rolling(x, "sum", 3, out=out)
    tracemalloc.start()
    graph_ops.rolling(x, "sum", 3, out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 << 20
    assert (out[1:-1, 1:-1] == 9).all()


MAPPED = """
import sys, threading, time, numpy as np, psutil, scipy.ndimage, graph_ops
x = np.memmap(sys.argv[1] + "/x", np.uint16, "w+", shape=(520, 1024, 1024))
x[260] = np.random.default_rng(0).integers(0, 2**16, (1024, 1024))
crop = x[4:-4, 3:-3, 5:-5]
calls = [
    (crop.shape, lambda out: graph_ops.rolling(crop, "mean", 3, mode="reflect", out=out)),
    ((256, 509, 507), lambda out: graph_ops.coarsen(crop, "max", 2, out=out)),
    ((512, 509, 507), lambda out: graph_ops.max_pool2d(crop, 2, out=out)),
    ((512, 1018, 507), lambda out: graph_ops.rolling(crop[..., ::2], "max", 3, out=out)),
]
def private():
    info = psutil.Process().memory_info()
    return info.rss - info.shared
def watch():
    global peak
    while True:
        peak = max(peak, private())
        time.sleep(0.002)
before = peak = private()
threading.Thread(target=watch, daemon=True).start()
for shape, call in calls:
    out = call(np.memmap(sys.argv[1] + "/y", np.uint16, "w+", shape=shape))
    assert out[shape[0] // 2].any()
assert (out[256] == scipy.ndimage.maximum_filter(crop[256, :, ::2], 3)).all()
print(peak - before)
"""


@pytest.mark.slow
def test_a_cropped_gigabyte_map_needs_under_32_megabytes(tmp_path):
    assert int(python("-c", MAPPED, tmp_path).stdout) < 32 << 20
    for path in tmp_path.iterdir():
        path.unlink()


GATHERED = {
    "dropped alpha": np.s_[..., :3],
    "reversed channels": np.s_[..., 2::-1],
    "mirrored": np.s_[:, ::-1],
    "every other pixel": np.s_[::2, ::2],
    "one channel": np.s_[..., 1],
    "one channel, mirrored": np.s_[:, ::-1, 3],
}


@pytest.mark.parametrize("seed", seeds(len(GATHERED)))
def test_strided_columns_and_channels_are_gathered_without_a_copy(seed, copies):
    random, view = np.random.default_rng(seed), list(GATHERED.values())[seed % len(GATHERED)]
    dtype = ("uint8", "float32", "float16", "int16", "uint8")[seed % 5]
    whole = values(random, (12, int(random.integers(140, 200)), 4), dtype)
    options = {"axes": (0, 1), "mode": MODES[(seed + seed // 6) % len(MODES)], "cval": 3}
    window = [{"size": 3}, {"footprint": np.eye(3, dtype=bool)}, {"size": (2, 7)}][seed % 3]
    how = ("max", "mean", "median", "mean")[seed % 4]
    for x in (whole[view], whole[::-1].copy()[view]):  # the second call takes the plan that the first one found
        actual = graph_ops.rolling(x, how, **window, **options)
        assert not copies
        assert_same(actual, graph_ops.rolling(x.copy(), how, **window, **options))
