"""`compile_task`: any hidet task, lowered by the rules that the built-in operators use."""

from __future__ import annotations

import functools
import itertools
import numbers
import re
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from graph_ops import compiler, memo
from graph_ops.definitions.dtypes import FLOATS, dtype_name, numpy_dtype
from graph_ops.definitions.specs import Problem, SourceSpec
from graph_ops.errors import ArgumentError, ArgumentTypeError, naming, type_name
from graph_ops.frontends import dispatch
from graph_ops.frontends.array_kinds import is_torch
from graph_ops.runtime.execution import execute
from graph_ops.runtime.host_values import on_device
from graph_ops.runtime.memory import Memory
from graph_ops.runtime.memory.host import HOST
from graph_ops.runtime.memory.outputs import as_outputs, single_or_tuple
from graph_ops.runtime.plan import Plan
from graph_ops.runtime.targets import generation_target, resolve_target


class CompiledTask:
    """What `compile_task` returns. Call it with arrays in the order of the task's inputs."""

    def __init__(self, task: Any, target: str) -> None:
        self._task, self._title, self._asked, first = task, f"task {task.name!r}", target, generation_target(target)
        self._generated = functools.lru_cache(memo.CAPACITY)(self._generate)
        self._backward = functools.lru_cache(memo.CAPACITY)(self._generate_backward)
        self._key = object()  # not `self`, which the cache would keep alive
        self._spec, self._signature = self._generated(first.name, first.variant)
        self.target = first.name
        self.source: str = self._spec.source
        self.rules: list[str] = list(self._spec.details["rules"])

    def explain(self) -> str:
        """For each kernel: the window that was found, the rules that declined and why, and the rule that took it."""
        symbols = self._signature.symbols
        return re.sub(r"\bsize(\d+)", lambda found: str(symbols[int(found[1])]), self._spec.details["explanation"])

    def _generate(self, target: str, variant: str, *known: tuple[str, int]) -> tuple[SourceSpec, Any]:
        with naming(self._title):
            spec, signature = compiler.request("task", self._task, target, variant, dict(known))
        return spec, signature

    def _generate_backward(self, target: str, variant: str, needs: Sequence[bool], *known: tuple[str, int]) -> Any:
        with naming(self._title):
            return compiler.request("task_backward", self._task, target, variant, dict(known), needs)

    def _new_plan(self, device: int | None, arrays: Sequence[Any], needs: tuple[bool, ...]) -> Plan:
        """With `needs`, it is the plan of the backward pass."""
        shapes, dtypes = tuple(tuple(array.shape) for array in arrays), tuple(map(dtype_name, arrays))
        with naming(self._title):
            values, outputs, has_empty = self._signature.bind(shapes, dtypes)
        target, known = resolve_target(self._asked, device), []
        if (
            has_empty and values and (needs or any(0 not in shape for shape in outputs))
        ):  # the fast rules divide by sizes
            known, values = list(zip(self._signature.symbols, values, strict=True)), []
        given, results = (
            [*zip(shapes, dtypes, strict=True)],
            [*zip(outputs, self._signature.dtypes[len(shapes) :], strict=True)],
        )
        if needs:
            spec = self._backward(target.name, target.variant, needs, *known)
            given, results = (
                given + [form for form in results if form[1] in FLOATS],
                [*itertools.compress(given, needs)],
            )
        else:
            spec = self._generated(target.name, target.variant, *known)[0]
        (shapes, dtypes), (output_shapes, types) = (
            zip(*forms, strict=True) if forms else ((), ()) for forms in (given, results)
        )
        return Plan(Problem(spec, tuple(values), shapes, output_shapes, types, dtypes), target)

    def _plan(self, memory: Memory, arrays: Sequence[Any], needs: tuple[bool, ...] = ()) -> Plan:
        key = self._key, memory.device, memory.layouts(arrays), needs
        return memo.recall(key, self._new_plan, memory.device, arrays, needs)

    def __call__(self, *arrays: Any, out: Any = None) -> Any:
        names, hidet = self._signature.names, sys.modules["hidet"]
        if len(arrays) != len(names):
            raise ArgumentError(f"{self._title} takes the inputs {names}, and was given {len(arrays)}")
        if all(type(array) is np.ndarray for array in arrays):
            return self._run(HOST, arrays, out)
        if any(isinstance(array, hidet.Tensor) for array in arrays):
            if out is not None:
                raise ArgumentError("out is given, but hidet allocates its own outputs")
            results = self(*(array.torch() if isinstance(array, hidet.Tensor) else array for array in arrays))
            return single_or_tuple([*map(hidet.from_torch, results if isinstance(results, tuple) else [results])])
        is_number = [isinstance(array, numbers.Real | np.bool_) for array in arrays]
        tensors = [array for array, number in zip(arrays, is_number, strict=True) if not number]
        if any(map(is_torch, tensors)):
            dispatch.for_torch().refuse_transforms(self._title, tensors)
        trains = (
            out is None
            and all(map(is_torch, tensors))
            and bool(tensors)
            and dispatch.for_torch().needs_gradients(tensors)
        )
        memory = (
            dispatch.for_torch().memory_of(*tensors) if trains else dispatch.shared_memory(tensors, out, self._title)
        )
        with memory.current():
            given = [
                on_device(memory, np.asarray(array, numpy_dtype(dtype)), dtype) if number else array
                for array, dtype, number in zip(arrays, self._signature.dtypes, is_number, strict=False)
            ]
            if not trains:
                return self._run(memory, given, out)
            plans = self._plan(memory, given), self._plan(memory, given, tuple(each.requires_grad for each in given))
            passes = (functools.partial(execute, plan, memory) for plan in plans)
            return single_or_tuple(dispatch.for_torch().record_task(given, *passes))

    def _run(self, memory: Memory, arrays: Sequence[Any], out: Any) -> Any:
        return single_or_tuple(execute(self._plan(memory, arrays), memory, arrays, as_outputs(out)))


def compile_task(task: Any, target: str = "auto") -> CompiledTask:
    """Lowers a `hidet.ir.Task`. The result has `.rules`, `.source` and `.explain()`, and is built on its first call."""
    module = sys.modules.get("hidet.ir.task")
    if module is None or not isinstance(task, module.Task):
        raise ArgumentTypeError(f"task is a {type_name(task)}; it must be a hidet.ir.Task, such as an operator's .task")
    return CompiledTask(task, target)
