"""Arrays that are not what was declared give the right result or our own error, through every frontend."""

import contextlib
import functools

import dask
import dask.array as da
import numpy as np
import onnx
import pytest
import torch
import xarray
from helpers import assert_same, built_runner, parse, random_array, seeds
from hidet.ir import Task
from hidet.ir.compute import compute, reduce, tensor_input
from layers import Layer
from user_reducers import GeM

import graph_ops
from graph_ops.cli import main
from graph_ops.runtime.execution import execute
from graph_ops.runtime.memory.host import HOST
from graph_ops.runtime.plan import shared_plan
from graph_ops.runtime.targets import resolve_target

SHAPE, POOLED = (2, 3, 8), (2, 3, 4)
MODEL = "g (float[2, 3, 8] x) => (y) { %s y = MaxPool<kernel_shape = [2], strides = [2]>(%s) }"


def pairwise_max(x):
    x = np.asarray(x)
    return np.maximum(x[..., : x.shape[-1] // 2 * 2 : 2], x[..., 1::2])


def unaligned(x):
    moved = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    moved[...] = x
    return moved


LAYOUTS = (
    np.asarray,
    np.asfortranarray,
    unaligned,
    lambda x: np.flip(np.flip(x).copy()) if x.ndim else x,
    lambda x: np.stack([x, x], -1)[..., 0],
    lambda x: x.astype(x.dtype.newbyteorder()),
    lambda x: np.broadcast_to(x[:1], x.shape) if x.ndim else x,
)


def mismatched_arrays(shape, seed, count=40):
    """Float32 arrays of this shape, each with its layout drawn and perhaps its type, a size or its rank changed."""
    random = np.random.default_rng(seed)
    shapes = [(), shape[1:], (1, *shape), (*shape[:-1], 2 * shape[-1]), (1, *shape[1:]), (0, *shape[1:]), shape[::-1]]
    for number in range(count):
        own = shapes[number // 3 % len(shapes)] if number % 3 == 2 else shape
        dtype = random.choice(["float64", "uint8", "float16", "int32", "complex64"]) if number % 3 == 1 else "float32"
        yield LAYOUTS[random.integers(len(LAYOUTS))](np.asarray(random.integers(0, 100, own)).astype(dtype))


def as_tensor(x):
    """PyTorch has no negative strides and no other byte order, so those layouts are lost."""
    try:
        return torch.from_numpy(x) if x.flags.writeable else torch.tensor(x[:1]).expand(x.shape)
    except ValueError:
        return torch.from_numpy(np.array(x, x.dtype.newbyteorder("=")))


def declared_as(chunk, shape=SHAPE, dtype="float32"):
    return da.from_delayed(dask.delayed(chunk, traverse=False), shape, dtype)


def task_frontend(target):
    x = tensor_input("x", "float32", SHAPE)
    y = compute("y", POOLED, lambda n, c, t: reduce([2], lambda k: x[n, c, 2 * t + k], "max"))
    return graph_ops.compile_task(Task("pairs", [x], [y]), target)


def model_frontend(target, *parts):
    model = graph_ops.compile_onnx(parse(MODEL % parts), target)
    return lambda x: model.run({"x": x})[0]


def plan_frontend(target):
    """A frontend that forgets every check of its own."""
    plan = shared_plan(Layer("max", (), [2], 2).problem(SHAPE, "float32"), resolve_target(target))
    return lambda x: execute(plan, HOST, [x])[0]


def lazy_frontend(target):
    return lambda x: graph_ops.coarsen(declared_as(x), "max", 2, axes=-1, target=target).compute()


def on_tensors(frontend):
    def make(target):
        run = frontend(target)
        return lambda x: run(as_tensor(x)).numpy()

    return make


direct_model = functools.partial(lambda target, parts: model_frontend(target, *parts), parts=("", "x"))
mixed_model = functools.partial(lambda target, parts: model_frontend(target, *parts), parts=("a = Floor(x)", "a"))
FRONTENDS = {
    "plan": plan_frontend,
    "task": task_frontend,
    "task, tensors": on_tensors(task_frontend),
    "model": direct_model,
    "model, tensors": on_tensors(direct_model),
    "mixed model": mixed_model,
    "mixed model, tensors": on_tensors(mixed_model),
    "dask": lazy_frontend,
}


@pytest.mark.parametrize("seed", seeds(1))
@pytest.mark.parametrize("name", FRONTENDS)
@pytest.mark.by_turns("target")
def test_inputs_that_differ_from_their_declaration(name, seed, target):
    run, refused = FRONTENDS[name](target), 0
    for x in mismatched_arrays(SHAPE, seed):
        try:
            result = run(x)
        except graph_ops.GraphOpsError:
            assert (x.shape, x.dtype.name) != (SHAPE, "float32")
            refused += 1
        else:
            np.testing.assert_array_equal(result, pairwise_max(x))
    assert refused > 10


@pytest.mark.parametrize("seed", seeds(1))
@pytest.mark.parametrize("convert", [lambda x: x, as_tensor], ids=["numpy", "torch"])
@pytest.mark.parametrize("name", ["function", "coarsen", "task"])
@pytest.mark.by_turns("target")
def test_out_that_differs_from_the_result(name, convert, seed, target):
    x, filled = convert(random_array(SHAPE)), 0
    run = {
        "function": lambda: functools.partial(graph_ops.max_pool1d, kernel_size=2, target=target),
        "coarsen": lambda: functools.partial(graph_ops.coarsen, how="max", factors=(1, 1, 2), target=target),
        "task": lambda: task_frontend(target),
    }[name]()
    for out in map(convert, mismatched_arrays(POOLED, seed)):
        before = np.array(np.asarray(out))
        try:
            run(x, out=out)
        except graph_ops.GraphOpsError:
            np.testing.assert_array_equal(out, before)
        else:
            np.testing.assert_array_equal(out, pairwise_max(x))
            filled += 1
    assert filled > 5


@pytest.mark.parametrize("seed", seeds(1))
@pytest.mark.parametrize("convert", [lambda x: x, as_tensor], ids=["numpy", "torch"])
def test_functions_follow_each_array_and_not_the_last_call(convert, seed):
    for x in mismatched_arrays(SHAPE, seed):
        with contextlib.suppress(graph_ops.GraphOpsError):
            np.testing.assert_array_equal(graph_ops.max_pool1d(convert(x), 2), pairwise_max(x))
        if x.dtype.kind != "c" and x.ndim:
            pooled = graph_ops.coarsen(convert(x), "max", 2, axes=-1, boundary="trim")
            np.testing.assert_array_equal(pooled, pairwise_max(x))


@pytest.mark.parametrize("seed", seeds(1))
@pytest.mark.parametrize("convert", [lambda x: x, as_tensor], ids=["numpy", "torch"])
def test_second_inputs_that_differ_from_the_first(convert, seed):
    x = random_array(POOLED)
    for drawn in mismatched_arrays(POOLED, seed):
        indices = drawn.view(drawn.dtype.str.replace("f4", "i4"))
        if indices.flags.writeable:
            indices[...] = np.arange(indices.shape[-1]) * 2 % 8 if indices.ndim else 0
        try:
            result = np.asarray(graph_ops.max_unpool1d(convert(x), convert(indices), 2))
        except graph_ops.GraphOpsError:
            assert (indices.shape, indices.dtype.name) != (POOLED, "int32") or indices.max() > 7
        else:
            np.testing.assert_array_equal(result, np.stack([x, 0 * x], -1).reshape(SHAPE))


def test_a_masked_chunk_that_is_wider_than_dask_declares():
    x = da.ma.masked_greater(da.from_array(np.float32([1, 2, 999, 999, 999, 4, 5, 6]), chunks=4), 100) * 2
    assert graph_ops.coarsen(x, "mean", 2).compute().tolist() == [3, None, 8, 11]


def test_a_large_chunk_that_is_narrower_than_dask_declares():
    x = declared_as(np.full((4096, 4096), 7, np.uint8), (4096, 4096), "float64")
    result = graph_ops.coarsen(x, "mean", 2).compute()
    assert (result.dtype, result.min(), result.max()) == ("float64", 7, 7)


@pytest.mark.parametrize("shape", [(), (1,), (1, 1)])
@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy, da.from_array])
def test_a_parameter_of_one_value_at_any_rank(shape, convert):
    result = graph_ops.rolling(convert(np.full((8, 8), 2, "f4")), GeM(torch.full(shape, 3.0)), 3)
    assert_same(np.asarray(result), np.full((8, 8), 2, "f4"))


def test_out_is_matched_by_the_names_of_its_dimensions():
    x = xarray.DataArray(random_array((5, 5)), dims=("y", "x"))
    out = xarray.DataArray(np.zeros((5, 5), "f4"), dims=("x", "y"))
    graph_ops.rolling(x, "max", {"x": 3}, out=out)
    xarray.testing.assert_equal(out.transpose("y", "x"), x.rolling(x=3, center=True, min_periods=1).max())
    with pytest.raises(ValueError, match=r"out has the dimensions \('x', 'z'\)"):
        graph_ops.rolling(x, "max", 3, out=out.rename(y="z"))


@pytest.mark.parametrize("mapped", ["from_file", "from_numpy"])
def test_one_file_mapped_twice_as_tensors(mapped, tmp_path):
    random_array(64).tofile(path := tmp_path / "data")
    if mapped == "from_file":
        x, out = (torch.from_file(str(path), shared=True, size=64).view(1, 64) for _ in range(2))
    else:
        x, out = (torch.from_numpy(np.memmap(path, "f4", shape=(1, 64))) for _ in range(2))
    for call in (lambda: graph_ops.max_pool1d(x, 3, 1, 1, out=out), lambda: graph_ops.rolling(x, "max", 3, out=out)):
        with pytest.raises(ValueError, match="overlaps"):
            call()


def test_a_built_model_refuses_what_it_was_not_built_for(tmp_path):
    onnx.save(parse(MODEL % ("", "x")), tmp_path / "given.onnx")
    assert main(["build", str(tmp_path / "given.onnx"), "--output", str(tmp_path)]) == 0
    run = built_runner(tmp_path)
    for x in mismatched_arrays(SHAPE, 0):
        if (x.shape, x.dtype) == (SHAPE, "float32"):
            np.testing.assert_array_equal(run({"x": x})[0], pairwise_max(x))
        elif x.dtype.isnative:  # ONNX Runtime itself ignores the byte order
            with pytest.raises(Exception, match=r"INVALID_ARGUMENT|onnxruntime|[Tt]ype"):
                run({"x": x})


def test_a_read_outside_a_tensor_names_the_tensor_and_the_index(target):
    x = tensor_input("signal", "float32", [8])
    y = compute("y", [8], lambda t: reduce([3], lambda k: x[(t + k - 1) % 8], "sum"))
    with pytest.raises(ValueError, match=r"signal.*-1"):
        graph_ops.compile_task(Task("ring", [x], [y]), target)(np.ones(8, "f4"))
