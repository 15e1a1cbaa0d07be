import os
import signal
import time

import dask.array
import numpy as np
import pytest
import scipy.ndimage
from dask.distributed import Client, LocalCluster
from helpers import seeds
from windows_by_numpy import MODES, assert_matches, coarsened, rolled, values

import graph_ops
from graph_ops.runtime import cpu


def random_chunks(random, shape):
    """Some are empty, and many are smaller than a window."""
    cuts = (np.sort(random.integers(0, size + 1, random.integers(0, 7))) for size in shape)
    return tuple(tuple(np.diff([0, *own, size]).tolist()) for own, size in zip(cuts, shape, strict=True))


@pytest.mark.parametrize("seed", seeds(8))
def test_any_chunking_gives_the_result_in_memory(seed):
    random, rank, edges = np.random.default_rng(seed), 1 + seed % 3, (*MODES, "keep", "trim")[seed % 8]
    x = values(random, random.integers(6, (90, 30, 14)[rank - 1], rank), ("uint16", "float32")[seed // 2 % 2])
    x = np.ma.MaskedArray(x, random.random(x.shape) < 0.4) if seed % 5 == 4 else x
    how, sizes = ("mean", "max", "sum")[seed // 3 % 3], random.integers(1, 7 if rank < 3 else 4, rank).tolist()
    function, reference, options = graph_ops.coarsen, coarsened, {"boundary": edges}
    if edges in MODES:
        options = {"mode": edges, "cval": 7, "align": str(random.choice(["center", "trailing"]))}
        function, reference = graph_ops.rolling, rolled
    in_memory = function(x, how, sizes, **options)
    assert_matches(in_memory, reference(x, how, sizes, **options), 10)
    for _ in range(6):
        chunked = dask.array.from_array(x, random_chunks(random, x.shape))
        lazy = function(chunked, how, sizes, **options)
        assert (lazy.shape, lazy.dtype) == (in_memory.shape, in_memory.dtype)
        assert function is graph_ops.coarsen or lazy.chunks == chunked.chunks
        dask.array.utils.assert_eq(lazy, in_memory, rtol=0, atol=1e-5 * (x.dtype.kind == "f" and how != "max"))


def test_chunks_of_many_shapes_share_one_kernel_and_take_one_thread(fresh_kernels, monkeypatch):
    threads, run = set(), cpu.CpuKernel.prepare
    monkeypatch.setattr(cpu.CpuKernel, "prepare", lambda *given: threads.add(given[3]) or run(*given))
    x = dask.array.ones((2000, 2000), chunks=((500, 400, *[50] * 20, 100), (700, 300, 200, 800)), dtype=np.uint8)
    lazy = graph_ops.rolling(x, "mean", 5, mode="mirror")
    assert not fresh_kernels
    assert lazy.min().compute() == 1
    graph_ops.compiler.background.finish()
    assert (len(fresh_kernels), threads) == (1, {1})


def test_results_that_differ_have_different_names():
    x = dask.array.ones(9, chunks=3)
    names = [graph_ops.rolling(x, "sum", 3, mode="constant", cval=cval).name for cval in (0, 1, 0)]
    assert names[0] == names[2] != names[1]


@pytest.mark.slow
def test_a_cluster_shares_one_build_and_outlives_a_worker(tmp_path, fresh_kernels):
    x, builds = values(np.random.default_rng(0), (96, 64, 80), "uint16"), tmp_path / "builds"
    builds.mkdir()

    def slowly(block):
        time.sleep(0.1)
        return block

    def record_builds():
        from graph_ops.runtime.cpu import CpuKernel

        build = CpuKernel.build
        CpuKernel.build = lambda *given: (builds / str(os.getpid())).touch() or build(*given)

    cluster = LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address=None, local_directory=tmp_path)
    with cluster, Client(cluster) as client:
        client.run(record_builds)
        source = dask.array.from_array(x, (20, 30, 40)).map_blocks(slowly, dtype=x.dtype)
        halved = graph_ops.coarsen(source, "mean", 2).compute()
        assert len(list(builds.iterdir())) == 1
        pending = graph_ops.rolling(source, "max", 5).map_blocks(slowly, dtype=x.dtype).persist()
        parts = dask.distributed.futures_of(pending)
        next(dask.distributed.as_completed(parts))
        os.kill(next(iter(client.run(os.getpid).values())), signal.SIGKILL)
        assert not all(part.done() for part in parts)
        np.testing.assert_array_equal(pending.compute(), scipy.ndimage.maximum_filter(x, 5))
    np.testing.assert_array_equal(halved, np.rint(x.reshape(48, 2, 32, 2, 40, 2).mean((1, 3, 5))))
