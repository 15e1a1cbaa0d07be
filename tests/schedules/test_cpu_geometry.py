"""Drawn windows that are wide, strided and dilated, on rows that span vectors and tiles."""

import math

import numpy as np
import pytest
from helpers import assert_same, random_array, run_kernel, seeds
from layers import Layer
from sanitiser import run_sanitised

from graph_ops.runtime import cpu

RULES = "gathered_gradient", "scatter"


def drawn_variant(random):
    """Small caches make small arrays take several tiles."""
    return f"{random.choice(cpu.host_instruction_sets())} {random.choice([2 << 10, 48 << 10])} {1 << 20}"


def drawn_layer(random):
    rank, kind = int(random.choice([1, 1, 2, 2, 2, 3])), str(random.choice(["max", "avg", "avg", "argmax"]))
    size = [int(math.exp(random.uniform(0, math.log((1500, 70, 12)[rank - 1])))) for _ in range(rank)]
    stride = [int(random.choice([1, 1, 1, 1, 2, 2, 3, 4, 5, 8, 13, 20])) for _ in size]
    dilation, padding = int(random.choice([1, 1, 1, 2, 3])), int(random.choice([0, min(size) // 2]))
    spare = [*[30] * (rank - 1), int(random.choice([10, (3000, 300, 50)[rank - 1]]))]
    shape = [(k - 1) * dilation + 1 + int(random.integers(n)) for k, n in zip(size, spare, strict=True)]
    dtype = str(random.choice(["float32", "float64", "float16", *["uint8", "int16"] * (kind != "avg")]))
    channels, channels_last = int(random.choice([1, 2, 3, 4, 5, 19])), bool(random.integers(2))
    return Layer(kind, (1, channels, *shape), tuple(size), tuple(stride), padding, dilation, dtype, channels_last)


@pytest.mark.parametrize("seed", seeds(10))
def test_against_the_reference_at_fixed_and_run_time_sizes(seed):
    random = np.random.default_rng(seed)
    layer, variant = drawn_layer(random), drawn_variant(random)
    problem, x, expected = layer.make()
    (fixed, kernel), (free, other) = (
        run_kernel(problem, [x], "cpu", any_size=flag, variant=variant) for flag in (False, True)
    )
    assert_same(fixed, expected, layer.looseness)
    assert_same(free, expected, layer.looseness)
    if kernel.order == other.order:
        assert_same(free, fixed, looseness=0)


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(4))
def test_under_address_sanitizer(seed, tmp_path):
    problem, x, expected = drawn_layer(np.random.default_rng([1, seed])).make()
    result = run_sanitised(problem, [x, *expected], seed % 2, tmp_path)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("seed", seeds(6))
def test_the_gradient_of_a_maximum_in_vectors(seed):
    random, rank = np.random.default_rng(seed), 1 + seed % 3
    size, stride = (tuple(random.integers(1, most, rank).tolist()) for most in ((9, 6, 4)[rank - 1], 5))
    shape = (2, int(random.integers(8, 40)), *random.integers(8, 14, rank - 1), random.integers(60, 130))
    dtype, channels_last = str(random.choice(["float32", "float64", "float16", "bfloat16"])), bool(seed % 2)
    window = size, stride, min(size) // 2, int(random.integers(1, 3))
    layer = Layer("argmax", tuple(map(int, shape)), *window, dtype, channels_last)
    _, x, (y, indices) = layer.make()
    given = [random_array(y.shape, dtype), indices]
    first = [np.moveaxis(array, -1, 1) if channels_last else array for array in given]
    expected = np.zeros((*shape[:2], math.prod(shape[2:])))
    np.add.at(expected, (*np.indices(first[1].shape)[:2], first[1]), first[0].astype(np.float64))
    expected = np.moveaxis(expected.reshape(shape), 1, -1 if channels_last else 1).astype(x.dtype)
    problem, variant = layer.gradient_problem(x.shape, dtype), drawn_variant(random)
    asked, scattered = (run_kernel(problem, given, "cpu", rule, variant=variant)[0][0] for rule in RULES)
    assert_same(asked, expected)
    assert asked.tobytes() == scattered.tobytes()
