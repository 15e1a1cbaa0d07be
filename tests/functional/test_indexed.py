import numpy as np
import pytest
import torch
from helpers import assert_same, random_array
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import graph_ops
from graph_ops.testing import strategies
from graph_ops.testing.models import feeds
from graph_ops.testing.peers import onnxruntime_runner


@pytest.mark.slow
@given(st.lists(st.integers(4, 9), min_size=1, max_size=3), st.sampled_from(["float32", "float64"]))
def test_unpool_matches_pytorch(target, sizes, dtype):
    rank, x = len(sizes), torch.from_numpy(random_array((2, 3, *sizes), dtype))
    values, indices = getattr(functional, f"max_pool{rank}d")(x, 3, 2, 1, return_indices=True)
    expected = getattr(functional, f"max_unpool{rank}d")(values, indices, 3, 2, 1, x.shape).numpy()
    unpool = getattr(graph_ops, f"max_unpool{rank}d")
    assert_same(unpool(values.numpy(), indices.numpy(), 3, 2, 1, x.shape, target=target), expected)
    last = [np.moveaxis(array, 1, -1) for array in (values.numpy(), indices.numpy(), expected)]
    assert_same(unpool(*last[:2], 3, 2, 1, last[2].shape, channels_last=True, target=target), last[2])


def test_the_last_of_equal_indices_wins(target):
    result = graph_ops.max_unpool1d(np.float32([[1, 2, 3]]), np.int64([[4, 4, 0]]), 2, target=target)
    assert result.tolist() == [[3, 0, 0, 0, 2, 0]]


@pytest.mark.parametrize("count", [700, 12_500, 50_001])
def test_unpooling_planes_of_one_tile_of_several_and_of_too_many(target, count):
    x, indices = random_array((2, count), "float16"), np.random.default_rng(0).integers(0, 2 * count, (2, count))
    expected = np.zeros((2, 2 * count), np.float16)
    np.put_along_axis(expected, indices, x, 1)
    assert_same(graph_ops.max_unpool1d(x, indices, 2, target=target), expected, 0)


@pytest.mark.parametrize("index", [-1, 4, 2**40])
def test_unpool_indices_out_of_range(target, index):
    x, indices, out = np.float32([[1, 2]]), np.int64([[0, index]]), np.ones((1, 4), np.float32)
    for given_out in (None, out):
        with pytest.raises(ValueError, match=f"indices holds {index}"):
            graph_ops.max_unpool1d(x, indices, 2, out=given_out, target=target)
    with pytest.raises(ValueError, match=f"indices holds {index}"):
        graph_ops.max_unpool1d(torch.from_numpy(x), torch.from_numpy(indices), 2, target=target)
    assert out.min() == 1


@given(strategies.cases("RoI"))
def test_roi_pooling_matches_onnx_runtime_and_the_reference(target, case):
    result = graph_ops.max_roi_pool(
        *case.inputs, case.attributes["pooled_shape"], case.attributes["spatial_scale"], target=target
    )
    assert_same(result, case.expected())
    assert_same(result, onnxruntime_runner(case.model(), 1)(feeds(case.inputs)))


@pytest.mark.parametrize("row", [[2, 0, 0, 1, 1], [-1, 0, 0, 1, 1], [0, np.nan, 0, 1, 1]])
def test_bad_boxes(row):
    with pytest.raises(ValueError, match=r"box 1 is (not finite|out of range)"):
        graph_ops.max_roi_pool(random_array((2, 1, 4, 4)), np.float32([[0, 0, 0, 1, 1], row]), 2)


def test_arrays_of_different_kinds_are_refused():
    with pytest.raises(TypeError, match=r"NumPy.*PyTorch"):
        graph_ops.max_unpool1d(np.float32([[1, 2]]), torch.tensor([[0, 3]]), 2)
