"""Weights and moments where the plain formulas lose their digits or their range."""

import numpy as np
import pytest
import torch
from scipy import ndimage

import graph_ops
from graph_ops import gaussian, rolling, scalar

TRAILING = {"align": "trailing"}


def test_an_outlier_with_no_weight_has_no_effect(target):
    assert rolling(np.float32([-9999, 1, 2]), "var", weights=[0, 1, 1], target=target, **TRAILING)[2] == 0.25


@pytest.mark.parametrize("corner", [(0, 0), (6, 6), (0, 6)])
@pytest.mark.parametrize("is_separable", [True, False])
def test_an_outlier_with_little_weight(corner, is_separable, target):
    image, kernel = np.full((7, 7), 20, np.float32), np.outer(gaussian(0.8), gaussian(0.8))
    image[corner] = 60000
    actual = rolling(image, "std", weights=(gaussian(0.8),) * 2 if is_separable else kernel, target=target)[3, 3]
    assert actual == pytest.approx(np.cov(image.ravel(), aweights=kernel.ravel(), ddof=0) ** 0.5, 2e-5)
    assert actual == pytest.approx(26.44, abs=0.01)


def test_weights_that_rise_slowly_from_an_outlier(target):
    x, weights = np.float32([1e4, *np.arange(59) % 2]), 1.9 ** np.arange(60)
    actual = rolling(x, "var", weights=weights, target=target, **TRAILING)[-1]
    assert actual == pytest.approx(np.cov(x, aweights=weights, ddof=0), 2e-5)


@pytest.mark.parametrize("scale", [1 / 3, 1, 1e-200, 1e200])
def test_ddof_does_not_depend_on_the_scale_of_the_weights(scale, target):
    actual = rolling([3.0, 1, 9, 12], "var", weights=np.ones(3) * scale, ddof=1, target=target, **TRAILING)
    np.testing.assert_allclose(actual, [np.nan, 2, 52 / 3, 97 / 3])


def test_ddof_under_gaussian_weights_is_numpys():
    x = np.random.default_rng(0).random(9)
    assert rolling(x, "var", weights=gaussian(1), ddof=1)[4] == pytest.approx(np.cov(x, aweights=gaussian(1)))


@pytest.mark.parametrize("how", ["var", "std"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.int32])
def test_the_gradient_of_weights_under_ddof(how, dtype):
    generator = torch.Generator().manual_seed(0)
    x, rows, columns = (torch.rand(shape, generator=generator, dtype=torch.float64) + 0.1 for shape in ((4, 5), 2, 3))
    inputs = [each.requires_grad_(each.is_floating_point()) for each in ((100 * x).to(dtype), rows, columns)]
    assert torch.autograd.gradcheck(lambda x, *w: rolling(x, how, weights=w, ddof=1), inputs, check_forward_ad=True)


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_a_weighted_integer_sum_is_exact_or_an_error(kind, target):
    x = kind(np.int32([2**31 - 3]))
    assert rolling(x, "sum", weights=kind([2**20 - 1]), dtype="int64", target=target) == (2**31 - 3) * (2**20 - 1)
    with pytest.raises(ValueError, match="too large to add to within one unit"):
        rolling(x, "sum", weights=kind([2**31 - 1]), dtype="int64", target=target)
    with pytest.raises(ValueError, match="too large to add to within one unit"):
        rolling(
            kind(np.uint8([1, 7, 1])), "sum", weights=[1e18, 1, -1e18], mode="nearest", dtype="int64", target=target
        )


@pytest.mark.parametrize(
    ("dtype", "weight"), [("f4", 1e-40), ("f4", 2e38), ("f4", 1e-300), ("f8", 1e-320), ("f8", 1e308)]
)
@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_a_mean_under_weights_of_any_size(dtype, weight, kind, target):
    x, weights = kind(np.array([1, 2, 3], dtype)), kind(np.full(3, weight))
    assert rolling(x, "mean", weights=weights, target=target)[1] == pytest.approx(2)
    assert rolling(x, "var", weights=weights, target=target)[1] == pytest.approx(2 / 3)
    if np.array(weight).astype(dtype):
        assert rolling((x, kind(np.full(3, weight, dtype))), "weighted_mean", 3, target=target)[1] == pytest.approx(2)


def test_weights_that_cannot_be_looked_at_may_have_any_size_too():
    means = torch.vmap(lambda weights: rolling(torch.tensor([1.0, 2, 3]), "mean", weights=weights)[1])
    torch.testing.assert_close(means(torch.tensor([[1e-40] * 3, [2e38] * 3])), torch.tensor([2.0, 2]))


def test_a_sum_under_weights_that_float32_cannot_hold():
    assert rolling(np.float32([1e30, 2e30]), "sum", weights=[1e-50, 1e-50])[1] == pytest.approx(3e-20, 1e-6, 0)


def test_a_hole_that_only_the_tails_reach_is_filled():
    x = np.float32([5, *[np.nan] * 19])
    np.testing.assert_allclose(rolling(x, "mean", weights=gaussian(1, 20), skipna=True), 5)


@pytest.mark.parametrize("sizes", [(1e-162, 1e-162), (1e160, 1), (1e300, 1e-300), (5e-324, 4e307)])
def test_inputs_of_any_two_sizes(sizes, target):
    pair = np.array([1.0, 2, 4]) * sizes[0], np.array([2.0, 1, 4]) * sizes[1]
    assert rolling(pair, "corr", 3, target=target)[1] == pytest.approx(11 / 14)
    assert rolling(pair, "cov", 3, target=target)[1] == pytest.approx(11 / 9 * (sizes[0] * sizes[1]), 1e-12, 1e-323)


class Signs(graph_ops.Reducer):
    result_dtype = "int64"

    def identity(self, dtype):
        return 0, 1

    def map(self, x):
        return scalar.where(x > 0, 1, 0), 2

    def combine(self, earlier, later):
        return earlier[0] * later[1] + later[0], earlier[1] * later[1]

    def finish(self, state, count):
        return state[0]


class WeightedSigns(graph_ops.Reducer):
    result_dtype = "int64"

    def identity(self, dtype):
        return 0

    def map(self, x, weight):
        return scalar.where(x > 0, weight, 0)

    def combine(self, earlier, later):
        return earlier + later


def test_a_reducers_integers_are_exact_beside_floats(target):
    x = np.ones((5, 5), np.float32)
    assert rolling(x, Signs(), 5, target=target)[2, 2] == 2**25 - 1
    assert rolling(x, WeightedSigns(), weights=2 ** np.arange(25).reshape(5, 5), target=target)[2, 2] == 2**25 - 1


@pytest.mark.parametrize(
    "call",
    [
        lambda x: rolling(x, "std", 3, ddof=1, **TRAILING),
        lambda x: rolling(x, "var", weights=[1, 2, 3], ddof=1, **TRAILING),
        lambda x: rolling((x, x * x), "cov", 3, ddof=1, **TRAILING),
        lambda x: rolling((x, torch.tensor([0, 1, 1, 1.0])), "weighted_mean", 3, **TRAILING),
        lambda x: rolling(x, "mean", weights=[1, 1, 0], **TRAILING),
    ],
)
def test_an_undefined_window_that_the_loss_leaves_out(call):
    x = torch.tensor([3.0, 1, 9, 12], dtype=torch.float64, requires_grad=True)
    assert call(x)[0].isnan()
    assert torch.autograd.gradcheck(lambda x: call(x)[2:], x)


def test_a_list_of_arrays_is_ambiguous():
    x = np.random.default_rng(0).random((9, 20))
    with pytest.raises(ValueError, match=r"tuple\(weights\).*np.stack\(weights\)"):
        rolling(x, "sum", weights=[gaussian(2), gaussian(2)])
    rows = [[1, 2, 3], [4, 5, 6]]
    np.testing.assert_allclose(rolling(x, "sum", weights=rows, mode="reflect"), ndimage.correlate(x, rows))


def test_a_border_that_only_the_results_type_holds(target):
    options = {"mode": "constant", "target": target}
    assert rolling([4, 0, 1, 2], "sum", weights=[1, 1, 1], cval=0.25, **options).tolist() == [4.25, 5, 3, 3.25]
    assert rolling(np.uint8([4, 0, 1]), "min", 3, cval=-1, dtype="f4", **options).tolist() == [-1, 0, -1]
    assert rolling([4, 0, 2], "var", 3, cval=np.nan, skipna=True, **options)[[0, 2]].tolist() == [4, 1]
    with pytest.raises(ValueError, match=r"cval is 0\.25"):
        rolling([4, 0, 1, 2], "max", 3, cval=0.25, **options)
