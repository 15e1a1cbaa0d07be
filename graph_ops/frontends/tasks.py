"""`compile_task`: any hidet task, lowered by the rules that the built-in operators use."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from graph_ops import compiler
from graph_ops.definitions.dtypes import numpy_dtype
from graph_ops.errors import ArgumentError, ArgumentTypeError, naming, type_name
from graph_ops.frontends import dispatch
from graph_ops.frontends.array_kinds import is_torch
from graph_ops.frontends.task_plans import NUMBERS, TaskPlans
from graph_ops.runtime.execution import execute
from graph_ops.runtime.host_values import on_device
from graph_ops.runtime.memory import Memory
from graph_ops.runtime.memory.host import HOST
from graph_ops.runtime.memory.outputs import as_outputs, single_or_tuple


class CompiledTask(TaskPlans):
    """What `compile_task` returns. Call it with arrays in the order of the task's inputs."""

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledTask, (self.text, self.asked_target)

    def __call__(self, *arrays: Any, out: Any = None) -> Any:
        if len(arrays) != len(names := self._signature.names):
            raise ArgumentError(f"{self._title} takes the inputs {names}, and was given {len(arrays)}")
        if any([is_torch(array) for array in arrays]):  # noqa: C419  (torch.compile cannot trace a generator here)
            if out is None:
                return single_or_tuple(dispatch.for_torch().run_task(self, arrays))
        elif all(type(array) is np.ndarray for array in arrays):
            return self._run(HOST, arrays, out)
        if any(is_hidets := [type_name(array) == "hidet.Tensor" for array in arrays]):
            if out is not None:
                raise ArgumentError("out is given, but hidet allocates its own outputs")
            results = self(
                *(array.torch() if is_one else array for array, is_one in zip(arrays, is_hidets, strict=True))
            )
            from_torch = sys.modules["hidet"].from_torch
            return single_or_tuple([*map(from_torch, results if isinstance(results, tuple) else [results])])
        memory = dispatch.shared_memory([array for array in arrays if not isinstance(array, NUMBERS)], out, self._title)
        with memory.current():
            given = [
                on_device(memory, np.asarray(array, numpy_dtype(dtype)), dtype) if isinstance(array, NUMBERS) else array
                for array, dtype in zip(arrays, self.input_dtypes, strict=True)
            ]
            return self._run(memory, given, out)

    def _run(self, memory: Memory, arrays: Sequence[Any], out: Any) -> Any:
        return single_or_tuple(execute(self.plan(memory, arrays), memory, arrays, as_outputs(out)))


def compile_task(task: Any, target: str = "auto") -> CompiledTask:
    """Lowers a `hidet.ir.Task`. The result has `.rules`, `.source` and `.explain()`, and is built on its first call."""
    module = sys.modules.get("hidet.ir.task")
    if module is None or not isinstance(task, module.Task):
        raise ArgumentTypeError(f"task is a {type_name(task)}; it must be a hidet.ir.Task, such as an operator's .task")
    with naming(f"task {task.name!r}"):
        return CompiledTask(compiler.request("task_text", task), target)
