"""The `rolling` calls that the CUDA kernels are held to the model on, and the least arithmetic that each needs."""

import math
from dataclasses import asdict, dataclass
from unittest import mock

import numpy as np
from graph_ops._schedules.algorithms.networks import network_for, sorter

from graph_ops.bench.filters import FilterWorkload
from graph_ops.bench.ranks import RankWorkload
from graph_ops.bench.workloads import filter_workloads
from graph_ops.definitions.gpu_problems import for_a_gpu
from graph_ops.definitions.problems import problem_of
from graph_ops.frontends import dispatch

FRAME, VOLUME = (2160, 3840), (128, 512, 512)


class _Modelled:
    def problems(self):
        with mock.patch.object(dispatch, "run") as run:
            self.call(np.broadcast_to(np.zeros((), self.dtype), self.shape))()
        arguments, arrays = run.call_args.args[:2]
        given = [array.shape for array in arrays], [array.dtype.name for array in arrays]
        return [for_a_gpu(problem_of(arguments.request(arrays), *given))]


@dataclass(frozen=True)
class RankImage(RankWorkload, _Modelled):
    def least_instructions(self):
        """Those of the selection network, with each column sorted once where windows share it."""
        taps, side = int(self.kernel.sum()), len(self.kernel)
        if self.window == "blocks" or self.rank == 1:
            return network_for((1,) * taps, (taps // 2,)).operations
        heights = tuple(self.kernel.reshape(-1, side).sum(0).tolist())
        return sorter(max(heights)).operations + network_for(heights, (taps // 2,)).operations

    def by_ndimage(self, ndimage, to_device, x):
        """None where `scipy.ndimage` has no such filter."""
        if self.window == "blocks" or self.content == "gaps":
            return None
        kernel = to_device(self.kernel[(..., *[None] * (x.ndim - self.rank))])
        return lambda x: ndimage.percentile_filter(x, 100 * self.q, footprint=kernel, mode="nearest")


@dataclass(frozen=True)
class Image(FilterWorkload, _Modelled):
    """Its window may also be a "box" of side `2 * radius + 1`."""

    @property
    def taps(self):
        return {"footprint": np.ones([2 * self.radius + 1] * self.rank, bool)} if self.window == "box" else super().taps

    def least_instructions(self):
        """For each output, by the best known method that never subtracts, with nothing for addresses or halos."""
        if "weights" in self.taps:
            return sum(map(np.size, self.taps["weights"])) if self.window == "gaussian" else self.kernel.size
        if self.window == "box":  # van Herk's three combines along each axis, of three sums for a deviation
            return min(2 * self.radius, 3) * self.rank * (3 if self.how == "std" else 1)
        chords = np.diff(self.kernel, prepend=False, append=False).nonzero()[-1].reshape(-1, 2)
        return len(chords) + len(np.unique(np.diff(chords)))

    def by_ndimage(self, ndimage, to_device, x):
        """The same filter from `scipy.ndimage`, or from CuPy's copy of it."""
        size = [*self.kernel.shape, *[1] * (x.ndim - self.rank)]
        if self.window == "gaussian":
            return lambda x: ndimage.gaussian_filter(x, [self.radius / 4 * (n > 1) for n in size], mode=self.mode)
        if self.window == "box" and self.how in ("mean", "std"):

            def mean(x):
                return ndimage.uniform_filter(x, size, mode=self.mode)

            return mean if self.how == "mean" else lambda x: abs(mean(x * x) - mean(x) ** 2) ** 0.5
        kernel = to_device(self.kernel.reshape(size))
        if self.how == "sum":
            return lambda x: ndimage.correlate(x, kernel, mode=self.mode)
        function = getattr(ndimage, {"max": "maximum_filter", "min": "minimum_filter"}[self.how])
        return lambda x: function(x, footprint=kernel, mode=self.mode)


def images():
    rows = [
        ("deviation 9x9, f32", "std", FRAME, "float32", "box", 4),
        ("mean 7x7x7, f32", "mean", VOLUME, "float32", "box", 3, 3),
        ("mean of 1001, f32", "mean", (math.prod(FRAME),), "float32", "box", 500, 1),
        ("mean 5x5, u8", "mean", FRAME, "uint8", "box", 2),
        ("mean 31x31, u8", "mean", FRAME, "uint8", "box", 15),
        ("maximum 5x5, u8", "max", FRAME, "uint8", "box", 2),
        ("Gaussian 5, RGB u8", "mean", (*FRAME, 3), "uint8", "gaussian", 2),
        ("Gaussian 17, f32", "mean", FRAME, "float32", "gaussian", 8),
        ("Gaussian 65, u16", "mean", FRAME, "uint16", "gaussian", 32),
        ("weights 3x3, f32", "sum", FRAME, "float32", "gabor", 1),
        ("weights 15x15, f32", "sum", FRAME, "float32", "gabor", 7),
        ("disk 2, f32", "max", FRAME, "float32", "disk", 2),
        ("disk 7, f32", "max", FRAME, "float32", "disk", 7),
        ("disk 25, f32", "max", FRAME, "float32", "disk", 25),
    ]
    return [Image(name, "images", *rest, mode="reflect") for name, *rest in rows]


def ranks():
    """The `ranks` benchmark group, with its frames at 4K."""
    rows = [asdict(each) for each in filter_workloads("ranks")]
    return [RankImage(**row | {"shape": (*FRAME, *row["shape"][2:])} if row["rank"] == 2 else row) for row in rows]
