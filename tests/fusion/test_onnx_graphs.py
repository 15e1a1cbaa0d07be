import math

import numpy as np
import pytest
from helpers import assert_same, awkward_array, check_against_runtime, parse, random_array, runtime_ops
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import graph_ops
from graph_ops.frontends.onnx.program import Program

STEPS = [
    "{out} = Add({a}, {b})",
    "{out} = Sub({a}, {b})",
    "{out} = Mul({a}, zero)",
    "{out} = Div({a}, half)",
    "{out} = Neg({a})",
    "{out} = Relu({a})",
    "{out} = Clip({a}, zero, half)",
    "{out} = Sin({a})",
    "{out}c = Greater({a}, {b})  {out}n = Not({out}c)  {out} = Where({out}n, {a}, half)",
    "{out}c = Equal({a}, {b})  {out}d = LessOrEqual({a}, zero)"
    "  {out}o = Xor({out}c, {out}d)  {out} = Cast<to = 1>({out}o)",
    "{out}h = Cast<to = 10>({a})  {out} = Cast<to = 1>({out}h)",
]
POOLS = [
    f"{{out}} = {op}Pool<kernel_shape = [{k}, {k}], pads = {[k // 2] * 4}>({{a}})"
    for op in ("Max", "Average")
    for k in (3, 5)
]


@st.composite
def graphs(draw):
    templates = [*draw(st.lists(st.sampled_from(STEPS), max_size=2)), draw(st.sampled_from(POOLS))]
    templates += draw(st.lists(st.sampled_from(STEPS + POOLS), min_size=1, max_size=4))
    names, lines = ["x", "z"], []
    for number, template in enumerate(templates):
        lines.append(
            template.format(out=f"v{number}", a=draw(st.sampled_from(names[:-3:-1])), b=draw(st.sampled_from(names)))
        )
        names.append(f"v{number}")
    outputs = sorted({names[-1], names[-2], draw(st.sampled_from(names))})
    return parse(f"""g (float[1, 2, 9, 12] x, float[1, 2, 9, 12] z) => ({", ".join(outputs)})
        <float zero = {{0.0}}, float half = {{0.5}}> {{ {"  ".join(lines)} }}""")


@pytest.mark.slow
@settings(max_examples=2 * settings.default.max_examples)
@given(model=graphs())
def test_fused_and_unfused_graphs_agree(target, allow_other_bits_on_arm, model):
    allow_other_bits_on_arm()
    inputs = {"x": random_array((1, 2, 9, 12)).round(1), "z": random_array((1, 2, 9, 12), seed=1).round(1)}
    inputs["x"][0, 0, 0, 0] = math.nan
    fused, unfused = (graph_ops.compile_onnx(model, target, fuse=fuse) for fuse in (True, False))
    assume(any(len(step.covers) > 1 for step in Program(model).steps))  # Hypothesis fails the test if none is
    assert all(len(step.covers) == 1 for step in Program(model, fuse=False).steps)
    assert_same(fused.run(inputs), unfused.run(inputs))


def same_size(kernel, op="MaxPool"):
    return f"{op}<kernel_shape = [{kernel}, {kernel}], pads = {[kernel // 2] * 4}>"


@pytest.mark.parametrize(
    ("body", "outputs", "kernels", "left"),
    [
        (
            f"a = {same_size(5)}(x)  b = {same_size(5)}(a)  c = {same_size(5)}(b)  y = Concat<axis = 1>(x, a, b, c)",
            "y",
            1,
            [],
        ),
        (f"a = {same_size(3)}(x)  b = {same_size(5, 'AveragePool')}(x)  y = Concat<axis = -3>(b, a)", "y, a", 2, []),
        (f"a = {same_size(3)}(x)  b = {same_size(19, 'AveragePool')}(x)", "a, b", 1, []),
        (f"n = Neg(x)  a = {same_size(3)}(n)  y = Neg(a)", "y, a, n", 1, ["Neg"]),
        (f"a = {same_size(3)}(x)  b = Sin(a)  y = Add(a, b)", "y", 1, ["Sin", "Add"]),
        ("a = GlobalAveragePool(x)  b = Relu(a)  y = Mul(b, x)", "y", 1, ["Mul"]),
        (f"a = {same_size(3)}(x)  b = {same_size(3)}(x)  y = Concat<axis = 2>(a, b)", "y", 1, []),
        (f"a = {same_size(3)}(x)  b = Sin(x)  y = Concat<axis = 1>(a, b)", "y", 1, ["Sin", "Concat"]),
        (f"a = {same_size(3)}(x)  b = Sin(a)  c = {same_size(3)}(b)  y = Sub(c, a)", "y", 2, ["Sin"]),
        (f"a = {same_size(3)}(x)  b = Relu(a)  c = MaxPool<kernel_shape = [2, 2]>(b)  y = Neg(c)", "y", 1, []),
        (f"a = MaxPool<kernel_shape = [2, 2]>(x)  b = GlobalMaxPool(a)  y = {same_size(3)}(a)", "y, b", 2, []),
        ("n = Neg(x)  a, i = MaxPool<kernel_shape = [2, 2]>(n)  y = Neg(a)", "y, i", 1, []),
    ],
)
def test_what_fuses_and_what_is_still_produced(target, body, outputs, kernels, left):
    program = check_against_runtime(parse(f"g (float[N, 3, 20, 21] x) => ({outputs}) {{ {body} }}"), target=target)
    assert (len(program.steps), runtime_ops(program)) == (kernels, left)


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_each_fused_step_rounds_or_wraps_to_its_own_type(target, dtype):
    model = parse(
        f"""g ({dtype}[1, 2, 40] x) => (y) {{
        a = Mul(x, x)  b = MaxPool<kernel_shape = [1]>(a)  c = Mul(b, b)  y = Sub(c, x) }}"""
    )
    x = awkward_array((1, 2, 40), dtype) * np.array(1.01).astype(dtype)
    compiled = graph_ops.compile_onnx(model, target)
    assert not Program(model).runtime_nodes
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(compiled.run({"x": x})[0], (x * x) * (x * x) - x)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.slow
def test_siblings_on_a_tiny_plane(target, size):
    body = f"a = {same_size(5)}(x)  b = {same_size(99)}(x)  y = Concat<axis = 1>(x, a, b)"
    model = parse(f"g (float[2, 3, H, W] x) => (y) {{ {body} }}")
    check_against_runtime(model, {"x": random_array((2, 3, size, size))}, target)


def test_an_operand_after_a_reduction_that_drops_its_axes(target):
    body = "a = ReduceMean<axes = [2, 3], keepdims = 0>(x)  y = Add(a, z)"
    model = parse(f"g (float[2, 3, 4, 5] x, float[2, 3] z) => (y) {{ {body} }}", opset=17)
    assert runtime_ops(check_against_runtime(model, target=target)) == []


def test_a_later_pool_of_a_chain_is_named_when_it_does_not_fit():
    model = parse(f"g (float[1, 1, H, W] x) => (y) {{ a = {same_size(3)}(x)  y = MaxPool<kernel_shape = [4, 4]>(a) }}")
    model.graph.node[1].name = 'the "late" pool é\\'
    assert len(Program(model).steps) == 1
    for run in (graph_ops.compile_onnx(model, "cpu").run, graph_ops.compile_onnx(with_a_sine(model), "cpu").run):
        with pytest.raises(ValueError, match=r'the "late" pool é.*no window fits spatial axis 0'):
            run({"x": random_array((1, 1, 3, 9))})


def with_a_sine(model):
    """So that it runs in a session, where C checks the shapes."""
    model.graph.node.add(op_type="Sin", input=["y"], output=["z"])
    model.graph.output[0].name = "z"
    return model
