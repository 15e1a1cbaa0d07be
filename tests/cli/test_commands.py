import codecs
import json
import pickle
import resource
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from helpers import parse, random_array
from onnx import numpy_helper

from graph_ops.cli import main

X = random_array((1, 2, 4, 4))
POOLED = X.reshape(1, 2, 2, 2, 2, 2).max(axis=(3, 5))
MODEL = "g (float[N, 2, H, W] x) => (file) { file = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x) }"
SHAPE = ("--shape", "x=1,2,4,4")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "mes données").mkdir()
    monkeypatch.chdir(tmp_path / "mes données")
    onnx.save(parse(MODEL), "model.onnx")
    return tmp_path / "mes données"


def fails(capsys, *arguments):
    assert main(arguments) == 1
    return capsys.readouterr().err.splitlines()[-1]


def test_run_with_random_inputs_says_so_and_checks(capsys):
    assert "give --shape x=" in fails(capsys, "run", "model.onnx")
    assert main(["run", "model.onnx", *SHAPE, "--check"]) == 0
    out, err = capsys.readouterr()
    assert "matches the reference" in out
    assert "seeded random data" in err


def test_a_mismatch_exits_1_and_leaves_the_output_file(capsys, monkeypatch, folder):
    monkeypatch.setattr("graph_ops.testing.reference.run_node", lambda *arguments: [POOLED + 1])
    (folder / "y.npz").write_bytes(b"precious")
    assert "mismatch" in fails(capsys, "run", "model.onnx", *SHAPE, "--check", "--output", "y.npz")
    monkeypatch.setattr(np.lib.format, "write_array", lambda *a, **k: open("/dev/full", "wb", 0).write(b"x"))  # noqa: SIM115
    assert "No space left" in fails(capsys, "run", "model.onnx", *SHAPE, "--output", "y.npz")
    assert (folder / "y.npz").read_bytes() == b"precious"
    assert sorted(path.name for path in folder.iterdir()) == ["model.onnx", "y.npz"]


@pytest.mark.parametrize(
    "save",
    [
        lambda file: np.save(file, X),
        lambda file: np.save(file, np.asfortranarray(X).astype(">f4")),
        lambda file: np.save(file, X.astype(np.float64)),
        lambda file: np.savez(file, X),
        lambda file: np.savez_compressed(file, other=X[0], x=X),
        lambda file: onnx.save_tensor(numpy_helper.from_array(X), file),
    ],
)
def test_inputs_as_people_save_them(save, capsys):
    with open("entrée=1", "wb") as file:
        save(file)
    assert main(["run", "model.onnx", "--input", "x=entrée=1", "--output", "résultat 1.npz"]) == 0
    np.testing.assert_array_equal(np.load("résultat 1.npz")["file"], POOLED)
    with open("entrée=1", "rb") as file:
        assert ("converted" in capsys.readouterr().err) == (b"f8" in file.read(40))


@pytest.mark.parametrize("form", ["textproto", "json", "onnxtxt"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.filterwarnings("ignore:The onnxtxt")
def test_text_models(form, encoding, folder):
    model = parse(MODEL.replace("(file)", "(float[N, 2, A, B] file)"))
    onnx.save(model, "text", form)
    (folder / "text").write_text((folder / "text").read_text(), encoding, newline="\r\n")
    assert main(["run", "text", *SHAPE, "--check"]) == 0


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda file: np.save(file, np.array([{}]), allow_pickle=True), "pickled"),
        (lambda file: np.savez(file, x=np.array([{}])), "pickled"),
        (lambda file: pickle.dump(X, file), "pickled"),
        (lambda file: (np.save(file, X), file.truncate(150)), "not a whole"),
        (lambda file: file.write(b"1,2,3\n"), "is not a .npy"),
        (lambda file: np.save(file, X[0]), "has shape (2, 4, 4)"),
        (lambda file: np.save(file, X.astype(np.int32)), "has type int32"),
        (lambda file: np.save(file, X.astype(np.float64) * 1e300), "which float32 cannot"),
    ],
)
def test_bad_input_files(save, message, capsys):
    with open("x.npy", "wb") as file:
        save(file)
    assert message in fails(capsys, "run", "model.onnx", "--input", "x=x.npy")


def with_external_data(location):
    model = parse(MODEL)
    weight = model.graph.initializer.add(name="w", data_type=1, dims=[1], data_location=onnx.TensorProto.EXTERNAL)
    weight.external_data.add(key="location", value=location)
    return model.SerializeToString()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (parse(MODEL).SerializeToString()[:60], "truncated"),
        (codecs.BOM_UTF8 + b"<html>Not found</html>", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (with_external_data("gone.data"), "'gone.data' of tensor 'w'"),
        (with_external_data("../outside.data"), "outside the model's folder"),
        (parse(MODEL.replace("N, 2, H, W", "1, 2, 99999999, 99999999")).SerializeToString(), "over the limit"),
        (parse(MODEL.replace("N, 2, H, W", "1, 2, 99999, 99999")).SerializeToString(), "Unable to allocate"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.slow
def test_bad_model_files_get_one_line_under_a_cap_on_memory_and_time(content, message, folder):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (4 << 30,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (20,) * 2)

    (folder.parent / "outside.data").write_bytes(bytes(4))
    if content is not None:
        (folder / "bad.onnx").write_bytes(content)
    result = subprocess.run(
        [sys.executable, "-m", "graph_ops", "run", "bad.onnx"], capture_output=True, text=True, preexec_fn=cap
    )
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1), result.stderr
    assert message in result.stderr


@pytest.mark.parametrize(
    "arguments", [["run"], ["run", "m", "--shape", "x=1,a"], ["run", "m", "--threads", "0"], ["fly"]]
)
def test_bad_arguments_exit_2_with_one_line(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert len(capsys.readouterr().err.splitlines()) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("target", "compiler", "suffix"), [("cpu", "g++", "cc"), ("cuda", "nvcc", "cu")])
def test_emitted_source_builds_whatever_the_names(target, compiler, suffix, folder):
    model = parse("""g (float16[N, 2, 200, 200] x) => (y, z) {
        y = MaxPool<kernel_shape = [3, 3], strides = [2, 2]>(x)  z = GlobalAveragePool(x) }""")
    for node in model.graph.node:
        node.name = '../é */ #error "x" \\\n$(touch pwned) ??/'
    onnx.save(model, "names.onnx")
    assert main(["emit", "names.onnx", "--target", target, "--output", "out dir"]) == 0
    assert sorted(path.name for path in (folder / "out dir").iterdir()) == [
        f"pool0.{suffix}",
        f"pool1.{suffix}",
        "pools.h",
    ]
    subprocess.run(
        ["gcc", "-fsyntax-only", "-Werror", "-x", "c", "-include", "pools.h", "/dev/null"], cwd="out dir", check=True
    )
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    subprocess.run([compiler, "-c", f"pool0.{suffix}", f"pool1.{suffix}"], cwd="out dir", check=True)


@pytest.mark.parametrize(("target", "rule"), [("cpu", "separable"), ("cuda", "register_tiles")])
def test_explain(target, rule, capsys):
    model = parse(
        """g (float[1, 2, 8, 8] x) => (y) { a = Sin(x)  b = MaxPool<kernel_shape = [3, 3], auto_pad = "SAME_UPPER">(a)
        c = Sub(b, a)  m = ReduceMean<axes = [2, 3]>(c)  d = Sub(c, m)  y = Cos(d) }""",
        17,
    )
    onnx.save(model, "mixed.onnx")
    assert main(["explain", "mixed.onnx", "--target", target]) == 0
    text = capsys.readouterr().out
    for part in (
        "Before: 1 Sin",
        "1 MaxPool, 1 Sub",
        "ONNX Runtime sessions: 1",
        "begin=1, end=1",
        "combine: maximum",
        f"rule: {rule}",
    ):
        assert part in text
    assert "declined: whole_planes, because" in text
    assert "ReduceMean node 'm', because it is part of a normalisation" in text


@pytest.mark.slow
def test_bench_checks_then_times(capsys, monkeypatch):
    monkeypatch.setenv("GRAPH_OPS_THREADS", "2")
    assert main(["bench", "--only", "resnet_global", "--rounds", "1", "--json"]) == 0
    (result,) = json.loads(capsys.readouterr().out)["results"]
    assert {"graph_ops", "pytorch", "onnxruntime", "copy"} <= set(result["seconds"])
    assert main(["bench", "--group", "image", "--only", "grey_box5", "--rounds", "1"]) == 0
    assert "opencv (us)" in capsys.readouterr().out
    assert main(["bench", "--group", "training", "--only", "resnet_global", "--rounds", "1"]) == 0
    assert "training: " in capsys.readouterr().out
    assert main(["bench", "model.onnx", *SHAPE, "--rounds", "1"]) == 0
    assert "onnxruntime (us)" in capsys.readouterr().out
    monkeypatch.setattr("graph_ops.adaptive_avg_pool2d", lambda x, size: x[..., :1, :1])
    assert "our result is wrong" in fails(capsys, "bench", "--only", "resnet_global")
    monkeypatch.setattr("graph_ops.rolling", lambda x, *arguments, **options: x)
    assert "our result is wrong" in fails(capsys, "bench", "--group", "image", "--only", "grey_box5")


def test_cache_shows_and_clears(capsys, fresh_kernels):
    main(["run", "model.onnx", *SHAPE])
    main(["cache"])
    assert ": 0 kernels" not in capsys.readouterr().out
    main(["cache", "clear"])
    assert ": 0 kernels" in capsys.readouterr().out
