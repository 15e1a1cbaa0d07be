"""A descriptor on a target, with a plan for each shape that it has met."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graph_ops import memo
from graph_ops.definitions.index_problems import check_rois, check_unpool_indices
from graph_ops.definitions.windows import Shape
from graph_ops.errors import ArgumentError, naming
from graph_ops.graph.descriptors import Descriptor
from graph_ops.runtime.kernels import Sizing, kernel_for
from graph_ops.runtime.plan import Plan
from graph_ops.runtime.targets import Target


class StepKernel:
    """A step's kernel for any size is built at once, so that no call waits for a compiler."""

    def __init__(self, descriptor: Descriptor, target: Target, threads: int) -> None:
        self.descriptor, self._target, self._threads = descriptor, target, threads
        self._key = object()  # not `self`, which the cache would keep alive
        kernel_for(descriptor.spec, target)

    def plan_for(self, shape: Shape, more: Shape) -> Plan:
        return memo.recall((self._key, shape, more), self._new_plan, shape, more)

    def _new_plan(self, shape: Shape, more: Shape) -> Plan:
        problem, sizes = self.descriptor.bind(shape, more)
        return Plan(problem, self._target, self._threads, Sizing(general=(self.descriptor.spec, sizes)))

    def checked_plan(self, inputs: Sequence[Any]) -> Plan:
        """Checks the inputs and returns their plan. Indices and boxes on a GPU are left for the kernel to check."""
        step = self.descriptor
        if step.kind == "pool" and len(inputs) == 1:
            return self.plan_for(tuple(inputs[0].shape), ())
        more = tuple(inputs[2].ravel().tolist()) if step.takes_shape else (*inputs[1].shape, 0)[: step.kind == "roi"]
        plan = self.plan_for(tuple(inputs[0].shape), more)
        for given, wanted in zip(inputs, plan.problem.input_shapes, strict=False):
            if given.shape != wanted:
                name = {"pool": "an input", "unpool": "indices", "roi": "rois"}[step.kind]
                raise ArgumentError(f"{step.title}: {name} has shape {tuple(given.shape)}; it must be {wanted}")
        if step.kind != "pool" and isinstance(inputs[1], np.ndarray):
            with naming(step.title):
                if step.kind == "roi":
                    check_rois(inputs[1], inputs[0].shape[0])
                else:
                    check_unpool_indices(inputs[1], math.prod(plan.problem.output_shapes[0]))
        return plan
