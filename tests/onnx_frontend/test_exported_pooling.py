"""Pooling that PyTorch's exporters write with other nodes is taken, and what only resembles it is not."""

import io

import numpy as np
import onnx
import pytest
import timm.layers
import torch
from helpers import (
    assert_same,
    built_runner,
    check_against_runtime,
    parse,
    random_array,
    runtime_ops,
    seeds,
    unoptimised,
)
from torch.nn import functional

import graph_ops
from graph_ops.cli import main
from graph_ops.frontends.onnx.program import Program

pytestmark = pytest.mark.filterwarnings("ignore")


def expanded_mask(h, mask):
    mask = mask.unsqueeze(-1).expand(h.size()).float()
    return (h * mask).sum(1) / mask.sum(1).clamp(min=1e-9)


def attentive(x, weights):
    mean = (x * weights).sum(2)
    return torch.cat([mean, (weights * (x - mean.unsqueeze(2)) ** 2).sum(2).clamp(1e-6).sqrt()], 1)


def _tokens(batch, length):
    return random_array((batch, length, 16)), (random_array((batch, length), seed=1) > -0.5).astype("int64")


def _frames(batch, length):
    return (random_array((batch, 8, length)) + 50,)


def _images(batch, length):
    return (random_array((batch, 8, 10, 11)),)


# Each has its function, its inputs for a batch and a length, and the nodes that may stay with ONNX Runtime.
FORMS = {
    "masked mean": (expanded_mask, _tokens, ()),
    "masked fill": (
        lambda h, m: h.masked_fill(m[..., None] == 0, 0).sum(1) / m.sum(1)[..., None],
        _tokens,
        ("ReduceSum",),
    ),
    "float mask": (lambda h, m: (h * m.float()[:, :, None]).sum(1) / m.float().sum(1, keepdim=True), _tokens, ()),
    "masked maximum": (lambda h, m: h.masked_fill(m[..., None] == 0, -1e9).amax(1), _tokens, ()),
    "mean and deviation": (lambda x: torch.cat([x.mean(2), x.std(2)], 1), _frames, ("ReduceProd",)),
    "separate results": (lambda x: (x.mean(-1), (x.var(-1, unbiased=False) + 1e-7).sqrt()), _frames, ()),
    "attentive": (attentive, lambda n, t: (random_array((n, 8, t)), abs(random_array((n, 8, t), seed=1))), ()),
    "BlurPool": (timm.layers.BlurPool2d(8, 4), _images, ()),
    "LRN": (torch.nn.LocalResponseNorm(4, alpha=0.5), _images, ()),
    "bins": (lambda x: functional.adaptive_avg_pool2d(x, (3, 4)), _images, ()),
    "bins of one length": (lambda x: functional.adaptive_avg_pool2d(x, (4, 2)), _images, ()),
    "unfolded": (lambda x: x.unfold(2, 3, 2).unfold(3, 2, 1).var((-1, -2)), _images, ()),
}
ON_SIZES = {"Shape", "Gather", "Unsqueeze", "Concat", "Reshape", "ConstantOfShape", "Mul", "Equal", "Where", "Squeeze"}


class Wrapped(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arrays):
        return self.function(*arrays)


def _exported(name, dynamo, is_dynamic):
    function, inputs, _ = FORMS[name]
    arrays, names = tuple(map(torch.from_numpy, inputs(2, 9))), ["x", "m"][: len(inputs(2, 9))]
    axes = [
        n for n, (a, b) in enumerate(zip(inputs(2, 9)[0].shape, inputs(3, 7)[0].shape, strict=True)) if a != b
    ] * is_dynamic
    if dynamo:
        sizes = [tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for _ in arrays)]
        return torch.onnx.export(
            Wrapped(function).eval(), arrays, input_names=names, dynamic_shapes=sizes, verbose=False
        ).model_proto
    sizes = {name: {axis: f"size{axis}" for axis in axes} for name in names}
    torch.onnx.export(
        Wrapped(function), arrays, file := io.BytesIO(), input_names=names, dynamic_axes=sizes, dynamo=False
    )
    return onnx.load_from_string(file.getvalue())


@pytest.mark.slow
@pytest.mark.parametrize("is_dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize(
    ("name", "dynamo"),
    [
        (name, dynamo)
        for name in FORMS
        for dynamo in (False, True)
        if dynamo or not name.startswith(("bins", "unfolded"))
    ],
)
@pytest.mark.by_turns("is_dynamic")
def test_exported_forms_become_one_kernel(name, dynamo, is_dynamic):
    model, (_, inputs, others) = _exported(name, dynamo, is_dynamic), FORMS[name]
    feeds = dict(zip("xm", inputs(3, 7) if is_dynamic else inputs(2, 9), strict=False))
    for target in ("cpu", "cuda-sim"):
        program = check_against_runtime(model, feeds, target, looseness=500)
    assert len(program.steps) == 1
    assert set(runtime_ops(program)) <= ON_SIZES | {*others}


MASKED_MEAN = """g (float[N, T, 4] x, float[N, T] m) => (float[N, 4] y) <int64[1] one = {1}, int64[1] two = {2}> {
    u = Unsqueeze(m, two)  p = Mul(x, u)  s = ReduceSum<keepdims = 0>(p, one)  n = ReduceSum(m, one)  y = Div(s, n) }"""


def test_sizes_that_broadcast_at_run_time_get_the_nodes_own_result(tmp_path):
    onnx.save(model := parse(MASKED_MEAN), given := tmp_path / "given.onnx")
    assert len(Program(model).steps) == 1
    assert main(["build", str(given), "--output", str(tmp_path)]) == 0
    for run in (graph_ops.compile_onnx(model, "cpu").run, built_runner(tmp_path)):
        for x, m in (
            ((3, 5), (3, 5)),
            ((3, 5), (1, 5)),
            ((1, 5), (3, 5)),
            ((3, 5), (3, 1)),
            ((0, 5), (0, 5)),
            ((2, 0), (2, 0)),
        ):
            feeds = {"x": random_array((*x, 4)), "m": abs(random_array(m)) + 1}
            assert_same(run(feeds), unoptimised(model)(feeds), 50)


@pytest.mark.parametrize("seed", seeds(24))
def test_random_graphs_of_reductions_that_broadcast(seed):
    """Whatever is taken of such a graph, its results are those of its nodes."""
    random = np.random.default_rng(seed)
    values, lines = {"x": (3, 4, 5), "a": (3, 4, 1), "b": (4, 5), "c": (3, 4, 5)}, []
    axes = [[1], [2], [1, 2], [0], [0, 2]][random.integers(5)]
    for number in range(9):
        name, first, second = (
            f"v{number}",
            *(list(values)[-1 - min(random.geometric(0.4) - 1, len(values) - 1)] for _ in "12"),
        )
        shape, roll = values[first], random.random()
        if roll < 0.4 and len(shape) == 3:
            keeps = int(random.random() < 0.7)
            lines.append(
                f"{name} = Reduce{random.choice(['Sum', 'Mean', 'Max', 'Min'])}<keepdims = {keeps}>({first}, axes)"
            )
            values[name] = np.zeros(shape).sum(tuple(axes), keepdims=bool(keeps)).shape
        elif len(shape) == 3 - len(axes) and roll < 0.7:
            lines.append(f"{name} = Unsqueeze({first}, axes)")
            values[name] = np.expand_dims(np.zeros(shape), tuple(axes)).shape
        elif roll < 0.5 and shape == values[second]:
            lines.append(f"{name} = Concat<axis = -1>({first}, {second})")
            values[name] = (*shape[:-1], 2 * shape[-1])
        elif all(1 in pair or pair[0] == pair[1] for pair in zip(shape[::-1], values[second][::-1], strict=False)):
            lines.append(f"{name} = {random.choice(['Add', 'Sub', 'Mul', 'Max'])}({first}, {second})")
            values[name] = np.broadcast_shapes(shape, values[second])
    declared = [f"float{['N' if seed % 2 and size == 3 else size for size in values[name]]} {name}" for name in "xabc"]
    results = ", ".join(f"float[{', '.join('?' * len(values[name]))}] {name}" for name in list(values)[4:][::-2])
    head = f"g ({', '.join(declared)}) => ({results})".replace("'", "")
    model = parse(f"{head} <int64[{len(axes)}] axes = {{{str(axes)[1:-1]}}}> {{ {' '.join(lines)} }}")
    feeds = {name: random_array(values[name], seed=number) for number, name in enumerate("xabc")}
    for found, expected in zip(graph_ops.compile_onnx(model, "cpu").run(feeds), unoptimised(model)(feeds), strict=True):
        assert found.shape == expected.shape
        np.testing.assert_allclose(found, expected, 1e-4, 1e-4)


def _bins(taps="0, 1, 2, 2, 3, 4", divisor=3):
    return f"""g (float[2, 3, 5] x) => (float[2, 3, 2] y) <int64[2, 3] at = {{{taps}}}, int64[1] last = {{3}},
        float n = {{{divisor}}}> {{
        t = Gather<axis = 2>(x, at)  s = ReduceSum<keepdims = 0>(t, last)  y = Div(s, n) }}"""


def _blur(weights="1, 2, 1, 1, 2, 1", bias="0, 0", before="Identity(x)"):
    return f"""g (float[1, 2, 9] x) => (float[1, 2, ?] y) <float[2, 1, 3] w = {{{weights}}}, float[2] b = {{{bias}}}> {{
        z = {before}  y = Conv<group = 2, pads = [1, 1], strides = [2]>(z, w, b) }}"""


@pytest.mark.parametrize(
    ("text", "taken", "reason"),
    [
        (_bins(), "Gather", ""),
        (_bins("0, 1, 2, 1, 3, 4"), "", "not as adaptive bins do"),
        (_bins(divisor=3.01), "", "not as adaptive bins do"),
        (_blur(), "Conv", ""),
        (_blur("1, 2, 1, 1, 2, 2"), "", ""),
        (_blur("1, 0, 1, 1, 0, 1"), "", ""),
        (_blur(bias="0, 1"), "", "a blur with a bias"),
        (_blur(before="Conv<group = 2>(x, w)"), "Conv", "a blur among convolutions"),
    ],
)
def test_near_misses_are_left_and_explained(text, taken, reason, tmp_path, capsys):
    program = check_against_runtime(model := parse(text))
    assert {node.op for step in program.steps for node in step.covers} & {"Gather", "Conv"} == {taken} - {""}
    onnx.save(model, tmp_path / "model.onnx")
    assert main(["explain", str(tmp_path / "model.onnx")]) == 0
    assert reason in capsys.readouterr().out


def test_bins_that_are_right_only_at_small_sizes_are_left():
    text = """g (float[1, 2, T] x) => (float[1, 2, 1] y)
        <int64 zero = {0}, int64 one = {1}, int64 two = {2}, int64 most = {%d}, int64[1] last = {2}> {
        shape = Shape(x)  size = Gather(shape, two)  n = Min(size, most)  at = Range(zero, n, one)
        t = Gather<axis = 2>(x, at)  s = ReduceSum(t, last)  count = Cast<to = 1>(n)  y = Div(s, count) }"""
    for most in (100, 10**6):
        program = check_against_runtime(parse(text % most), {"x": random_array((1, 2, 300))})
        assert "Range" in runtime_ops(program)


@pytest.mark.slow
def test_a_sentence_encoders_last_layer_stays_whole():
    layer = torch.nn.LayerNorm(16)
    torch.nn.init.normal_(layer.bias)
    module = Wrapped(lambda h, mask: expanded_mask(layer(h), mask))
    module.layer, arrays, file = layer, _tokens(2, 9), io.BytesIO()
    torch.onnx.export(
        module, tuple(map(torch.from_numpy, arrays)), file, input_names=["x", "m"], dynamo=False, opset_version=14
    )
    program = check_against_runtime(onnx.load_from_string(file.getvalue()), dict(zip("xm", arrays, strict=True)))
    assert [node.op for node in program.steps[0].covers if "Reduce" in node.op] == ["ReduceSum"] * 2
    assert ["normalisation" in reason for _, reason in program.left_to_runtime()] == [True, True]
