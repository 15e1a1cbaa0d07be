"""The manual's table of other libraries' calls, row by row."""

import re

import cv2
import numpy as np
import pandas
import pytest
import scipy.ndimage
import skimage
import tinybrain
import xarray
from helpers import ROOT

import graph_ops

TABLE = (ROOT / "docs/arrays.md").read_text().partition("## Calls that you know")[2].partition("\n## ")[0]
ROWS = re.findall(r"(?m)^\| `([^`]+)`([^|]*)\| `([^`]+)`[^|]*\|([^|]*)\|$", TABLE)


def test_every_row_is_found():
    assert len(ROWS) == TABLE.count("\n| `") > 10


def labelled(x):
    """A DataArray with gaps if it is of floats, and a Dataset in which one variable lacks each dimension."""
    array = xarray.DataArray(np.where(x < 20, np.nan, x) if x.dtype.kind == "f" else x, dims=("time", "lat"))[:-1, :-1]
    return array, xarray.Dataset({"both": array, "series": array[:, 0], "profile": array[0]})


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32"])
@pytest.mark.parametrize(("k", "h", "w"), [(5, 5, 7), (4, 4, 4), (2, 3, 6)])
@pytest.mark.parametrize(("theirs", "twin", "ours", "differences"), ROWS, ids=[row[0] for row in ROWS])
@pytest.mark.by_turns("dtype")
def test_each_row_gives_their_result(theirs, twin, ours, differences, k, h, w, dtype):
    x = np.random.default_rng(0).integers(0, 256, (20, 40)).astype(dtype)
    names = vars(graph_ops) | {"np": np, "cv2": cv2, "scipy": scipy, "skimage": skimage, "k": k, "h": h, "w": w}
    # No block of the volume has tied labels.
    volume = np.random.default_rng(0).integers(0, 4, (4, 5, 6), np.uint32).repeat(2, 0).repeat(2, 1).repeat(2, 2)
    volume[::2, ::2, ::2] = 7
    names |= {"disk": skimage.morphology.disk(2), "labels": (x // 64).astype("u1"), "table": pandas.DataFrame(x)}
    names |= {"tinybrain": tinybrain, "volume": np.asfortranarray(volume)}
    if theirs.startswith("x."):
        for container in labelled(x):
            with xarray.set_options(use_bottleneck=False):
                actual, expected = (eval(call, names | {"x": container}) for call in (ours, theirs))
            xarray.testing.assert_allclose(actual, expected, 1e-4)
        return
    calls = [(ours, theirs)] + [
        (ours.replace("max", "min"), re.sub(r"\w+(?=\(x)", name, theirs)) for name in re.findall(r"`(\w+)`", twin)
    ]
    for call in calls:
        actual, expected = (np.asarray(eval(text, names | {"x": x}), "f8") for text in call)
        if dtype != "float32" and (stated := re.search(r"up to (\d) (lower|higher)", differences)):
            gaps = (expected - actual) * (1 if stated[2] == "higher" else -1)
            assert 0 <= gaps.min() <= gaps.max() <= int(stated[1])
        else:
            np.testing.assert_allclose(actual, expected, 1e-5, 1e-6)
