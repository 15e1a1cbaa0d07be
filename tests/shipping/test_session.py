"""A mixed model is one ONNX Runtime session, with our kernels inside it."""

import os
import re
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import ROOT, assert_same, check_against_runtime, parse, python, random_array, unoptimised
from onnx import numpy_helper

import graph_ops
from graph_ops.compiler import background
from graph_ops.runtime import cpu
from graph_ops.testing.interpreter import Interpreter

POOL = "MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>"
ANY_SIZE = "g (float[N, 2, H, W] x) => (y) { a = Sin(x)  y = AveragePool<kernel_shape = [5, 3], strides = [2, 1]>(a) }"


def with_weights(text, **shapes):
    model = parse(text)
    model.graph.initializer.extend(numpy_helper.from_array(random_array(s), name) for name, s in shapes.items())
    return model


@pytest.mark.parametrize("sizes", ["1, 3, 20, 22", "N, 3, H, W"])
def test_the_blocked_layout_passes_through_our_pools(sizes):
    model = with_weights(
        f"""g (float[{sizes}] x) => (y) {{ a = Conv(x, u)  r = Relu(a)  b = {POOL}(r)  c = Conv(b, v)
        d = AveragePool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(c)
        y = GlobalAveragePool(d) }}""",
        u=(32, 3, 3, 3),
        v=(16, 32, 1, 1),
    )
    check_against_runtime(model, {"x": random_array((1, 3, 20, 22))})
    ops = [op for _, op in graph_ops.compile_onnx(model, "cpu")._runner.nodes]
    assert ops == ["Conv", "Pool0", "Conv", "Pool1", "Pool2", "ReorderOutput"]


def test_a_pool_that_gets_no_layout_is_fused_after_all():
    text = f"g (float[1, 6, 9, 9] x) => (y) {{ a = Conv<group = 2>(x, u)  b = {POOL}(a)  y = Relu(b) }}"
    check_against_runtime(model := with_weights(text, u=(6, 3, 3, 3)))
    assert [op for _, op in graph_ops.compile_onnx(model, "cpu")._runner.nodes] == ["Conv", "Pool0"]


NESTED = {
    "Loop": """y = Loop(three, yes, x) <body = b (int64 i, bool go, float[1, 1, 9, 9] s) => (bool on, float[] t) {
        on = Identity(go)  p = MaxPool<kernel_shape = [2, 2]>(s)  t = Mul(p, half) }>""",
    "Scan": f"""u = Unsqueeze(x, zero)  y = Scan(u) <num_scan_inputs = 1, body = b (float[] s) => (float[] t) {{
        p = {POOL}(s)  t = Sub(p, x) }}>""",
    "If in a Loop, of unknown rank": """y = Loop(three, yes, x)
        <body = b (int64 i, bool go, float[] s) => (bool on, float[] t) {
        on = Identity(go)  t = If(go) <then_branch = p () => (float[] q) { g = GlobalAveragePool(s)  q = Sub(s, g) },
        else_branch = e () => (float[] q) { q = Sin(s) }> }>""",
}


@pytest.mark.parametrize("name", NESTED)
def test_pooling_inside_a_body_is_ours(name, target):
    constants = "int64 three = {3}, bool yes = {1}, float half = {0.5}, int64[1] zero = {0}"
    model = parse(f"g (float[1, 1, 9, 9] x) => (y) <{constants}> {{ {NESTED[name]} }}")
    (step,) = check_against_runtime(model, target=target).steps
    assert len(step.covers) == (1 if "unknown" in name else 2)


def test_strings_and_optionals_pass_beside_a_pool():
    model = parse(f"""g (float[1, 1, 4, 4] x, string[2] s) => (y, t) {{
        o = Optional(x)  a = OptionalGetElement(o)  y = {POOL}(a)  t = StringConcat(s, s) }}""")
    inputs = {"x": random_array((1, 1, 4, 4)), "s": np.array(["é", "b"], object)}
    (y, t), expected = graph_ops.compile_onnx(model, "cpu").run(inputs), unoptimised(model)(inputs)
    assert (y.tolist(), t.tolist()) == (expected[0].tolist(), ["éé", "bb"])


def test_a_bad_shape_names_the_node_and_the_session_goes_on():
    compiled = graph_ops.compile_onnx(parse(ANY_SIZE), "cpu")
    with pytest.raises(ValueError, match=r"AveragePool node 'y'.*shape \(1, 2, 4, 9\); no window fits spatial axis 0"):
        compiled.run({"x": random_array((1, 2, 4, 9))})
    assert compiled.run({"x": random_array((0, 2, 5, 9))})[0].shape == (0, 2, 1, 7)


def test_fifty_pools_hold_no_more_threads_than_one():
    def threads_of(count):
        body = "  ".join(f"s{n} = Sin(x{n})  x{n + 1} = {POOL}(s{n})" for n in range(count))
        before = set(os.listdir("/proc/self/task"))
        compiled = graph_ops.compile_onnx(parse(f"g (float[1, 8, 99, 99] x0) => (x{count}) {{ {body} }}"), "cpu", 4)
        compiled.run({"x0": random_array((1, 8, 99, 99))})
        return len(set(os.listdir("/proc/self/task")) - before)

    assert threads_of(50) == threads_of(1) == 3


def test_threads_share_a_model():
    compiled, model = graph_ops.compile_onnx(parse(ANY_SIZE), "cpu"), Interpreter(parse(ANY_SIZE))
    requests = [{"x": random_array((2, 2, 150 + number % 3, 200), seed=number)} for number in range(12)]
    with ThreadPoolExecutor(4) as threads:
        for request, result in zip(requests, threads.map(compiled.run, requests), strict=True):
            assert_same(result, model.run(request))


@pytest.mark.slow
@pytest.mark.parametrize("form", ["mixed", "all ours", "function"])
def test_no_call_waits_for_a_specialised_kernel_and_its_bits_are_the_same(form, fresh_kernels, monkeypatch):
    compiled = graph_ops.compile_onnx(parse(ANY_SIZE.replace("Sin", "Sin" if form == "mixed" else "Abs")), "cpu")

    def run(size):
        x = random_array((1, 2, size, 50))
        return (graph_ops.avg_pool2d(x, 5, 1) if form == "function" else compiled.run({"x": x})[0]).tobytes()

    run(7), run(8)
    allowed, build, built = threading.Event(), cpu.CpuKernel.build, len(fresh_kernels)
    monkeypatch.setattr(cpu.CpuKernel, "build", lambda *given: allowed.wait(100) and build(*given))
    before = {run(40) for _ in range(40)}
    assert len(fresh_kernels) == built
    allowed.set()
    background.finish()
    assert before == {run(40), run(40)}
    monkeypatch.setenv("GRAPH_OPS_SPECIALISE", "0")
    assert len({run(41) for _ in range(40)}) == 1
    background.finish()
    assert len(fresh_kernels) == built + 1


@pytest.mark.slow
def test_a_warm_cache_needs_no_compiler(tmp_path):
    onnx.save(parse(ANY_SIZE), path := tmp_path / "m.onnx")
    script = """import graph_ops, numpy, sys
compiled, x = graph_ops.compile_onnx(sys.argv[1]), numpy.ones((1, 2, int(sys.argv[2]), 9), "f")
print({compiled.run({"x": x})[0].max().item() for _ in range(int(sys.argv[2]))}, graph_ops.max_pool1d(x[0, :, 0], 9))
graph_ops.compiler.background.finish()"""
    with_one, without = python("-c", script, path, 5), python("-c", script, path, 30, PATH=str(tmp_path))
    assert (without.stdout, without.stderr) == (with_one.stdout, "")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("micromamba"), reason="ONNX Runtime's header comes from conda-forge")
def test_our_declarations_match_onnx_runtimes_header(tmp_path):
    install = [
        "micromamba",
        "create",
        "-qy",
        "-p",
        tmp_path / "ort",
        "-c",
        "conda-forge",
        "--no-deps",
        "onnxruntime-cpp",
    ]
    subprocess.run(install, check=True)
    ours, include = ROOT / "graph_ops/shipping/runtime_api.h", next(tmp_path.rglob("onnxruntime_c_api.h")).parent
    fields = re.findall(r"\b((?:Get|Create|Kernel)\w+)[);]", ours.read_text().partition("struct CustomOp")[2])
    source = f"""#include "onnxruntime_cxx_api.h"\n#include "{ours}"
#define SAME(position, name, ...) static_assert(offsetof(OrtApi, name) == 8 * position);
API_ENTRIES(SAME)
static_assert(invalid_argument == ORT_INVALID_ARGUMENT && in_cpu_memory == OrtMemTypeCPUInput);
static_assert(sizeof(CustomOp) == offsetof(OrtCustomOp, GetMayInplace));
""" + "".join(f"static_assert(offsetof(CustomOp, {name}) == offsetof(OrtCustomOp, {name}));" for name in fields)
    assert len(fields) == 14
    subprocess.run(
        ["g++", "-std=c++17", "-fsyntax-only", "-I", include, "-x", "c++", "-"], input=source, text=True, check=True
    )
    command = ["g++", "-std=c++17", "-I", include, ROOT / "examples/run_built_model.cc", "-o", tmp_path / "main"]
    (library,) = Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*")
    (tmp_path / "libonnxruntime.so.1").symlink_to(library)
    subprocess.run([*command, library, f"-Wl,-rpath,{tmp_path}"], check=True)
    onnx.save(parse(ANY_SIZE.replace("N, 2", "N, 3")), tmp_path / "m.onnx")
    python("-m", "graph_ops", "build", tmp_path / "m.onnx", "--output", tmp_path / "built")
    assert (
        subprocess.check_output([tmp_path / "main", tmp_path / "built", "9", "4"], text=True) == "y 1 3 3 2: 0.841471\n"
    )
