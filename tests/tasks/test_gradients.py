"""A compiled task gives torch tensors their gradients."""

import hidet
import pytest
import torch
from helpers import random_array
from hidet.ir import Task
from hidet.ir.compute import compute, reduce, tensor_input
from hidet.ir.expr import if_then_else, symbol_var
from hidet.ir.primitives import math as functions
from torch.nn import functional
from torch.testing import assert_close

import graph_ops

slow = pytest.mark.slow


def tensors(*shapes):
    return [torch.from_numpy(random_array(shape, "float64", n)).requires_grad_() for n, shape in enumerate(shapes)]


def own_task(operator, *shapes):
    return operator(*(hidet.symbol(shape, "float64") for shape in shapes)).op.task


def depthwise():
    x, w = tensor_input("x", "float64", [3, symbol_var("n")]), tensor_input("w", "float64", [3, 4])

    def output(c, o):
        return functions.tanh(reduce([4], lambda t: x.read([c, 2 * o + t - 1]) * w[c, t], "sum"))

    return Task("depthwise", [x, w], [compute("y", [3, (x.shape[1] - 2) // 2 + 1], output)])


def opening():
    """Two windows in turn, with clamped indices, and a second result."""
    x = tensor_input("x", "float64", [2, 9])

    def window(source, kind):
        return lambda r, o: reduce([3], lambda t: source[r, functions.min(functions.max(o + t - 1, 0), 8)], kind)

    low = compute("low", [2, 9], window(x, "min"))
    return Task("opening", [x], [compute("y", [2, 9], window(low, "max")), compute("p", [2, 9], window(x, "prod"))])


def opening_by_torch(x):
    def taps(x):
        return functional.pad(x, (1, 1), "replicate").unfold(1, 3, 1)

    return taps(taps(x).min(-1).values).max(-1).values, taps(x).prod(-1)


def softmax():
    x = tensor_input("x", "float64", [3, 20])
    peak = compute("peak", [3], lambda r: reduce([20], lambda c: x[r, c], "max"))
    raised = compute("raised", x.shape, lambda r, c: functions.exp(x[r, c] - peak[r]))
    total = compute("total", [3], lambda r: reduce([20], lambda c: raised[r, c], "sum"))
    return Task("softmax", [x], [compute("y", x.shape, lambda r, c: raised[r, c] / total[r])])


def differences():
    x = tensor_input("x", "float64", [4, 6])
    change = compute("change", [6, 4], lambda c, r: if_then_else(c > 0, x[r, c] - x[r, c - 1], x[3 - r, 0] * x[r, 5]))
    return Task("differences", [x], [compute("flat", [24], lambda n: change[n // 4, n % 4])])


IMAGE = (2, 3, 7, 9)
CASES = {
    "max pool": (
        lambda: own_task(lambda x: hidet.ops.max_pool2d(x, 3, 2, 1), IMAGE),
        [IMAGE],
        lambda x: functional.max_pool2d(x, 3, 2, 1),
    ),
    "average": (
        lambda: own_task(lambda x: hidet.ops.avg_pool2d(x, 3, 1, 1), IMAGE),
        [IMAGE],
        lambda x: functional.avg_pool2d(x, 3, 1, 1),
    ),
    "bins": (
        lambda: own_task(lambda x: hidet.ops.adaptive_avg_pool2d(x, (3, 4)), IMAGE),
        [IMAGE],
        lambda x: functional.adaptive_avg_pool2d(x, (3, 4)),
    ),
    "softmax": (softmax, [(3, 20)], lambda x: x.softmax(1)),
    "broadcast": (lambda: own_task(hidet.ops.divide, IMAGE, (3, 1, 9)), [IMAGE, (3, 1, 9)], torch.div),
    "depthwise": (
        depthwise,
        [(3, 12), (3, 4)],
        lambda x, w: functional.conv1d(x, w[:, None], None, 2, 1, groups=3).tanh(),
    ),
    "opening": (opening, [(2, 9)], opening_by_torch),
    "differences": (differences, [(4, 6)], lambda x: torch.cat([x.flip(0)[:, :1] * x[:, 5:], x.diff()], 1).T.flatten()),
}


def gradients(results, inputs):
    results = results if isinstance(results, tuple) else (results,)
    return torch.autograd.grad(results, inputs, [y.detach().cos() for y in results])


@pytest.mark.parametrize("name", CASES)
@pytest.mark.by_turns("target")
def test_against_pytorch(name, target):
    task, shapes, expected = CASES[name]
    compiled, inputs = graph_ops.compile_task(task(), target), tensors(*shapes)
    assert_close(compiled(*inputs), expected(*inputs))
    assert_close(gradients(compiled(*inputs), inputs), gradients(expected(*inputs), inputs))


@slow
def test_the_slope_of_every_function():
    names = "sqrt exp expm1 log log2 log10 log1p erf sin cos tan asin acos atan sinh cosh tanh asinh atanh abs"
    x = tensor_input("x", "float64", [5])
    results = [compute(name, [5], lambda n, name=name: getattr(functions, name)(x[n])) for name in names.split()]
    results.append(compute("others", [5], lambda n: functions.pow(x[n], x[4 - n]) + functions.acosh(x[n] + 1)))
    compiled = graph_ops.compile_task(Task("functions", [x], results), "cpu")
    assert torch.autograd.gradcheck(compiled, torch.linspace(0.1, 0.9, 5, dtype=torch.float64).requires_grad_())


def test_any_other_stage_is_named():
    a, b = (tensor_input(name, "float64", [4, 4]) for name in "ab")
    product = compute("product", [4, 4], lambda i, j: reduce([4], lambda k: a[i, k] * b[k, j], "sum"))
    compiled = graph_ops.compile_task(
        Task("t", [a, b], [compute("y", [4, 4], lambda i, j: product[i, j] + 1.0)]), "cpu"
    )
    with pytest.raises(ValueError, match=r"task 't'.* the stage 'product' is neither a window nor elementwise"):
        compiled(*tensors((4, 4), (4, 4)))
