"""Checks a run's inputs against what the model declares."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from graph_ops.errors import ArgumentError, ArgumentTypeError
from graph_ops.onnx_frontend.graph import Graph
from graph_ops.onnx_frontend.inference import check_shape, info_of
from graph_ops.runtime.plan import plain


class Inputs:
    def __init__(self, graph: Graph) -> None:
        self._declared = {name: info_of(value) for name, value in graph.inputs.items()}
        self._required = set(graph.inputs) - graph.optional
        self._accepted: object = None

    def checked(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Inputs like the last ones accepted are not checked again."""
        if type(inputs) is not dict or any(type(value) is not np.ndarray for value in inputs.values()):
            return self._check(inputs)
        signature = [(name, value.shape, value.dtype) for name, value in inputs.items()]
        if signature != self._accepted:
            self._check(inputs)
            self._accepted = signature
        return {name: plain(value) for name, value in inputs.items()}

    def _check(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(inputs, Mapping):
            raise ArgumentTypeError(f"the inputs are a {type(inputs).__name__}; pass a dict from name to array")
        values = {}
        for name, value in inputs.items():
            declared = self._declared.get(name)
            if declared is None:
                raise ArgumentError(f"the model has no input {name!r}; its inputs are {sorted(self._required)}")
            if declared.dtype is not None:
                if not isinstance(value, np.ndarray | np.generic) or isinstance(value, np.ma.MaskedArray):
                    raise ArgumentTypeError(f"input {name!r} is a {type(value).__name__}; it must be a NumPy array")
                value = plain(np.asarray(value))
                if value.dtype != declared.dtype and declared.dtype != "object":
                    raise ArgumentTypeError(
                        f"input {name!r} has type {value.dtype}, but the model takes {declared.dtype}"
                    )
                if value.shape != declared.shape:
                    check_shape(name, declared, value.shape)
            values[name] = value
        if missing := self._required.difference(values):
            raise ArgumentError(f"input {min(missing)!r} is missing; the model's inputs are {sorted(self._required)}")
        return values
