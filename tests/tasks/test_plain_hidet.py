import hidet
import numpy as np
import pytest
import scipy.special
import torch
from helpers import assert_same, awkward_array, random_array
from hidet.ir import Task
from hidet.ir import primitives as prim
from hidet.ir.compute import compute, reduce, tensor_input
from hidet.ir.expr import symbol_var
from hypothesis import given, settings
from hypothesis import strategies as st
from plain_tasks import FAST, NEAR_MISSES, ONLY_AT_FIXED_SIZES, padded, plain, pooled, task_of, windows
from torch.nn import functional

import graph_ops


def check(case, target, symbolic):
    compiled, arrays = graph_ops.compile_task(case.task(symbolic), target), case.arrays()
    assert_same(compiled(*arrays), case.expected(*arrays), looseness=10)
    return compiled


@pytest.mark.slow
@pytest.mark.parametrize("symbolic", [False, True], ids=["fixed", "symbolic"])
@pytest.mark.parametrize("name", FAST)
@pytest.mark.by_turns("target")
def test_windows_get_the_fast_rules(name, symbolic, target):
    compiled = check(FAST[name], target, symbolic)
    assert "general" not in compiled.rules or (symbolic and name in ONLY_AT_FIXED_SIZES), compiled.explain()


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_are_computed_as_written(name, target):
    compiled = check(NEAR_MISSES[name], target, symbolic=len(name) % 2)
    if name == "distance from the centre":
        assert compiled.rules == ["centred_taps"]
        return
    assert compiled.rules == ["gather" if name == "a gather" and target != "cpu" else "general"]
    assert "declined: long_axis, because" in compiled.explain()


def test_explain_gives_the_reason():
    compiled = graph_ops.compile_task(NEAR_MISSES["a guard one short of the bounds"].task(), "cpu")
    assert "a guard is not the input's bounds" in compiled.explain()


def channels_last(function):
    return lambda x: function(x.movedim(-1, 1)).movedim(1, -1)


POOL = hidet.graph.ops.pool
HIDET_POOLS = {
    "max": (lambda x: POOL.max_pool2d(x, 3, 2, 1), lambda x: functional.max_pool2d(x, 3, 2, 1)),
    "max, ceil mode": (
        lambda x: POOL.max_pool2d(x, 3, 2, 0, True),
        lambda x: functional.max_pool2d(x, 3, 2, 0, 1, True),
    ),
    "max, channels last": (
        lambda x: POOL.max_pool2d_channel_last(x, 3, 2, 1),
        channels_last(lambda x: functional.max_pool2d(x, 3, 2, 1)),
    ),
    "average": (lambda x: POOL.avg_pool2d(x, 3, 2, 1), lambda x: functional.avg_pool2d(x, 3, 2, 1)),
    "average of real taps": (
        lambda x: POOL.avg_pool2d(x, 3, 2, 1, True, False),
        lambda x: functional.avg_pool2d(x, 3, 2, 1, True, False),
    ),
    "adaptive average": (
        lambda x: POOL.adaptive_avg_pool2d(x, (4, 5)),
        lambda x: functional.adaptive_avg_pool2d(x, (4, 5)),
    ),
    "adaptive max": (
        lambda x: POOL.adaptive_max_pool2d(x, (20, 1)),
        lambda x: functional.adaptive_max_pool2d(x, (20, 1)),
    ),
    "global": (lambda x: POOL.adaptive_avg_pool2d(x, 1), lambda x: functional.adaptive_avg_pool2d(x, 1)),
}


@pytest.mark.parametrize("symbolic", [False, True], ids=["fixed", "symbolic"])
@pytest.mark.parametrize("name", HIDET_POOLS)
def test_hidets_own_pools(name, symbolic, target):
    (operator, peer), shapes = HIDET_POOLS[name], [(2, 5, 14, 37), (1, 4, 9, 6)]
    compiled = graph_ops.compile_task(operator(hidet.symbol(list("nchw") if symbolic else shapes[0])).op.task, target)
    assert "general" not in compiled.rules, compiled.explain()
    for x in map(random_array, shapes[: 1 + symbolic]):
        assert_same(compiled(x), peer(torch.from_numpy(x)).numpy())


def test_hidets_finite_fill_counts_only_where_a_window_meets_it(target):
    x = np.full((1, 1, 6, 40), -np.inf, np.float32)
    task = POOL.max_pool2d(hidet.symbol(x.shape), 3, 1, 1).op.task
    assert_same(graph_ops.compile_task(task, target)(x), windows(x, 3, 1, 1, np.finfo("float32").min).max((-2, -1)))


AXIS = st.tuples(
    st.integers(1, 40),
    st.integers(1, 24),
    st.sampled_from([0, 1, 1, 1, 2, 3, 6, -1, -2]),
    st.sampled_from([1, 2, 3, 5, 9, 40]),
    st.sampled_from([1, 1, 2, -1, -3]),
    st.integers(-5, 6),
)


@pytest.mark.slow
@settings(max_examples=2 * settings().max_examples)
@given(st.lists(AXIS, min_size=1, max_size=3), st.sampled_from(["max", "sum"]), st.sampled_from([0, -3]), st.data())
def test_any_affine_window(target, axes, how, fill, data):
    sizes, outs, strides, kernels, steps, starts = zip(*axes, strict=True)
    kernels = kernels if np.prod([*kernels, *outs]) < 3e6 else [min(kernel, 3) for kernel in kernels]
    order, symbolic = data.draw(st.permutations(range(len(axes)))), [data.draw(st.booleans()) for _ in axes]

    def define(x):
        def output(*coords):
            firsts = [coords[order.index(n)] * strides[n] + starts[n] for n in range(len(axes))]
            return reduce(
                kernels, lambda *taps: padded(x, fill, *map(lambda f, t, s: f + t * s, firsts, taps, steps)), how
            )

        return compute("y", [outs[n] for n in order], output)

    x = awkward_array(sizes, "float32" if how == "max" else "int32")
    margin = 200
    expected = x
    for axis, (size, out, stride, kernel, step, start) in enumerate(
        zip(sizes, outs, strides, kernels, steps, starts, strict=True)
    ):
        at = np.arange(out)[:, None] * stride + np.arange(kernel) * step + start + margin
        beyond = fill * (1 if how == "max" else int(np.prod(kernels[:axis])))
        wide = np.pad(
            expected, [(margin, margin + size) if n == axis else (0, 0) for n in range(x.ndim)], constant_values=beyond
        )
        expected = getattr(np, how)(np.take(wide, at, axis), axis + 1).astype(x.dtype)
    shape = [symbol_var(f"size{n}") if symbolic[n] else size for n, size in enumerate(sizes)]
    assert_same(
        graph_ops.compile_task(task_of(define, shape, dtype=x.dtype.name), target)(x), expected.transpose(order)
    )


def test_symbols_are_read_from_the_arrays(target):
    n, m = symbol_var("n"), symbol_var("m")
    task = task_of(
        lambda x, y: compute("z", [n], lambda i: reduce([m], lambda j: x[2 * i] * y[j], "sum")), [2 * n + 1], [m]
    )
    compiled = graph_ops.compile_task(task, target)
    for size, other in ((7, 3), (41, 100), (5, 0), (1, 2)):
        x, y = random_array(size), random_array(other)
        assert_same(compiled(x, y), x[:-1:2] * y.sum(), looseness=10)
    with pytest.raises(ValueError, match=r"input 'x0' has shape \(6,\), but the task takes \(7,\), with"):
        compiled(random_array(6), y)


def test_every_kind_of_array_and_out():
    case = FAST["two results"]
    compiled, (x,) = graph_ops.compile_task(case.task(), "cpu"), case.arrays()
    expected = case.expected(x)
    for convert, kind in (
        (torch.from_numpy, torch.Tensor),
        (hidet.asarray, hidet.Tensor),
        (np.asfortranarray, np.ndarray),
    ):
        results = compiled(convert(x))
        assert all(isinstance(result, kind) for result in results)
        assert_same([result if kind is np.ndarray else result.numpy() for result in results], expected)
    out = tuple(map(np.zeros_like, expected))
    compiled(x, out=out)
    assert_same(out, expected)


def test_bad_calls_name_the_input():
    compiled = graph_ops.compile_task(FAST["dilated"].task(symbolic=True), "cpu")
    for arrays, message in (
        ([], "takes the inputs"),
        ([random_array((3, 9, 9), "float64")], "'x0' has type float64"),
        ([random_array((9, 9))], "takes 3 axes"),
        ([random_array((3, 2, 2))], r"would have shape \(3, -2, -2\)"),
        ([[1.0]], "an input is a list"),
    ):
        with pytest.raises(graph_ops.GraphOpsError, match=message):
            compiled(*arrays)
    with pytest.raises(TypeError, match="task is a str"):
        graph_ops.compile_task("max")


@pytest.mark.parametrize(
    ("define", "named"),
    [
        (lambda x: compute("y", [4], lambda i: prim.cuda.shfl_sync(0, x[i], 0)), "shfl"),
        (lambda x: compute("y", [4], lambda i: hidet.ir.expr.deref(~x[i])), "Dereference"),
        (lambda x: compute("y", [4], lambda i: x[x[i]]), "must be an integer"),
        (lambda x: compute("y", [4], lambda i: hidet.ir.expr.cast(x[i], "complex64")), "complex64"),
        (lambda x: compute("y", [symbol_var("length")], lambda i: x[0]), "'length'"),
    ],
)
def test_what_cannot_be_lowered_is_named(define, named):
    with pytest.raises(graph_ops.GraphOpsError, match=f"task 'case'.*{named}"):
        graph_ops.compile_task(task_of(define, [4]), "cpu")


def test_a_read_outside_a_tensor_is_an_error(target):
    compiled = graph_ops.compile_task(task_of(lambda x: pooled(x, "max", 3, 1, 1, plain(x)), [1, 4, 4]), target)
    with pytest.raises(graph_ops.GraphOpsError, match=r"'x0' is read at (-1|4) on axis [12], of size 4"):
        compiled(random_array((1, 4, 4)))
    assert compiled.rules == ["general"]


def test_names_stay_out_of_the_source(target):
    x = tensor_input("*/ int; #", "float32", [symbol_var("while")])
    task = Task("main", [x], [compute("return", [], lambda: reduce(x.shape, lambda i: x[i], "max"))])
    assert graph_ops.compile_task(task, target)(np.float32([1, 5, 2])) == 5


def test_cuda_source_needs_no_gpu():
    assert "__global__" in graph_ops.compile_task(FAST["sliding"].task(), "cuda").source


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_functions_on_vectors(dtype, allow_other_bits_on_arm):
    if dtype == "float64":
        allow_other_bits_on_arm()
    names = ("erf", "tanh", "expm1", "floor", "ceil", "round", "trunc", "sqrt")
    sizes = np.concatenate(
        [np.geomspace(1e-30, 80, 2000), np.arange(0, 6, 1 / 64), [2.0**23 + 1, 1e30, np.inf, np.nan]]
    )
    x = np.concatenate([sizes, -sizes]).astype(dtype)
    task = task_of(
        lambda x: tuple(compute(name, x.shape, lambda i, name=name: getattr(prim, name)(x[i])) for name in names),
        x.shape,
        dtype=dtype,
    )
    special = {"erf": scipy.special.erf, "round": lambda x: np.trunc(x) + np.trunc(2 * np.fmod(np.nan_to_num(x), 1))}
    for name, found in zip(names, graph_ops.compile_task(task, "cpu")(x), strict=True):
        with np.errstate(all="ignore"):
            expected = (special.get(name) or getattr(np, name))(x.astype(np.float64)).astype(dtype)
        np.testing.assert_allclose(found, expected, 4 * np.finfo(dtype).eps, err_msg=name)
