from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from helpers import assert_same, check_against_runtime, parse, python, random_array, random_inputs, runtime_ops
from onnx import numpy_helper

import graph_ops
from graph_ops.frontends.onnx.converters import OPERATORS
from graph_ops.frontends.onnx.placement import runtime_can_run
from graph_ops.frontends.onnx.program import Program
from graph_ops.testing.conformance import judge
from graph_ops.testing.drawing import draw_cases
from graph_ops.testing.engines import engine_for
from graph_ops.testing.features import FEATURES
from graph_ops.testing.interpreter import Interpreter

LIGHT = sorted((Path(onnx.__file__).parent / "backend/test/data/light").glob("*.onnx"))
POOL = "MaxPool<kernel_shape = [2, 2], strides = [2, 2]>"


def with_random_weights(model):
    """The light networks make constant weights with ConstantOfShape."""
    shapes = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    random = np.random.default_rng(0)
    for node in [node for node in model.graph.node if node.op_type == "ConstantOfShape"]:
        shape, name = shapes[node.input[0]], node.output[0]
        weight = random.random(shape, np.float32)
        weight = (weight - 0.5) * np.float32(np.sqrt(12 / np.prod(shape[1:]))) if len(shape) > 1 else weight + 0.5
        model.graph.node.remove(node)
        model.graph.initializer.append(numpy_helper.from_array(weight, name))
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape.tolist()))
    # Softmax would hide errors in all but the largest logit.
    model.graph.output.extend(onnx.ValueInfoProto(name=n.input[0]) for n in model.graph.node if n.op_type == "Softmax")
    return model


def test_there_are_nine_light_networks():
    assert len(LIGHT) == 9


@pytest.mark.parametrize("path", LIGHT, ids=lambda path: path.stem)
@pytest.mark.slow
def test_light_networks(path):
    program = check_against_runtime(with_random_weights(onnx.load(path)))
    assert program.steps
    assert not set(runtime_ops(program)) & set(OPERATORS)


def test_outputs_keep_their_order(target):
    model = parse(f"""g (float[N, 2, 8, 8] x) => (b, y, i, x, w) <float[1] w = {{2.0}}> {{
        a = Sin(x)  b, i = {POOL}(a)  c = Cos(a)  d = {POOL}(c)  e = Sin(b)  f = Cos(d)  y = Mul(e, f) }}""")
    before = model.SerializeToString()
    assert len(check_against_runtime(model, target=target).steps) == 2
    assert model.SerializeToString() == before


@pytest.mark.slow
def test_symbolic_sizes_compile_one_kernel(fresh_kernels):
    model = parse(f"g (float[N, C, H, W] x) => (y) {{ a = Sin(x)  b = {POOL}(a)  y = Cos(b) }}")
    compiled = graph_ops.compile_onnx(model, "cpu")
    for size in range(4, 24, 2):
        x = random_array((size % 3 + 1, size, size, 6))
        assert_same(compiled.run({"x": x}), np.cos(np.sin(x).reshape(-1, size, size // 2, 2, 3, 2).max(axis=(3, 5))))
    assert len(fresh_kernels) == 1


def test_sizes_after_ceil_mode_are_not_taken_from_the_model():
    model = parse(
        """g (float[1, 1, 3] x) => (float[1, 1, 3] y, s) <float[1, 1, 3] a> {
        a = MaxPool<kernel_shape = [2], strides = [2], pads = [1, 1], ceil_mode = 1>(x)  y = Sign(a)  s = Shape(a) }""",
        opset=19,
    )
    y, shape = graph_ops.compile_onnx(model, "cpu").run({"x": np.float32([[[-1, 2, 3]]])})
    assert (y.tolist(), shape.tolist()) == ([[[-1, 1]]], [1, 1, 2])


def test_types_after_a_contrib_operator_come_from_onnx_runtime():
    program = check_against_runtime(
        parse(f"g (float[1, 2, 4, 4] x) => (y) {{ a = com.microsoft.Gelu(x)  b = {POOL}(a)  y = Sin(b) }}")
    )
    assert runtime_ops(program) == ["Gelu", "Sin"]


def test_optional_inputs_sequences_and_subgraphs_pass_beside_a_pool():
    model = parse(f"""g (float[1, 2, 4, 4] x, float w) => (y, z) <float w = {{3.0}}, bool yes = {{1}}> {{
        s = SequenceConstruct(x, x)  a = Sin(x)  b = {POOL}(a)  z = SequenceInsert(s, b)
        y = If(yes) <then_branch = t () => (float[1, 2, 1, 1] r) {{ c = Mul(b, w)  r = {POOL}(c) }},
                     else_branch = e () => (float[1, 2, 1, 1] q) {{ q = GlobalMaxPool(a) }}> }}""")
    inputs = random_inputs(model)
    for given in (inputs, inputs | {"w": np.array(-1, np.float32)}):
        assert len(check_against_runtime(model, given).steps) == 3


def test_pooling_inside_a_local_function_is_ours():
    model = parse("""g (float[1, 2, 6, 6] x) => (y) { y = local.Down<k = [3, 3]>(x) }
        <domain: "local", opset_import: ["" : 22]>
        Down<k>(a) => (c) { b = Sin(a)  c = AveragePool<kernel_shape: ints = @k>(b) }""")
    assert runtime_ops(check_against_runtime(model)) == ["Sin"]


def test_a_node_named_max_pool_in_another_domain_is_not_ours():
    assert not Program(parse(f"g (float[1, 8, 4, 4] x) => (y) {{ y = com.microsoft.nchwc.{POOL}(x) }}")).steps


@pytest.mark.slow
def test_a_second_process_runs_a_cached_model_without_hidet_or_torch(tmp_path):
    path = tmp_path / "modèle 1.onnx"
    model = parse(f"g (float[1, 2, 4, 4] x) => (y) {{ a = Sin(x)  b = {POOL}(a)  c = Relu(b)  y = PRelu(c, w) }}")
    model.graph.initializer.append(numpy_helper.from_array(random_array((2, 2, 2)), "w"))
    onnx.save(model, path, save_as_external_data=True, location="poids é.data", size_threshold=0)
    graph_ops.compile_onnx(path, "cpu").run({"x": random_array((1, 2, 4, 4))})
    script = (
        "import sys; from graph_ops.cli import main; print(main(sys.argv[1:]), {'hidet', 'torch'} & set(sys.modules))"
    )
    assert python("-c", script, "run", path, "--check").stdout.endswith("matches the reference\n0 set()\n")


@pytest.mark.parametrize(
    ("attributes", "ours"),
    [
        ("kernel_shape = [3, 3]", False),
        ("kernel_shape = [41, 41]", True),
        ('kernel_shape = [2, 2], dilations = [2, 2], auto_pad = "SAME_UPPER"', True),
        ('kernel_shape = [1, 1], strides = [3, 3], auto_pad = "SAME_UPPER"', True),
        ("kernel_shape = [2, 2], pads = [2, 2, 2, 2]", True),
    ],
)
def test_fastest_placement_keeps_what_is_worth_it_or_would_go_wrong(attributes, ours):
    model = parse(f"""g (float[1, 1, 96, 96] x) => (y) <float[1, 1, 1, 1] w = {{2}}> {{
        a = Conv(x, w)  b = AveragePool<{attributes}>(a)  y = Conv(b, w) }}""")
    compiled, inputs = graph_ops.compile_onnx(model, "cpu", placement="fastest"), random_inputs(model)
    assert len(Program(model, "fastest").steps) == ours
    assert_same(compiled.run(inputs), Interpreter(model).run(inputs))


@pytest.mark.parametrize(
    "feature", [f for f in FEATURES if not f.needs & {"nan", "all -inf", "empty"}], ids=lambda f: f.name
)
def test_whatever_placement_may_leave_onnx_runtime_gets_right(feature):
    for case in draw_cases(feature, 15, seed=0):
        graph = Program(case.model()).graph
        outcome = judge(engine_for("onnxruntime"), case)
        assert outcome.verdict == "right" or not runtime_can_run(graph, graph.nodes[0]), outcome


def test_later_runs_leave_inputs_and_earlier_results_alone():
    pool = "AveragePool<kernel_shape = [3], pads = [1, 1]>"
    model = parse(f"g (float[1, 2, 9] x) => (y) {{ a = {pool}(x)  b = {pool}(a)  y = {pool}(b) }}")
    compiled = graph_ops.compile_onnx(model, "cpu")
    inputs = [np.full((1, 2, 9), value, np.float32) for value in (1, 2, 4, 8)]
    results = [compiled.run({"x": x})[0] for x in inputs]
    assert [np.unique(array).tolist() for array in inputs + results] == [[1], [2], [4], [8]] * 2


def test_a_model_that_onnx_runtime_cannot_reload_once_it_has_optimised_it():
    model = parse("""g (float[1, 16, 8, 8] x, bool flag) => (float[1, 16, 7, 7] y) {
        a = Conv(x, w)  b = MaxPool<kernel_shape = [2, 2]>(a)
        y = If(flag) <then_branch = t () => (float[1, 16, 7, 7] c) { c = Conv(b, v) },
                      else_branch = e () => (float[1, 16, 7, 7] d) { d = Neg(b) }> }""")
    for graph, name in ((model.graph, "w"), (model.graph.node[2].attribute[0].g, "v")):
        graph.initializer.append(onnx.numpy_helper.from_array(random_array((16, 16, 1, 1)), name))
    check_against_runtime(model, {"x": random_array((1, 16, 8, 8)), "flag": np.array(True)})


@pytest.mark.parametrize("other", ["Neg", "Sin"])
def test_tensors_go_in_and_come_out(other):
    compiled = graph_ops.compile_onnx(parse(f"g (float[N, 2, 6] x) => (y) {{ a = {other}(x)  y = GlobalMaxPool(a) }}"))
    x = torch.randn(3, 6, 2).transpose(1, 2)
    torch.testing.assert_close(compiled.run({"x": x}), [getattr(x, other.lower())().amax(2, keepdim=True)])
    with pytest.raises(ValueError, match="requires grad"):
        compiled.run({"x": x.requires_grad_()})
