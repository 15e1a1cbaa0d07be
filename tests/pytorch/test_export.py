"""A reducer of sums and extremes exports to standard ONNX nodes, which fuse back into one kernel."""

import numpy as np
import onnxruntime
import pytest
import torch
import user_reducers as own
from helpers import as_module, export, random_array

import graph_ops
from graph_ops.frontends.onnx.program import Program

pytestmark = pytest.mark.slow
X = torch.from_numpy(random_array((2, 3, 8, 12)))
P, DISK = torch.tensor(2.5), [[0, 1, 0], [1, 1, 1], [0, 1, 0]]
FUSED = {
    "GeM": lambda x: graph_ops.pool(x, own.GeM(P), output_size=1),
    "padded GeM": lambda x: graph_ops.pool(x, own.GeM(P), 3, 2, 1),
    "SoftPool": lambda x: graph_ops.pool(x, own.SoftPool(), 3, 2, 1),
    "global SoftPool": lambda x: graph_ops.pool(x, own.SoftPool(), output_size=1),
    "log-sum-exp": lambda x: graph_ops.pool(x, own.LogSumExp(), output_size=(2, 3)),
    "variance": lambda x: graph_ops.pool(x, own.Variance(), output_size=1),
    "range": lambda x: graph_ops.pool(x, own.Range(), 2, dilation=2),
    "sum and extreme": lambda x: graph_ops.pool(x, own.Mixed(P), 2),
    "global sum and extreme": lambda x: graph_ops.pool(x, own.Mixed(P), output_size=1),
    "two inputs": lambda x: graph_ops.pool((x, x * x), own.LocalImportance(), 3, 1),
}
OTHERS = {
    "for each channel": lambda x: graph_ops.pool(x, own.GeM(torch.tensor([1.0, 2, 3])), 3, 2, ceil_mode=True),
    "channels last": lambda x: graph_ops.pool(x, own.Mixed(P), (2, 3), 1, "same", channels_last=True),
    "where": lambda x: graph_ops.rolling(x, "mean", 4, axes=-1, mode="reflect", where=x[0, 0] > 0, fill=-1),
    "footprint": lambda x: graph_ops.rolling(x, "mean", footprint=DISK, axes=(3, 1), mode="constant", cval=2),
    "SSIM": lambda x: graph_ops.pool((x, x.sin()), own.Ssim(), stride=1, weights=(graph_ops.gaussian(0.5),) * 2),
    "BlurPool": graph_ops.nn.BlurPool2d(3),
}


@pytest.mark.parametrize("name", [*FUSED, *OTHERS])
@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.by_turns("dynamo")
def test_stock_runtime_and_our_kernels_agree_with_pytorch(name, dynamo):
    function = (FUSED | OTHERS)[name]
    model, expected = export(as_module(function), X, dynamo, [0] * (name in FUSED)), function(X).numpy()
    assert {node.domain for node in model.graph.node} == {""}
    ours = graph_ops.compile_onnx(model, "cpu")
    theirs = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": X.numpy()})[0]
    for actual in (theirs, ours.run({"x": X.numpy()})[0]):
        np.testing.assert_allclose(actual, expected, 1e-4, 1e-5)
    if name in FUSED:
        program = Program(model)
        assert (len(program.steps), [node.op for node in program.runtime_nodes]) == (1, [])


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: graph_ops.pool(x, own.StableSoftPool(), 2), "its reducer is not made only of sums"),
        (lambda x: graph_ops.pool(x, "quantile", 2, q=0.3), "'quantile' is not made only of sums"),
        (lambda x: graph_ops.rolling(x, "median", 13, axes=(2, 3)), "up to 128 taps"),
        (lambda x: graph_ops.rolling(x, "std", 3, where=x > 0), "without weights, masks, where"),
        (lambda x: graph_ops.segments(x, "median", torch.tensor([0, 2])), "segments are exported for floats"),
        (lambda x: graph_ops.expanding(x, "sum"), "ONNX can express only segments"),
        (lambda x: graph_ops.adaptive_max_pool2d(x, 5, True), "ONNX gives indices only"),
        (lambda x: graph_ops.rolling(x.int(), "mean", 3), "ONNX pools floats"),
    ],
)
@pytest.mark.parametrize("dynamo", [False, True])
def test_what_cannot_be_exported_says_why(function, reason, dynamo):
    with pytest.raises((ValueError, torch.onnx.OnnxExporterError), match=reason):
        export(as_module(function), X, dynamo)
