"""`fuse` with each kind of array, and under PyTorch's transforms."""

import io
import pickle

import dask.array
import numpy as np
import pytest
import torch
import xarray
from helpers import assert_same, random_array
from torch.testing import assert_close

import graph_ops
from graph_ops import coarsen, fuse, gaussian, rolling

SETTINGS = {"threshold": 0.3}


def on_tensors(x, y):
    smooth = rolling(x * y, "mean", weights=(gaussian(1.0),) * 2, axes=(-2, -1), mode="reflect")
    peaks = rolling(torch.sigmoid(smooth) + x, "max", 3, axes=(-2, -1))
    kept = torch.where(peaks > SETTINGS["threshold"], peaks.sqrt(), 0.0)
    return kept * y - abs(x).clamp(0.1, 0.7), graph_ops.avg_pool2d(peaks, 2)


def tensors(*shape):
    torch.manual_seed(0)
    return torch.rand(*shape, dtype=torch.float64), torch.rand(shape[1], 1, 1, dtype=torch.float64)


def test_tensors_keep_their_layout_and_can_be_mapped():
    x, y = tensors(2, 3, 9, 12)
    results = fuse(on_tensors)(x.contiguous(memory_format=torch.channels_last), y)
    assert_close(results, on_tensors(x, y))
    assert results[0].is_contiguous(memory_format=torch.channels_last)
    assert_close(torch.vmap(fuse(on_tensors), (0, None))(x, y), on_tensors(x, y))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_every_kind_of_derivative():
    inputs, fused = [each.requires_grad_() for each in tensors(1, 2, 4, 5)], fuse(on_tensors)
    assert torch.autograd.gradcheck(fused, inputs, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(fused, inputs, fast_mode=True)
    assert "the backward pass needs them" in fused.explain(*inputs)


def test_a_compiled_call_follows_new_numbers_and_sizes(monkeypatch):
    fused = fuse(on_tensors)
    compiled = torch.compile(lambda x, y: fused(x, y), fullgraph=True, backend="aot_eager")
    for threshold, sizes in ((0.3, (9, 12)), (1.2, (9, 12)), (1.1, (11, 8)), (1.0, (7, 14))):
        monkeypatch.setitem(SETTINGS, "threshold", threshold)
        x, y = tensors(2, 3, *sizes)
        assert_close(compiled(x, y), on_tensors(x, y))
    assert_close(*(torch.autograd.grad(f(x.requires_grad_(), y)[0].sum(), x) for f in (compiled, on_tensors)))


def test_a_compiled_comparison_with_a_number_that_changes():
    class Module(torch.nn.Module):
        @fuse
        def forward(self, x, label):
            return rolling((x == label) | (3 * label <= x), "sum", 3)

    module, x = Module(), torch.arange(20)
    compiled = torch.compile(module, fullgraph=True, backend="eager")
    for label in range(2, 14):
        assert_close(compiled(x, label), rolling((x == label) | (3 * label <= x), "sum", 3))
    assert "sum" in module.forward.explain(x, 2)


def test_fused_functions_can_be_pickled():
    assert pickle.loads(pickle.dumps(graph_ops.filters.opening)) is graph_ops.filters.opening
    inputs = tensors(1, 2, 4, 5)
    assert_close(pickle.loads(pickle.dumps(fuse(on_tensors)))(*inputs), on_tensors(*inputs))


def test_an_exported_program_has_one_operator_and_can_be_saved():
    class Module(torch.nn.Module):
        @fuse
        def forward(self, x, y):
            return on_tensors(x, y)

    inputs = tensors(2, 3, 9, 12)
    torch.export.save(program := torch.export.export(Module(), inputs), file := io.BytesIO())
    assert [str(node.target) for node in program.graph.nodes if "graph_ops" in str(node.target)] == [
        "graph_ops.fused.default"
    ]
    assert_close(torch.export.load(io.BytesIO(file.getvalue())).module()(*inputs), on_tensors(*inputs))


def on_arrays(x, gains):
    mean = rolling(x, "mean", 5, axes=(0, 1), mode="mirror")
    peaks = coarsen(rolling(mean, "max", 4, axes=(0, 1)), "mean", 3, axes=(0, 1))
    return np.where(mean > 0, np.sqrt(abs(mean)), x) * gains, peaks


@pytest.mark.parametrize("chunks", [(13, 17, 2), (2, 41, 3)])
def test_dask_gets_one_overlap(chunks):
    x, gains, fused = random_array((50, 41, 3)), random_array(3), fuse(on_arrays)
    lazy = dask.array.from_array(x, chunks)
    assert "each chunk gets one overlap" in fused.explain(lazy, gains)
    assert_same(dask.array.compute(*fused(lazy, gains), scheduler="synchronous"), on_arrays(x, gains))


@pytest.mark.parametrize("is_lazy", [False, True])
def test_data_arrays_keep_their_labels(is_lazy):
    def anomaly(grid, lat):
        mean = rolling(grid, "mean", {"lat": 3, "lon": 3})
        masked = (grid - mean).clip(0, 1).where(grid > 0.2).astype("float64")
        return xarray.where(mean > 0.5, mean, 0) * np.cos(lat), masked, coarsen(mean, "max", {"lat": 2})

    grid = xarray.DataArray(random_array((50, 41, 3)), {"lat": np.arange(50.0)}, ("lat", "lon", "c"), attrs={"a": 1})
    results = fuse(anomaly)(grid.chunk(lat=20) if is_lazy else grid, grid.lat)
    for result, expected in zip(results, anomaly(grid, grid.lat), strict=True):
        xarray.testing.assert_allclose(result, expected, atol=1e-6)
        assert (result.attrs, result.dtype, bool(result.chunks)) == (expected.attrs, expected.dtype, is_lazy)
