"""A drawn call that is traced or exported must mean the same at other sizes, or else be refused with our reason."""

import io
import random
import warnings

import draws
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from containers import as_tensor, from_tensor
from helpers import seeds

import graph_ops

pytestmark = pytest.mark.slow
_EXPORTED = (
    "max",
    "min",
    "max",
    "min",
    "sum",
    "mean",
    "mean",
    "weighted_mean",
    "count",
    "range",
    "std",
    "var",
    "median",
)
_REFUSALS = "ONNX pools floats|no arithmetic on uint64|is exported without weights|a median is exported for"


class Drawn(torch.nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, x):
        """The second input and `where` come from the first, so that they follow its size."""
        call, options = self.call, dict(self.call.options)
        if "where" in options:
            options["where"] = x.float() > 0
        inputs = x if len(call.dtypes) == 1 else (x, x.float().nan_to_num().abs().clamp(max=9) + 1)
        return getattr(graph_ops, call.function)(inputs, draws.Range() if call.how == "range" else call.how, **options)


def _inputs(call):
    """An example with no size that a tracer would fix, and then inputs of other sizes."""
    generator, found = np.random.default_rng(call.seed), []
    for growth in ((2, 2), (0, 6), (0, 6), (3, 9)):
        shape = [size + generator.integers(*growth, endpoint=True) for size in call.shape]
        x = draws.drawn_values(call, generator, shape, call.dtypes[0])
        has_engines_nan = call.how in ("max", "min", "range") and not call.options.get("skipna")
        found.append(as_tensor(np.where(x != x, np.ones_like(x), x) if has_engines_nan else x))
    return found


def _assert_close(actual, expected, x):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.name not in draws.FLOATS:
        return np.testing.assert_array_equal(actual, expected)
    rounding = {"float16": 2e-3, "bfloat16": 2e-2}.get(expected.dtype.name, 1e-4)
    size = np.nanmax(abs(from_tensor(x).astype(float)), initial=1)
    return np.testing.assert_allclose(actual.astype(float), expected.astype(float), rounding, rounding * size)


def _exported(module, x, dynamo):
    if dynamo:
        shapes = (dict.fromkeys(range(x.dim()), torch.export.Dim.DYNAMIC),)
        program = torch.onnx.export(module, (x,), dynamic_shapes=shapes, input_names=["x"], verbose=False)
        return program.model_proto.SerializeToString()
    file, axes = io.BytesIO(), {"x": {axis: f"size{axis}" for axis in range(x.dim())}}
    torch.onnx.export(module, (x,), file, dynamo=False, dynamic_axes=axes, input_names=["x"], opset_version=18)
    return file.getvalue()


@pytest.mark.parametrize("seed", seeds(24))
def test_an_onnx_model_at_other_sizes(seed):
    call = draws.drawn(seed, container="torch", how=random.Random(seed).choice(_EXPORTED))
    call.dtypes[0] = call.dtypes[0].replace("bfloat16", "float32")  # which ONNX Runtime's NumPy interface lacks
    module, (example, *others) = Drawn(call).eval(), _inputs(call)
    try:
        with warnings.catch_warnings(action="ignore"):
            model = _exported(module, example, dynamo=seed % 3 == 0)
    except (graph_ops.GraphOpsError, torch.onnx.OnnxExporterError) as error:
        with pytest.raises(type(error), match=_REFUSALS):
            raise
        return
    session = onnxruntime.InferenceSession(model)
    ours = graph_ops.compile_onnx(onnx.load_from_string(model), "cpu")
    for x in (example, *others):
        for found in (session.run(None, {"x": x.numpy()}), ours.run({"x": x.numpy()})):
            _assert_close(found[0], module(x).numpy(), x)


@pytest.mark.parametrize("seed", seeds(8))
def test_a_pytorch_program_at_other_sizes(seed):
    module = Drawn(call := draws.drawn(seed, container="torch"))
    example, *others = _inputs(call)
    with warnings.catch_warnings(action="ignore"):
        if seed % 2:
            program = torch.jit.trace(module, (example,), check_trace=False)
        else:
            shapes = (dict.fromkeys(range(example.dim()), torch.export.Dim.DYNAMIC),)
            program = torch.export.export(module, (example,), dynamic_shapes=shapes).module()
    for x in others:
        expected, pairs = module(x), zip(module(example).shape, module(x).shape, strict=True)
        if seed % 2 or (1 not in x.shape and all((a == 1) == (b == 1) for a, b in pairs)):  # torch.export guards 1s
            _assert_close(from_tensor(program(x)), from_tensor(expected), x)
