"""Our functions and modules export as few standard nodes, which suit any size and which we fuse back."""

import io
import pickle

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torchvision
from helpers import as_module, built_runner, export, random_array, runtime_ops, seeds

import graph_ops
import graph_ops.nn
from graph_ops import filters, pool, rolling, segments
from graph_ops.cli import main
from graph_ops.frontends.onnx.program import Program

pytestmark = pytest.mark.slow
X, OTHER = (torch.from_numpy(random_array(shape)) for shape in ((2, 3, 10, 11), (3, 3, 17, 14)))
OFFSETS, BOXES = torch.tensor([1, 2, 2, 7]), torch.tensor([[1, 1, 1, 9, 7.0], [0, -3, 2, 30, 4]])
ONE_KERNEL = {
    "bins": lambda x: graph_ops.adaptive_avg_pool2d(x, (3, 6)),
    "bins of maxima": lambda x: graph_ops.adaptive_max_pool2d(x, (None, 5)),
    "BlurPool": graph_ops.nn.BlurPool2d(3, 4),
    "mean and deviation": lambda x: torch.cat(pool(x, ["mean", "std"], output_size=1), 1),
    "sliding deviation": lambda x: rolling(x, "std", 3, axes=(2, 3), ddof=1),
    "strided variance": lambda x: pool(x, "var", (2, 3), 2, dilation=(2, 1)),
    "trailing": lambda x: rolling(x, "mean", 4, axes=-1, align="trailing"),
    "even": lambda x: rolling(x, "min", 4, axes=(2, 3), mode="reflect"),
    "median": lambda x: rolling(x, "median", 3, axes=(2, 3), mode="wrap"),
    "trailing median": lambda x: rolling(x, "median", 4, axes=2, align="trailing"),
    "segments": lambda x: segments(x, "sum", OFFSETS, axis=2, min_count=0),
    "top-hat": lambda x: filters.white_tophat(x, 4, axes=(2, 3)),
    "z-score": graph_ops.fuse(lambda x: (x - rolling(x, "mean", 5, axes=-1)) / rolling(x, "std", 5, axes=-1)),
    "RoIAlign": lambda x: graph_ops.roi_align(x, BOXES, (3, 2), 0.5, 2, True),
    "RoI maxima": lambda x: graph_ops.max_roi_pool(x, BOXES, 2),
}
SIZE_ARITHMETIC = {"Shape", "Gather", "Squeeze"}


def _check(model, function, x, target="cpu"):
    expected, feeds = function(x).numpy(), {"x": x.numpy()}
    stock = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)[0]
    for found in (stock, graph_ops.compile_onnx(model, target).run(feeds)[0]):
        assert found.shape == expected.shape
        np.testing.assert_allclose(found, expected, 1e-4, 1e-5)


@pytest.mark.parametrize("dynamic", [(), (0, 2, 3)], ids=["static", "dynamic"])
@pytest.mark.parametrize("dynamo", [False, True], ids=["legacy", "dynamo"])
@pytest.mark.parametrize("name", ONE_KERNEL)
@pytest.mark.by_turns("dynamic")
def test_they_fuse_back(name, dynamo, dynamic):
    model = export(as_module(ONE_KERNEL[name]), X, dynamo, dynamic, 18)
    assert {node.domain for node in model.graph.node} == {""}
    assert sum(node.op_type != "Constant" for node in model.graph.node) < 90
    _check(model, ONE_KERNEL[name], OTHER if dynamic else X)
    program = Program(model)
    assert len(program.steps) == 1
    assert set(runtime_ops(program)) <= (SIZE_ARITHMETIC if name == "mean and deviation" else set())


@pytest.mark.parametrize("dynamo", [False, True])
def test_max_pool1d_at_any_length(dynamo):
    model = export(module := graph_ops.nn.MaxPool1d(3, 2, 1), X[0], dynamo, (0, 2))
    _check(model, module, OTHER[0, :, :10])
    assert runtime_ops(Program(model)) == []


@pytest.mark.parametrize("seed", seeds(16))
def test_random_variances_and_medians_with_nan(seed):
    random = np.random.default_rng(seed)
    how, axes = ("var", "std", "median")[seed % 3], [(2,), (3,), (2, 3), (1, 3)][random.integers(4)]
    options = {
        "axes": axes,
        "mode": str(random.choice(["shrink", "shrink", "reflect", "mirror", "nearest", "constant"])),
        "align": str(random.choice(["center", "trailing"])),
        "step": int(random.integers(1, 3)),
        "skipna": bool(random.random() < 0.3),
        "min_count": int(random.choice([1, 1, 2])),
    } | ({} if how == "median" else {"ddof": int(random.integers(3))})
    size = tuple(int(random.integers(2, 5)) for _ in axes)
    options |= {"footprint": np.eye(3, dtype=bool)} if len(axes) == 2 and random.random() < 0.3 else {"size": size}

    def function(x):
        return rolling(x, how, **options)

    x = torch.where(OTHER.abs() < 0.05, torch.nan, OTHER + 100)
    _check(export(as_module(function), X, seed % 4 == 0, (0, 2, 3)), function, x)


class Clouds(torch.nn.Module):
    def __init__(self, how, by):
        super().__init__()
        self.how, self.by = how, by

    def forward(self, x, bounds):
        return segments(
            x, self.how, fill=0, **({"ids": bounds, "count": 5} if self.by == "ids" else {"offsets": bounds})
        )


def _exported_clouds(how, by, dynamo):
    arguments = (torch.rand(6, 4), torch.tensor([0, 2, 2, 3, 4, 4]))
    sizes = [{0: torch.export.Dim.DYNAMIC}] * 2
    options = {"dynamic_shapes": sizes} if dynamo else {"dynamic_axes": {"x": {0: "rows"}, "bounds": {0: "length"}}}
    file = None if dynamo else io.BytesIO()
    program = torch.onnx.export(
        Clouds(how, by).eval(), arguments, file, input_names=["x", "bounds"], dynamo=dynamo, verbose=False, **options
    )
    return program.model_proto if dynamo else onnx.load_from_string(file.getvalue())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize(("how", "by"), [("mean", "offsets"), ("max", "ids"), ("std", "ids"), ("min", "offsets")])
@pytest.mark.by_turns("dynamo")
def test_segments_of_new_lengths(how, by, dynamo, target, tmp_path):
    model, x = _exported_clouds(how, by, dynamo), random_array((40, 4))
    bounds = np.arange(40) * 7 % 4 if by == "ids" else np.array([2, 2, 9, 10, 30, 38, 38, 39])
    feeds, expected = {"x": x, "bounds": bounds}, Clouds(how, by)(x, bounds)
    assert any(each.kind == "segments" for each in Program(model).descriptors.values())
    onnx.save(model, given := tmp_path / "given.onnx")
    assert main(["build", str(given), "--output", str(tmp_path)]) == 0
    stock = onnxruntime.InferenceSession(given)
    for run in (
        lambda feeds: stock.run(None, feeds),
        graph_ops.compile_onnx(model, target).run,
        built_runner(tmp_path),
    ):
        np.testing.assert_allclose(run(feeds)[0], expected, 1e-4, 1e-5)
        for bad in (-1, 41):
            with pytest.raises(Exception, match=r"offsets|out of (data bounds|range)"):
                run(feeds | {"bounds": np.append(bounds[:-1], bad)})


class PyramidHead(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = torch.nn.Conv2d(3, 8, 3, 2)
        self.stages = torch.nn.ModuleList(
            torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(bins), torch.nn.Conv2d(8, 2, 1)) for bins in (1, 2, 3, 6)
        )

    def forward(self, x):
        x = self.stem(x)
        resized = (torch.nn.functional.interpolate(stage(x), x.shape[2:], mode="bilinear") for stage in self.stages)
        return torch.cat([x, *resized], 1)


@pytest.mark.parametrize("dynamo", [False, True])
def test_a_pspnet_head_runs_in_stock_runtime_at_a_new_size(dynamo, tmp_path):
    head, x = PyramidHead().requires_grad_(False), random_array((3, 3, 47, 30))
    expected = head(torch.from_numpy(x))
    graph_ops.nn.replace_pooling(head)
    onnx.save(model := export(head, torch.rand(2, 3, 41, 35), dynamo, (0, 2, 3)), given := tmp_path / "given.onnx")
    assert len(Program(model).steps) == 4
    assert "ReduceSum" not in runtime_ops(Program(model))
    assert main(["build", str(given), "--output", str(tmp_path)]) == 0
    np.testing.assert_allclose(built_runner(tmp_path)({"x": x})[0], expected, 1e-4, 1e-5)


def test_torchvisions_roi_align_is_swapped_pickled_and_restored():
    model = torch.nn.ModuleList([torchvision.ops.RoIAlign((3, 2), 0.5, -1, True)])
    expected = model[0](X, BOXES)
    assert graph_ops.nn.replace_pooling(model).replaced == ["0"]
    copied = pickle.loads(pickle.dumps(model))
    assert type(copied[0]) is graph_ops.nn.RoIAlign
    for boxes in (BOXES, [BOXES[1:, 1:], BOXES[:1, 1:]]):
        torch.testing.assert_close(copied[0](X, boxes), expected if boxes is BOXES else expected.flip(0))
    with pytest.raises(ValueError, match="batch index"):
        copied[0](X[:1], BOXES)
    assert graph_ops.nn.restore_pooling(copied).replaced == ["0"]
    assert type(copied[0]) is torchvision.ops.RoIAlign


def test_a_detectors_calls_are_redirected():
    pooler, arguments = torchvision.ops.MultiScaleRoIAlign(["a"], 3, 2), ({"a": X}, [BOXES[:1, 1:]] * 2, [(20, 22)] * 2)
    expected = pooler(*arguments)
    with graph_ops.nn.redirect_functional():
        torch.testing.assert_close(pooler(*arguments), expected)
        with pytest.raises(ValueError, match="batch index"):
            torchvision.ops.roi_align(X[:1], BOXES, 3)
