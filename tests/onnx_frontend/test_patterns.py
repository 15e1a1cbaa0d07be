import numpy as np
import pytest
import torch
from helpers import as_module, check_against_runtime, export, parse, random_array, runtime_ops, seeds
from torch.nn import functional

import graph_ops
from graph_ops.frontends.onnx.program import Program
from graph_ops.testing.interpreter import Interpreter

EXPORTED = {
    "global average": lambda x: functional.adaptive_avg_pool2d(x, 1),
    "global max": lambda x: x.amax((2, 3)),
    "channels last": lambda x: functional.max_pool2d(x.permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1),
    "-inf before max": lambda x: functional.max_pool2d(functional.pad(x, (0, 1, 0, 1), value=-torch.inf), 3, 2),
    "zero before average": lambda x: functional.avg_pool2d(functional.pad(x, (1, 2, 0, 1)), 3, 2),
    "PoolFormer": lambda x: functional.avg_pool2d(x, 3, 1, 1, count_include_pad=False) - x,
    "erosion": lambda x: -functional.max_pool2d(-x, 3, 1, 1),
    "peaks": lambda x: torch.where(x == functional.max_pool2d(x, 3, 1, 1), x, torch.zeros_like(x)),
    "SPP": lambda x: torch.cat([x, *(functional.max_pool2d(x, k, 1, k // 2) for k in (3, 5, 7))], 1),
}


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [(), (0, 2, 3)], ids=["static", "dynamic"])
@pytest.mark.parametrize("dynamo", [False, True], ids=["legacy", "dynamo"])
@pytest.mark.parametrize("name", EXPORTED)
@pytest.mark.by_turns("dynamic")
def test_exported_forms_become_one_kernel(name, dynamo, dynamic):
    x = random_array((2, 4, 10, 12))
    program = check_against_runtime(export(as_module(EXPORTED[name]), torch.from_numpy(x), dynamo, dynamic), {"x": x})
    assert (len(program.steps), runtime_ops(program)) == (1, [])


@pytest.mark.slow
def test_unbatched_pooling():
    x = random_array((4, 10, 12))
    program = check_against_runtime(export(torch.nn.MaxPool2d(2), torch.from_numpy(x), dynamo=True), {"x": x})
    assert runtime_ops(program) == []


@pytest.mark.parametrize(
    ("axis", "pool", "folds"),
    [
        (2, "MaxPool<kernel_shape = [1, 3], strides = [1, 2], ceil_mode = 1>", True),
        (-2, "AveragePool<kernel_shape = [1, 3], pads = [0, 1, 0, 2]>", True),
        (2, "AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], count_include_pad = 1>", False),
        (3, "MaxPool<kernel_shape = [1, 1], strides = [1, 2]>", False),
    ],
)
def test_a_pool_of_a_single_row(axis, pool, folds):
    model = parse(f"""g (float[2, 3, L] x) => (y) <int64[1] axes = {{{axis}}}>
        {{ a = Unsqueeze(x, axes)  b = {pool}(a)  y = Squeeze(b, axes) }}""")
    assert (runtime_ops(check_against_runtime(model, {"x": random_array((2, 3, 8))})) == []) == folds


@pytest.mark.parametrize(
    "normalise",
    [
        lambda x: x[0] * torch.rsqrt(x[0].pow(2).mean(-1, keepdim=True)),
        lambda x: (x[0] - x[0].mean(-1, keepdim=True)) / x[0].abs().mean(-1, keepdim=True),
        lambda x: (y := x - x.mean((2, 3), keepdim=True)) / (y * y).mean((2, 3), keepdim=True),
    ],
)
def test_a_normalisation_is_not_a_pool(normalise):
    program = Program(export(as_module(normalise), torch.ones(1, 2, 3, 4)))
    assert not program.steps


@pytest.mark.parametrize(
    ("value", "pads", "pool", "folds"),
    [
        (0.0, "0, 1, 0, 1", "MaxPool<kernel_shape = [2]>", True),
        (1.0, "0, 1, 0, 1", "AveragePool<kernel_shape = [2]>", True),
        (0.0, "0, 1, 0, 1", "AveragePool<kernel_shape = [3], pads = [1, 1]>", True),
        (0.0, "0, 1, 0, 1", "AveragePool<kernel_shape = [3], pads = [1, 1], count_include_pad = 1>", True),
        (0.0, "0, 0, 0, 2", "AveragePool<kernel_shape = [2], strides = [2], ceil_mode = 1>", True),
        (0.0, "0, 2, 0, 0", "AveragePool<kernel_shape = [2], strides = [2], ceil_mode = 1>", True),
        (0.0, "0, 1, 0, 1", 'AveragePool<kernel_shape = [3], auto_pad = "SAME_UPPER">', True),
        (0.0, "1, 1, 0, 1", "AveragePool<kernel_shape = [2]>", False),
        (0.0, "0, -1, 0, 1", "AveragePool<kernel_shape = [2]>", False),
        (0.0, "0, 1, 0, 1", "LpPool<kernel_shape = [2]>", True),
    ],
)
def test_a_constant_pad_of_the_spatial_axes_is_part_of_the_window(value, pads, pool, folds):
    model = parse(f"""g (float[1, 2, 7] x) => (y)
        <int64[4] p = {{{pads}}}, float v = {{{value}}}, int64[2] axes = {{1, -1}}>
        {{ a = Pad(x, p, v, axes)  y = {pool}(a) }}""")
    compiled, inputs = graph_ops.compile_onnx(model, "cpu"), {"x": -abs(random_array((1, 2, 7)))}
    assert runtime_ops(Program(model)) == ([] if folds else ["Pad"])
    np.testing.assert_allclose(compiled.run(inputs)[0], Interpreter(model).run(inputs)[0], rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("seed", seeds(4))
def test_a_pad_in_any_mode_fuses_with_its_neighbours(seed, target):
    random, mode = np.random.default_rng(seed), ("reflect", "edge", "wrap", "constant")[seed % 4]
    top, left, bottom, right = random.integers(0, 5, 4)
    window = f"kernel_shape = {random.integers(2, 5, 2).tolist()}, strides = {random.integers(1, 3, 2).tolist()}"
    window += f", pads = {(random.integers(0, 2, 4) * (seed % 3 > 0)).tolist()}"
    shape = "N, 3, H, W" if random.random() < 0.4 else "2, 3, 12, 40"
    model = parse(f"""g (float[{shape}] x) => (y, z)
        <int64[8] p = {{0, 0, {top}, {left}, 0, 0, {bottom}, {right}}}, float v = {{-0.5}}> {{
        a = Abs(x)  b = Pad<mode = "{mode}">(a, p, v)
        c = AveragePool<{window}>(b)  y = Neg(c)  z = MaxPool<{window}>(b) }}""")
    program = check_against_runtime(model, {"x": random_array((2, 3, 12, 40))}, target)
    assert "Pad" not in runtime_ops(program)


@pytest.mark.parametrize(
    ("scales", "zero", "on_integers"), [((0.1, 0.1), 3, True), ((0.1, 0.2), 3, False), ((0.1, 0.1), 4, False)]
)
def test_quantised_max_pooling_runs_on_the_integers(scales, zero, on_integers):
    model = parse(f"""g (int8[1, 2, 6, 6] x) => (y)
        <float s = {{{scales[0]}}}, float t = {{{scales[1]}}}, int8 z = {{3}}, int8 w = {{{zero}}}> {{
        a = DequantizeLinear(x, s, z)  b = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(a)
        y = QuantizeLinear(b, t, w) }}""")
    x = np.random.default_rng(0).integers(-128, 128, (1, 2, 6, 6), np.int8)
    assert ("QuantizeLinear" not in runtime_ops(check_against_runtime(model, {"x": x}))) == on_integers


@pytest.mark.parametrize(
    ("dtype", "pool", "scale"),
    [
        ("uint8", "AveragePool<kernel_shape = [2, 2], strides = [2, 2]>(a)", 0.1),
        ("int8", "AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(a)", 0.02),
        ("int16", "ReduceMean(a, axes)", 0.1),
        ("uint8", "GlobalAveragePool(a)", 0.1),
    ],
)
def test_a_quantised_average_is_one_kernel_with_the_unfused_values(dtype, pool, scale, target):
    """Equal scales make many ties, and a smaller one saturates."""
    model = parse(f"""g ({dtype}[4, 33, 6, 6] x) => (y)
        <float s = {{0.1}}, float t = {{{scale}}}, {dtype} z = {{3}}, {dtype} w = {{8}}, int64[2] axes = {{2, 3}}>
        {{ a = DequantizeLinear(x, s, z)  b = {pool}  y = QuantizeLinear(b, t, w) }}""")
    inputs, program = {"x": np.random.default_rng(0).integers(0, 256, (4, 33, 6, 6)).astype(dtype)}, Program(model)
    assert (len(program.steps), runtime_ops(program)) == (1, [])
    (fused,) = graph_ops.compile_onnx(model, target).run(inputs)
    assert abs(fused.astype(int) - Interpreter(model).run(inputs)[0]).max() <= 1
    if "Reduce" not in pool:  # which unfused is ONNX Runtime's
        np.testing.assert_array_equal(fused, graph_ops.compile_onnx(model, target, fuse=False).run(inputs)[0])
