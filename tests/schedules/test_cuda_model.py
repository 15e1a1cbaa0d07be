"""The model's counts, and the aims that the kernels are held to by it. Nothing here is timed."""

import math

import cuda_images
import cuda_traffic
import numpy as np
import pytest
from cuda_layers import Layer, benchmark_layers, network_layers
from graph_ops._schedules.cuda import cost
from layers import indexed_problem
from machine_code import disassemble, step_through

from graph_ops import compiler
from graph_ops.definitions.dtypes import numpy_dtype
from graph_ops.definitions.specs import erase_sizes
from graph_ops.runtime.cuda.grids import grids_of
from graph_ops.runtime.cuda.nvrtc import compile_cubin
from graph_ops.runtime.simulator import SimulatedKernel

QUICK = ("keypoint_nms_max9", "inception_avg, CL f16", "stem, training")


def marked(layers):
    return [pytest.param(each, id=each.name, marks=[pytest.mark.slow] * (each.name not in QUICK)) for each in layers]


def shortfalls(problem, **choices):
    """Judges the machine code's counts against an H100's published rates, and not by the model that chose the kernel.

    Each resource must keep up with memory by itself. Rates are for a microsecond.
    """
    found, sms, cycles = cuda_traffic.model(problem, **choices), 132, 1980
    memory = cuda_traffic.needed_bytes(problem) / 3.0e6
    allowed = 1.25 * memory + 4
    used = {"issue": 0, "L1": 0, "L2": 0, "latency": 0}
    for _, blocks, block in found.launches:
        on_one_sm = math.ceil(blocks / sms)
        resident = min(32, 2048 // block.threads, 65536 // (block.threads * math.ceil(block.registers / 8) * 8))
        resident = min(resident, (228 << 10) // (block.shared_bytes + 1024))
        used["issue"] += on_one_sm * block.instructions / (4 * cycles)
        used["L1"] += on_one_sm * block.passes / cycles
        used["L2"] += blocks * block.cache_bytes / 5.5e6
        used["latency"] += math.ceil(on_one_sm / resident) * block.dependent_loads * 0.5
    limits = {"issue": max(0.6 * memory, 2), "L1": allowed, "L2": allowed, "latency": allowed}
    idle = found.outputs >= 100_000 and found.launches[0][1] < sms
    return (
        [name for name in used if used[name] > limits[name]] + ["blocks"] * idle + ["spills"] * bool(found.local_bytes)
    )


@pytest.mark.parametrize(
    "layer", marked([*benchmark_layers(), *(x for x in network_layers()[::3] if x.dtype == "float32")])
)
def test_layers_meet_the_aims(layer):
    for problem in layer.problems():
        assert shortfalls(problem) == []


@pytest.mark.slow
@pytest.mark.parametrize("size", [(1, 1), (2, 2), (6, 6)])
def test_bins_of_run_time_size_are_bound_by_memory(size):
    found = cuda_traffic.model(Layer("", "avg", (4, 2048, 60, 60), size).problems()[0], any_size=True)
    assert found.issue < found.memory
    assert set(found.misses()) <= {"issue"}


@pytest.mark.slow
@pytest.mark.parametrize("call", [*cuda_images.images(), *cuda_images.ranks()], ids=lambda call: call.name)
def test_filters_reach_a_tiled_rule_and_do_not_spill(call):
    (problem,) = call.problems()
    source, details = compiler.generate(problem.spec, "cuda", "sm_90")
    assert details["rules"][-1] != "general"  # an earlier kernel may total the weights
    assert cuda_traffic.local_bytes(compile_cubin(source, "sm_90")[1]) == 0
    if call.group == "ranks" and call.kernel.sum() <= 27:
        assert details["rules"] in (["register_tiles"], ["strips"])


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "kernel"), [((16, 1, 1080, 1920), (15, 15)), ((327, 256, 20, 20), (9, 9))])
def test_a_long_window_of_run_time_size_has_a_tile_for_its_planes(shape, kernel):
    found = cuda_traffic.model(Layer("", "max", shape, kernel, 1, kernel[0] // 2).problems()[0], any_size=True)
    assert found.whole < 2 * found.memory


def test_the_gradient_of_unpooling_issues_little():
    problem = indexed_problem("take", (112, 112), [(4, 64, 224, 224)], ["float32", "int64"])
    assert "issue" not in cuda_traffic.model(problem, any_size=True).misses()


@pytest.mark.slow
def test_the_general_rule_misses_them():
    problem = Layer("", "max", (8, 64, 112, 112), (3, 3), 2, 1, trains=True).problems()[1]
    assert "issue" in shortfalls(problem, rule="general")
    assert cuda_traffic.model(problem, rule="general").misses() == ["issue", "whole"]


@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_100"])
@pytest.mark.slow
@pytest.mark.parametrize("layer", benchmark_layers()[::3], ids=lambda layer: layer.name)
@pytest.mark.by_turns("architecture")
def test_nothing_spills_on_other_cards(layer, architecture):
    for problem in layer.problems():
        source = compiler.generate(problem.spec, "cuda", architecture)[0]
        assert cuda_traffic.local_bytes(compile_cubin(source, architecture)[1]) == 0


@pytest.mark.parametrize(
    ("layer", "any_size", "rule"),
    [
        (Layer("", "max", (1, 2, 70, 96), (9, 9), 1, 4), False, None),
        (Layer("", "avg", (2, 5, 23, 41), (4, 6)), True, None),
        (Layer("", "avg", (2, 3, 19, 22), (3, 3), 2, 1), True, "general"),
    ],
)
def test_the_machine_code_reads_what_the_simulator_reads(layer, any_size, rule):
    (problem,) = layer.problems()
    spec, sizes = erase_sizes(problem.spec) if any_size else (problem.spec, ())
    entry, sizes = SimulatedKernel.build(spec, "sm_90", rule), problem.counts + sizes
    arrays = (
        [np.ones(shapes[0], numpy_dtype(layer.dtype))] for shapes in (problem.input_shapes, problem.output_shapes)
    )
    simulated, (grids, workspaces) = SimulatedKernel(entry).traffic(*arrays, sizes), grids_of(entry.details, sizes)
    ((number, blocks, threads, integers, _),) = grids
    kernel = disassemble(compile_cubin(entry.binary.decode(), "sm_90")[0])[f"pool_{number}"]
    counts = step_through(
        kernel,
        [1 << 36, 2 << 36, *workspaces, *[3 << 36] * bool(entry.details["checks"]), *integers],
        range(blocks),
        threads,
    )
    assert counts.sectors_read == simulated.sectors_read
    assert counts.sectors_stored >= simulated.sectors_stored > 0


def test_dependent_loads_and_instructions_follow_a_loop():
    source = """extern "C" __global__ void chase(const float* x, float* y, long steps) {
      float total = 0;
      _Pragma("unroll 1") for (int step = 0; step < steps; ++step) total += x[step * 64 + threadIdx.x];
      y[threadIdx.x] = total; }"""
    kernel = disassemble(compile_cubin(source, "sm_90")[0])["chase"]
    few, more, most = (step_through(kernel, [1 << 36, 2 << 36, steps], [0], 64) for steps in (1, 11, 21))
    assert (few.dependent_loads, more.dependent_loads, more.sectors_read, more.passes) == (1, 11, 88, 24)
    assert 2 * 10 * 4 <= more.instructions - few.instructions == most.instructions - more.instructions


@pytest.mark.parametrize(
    ("threads", "registers", "shared", "resident"),
    [(256, 32, 0, 8), (256, 65, 0, 3), (32, 20, 0, 32), (128, 40, 48 << 10, 4)],
)
def test_occupancy_of_an_h100(threads, registers, shared, resident):
    assert cost.Block(threads, registers, shared, 0, 0, 0, 0).resident(cost.model_of("sm_90")) == resident
