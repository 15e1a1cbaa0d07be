"""Runs a plan on arrays of any kind and layout. Every frontend ends here."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from graph_ops.definitions.broadcasts import without_broadcasts
from graph_ops.definitions.repairs import repairs_of
from graph_ops.definitions.specs import PoolSpec
from graph_ops.errors import ArgumentError
from graph_ops.runtime import pieces
from graph_ops.runtime.cpu import strided_copy
from graph_ops.runtime.memory import Memory
from graph_ops.runtime.memory.gate import Gate, check_array
from graph_ops.runtime.memory.outputs import check_out
from graph_ops.runtime.plan import MOST_WORKSPACE_BYTES, Plan, RunStatus

WarmCall = Callable[[Sequence[Any]], list[Any]]
_DONE, _WRONG_LAYOUT = RunStatus.DONE, RunStatus.WRONG_LAYOUT


def execute(plan: Plan, memory: Memory, inputs: Sequence[Any], out: Sequence[Any] | None = None) -> list[Any]:
    """Returns the results, which are the arrays of `out` if that is given."""
    if out is not None:
        check_out(memory, inputs, outputs := list(out), plan.gate.forms[: len(inputs)], plan.results)
        for array in outputs:
            memory.mark_changed(array)
        fill(plan, memory, inputs, outputs)
        return outputs
    outputs = [*map(memory.allocate, plan.results)]
    status = plan.run(memory, inputs, outputs)
    if status is not _DONE:
        if status is _WRONG_LAYOUT and plan.copies_views:  # `_complete` would do the same, at three times the cost
            status = plan.run(memory, [*map(memory.dense, inputs)], outputs)
        elif status is _WRONG_LAYOUT and (view_plan := plan.view_plans.get(memory.layouts(inputs))):
            arrays = zip(map(memory.bare, (*inputs, *outputs)), view_plan.gate.forms, strict=True)
            status = view_plan.run(memory, [array.reshape(form.shape) for array, form in arrays])
        if status is not _DONE:
            _complete(plan, memory, inputs, outputs, status)
    return outputs


def warm_call(plan: Plan, memory: Memory, inputs: Sequence[Any]) -> WarmCall | None:
    """What `execute` comes to for inputs with the fingerprint of these: it allocates the results, and launches.

    The gate checks these inputs now, so the caller must use it only for that fingerprint. The plan must be settled.
    It is None if the inputs need more than a launch.
    """
    forms, launch, address_of = plan.gate.forms, plan.launch, memory.address_of
    if plan.problem.failure or plan.workspace_bytes > MOST_WORKSPACE_BYTES:
        return None
    if plan.target.name != "cpu" and memory.device is None:
        return None
    if not Gate(forms[: len(inputs)]).addresses(memory, inputs):
        return None
    allocators = [*map(memory.allocator, plan.results)]
    threads, stream, workspace = memory.openmp_threads, memory.stream, memory.workspace

    def on_cpu(inputs: Sequence[Any]) -> list[Any]:
        outputs = [*map(operator.call, allocators)]
        if launch(map(address_of, (*inputs, *outputs)), threads()):
            _complete(plan, memory, inputs, outputs, RunStatus.FLOAT_RANGE_EXCEEDED)
        return outputs

    def on_gpu(inputs: Sequence[Any]) -> list[Any]:
        outputs = [*map(operator.call, allocators)]
        launch([*map(address_of, (*inputs, *outputs))], stream(), workspace)
        return outputs

    return on_cpu if memory.device is None else on_gpu


def fill(plan: Plan, memory: Memory, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
    """Computes the results into outputs that overlap nothing."""
    status = plan.run(memory, (*inputs, *outputs))
    if status is not _DONE:
        _complete(plan, memory, inputs, outputs, status)


def _complete(plan: Plan, memory: Memory, inputs: Sequence[Any], outputs: Sequence[Any], status: RunStatus) -> None:
    """Finishes a call whose first attempt had this `status`: by copies, in pieces, or by repairing overflows."""
    if (problem := plan.problem).repeated:
        plan = plan.for_problem(problem := without_broadcasts(problem))
    if isinstance(problem.spec, PoolSpec) and problem.spec.stores_planar:  # the copies below have the kernel's order
        problem = replace(problem, spec=replace(problem.spec, stores_planar=False))
    if problem.failure:  # the gate has not checked the arrays yet, because the flags' array was missing
        for array, form in zip((*inputs, *outputs), plan.gate.forms, strict=False):
            check_array(memory, array, form)
    if order := problem.order:  # from here on, the arrays have their dimensions in the kernel's order
        inputs, outputs = (
            [memory.permuted(memory.bare(array), order) if array.ndim == len(order) else array for array in arrays]
            for arrays in (inputs, outputs)
        )
        plan = plan.for_problem(problem := replace(problem, order=()))
    needs_copies = status is RunStatus.WRONG_LAYOUT and (
        not pieces.is_worth_reading_in_place(problem) or pieces.is_one_piece(plan, memory, inputs[0])
    )
    if needs_copies or (status is RunStatus.WORKSPACE_TOO_LARGE and not pieces.can_cut(problem)):
        status = _through_dense_copies(plan, memory, inputs, outputs)
    if status in (RunStatus.WRONG_LAYOUT, RunStatus.WORKSPACE_TOO_LARGE):
        status = pieces.run(plan, memory, [*map(memory.bare, inputs)], [*map(memory.bare, outputs)])
    if status is RunStatus.FLOAT_RANGE_EXCEEDED:
        for repair in repairs_of(problem):
            read = list(inputs)
            if isinstance(repair.spec, PoolSpec):
                read.insert(len(repair.spec.sources), outputs[0])
            fill(plan.for_problem(repair), memory, read, outputs[: len(repair.output_shapes)])


def _through_dense_copies(plan: Plan, memory: Memory, inputs: Sequence[Any], outputs: Sequence[Any]) -> RunStatus:
    dense, failure = [*map(memory.dense, outputs)], plan.problem.failure
    flags = [memory.empty(plan.problem.output_shapes[-1], "bool")] if failure else []
    copies = [strided_copy.dense(memory, array, plan.threads) for array in inputs]
    status = plan.run(memory, [*copies, *dense], flags, pieces.can_cut(plan.problem))
    if status is RunStatus.WRONG_LAYOUT:
        raise ArgumentError("an array's address is not a multiple of the size of its elements")
    if status is not RunStatus.WORKSPACE_TOO_LARGE:
        if flags and flags[0].any():
            raise ArgumentError(failure)
        for array, result in zip(outputs, dense, strict=True):
            if result is not array:
                memory.bare(array)[...] = result
    return status
