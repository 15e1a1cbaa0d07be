"""Each peer's fastest call for a `RankWorkload`, or None if it has none."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from graph_ops.bench.peers import Call, Peers
from graph_ops.bench.ranks import RankWorkload
from graph_ops.definitions.dtypes import Array


def _opencv(cv2: Any, workload: RankWorkload, x: Array, threads: int) -> Call | None:
    cv2.setNumThreads(threads)
    side, is_plain = len(workload.kernel), (workload.how, workload.window, workload.rank) == ("median", "box", 2)
    return partial(cv2.medianBlur, x, side) if is_plain and (side <= 5 or x.dtype == np.uint8) else None


def _scipy(ndimage: Any, workload: RankWorkload, x: Array, threads: int) -> Call | None:
    if workload.how == "mode" or workload.content == "gaps":
        return None
    rank, origin = int((workload.kernel.sum() - 1) * workload.q), workload.radius * (workload.window == "trailing")
    options = {"axes": tuple(range(workload.rank)), "mode": "nearest", "origin": origin, **workload.taps}
    return partial(ndimage.rank_filter, x, rank, **options)


def _diplib(dip: Any, workload: RankWorkload, x: Array, threads: int) -> Call | None:
    dip.SetNumberOfThreads(threads)
    if workload.how == "mode" or workload.window == "trailing":
        return None
    kernel = dip.Kernel(dip.Image(workload.kernel[(..., *[None] * (x.ndim - workload.rank))].copy(), None))
    return lambda: np.asarray(dip.PercentileFilter(dip.Image(x, None), 100 * workload.q, kernel, ["zero order"]))


def _bottleneck(bottleneck: Any, workload: RankWorkload, x: Array, threads: int) -> Call | None:
    is_plain = (workload.how, workload.window) == ("median", "trailing")
    return partial(bottleneck.move_median, x, len(workload.kernel), 1, 0) if is_plain else None


def _polars(polars: Any, workload: RankWorkload, x: Array, threads: int) -> Call | None:
    """Its frame is made beforehand, and its result stays a frame."""
    if workload.window != "trailing":
        return None
    frame, side = polars.DataFrame(x.reshape(len(x), -1), nan_to_null=True).fill_nan(None), len(workload.kernel)
    median = polars.all().rolling_median(side, min_samples=1)
    wanted = median if workload.how == "median" else polars.all().rolling_quantile(workload.q, "lower", side)
    return lambda: frame.select(wanted) if x.ndim > 1 else frame.select(wanted).to_series()


def _tinybrain(tinybrain: Any, workload: RankWorkload, x: Array, threads: int) -> Call | None:
    """It gets the transpose, because its fast paths are for Fortran order. Above 2, it takes modes of modes."""
    if (workload.how, workload.window, workload.radius) != ("mode", "blocks", 2):
        return None
    volume, factors = np.atleast_3d(x.T), (2, 2, 2 if workload.rank == 3 else 1)
    return lambda: tinybrain.downsample_segmentation(volume, factors)[0].T.reshape([-(-n // 2) for n in x.shape])


def _tensorstore(tensorstore: Any, workload: RankWorkload, x: Array, threads: int) -> Call | None:
    if workload.window != "blocks":
        return None
    view = tensorstore.downsample(tensorstore.array(x, copy=False), [workload.radius] * x.ndim, workload.how)
    return lambda: view.read().result()


PEERS: Peers[RankWorkload, Array] = {
    "opencv": ("cv2", _opencv),
    "scipy": ("scipy.ndimage", _scipy),
    "diplib": ("diplib", _diplib),
    "bottleneck": ("bottleneck", _bottleneck),
    "polars": ("polars", _polars),
    "tinybrain": ("tinybrain", _tinybrain),
    "tensorstore": ("tensorstore", _tensorstore),
}
