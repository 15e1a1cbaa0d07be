"""A compiled task under PyTorch's transforms, and stored."""

import io
import pickle
import subprocess
import sys

import pytest
import torch
from hidet.ir import Task
from hidet.ir.compute import compute, reduce, scalar_input, tensor_input
from hidet.ir.expr import symbol_var

import graph_ops


class Smoothing(torch.nn.Module):
    def __init__(self):
        super().__init__()
        x, scale = tensor_input("x", "float32", [symbol_var("n"), symbol_var("t")]), scalar_input("scale", "float32")
        y = compute("y", [x.shape[0], x.shape[1] - 2], lambda n, t: scale * reduce([3], lambda k: x[n, t + k], "max"))
        self.task = graph_ops.compile_task(Task("smoothing", [x, scale], [y]))

    def forward(self, x):
        return self.task(x.sin(), 2.0) + 1


def by_pytorch(x):
    return 2 * x.sin().unfold(-1, 3, 1).amax(-1) + 1


def with_gradient(function, shape):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0), requires_grad=True)
    return (y := function(x)), *torch.autograd.grad(y.square().sum(), x)


def test_one_compiled_graph_serves_every_size():
    compiled = torch.compile(Smoothing(), fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(with_gradient(compiled, (3, 9)), with_gradient(by_pytorch, (3, 9)))
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(with_gradient(compiled, (4, 20)), with_gradient(by_pytorch, (4, 20)))


def test_vmap_and_grad():
    x, model = torch.randn(4, 2, 9), Smoothing()
    torch.testing.assert_close(torch.vmap(model, 1, 1)(x), by_pytorch(x))
    found, expected = (torch.vmap(torch.func.grad(lambda x, f=f: f(x).square().sum()))(x) for f in (model, by_pytorch))
    torch.testing.assert_close(found, expected)


@pytest.mark.slow
def test_stored_programs_run_in_a_process_without_hidet(tmp_path):
    x, model, dynamic = torch.randn(2, 9), Smoothing(), torch.export.Dim.DYNAMIC
    torch.export.save(torch.export.export(model, (x,), dynamic_shapes=[(dynamic, dynamic)]), tmp_path / "model.pt2")
    (tmp_path / "task.pickle").write_bytes(pickle.dumps(model.task))
    script = """if True:
        import pickle, sys, torch, graph_ops.nn
        x, task = torch.randn(5, 30), pickle.load(open("task.pickle", "rb"))
        torch.testing.assert_close(task(x, 1.0), x.unfold(1, 3, 1).amax(2))
        torch.testing.assert_close(torch.export.load("model.pt2").module()(x), task(x.sin(), 2.0) + 1)
        assert "hidet" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.filterwarnings("ignore")
def test_a_trace_follows_its_input_and_onnx_export_is_refused():
    x = torch.randn(3, 7)
    torch.testing.assert_close(torch.jit.trace(Smoothing(), torch.ones(2, 9))(x), by_pytorch(x))
    with pytest.raises(ValueError, match="cannot be exported to ONNX"):
        torch.onnx.export(Smoothing(), (x,), io.BytesIO(), dynamo=False)


@pytest.mark.parametrize("text", ["", '[1,"t",[["eval",["1"],[]]],[],[],[]]', '[2,"t",[],[],[],[]]'])
def test_a_damaged_task_is_refused(text):
    Smoothing()(x := torch.ones(1, 3))
    with pytest.raises(ValueError, match="stored task cannot be read"):
        torch.ops.graph_ops.task([x], text, [], "auto")
