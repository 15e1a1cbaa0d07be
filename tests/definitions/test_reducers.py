import math
import os
import types

import numpy as np
import pytest
from helpers import assert_same, random_array
from numpy.lib.stride_tricks import sliding_window_view

import graph_ops
from graph_ops import compiler, scalar
from graph_ops.definitions.problems import problem_of
from graph_ops.definitions.reducers.user import recorded
from graph_ops.frontends.layer_arguments import PoolArguments
from graph_ops.runtime import cpu
from graph_ops.runtime.cuda import nvrtc


class LogSumExp(graph_ops.Reducer):
    commutative = True

    def identity(self, dtype):
        return 0.0

    def map(self, x):
        return scalar.exp(x)

    def combine(self, earlier, later):
        return earlier + later

    def finish(self, state, count):
        return scalar.log(state)


class Horner(graph_ops.Reducer):
    """A polynomial in the taps: any change in their order changes the result."""

    def __init__(self, base):
        self.base = base

    def identity(self, dtype):
        return 0.0, 1.0

    def map(self, x):
        return x, self.base

    def combine(self, earlier, later):
        return earlier[0] * later[1] + later[0], earlier[1] * later[1]

    def finish(self, state, count):
        return state[0]


@pytest.mark.slow
def test_a_new_reducer_gets_the_fast_rules_and_cuda_source(target):
    x = random_array((2, 3, 12, 40))
    expected = np.log(np.exp(sliding_window_view(x, (3, 3), (2, 3))).sum(axis=(4, 5)))
    assert_same(graph_ops.pool(x, LogSumExp(), (3, 3), 1, target=target), expected)
    arguments = PoolArguments("", 2, False, 3, False, 1, argument=recorded(LogSumExp(), "float32")[0])
    spec = problem_of(arguments.request([x]), [x.shape], ["float32"]).spec
    assert cpu.CpuKernel.build(spec, cpu.host_instruction_sets()[0]).details["rules"] == ["separable"]
    source, details = compiler.generate(spec, "cuda", "sm_90")
    assert details["rules"] == ["register_tiles"]
    assert nvrtc.compile_cubin(source, "sm_90")[0].startswith(b"\x7fELF")


@pytest.mark.parametrize(("kernel", "width"), [((3, 2), 20), ((2, 3), 21), ((6, 11), 30), ((17, 3), 30)])
def test_taps_combine_in_row_major_order(target, kernel, width):
    x = random_array((1, 2, 25, width), "float64")
    windows = sliding_window_view(x, kernel, (2, 3))
    expected = windows.reshape(*windows.shape[:4], -1) @ 0.9 ** np.arange(math.prod(kernel))[::-1]
    assert_same(graph_ops.pool(x, Horner(0.9), kernel, 1, target=target), expected)


def test_reducers_that_differ_in_a_constant_get_different_kernels():
    x, reducer = np.float32([[1, 1]]), Horner(2.0)
    assert graph_ops.pool(x, reducer, [2]).item() == 3
    reducer.base = 5.0
    assert graph_ops.pool(x, reducer, [2]).item() == 6


def test_a_faulty_reducer_is_named():
    class Short(Horner):
        def combine(self, earlier, later):
            return earlier[0]

    class Branching(LogSumExp):
        def combine(self, earlier, later):
            return earlier if earlier > later else later

    x = random_array((1, 4))
    for reducer, message in ((Short(1.0), "combine returned"), (Branching(), "Branching"), (max, "reducer is")):
        with pytest.raises(graph_ops.GraphOpsError, match=message):
            graph_ops.pool(x, reducer, [2])


def test_a_reducer_written_with_hidets_own_expressions(target):
    from hidet.ir import expr

    class CountInRange(graph_ops.Reducer):
        def identity(self, dtype):
            return 0

        def map(self, x):
            return np.float32(2) * expr.cast(expr.if_then_else(expr.logical_and(x > 0, x < 1), 1, 0), "float32")

        def combine(self, earlier, later):
            return earlier + later

    x = random_array((2, 40))
    expected = 2 * ((x > 0) & (x < 1)).reshape(2, 10, 4).sum(axis=2, dtype="float32")
    assert_same(graph_ops.pool(x, CountInRange(), [4], target=target), expected)


class NarrowMean(graph_ops.Reducer):
    dtypes = ("uint8",)

    def identity(self, dtype):
        assert dtype in ("uint8", "int32")
        return 0, 0

    def map(self, x):
        return scalar.cast(x, "int32"), 1

    def combine(self, earlier, later):
        return earlier[0] + later[0], earlier[1] + later[1]

    def finish(self, state, count):
        return (state[0] + 0.5 * state[1]) / state[1]


@pytest.mark.parametrize(("dtype", "expected"), [(None, 200), ("float64", 200.5)])
def test_the_state_follows_map_and_the_result_is_chosen(dtype, expected, target):
    (reducer := NarrowMean()).result_dtype = dtype
    result = graph_ops.pool(np.full((1, 1, 300), 200, np.uint8), reducer, output_size=1, target=target)
    assert (result.item(), result.dtype) == (expected, dtype or "uint8")


SETTINGS = types.SimpleNamespace(table={"gain": [1.0]})
OFFSET = 0.0


def helper(x, extra=0.0):
    return x + OFFSET + extra


@pytest.mark.slow
def test_a_reducer_follows_every_change(monkeypatch):
    bias = 0.0

    class Reading(LogSumExp):
        shift = 0.0

        def __init__(self):
            self.own, self.array = 0.0, np.zeros(1)

        def map(self, x):
            return helper(x) * SETTINGS.table["gain"][0] + bias + self.shift + self.own + self.array[0]

        def finish(self, state, count):
            return state

    reducer, x = Reading(), np.ones((1, 1), np.float32)

    def check(expected):
        assert [graph_ops.pool(x, reducer, [1]).item() for _ in range(3)] == [expected] * 3

    check(1)
    changes = (
        lambda: monkeypatch.setitem(globals(), "OFFSET", 1.0),
        lambda: monkeypatch.setattr(helper, "__defaults__", (1.0,)),
        lambda: setattr(Reading, "shift", 1.0),
        lambda: setattr(reducer, "shift", 2.0),
        lambda: setattr(reducer, "own", 1.0),
        lambda: reducer.array.fill(1),
    )
    for expected, change in enumerate(changes, 2):
        change()
        check(expected)
    bias = 1.0
    check(8)
    SETTINGS.table["gain"][0] = 2.0
    check(11)
    Reading.finish = lambda self, state, count: -state
    check(-11)


def test_a_reducer_that_reads_the_outside_world_is_never_stale(monkeypatch):
    class Configured(LogSumExp):
        def finish(self, state, count):
            return state * float(os.environ["SCALE"])

    for scale in (2, 3):
        monkeypatch.setenv("SCALE", str(scale))
        assert graph_ops.pool(np.zeros((1, 1), np.float32), Configured(), [1]).item() == scale
