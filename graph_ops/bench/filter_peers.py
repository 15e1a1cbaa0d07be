"""Each peer's fastest call for a `FilterWorkload`, or None if it has none."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from graph_ops.bench.filters import FilterWorkload
from graph_ops.bench.peers import Call, Peers
from graph_ops.definitions.dtypes import Array


def _normalised(workload: FilterWorkload) -> Array:
    kernel = workload.kernel.astype(np.float64)
    return np.asarray(kernel / kernel.sum() if workload.how == "mean" else kernel)


def _opencv(cv2: Any, workload: FilterWorkload, x: Array, threads: int) -> Call | None:
    cv2.setNumThreads(threads)
    kernel = workload.kernel
    if workload.rank != 2:
        return None
    if workload.how in ("max", "min"):
        return partial(cv2.dilate if workload.how == "max" else cv2.erode, x, kernel.astype(np.uint8))
    if workload.window == "gaussian":
        return partial(cv2.GaussianBlur, x, kernel.shape, workload.radius / 4)
    return partial(cv2.filter2D, x, -1, _normalised(workload).astype(np.float32))


def _scipy(ndimage: Any, workload: FilterWorkload, x: Array, threads: int) -> Call | None:
    axes, mode = tuple(range(workload.rank)), workload.mode
    if workload.how in ("max", "min"):
        edges = {"mode": "constant", "cval": x.min() if workload.how == "max" else x.max()}
        return partial(getattr(ndimage, f"{workload.how}imum_filter"), x, footprint=workload.kernel, axes=axes, **edges)
    if workload.window == "gaussian":
        return partial(ndimage.gaussian_filter, x, workload.radius / 4, mode=mode, axes=axes)
    return partial(ndimage.correlate, x, _normalised(workload), mode=mode, axes=axes)


def _diplib(dip: Any, workload: FilterWorkload, x: Array, threads: int) -> Call | None:
    dip.SetNumberOfThreads(threads)
    image, flat = dip.Image(x, None), (..., *[None] * (x.ndim - workload.rank))
    if workload.how in ("max", "min"):
        element = dip.SE(dip.Image(np.ascontiguousarray(workload.kernel[flat]), None))
        function = partial(dip.Dilation if workload.how == "max" else dip.Erosion, image, element)
    elif workload.window == "gaussian":
        sigmas = [0.0] * (x.ndim - workload.rank) + [workload.radius / 4] * workload.rank
        function = partial(dip.GaussFIR, image, sigmas, boundaryCondition=["mirror"], truncation=4)
    elif workload.kernel.dtype == bool:
        function = partial(dip.Uniform, image, dip.Kernel(dip.Image(workload.kernel[flat], None)), ["mirror"])
    else:
        flipped = dip.Image(np.flip(_normalised(workload))[flat].astype(np.float32), None)
        function = partial(dip.Convolution, image, flipped, boundaryCondition=["mirror"])
    return lambda: np.asarray(function())


def _pytorch(torch: Any, workload: FilterWorkload, x: Array, threads: int) -> Call | None:
    """A convolution, for each axis in turn if the weights are separable."""
    torch.set_num_threads(threads)
    if workload.how not in ("sum", "mean") or x.dtype != np.float32 or x.ndim != workload.rank:
        return None
    functional, rank, kernels = torch.nn.functional, workload.rank, [_normalised(workload)]
    if workload.window == "gaussian":
        kernels = [
            line.reshape(-1, *[1] * axis)[(None,) * (rank - 1 - axis)]
            for axis, line in enumerate(workload.taps["weights"])
        ]
    weights = [torch.from_numpy(kernel.astype(np.float32))[None, None] for kernel in kernels]

    def convolved() -> Any:
        y = functional.pad(torch.from_numpy(x)[None, None], [workload.radius] * 2 * rank, "reflect")
        for line in weights:
            y = getattr(functional, f"conv{rank}d")(y, line)
        return y[0, 0].numpy()

    return convolved


PEERS: Peers[FilterWorkload, Array] = {
    "opencv": ("cv2", _opencv),
    "scipy": ("scipy.ndimage", _scipy),
    "diplib": ("diplib", _diplib),
    "pytorch": ("torch", _pytorch),
}
