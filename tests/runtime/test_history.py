"""A call's bits depend on its arguments and its target, and never on earlier calls or on the cache."""

import random

import numpy as np
import pytest
from helpers import CUDA_TARGET, random_array, run_kernel, seeds
from scipy import ndimage

import graph_ops
from graph_ops import memo
from graph_ops.bench.timing import settle
from graph_ops.definitions.problems import problem_of
from graph_ops.frontends.arrays.arguments import ArrayArguments
from graph_ops.frontends.tap_arrays import read_taps
from graph_ops.runtime import kernels

LAYOUTS = [((3000,), 1), ((90, 130), 2), ((70, 60, 3), 2), ((400, 50), 1), ((20, 25, 30), 3), ((30, 40, 48), 2)]


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", CUDA_TARGET])
def test_a_size_has_the_same_bits_whatever_ran_before(target, fresh_kernels):
    x = random_array((60, 200)) + 3

    def mean(size=(9, 13), rows=60):
        return graph_ops.rolling(x[:rows], "mean", size, target=target).tobytes()

    def after_others():
        memo.forget()
        for size in range(5, 5 + kernels.WINDOW_SIZES_COMPILED_IN * (target == "cpu")):
            mean(size)
        mean(rows=50), mean(rows=40)
        return mean()

    found = [after_others()]  # from a cold cache, where it gets the kernel for any size
    settle(mean)
    found += [mean(), after_others()]  # specialised, and then from a warm cache
    memo.forget()
    assert found == [mean()] * 3


@pytest.mark.parametrize("seed", seeds(24))
def test_a_window_of_run_time_size_sums_as_the_fixed_one_does(seed, monkeypatch):
    draw, (shape, rank) = random.Random(seed), LAYOUTS[seed % len(LAYOUTS)]
    x = random_array(shape, draw.choice(["float32", "float32", "float64", "float16"])) * 9 + 2
    how, skipna = draw.choice(["mean", "sum", "std"]), draw.random() < 0.3
    x[x > 20] = np.nan if skipna else 0
    size = [draw.choice([2, 3, 4, 5, draw.randrange(5, min(length, 300))]) for length in shape[:rank]]
    options = {"axes": tuple(range(rank)), "mode": draw.choice(["shrink", "reflect", "constant"]), "skipna": skipna}
    found = []
    for is_first in (True, False):
        memo.forget()
        monkeypatch.setattr(kernels, "WINDOW_SIZES_COMPILED_IN", int(is_first))
        monkeypatch.setattr(
            kernels, "_is_cached", lambda spec, target, is_first=is_first: not is_first and is_general(spec)
        )
        found.append(graph_ops.rolling(x, how, size, **options))
    memo.forget()
    np.testing.assert_array_equal(*found)


def is_general(spec):
    return not spec.branch.axes[0].is_static


@pytest.mark.slow
def test_a_gpu_may_split_a_volume_between_other_axes_at_run_time():
    x, weights = random_array((16, 20, 72)), (graph_ops.gaussian(1.5),) * 3
    taps, _ = read_taps("size", None, None, weights, x, None)
    request = ArrayArguments(False, "mean", taps.shape, None, "shrink", taps=taps).request([x])
    problem, inputs = problem_of(request, [x.shape], ["float32"]), [x, *(each.astype("f") for each in weights)]
    ((fixed,), kernel), ((free,), other) = (run_kernel(problem, inputs, CUDA_TARGET, any_size=n) for n in (False, True))
    blurred = [ndimage.gaussian_filter(each, 1.5, mode="constant") for each in (x, np.ones_like(x))]
    np.testing.assert_allclose(free, blurred[0] / blurred[1], atol=1e-6)
    assert kernel.order == other.order and fixed.tobytes() == free.tobytes()
