"""A call that repeats an earlier one does little, and still notices every change."""

import sys

import arm
import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import graph_ops
from graph_ops import GraphOpsError

pytestmark = pytest.mark.usefixtures("fresh_kernels")
X = torch.rand(2, 3, 6, 6, generator=torch.Generator().manual_seed(0))


def python_functions_of(call):
    names = []
    sys.setprofile(lambda frame, event, _: names.append(frame.f_code.co_name) if event == "call" else None)
    try:
        call()
    finally:
        sys.setprofile(None)
    return names[1:]


def warmed(call):
    call(), call()
    return call


@pytest.mark.parametrize("window", [(3, 2, 1), ([3, 3], (2, 2), [1, 1])])
@arm.observes_the_process
def test_a_warm_layer_runs_eight_python_functions(window):
    assert len(python_functions_of(warmed(lambda: graph_ops.max_pool2d(X, *window)))) <= 8


def test_a_warm_backward_pass_prepares_nothing():
    x, gradient = X.clone().requires_grad_(), torch.rand(2, 3, 3, 3)
    step = warmed(lambda: torch.autograd.grad(graph_ops.max_pool2d(x, 3, 2, 1), x, gradient))
    assert not {"prepared", "execute", "vjp"} & set(python_functions_of(step))
    assert_close(step(), torch.autograd.grad(functional.max_pool2d(x, 3, 2, 1), x, gradient))


def test_another_tensor_is_not_taken_for_the_warm_one():
    warmed(lambda: graph_ops.avg_pool2d(X, 2))
    for x in (X.mT, X.double(), X[:1], X._neg_view(), X.contiguous(memory_format=torch.channels_last)):
        for _ in range(3):
            assert_close(graph_ops.avg_pool2d(x, 2), functional.avg_pool2d(x, 2))
    for size in (0, 100):
        (freed := X.clone()).untyped_storage().resize_(size)
        with pytest.raises(GraphOpsError, match="no memory"):
            graph_ops.avg_pool2d(freed, 2)


def test_an_argument_that_only_equals_the_warm_one_is_checked():
    warmed(lambda: graph_ops.max_pool2d(X, (2, 2), 1))
    for window in (((2.0, 2), 1), ((2, 2), 1.0)):
        with pytest.raises(GraphOpsError):
            graph_ops.max_pool2d(X, *window)


def test_a_warm_call_follows_the_grad_mode_and_autocast():
    x = X.clone().requires_grad_()
    assert warmed(lambda: graph_ops.max_pool2d(x, 2))().requires_grad
    with torch.no_grad():
        assert not graph_ops.max_pool2d(x, 2).requires_grad
    half = X.bfloat16()
    assert warmed(lambda: graph_ops.avg_pool3d(half, 2))().dtype == torch.bfloat16
    with torch.autocast("cpu"):
        assert warmed(lambda: graph_ops.avg_pool3d(half, 2))().dtype == functional.avg_pool3d(half, 2).dtype


def test_a_warm_backward_pass_takes_any_gradient():
    x, dense = X.clone().requires_grad_(), torch.rand(2, 3, 3, 3, requires_grad=True)
    for gradient in (*[dense] * 3, dense.mT, dense[:1].expand(2, 3, 3, 3), dense):
        wanted = torch.autograd.grad(functional.max_pool2d(x, 2), x, gradient)
        for y in (graph_ops.max_pool2d(x, 2), checkpoint(graph_ops.max_pool2d, x, 2, use_reentrant=False)):
            assert_close(torch.autograd.grad(y, x, gradient), wanted)
    assert torch.autograd.grad(graph_ops.max_pool2d(x, 2), x, dense, create_graph=True)[0].requires_grad
