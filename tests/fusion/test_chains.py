"""A fused function gives what it gives undecorated, whatever the scheduler groups."""

import random
import tracemalloc

import arm
import numpy as np
import pytest
import torch
from forcing import force_rule
from helpers import assert_same, seeds

import graph_ops
from graph_ops import coarsen, fuse, gaussian, memo, rolling

MODES = ("shrink", "reflect", "mirror", "nearest", "wrap", "constant")
STEPS = (
    lambda lib, a, b: a - b,
    lambda lib, a, b: a * b,
    lambda lib, a, b: lib.maximum(a, b),
    lambda lib, a, b: a * 3 + 1,
    lambda lib, a, b: abs(a),
    lambda lib, a, b: lib.clip(a, 1, 90),
)
FLOAT_STEPS = (
    lambda lib, a, b: a / (b * b + 1),
    lambda lib, a, b: lib.sqrt(a * a + 1),
    lambda lib, a, b: lib.tanh(a) + lib.exp(-b * b),
)
INTEGER_STEPS = (lambda lib, a, b: lib.where(a > b, a // 3, b), lambda lib, a, b: (a >> 1) ^ b)
# On the CPU a tile has up to 256 rows of 8 KiB. The simulator's are smaller, and so is what it has time for.
SHAPES = {"cpu": [(1, 1), (3, 2), (9, 40), (300, 2200)], "cuda-sim": [(1, 1), (3, 2), (9, 40), (70, 270)]}


def drawn_window(draw, is_float):
    sizes = [draw.choice((1, 2, 3, 3, 4, 5, 9)) for _ in range(2)]
    options = {"mode": draw.choice(MODES), "origin": [draw.randrange(size) - size // 2 for size in sizes]}
    how = draw.choice(("max", "min", "mean", "mean", "median", *("sum", "var") * is_float))
    generator, kind = np.random.default_rng(draw.randrange(99)), draw.random()
    if is_float and how in ("sum", "mean") and kind < 0.5:
        parts = tuple(generator.random(size) + 0.1 for size in sizes)
        options["weights"] = parts if kind < 0.3 else np.outer(*parts)
    elif kind > 0.8:
        options["footprint"] = generator.random(sizes) < 0.7
        options["footprint"][tuple(np.add(options["origin"], np.array(sizes) // 2))] = True
    else:
        options["size"] = sizes
    return how, options | ({"cval": 1} if options["mode"] == "constant" else {})


def drawn_chain(seed, lib, is_float, axes):
    draw, program = random.Random(seed), []
    for _ in range(1 + seed % 5):
        steps = STEPS + (FLOAT_STEPS if is_float else INTEGER_STEPS)
        program += [drawn_window(draw, is_float), *draw.choices(steps, k=draw.randrange(3))]
    reads = [(draw.choice((-1, -1, -1, -2)), draw.randrange(2 + n)) for n in range(len(program))]
    ending, other = draw.choice((None, None, "valid", "coarsen")), draw.choice((-1, -1, -2, -3))

    def chain(x, y):
        values = [y, x]
        for step, (a, b) in zip(program, reads, strict=True):
            is_window = isinstance(step, tuple)
            values.append(
                rolling(values[a], step[0], axes=axes, **step[1]) if is_window else step(lib, values[a], values[b])
            )
        if ending == "coarsen":
            return (coarsen(values[-1], "max", (2, 3), axes=axes),)
        return (rolling(values[-1], "min", 2, axes=axes, mode="valid"),) if ending else (values[-1], values[other])

    return chain


@pytest.mark.parametrize("seed", seeds(10))
def test_drawn_chains(seed, target, monkeypatch):
    generator, dtype = np.random.default_rng(seed), ("float64", "uint8", "float32", "int16")[seed % 4]
    lead, trail, axes = [((), (), (0, 1)), ((2,), (), (1, 2)), ((), (3,), (0, 1))][seed % 3]
    chain = drawn_chain(seed, np, "float" in dtype, axes)
    if seed % 2 or target != "cpu":  # the model seldom groups on a GPU
        force_rule(monkeypatch, ["tile_group"], on_cpu=True)
    for shape in SHAPES.get(target, SHAPES["cpu"]):
        x, y = (generator.random((2, *lead, *shape, *trail)) * (2 if "float" in dtype else 200)).astype(dtype)
        assert_same(fuse(chain, target)(x, y), chain(x, y), 20 * ("float" in dtype))
    memo.forget()


@pytest.mark.parametrize("seed", seeds(5))
def test_gradients_of_drawn_chains(seed):
    chain = drawn_chain(seed, torch, True, (0, 1))
    inputs = torch.rand(2, 5, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)).unbind()
    assert torch.autograd.gradcheck(fuse(chain), [x.requires_grad_() for x in inputs], fast_mode=True)


def band_pass(x, sigma=1.0, threshold=0.0):
    band = rolling(x, "mean", weights=(gaussian(sigma),) * 2) - rolling(x, "mean", 9)
    return rolling(np.where(band > threshold, band, 0), "max", 3)


def test_new_numbers_weights_and_sizes_build_nothing_and_nothing_is_stale(fresh_kernels):
    x, limits = np.random.default_rng(0).random((50, 60)), {"threshold": 0.0}

    @fuse
    def fused(x, sigma):
        return band_pass(x, sigma, limits["threshold"])

    for sigma, limits["threshold"], part in ((1.0, 0.0, x), (1.1, 0.05, x), (0.9, -1.0, x[:33, :47].copy())):
        built = len(fresh_kernels)
        result = fused(part, sigma)
        assert len(fresh_kernels) - built == (sigma == 1)
        assert_same(result, band_pass(part, sigma, limits["threshold"]))


@arm.observes_the_process
def test_a_group_takes_no_temporary_and_a_split_is_explained():
    x, fused = np.ones((2000, 3000), np.float32), fuse(band_pass)
    assert fused.explain(x).count("group: ") == 1
    assert "whole array" not in fused.explain(x)
    fused(x)
    tracemalloc.start()
    fused(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.1 * x.nbytes
    split = fuse(lambda x: rolling(rolling(x, "mean", 3), "max", 3, mode="wrap"))
    assert "an intermediate wraps around" in split.explain(x)
    assert "copied first" in fused.explain(x[:, ::2])


def test_a_cuda_group_is_one_kernel():
    def corners(x):
        dx, dy = (rolling(x, "sum", weights=pair) for pair in (([1, 2, 1], [-1, 0, 1]), ([-1, 0, 1], [1, 2, 1])))
        a, b, c = (rolling(each, "mean", 3) for each in (dx * dx, dx * dy, dy * dy))
        return a * c - b * b

    x, fused = np.random.default_rng(0).random((40, 150), np.float32), fuse(corners, "cuda-sim")
    assert [line.split(":")[0] for line in fused.explain(x).splitlines() if line[0] != " "] == ["group"]
    assert_same(fused(x), corners(x), 20)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.mean(), r"\.mean"),
        (lambda x: x[1:], "indexing"),
        (lambda x: x if x > 0 else -x, "a branch on an array's value"),
        (lambda x: np.fft.fft(x), "numpy.fft"),
        (lambda x: np.add.reduce(x), "add.reduce"),
        (lambda x: np.asarray(x), "a real array"),
        (lambda x: x.__iadd__(1), "a change to its argument"),
    ],
)
def test_what_cannot_be_traced_is_named_with_its_line(function, message):
    with pytest.raises(graph_ops.GraphOpsError, match=f"{message}(.|\n)*line {function.__code__.co_firstlineno}:"):
        fuse(function)(np.ones(4))
