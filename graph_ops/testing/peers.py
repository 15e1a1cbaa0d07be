"""Other engines, each prepared with the same number of threads."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Mapping
from typing import Any

import onnx

Runner = Callable[[Mapping[str, Any]], list[Any]]


def onnxruntime_runner(model: onnx.ModelProto, threads: int) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return lambda feeds: session.run(None, feeds)


def openvino_runner(model: onnx.ModelProto, threads: int) -> Runner:
    import openvino

    if any(value.type.tensor_type.elem_type == onnx.TensorProto.BFLOAT16 for value in model.graph.input):
        raise NotImplementedError("OpenVINO's NumPy interface has no bfloat16")
    core = openvino.Core()
    # Left to itself it would compute in bfloat16 on some CPUs, and pin the calling thread.
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
    request = core.compile_model(core.read_model(model.SerializeToString()), "CPU", settings).create_infer_request()
    return lambda feeds: list(request.infer(feeds, share_inputs=True, share_outputs=True).to_tuple())


def installed_onnx_engines() -> dict[str, Callable[[onnx.ModelProto, int], Runner]]:
    engines = {"onnxruntime": onnxruntime_runner, "openvino": openvino_runner}
    return {name: prepare for name, prepare in engines.items() if importlib.util.find_spec(name)}
