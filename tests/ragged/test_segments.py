"""`segments`, `expanding` and `where` on arrays and tensors, against PyTorch and NumPy."""

import contextlib
import io

import dask.array
import numpy as np
import pytest
import torch
import user_reducers
from helpers import assert_same, random_array, seeds
from hidet.graph.ops.cumulative import CumulativeTask
from hidet.ir.compute import compute, reduce, tensor_input
from hidet.ir.expr import if_then_else
from hidet.ir.task import Task
from numpy.testing import assert_allclose, assert_array_equal

import graph_ops
from graph_ops import expanding, rolling, segments


def skewed(seed, rows):
    """Offsets with empty segments, many short ones, and one that holds half of the rows."""
    cuts = np.random.default_rng(seed).integers(3, rows // 2, rows // 40)
    return np.sort(np.r_[3, 3, np.where(cuts < rows // 4, cuts, cuts + rows // 2)])


@pytest.mark.parametrize("seed", seeds(8))
def test_as_segment_reduce(target, seed):
    how, channels = ("mean", "max", "sum", "min")[seed % 4], (1, 3, 70)[seed % 3]
    rows = (300_000 if target == "cpu" else 12_000) // channels
    x, offsets = (
        torch.tensor(random_array((rows, channels), seed=seed), requires_grad=True),
        torch.tensor(skewed(seed, rows)),
    )
    lengths, exact = offsets.diff(), x.double()[offsets[0] : offsets[-1]]
    expected = torch.segment_reduce(exact, how, lengths=lengths).where(lengths[:, None] > 0, 7)
    weights = torch.from_numpy(random_array(expected.shape))
    order = torch.from_numpy(np.random.default_rng(seed).permutation(len(exact)))
    shuffled, ids = x[offsets[0] : offsets[-1]][order], torch.repeat_interleave(lengths)[order]
    (wanted,), options = torch.autograd.grad(expected, x, weights.double()), {"fill": 7, "target": target}
    for found in (
        segments(x, how, offsets, **options),
        segments(shuffled, how, ids=ids, count=len(lengths), **options),
    ):
        assert_allclose(found.detach(), expected.detach(), 1e-5, 1e-3 if how == "sum" else 1e-6)
        assert_allclose(torch.autograd.grad(found, x, weights)[0], wanted, 1e-5)
    assert_allclose(
        segments(shuffled.detach(), how, ids=ids, count=len(lengths), **options), expected.detach(), 1e-5, 1e-3
    )


@pytest.mark.parametrize("how", ["median", "mode", "argmax", "quantile"])
@pytest.mark.parametrize("values", [2, 40, 10**6])
def test_long_order_statistics(how, values):
    x = np.random.default_rng(0).integers(0, values, 40_000).astype(np.float32)
    options = {"q": 0.9} if how == "quantile" else {}
    reference = (lambda part: np.bincount(part.astype(int)).argmax()) if how == "mode" else getattr(np, how)
    offsets, some = np.unique(skewed(0, len(x))), range(0, len(x), 997)
    expected = [reference(part, **options) for part in np.split(x, offsets)[1:-1]]
    assert_allclose(segments(x, how, offsets, **options), expected, 1e-6)
    found = rolling(x, how, 9000, by=np.arange(len(x)), align="trailing", **options)
    assert_allclose(found[some], [reference(x[max(at - 8999, 0) : at + 1], **options) for at in some], 1e-6)


REDUCERS = {name: getattr(user_reducers, name) for name in ("StableLogSumExp", "TopThreeMean", "Welford", "Product")}


@pytest.mark.parametrize("name", [*REDUCERS, "Decay", "GeM"])
@pytest.mark.parametrize("bounds", [{"offsets": [1, 4, 7, 11]}, {"ids": [2, 0, 1, 1, 2, 2, 0, 2, 1, 0, 0, 2]}], ids=str)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_any_reducer_has_its_gradient(target, name, bounds):
    x, p = torch.rand(12, 2, dtype=torch.float64).add(0.5).requires_grad_(), torch.tensor(1.5).double().requires_grad_()

    def pooled(x, p):
        return segments(
            x, REDUCERS[name]() if name in REDUCERS else getattr(user_reducers, name)(p), **bounds, target=target
        )

    assert torch.autograd.gradcheck(pooled, (x, p), fast_mode=True, check_forward_ad=target == "cpu")


@pytest.mark.parametrize(
    ("call", "has_second"),
    [
        (lambda x: expanding(x, "mean", halflife=3) ** 2, True),
        (lambda x: segments(x, "var", [0, 4, 9]), True),
        (lambda x: segments(x, "max", [0, 4, 9]) ** 2, True),
        (lambda x: expanding(x, "std", halflife=2.0, by=np.arange(9) ** 1.5, reverse=True)[:-1], False),
        (lambda x: expanding((x, x.exp()), "corr", halflife=4)[2:], False),
        (lambda x: expanding((x, x.exp()), "cov", halflife=4, ddof=1)[2:], False),
        (lambda x: rolling(x, "var", 4, groups=[0, 1, 0, 0, 1, 1, 0, 1, 1]), False),
    ],
)
def test_derivatives(call, has_second):
    x = torch.tensor(random_array((9, 2), "float64"), requires_grad=True)
    assert torch.autograd.gradcheck(call, x, fast_mode=True)
    with contextlib.nullcontext() if has_second else pytest.raises(ValueError, match="not in overlapping windows"):
        assert torch.autograd.gradgradcheck(call, x, fast_mode=True)


def test_the_bits_do_not_depend_on_the_threads():
    x, ids = torch.tensor(random_array((400_000, 2)), requires_grad=True), torch.randint(0, 5, (400_000,))
    found, threads = [], torch.get_num_threads()
    for count in (1, 2, 5):
        torch.set_num_threads(count)
        y = segments(x, "std", ids=ids)
        found.append([y.detach(), *torch.autograd.grad(y.sum(), x), segments(x.detach(), "sum", ids=ids)])
    torch.set_num_threads(threads)
    assert all(map(torch.equal, found[0] * 2, found[1] + found[2]))


def test_new_lengths_compile_nothing(fresh_kernels):
    built = []
    for number, rows in enumerate((40, 3, 5000, 70_000, *[100] * 5)):
        x = torch.ones(rows, 32, requires_grad=True)
        for how in ("mean", "max", "std"):
            segments(x, how, np.linspace(0, rows, 2 + 9 * number).astype(int)).nansum().backward()
        built.append(len(fresh_kernels))
    assert built[-1] == built[0] > 0


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ({"offsets": [0, 4, 2, 6]}, "offsets is wrong at position 2"),
        ({"offsets": [0, 4, 2**40]}, "offsets is wrong at position 2.* 0 to 6"),
        ({"offsets": [-(2**62), 4, 6]}, "offsets is wrong at position 0"),
        ({"ids": [0, 1, 9, 1, 0, 1], "count": 2}, "ids is out of range at position 2.* count 2"),
        ({"ids": [0, 1, 1, 1, -(2**40), 1]}, "ids is out of range at position 4"),
        ({"ids": [0, 0, 0, 1, 1, 2], "count": 2}, "ids is out of range at position 5"),
        ({"ids": [0, 1, 1, 1, 2**40, 1]}, "the largest of ids"),
        ({"ids": [0, 1]}, r"ids has shape \(2,\)"),
        ({"offsets": [0.0, 1.0]}, "offsets has shape .* must be integers"),
        ({}, "neither is given"),
    ],
)
@pytest.mark.parametrize("how", ["sum", "median"])
def test_bad_bounds(target, bounds, message, how):
    with pytest.raises((ValueError, TypeError), match=message):
        segments(np.ones(6), how, **bounds, target=target)


def test_empty_segments(target):
    assert_array_equal(segments(np.ones((0, 2)), "max", [0, 0], target=target), [[np.nan] * 2])
    assert_array_equal(segments(np.arange(3), "sum", ids=[2, 0, 2], min_count=0, target=target), [1, 0, 2])
    assert segments(np.ones(3), "max", [2], target=target).shape == (0,)
    with pytest.raises(ValueError, match="give a fill for an empty window"):
        segments(np.arange(3), "max", [0, 0, 3], target=target)


class Pooled(torch.nn.Module):
    def forward(self, x, offsets, ids):
        by_ids = segments(x, "max", ids=ids, count=offsets.shape[0] - 1)
        return segments(x, "mean", offsets) + by_ids + expanding(x, "mean", halflife=2.0)[-1]


def _arguments(rows, count):
    x = torch.tensor(random_array((rows, 6), seed=rows), requires_grad=True)
    return x, torch.linspace(0, rows, count + 1).long(), torch.randperm(rows) % count


def test_under_compile_export_and_vmap():
    compiled, stored = torch.compile(Pooled(), fullgraph=True, dynamic=True, backend="aot_eager"), io.BytesIO()
    sizes = [{0: torch.export.Dim.DYNAMIC}] * 3
    torch.export.save(torch.export.export(Pooled(), _arguments(20, 4), dynamic_shapes=sizes), stored)
    for program in (compiled, torch.export.load(stored).module()):
        for arguments in (_arguments(20, 4), _arguments(33, 7)):
            found, expected = program(*arguments), Pooled()(*arguments)
            torch.testing.assert_close(*((y, torch.autograd.grad(y.sum(), arguments[0])) for y in (found, expected)))
    x, offsets = torch.rand(3, 9), torch.tensor([[0, 2, 9], [0, 5, 6], [1, 2, 3]])
    expected = torch.stack([segments(row, "sum", each) for row, each in zip(x, offsets, strict=True)])
    torch.testing.assert_close(torch.vmap(lambda row, each: segments(row, "sum", each))(x, offsets), expected)
    torch.testing.assert_close(torch.vmap(lambda row: expanding(row, "sum"))(x), x.cumsum(1))


@pytest.mark.parametrize("wrap", [np.asarray, lambda x: torch.tensor(x, requires_grad=x.dtype.kind == "f")])
def test_in_a_fused_function(wrap):
    x, offsets = random_array((50, 3)), np.array([0, 7, 20, 50])

    def drawdowns(x):
        return segments(rolling(expanding(x * 2, "max") - x, "mean", 3, axes=0), "max", offsets) + 1

    found = graph_ops.fuse(drawdowns)(wrap(x))
    assert_same(np.asarray(found.detach() if isinstance(found, torch.Tensor) else found), drawdowns(x))


def test_a_fused_function_refuses_them_on_dask():
    with pytest.raises(TypeError, match="windows that the data defines"):
        graph_ops.fuse(lambda x: expanding(x, "max") - x)(dask.array.ones(9))


def test_padded_batches(target):
    x, mask = torch.rand(3, 8, 20, requires_grad=True), torch.arange(20) < torch.tensor([20, 7, 0])[:, None, None]
    found = graph_ops.pool(x, "mean", output_size=1, where=mask, fill=0, target=target)
    expected = (x * mask).sum(-1, keepdim=True) / mask.sum(-1, keepdim=True).clamp(1)
    torch.testing.assert_close(*((y, torch.autograd.grad(y.sum(), x)) for y in (found, expected)))
    low, high = graph_ops.pool(x.detach(), ["min", "max"], 4, where=mask, target=target)
    torch.testing.assert_close(high[1, :, 1], x[1, :, 4:7].amax(-1).detach())
    assert low[2].isnan().all()


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(("exclusive", "reverse"), [(False, False), (True, False), (False, True), (True, True)])
def test_hidets_cumulative_sum(target, axis, exclusive, reverse):
    x = random_array([(5000, 3), (3, 5000)][axis])
    task = graph_ops.compile_task(
        CumulativeTask(tensor_input("x", "float32", x.shape), axis, "sum", exclusive, reverse), target
    )
    ordered = np.flip(x, axis) if reverse else x
    expected = ordered.cumsum(axis, np.float64) - ordered * exclusive
    assert_allclose(task(x), np.flip(expected, axis) if reverse else expected, atol=1e-4)
    assert ("rule: rounds" if target == "cpu" else "rule: bounded") in task.explain()


def test_a_cumulative_maximum_with_a_guard(target):
    x, size = tensor_input("x", "float32", [3000]), [3000]
    peaks = compute("peaks", size, lambda at: reduce(size, lambda k: if_then_else(k <= at, x[k], -np.inf), "max"))
    task, values = graph_ops.compile_task(Task("peaks", [x], [peaks]), target), random_array(size)
    assert_array_equal(task(values), np.maximum.accumulate(values))
    assert "rule: general" not in task.explain()
