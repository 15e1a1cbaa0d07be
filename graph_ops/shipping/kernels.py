"""A descriptor on a target, with a plan for each shape that it has met."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graph_ops import memo
from graph_ops.definitions.windows import Shape
from graph_ops.errors import ArgumentError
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
        """Checks the inputs and returns their plan. The kernel checks the values of indices and boxes."""
        step = self.descriptor
        if step.kind == "pool" and len(inputs) == 1:
            return self.plan_for(tuple(inputs[0].shape), ())
        more = tuple(inputs[2].ravel().tolist()) if step.takes_shape else (*inputs[1].shape, 0)[: step.takes_length]
        plan = self.plan_for(tuple(inputs[0].shape), more)
        names = {"unpool": ("", "indices"), "roi": ("", "rois", "batch_indices"), "segments": ("", "offsets")}.get(
            step.kind, ["an input"] * len(inputs)
        )
        for name, given, wanted in zip(names, inputs, plan.problem.input_shapes, strict=False):
            if given.shape != wanted:
                raise ArgumentError(f"{step.title}: {name} has shape {tuple(given.shape)}; it must be {wanted}")
        return plan
