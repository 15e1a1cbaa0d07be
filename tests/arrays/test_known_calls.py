"""The manual's table of other libraries' calls, row by row."""

import re

import cv2
import numpy as np
import pytest
import scipy.ndimage
import skimage
import xarray
from helpers import ROOT

import graph_ops

TABLE = (ROOT / "docs/arrays.md").read_text().partition("## Calls that you know")[2]
ROWS = re.findall(r"(?m)^\| `([^`]+)`[^|]*\| `([^`]+)`", TABLE)


@pytest.mark.slow
@pytest.mark.parametrize(("theirs", "ours"), ROWS)
def test_each_row_gives_their_result(theirs, ours):
    x = np.random.default_rng(0).integers(0, 256, (24, 40), np.uint8)
    x = x if "boxFilter" in theirs else x.astype(np.float32)
    if theirs.startswith("x."):
        x = xarray.DataArray(np.where(x < 20, np.nan, x)[:, :-1], dims=("time", "lat"))
    names = {"x": x, "np": np, "cv2": cv2, "scipy": scipy, "skimage": skimage}
    np.testing.assert_allclose(eval(ours, vars(graph_ops) | names), eval(theirs, names), 1e-4)
