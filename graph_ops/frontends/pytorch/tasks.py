"""`graph_ops::task`, the operator that runs a compiled task or its backward pass.

The backward pass takes the inputs and then the gradients of the float results, and gives the gradients that it `needs`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from graph_ops import memo
from graph_ops.errors import ArgumentError, ArgumentTypeError, type_name
from graph_ops.frontends.pytorch import export
from graph_ops.frontends.pytorch.autograd import below_autograd, record, recorded, with_gradients
from graph_ops.frontends.pytorch.derivatives import Derivative, Optionals, Tensors
from graph_ops.frontends.pytorch.operator import LIBRARY, one_at_a_time, register
from graph_ops.frontends.pytorch.tensors import are_ordinary, memory_of
from graph_ops.frontends.task_plans import NUMBERS, TaskPlans
from graph_ops.runtime.execution import execute

LIBRARY.define(
    "task(Tensor[] tensors, str task, int[] needs, str target) -> Tensor[]", tags=[torch.Tag.pt2_compliant_tag]
)
TASK = torch.ops.graph_ops.task.default
_task_of = memo.remembered(TaskPlans)


class _TaskDerivative(Derivative):
    def __init__(self, task: TaskPlans, needs: tuple[bool, ...], is_backward: bool) -> None:
        self._task, self._needs, self._is_backward = task, needs, is_backward

    def saved(self, inputs: Tensors, results: Tensors) -> Tensors:
        self._forms = [(y.shape, y.dtype) if y.is_floating_point() else None for y in results]
        return inputs

    def vjp(self, saved: Tensors, gradients: Optionals) -> Optionals:
        if self._is_backward:
            raise ArgumentError("a compiled task has a gradient, but no second derivative")
        pairs = zip(gradients, self._forms, strict=True)
        given = [saved[0].new_zeros(form[0], dtype=form[1]) if each is None else each for each, form in pairs if form]
        found = iter(_apply(self._task, [*saved, *given], self._needs))
        return [next(found) if need else None for need in self._needs]

    def jvp(self, saved: Tensors, tangents: Optionals) -> Optionals:
        raise ArgumentError("a compiled task has a gradient, but no forward-mode derivative")


def _launch(task: TaskPlans, needs: tuple[bool, ...], tensors: Tensors) -> list[Tensor]:
    memory = memory_of(*tensors)
    with memory.current():
        return execute(task.plan(memory, tensors[: len(task.input_dtypes)], needs), memory, tensors)


def _following(
    task: TaskPlans, needs: tuple[bool, ...], tensors: Tensors, run: Callable[[Tensors], Any], recording: Any
) -> list[Tensor]:
    """The results of `run`, with a derivative recorded if autograd follows any tensor."""
    if not any(followed := with_gradients(tensors)):
        return list(run(tensors))
    if not needs and are_ordinary(tensors):  # a task that has no gradient says so now, and not in the backward pass
        task.plan(memory_of(*tensors), tensors, followed)
    return list(recording(_TaskDerivative(task, followed, bool(needs)), run, tensors))


def _apply(task: TaskPlans, tensors: Tensors, needs: tuple[bool, ...] = ()) -> list[Tensor]:
    """Ordinary eager calls skip PyTorch's dispatcher."""
    if not are_ordinary(tensors):
        return list(TASK(list(tensors), task.text, [int(need) for need in needs], task.asked_target))
    return _following(task, needs, tensors, partial(_launch, task, needs), lambda *given: record(*given[:2], *given[2]))


def run_task(task: TaskPlans, arrays: Sequence[Any]) -> list[Tensor]:
    if export.is_under_way():
        raise ArgumentError("a compiled task cannot be exported to ONNX; write it with `fuse`, which can")
    first, tensors = [array for array in arrays if isinstance(array, Tensor)][0], []  # noqa: RUF015
    for array, dtype in zip(arrays, task.input_dtypes, strict=True):
        if not isinstance(array, (Tensor, *NUMBERS)):
            raise ArgumentTypeError(f"an input is a {type_name(array)}; with a torch input it must be a tensor")
        number: Any = array
        tensors.append(array if isinstance(array, Tensor) else first.new_full((), number, dtype=getattr(torch, dtype)))
    return _apply(task, tensors)


def _run(tensors: Tensors, text: str, needs: Sequence[int], target: str) -> list[Tensor]:
    return _launch(_task_of(text, target), tuple(map(bool, needs)), tensors)


def _fake(tensors: Tensors, text: str, needs: Sequence[int], target: str) -> list[Tensor]:
    if needs:
        return [x.new_empty(x.shape) for x in itertools.compress(tensors, needs)]
    forms = _task_of(text, target).results(tensors)
    return [tensors[0].new_empty(shape, dtype=getattr(torch, dtype)) for shape, dtype in forms]


def _autograd_kernel(keys: Any, tensors: Tensors, text: str, needs: Sequence[int], target: str) -> Any:
    def below(given: Tensors) -> Any:
        return below_autograd(TASK, keys, given, text, needs, target)

    return _following(_task_of(text, target), tuple(map(bool, needs)), tensors, below, recorded)


register(TASK, _run, _fake, partial(one_at_a_time, TASK))
LIBRARY.impl("task", _autograd_kernel, "Autograd", with_keyset=True)
