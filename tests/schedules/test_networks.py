"""A network of minima and maxima that is right for all inputs of zeros and ones is right for all inputs."""

import math

import numpy as np
import pytest
from graph_ops._schedules.algorithms.networks import network_for, sorter


def assert_selects(lengths, ranks):
    """A sorted list of zeros and ones is known by its number of zeros. Each wire holds a bit for every case."""
    zeros = np.indices([length + 1 for length in lengths], np.uint8).reshape(len(lengths), -1)
    inputs = [np.packbits(own <= place) for own, length in zip(zeros, lengths, strict=True) for place in range(length)]
    results = network_for(lengths, ranks).apply(inputs.__getitem__, np.bitwise_and, lambda a, b, _: a | b)
    total = zeros.sum(axis=0, dtype=np.uint8)
    for rank, result in zip(ranks, results, strict=True):
        assert np.array_equal(result, np.packbits(total <= rank))


@pytest.mark.parametrize("count", range(1, 22))
def test_sorters_and_series(count):
    for ranks in (range(count), [count // 2], [(count - 1) // 2, count // 2], range(count // 2 + 1), [count - 1]):
        assert_selects((1,) * count, tuple(ranks))
    assert sorter(count).operations <= count * math.log2(count) ** 2 / 2 + count


@pytest.mark.parametrize(
    "lengths",
    [(3,) * 3, (2, 2), (4,) * 4, (5,) * 5, (6,) * 6, (7,) * 7, (9,) * 3, (25,) * 4, (1, 5, 5, 7, 5, 5, 1), (11, 2, 6)],
)
def test_windows_of_sorted_columns(lengths):
    taps = sum(lengths)
    for ranks in (
        range(taps),
        range(taps // 2 + 1),
        [(taps - 1) // 2, taps // 2],
        *([rank] for rank in range(0, taps, 1 + taps // 12)),
        [taps // 2],
    ):
        assert_selects(lengths, tuple(ranks))
