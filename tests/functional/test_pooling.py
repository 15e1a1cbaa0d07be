"""The operator suite: each function against the NumPy reference and PyTorch, on each target."""

import math

import numpy as np
import pytest
import torch
from helpers import assert_same, awkward_array, random_array, run_kernel
from hypothesis import given, settings
from hypothesis import strategies as st
from layers import Layer
from torch.nn import functional

import graph_ops
from graph_ops.testing import reference, strategies


@st.composite
def layers(draw, rank, torch_can=False, max_dilation=2):
    window = draw(strategies.windows(rank, (9, 6, 3)[rank - 1], 4, max_dilation, large_pads=not torch_can))
    if torch_can:
        window["pads"] = [pad // 2 for pad in window["pads"][:rank]] * 2
    shape = draw(strategies.shapes(window | {"pads": [0] * 2 * rank}, (70, 20, 6)[rank - 1]))
    window["ceil_mode"] = draw(st.booleans())
    padding = window["pads"][:rank] if torch_can else [window["pads"][axis::rank] for axis in range(rank)]
    arguments = {
        "kernel_size": window["kernel_shape"],
        "stride": window["strides"],
        "padding": padding,
        "ceil_mode": window["ceil_mode"],
    }
    arguments |= {"dilation": window["dilations"]} if "dilations" in window else {}
    return rank, shape, arguments, reference.node_axes("MaxPool", window, shape[2:])


# Each example builds a kernel, so there are few for each rank and layout, and those are not left to chance.
EVERY_RANK = pytest.mark.parametrize("rank", [1, 2, 3])
EVERY_LAYOUT = pytest.mark.parametrize("channels_last", [False, True])
FEW = settings(max_examples=max(settings().max_examples // 3, 2))


def call(name, rank, x, channels_last, **arguments):
    function = getattr(graph_ops, f"{name}{rank}d")
    if not channels_last:
        return function(x, **arguments)
    results = function(np.moveaxis(x, 1, -1), channels_last=True, **arguments)
    return [np.moveaxis(result, -1, 1) for result in (results if isinstance(results, tuple) else [results])]


def by_torch(name, rank, x, **arguments):
    results = getattr(functional, f"{name}{rank}d")(torch.from_numpy(x), **arguments)
    return [result.numpy() for result in (results if isinstance(results, tuple) else [results])]


@EVERY_RANK
@EVERY_LAYOUT
@FEW
@given(st.sampled_from(["max", "min"]), st.booleans(), st.data())
def test_extremes_match_the_reference(target, rank, channels_last, kind, indices, data):
    _, shape, arguments, axes = data.draw(layers(rank))
    x = data.draw(strategies.tensors(shape, special=[math.nan, -math.inf, math.inf]))
    result = call(f"{kind}_pool", rank, x, channels_last, return_indices=indices, target=target, **arguments)
    assert_same(result, reference.extreme(x, axes, kind == "max")[: 1 + indices], looseness=0)


@EVERY_RANK
@EVERY_LAYOUT
@FEW
@given(st.booleans(), st.sampled_from([None, None, -3]), st.data())
def test_averages_match_the_reference(target, rank, channels_last, counted, divisor, data):
    _, shape, arguments, axes = data.draw(layers(rank))
    x, options = random_array(shape), {"count_include_pad": counted, "divisor_override": divisor, "target": target}
    assert_same(
        call("avg_pool", rank, x, channels_last, **options, **arguments), reference.average(x, axes, counted, divisor)
    )


@EVERY_RANK
@EVERY_LAYOUT
@pytest.mark.parametrize(("kind", "kernel", "stride"), [("argmax", 3, 2), ("avg", 5, 1), ("avg", 2, None)])
def test_many_sizes_on_one_kernel(target, rank, channels_last, kind, kernel, stride):
    random, built = np.random.default_rng(rank), None
    for width in (*range(5, 20), 31, 32, 33, 63, 64, 65, 70)[:: 1 if target == "cpu" else 4]:
        shape = (random.integers(1, 4), 5, *random.integers(5, 9, rank - 1), width)
        layer = Layer(kind, tuple(map(int, shape)), (kernel,) * rank, stride, 1, channels_last=channels_last)
        problem, x, expected = layer.make()
        results, built = run_kernel(problem, [x], target, any_size=True, kernel=built)
        assert_same(results, expected, layer.looseness)


@EVERY_RANK
@FEW
@given(st.booleans(), st.data())
def test_max_and_average_match_pytorch(target, rank, counted, data):
    _, shape, arguments, _ = data.draw(layers(rank, torch_can=True, max_dilation=1))
    for name, x, extra in (
        ("max_pool", awkward_array(shape), {"return_indices": True}),
        ("avg_pool", random_array(shape), {"count_include_pad": counted}),
    ):
        assert_same(
            call(name, rank, x, False, target=target, **arguments, **extra),
            by_torch(name, rank, x, **arguments, **extra),
        )


@EVERY_RANK
@FEW
@given(st.sampled_from([2, 1, 3, 1.5, -2]), st.data())
def test_lp_matches_pytorch_and_the_reference(target, rank, p, data):
    _, shape, arguments, _ = data.draw(layers(rank, torch_can=True, max_dilation=1))
    del arguments["padding"]
    x = abs(random_array(shape)) + np.float32(0.1)
    result = call("lp_pool", rank, x, False, norm_type=p, target=target, **arguments)
    kernel = arguments["kernel_size"] if rank > 1 else arguments["kernel_size"][0]  # PyTorch takes no list in 1-D
    assert_same(result, by_torch("lp_pool", rank, x, norm_type=p, **arguments | {"kernel_size": kernel}))
    axes = [
        reference.sliding(*axis, ceil_mode=arguments["ceil_mode"])
        for axis in zip(shape[2:], arguments["kernel_size"], arguments["stride"], strict=True)
    ]
    assert_same(result, reference.lp_norm(x, axes, p, math.prod(arguments["kernel_size"])))


@pytest.mark.parametrize("p", [math.inf, -math.inf, 1, 3])
def test_lp_of_negative_values_follows_pytorch(p):
    x = np.float32([[[-3, 1, 2, -5]]])
    assert_same(graph_ops.lp_pool1d(x, p, 2), by_torch("lp_pool", 1, x, norm_type=p, kernel_size=2))


@pytest.mark.slow
@given(st.lists(st.tuples(st.integers(1, 21), st.integers(1, 11) | st.none()), min_size=1, max_size=3), st.booleans())
def test_adaptive_matches_pytorch_and_the_reference(target, sizes, channels_last):
    sizes = sizes if len(sizes) > 1 else [(sizes[0][0], sizes[0][1] or 5)]
    rank, shape, output = len(sizes), (2, 3, *(size for size, _ in sizes)), [out for _, out in sizes]
    axes = [reference.adaptive(size, out or size) for size, out in sizes]
    for name, x, extra, expected in (
        ("adaptive_max_pool", awkward_array(shape), {"return_indices": True}, reference.extreme),
        ("adaptive_avg_pool", random_array(shape), {}, reference.average),
    ):
        result = call(name, rank, x, channels_last, output_size=output, target=target, **extra)
        assert_same(result, expected(x, axes))
        assert_same(result, by_torch(name, rank, x, output_size=output, **extra))


@pytest.mark.parametrize(
    "dtype", ["float16", "bfloat16", "float64", "int8", "uint8", "int16", "int32", "int64", "bool"]
)
def test_extremes_of_every_type(target, dtype):
    x, axes = (
        awkward_array((1, 2, 9, 72), dtype),
        [reference.sliding(9, 3, 2, 1, (3, 1)), reference.sliding(72, 3, 2, 1, (1, 1))],
    )
    window = {"kernel_size": 3, "stride": 2, "padding": [(3, 1), (1, 1)], "target": target}
    assert_same(graph_ops.max_pool2d(x, return_indices=True, **window), reference.extreme(x, axes))
    assert_same(graph_ops.min_pool2d(x, **window), reference.extreme(x, axes, largest=False)[0])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_halves_accumulate_in_float32(target, dtype):
    ones = random_array((1, 1, 3000), dtype) ** 0
    assert graph_ops.adaptive_avg_pool1d(ones, 1, target=target).item() == 1


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_half_value_converts_and_rounds_to_even(target, dtype, allow_other_bits_on_arm):
    allow_other_bits_on_arm()
    values = np.arange(2**16, dtype=np.uint16).view(random_array(1, dtype).dtype)
    with np.errstate(all="ignore"):
        expected = ((values[:-1].astype(np.float32) + values[1:].astype(np.float32)) / 2).astype(values.dtype)
    result = graph_ops.avg_pool1d(values[None, None], 2, 1, target=target)[0, 0]
    np.testing.assert_array_equal(result.astype(np.float32), expected.astype(np.float32))


def test_int64_average_truncates_towards_zero(target):
    x = np.int64([[[[1, 2, -1, -2, 2**53 + 1, 2**53 + 1]]]])
    assert_same(graph_ops.avg_pool2d(x, (1, 2), target=target), by_torch("avg_pool", 2, x, kernel_size=(1, 2)))


def test_one_nan_or_huge_value_reaches_only_its_own_windows(target):
    x = random_array((1, 2, 70, 90))
    x[0, 0, 30, 40], x[0, 1, 20, 50] = np.nan, 1e30
    axes = [reference.sliding(size, 21, pads=(10, 10)) for size in (70, 90)]
    np.testing.assert_allclose(
        graph_ops.avg_pool2d(x, 21, 1, 10, target=target), reference.average(x, axes, True), rtol=1e-5, atol=1e-6
    )
    assert_same(graph_ops.max_pool2d(x, 21, 1, 10, target=target), reference.extreme(x, axes)[0])


def test_a_kernel_far_larger_than_its_input_costs_only_its_real_taps(target):
    x, size = random_array((1, 2, 7, 7)), 2**30 + 1
    expected = np.broadcast_to(x.max(axis=(2, 3), keepdims=True), x.shape)
    assert_same(graph_ops.max_pool2d(x, size, 1, size // 2, target=target), expected)


def test_same_padding_and_the_default_stride(target):
    assert graph_ops.avg_pool1d(np.float32([[1, 2, 3]]), 2, 1, "same", target=target).tolist() == [[1.5, 2.5, 1.5]]
    x = random_array((1, 1, 5, 9))
    assert_same(graph_ops.max_pool2d(x, 1, 2, target=target), x[..., ::2, ::2])
    assert_same(graph_ops.max_pool2d(x, 2, target=target), by_torch("max_pool", 2, x, kernel_size=2))


def test_empty_batches_channels_and_outputs():
    values, indices = graph_ops.max_pool2d(np.zeros((0, 3, 4, 4), np.float32), 2, return_indices=True)
    assert (values.shape, indices.shape, indices.dtype) == ((0, 3, 2, 2), (0, 3, 2, 2), np.int64)
    assert graph_ops.avg_pool1d(np.zeros((2, 0, 4), np.float32), 2).shape == (2, 0, 2)
    assert graph_ops.adaptive_avg_pool2d(np.zeros((2, 1, 4, 4), np.float32), (0, 3)).shape == (2, 1, 0, 3)
