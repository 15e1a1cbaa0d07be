"""Calls on the paths that only large arrays and later calls take. `tests/differential` draws many more."""

import numpy as np
import pytest
import torch
from helpers import assert_same, random_array
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage

import graph_ops


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_an_extreme_with_a_border_and_a_min_count_at_every_size(dtype, fresh_kernels):
    x = (abs(random_array((30, 40))) * 50).astype(dtype)
    for size in (3, 5, 7, 9, 11, 13):
        actual = graph_ops.rolling(x, "max", size, mode="reflect", min_count=2)
        np.testing.assert_array_equal(actual, ndimage.maximum_filter(x, size))
    assert len(fresh_kernels) == 5


@pytest.mark.parametrize("how", ["mean", "median"])
def test_a_sweep_of_min_count_shares_a_kernel(how, fresh_kernels):
    import pandas

    x = np.where(random_array(200, seed=1) > 0.3, np.nan, random_array(200, "float64"))
    for size in range(5, 17):
        actual = graph_ops.rolling(x, how, size, align="trailing", skipna=True, min_count=size // 2)
        assert_same(actual, getattr(pandas.Series(x).rolling(size, size // 2), how)().to_numpy(), 10)
    assert len(fresh_kernels) == 5


@pytest.mark.slow
def test_a_video_with_reversed_channels():
    video = np.random.default_rng(0).integers(0, 256, (10, 720, 1280, 3), np.uint8)[..., ::-1]
    expected = [np.round(video[max(at - 2, 0) : at + 3, ::50].mean(0)) for at in range(10)]
    np.testing.assert_array_equal(graph_ops.rolling(video, "mean", 5, axes=0)[:, ::50], expected)


@pytest.mark.slow
def test_a_large_grid_with_weights_for_each_row():
    grid = abs(random_array((12, 600, 1200)))
    assert_same(graph_ops.coarsen((grid, grid[0, :, :1]), "weighted_mean", 12, axes=0), grid.mean(0, keepdims=True), 10)


@pytest.mark.parametrize("scale", [1, 1e-170])
def test_the_covariance_of_floats_and_integers(scale, target):
    y, times = random_array(20, "float64"), np.arange(20) ** 2
    expected = [
        np.cov(*pair, ddof=0)[0, 1] for pair in zip(*(sliding_window_view(x, 3) for x in (y, times)), strict=True)
    ]
    np.testing.assert_allclose(graph_ops.rolling((y * scale, times), "cov", 3, target=target)[1:-1] / scale, expected)


def test_the_gradient_of_that_covariance():
    y = torch.from_numpy(random_array(8, "float64")).requires_grad_()
    assert torch.autograd.gradcheck(lambda y: graph_ops.rolling((y, torch.arange(8) ** 2), "cov", 3), y)


@pytest.mark.parametrize("how", ["median", "mode"])
def test_the_gradient_of_a_global_selection(how, target):
    x = torch.tensor([[[5.0, 1, 3, 2, 4] if how == "median" else [5.0, 1, 3, 3, 4]]], requires_grad=True)
    y = graph_ops.pool(x, how, output_size=1, target=target)
    assert (y.item(), torch.autograd.grad(y, x)[0].ravel().tolist()) == (3, [0, 0, 1, 0, 0])


def test_a_constant_border_may_lie_beyond_a_float_inputs_range():
    found = graph_ops.rolling(np.zeros(4, np.float16), "mean", 3, mode="constant", cval=1e5)
    assert found.tolist() == np.float16([1e5 / 3, 0, 0, 1e5 / 3]).tolist()
