"""For each rule, a problem that it accepts, with its inputs."""

import numpy as np
from helpers import first_problem, parse, random_array
from layers import LAYERS, Layer, indexed_problem

import graph_ops
from graph_ops import scalar
from graph_ops.definitions.bounds import Bounds
from graph_ops.definitions.chain_problems import chain_problem
from graph_ops.definitions.problems import problem_of
from graph_ops.definitions.reducers.user import recorded
from graph_ops.definitions.run_time_windows import run_time_window
from graph_ops.definitions.windows import AxisWindow
from graph_ops.frontends.arrays.arguments import ArrayArguments
from graph_ops.frontends.fusing import FusedCall
from graph_ops.frontends.tap_arrays import read_taps


def pooling(layer):
    problem, x, _ = layer.make()
    return problem, [np.nan_to_num(x, neginf=0)]


def unpooling():
    problem = indexed_problem("unpool", [7], [(2, 3)] * 2, ["uint8", "int64"])
    return problem, [np.uint8([[1, 2, 3], [4, 5, 6]]), np.int64([[0, 2, 6], [1, 3, 4]])]


def boxes():
    problem = indexed_problem("roi_align", (2, 2), [(1, 3, 8, 8), (1, 5)], ["float32"] * 2, 1.0)
    return problem, [random_array((1, 3, 8, 8)), np.float32([[0, 1, 1, 6, 7]])]


def taking():
    problem = indexed_problem("take", [2], [(2, 3)], ["uint8", "int64"])
    return problem, [np.uint8([[1, 2, 3], [4, 5, 6]]), np.int64([[0, 2], [1, 1]])]


def routing():
    layer = LAYERS["stride 3, indices"]
    _, x, (y, indices) = layer.make()
    return layer.gradient_problem(x.shape, "float32"), [random_array(y.shape), indices]


def two_windows():
    model = parse("""g (float[1, 1, 3000] x) => (a, b) { a = MaxPool<kernel_shape = [3], pads = [1, 1]>(x)
        b = MaxPool<kernel_shape = [2001], pads = [1000, 1000]>(x) }""")
    return first_problem(model, (1, 1, 3000)), pooling(Layer("max", (1, 1, 3000), (3,)))[1]


def disk_mean():
    footprint, x = np.hypot(*np.ogrid[-6:7, -6:7]) <= 6, random_array((40, 50))
    taps, _ = read_taps("size", None, footprint, None, x, None)
    request = ArrayArguments(False, "mean", taps.shape, None, "shrink", taps=taps).request([x])
    return problem_of(request, [x.shape], ["float32"]), [x]


def median(size, coarsens=False):
    x = np.random.default_rng(0).integers(0, 128, (30, 40), np.uint8)
    request = ArrayArguments(coarsens, "median", size, None, "trim" if coarsens else "nearest").request([x])
    return problem_of(request, [x.shape], ["uint8"]), [x]


def deviation():
    x = random_array((40, 50))
    return problem_of(ArrayArguments(False, "std", 5, None, "wrap").request([x]), [x.shape], ["float32"]), [x]


def blurred_bytes():
    x = np.random.default_rng(0).integers(0, 128, (30, 40), np.uint8)
    taps, _ = read_taps("size", None, None, np.full((1, 4), 0.25), x, None)
    request = ArrayArguments(False, "mean", taps.shape, None, "nearest", taps=taps).request([x])
    problem = problem_of(request, [x.shape], ["uint8"])
    return problem, [x, np.full(problem.input_shapes[1], 0.25, problem.input_dtypes[1])]


def moving_mean():
    x = random_array((40, 50))
    request = ArrayArguments(False, "mean", 5, None, "shrink").request([x])
    given = [x.shape], ["float32"]
    return run_time_window(request, *given, problem_of(request, *given)).problem, [x]


class Rise(graph_ops.Reducer):
    def identity(self, dtype):
        return -np.inf

    def map(self, x, center):
        return x - center

    def combine(self, earlier, later):
        return scalar.maximum(earlier, later)


def steepest_rise():
    x = random_array((40, 50))
    arguments = ArrayArguments(False, None, 3, None, "shrink", text=recorded(Rise(), "float32")[0])
    return problem_of(arguments.request([x]), [x.shape], ["float32"]), [x]


def first_problem_of(function, x):
    call = FusedCall(function, ((x,), {}), [x])
    return chain_problem(call.trace.chain(call.results), [x.shape]), [x]


def bounded(how, kind, *arrays):
    x, bounds = random_array((3000,)), Bounds(kind, may_be_empty=False)
    axis = AxisWindow(bins=2, fit="bins", bounds=bounds) if bounds.are_disjoint else AxisWindow(bounds=bounds)
    request = ArrayArguments(False, how, None, 0, "shrink", bounded=axis).request([x, *arrays])
    return problem_of(request, [x.shape], ["float32", *bounds.dtypes]), [x, *arrays]


CASES = {
    **dict.fromkeys(["segments", "bounded"], lambda: bounded("sum", "offsets", np.array([0, 9, 3000]))),
    "rounds": lambda: bounded("sum", "so_far"),
    "labelled_rows": lambda: bounded("max", "ids", np.arange(3000) % 2),
    "ranked_rows": lambda: bounded("median", "from_on"),
    "selected_segments": lambda: bounded("median", "offsets", np.array([0, 9, 3000])),
    "moving_windows": moving_mean,
    "short_rows": lambda: pooling(Layer("max", (2, 50, 4), (2,))),
    "selection_network": lambda: median(3),
    **dict.fromkeys(["column_histograms", "ranked_blocks", "ranked_tiles", "histograms"], lambda: median(15)),
    **dict.fromkeys(["counted_windows", "shared_windows"], lambda: median(25, coarsens=True)),
    "constant_totals": disk_mean,
    **dict.fromkeys(["streamed_rows", "strips", "stencil_tiles"], disk_mean),
    **dict.fromkeys(["moments", "box_moments"], deviation),
    "fixed_point": blurred_bytes,
    "whole_planes": lambda: pooling(LAYERS["global"]),
    "register_tiles": lambda: pooling(LAYERS["stride 2"]),
    "small_planes": lambda: pooling(LAYERS["planes in lanes"]),
    "separable": lambda: pooling(LAYERS["scan in memory"]),
    "bins": lambda: pooling(Layer("avg", (1, 2, 500), (7,), None)),
    "gathered_gradient": routing,
    "resampled_boxes": boxes,
    "scatter": unpooling,
    "claims": unpooling,
    "gather": taking,
    "one_window_at_a_time": two_windows,
    "axis_by_axis": lambda: pooling(LAYERS["volume"]),
    "unstrided": lambda: pooling(Layer("max", (1, 1, 400), (100,), 2)),
    "undilated": lambda: pooling(Layer("max", (1, 1, 400), (100,), 1, 0, 2)),
    "long_axis": lambda: pooling(Layer("avg", (1, 1, 900), (600,))),
    "shared_scan": lambda: pooling(Layer("avg", (1, 1, 900), (600,))),
    "centred_taps": steepest_rise,
    "elementwise": lambda: first_problem_of(lambda x: x + x, random_array((9, 40))),
    "general": lambda: pooling(LAYERS["stride 2"]),
}
