"""A model means to us what it means to ONNX Runtime."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from helpers import assert_same, check_against_runtime, parse, random_array, unoptimised
from onnx import helper, numpy_helper

import graph_ops
from graph_ops.frontends.onnx.program import Program
from graph_ops.testing.interpreter import Interpreter

FUNCTION = """<domain: "local", opset_import: ["" : 22]>
    f <s: ints = [2]> (a) => (b) { b = MaxPool<kernel_shape = [2], strides: ints = @s>(a) }"""


@pytest.mark.parametrize(("call", "outputs"), [("local.f(x)", 3), ("local.f<s = [3]>(x)", 2)])
@pytest.mark.parametrize("imports_default", [True, False])
def test_a_functions_defaults_and_opsets(call, outputs, imports_default):
    model, inputs = parse(f"g (float[1, 1, 7] x) => (y) {{ y = {call} }}\n{FUNCTION}"), {"x": random_array((1, 1, 7))}
    del model.opset_import[: not imports_default]
    assert len(check_against_runtime(model, inputs).steps) == 1
    assert Interpreter(model).run(inputs)[0].shape == (1, 1, outputs)


@pytest.mark.parametrize("narrow", ["FLOAT8E4M3FN", "FLOAT8E5M2", "INT4", "UINT4", "INT8"])
def test_narrow_types_beside_a_pool(narrow):
    model = parse(
        f"""g (float[1, 1, 5] x) => (y) <float s = {{0.5}}> {{
        q = QuantizeLinear<output_dtype = {getattr(onnx.TensorProto, narrow)}>(x, s)  d = DequantizeLinear(q, s)
        p = MaxPool<kernel_shape = [1]>(d)  y = Concat<axis = 1>(d, p) }}""",
        21,
    )
    inputs = {"x": np.ones((1, 1, 5), np.float32)}
    for outputs in (graph_ops.compile_onnx(model, "cpu").run(inputs), Interpreter(model).run(inputs)):
        assert_same(outputs, np.ones((1, 2, 5), np.float32), looseness=0)


def test_bfloat16_crosses_into_and_out_of_a_session():
    model = parse(
        "g (bfloat16[1, 2, 4] x) => (y) { a = Transpose<perm = [0, 2, 1]>(x)  b = GlobalMaxPool(a)  y = Flatten(b) }"
    )
    x = random_array((1, 2, 4), "bfloat16")
    assert_same(graph_ops.compile_onnx(model, "cpu").run({"x": x}), x.max(axis=1), looseness=0)


@pytest.mark.parametrize("batches", [(4, 1), (1, 4)])
@pytest.mark.parametrize("operand", ["c = Identity(b)", "s = Shape(b)  c = ConstantOfShape(s)"])
def test_sizes_of_one_name_may_still_broadcast(batches, operand):
    model = parse(f"""g (float[N, 3, 6, 6] x, float[N, 3, 6, 6] b) => (y) {{ {operand}
        p = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(x)  y = Sub(p, c) }}""")
    check_against_runtime(model, {name: random_array((n, 3, 6, 6)) for name, n in zip("xb", batches, strict=True)})


@pytest.mark.parametrize("size", ["0, 3", "H, W"])
@pytest.mark.parametrize(
    "body",
    [
        "p = Pad(x, pads)  y = AveragePool<kernel_shape = [2, 2]>(p)",
        "y = ReduceMax(x, axes)",
        "y = ReduceMean(x, axes)",
    ],
)
def test_fusion_takes_the_empty_axes_that_the_nodes_take(size, body, target):
    constants = "int64[8] pads = {0, 0, 1, 1, 0, 0, 1, 1}, int64[2] axes = {2, 3}"
    model = parse(f"g (float[1, 2, {size}] x) => (y) <{constants}> {{ {body} }}")
    for shape in ((0, 3), (3, 0), (0, 0))[: 1 if size == "0, 3" else 3]:
        inputs = {"x": random_array((1, 2, *shape))}
        assert_same(graph_ops.compile_onnx(model, target).run(inputs), unoptimised(model)(inputs))


@pytest.mark.parametrize("dtype", ["float", "double", "float16"])
@pytest.mark.parametrize("clip", ["Clip(p, z)", "Clip(p, , z)", "Clip(p)"])
def test_clip_without_a_bound(clip, dtype, target):
    model = parse(
        f"g ({dtype}[1, 1, 2] x) => (y) <{dtype} z = {{0}}> {{ p = MaxPool<kernel_shape = [1]>(x)  y = {clip} }}"
    )
    x = np.array([[[np.inf, -np.inf]]], dtype.replace("float", "float32") if dtype == "float" else dtype)
    compiled, largest = graph_ops.compile_onnx(model, target), ml_dtypes.finfo(x.dtype).max
    assert not Program(model).runtime_nodes
    assert compiled.run({"x": x})[0].ravel().tolist() == [
        largest * (", ," not in clip),
        -largest * (clip != "Clip(p, z)"),
    ]


@pytest.mark.parametrize("name", ["strides", "pads", "dilations"])
def test_an_empty_list_is_refused_by_name(name):
    model = parse("g (float[1, 1, 4, 4] x) => (y) { y = AveragePool<kernel_shape = [2, 2]>(x) }")
    model.graph.node[0].attribute.append(helper.make_attribute(name, [], attr_type=onnx.AttributeProto.INTS))
    with pytest.raises(ValueError, match=rf"{name} is \[\]"):
        graph_ops.compile_onnx(model)


def test_a_short_kernel_shape_is_named():
    with pytest.raises(ValueError, match="kernel_shape has 1"):
        graph_ops.compile_onnx(
            parse("g (float[1, 1, 4, 4] x) => (y) { y = MaxPool<kernel_shape = [3], pads = [1, 1, 1, 1]>(x) }")
        )


@pytest.mark.parametrize("body", ["a = NoSuchOp(x)  y = GlobalMaxPool(a)", "a = GlobalMaxPool(x)  y = NoSuchOp(a)"])
def test_an_unknown_node_is_refused_when_compiling(body):
    with pytest.raises(ValueError, match="NoSuchOp"):
        graph_ops.compile_onnx(parse(f"g (float[N, 1, 4] x) => (y) {{ {body} }}"))


def test_a_download_caches_links(tmp_path):
    model = parse("g (float[1, 1, 4] x) => (y) { a = Add(x, w)  y = GlobalMaxPool(a) }")
    model.graph.initializer.append(numpy_helper.from_array(np.float32([1, 2, 9, 4]), "w"))
    snapshot = tmp_path / "snapshots/main"
    snapshot.mkdir(parents=True)
    (tmp_path / "blobs").mkdir()
    onnx.save(model, snapshot / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    for number, name in enumerate(("m.onnx", "m.data")):
        (snapshot / name).rename(tmp_path / f"blobs/{number}")
        (snapshot / name).symlink_to(f"../../blobs/{number}")
    assert graph_ops.compile_onnx(snapshot / "m.onnx").run({"x": np.zeros((1, 1, 4), np.float32)})[0] == 9
    model.graph.initializer[0].external_data[0].value = "../../blobs/1"
    (tmp_path / "blobs/0").write_bytes(model.SerializeToString())
    with pytest.raises(ValueError, match="outside the model's folder"):
        graph_ops.compile_onnx(snapshot / "m.onnx")


@pytest.mark.parametrize(
    "window", ["kernel_shape = [2, 2], dilations = [1, 1]", "kernel_shape = [3, 3], pads = [1, 1, 1, 1]"]
)
def test_a_quantised_average_stays_ours(window):
    model = parse(
        f"""g (uint8[1, 4, 8, 8] x) => (y) <float s = {{0.1}}, uint8 z = {{3}}> {{
        d = DequantizeLinear(x, s, z)  p = AveragePool<{window}>(d)  y = QuantizeLinear(p, s, z) }}""",
        19,
    )
    inputs = {"x": np.random.default_rng(0).integers(0, 256, (1, 4, 8, 8), np.uint8)}
    ours, fastest = (graph_ops.compile_onnx(model, "cpu", placement=placement) for placement in ("ours", "fastest"))
    assert len(Program(model, "fastest").steps) == 1
    assert_same(fastest.run(inputs), ours.run(inputs))


POOLS = (
    "{y} = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>({a})",
    '{y} = AveragePool<kernel_shape = [2, 2], auto_pad = "SAME_LOWER">({a})',
    "{y} = local.smooth({a})",
    "{y} = local.twice<k = [1, 3], p = [0, 1, 0, 1]>({a})",
    "{y}t = GlobalAveragePool({a})  {y} = Sub({b}, {y}t)",
    "{y}t = ReduceMax({a}, spatial)  {y} = Mul({b}, {y}t)",
)
OTHERS = (
    "{y} = Sub({a}, {b})",
    "{y} = Max({a}, {b}, row)",
    "{y} = Mul({a}, channel)",
    "{y} = Relu({a})",
    "{y} = Clip({a}, half)",
    "{y} = Neg({a})",
    "{y}t = Less({a}, {b})  {y} = Where({y}t, {a}, half)",
    "{y}t = Cast<to = 10>({a})  {y} = Cast<to = 1>({y}t)",
    "{y}t = Cast<to = 16>({a})  {y}u = Transpose<perm = [0, 1, 2, 3]>({y}t)  {y} = Cast<to = 1>({y}u)",
    "{y}t = QuantizeLinear<output_dtype = 17>({a}, half)  {y} = DequantizeLinear({y}t, half)",
    "{y}t = QuantizeLinear<output_dtype = 22>({a}, half)  {y} = DequantizeLinear({y}t, half)",
    "{y}t = QuantizeLinear<output_dtype = 3>({a}, half)  {y} = DequantizeLinear({y}t, half)",
)
FUNCTIONS = """<domain: "local", opset_import: ["" : 21]>
    smooth <k: ints = [2, 2], p: ints = [0, 1, 1, 0]> (a) => (b) {
        b = AveragePool<kernel_shape: ints = @k, pads: ints = @p, count_include_pad = 1>(a) }
    <domain: "local", opset_import: ["" : 21, "local" : 1]>
    twice <k, p> (a) => (b) { t = MaxPool<kernel_shape: ints = @k, pads: ints = @p>(a)  b = local.smooth(t) }"""
BATCHES = ((2, 2), (1, 3), (3, 1), (0, 0), (0, 1))


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.slow
def test_random_graphs_against_unoptimised_onnx_runtime(seed):
    """Sums are of a few dyadic values over powers of two, so they are exact, and no rounding can move a comparison."""
    random, names, lines = np.random.default_rng(seed), ["x", "z"], []
    templates = [POOLS[seed % len(POOLS)], OTHERS[seed % len(OTHERS)], *random.choice(POOLS + OTHERS * 2, 3)]
    for number, template in enumerate(random.permutation(templates)):
        lines.append(template.format(y=f"v{number}", a=names[-1], b=random.choice(names)))
        names.append(f"v{number}")
    model = parse(
        f"""g (float[N, 2, 4, 8] x, float[N, 2, 4, 8] z) => ({names[-1]}, {random.choice(names[2:-1])})
        <float half = {{0.5}}, float[8] row = {{-9, 0, -9, -9, 1, -9, -9, -9}}, float[2, 1, 1] channel = {{2, -1}},
        int64[2] spatial = {{2, 3}}> {{ {"  ".join(lines)} }}\n{FUNCTIONS}""",
        21,
    )
    compiled, peer = (
        graph_ops.compile_onnx(model, "cpu", placement=("ours", "fastest")[seed % 5 == 4]),
        unoptimised(model),
    )
    for batches in BATCHES:
        inputs = {
            name: random.integers(-8, 8, (n, 2, 4, 8)).astype(np.float32) / 4
            for name, n in zip("xz", batches, strict=True)
        }
        assert_same(compiled.run(inputs), peer(inputs))
