"""Arithmetic in lanes that are narrower than the definition's: fixed point, whole weights and float32 moments."""

import numpy as np
import pytest
from helpers import seeds
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage

import graph_ops

MODES = "reflect", "mirror", "nearest", "wrap", "constant"


def correlated(x, weights, mode):
    return ndimage.correlate(x.astype(np.float64), weights.reshape(weights.shape + (1,) * (x.ndim - 2)), mode=mode)


@pytest.mark.parametrize("seed", seeds(6))
def test_a_weighted_mean_of_bytes_is_within_one_unit_and_keeps_flat_regions(seed):
    random, dtype, mode = np.random.default_rng(seed), (np.uint8, np.uint8, np.int8)[seed % 3], MODES[seed % 5]
    limits, lengths = np.iinfo(dtype), [(3, 3), (31, 31), (15, 4), (7, 7), (1, 61), (5, 9)][seed % 6]
    x = random.choice([limits.min, limits.max, 77], (80, 140, 3)[: 2 + seed % 2]).astype(dtype)
    for power in (0, 1, 8):  # new values compile nothing
        parts = tuple(random.random(length) ** power for length in lengths)
        weights = np.multiply.outer(*parts)

        def blurred(x, given=weights if seed % 6 == 3 else parts):
            return graph_ops.rolling(x, "mean", weights=given, axes=(0, 1), mode=mode)

        assert abs(blurred(x) - correlated(x, weights / weights.sum(), mode)).max() < 1
        for level in (limits.min, limits.max, 1):
            assert (blurred(np.full_like(x, level))[32:-32, 32:-32] == level).all()


@pytest.mark.parametrize("lengths", [(1, 5), (4, 1)])
def test_an_axis_with_one_weight(lengths, target):
    x, parts = np.random.default_rng(0).random((20, 70), np.float32), tuple(np.arange(3.0, n + 3) for n in lengths)
    weights = np.multiply.outer(*parts)
    actual = graph_ops.rolling(x, "mean", weights=parts, mode="reflect", target=target)
    np.testing.assert_allclose(actual, correlated(x, weights / weights.sum(), "reflect"), 1e-6)


@pytest.mark.parametrize(
    ("dtype", "result", "largest"),
    [("uint8", "int16", 2), ("uint8", "int32", 900), ("int16", "int64", 2**20), ("int32", "int64", 2**14)],
)
@pytest.mark.parametrize("is_separable", [True, False])
def test_whole_weights_are_exact(dtype, result, largest, is_separable):
    random, limits = np.random.default_rng(0), np.iinfo(dtype)
    x = random.choice([limits.min, limits.max, 3], (20, 90)).astype(dtype)
    weights = (
        np.outer([1, 2, 1], [-largest, 0, largest]) if is_separable else random.integers(-largest, largest, (3, 3))
    )
    expected = (sliding_window_view(np.pad(x, 1, "edge").astype(object), (3, 3)) * weights).sum((2, 3))
    assert graph_ops.rolling(x, "sum", weights=weights, mode="nearest", dtype=result).tolist() == expected.tolist()


def test_whole_weights_still_report_a_result_that_does_not_fit():
    x = np.full((8, 90), 255, np.uint8)
    assert (graph_ops.rolling(x, "sum", weights=np.full((3, 3), 14), mode="wrap", dtype="int16") == 32130).all()
    with pytest.raises(ValueError, match="int16"):
        graph_ops.rolling(x, "sum", weights=np.full((3, 3), 15), mode="wrap", dtype="int16")


HARD_VALUES = {
    "noise": lambda p: p,
    "far from zero": lambda p: p + 1e4,
    "outliers": lambda p: np.where(p > 0.995, 1e4, p),
    "outliers on a level": lambda p: np.where(p > 0.99, 1e4, 0.1),
    "a level": lambda p: np.full_like(p, 0.1),
    "both ends of the range": lambda p: p * np.where(np.arange(p.size).reshape(p.shape) < p.size // 2, 1e-30, 1e30),
}


@pytest.mark.parametrize(
    ("shape", "size", "mode"),
    [
        ((70, 80), (7, 7), "shrink"),
        ((70, 80), (17, 31), "wrap"),
        ((2600,), (600,), "shrink"),
        ((40, 50, 3), (9, 13), "shrink"),
        ((300, 40), (100,), "shrink"),
        ((12, 20, 70), (3, 5, 5), "shrink"),
    ],
)
def test_a_float32_deviation_is_accurate(shape, size, mode):
    axes, pads = tuple(range(len(size))), [(n // 2, (n - 1) // 2) for n in size] + [(0, 0)] * (len(shape) - len(size))
    for name, values in HARD_VALUES.items():
        x = values(np.random.default_rng(0).random(shape)).astype(np.float32)
        wide = x.astype(np.float64)
        padded = np.pad(wide, pads, mode) if mode == "wrap" else np.pad(wide, pads, constant_values=np.nan)
        windows = sliding_window_view(padded, size, axes).reshape(*shape, -1)
        expected = np.nanstd(windows - wide[..., None], -1)
        np.testing.assert_allclose(
            graph_ops.rolling(x, "std", size, axes=axes, mode=mode), expected, 1e-5, err_msg=name
        )
