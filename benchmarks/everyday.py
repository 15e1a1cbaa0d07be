"""Times everyday filters beside their best peer. With GRAPH_OPS_ISA=avx2, OpenCV is held to AVX2 as well."""

import argparse
import os
import statistics
from functools import partial

os.environ["GRAPH_OPS_THREADS"] = "2"
if os.environ.get("GRAPH_OPS_ISA") == "avx2":
    os.environ |= {"OPENCV_CPU_DISABLE": "AVX512F,AVX512-COMMON,AVX512-SKX,AVX512-CLX,AVX512-ICL", "OPENCV_IPP": "avx2"}

import cv2
import numpy as np
import pandas
from tabulate import tabulate
from tqdm import tqdm

from graph_ops import memo, rolling
from graph_ops.bench.timing import settle, time_interleaved

RANDOM = np.random.default_rng(0)
GREY, RGB = (RANDOM.integers(0, 256, shape, np.uint8) for shape in ((1080, 1920), (1080, 1920, 3)))
FLOATS, SERIES = RANDOM.random((1080, 1920), np.float32), pandas.Series(RANDOM.random(250))


def cases():
    """Each case's name, our call, the peer's, and how far their results may differ, or None for another statistic."""
    for name, x in (("grey", GREY), ("RGB", RGB)):
        for taps in (3, 5, 9, 15):
            sigma = taps / 6 + 0.3
            weights = (cv2.getGaussianKernel(taps, sigma).ravel(),) * 2
            ours = partial(rolling, x, "mean", weights=weights, axes=(0, 1), mode="mirror")
            yield f"Gaussian of {taps}, {name}", ours, partial(cv2.GaussianBlur, x, (taps, taps), sigma), 2
    ours = partial(rolling, GREY, "sum", weights=np.outer([1, 2, 1], [-1, 0, 1]), mode="mirror", dtype="int16")
    yield "Sobel into int16", ours, partial(cv2.Sobel, GREY, cv2.CV_16S, 1, 0), 0
    for side in (15, 21, 31, 41):
        weights = RANDOM.standard_normal((side, side), np.float32)
        ours = partial(rolling, FLOATS, "sum", weights=weights, mode="mirror")
        yield f"dense weights, {side}x{side}", ours, partial(cv2.filter2D, FLOATS, -1, weights), 1e-2
    for side in (3, 9, 17, 31):
        calls = (partial(rolling, FLOATS, how, side, mode="mirror") for how in ("var", "mean"))
        yield f"variance beside our mean, {side}x{side}", *calls, None
    for how in ("mean", "std", "median"):
        ours = partial(rolling, SERIES, how, 20, align="trailing", min_count=20, ddof=int(how == "std"))
        yield f"{how} of 250 rows", ours, lambda how=how: getattr(SERIES.rolling(20), how)(), 1e-9


def row(name, ours, peer, tolerance):
    memo.forget()
    if tolerance is not None:
        np.testing.assert_allclose(np.asarray(ours(), float), peer(), 0, tolerance)
    for call in (ours, peer):
        settle(call)
    seconds = time_interleaved({"ours": ours, "peer": peer})
    return [name, seconds["ours"] * 1e6, seconds["peer"] * 1e6, seconds["peer"] / seconds["ours"]]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the cases whose names hold this")
    only = parser.parse_args().only
    cv2.setNumThreads(2)
    rows = [row(*case) for case in tqdm([case for case in cases() if only in case[0]], leave=False)]
    print(tabulate(rows, ["case", "ours (us)", "peer (us)", "speedup"], "github", ("", ".0f", ".0f", ".2f")))
    if leads := [row[-1] for row in rows if row[0].startswith(("Gaussian", "Sobel"))]:
        print(f"\nGaussians and Sobel, geometric mean: {statistics.geometric_mean(leads):.2f}")
