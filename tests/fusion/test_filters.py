"""`graph_ops.filters` beside SciPy and scikit-image, or beside the formula where neither has the filter."""

import dask.array
import numpy as np
import pandas
import pytest
import skimage
import torch
import xarray
from helpers import assert_same
from numpy.testing import assert_allclose
from scipy import ndimage

import graph_ops
from graph_ops import filters, fuse

PHOTO = skimage.data.astronaut()[100:160, 180:270].copy()
GREY = PHOTO[..., 1].copy()
NOISY = (GREY + np.random.default_rng(0).normal(0, 20, GREY.shape)).clip(0, 255).astype(np.uint8)
HOOK = np.array([[1, 1, 1, 0], [0, 0, 1, 1], [0, 0, 0, 1]], bool)
MORPHOLOGY = {"opening": "grey_opening", "closing": "grey_closing", "white_tophat": None, "black_tophat": None}


@pytest.mark.by_turns("target")
@pytest.mark.parametrize("name", MORPHOLOGY)
@pytest.mark.parametrize(
    ("x", "window"),
    [
        (GREY, {"size": 4}),
        (GREY > 128, {"size": (2, 5), "mode": "nearest"}),
        (PHOTO.astype("float32"), {"footprint": HOOK, "axes": (1, 0), "mode": "wrap"}),
    ],
)
def test_morphology(name, x, window, target):
    scipy_filter = getattr(ndimage, MORPHOLOGY[name] or name)
    in_order = window | ({"footprint": HOOK.T, "axes": (0, 1)} if "axes" in window else {})
    assert_same(fuse(getattr(filters, name), target)(x, **window), scipy_filter(x, **in_order), 0)


@pytest.mark.parametrize("x", [GREY, GREY.astype("float32"), (GREY.astype("int16") - 128) * 256])
def test_difference_of_gaussians_and_sauvola(x):
    rounding = abs(skimage.img_as_float(x)).max() * (1e-5 if x.dtype == "float32" else 1e-12)
    for sigmas in ([1.5], [(1, 2), 3]):
        result, expected = (
            filters.difference_of_gaussians(x, *sigmas),
            skimage.filters.difference_of_gaussians(x, *sigmas),
        )
        assert_allclose(result, expected, atol=rounding, strict=True)
    for arguments in ([], [(5, 9), 0.3, 100]):
        expected = skimage.filters.threshold_sauvola(x, *arguments)
        assert_allclose(
            filters.sauvola(x, *arguments), expected, rtol=2e-3 if x.dtype == "float32" else 1e-6, strict=True
        )


@pytest.mark.parametrize("offset", [0, 3000])
def test_guided(offset, target):
    def box(values):
        return ndimage.uniform_filter(values, 5)

    x, guide = (each.astype("float32") / 64 + offset for each in (NOISY, GREY))
    for given in (guide, None):
        p, g = (each.astype(float) - offset for each in (x, x if given is None else guide))
        a = (box(p * g) - box(p) * box(g)) / (box(g * g) - box(g) ** 2 + 0.01)
        expected = box(a) * g + box(box(p) - a * box(g)) + offset
        assert_allclose(fuse(filters.guided, target)(x, 5, 0.01, guide=given), expected, atol=1e-5 + 3e-6 * offset)


def test_bilateral():
    """scikit-image misplaces its spatial weights, so it is the reference only where those are flat."""
    for x, options in ((GREY, {}), (PHOTO, {"channel_axis": -1})):
        expected = skimage.restoration.denoise_bilateral(x, 5, 0.1, 1e4, 10**6, "edge", **options)
        assert_allclose(filters.bilateral(x, 0.1, 1e4, size=5, mode="nearest", **options), expected, atol=3e-4)

    def one_window(taps):
        weights = spatial * np.exp(-((taps - taps[24]) ** 2) / (2 * 0.1**2))
        return weights @ taps / weights.sum()

    spatial = np.exp(-(np.hypot(*np.ogrid[-3:4, -3:4]) ** 2) / 2).ravel()
    assert_allclose(filters.bilateral(GREY, 0.1), ndimage.generic_filter(GREY / 255, one_window, 7, mode="constant"))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"size": 3, "data_range": 200}, {"win_size": 3, "data_range": 200}),
        ({"sigma": 1.5}, {"gaussian_weights": True}),
    ],
)
def test_ssim(ours, theirs):
    expected = skimage.metrics.structural_similarity(GREY, NOISY, full=True, **theirs)
    for result, wanted in zip(filters.ssim(GREY, NOISY, full=True, **ours), expected, strict=True):
        assert_allclose(result, wanted, atol=1e-9)
    expected = skimage.metrics.structural_similarity(PHOTO, PHOTO // 2, channel_axis=2, **theirs)
    assert_allclose(filters.ssim(PHOTO, PHOTO // 2, axes=(0, 1), **ours), expected)


def test_hampel(target):
    series = pandas.Series(np.sin(np.arange(300) / 9) + (np.arange(300) % 37 == 5) * 4)
    windows = series.rolling(7, 1, center=True)
    deviation = windows.apply(lambda taps: np.median(abs(taps - np.median(taps))), raw=True) * 1.4826022
    expected = series.mask(abs(series - windows.median()) > 3 * deviation, windows.median())
    assert (expected != series).sum() >= 8
    assert_allclose(fuse(filters.hampel, target)(series.to_numpy()), expected)


CALLS = {
    "white_tophat": lambda x: filters.white_tophat(x, 4, axes=(0, 1)),
    "closing": lambda x: filters.closing(x, footprint=HOOK, axes=(0, 1)),
    "difference_of_gaussians": lambda x: filters.difference_of_gaussians(x, 0.5, axes=(0, 1)),
    "sauvola": lambda x: filters.sauvola(x, 3, axes=(0, 1)),
    "guided": lambda x: filters.guided(x, 3, 0.1, axes=(0, 1)),
    "bilateral": lambda x: filters.bilateral(x, 0.3, size=3, channel_axis=2),
    "ssim": lambda x: filters.ssim(x, x * x, data_range=1, size=3, axes=(0, 1)),
    "hampel": lambda x: filters.hampel(x, 3, axes=0),
}


@pytest.mark.parametrize("name", CALLS)
def test_every_kind_of_array(name):
    x, call = np.random.default_rng(0).random((6, 7, 2)), CALLS[name]
    expected, tensor = call(x), torch.from_numpy(x)
    for wrapped in (tensor, xarray.DataArray(x), dask.array.from_array(x, 4)):
        result = call(wrapped)
        assert type(result) is type(wrapped)
        assert_allclose(np.asarray(result), expected, atol=1e-12)
    assert_allclose(torch.compile(call, fullgraph=True, backend="eager")(tensor), expected, atol=1e-12)
    assert torch.autograd.gradcheck(call, tensor.requires_grad_(), fast_mode=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: filters.opening(GREY), "give one of size"),
        (lambda: filters.difference_of_gaussians(GREY, 2, 1), "high_sigma is 1"),
        (lambda: filters.difference_of_gaussians(GREY, (1, 2, 3)), r"low_sigma is \(1, 2, 3\)"),
        (lambda: filters.guided(GREY, 3, 0), "eps is 0"),
        (lambda: filters.bilateral(GREY, 0.1, size=4), "size is 4"),
        (lambda: filters.bilateral(GREY, 0.1, channel_axis=0), "channel_axis is 0"),
        (lambda: filters.ssim(GREY / 2, GREY / 3), "data_range must be given"),
        (lambda: filters.ssim(GREY[:5], GREY[:5]), "smaller than the window of 7"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(graph_ops.GraphOpsError, match=message):
        call()
