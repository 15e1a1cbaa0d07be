"""Everything that is decided about a model before anything is built."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from graph_ops.definitions.specs import Problem
from graph_ops.errors import ArgumentError, ArgumentTypeError, naming
from graph_ops.fusion import fuse as fuse_neighbours
from graph_ops.onnx_frontend.elementwise import Elementwise
from graph_ops.onnx_frontend.graph import Graph
from graph_ops.onnx_frontend.inference import check_shape, infer, info_of
from graph_ops.onnx_frontend.loading import load
from graph_ops.onnx_frontend.partition import Stretch, partition
from graph_ops.onnx_frontend.patterns import recognise
from graph_ops.onnx_frontend.placement import place_for_speed
from graph_ops.onnx_frontend.sessions import evaluate_constant
from graph_ops.runtime.plan import plain
from graph_ops.taskgraph.operators import UnpoolOperator
from graph_ops.taskgraph.steps import Step, TaskGraph

PLACEMENTS = ("ours", "fastest")


class Program:
    def __init__(
        self, model: object, placement: str = "ours", fuse: bool = True, shapes: dict[str, Sequence[int]] | None = None
    ) -> None:
        if placement not in PLACEMENTS:
            raise ArgumentError(f"placement is {placement!r}; it must be one of {', '.join(PLACEMENTS)}")
        self.model, self.files = load(model)
        self.unfused = partial(Program, self.model, placement, False, shapes) if fuse else None
        self.graph = Graph(self.model, evaluate_constant)
        self.graph.infos = infer(self.graph, shapes or {})
        self.tasks = TaskGraph(self.graph)
        if fuse:
            recognise(self.tasks)
            fuse_neighbours(self.tasks, Elementwise(self.graph))
        if placement == "fastest":
            place_for_speed(self.tasks)
        self.items = partition(self.tasks)
        self.steps = [item for item in self.items if isinstance(item, Step)]
        self.stretches = [item for item in self.items if isinstance(item, Stretch)]
        self._declared = {name: info_of(value) for name, value in self.graph.inputs.items()}
        places: dict[str, list[tuple[str, int]]] = {}
        for name, info in self._declared.items():
            for axis, size in enumerate(info.shape or ()):
                if isinstance(size, str):
                    places.setdefault(size, []).append((name, axis))
        self._namesakes = [found for found in places.values() if len(found) > 1]
        self._accepted: object = None
        self._required = set(self.graph.inputs) - self.graph.optional

    def known_problem(self, step: Step) -> Problem | None:
        """The step's problem at batch size 1, or the model's own, if no other size is symbolic."""
        names, output_shape = step.inputs, None
        if isinstance(step.parts[0].operator, UnpoolOperator) and len(names) == 3:
            names, output_shape = names[:2], self.graph.constant(names[2])
            if output_shape is None:
                return None
        infos = [self.graph.info(name) for name in names]
        batched = step.pool is None or step.pool.batched or not step.pool.channels_last
        batch = next((i.shape[0] for i in infos if i.shape and isinstance(i.shape[0], int)), 1) if batched else None
        shapes = [sizes for info in infos if info.dtype and (sizes := info.sizes(batch)) is not None]
        if len(shapes) < len(infos) or (output_shape is not None and infos[0].sizes() is None):
            return None
        with naming(step.title):
            return step.problem(shapes, [str(info.dtype) for info in infos], output_shape)

    def keeps_its_symbols(self, inputs: Mapping[str, Any]) -> bool:
        """Fusion takes sizes with one name to be equal. ONNX Runtime does not, and broadcasts them if it can."""
        return all(
            len({inputs[name].shape[axis] for name, axis in places if name in inputs}) <= 1
            for places in self._namesakes
        )

    def checked_inputs(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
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
