"""A statistic whose value fits its type is right, however large or small its elements are."""

import statistics
from fractions import Fraction

import dask.array as da
import numpy as np
import pytest
import torch
from helpers import random_array, seeds

import graph_ops

LOWEST, NETCDF_FILL = np.finfo("f4").min, 9.96921e36


def exactly(how, values):
    """In rational arithmetic."""
    functions = {"sum": sum, "mean": statistics.mean, "var": statistics.pvariance, "std": statistics.pstdev}
    return float(functions[how](list(map(Fraction, values.tolist()))))


@pytest.mark.parametrize(
    ("how", "x"),
    [
        ("std", np.float32([1e20, 3e20])),
        ("std", np.float32([12.5, NETCDF_FILL])),
        ("std", np.float32([1e-24, 3e-24])),
        ("var", np.float32([0] + [2.4e18] * 63)),
        ("std", 1_700_000_000_000_000_000 + np.int64([0, 50, 100])),
        ("std", np.uint64([2**64 - 1, 2**64 - 51, 2**64 - 101])),
        ("mean", np.float32([3e38, 3e38])),
        ("mean", np.float32([LOWEST, LOWEST])),
        ("sum", np.float32([3e38, 3e38, -3e38])),
        ("mean", np.float64([1.7e308, 1.7e308])),
        ("std", np.float64([1e200, 3e200])),
        ("std", np.float64([1e-200, 3e-200])),
    ],
)
def test_one_window(how, x, target):
    expected = pytest.approx(exactly(how, x), rel=1e-4, abs=0)
    assert graph_ops.coarsen(x, how, len(x), target=target).item() == expected
    if target == "cpu":
        assert graph_ops.rolling(x, how, len(x), align="trailing")[-1] == expected


@pytest.mark.parametrize("seed", seeds(4))
@pytest.mark.by_turns("target")
def test_each_window_beside_windows_of_other_magnitudes(seed, target):
    random, how = np.random.default_rng(seed), ("std", "mean")[seed % 2]
    x = (random.uniform(1, 3, 240) * np.repeat(10.0 ** random.integers(-30, 39, 24), 10)).astype("f4")
    x[random.integers(0, 240, 3 * (seed % 4 > 1))] = np.nan
    windows = (x[max(at - 2, 0) : at + 3] for at in range(240))
    expected = [exactly(how, window[window == window]) for window in windows]
    np.testing.assert_allclose(graph_ops.rolling(x, how, 5, skipna=seed % 4 > 1, target=target), expected, 1e-5)


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: da.from_array(x, 100),
        lambda x: np.repeat(x, 2, 1)[:, ::2],
        np.ma.asarray,
        torch.from_numpy,
        lambda x: torch.from_numpy(x).requires_grad_(),
    ],
    ids=["dask", "strided", "masked", "tensor", "with gradient"],
)
def test_a_fill_value_in_any_kind_of_array(convert):
    x = random_array((200, 200))
    x[7, 9] = x[150, 3] = NETCDF_FILL
    result = graph_ops.coarsen(convert(x), "std", 2)
    expected = x.astype("f8").reshape(100, 2, 100, 2).std((1, 3))
    np.testing.assert_allclose(result.detach() if torch.is_tensor(result) else result, expected, 1e-5)


@pytest.mark.parametrize("how", ["mean", "std"])
@pytest.mark.parametrize("size", [(3, 3), (1, 70), (40, 1)])
@pytest.mark.by_turns("how")
def test_ordinary_data_takes_one_pass(how, size, monkeypatch):
    """Lanes beyond the end of a row must not raise the processor's flags, even after a call on huge values."""
    x = random_array((61, 131))
    x[5, 5], x[20:50, 20:100] = np.nan, 0
    graph_ops.rolling(np.full_like(x, 3e38), how, size)
    monkeypatch.setattr("graph_ops.runtime.execution.repairs_of", lambda problem: pytest.fail("a second pass"))
    assert np.isnan(graph_ops.rolling(x, how, size)).sum() == min(size[0], 26) * min(size[1], 41)
