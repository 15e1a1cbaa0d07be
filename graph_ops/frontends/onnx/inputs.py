"""Checks a run's inputs against what the model declares."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from graph_ops.definitions.dtypes import dtype_name
from graph_ops.errors import ArgumentError, ArgumentTypeError, naming, type_name
from graph_ops.frontends import array_kinds, dispatch
from graph_ops.frontends.onnx.graph import Graph
from graph_ops.frontends.onnx.inference import check_shape, info_of
from graph_ops.runtime.memory import Memory
from graph_ops.runtime.memory.host import HOST, plain


class Inputs:
    def __init__(self, graph: Graph) -> None:
        self._declared = {name: info_of(value) for name, value in graph.inputs.items()}
        self._required = set(graph.inputs) - graph.optional
        self._accepted: object = None

    def checked(self, inputs: Mapping[str, Any]) -> tuple[dict[str, Any], Memory]:
        """The inputs, and the adapter for the kind of array that the outputs are to be.

        NumPy inputs like the last ones accepted are not checked again.
        """
        if type(inputs) is not dict or any(type(value) is not np.ndarray for value in inputs.values()):
            return self._check(inputs)
        signature = [(name, value.shape, value.dtype) for name, value in inputs.items()]
        if signature != self._accepted:
            self._check(inputs)
            self._accepted = signature
        return {name: plain(value) for name, value in inputs.items()}, HOST

    def _check(self, inputs: Mapping[str, Any]) -> tuple[dict[str, Any], Memory]:
        if not isinstance(inputs, Mapping):
            raise ArgumentTypeError(f"the inputs are a {type_name(inputs)}; pass a dict from name to array")
        values, others = {}, {}
        for name, value in inputs.items():
            declared = self._declared.get(name)
            if declared is None:
                raise ArgumentError(f"the model has no input {name!r}; its inputs are {sorted(self._required)}")
            if declared.dtype is not None:
                if array_kinds.is_torch(value) or isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ())):
                    others[name] = value
                elif isinstance(value, np.ndarray | np.generic) and not isinstance(value, np.ma.MaskedArray):
                    value = plain(np.asarray(value))
                else:
                    raise ArgumentTypeError(
                        f"input {name!r} is a {type_name(value)}; it must be a NumPy array, or a PyTorch or CuPy one"
                    )
                if dtype_name(value) != declared.dtype and declared.dtype != "object":
                    raise ArgumentTypeError(
                        f"input {name!r} has type {dtype_name(value)}, but the model takes {declared.dtype}"
                    )
                if value.shape != declared.shape:
                    check_shape(name, declared, value.shape)
            values[name] = value
        if missing := self._required.difference(values):
            raise ArgumentError(f"input {min(missing)!r} is missing; the model's inputs are {sorted(self._required)}")
        with naming(f"the inputs {list(others)}"):
            memory = dispatch.shared_memory(list(others.values()), None, "an ONNX model")
            if len({memory.storage(value).device for value in others.values()}) > 1:
                raise ArgumentError("they lie on different devices; all must share one")
        return values, memory
