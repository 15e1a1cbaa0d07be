import contextlib
import random

import numpy as np
import onnx
import pytest
from helpers import parse, random_array
from onnx import helper

import graph_ops
from graph_ops.frontends.onnx.program import Program
from graph_ops.testing.models import node_model

X = random_array((1, 2, 6, 6))


@pytest.mark.parametrize(
    ("op", "attributes", "opset", "message"),
    [
        ("MaxPool", {"kernel_shape": [0, 2]}, 22, r"kernel_shape is \[0, 2\]"),
        ("MaxPool", {"strides": [1, -1]}, 22, r"strides is \[1, -1\]"),
        ("MaxPool", {"dilations": [0, 1]}, 22, "dilations is"),
        ("MaxPool", {"pads": [1, 1]}, 22, r"pads is \[1, 1\]; it must have 4 values"),
        ("MaxPool", {"pads": [1] * 4, "auto_pad": "VALID"}, 22, "give only one"),
        ("MaxPool", {"auto_pad": "SAME"}, 22, "auto_pad is 'SAME'"),
        ("MaxPool", {"kernel_shape": [7, 7]}, 22, "no window fits"),
        ("MaxPool", {"kernel_shape": [2]}, 22, "spatial axes must number 1"),
        ("MaxPool", {"kernel_shape": [1] * 9}, 22, "9 spatial axes"),
        ("MaxPool", {"kernel_shape": [2.0, 2.0]}, 22, "kernel_shape must be of type INTS"),
        ("MaxPool", {"kernel_shape": None}, 22, "kernel_shape is missing"),
        ("MaxPool", {"pads": [2**30] * 4}, 22, "over the limit"),
        ("MaxPool", {"storage_order": 2}, 22, "storage_order is 2"),
        ("MaxPool", {"count_include_pad": 1}, 22, "no attribute named 'count_include_pad'"),
        ("AveragePool", {"dilations": [2, 2]}, 18, "dilations needs opset 19"),
        ("LpPool", {"p": 0}, 22, "p is 0"),
        ("GlobalMaxPool", {}, 22, "no attribute named 'kernel_shape'"),
    ],
)
def test_bad_attributes_name_the_node_and_the_value(op, attributes, opset, message):
    with pytest.raises(ValueError, match=f"{op} node 'y0': .*{message}"):
        graph_ops.compile_onnx(node_model(op, {"kernel_shape": [2, 2]} | attributes, [X], opset=opset))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x": X}, "no input 'x'; its inputs are"),
        ({}, "'x0' is missing"),
        ({"x0": X.astype(np.float64)}, "has type float64"),
        ({"x0": X[0]}, r"has shape \(2, 6, 6\)"),
        ({"x0": [1.0]}, "is a list"),
        ([X], "pass a dict"),
    ],
)
def test_bad_inputs(inputs, message):
    with pytest.raises(graph_ops.GraphOpsError, match=message):
        graph_ops.compile_onnx(node_model("GlobalMaxPool", {}, [X])).run(inputs)


@pytest.mark.parametrize(
    ("op", "attributes", "more", "message"),
    [
        ("MaxUnpool", {"kernel_shape": [1, 1]}, [np.full(X.shape, 72)], "indices holds 72"),
        ("MaxUnpool", {"kernel_shape": [1, 1]}, [np.zeros((1, 2, 3), np.int64)], "indices has shape"),
        ("MaxUnpool", {"kernel_shape": [1, 1]}, [np.zeros(X.shape, np.int64), np.int64([1, 2, 2**30, 2**30])], "limit"),
        (
            "MaxRoiPool",
            {"pooled_shape": [1, 1]},
            [np.float32([[1, 0, 0, 1, 1]])],
            "batch index of box 0 is out of range",
        ),
    ],
)
def test_bad_indices_and_boxes(op, attributes, more, message):
    with pytest.raises(ValueError, match=f"{op} node .*{message}"):
        graph_ops.onnx_backend.run_model(node_model(op, attributes, [X, *more]), [X, *more])


@pytest.mark.parametrize(
    ("body", "message"),
    [("y = Add(x, z)  z = Sin(y)", "cycle"), ("y = Sin(q)", "'q' is used"), ("y = Sin(x)  y = Cos(x)", "twice")],
)
def test_broken_graphs(body, message):
    with pytest.raises(ValueError, match=message):
        graph_ops.compile_onnx(parse(f"g (float[1] x) => (y) {{ {body} }}"))


@pytest.mark.parametrize(
    ("shape", "body", "message"),
    [
        ("1, 2", "y = GlobalMaxPool(x)", r"GlobalMaxPool node 'y': the input has shape \(1, 2\)"),
        ("1, 2", "a = GlobalAveragePool(x)  y = Sub(x, a)", r"node 'a': .*the input has shape \(1, 2\)"),
        ("4", "a = Abs(x)  b = GlobalMaxPool(a)  y = Neg(b)", r"node 'b': .*the input has shape \(4,\)"),
        ("1, 2, 4", "a = Pad<mode = [1]>(x, p)  y = MaxPool<kernel_shape = [2]>(a)", "'a': the attribute mode must be"),
        ("1, 2, 4", "y = ReduceMean<keepdims = 0.5>(x)", "ReduceMean node 'y': the attribute keepdims must be of"),
    ],
)
def test_malformed_nodes_are_named(shape, body, message):
    with pytest.raises(ValueError, match=message):
        graph_ops.compile_onnx(parse(f"g (float[{shape}] x) => (y) <int64[6] p = {{0, 0, 1, 0, 0, 1}}> {{ {body} }}"))


@pytest.mark.parametrize(
    "options", [{"threads": 0}, {"threads": "2"}, {"placement": "best"}, {"providers": ["Abacus"]}, {"target": "gpu"}]
)
def test_bad_options(options):
    with pytest.raises(graph_ops.GraphOpsError, match=f"{next(iter(options))} is"):
        graph_ops.compile_onnx(node_model("GlobalMaxPool", {}, [X]), **options)


SEED_MODEL = """g (float[1, 2, 6, 6] x, int64[1, 2, 6, 6] j, float[1, 5] r, float[1, 4] q, int64[1] n)
    => (y, i, u, v, w)
    <int64[8] p = {0, 0, 1, 1, 0, 0, 1, 1}, int64[2] axes = {2, 3}, float h = {0.5}> {
    a = Pad(x, p)  b = AveragePool<kernel_shape = [3, 3], strides = [1, 1]>(a)  c = Sub(b, x)  k = Clip(c, h)
    d, i = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], storage_order = 1>(k)  e = Concat<axis = 1>(d, k)
    t = Transpose<perm = [0, 3, 1, 2]>(e)  l = LpPool<kernel_shape = [2, 2], p = 2>(t)  y = ReduceMean(l, axes)
    u = MaxUnpool<kernel_shape = [2, 2]>(x, j)  v = MaxRoiPool<pooled_shape = [2, 2], spatial_scale = 1.0>(x, r)
    m = LRN<size = 3>(x)  w = RoiAlign<output_height = 2, output_width = 2>(m, q, n) }"""
NAMES = ["kernel_shape", "strides", "pads", "dilations", "ceil_mode", "auto_pad", "p", "perm", "axis", "min"]
NAMES += ["size", "beta", "mode", "output_height", "sampling_ratio", "spatial_scale"]
NUMBERS = [0, 1, 2, 3, -1, 7, 2**31 - 1, 2**31, 2**62, -(2**63)]


def mutated(seed):
    rng, model = random.Random(seed), parse(SEED_MODEL)
    for _ in range(rng.randint(1, 3)):
        node, kind = rng.choice(model.graph.node), rng.randrange(8)
        if kind < 3:
            name = rng.choice(NAMES)
            value = rng.choice(
                [rng.choices(NUMBERS, k=rng.choice([1, 2, 2, 4])), rng.choice(NUMBERS), 1.5, "SAME_LOWER", b"\xff"]
            )
            kept = [attribute for attribute in node.attribute if attribute.name != name]
            node.ClearField("attribute")
            node.attribute.extend([*kept, helper.make_attribute(name, value)])
        elif kind == 3:
            node.op_type = rng.choice(
                [
                    "MaxPool",
                    "GlobalLpPool",
                    "MaxUnpool",
                    "Pad",
                    "ReduceMax",
                    "Where",
                    "Concat",
                    "Clip",
                    "LRN",
                    "RoiAlign",
                ]
            )
        elif kind == 4:
            node.input[:] = rng.choices(["x", "j", "r", "q", "n", "p", "h", "a", ""], k=rng.randrange(4))
        elif kind == 5:
            rng.choice(rng.choice(model.graph.input).type.tensor_type.shape.dim).dim_value = rng.choice(NUMBERS)
        elif kind == 6:
            model.opset_import[0].version = rng.randrange(25)
        else:
            data = bytearray(model.SerializeToString())
            data[rng.randrange(len(data))] = rng.randrange(256)
            with contextlib.suppress(Exception):
                changed = onnx.load_from_string(bytes(data))
                return changed
    return model


@pytest.mark.slow
def test_mutated_models_are_planned_or_refused_clearly():
    planned = 0
    for seed in range(1500):
        with contextlib.suppress(graph_ops.GraphOpsError):
            planned += bool(Program(mutated(seed), random.Random(seed).choice(["ours", "fastest"])).schedules)
    assert 100 < planned < 1400
