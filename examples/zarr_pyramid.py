"""Builds a pyramid of a Zarr volume, each level half the size of the last, on a Dask cluster.

With no source it first makes a small volume that looks like stained nuclei. With --labels, the volume is a
segmentation, and each level keeps the commonest label of every block instead of the mean.
"""

import argparse
import contextlib
from pathlib import Path

import dask.array
import matplotlib.pyplot as plt
import numpy as np
import zarr
from dask.distributed import Client, progress

import graph_ops

CHUNK = 256
LARGEST_PICTURE = 1024


def sample_volume(path, has_labels):
    random = np.random.default_rng(0)
    if has_labels:
        seeds = (random.random((128, 512, 512)) < 4e-5) * random.integers(1, 2**64, (128, 512, 512), np.uint64)
        zarr.create_array(path, data=graph_ops.rolling(seeds, "max", 21), overwrite=True)
        return path
    volume = (random.random((128, 512, 512)) < 4e-5) * np.uint16(30000)
    volume = graph_ops.rolling(graph_ops.rolling(volume, "max", 13), "mean", 9, mode="reflect")
    zarr.create_array(path, data=volume + random.integers(0, 3000, volume.shape, np.uint16), overwrite=True)
    return path


def halved(volume):
    return graph_ops.coarsen(volume, "mean", 2)


def halved_labels(volume):
    return graph_ops.coarsen(volume, "mode", 2)


def build_pyramid(client, source, group, levels, halve=halved, wait=progress):
    """Each level is read back from the store, so no worker holds more than a few chunks."""
    for level in range(1, levels + 1):
        chunks = [stored * max(CHUNK // stored, 1) for stored in source.chunks]
        smaller = halve(dask.array.from_zarr(source, chunks=chunks))
        smaller = smaller.rechunk(smaller.chunksize)  # so that no two tasks write to one stored chunk
        source = group.create_array(str(level), shape=smaller.shape, dtype=smaller.dtype, chunks=smaller.chunksize)
        pending = client.compute(dask.array.store(smaller, source, lock=False, compute=False))
        print(f"level {level}: {smaller.shape}")
        wait(pending)
        client.gather(pending)


def draw(volumes, path):
    figure, panels = plt.subplots(1, len(volumes), figsize=(3 * len(volumes), 3.3), layout="constrained")
    for volume, panel in zip(volumes, panels, strict=True):
        step = -(-max(volume.shape[1:]) // LARGEST_PICTURE)
        panel.imshow(volume[volume.shape[0] // 2, ::step, ::step], cmap="magma", interpolation="nearest")
        panel.set(title=" x ".join(map(str, volume.shape)), xticks=[], yticks=[])
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", help="a Zarr array with three axes")
    parser.add_argument("--output", default="pyramid.zarr", help="a new Zarr group, with an array for each level")
    parser.add_argument("--labels", action="store_true", help="the values are labels, which must not be averaged")
    parser.add_argument("--levels", type=int, default=4)
    parser.add_argument("--scheduler", help="the address of a Dask scheduler; by default a local cluster is started")
    parser.add_argument("--picture", type=Path, default="pyramid.png")
    arguments = parser.parse_args()
    if arguments.levels < 1:
        parser.error(f"--levels is {arguments.levels}; it must be at least 1")
    with contextlib.ExitStack() as stack:
        try:
            path = arguments.source or sample_volume("sample_volume.zarr", arguments.labels)
            source = zarr.open_array(_absolute(path), mode="r")
            if source.ndim != 3:
                parser.error(f"the source has shape {source.shape}; it must have three axes")
            client = stack.enter_context(Client(arguments.scheduler))
            group = zarr.open_group(_absolute(arguments.output), mode="w-")
        except FileExistsError:
            parser.error(f"--output {arguments.output!r} exists; remove it or name another")
        except (OSError, ValueError) as error:
            parser.error(str(error))
        build_pyramid(client, source, group, arguments.levels, halved_labels if arguments.labels else halved)
    draw([source, *(group[str(level + 1)] for level in range(arguments.levels))], arguments.picture)
    print(f"wrote {arguments.output} and {arguments.picture}")


def _absolute(store):
    """Workers may run in another folder."""
    return store if "://" in store else str(Path(store).resolve())


if __name__ == "__main__":
    main()
