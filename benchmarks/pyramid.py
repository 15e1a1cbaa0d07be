"""The pyramid example on volumes larger than its workers' memory, beside dask.array.coarsen with NumPy's mean."""

import contextlib
import io
import runpy
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

import dask.array
import numpy as np
import psutil
import zarr
from dask.distributed import Client, LocalCluster, wait
from tabulate import tabulate
from tqdm import tqdm

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "zarr_pyramid.py"))
WORKERS, WORKER_BYTES, LEVELS, CHUNK = 2, 512 << 20, 3, EXAMPLE["CHUNK"]
SHAPE = (1024, 1024, 1024)  # of uint16: twice the memory of both workers


def by_numpy(volume):
    return dask.array.coarsen(np.mean, volume, dict.fromkeys(range(3), 2)).round().astype(volume.dtype)


def volume_of(shape):
    """Every chunk is made afresh in a worker's memory, as reading one would make it."""

    def chunk():
        plane = np.random.default_rng(0).integers(0, 4096, (CHUNK, CHUNK), np.uint16)
        return plane + np.arange(CHUNK, dtype=np.uint16)[:, None, None] // 64

    return dask.array.map_blocks(chunk, chunks=[(CHUNK,) * (n // CHUNK) for n in shape], meta=np.empty((0,) * 3, "u2"))


def without_files(shape, halve):
    volume = volume_of(shape)
    for _ in range(LEVELS):
        volume = halve(volume)
    return volume.sum().compute()


def with_files(client, source, halve):
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        group = zarr.open_group(folder, mode="w")
        EXAMPLE["build_pyramid"](client, source, group, LEVELS, halve, wait)
        return group[str(LEVELS)][-1].sum()


def measured(client, call):
    """Its result, its seconds, and the most memory that a worker held."""
    workers, held, done = (
        [psutil.Process(pid) for pid in client.run(lambda: psutil.Process().pid).values()],
        [0],
        threading.Event(),
    )

    def watch():
        while not done.wait(0.02):
            held.extend(worker.memory_info().rss for worker in workers)

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    result = call()
    done.set()
    return result, time.perf_counter() - start, max(held)


def compared(client, call):
    (ours, seconds, held), (theirs, their_seconds, _) = (
        measured(client, partial(call, halve)) for halve in (EXAMPLE["halved"], by_numpy)
    )
    assert ours == theirs, "the pyramids differ"
    return seconds, their_seconds, their_seconds / seconds, held / 2**20


if __name__ == "__main__":
    rows, limits = [], {"n_workers": WORKERS, "threads_per_worker": 1, "memory_limit": WORKER_BYTES}
    with LocalCluster(**limits, dashboard_address=None) as cluster, Client(cluster) as client:
        without_files((512, 512, 512), EXAMPLE["halved"])  # builds the kernel
        for shape in tqdm([SHAPE, (10 * SHAPE[0], *SHAPE[1:])], unit="volume", leave=False):
            size = f"{2 * np.prod(shape) / 2**30:.0f} GiB"
            rows.append((size, "left out", *compared(client, partial(without_files, shape))))
            with tempfile.TemporaryDirectory() as folder:
                source = zarr.create_array(folder, shape=shape, dtype="u2", chunks=(CHUNK,) * 3)
                volume_of(shape).store(source, lock=False)
                rows.append((size, "Zarr", *compared(client, partial(with_files, client, source))))
    headers = ["volume", "files", "graph_ops (s)", "dask.array.coarsen (s)", "speedup", "a worker's peak (MiB)"]
    print(tabulate(rows, headers, "github", floatfmt=["", "", ".1f", ".1f", ".1f", ".0f"]))
