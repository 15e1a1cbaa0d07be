import re

import numpy as np
import onnx
import pytest
import torch
from helpers import export, parse, random_array
from onnx import numpy_helper
from onnxruntime import quantization

from graph_ops.cli import main
from graph_ops.frontends.onnx.model import CompiledModel


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = parse("g (float[1, 1, 4] x) => (y) { a = Add(x, w)  y = GlobalMaxPool(a) }")
    model.graph.initializer.append(numpy_helper.from_array(np.float32([1, 2, 9, 4]), "w"))
    onnx.save(model, "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    np.save("x.npy", random_array((1, 1, 4)))


def refusal(capsys, *arguments):
    assert main(list(arguments)) == 1
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "random data" not in line]
    return line


@pytest.mark.parametrize("read", ["m.onnx", "m.data", "x.npy"])
@pytest.mark.parametrize("link", [None, "symlink_to", "hardlink_to"])
def test_no_file_that_is_read_is_overwritten(read, link, tmp_path, capsys):
    before, output = (tmp_path / read).read_bytes(), tmp_path / ("pools.h" if link else read)
    if link:
        getattr(output, link)(tmp_path / read)
    assert "would overwrite" in refusal(capsys, "run", "m.onnx", "--input", "x.npy", "--output", str(output))
    if link and read != "x.npy":
        assert "would overwrite" in refusal(capsys, "emit", "m.onnx", "--target", "cpu", "--output", ".")
    assert (tmp_path / read).read_bytes() == before


def test_inputs_that_hold_no_tensor(tmp_path, capsys):
    np.savez("empty.npz")
    (tmp_path / "cat.png").write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(40))
    (tmp_path / "table.csv").write_text("time,value\n1,2\n")
    for name, cause in (("empty.npz", "holds no arrays"), ("cat.png", "is a PNG image"), ("table.csv", "time,value")):
        assert cause in refusal(capsys, "run", "m.onnx", "--input", name)


@pytest.mark.parametrize(
    ("names", "cause"), [(["y" * 70_000], "70000 characters"), (["../y", "__/y"], "a name of its own")]
)
def test_outputs_that_cannot_be_saved(names, cause, capsys):
    quoted = [f'"{name}"' for name in names]
    body = "  ".join(f"{name} = GlobalMaxPool(x)" for name in quoted)
    onnx.save(parse(f"g (float[1, 1, 4] x) => ({', '.join(quoted)}) {{ {body} }}"), "long.onnx")
    assert cause in refusal(capsys, "run", "long.onnx", "--output", "y.npz")


class Residual(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Conv2d(3 if n == 0 else 16, 16, 3, padding=1) for n in range(6))

    def forward(self, x):
        x = self.layers[0](x).relu()
        for layer in self.layers[1:]:
            x = (x + layer(x)).relu()
        return torch.nn.functional.max_pool2d(x.sin(), 3, 2).flatten(1).softmax(1)


def quantised(form):
    torch.manual_seed(0)
    onnx.save(export(Residual(), torch.zeros(1, 3, 16, 16), dynamic_axes=(2, 3)), "float.onnx")
    samples = iter([{"x": random_array((1, 3, 16, 16))}])
    reader = type("Reader", (), {"get_next": lambda self: next(samples, None)})()
    kinds = {"activation_type": quantization.QuantType.QUInt8, "op_types_to_quantize": ["Conv", "Add", "Relu"]}
    quantization.quantize_static(
        "float.onnx", "int8.onnx", reader, getattr(quantization.QuantFormat, form), reduce_range=True, **kinds
    )
    return ["int8.onnx", "--shape", "x=1,3,16,16"]


def test_emit_knows_the_shapes_after_onnx_runtimes_own_operators():
    arguments = quantised("QOperator")
    assert "QLinearAdd" in {node.op_type for node in onnx.load("int8.onnx").graph.node}
    assert main(["emit", *arguments, "--target", "cpu", "--output", "out"]) == 0


def with_outputs_changed(monkeypatch, change):
    run = CompiledModel.run
    monkeypatch.setattr(CompiledModel, "run", lambda *given: [change(y) for y in run(*given)])


@pytest.mark.slow
@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_check_allows_for_quantisation_steps_and_no_more(form, monkeypatch):
    arguments = ["run", *quantised(form), "--check"]
    assert main(arguments) == 0
    with_outputs_changed(monkeypatch, lambda y: y[:, ::-1])
    assert main(arguments) == 1


def test_check_is_exact_for_a_maximum_unless_told_otherwise(monkeypatch):
    onnx.save(parse("g (float[1, 1, 8] x) => (y) { y = MaxPool<kernel_shape = [2]>(x) }"), "max.onnx")
    with_outputs_changed(monkeypatch, lambda y: np.nextafter(y, np.float32(9)))
    statuses = [
        main(["run", "max.onnx", "--check", *options])
        for options in ([], ["--rtol", "1e-6"], ["--atol", "1e-6"], ["--atol", "1e-12"])
    ]
    assert statuses == [1, 0, 0, 1]


def test_check_holds_a_small_result_to_its_own_size(monkeypatch):
    onnx.save(
        parse("g (float[1, 1, 4] x) => (y) { a = Mul(x, x)  y = AveragePool<kernel_shape = [2], strides = [2]>(a) }"),
        "a.onnx",
    )
    np.save("x.npy", np.float32([[[1e3, 1e3, 0, 0]]]))
    assert main(["run", "a.onnx", "--input", "x.npy", "--check"]) == 0
    with_outputs_changed(monkeypatch, lambda y: y + np.float32([0, 4]))
    assert main(["run", "a.onnx", "--input", "x.npy", "--check"]) == 1


@pytest.mark.parametrize(
    ("form", "damage", "reason"),
    [
        ("json", ('"GlobalMaxPool"', '"GlobalMaxPool",'), r"json format: .* line \d+ column \d+"),
        ("textproto", ("op_type:", "op_type;"), r"textproto format: \d+:\d+ .*Expected"),
        ("onnxtxt", ("= Global", "= @Global"), r"onnxtxt format: .*line: \d+ column: \d+"),
    ],
)
@pytest.mark.filterwarnings("ignore:The onnxtxt format is experimental")
def test_a_typing_error_in_a_text_model_is_located(form, damage, reason, tmp_path, capsys):
    onnx.save(parse("g (float[1, 1, 4] x) => (y) { y = GlobalMaxPool(x) }"), path := tmp_path / "model.txt", form)
    path.write_text(path.read_text().replace(*damage), "utf-16")
    assert re.search(reason, refusal(capsys, "run", "model.txt"))
