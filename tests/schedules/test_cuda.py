import numpy as np
import pytest
from helpers import CUDA_TARGET, assert_same, first_problem, parse, run_kernel
from layers import LAYERS, Layer, indexed_problem

from graph_ops import compiler
from graph_ops.definitions.specs import erase_sizes
from graph_ops.runtime import cuda
from graph_ops.runtime.cuda import grids
from graph_ops.runtime.simulator import SimulatedKernel

LAST_RULES = {
    **dict.fromkeys(("global", "global, large", "global, channels last"), "whole_planes"),
    "long axis": "shared_scan",
    "long axis, channels last": "long_axis",
    **dict.fromkeys(("bins", "small bins, large plane", "more bins than inputs", "long sums, channels last"), "bins"),
}


@pytest.mark.parametrize("name", LAYERS)
def test_specialised_and_run_time_sizes(name):
    problem, x, expected = LAYERS[name].make()
    (fixed, kernel), (free, other) = (run_kernel(problem, [x], CUDA_TARGET, any_size=flag) for flag in (False, True))
    assert_same(fixed, expected, LAYERS[name].looseness)
    assert kernel.rules[-1] == LAST_RULES.get(name, "register_tiles")
    assert kernel.order == other.order
    assert [a.tobytes() for a in fixed] == [a.tobytes() for a in free]


@pytest.mark.parametrize("name", ["stride 2, halves", "ragged rows", "small planes", "global, large"])
def test_pointers_that_are_not_16_byte_aligned(name):
    def shifted(array):
        copy = np.empty(array.size + 1, array.dtype)[1:].reshape(array.shape)
        copy[...] = array
        assert copy.ctypes.data % 16
        return copy

    problem, x, expected = LAYERS[name].make()
    aligned, kernel = run_kernel(problem, [x], "cuda-sim")
    outputs = [shifted(np.zeros_like(array)) for array in expected]
    kernel.run_on_host_arrays([shifted(x)], outputs, problem.counts)
    assert [a.tobytes() for a in outputs] == [a.tobytes() for a in aligned]


@pytest.mark.parametrize(
    ("shape", "size", "stride"),
    [
        ((2**15 + 3, 256, 256), (2, 2), 2),
        ((2**26, 7, 7), (3, 3), 2),
        ((2**15 + 3, 256, 256), (8, 8), 8),
        ((2**21 + 8, 32, 32), (1, 1), None),
        ((1, 2**31 + 4096), (16,), 16),
    ],
)
def test_offsets_past_2_to_the_31(shape, size, stride):
    """Only the last blocks run, so the untouched gigabytes are never given memory."""
    problem = Layer("max", (), size, stride).problem(shape, "uint8")
    x, y = np.zeros(shape, np.uint8), np.zeros(problem.output_shapes[0], np.uint8)
    x.flat[-1] = 200
    kernel = SimulatedKernel(SimulatedKernel.build(problem.spec, "sm_90"))
    kernel.simulate([x], [y], problem.counts, last_blocks=1)
    assert y.flat[-2:].tolist() == [0, 200]


def test_a_grid_over_the_limit_is_refused():
    details = compiler.generate(LAYERS["scan in memory"].make()[0].spec, "cuda", "sm_90")[1]
    with pytest.raises(ValueError, match="split the batch"):
        grids.grids_of(details, [2**40])


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "stride 3, indices",
        "ragged rows",
        "volume",
        "wide, channels last",
        "global, large",
        "bins",
        "long axis",
        "long axis, channels last",
    ],
)
def test_nvrtc_builds_what_the_simulator_runs(name):
    problem, x, _ = LAYERS[name].make()
    for spec in (
        problem.spec,
        LAYERS[name].gradient_problem(x.shape, LAYERS[name].dtype).spec if name != "volume" else problem.spec,
    ):
        assert cuda.CudaKernel.build(spec, "sm_80").binary.startswith(b"\x7fELF")


def other_kinds_of_kernel():
    fused = """g (bfloat16[1, 2, 8, 8] x) => (y) { a = Abs(x)  b = LpPool<kernel_shape = [1, 1], p = 3>(a)
        c = Greater(b, x)  d = Not(c)  y = Xor(c, d) }"""
    return {
        "unpool": indexed_problem("unpool", (8, 10), [(2, 4, 5)] * 2, ["float16", "int64"]),
        "take": indexed_problem("take", (2, 2), [(2, 4, 5)], ["float32", "int32"]),
        "roi": indexed_problem("roi_max", (2, 2), [(1, 2, 8, 8), (3, 5)], ["float16"] * 2, 0.5),
        "global bytes": Layer("max", (), (1, 1), None).problem((2, 64, 64), "int8"),
        "global uint64": Layer("min", (), (1, 1), None).problem((2, 9, 9), "uint64"),
        "masks": Layer("max", (), (3, 3), 2, 1).problem((2, 32, 32), "bool"),
        "packed bfloat16": Layer("min", (), (3, 3), 2, 1).problem((2, 32, 32), "bfloat16"),
        "wide int64": Layer("avg", (), (9, 9), 1, 4).problem((2, 32, 32), "int64"),
        "fused": first_problem(parse(fused), (1, 2, 8, 8)),
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", other_kinds_of_kernel())
def test_nvrtc_builds_every_other_kind_of_kernel(name):
    spec = other_kinds_of_kernel()[name].spec
    for each, architecture in ((spec, "sm_90"), (erase_sizes(spec)[0], "sm_75")):
        assert cuda.CudaKernel.build(each, architecture).binary.startswith(b"\x7fELF")
