"""Runs a stretch of the graph in ONNX Runtime."""

from __future__ import annotations

import contextlib
import ctypes
import re
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from graph_ops.definitions.dtypes import numpy_dtype
from graph_ops.errors import ArgumentError, GraphOpsError, ToolError, one_line
from graph_ops.onnx_frontend.graph import Graph, to_array
from graph_ops.onnx_frontend.partition import Stretch, stretch_for
from graph_ops.onnx_frontend.tensors import DeviceTensor

CPU_PROVIDER, CUDA_PROVIDER = "CPUExecutionProvider", "CUDAExecutionProvider"
_NOT_IN_NUMPY = re.compile(r"tensor\((bfloat16|float[48]|u?int[24]\b)")
_USER_DEFINED = 2  # NumPy's `isbuiltin`, for the types of ml_dtypes
_FATAL_ONLY = 4  # its errors reach the user as ours


@contextlib.contextmanager
def _reporting() -> Iterator[None]:
    try:
        yield
    except (GraphOpsError, MemoryError):
        raise
    except Exception as error:  # its errors have no common base class
        raise ArgumentError(f"ONNX Runtime failed: {one_line(error)}") from error


def provider_names(providers: Sequence[Any] | None) -> list[str]:
    if providers is None:
        return [CPU_PROVIDER]
    import onnxruntime

    available = onnxruntime.get_available_providers()
    names = [provider[0] if isinstance(provider, tuple) else provider for provider in providers]
    if isinstance(providers, str) or not names or any(name not in available for name in names):
        raise ArgumentError(f"providers is {providers!r}; it must be a list drawn from {available}")
    if CUDA_PROVIDER in names:
        onnxruntime.preload_dlls()  # it does not find the CUDA libraries that pip installs by itself
    return names


def _declare(graph: Graph, name: str, value: Any) -> onnx.ValueInfoProto:
    """Types come from the first run. A size is declared only where inference predicted it, so it cannot vary."""
    if name in graph.inputs:
        return graph.inputs[name]
    if isinstance(value, list):
        element = helper.np_dtype_to_tensor_dtype(value[0].dtype) if value else onnx.TensorProto.FLOAT
        return helper.make_tensor_sequence_value_info(name, element, None)
    predicted, shape = graph.info(name).shape, None
    if predicted is not None and len(predicted) == len(value.shape):
        shape = [guess if guess == size else None for guess, size in zip(predicted, value.shape, strict=True)]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), shape)


def _model_of(graph: Graph, stretch: Stretch, values: Mapping[str, Any]) -> onnx.ModelProto:
    model = onnx.ModelProto(ir_version=max(graph.model.ir_version, 4), opset_import=graph.model.opset_import)
    if not model.opset_import:
        model.opset_import.append(helper.make_opsetid("", graph.opset))
    model.functions.extend(graph.model.functions)
    model.graph.name = "stretch"
    model.graph.node.extend(node.origin for node in stretch.nodes)
    model.graph.input.extend(_declare(graph, name, values.get(name)) for name in stretch.inputs)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in stretch.outputs)
    reads = dict.fromkeys([*(name for node in stretch.nodes for name in node.inputs), *stretch.outputs])
    model.graph.initializer.extend(graph.initializers[name] for name in reads if name in graph.initializers)
    model.graph.sparse_initializer.extend(graph.sparse[name] for name in reads if name in graph.sparse)
    return model


def _inputs_share_a_size(model: onnx.ModelProto) -> bool:
    """ONNX Runtime reuses buffers on the word of such a name, and then fails if the inputs only broadcast."""
    names = [{dim.dim_param for dim in value.type.tensor_type.shape.dim} - {""} for value in model.graph.input]
    return sum(map(len, names)) > len(set().union(*names))


def _as_feed(value: Any, as_ort_value: bool) -> Any:
    """ONNX Runtime's NumPy interface lacks the narrow types, or gives their bits as uint8, so they go as bytes."""
    from onnxruntime import OrtValue

    if not isinstance(value, np.ndarray) or value.dtype.isbuiltin != _USER_DEFINED:
        return OrtValue.ortvalue_from_numpy(value) if as_ort_value else value
    tensor = numpy_helper.from_array(value)
    feed = OrtValue.ortvalue_from_shape_and_type(value.shape, tensor.data_type)
    ctypes.memmove(feed.data_ptr(), tensor.raw_data, len(tensor.raw_data))
    return feed


def _as_array(result: Any) -> Any:
    if not _NOT_IN_NUMPY.match(result.data_type()):
        return np.array(result.numpy())
    raw = ctypes.string_at(result.data_ptr(), result.tensor_size_in_bytes())
    return to_array(onnx.TensorProto(data_type=result.element_type(), dims=result.shape(), raw_data=raw)).copy()


class Session:
    def __init__(
        self, graph: Graph, stretch: Stretch, threads: int, providers: Sequence[Any] | None, alone: bool
    ) -> None:
        self._graph, self.stretch, self._threads, self._providers, self._alone = (
            graph,
            stretch,
            threads,
            providers,
            alone,
        )
        self._session: Any = None
        self._gives_narrow_types = False
        self._predicted: dict[str, Any] = {}

    def _open(self, values: Mapping[str, Any]) -> Any:
        if self._predicted:  # the first run
            declared = [
                [_declare(self._graph, n, given[n]) for n in self._predicted] for given in (self._predicted, values)
            ]
            self._session, self._predicted = self._session if declared[0] == declared[1] else None, {}
        if self._session is None:
            import onnxruntime

            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads, options.log_severity_level = self._threads, _FATAL_ONLY
            if not self._alone:  # or its threads spin on the cores that the next step needs
                options.add_session_config_entry("session.force_spinning_stop", "1")
            model = _model_of(self._graph, self.stretch, values)
            options.enable_mem_reuse = not _inputs_share_a_size(model)
            self._session = onnxruntime.InferenceSession(
                model.SerializeToString(), options, self._providers or [CPU_PROVIDER], enable_fallback=False
            )
            if CUDA_PROVIDER in provider_names(self._providers) and CUDA_PROVIDER not in self._session.get_providers():
                self._session = None
                raise ToolError(f"ONNX Runtime could not load its {CUDA_PROVIDER}; check its CUDA and cuDNN libraries")
            self._gives_narrow_types = any(_NOT_IN_NUMPY.match(output.type) for output in self._session.get_outputs())
        return self._session

    def open_if_known(self) -> None:
        """Before any run, if inference gave each input's type, so that a node which cannot run is reported at once."""
        infos = {name: self._graph.info(name) for name in self.stretch.inputs if name not in self._graph.inputs}
        if all(info.dtype not in (None, "object") for info in infos.values()):
            predicted = {
                name: types.SimpleNamespace(
                    dtype=np.dtype(str(info.dtype)), shape=[n if isinstance(n, int) else -1 for n in info.shape or ()]
                )
                for name, info in infos.items()
            }
            with _reporting():
                self._open(predicted)
            self._predicted = predicted

    def run(self, values: Mapping[str, Any]) -> list[Any]:
        """An optional input that was not given keeps its initializer."""
        with _reporting():
            session, narrow = self._open(values), self._gives_narrow_types
            feeds = {name: _as_feed(values[name], narrow) for name in self.stretch.inputs if name in values}
            if narrow:
                return list(map(_as_array, session.run_with_ort_values(self.stretch.outputs, feeds)))
            return list(session.run(self.stretch.outputs, feeds))

    def run_on_device(self, values: Mapping[str, Any], device: int) -> list[DeviceTensor]:
        """Its inputs must be complete; it waits for its own outputs."""
        with _reporting():
            session = self._open(values)
            binding = session.io_binding()
            for name in (name for name in self.stretch.inputs if name in values):
                value = values[name]
                if isinstance(value, DeviceTensor):
                    element = helper.np_dtype_to_tensor_dtype(value.dtype)
                    binding.bind_input(name, "cuda", device, element, list(value.shape), value.address)
                else:
                    binding.bind_cpu_input(name, value)
            for name in self.stretch.outputs:
                binding.bind_output(name, "cuda", device)
            session.run_with_iobinding(binding)
            binding.synchronize_outputs()
            return [
                DeviceTensor(result.data_ptr(), tuple(result.shape()), _dtype(result.element_type()), (result, binding))
                for result in binding.get_outputs()
            ]


def _dtype(element_type: int) -> np.dtype[Any]:
    return numpy_dtype(helper.tensor_dtype_to_np_dtype(element_type).name)


def evaluate_constant(graph: Graph, name: str) -> Any:
    return Session(graph, stretch_for(graph, [name], set()), 1, None, alone=True).run({})[0]


def unoptimised_session(model: onnx.ModelProto) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level, options.enable_mem_reuse = 1, _FATAL_ONLY, False
    return onnxruntime.InferenceSession(model.SerializeToString(), options, [CPU_PROVIDER])
