"""`rolling` and `coarsen` on tensors, against the same windows written with PyTorch's `unfold`."""

import io
import json

import numpy as np
import pytest
import torch
from helpers import as_module, assert_same, export, seeds
from torch.profiler import profile
from torch.testing import assert_close
from user_reducers import GeM

import graph_ops
from graph_ops.testing.peers import onnxruntime_runner

pytestmark = pytest.mark.filterwarnings(
    "error::torch.jit.TracerWarning", "error:.*batching rule", "ignore::FutureWarning"
)
NUMPY_MODES = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge", "wrap": "wrap"}
STATISTICS = {
    "mean": lambda taps: taps.mean(-1),
    "max": lambda taps: taps.amax(-1),
    "var": lambda taps: taps.var(-1, correction=0),
}


def tensor(*shape, seed=0):
    return torch.rand(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)) + 0.5


def unfolded(x, sizes, mode):
    """Every window's taps, along a last axis. A constant border holds 1."""
    for axis, size in enumerate(sizes):
        positions, pads = np.arange(x.shape[axis]), (size // 2, (size - 1) // 2)
        if mode == "constant":
            x = torch.cat([x, torch.ones_like(x.narrow(axis, 0, 1))], axis)
            positions = np.pad(positions, pads, constant_values=len(positions))
        else:
            positions = np.pad(positions, pads, NUMPY_MODES[mode])
        x = x.index_select(axis, torch.from_numpy(positions)).unfold(axis, size, 1)
    return x.flatten(len(sizes))


@pytest.mark.parametrize("seed", seeds(5))
def test_the_gradient_of_every_border(seed, target):
    """Some windows are longer than their axis, so that a border repeats an element many times."""
    random, mode, how = np.random.default_rng(seed), [*NUMPY_MODES, "constant"][seed % 5], [*STATISTICS][seed % 3]
    shape, sizes = (random.integers(1, high, 1 + seed % 3).tolist() for high in (7, 10))
    x = tensor(*shape, seed=seed).requires_grad_()
    results = (
        graph_ops.rolling(x, how, sizes, mode=mode, cval=1, target=target),
        STATISTICS[how](unfolded(x, sizes, mode)),
    )
    assert_close(*((y, torch.autograd.grad(y, x, tensor(*shape, seed=99))) for y in results))


def test_a_gradient_makes_no_padded_copy():
    x = tensor(600, 700, 3).permute(2, 0, 1).requires_grad_()
    gradient = torch.empty_like(x).copy_(tensor(*x.shape, seed=1))
    with profile(profile_memory=True) as recorded:
        y = graph_ops.rolling(x, "mean", (1, 3, 4), mode="mirror")
        (found,) = torch.autograd.grad(y, x, gradient)
    assert len([event for event in recorded.events() if event.self_cpu_memory_usage > x.nbytes // 4]) == 2
    assert y.stride() == found.stride() == x.stride()
    assert_close(found, torch.autograd.grad(unfolded(x, (1, 3, 4), "mirror").mean(-1), x, gradient)[0])


P = torch.tensor([2.5], dtype=torch.float64)
CALLS = {
    "mean": (
        lambda x: graph_ops.rolling(x, "mean", (3, 2), mode="reflect"),
        lambda x: unfolded(x, (3, 2), "reflect").mean(-1),
    ),
    "max": (
        lambda x: graph_ops.rolling(x, "max", 3, axes=0, mode="wrap"),
        lambda x: unfolded(x, (3, 1), "wrap").amax(-1),
    ),
    "var": (
        lambda x: graph_ops.coarsen(x, "var", 3, axes=-1, boundary="trim"),
        lambda x: x.unfold(1, 3, 3).var(-1, correction=0),
    ),
    "reducer": (
        lambda x: graph_ops.rolling(x, GeM(P), 2, mode="constant", cval=1),
        lambda x: unfolded(x, (2, 2), "constant").pow(P).mean(-1).pow(1 / P),
    ),
}


def slow_but(name):
    return [each if each == name else pytest.param(each, marks=pytest.mark.slow) for each in CALLS]


@pytest.mark.parametrize("name", slow_but("mean"))
def test_torch_func(name):
    ours, theirs = ((lambda x, call=call: call(x).pow(3).sum()) for call in CALLS[name])
    batch = tensor(3, 4, 7)
    gradients = torch.stack([torch.autograd.functional.jacobian(theirs, x) for x in batch])
    assert_close(torch.vmap(torch.func.grad(ours), 1)(batch.movedim(0, 1)), gradients)
    hessian = torch.autograd.functional.hessian(theirs, batch[0])
    assert_close(torch.autograd.functional.hessian(ours, batch[0], vectorize=True), hessian)
    for outer in (torch.func.jacfwd, torch.func.jacrev):
        for inner in (torch.func.jacfwd, torch.func.jacrev):
            assert_close(outer(inner(ours))(batch[0]), hessian)


@pytest.mark.parametrize("way", ["compile", "export", "trace"])
@pytest.mark.parametrize("name", slow_but("mean"))
def test_a_captured_program_trains_at_other_sizes(name, way):
    (ours, theirs), first, file = CALLS[name], tensor(6, 9), io.BytesIO()
    if way == "compile":
        torch.compiler.reset()
        captured = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    elif way == "export":
        shapes = (dict.fromkeys([0, 1], torch.export.Dim.AUTO),)
        torch.export.save(torch.export.export(as_module(ours), (first,), dynamic_shapes=shapes), file)
        captured = torch.export.load(io.BytesIO(file.getvalue())).module()
    else:
        torch.jit.save(torch.jit.trace(ours, first), file)
        captured = torch.jit.load(io.BytesIO(file.getvalue()))
    for x in (first.clone().requires_grad_(), tensor(11, 7).requires_grad_()):
        assert_close(*((y, torch.autograd.grad(y.square().sum(), x)) for y in (captured(x), theirs(x))))


@pytest.mark.slow
def test_inductor_on_a_transposed_tensor():
    x, (ours, theirs) = tensor(130, 120).T.requires_grad_(), CALLS["mean"]
    torch.compiler.reset()
    results = torch.compile(lambda x: ours(x.sin()).cos(), fullgraph=True)(x), theirs(x.sin()).cos()
    assert_close(*((y, torch.autograd.grad(y.sum(), x)) for y in results))


def test_fx_and_onnx():
    x, module = tensor(2, 6, 7, 3).float(), as_module(lambda x: graph_ops.rolling(x, "min", 3, axes=(1, 2)))
    expected = unfolded(x, (1, 3, 3, 1), "nearest").amin(-1)
    assert_close(torch.fx.symbolic_trace(module)(x), expected)
    assert_same(onnxruntime_runner(export(module, x), 1)({"x": x.numpy()}), expected.numpy())


@pytest.mark.parametrize(
    ("change", "sizes", "message"),
    [
        ({"version": 2}, 8, "version 2"),
        ({"reduction": {"name": "max", "result_dtype": "float; exit(0)"}}, 8, "cannot take"),
        ({"order": [1]}, 8, "cannot take"),
        ({"colour": 1}, 8, "colour"),
        ({"reduction": {"name": "middle"}}, 8, "no statistic named 'middle'"),
        ({}, 7, "does not take 7 sizes"),
    ],
)
def test_a_damaged_request_is_refused(change, sizes, message):
    request, given = {"version": 1, "window": {"axes": [{}]}, "reduction": {"name": "max"}}, [2, 2, 1, 0, 0, 0, 0, 0]
    assert torch.ops.graph_ops.pooling([torch.arange(4)], json.dumps(request), given, None, False)[0].tolist() == [1, 3]
    with pytest.raises(graph_ops.GraphOpsError, match=message):
        torch.ops.graph_ops.pooling([torch.arange(4)], json.dumps(request | change), given[:sizes], None, False)
