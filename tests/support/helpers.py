"""Shared by the tests."""

import functools
import io
import os
import platform
import subprocess
import sys
import warnings
from pathlib import Path

import arm
import numpy as np
import onnx
import pytest

from graph_ops.definitions.dtypes import numpy_dtype
from graph_ops.definitions.specs import erase_sizes
from graph_ops.frontends.onnx import compile_onnx
from graph_ops.frontends.onnx.program import Program
from graph_ops.frontends.onnx.sessions import Session, Settings
from graph_ops.frontends.onnx.weights import Weights
from graph_ops.runtime import cuda
from graph_ops.runtime.kernels import KERNEL_TYPES
from graph_ops.runtime.targets import resolve_target
from graph_ops.testing.comparison import RELATIVE_ERROR, difference
from graph_ops.testing.peers import onnxruntime_runner

ROOT = Path(__file__).parents[2]
CUDA_TARGET = "cuda" if os.environ.get("GRAPH_OPS_TEST_TARGETS") == "cuda" else "cuda-sim"
needs_hidets_runtime = pytest.mark.skipif(platform.machine() != "x86_64", reason="hidet's runtime is for x86-64")


def seeds(count):
    """Each compiles a kernel, so there are few. GRAPH_OPS_TEST_EXAMPLES raises that for a long run."""
    return range(max(count, int(os.environ.get("GRAPH_OPS_TEST_EXAMPLES", 0))))


def allowance(value):
    """Rounding, of terms about as large as a typical result."""
    if isinstance(value, list):
        return max((allowance(item).max(initial=0) for item in value), default=0)
    if (value := np.asarray(value)).dtype.name not in RELATIVE_ERROR:
        return np.zeros(())
    sizes = abs(np.nan_to_num(value.astype(np.float64), posinf=0, neginf=0))
    return RELATIVE_ERROR[value.dtype.name] * (sizes + (np.median(sizes[sizes > 0]) if sizes.any() else 0.01))


def assert_same(actual, expected, looseness=1):
    """A looseness of 0 asks for equality."""
    actual, expected = (list(value) if isinstance(value, list | tuple) else [value] for value in (actual, expected))
    cause = difference(actual, expected, [looseness * allowance(value) for value in expected])
    assert cause is None, cause


def random_array(shape, dtype="float32", seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(numpy_dtype(dtype))


def awkward_array(shape, dtype="float32", seed=0):
    """Many ties, and in a float type some NaN and -inf."""
    random = np.random.default_rng(seed)
    x = random.integers(-9, 4, shape).astype(np.float64)
    if "float" in dtype:
        x[random.random(shape) < 0.05] = -np.inf
        x.flat[random.integers(0, x.size, 1 + x.size // 4000)] = np.nan
    return x > 1 if dtype == "bool" else x.astype(np.int64 if "int" in dtype else np.float64).astype(numpy_dtype(dtype))


def run_kernel(problem, inputs, target, rule=None, any_size=False, variant=None, kernel=None, **build):
    """Builds a kernel unless given one, and runs it into poisoned outputs. Returns them, and the kernel."""
    assert len(inputs) == len(problem.input_shapes)
    resolved = resolve_target(target)
    spec, sizes = erase_sizes(problem.spec) if any_size else (problem.spec, ())
    kernel = kernel or KERNEL_TYPES[target](
        KERNEL_TYPES[target].build(spec, variant or resolved.variant, rule, **build)
    )
    outputs = [
        np.full(s, 77, numpy_dtype(d)) for s, d in zip(problem.output_shapes, problem.output_dtypes, strict=True)
    ]
    if target == "cpu":
        addresses = [array.ctypes.data for array in (*inputs, *outputs)]
        arm.launching.arrays = lambda _: ([*inputs, *outputs], len(inputs))
        kernel.prepare(len(addresses), problem.counts + sizes, 3, 3, 0)(addresses, 0)
    elif target == "cuda":
        cuda.run_on_host_arrays(
            kernel.prepare(problem.counts + sizes, resolved.device), resolved.device, inputs, outputs
        )
    else:
        kernel.run_on_host_arrays(inputs, outputs, problem.counts + sizes)
    return outputs, kernel


def python(*arguments, check=True, cwd=None, **environment):
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=os.environ | environment, timeout=600)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def parse(text, opset=22):
    return onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1, "com.microsoft" : 1]>\n{text}'
    )


def random_inputs(model, size=2):
    stored = {tensor.name for tensor in model.graph.initializer}
    return {
        value.name: random_array(
            [dim.dim_value or size for dim in value.type.tensor_type.shape.dim],
            onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type).name,
            seed,
        )
        for seed, value in enumerate(model.graph.input)
        if value.name not in stored
    }


def check_against_runtime(model, inputs=None, target="cpu", looseness=50, **options):
    """Returns the compiled model's program, for a look at what was fused."""
    inputs = inputs or random_inputs(model)
    compiled = compile_onnx(model, target, **options)
    assert_same(compiled.run(inputs), onnxruntime_runner(model, 1)(inputs), looseness)
    return Program(model, **options)


def runtime_ops(program):
    return [node.origin.op_type for node in program.runtime_nodes]


def first_problem(model, shape):
    return next(iter(Program(model).descriptors.values())).bind(shape)[0]


def unoptimised(model):
    return Session(model, Weights(), Settings(optimises=False)).run


def built_runner(folder):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.register_custom_ops_library(str(folder / "kernels.so"))
    return functools.partial(onnxruntime.InferenceSession(folder / "model.onnx", options).run, None)


def export(module, x, dynamo=False, dynamic_axes=(), opset=17):
    import torch

    names = {"input_names": ["x"], "verbose": False}
    with warnings.catch_warnings(action="ignore"):
        if dynamo:
            shapes = (dict.fromkeys(dynamic_axes, torch.export.Dim.DYNAMIC),) if dynamic_axes else None
            return torch.onnx.export(module.eval(), (x,), dynamic_shapes=shapes, **names).model_proto
        file = io.BytesIO()
        axes = {"x": {axis: f"size{axis}" for axis in dynamic_axes}}
        torch.onnx.export(module.eval(), (x,), file, dynamo=False, dynamic_axes=axes, opset_version=opset, **names)
    return onnx.load_from_string(file.getvalue())


def as_module(function):
    import torch

    return type("Wrapped", (torch.nn.Module,), {"forward": lambda self, x: function(x)})()


@functools.cache
def backend_cases():
    from onnx.backend.test.loader import load_model_tests

    from graph_ops.frontends.onnx.converters import OPERATORS

    with warnings.catch_warnings(action="ignore"):
        return {
            case.name: case
            for case in load_model_tests(kind="node")
            if {n.op_type for n in case.model.graph.node} <= set(OPERATORS) and case.model.graph.node
        }


# The first counts taps beyond the padding in the divisor, and the second lets indices address the default shape.
# Each is against ONNX Runtime and PyTorch, and is only so in these versions.
DISPUTED_CASE = (
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
    if tuple(map(int, onnx.__version__.split(".")[:2])) >= (1, 24)
    else "test_maxunpool_export_with_output_shape"
)
