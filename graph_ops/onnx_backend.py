"""ONNX's standard Backend interface: pass this module wherever a backend is wanted."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from graph_ops.errors import ArgumentError
from graph_ops.frontends.onnx import compile_onnx
from graph_ops.frontends.onnx.model import CompiledModel
from graph_ops.runtime.cuda import devices

__all__ = ["Backend", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class _Prepared(base.BackendRep):
    def __init__(self, model: CompiledModel) -> None:
        self._model = model

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        names = self._model.input_names
        if not isinstance(inputs, Mapping):
            inputs = [inputs] if isinstance(inputs, np.ndarray) else inputs
            if len(inputs) != len(names):
                raise ArgumentError(f"{len(inputs)} input(s) were given, but the model takes {names}")
            inputs = dict(zip(names, inputs, strict=True))
        return base.namedtupledict("Outputs", self._model.output_names)(*self._model.run(inputs))


class Backend(base.Backend):
    """Keyword arguments go to `compile_onnx`. A subclass may fix `target`."""

    target: str | None = None

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device == "CPU" or (device in ("CUDA", "CUDA:0") and devices.is_usable())

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> base.BackendRep:
        if device not in ("CPU", "CUDA", "CUDA:0"):
            raise ArgumentError(f"device is {device!r}; it must be 'CPU' or 'CUDA'")
        # ONNX's test runner passes its tolerances here too.
        options = {name: value for name, value in kwargs.items() if name not in ("rtol", "atol")}
        return _Prepared(compile_onnx(model, **{"target": cls.target or device[:4].lower(), **options}))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in zip(filter(None, node.input), inputs, strict=False)
        ]
        graph = helper.make_graph([node], "node", declared, [onnx.ValueInfoProto(name=n) for n in node.output if n])
        opsets = [helper.make_opsetid("", kwargs.pop("opset_version", 22))]
        return cls.prepare(helper.make_model_gen_version(graph, opset_imports=opsets), device, **kwargs).run(inputs)


is_compatible, prepare, supports_device = Backend.is_compatible, Backend.prepare, Backend.supports_device
run_model, run_node = Backend.run_model, Backend.run_node
