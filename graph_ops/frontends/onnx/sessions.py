"""Opens and runs ONNX Runtime's sessions."""

from __future__ import annotations

import contextlib
import copy
import ctypes
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from graph_ops import forks
from graph_ops.definitions.dtypes import ALL, dtype_name, numpy_dtype
from graph_ops.errors import ArgumentError, GraphOpsError, ToolError, importing_for, one_line
from graph_ops.frontends.onnx.graph import Graph, to_array
from graph_ops.frontends.onnx.weights import Weights
from graph_ops.graph.dataflow import in_order
from graph_ops.runtime.cuda import gpu
from graph_ops.runtime.memory import Memory

CPU_PROVIDER, CUDA_PROVIDER = "CPUExecutionProvider", "CUDAExecutionProvider"
_NOT_IN_NUMPY = re.compile(r"tensor\((bfloat16|float[48]|u?int[24]\b)")
_USER_DEFINED = 2  # NumPy's `isbuiltin`, for the types of ml_dtypes
_FATAL_ONLY = 4  # a log level; its errors reach the user as our exceptions


@contextlib.contextmanager
def reporting() -> Iterator[None]:
    try:
        yield
    except (GraphOpsError, MemoryError):
        raise
    except Exception as error:  # its errors have no common base class
        raise ArgumentError(f"ONNX Runtime failed: {one_line(error)}") from error


@functools.cache
def _runtime() -> Any:
    with forks.postponed, importing_for("a model with nodes other than pools"):
        import onnxruntime
    return onnxruntime


def has_cuda_provider() -> bool:
    return CUDA_PROVIDER in _runtime().get_available_providers()


def on_host(inputs: Mapping[str, Any], memory: Memory) -> dict[str, Any]:
    return {name: memory.to_numpy(x) if isinstance(x, memory.array_type) else x for name, x in inputs.items()}


def provider_names(providers: Sequence[Any] | None) -> list[str]:
    if providers is None:
        return [CPU_PROVIDER]
    available = _runtime().get_available_providers()
    names = [provider[0] if isinstance(provider, tuple) else provider for provider in providers]
    if isinstance(providers, str) or not names or any(name not in available for name in names):
        raise ArgumentError(f"providers is {providers!r}; it must be a list drawn from {available}")
    if CUDA_PROVIDER in names:
        _runtime().preload_dlls()  # otherwise it does not find the CUDA libraries that pip installs
    return names


def _inputs_share_a_size(model: onnx.ModelProto) -> bool:
    """ONNX Runtime reuses buffers as if sizes of one name were equal, and then fails on a broadcast."""
    names = [{dim.dim_param for dim in value.type.tensor_type.shape.dim} - {""} for value in model.graph.input]
    return sum(map(len, names)) > len(set().union(*names))


def _as_feed(value: Any, as_ort_value: bool) -> Any:
    """ONNX Runtime's NumPy interface lacks the narrow types, or gives their bits as uint8, so they go as bytes."""
    if not isinstance(value, np.ndarray) or value.dtype.isbuiltin != _USER_DEFINED:
        return _runtime().OrtValue.ortvalue_from_numpy(value) if as_ort_value else value
    tensor = numpy_helper.from_array(value)
    feed = _runtime().OrtValue.ortvalue_from_shape_and_type(value.shape, tensor.data_type)
    ctypes.memmove(feed.data_ptr(), tensor.raw_data, len(tensor.raw_data))
    return feed


def _as_array(result: Any) -> Any:
    if not _NOT_IN_NUMPY.match(result.data_type()):
        return np.array(result.numpy())
    raw = ctypes.string_at(result.data_ptr(), result.tensor_size_in_bytes())
    return to_array(onnx.TensorProto(data_type=result.element_type(), dims=result.shape(), raw_data=raw)).copy()


def _numeric_type(text: str) -> str:
    """Our name for a type such as "tensor(float)", or nothing if no kernel of ours could hold it."""
    name = text.removeprefix("tensor(").removesuffix(")")
    name = {"float": "float32", "double": "float64"}.get(name, name)
    return name if name in ALL else ""


@dataclass(frozen=True)
class Settings:
    threads: int = 1
    providers: Sequence[Any] | None = None
    libraries: Sequence[str] = ()  # the paths of custom-operator libraries
    optimises: bool = True


def _open(model: onnx.ModelProto, weights: Weights, settings: Settings, saved_as: Path | None = None) -> Any:
    onnxruntime = _runtime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = settings.threads, _FATAL_ONLY
    options.enable_mem_reuse = not _inputs_share_a_size(model)
    if not settings.optimises:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    for library in settings.libraries:
        options.register_custom_ops_library(library)
    if held := {tensor.external_data[0].value: buffer for tensor, buffer in weights.held_in(model)}:
        options.add_external_initializers_from_files_in_memory([*held], [*held.values()], [*map(len, held.values())])
    if saved_as:
        options.optimized_model_filepath = str(saved_as)
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
        options.add_session_config_entry("session.disable_prepacking", "1")
    providers = settings.providers or [CPU_PROVIDER]
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers, enable_fallback=False)
    if CUDA_PROVIDER in provider_names(providers) and CUDA_PROVIDER not in session.get_providers():
        raise ToolError(f"ONNX Runtime could not load its {CUDA_PROVIDER}; check its CUDA and cuDNN libraries")
    return session


@reporting()
def save_optimised(model: onnx.ModelProto, weights: Weights, settings: Settings, path: Path) -> None:
    _open(model, weights, settings, path)


class Session:
    def __init__(self, model: onnx.ModelProto, weights: Weights, settings: Settings) -> None:
        with reporting():
            self._session = _open(model, weights, settings)
        self.outputs = self._session.get_outputs()
        self._gives_narrow_types = any(_NOT_IN_NUMPY.match(output.type) for output in self.outputs)

    def run(self, inputs: Mapping[str, Any]) -> list[Any]:
        with reporting():
            feeds = {name: _as_feed(value, self._gives_narrow_types) for name, value in inputs.items()}
            if self._gives_narrow_types:
                return list(map(_as_array, self._session.run_with_ort_values(None, feeds)))
            return list(self._session.run(None, feeds))

    def run_on_device(self, inputs: Mapping[str, Any], memory: Memory) -> list[Any]:
        """Runs under the CUDA provider. A model with values that a GPU cannot hold is run on host copies instead."""
        dtypes = [_numeric_type(output.type) for output in self.outputs]
        if not all(dtypes) or not all(isinstance(x, np.ndarray | memory.array_type) for x in inputs.values()):
            return self.run(on_host(inputs, memory))
        assert memory.device is not None
        tensors = {
            name: memory.dense(memory.from_numpy(x) if isinstance(x, np.ndarray) else x) for name, x in inputs.items()
        }
        with gpu.queue(memory.device, memory.stream()) as queue:
            with reporting():
                binding = self._session.io_binding()
                for name, tensor in tensors.items():
                    element = helper.np_dtype_to_tensor_dtype(numpy_dtype(dtype_name(tensor)))
                    address = memory.storage(tensor).address
                    binding.bind_input(name, "cuda", memory.device, element, list(tensor.shape), address)
                for output in self.outputs:
                    binding.bind_output(output.name, "cuda", memory.device)
                queue.wait()  # ONNX Runtime reads the inputs on a stream of its own
                self._session.run_with_iobinding(binding)
                values = binding.get_outputs()
            results = [memory.empty(value.shape(), dtype) for value, dtype in zip(values, dtypes, strict=True)]
            for value, result in zip(values, results, strict=True):
                queue.copy(value.data_ptr(), memory.storage(result).address, value.tensor_size_in_bytes())
            queue.wait()  # its memory is reused once the values are dropped
        return results


def inferred_by_runtime(
    model: onnx.ModelProto, weights: Weights, settings: Settings, names: Sequence[str]
) -> list[onnx.ValueInfoProto]:
    asked = copy.copy(model)
    del asked.graph.output[:], asked.graph.value_info[:]
    asked.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return [
        helper.make_tensor_value_info(
            value.name, getattr(onnx.TensorProto, value.type[len("tensor(") : -1].upper()), value.shape or None
        )
        for value in Session(asked, weights, replace(settings, optimises=False)).outputs
    ]


def session_for_part(graph: Graph, names: Sequence[str], given: Sequence[str] = (), optimises: bool = True) -> Session:
    """Computes the values with these `names` from the `given` ones, which may have any shape, and from constants."""
    nodes = in_order(names, lambda name: None if name in given else graph.producers.get(name))
    reads = dict.fromkeys([*names, *(read for node in nodes for read in node.inputs if read not in given)])
    alone = onnx.GraphProto(node=[node.origin for node in nodes], output=[onnx.ValueInfoProto(name=n) for n in names])
    for name in given:
        element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(graph.info(name).dtype))
        alone.input.append(onnx.helper.make_tensor_value_info(name, element, None))
    alone.initializer.extend(graph.initializers[read] for read in reads if read in graph.initializers)
    alone.initializer.extend(
        numpy_helper.from_array(np.asarray(graph.constant(n)), n) for n in reads if n in graph.captured
    )
    alone.sparse_initializer.extend(graph.sparse[read] for read in reads if read in graph.sparse)
    return Session(graph.model.around(alone), graph.model.weights, Settings(optimises=optimises))


def evaluate_constant(graph: Graph, name: str) -> Any:
    return session_for_part(graph, [name]).run({})[0]
