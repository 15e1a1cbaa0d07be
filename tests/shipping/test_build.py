"""`graph-ops build` and `emit`: what they write needs nothing of ours."""

import itertools
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import DISPUTED_CASE, assert_same, backend_cases, built_runner, parse, random_array

import graph_ops
from graph_ops.cli import build as build_command
from graph_ops.cli import main
from graph_ops.runtime import cpu
from graph_ops.testing.interpreter import Interpreter

MODEL = """g (float[N, 2, H, W] x) => (y) { a = Sin(x)
    y = MaxPool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1>(a) }"""


def build(model, folder, *options):
    onnx.save(model, given := folder.with_suffix(".onnx"))
    assert main(["build", str(given), "--output", str(folder), *options]) == 0
    return folder


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return build(parse(MODEL), tmp_path_factory.mktemp("é dir") / "built")


@pytest.mark.parametrize("instruction_set", [*cpu.host_instruction_sets()[:-1], ""])
def test_it_runs_moved_with_only_onnx_runtime_and_numpy(instruction_set, built, tmp_path):
    moved, site = shutil.copytree(built, tmp_path / "moved"), tmp_path / "site"
    site.mkdir()
    for package in (onnxruntime, np):
        for folder in Path(package.__path__[0]).parent.glob(f"{package.__name__}*"):
            (site / folder.name).symlink_to(folder)
    np.save(moved / "x.npy", x := random_array((3, 2, 200, 301)))
    script = """import importlib.util, numpy, onnxruntime
assert not any(map(importlib.util.find_spec, ("graph_ops", "onnx")))
(options := onnxruntime.SessionOptions()).register_custom_ops_library("./kernels.so")
numpy.save("y", onnxruntime.InferenceSession("model.onnx", options).run(None, {"x": numpy.load("x.npy")})[0])"""
    environment = {"PATH": str(site), "PYTHONPATH": str(site), "HOME": str(site), "GRAPH_OPS_ISA": instruction_set}
    subprocess.run([sys.executable, "-S", "-c", script], cwd=moved, env=environment, check=True)
    assert_same(np.load(moved / "y.npy"), Interpreter(parse(MODEL)).run({"x": x}))


def test_the_library_needs_only_the_c_runtimes_and_exports_little(built):
    listing = subprocess.check_output(["readelf", "-dW", "--dyn-syms", built / "kernels.so"], text=True)
    assert set(re.findall(r"NEEDED.*\[(\S+?)\.so", listing)) <= {
        "libc",
        "libm",
        "libdl",
        "libpthread",
        "libstdc++",
        "libgcc_s",
    }
    assert "PATH" not in listing
    assert set(re.findall(r"GLOBAL +DEFAULT +\d+ (\S+)", listing)) == {"RegisterCustomOps", "graph_ops_host"}


def test_builds_live_side_by_side_and_refuse_each_others_models(built, tmp_path):
    other = parse(MODEL.replace("MaxPool", "AveragePool"))
    runners, inputs = (
        [built_runner(built), built_runner(build(other, tmp_path / "b"))],
        {"x": random_array((1, 2, 8, 9))},
    )
    for model, run in zip((parse(MODEL), other), runners, strict=True):
        assert_same(run(inputs), Interpreter(model).run(inputs))
    shutil.copy(built / "model.onnx", tmp_path / "b")
    with pytest.raises(Exception, match="not a registered"):
        built_runner(tmp_path / "b")


def test_every_small_shape_gives_the_result_or_an_error_that_names_the_node(built):
    run = built_runner(built)
    for shape in itertools.product((0, 1), (2,), range(5), (0, 1, 2, 3, 6)):
        inputs = {"x": random_array(shape)}
        if min(shape[2:]) > 1:
            assert_same(run(inputs), Interpreter(parse(MODEL)).run(inputs))
        else:
            with pytest.raises(Exception, match=f"MaxPool node 'y'.*{re.escape(str(shape))}; no window fits"):
                run(inputs)
    with pytest.raises(Exception, match="over the limit"):
        run({"x": np.empty((0, 2, 2**29, 2**29), np.float32)})


@pytest.mark.parametrize("dtype", ["float", "float16"])
def test_indices_boxes_and_output_shapes_are_checked(dtype, tmp_path):
    model = parse(f"""g ({dtype}[N, 1, 2, 2] x, int64[A, B, C, D] i, int64[K] s, {dtype}[R, F] r) => (y, z) {{
        y = MaxUnpool<kernel_shape = [2, 2]>(x, i, s)  z = MaxRoiPool<pooled_shape = [1, 1]>(x, r) }}""")
    x = random_array((1, 1, 2, 2), "float32" if dtype == "float" else dtype)
    good = {
        "x": x,
        "i": np.int64([[[[0, 2], [6, 8]]]]),
        "s": np.int64([1, 1, 3, 3]),
        "r": np.array([[0.5, 0, 0, 1, 1]], x.dtype),
    }
    run = built_runner(build(model, tmp_path / "built"))
    assert_same(run(good), Interpreter(model).run(good))
    for name, value, message in (
        ("i", [[[[0, 2], [6, 9]]]], "indices holds 9"),
        ("i", [[[[0, 2]]]], "indices has shape"),
        ("s", [1, 1, 3], "a value for each axis"),
        ("s", [2, 1, 3, 3], "the same two sizes"),
        ("s", [1, 1, -3, -3], "no elements"),
        ("s", [1, 1, 2**62, 2**62], "over the limit"),
        ("r", [[1, 0, 0, 1, 1]], "batch index of box 0"),
        ("r", [[0, 0, np.inf, 1, 1]], "box 0 is not finite"),
        ("r", [[0, 0, 1, 1]], "rois has shape"),
    ):
        with pytest.raises(Exception, match=f"Max(Unpool|RoiPool) node.*{message}"):
            run(good | {name: np.array(value, good[name].dtype)})


@pytest.mark.parametrize("fault", ["no compiler", "unknown node", "blocked file", "own input"])
def test_a_failed_build_leaves_the_earlier_one_whole(fault, built, tmp_path, monkeypatch):
    folder, given = shutil.copytree(built, tmp_path / "built"), tmp_path / "given.onnx"
    onnx.save(parse(MODEL.replace("Sin", "NoSuchOp" if fault == "unknown node" else "Cos")), given)
    if fault == "no compiler":
        onnx.save(parse(MODEL.replace("[3, 3]", "[4, 7]")), given)
        monkeypatch.setenv("PATH", str(tmp_path))
    elif fault == "blocked file":
        (folder / "kernels.so").unlink()
        (folder / "kernels.so").mkdir()
    before = {path: path.is_file() and path.read_bytes() for path in folder.iterdir()}
    assert main(["build", str(folder / "model.onnx" if fault == "own input" else given), "--output", str(folder)]) == 1
    assert before == {path: path.is_file() and path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("count", [20_000, pytest.param(2**28 + 9, marks=pytest.mark.slow)])
def test_weights_too_large_for_one_file(count, tmp_path, monkeypatch):
    model = parse("""g (int64[1, 1, 2] i) => (y) { a = Gather(u, i)  b = Gather(v, i)  c = Add(a, b)
        y = GlobalMaxPool(c) }""")
    for name, last in (("u", 2), ("v", 5)):
        with (tmp_path / name).open("wb") as file:
            file.seek(4 * count - 4)
            file.write(np.float32(last).tobytes())
        tensor = model.graph.initializer.add(name=name, dims=[count], data_type=1, data_location=1)
        tensor.external_data.add(key="location", value=name)
    if count < 2**28:
        monkeypatch.setattr(build_command, "_LARGEST_SINGLE_FILE", 1000)
    inputs, folder = {"i": np.int64([[[0, -1]]])}, build(model, tmp_path / "built")
    assert graph_ops.compile_onnx(tmp_path / "built.onnx", "cpu").run(inputs)[0] == 7
    assert built_runner(folder)(inputs)[0] == 7
    (folder / "weights.bin").unlink()


@pytest.mark.slow
def test_onnxs_own_cases(tmp_path):
    """As one model, since each library takes a link."""
    cases = {name: case for name, case in backend_cases().items() if name != DISPUTED_CASE}
    whole, inputs, expected = parse("g () => () {}"), {}, []
    for name, case in cases.items():
        graph, (given, results) = onnx.compose.add_prefix_graph(case.model.graph, name), case.data_sets[0]
        whole.graph.MergeFrom(graph)
        inputs |= {value.name: array for value, array in zip(graph.input, given, strict=True)}
        expected += [(result, case) for result in results]
    assert len(cases) > 50
    for result, (wanted, case) in zip(built_runner(build(whole, tmp_path / "built"))(inputs), expected, strict=True):
        np.testing.assert_allclose(result, wanted, case.rtol, case.atol, err_msg=case.name)
    assert {node.domain.partition(".")[0] for node in onnx.load(tmp_path / "built/model.onnx").graph.node} == {
        "graph_ops"
    }


C_PROGRAM = """#include <stdio.h>
#include "fixed.h"
#include "any.h"
int main(void) {
  float x[FIXED0_INPUT_ELEMENTS], y[FIXED0_OUTPUT_ELEMENTS];
  int64_t shape[ANY0_INPUT_RANK] = {1, ANY0_INPUT_DIM1, 6}, pooled[ANY0_OUTPUT_RANK];
  for (int i = 0; i < FIXED0_INPUT_ELEMENTS; ++i) x[i] = i;
  if (fixed0(x, y, FIXED0_PLANES)) return 1;
  printf("%g %g %d\\n", y[0], y[3], FIXED0_OUTPUT_DIM2);
  if (any0_shape(shape, pooled) || any0_run(shape, x, y)) return 1;
  printf("%g %g %d\\n", y[0], y[3], (int)pooled[2]);
  shape[2] = 2;
  printf("%d %s\\n", any0_run(shape, x, y), any0_shape(shape, pooled));
}"""


def test_two_emitted_models_link_into_one_c_program(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for prefix, op, size in (("fixed", "MaxPool", 6), ("any", "AveragePool", "W")):
        onnx.save(
            parse(f"g (float[N, 2, {size}] x) => (y) {{ y = {op}<kernel_shape = [3], strides = [3]>(x) }}"), "m.onnx"
        )
        assert main(["emit", "m.onnx", "--target", "cpu", "--output", ".", "--prefix", prefix]) == 0
    assert main(["emit", "m.onnx", "--target", "cpu", "--output", ".", "--prefix", "../x"]) == 1
    Path("main.c").write_text(C_PROGRAM)
    subprocess.run(["g++", "-O1", "-c", "fixed0.cc", "any0.cc"], check=True)
    subprocess.run(["gcc", "-std=c99", "-Wall", "-Werror", "main.c", "fixed0.o", "any0.o", "-lm"], check=True)
    printed = subprocess.check_output(["./a.out"], text=True)
    assert printed.startswith("2 11 2\n1 10 2\n-1 no window fits spatial axis 0")


def test_the_header_says_which_tensor_each_argument_is(tmp_path):
    model = parse("""g (float[1, 1, 4] image, float[1, 1, 2] bias) => (shifted) {
        a = MaxPool<kernel_shape = [2], strides = [2]>(image)  shifted = Add(a, bias) }""")
    onnx.save(model, tmp_path / "m.onnx")
    assert main(["emit", str(tmp_path / "m.onnx"), "--target", "cpu", "--output", str(tmp_path)]) == 0
    header = (tmp_path / "pools.h").read_text()
    described = re.findall(r"(\w+): (reads|writes) '(\w+)', float32", header)
    assert [rest for _, *rest in described] == [["reads", "image"], ["reads", "bias"], ["writes", "shifted"]]
    assert re.findall(r"(\w+)[,)]", header.partition("int pool0_run(")[2])[1:4] == [name for name, *_ in described]


def convolutional(weights=16):
    model = parse("""g (float[1, 16, 32, 32] x) => (y) { a = Conv(x, w)  b = MaxPool<kernel_shape = [2, 2]>(a)
        c = Conv(b, v)  y = MaxPool<kernel_shape = [21, 21], pads = [10, 10, 10, 10]>(c) }""")
    for name, shape in (("w", (weights, 16, 1, 1)), ("v", (16, weights, 3, 3))):
        model.graph.initializer.append(onnx.numpy_helper.from_array(random_array(shape), name))
    return model


@pytest.mark.slow
def test_by_default_a_build_leaves_onnx_runtime_the_pools_that_it_runs_faster(tmp_path, capsys):
    for options, ours in (((), 1), (("--placement", "ours"), 2)):
        nodes = onnx.load(build(convolutional(), tmp_path / "built", *options) / "model.onnx").graph.node
        assert sum(node.domain.startswith("graph_ops.") for node in nodes) == ours
        assert ("Left to ONNX Runtime: MaxPool node 'b', because" in capsys.readouterr().out) == (ours == 1)


@pytest.mark.slow
@pytest.mark.parametrize("apart", [False, True], ids=["one file", "weights apart"])
def test_a_built_folder_can_be_checked_without_its_source(apart, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(build_command, "_LARGEST_SINGLE_FILE", 1000 if apart else 2**30)
    folder = build(convolutional(weights=128), tmp_path / "built")
    assert sum(path.stat().st_size for path in folder.glob("[mw]*")) < folder.with_suffix(".onnx").stat().st_size + 8192
    folder.with_suffix(".onnx").unlink()
    for path in (folder, folder / "model.onnx"):
        assert main(["run", str(path), "--check"]) == 0
        assert "matches the reference" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda model: setattr(model.graph.node[0], "op_type", "Cos"), "mismatch with the reference"),
        (lambda model: model.ClearField("metadata_props"), "build it again"),
        (lambda model: setattr(model.metadata_props[0], "value", "AAAA"), "changed since it was built"),
    ],
)
def test_checking_a_built_folder_can_fail(damage, cause, built, tmp_path, capsys):
    folder = shutil.copytree(built, tmp_path / "built")
    damage(model := onnx.load(folder / "model.onnx"))
    onnx.save(model, folder / "model.onnx")
    assert main(["run", str(folder), "--check", "--shape", "x=1,2,9,9"]) == 1
    assert cause in capsys.readouterr().err
