"""Our pools work wherever PyTorch's own do."""

import copy
import itertools

import pytest
import torch
import torchvision
from helpers import ROOT, as_module, needs_hidets_runtime, python, random_array
from hidet.ir import Task
from hidet.ir.compute import compute, tensor_input
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torchvision.models import feature_extraction
from user_reducers import Mixed

import graph_ops
import graph_ops.nn
from graph_ops.definitions.reducers.user import recorded
from graph_ops.definitions.requests import Gradient
from graph_ops.frontends.arrays.arguments import ArrayArguments
from graph_ops.frontends.layer_arguments import PoolArguments
from graph_ops.frontends.pytorch.encoding import encode

pytestmark = pytest.mark.filterwarnings("error::torch.jit.TracerWarning", "error:.*batching rule")
X = torch.from_numpy(random_array((3, 2, 4, 6), "float64"))
SAMPLES = torch.tensor([[[0.1, 0.9], [0.6, 0.3]]], dtype=torch.float64)
CALLS = {
    "max": lambda F, x: F.max_pool2d(x, 3, 2, 1),
    "avg": lambda F, x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
    "lp": lambda F, x: F.lp_pool2d(x, 2, 2),
    "adaptive max": lambda F, x: F.adaptive_max_pool2d(x, (3, 4)),
    "adaptive avg": lambda F, x: F.adaptive_avg_pool2d(x, (3, 4)),
    "unpool": lambda F, x: F.max_unpool2d(
        (p := F.max_pool2d(x, 2, return_indices=True))[0], p[1], 2, output_size=x.shape[-2:]
    ),
    "fractional": lambda F, x: F.fractional_max_pool2d(x, 2, (2, 3), _random_samples=SAMPLES.to(x).expand(3, 2, 2)),
}


def swapped(model):
    graph_ops.nn.replace_pooling(model := copy.deepcopy(model))
    return model


@pytest.mark.parametrize("name", CALLS)
def test_transforms_match_the_same_map_as_a_matrix_or_in_pytorch(name):
    def ours(x):
        return CALLS[name](graph_ops, x).pow(3).sum()

    def theirs(x):
        return CALLS[name](functional, x).pow(3).sum()

    gradients = torch.stack([torch.autograd.functional.jacobian(theirs, x) for x in X])
    assert_close(torch.vmap(torch.func.grad(ours))(X), gradients)
    assert_close(torch.vmap(torch.func.grad(ours), 2)(X.movedim(0, 1)[None]), gradients[:, None])
    assert_close(torch.func.jvp(ours, (X,), (X.cos(),))[1], (gradients * X.cos()).sum())
    hessian = torch.autograd.functional.hessian(theirs, X[0])
    for outer, inner in itertools.product((torch.func.jacfwd, torch.func.jacrev), repeat=2):
        assert_close(outer(inner(ours))(X[0]), hessian)


def fused_call(x):
    class Module(torch.nn.Module):
        def forward(self, x):
            return graph_ops.fuse(lambda x: x - graph_ops.rolling(x * x, "mean", 3, axes=-1))(x)

    (node,) = (n for n in torch.export.export(Module(), (x,)).graph.nodes if "graph_ops" in str(n.target))
    return [x], *(list(each) if isinstance(each, list) else each for each in node.args[1:])


def squares(shape):
    x = tensor_input("x", "float64", list(shape))
    return graph_ops.compile_task(Task("squares", [x], [compute("y", x.shape, lambda *at: x[at] * x[at])]))


def operators_and_arguments():
    x, indices = X.clone().requires_grad_(), functional.max_pool2d(X, 2, return_indices=True)[1]
    y, p = functional.lp_pool2d(X, 2, 2).requires_grad_(), torch.rand(3, 2, dtype=X.dtype, requires_grad=True)

    def settings(kind, index_dtype="", adaptive=False):
        window = ([2, 3], [], [], []) if adaptive else ([2, 2], [2, 2], [0] * 4, [1, 1])
        return kind, *window, False, False, None, 2.0 if kind == "lp" else None, False, index_dtype, None, False

    text, last = recorded(Mixed(p), "float64")[0], X.contiguous(memory_format=torch.channels_last).requires_grad_()
    user, layer = settings(text), PoolArguments("", 2, False, 2, argument=text).request([last, p[0]])
    mirrored = ArrayArguments(False, "std", 3, (0, 2), "mirror").request([x])
    backward = mirrored._replace(gradient=Gradient((True,), "int64", ("float64",), tuple(x.shape)), recomputes=True)
    return [
        ("pooling", ([last, p[0].detach().requires_grad_()], *encode(layer), None, False)),
        ("pooling", ([x], *encode(mirrored), None, False)),
        ("pooling", ([x.detach().cos().requires_grad_(), x], *encode(backward), None, False)),
        *(("pool", (x, *settings(*kind))) for kind in (("max", "int64"), ("max",), ("avg",), ("lp",))),
        ("adaptive_pool", (x, *settings("avg", adaptive=True))),
        ("pool_backward", (y, indices, None, x.shape, *settings("max", "int64"))),
        ("pool_backward", (y.detach() + 1, y, x, x.shape, *settings("lp"))),
        ("adaptive_pool_backward", (y, None, None, x.shape, *settings("avg", adaptive=True))),
        ("unpool", (y, indices, [4, 6], False, None)),
        ("take", (x, indices, [2, 3], False, None)),
        ("fractional_pool", (x, SAMPLES.expand(3, 2, 2), [2, 2], [2, 3], None)),
        ("fractional_pool_backward", (y, indices, x.shape, [2, 2], None)),
        ("fused", fused_call(x)),
        ("task", ([x], squares(x.shape).text, [], "auto")),
        ("reduce", (x, [p], *user)),
        ("reduce_backward", (y, x, [p], [True, True], *user)),
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "arguments"), operators_and_arguments(), ids=lambda v: v if isinstance(v, str) else ""
)
def test_opcheck(name, arguments):
    assert set(torch.library.opcheck(getattr(torch.ops.graph_ops, name).default, arguments).values()) == {"SUCCESS"}


def test_every_operator_is_opchecked():
    registered = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("graph_ops::")}
    assert registered == {f"graph_ops::{name}" for name, _ in operators_and_arguments()}


@pytest.mark.slow
def test_resnet_traces_and_keeps_its_node_names():
    model, x = torchvision.models.resnet18().eval(), torch.randn(1, 3, 32, 32)
    ours = swapped(model)
    assert_close(torch.jit.trace(ours, x)(x), model(x))
    assert feature_extraction.get_graph_node_names(ours) == feature_extraction.get_graph_node_names(model)
    assert_close(*(feature_extraction.create_feature_extractor(each, ["maxpool"])(x) for each in (ours, model)))
    assert graph_ops.nn.restore_pooling(ours).replaced == ["maxpool", "avgpool"]
    assert type(ours.maxpool) is nn.MaxPool2d


SIZED = {
    "kernel": lambda F, x: F.avg_pool2d(x, x.size()[2:]),
    "stride and padding": lambda F, x: F.max_pool2d(x, (x.size(2) // 2, 3), (x.size(2) // 4, 1), (x.size(2) // 4, 0)),
    "output size": lambda F, x: F.adaptive_avg_pool2d(x, (x.shape[2] // 2, 3)),
    "unpool": CALLS["unpool"],
}


@pytest.mark.slow
@pytest.mark.parametrize("way", ["trace", "fx", "compile", "export"])
@pytest.mark.parametrize("name", SIZED)
def test_sizes_taken_from_a_shape_follow_the_input(name, way):
    module, other = as_module(lambda x: SIZED[name](graph_ops, x)), torch.randn(3, 2, 9, 6, dtype=X.dtype)
    if way == "export":
        captured = torch.export.export(module, (other,), dynamic_shapes=({2: torch.export.Dim.AUTO},)).module()
    elif way == "compile":
        captured = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    else:
        captured = torch.jit.trace(module, X) if way == "trace" else torch.fx.symbolic_trace(module)
    torch.compiler.reset()
    # PyTorch's export fixes a kernel's size, as ours does.
    for x in (other, X.repeat(1, 1, 3, 1))[: 1 if way == "export" and name != "output size" else 2]:
        assert_close(captured(x), SIZED[name](functional, x))


def test_other_kinds_of_tensor_go_to_pytorch():
    model = nn.Sequential(nn.MaxPool2d(2), nn.AvgPool2d(1), nn.AdaptiveAvgPool2d(1))
    for x in (torch.quantize_per_tensor(X.float(), 0.1, 9, torch.quint8), X.float().to_mkldnn()):
        with graph_ops.nn.redirect_functional():
            results = [model(x), swapped(model)(x)]
        results += [swapped(model)(x), model(x)]
        assert len({str((y.dequantize() if y.is_quantized else y.to_dense()).tolist()) for y in results}) == 1
    assert_close(torch.jit.script(swapped(model))(X), model(X))


@pytest.mark.slow
@pytest.mark.parametrize("name", [*CALLS, "max 3d", "avg 3d", "adaptive 3d", "global", "max 1d", "avg 1d"])
def test_output_layouts(name):
    call = (
        CALLS.get(name)
        or {
            "max 3d": lambda F, x: F.max_pool3d(x, 2),
            "avg 3d": lambda F, x: F.avg_pool3d(x, 2),
            "adaptive 3d": lambda F, x: F.adaptive_avg_pool3d(x, 2),
            "max 1d": lambda F, x: F.max_pool1d(x, 2),
            "avg 1d": lambda F, x: F.avg_pool1d(x, 2),
            "global": lambda F, x: F.adaptive_avg_pool2d(x, 1),
        }[name]
    )
    shape = (3, 4, 4, 6, 4)[: 4 + ("3d" in name) - ("1d" in name)]
    for order in list(itertools.permutations(range(len(shape))))[:: 1 + 2 * ("3d" in name)]:
        x = torch.randn([shape[axis] for axis in order]).permute([order.index(axis) for axis in range(len(shape))])
        for view in (x[:, ::2], x[:, :2].clone(), x[:1, :2]):
            assert_close(call(graph_ops, view), call(functional, view), check_stride=name != "global" and len(view) > 1)


def test_errors_tensor_arguments_and_autocast():
    with pytest.raises(RuntimeError, match="no window fits"):
        graph_ops.max_pool2d(X, 9)
    p, size = torch.tensor(2.5, requires_grad=True), torch.tensor(2)
    for _ in range(2):
        libraries = (graph_ops, size), (functional, int(size))  # older versions of PyTorch take no tensor there
        results = [F.lp_pool2d(X.abs(), p, 2) + F.avg_pool2d(X, given).sum() for F, given in libraries]
        assert_close(*((y, torch.autograd.grad(y.sum(), p)) for y in results))
        size += 1
    with torch.autocast("cpu"):
        for call in (lambda F, x: F.max_pool3d(x, 2, return_indices=True), CALLS["fractional"], CALLS["unpool"]):
            assert_close(call(graph_ops, X.bfloat16()), call(functional, X.bfloat16()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("shape", "kernel", "size"), [((2, 3, 200, 31), 3, (131, 29)), ((2, 9, 12, 7), (2, 3, 1), (7, 1, 4))]
)
def test_fractional_pooling_with_pytorchs_seed(shape, kernel, size, dtype, target):
    x, results = torch.from_numpy(random_array(shape)).to(dtype).requires_grad_(), []
    for library, more in ((graph_ops, {"target": target}), (functional, {})):
        torch.manual_seed(1)
        y, indices = getattr(library, f"fractional_max_pool{len(size)}d")(x, kernel, size, return_indices=True, **more)
        results.append((y, indices, torch.autograd.grad(y, x, torch.ones_like(y))))
    assert_close(*results, rtol=0, atol=0)


def test_fractional_modules_ratios_and_arrays():
    module = nn.FractionalMaxPool2d(2, output_ratio=0.5, return_indices=True, _random_samples=SAMPLES)
    assert_close(swapped(module)(X[0]), expected := module(X[0]))
    with graph_ops.nn.redirect_functional():
        assert_close(module(X[0]), expected)
    assert_close(
        graph_ops.fractional_max_pool2d(X[0].numpy(), 2, None, 0.5, False, SAMPLES.numpy()), expected[0].numpy()
    )
    with pytest.raises(ValueError, match=r"output_size is \[4, 4\]"):
        graph_ops.fractional_max_pool2d(X, 2, 4)


@pytest.mark.slow
@needs_hidets_runtime
def test_hidets_backend(tmp_path, monkeypatch):
    import hidet

    # On its first run it times each kernel, and asks for a CUDA stream even on the CPU.
    monkeypatch.setattr(hidet.runtime.CompiledFunction, "profile", lambda *_, **__: [1.0])
    hidet.option.cache_dir(str(tmp_path))
    graph_ops.register_with_hidet()
    model = nn.Sequential(nn.MaxPool2d(3, 1, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(3))
    with torch.no_grad():
        assert_close(torch.compile(swapped(model), backend="hidet", fullgraph=True)(X.float()), model(X.float()))


@pytest.mark.slow
def test_a_saved_program_loads_after_importing_graph_ops():
    python(
        "-c", "import sys, torch, graph_ops; torch.export.load(sys.argv[1])", ROOT / "tests/data/format1/exported.pt2"
    )
