"""`compile_task`: any hidet task, lowered by the rules that the built-in operators use."""

from __future__ import annotations

import functools
import numbers
import re
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from graph_ops import compiler, dispatch, memo
from graph_ops.definitions.dtypes import numpy_dtype
from graph_ops.definitions.specs import Problem, SourceSpec
from graph_ops.errors import ArgumentError, ArgumentTypeError, KernelFaultError, naming
from graph_ops.runtime.host_arrays import run_on_host
from graph_ops.runtime.outputs import as_outputs, single_or_tuple
from graph_ops.runtime.plan import Plan
from graph_ops.runtime.targets import generation_target, resolve_target


class CompiledTask:
    """What `compile_task` returns. Call it with arrays in the order of the task's inputs."""

    def __init__(self, task: Any, target: str) -> None:
        self._task, self._title, self._target = task, f"task {task.name!r}", generation_target(target)
        self._spec, self._signature = self._generated({})
        self._problem = functools.lru_cache(memo.CAPACITY)(self._bound)
        self._plan = functools.lru_cache(memo.CAPACITY)(self._new_plan)
        self.target = self._target.name
        self.source: str = self._spec.source
        self.rules: list[str] = list(self._spec.details["rules"])

    def explain(self) -> str:
        """For each kernel: the window that was found, the rules that declined and why, and the rule that took it."""
        symbols = self._signature.symbols
        return re.sub(r"\bsize(\d+)", lambda found: str(symbols[int(found[1])]), self._spec.details["explanation"])

    def _generated(self, known: dict[str, int]) -> tuple[SourceSpec, Any]:
        with naming(self._title):
            spec, signature = compiler.request("task", self._task, self._target.name, self._target.variant, known)
        return spec, signature

    def _bound(self, shapes: tuple[tuple[int, ...], ...], dtypes: tuple[str, ...]) -> Problem:
        with naming(self._title):
            values, outputs, has_empty = self._signature.bind(shapes, dtypes)
        spec, types = self._spec, tuple(self._signature.dtypes[len(shapes) :])
        if has_empty and values and any(0 not in shape for shape in outputs):  # the fast rules divide by sizes
            spec, values = self._generated(dict(zip(self._signature.symbols, values, strict=True)))[0], []
        return Problem(spec, tuple(values), shapes, tuple(outputs), types, dtypes)

    def _new_plan(self, *arrays: tuple[tuple[int, ...], np.dtype[Any]]) -> Plan:
        problem = self._problem(tuple(shape for shape, _ in arrays), tuple(dtype.name for _, dtype in arrays))
        return Plan(problem, resolve_target(self.target))

    def __call__(self, *arrays: Any, out: Any = None) -> Any:
        try:
            inputs = [(array.shape, array.dtype) for array in arrays if type(array) is np.ndarray]
            if len(inputs) == len(arrays) == len(self._signature.names):
                return single_or_tuple(run_on_host(self._plan(*inputs), arrays, as_outputs(out)))
            return self._call_with_any_arrays(arrays, out)
        except KernelFaultError as error:
            raise KernelFaultError(f"{self._title} reads outside a tensor: {error}") from None

    def _call_with_any_arrays(self, arrays: Sequence[Any], out: Any) -> Any:
        names, hidet = self._signature.names, sys.modules["hidet"]
        if len(arrays) != len(names):
            raise ArgumentError(f"{self._title} takes the inputs {names}, and was given {len(arrays)}")
        if any(isinstance(array, hidet.Tensor) for array in arrays) and out is None:
            tensors = [array.torch() if isinstance(array, hidet.Tensor) else array for array in arrays]
            results = self._call_with_any_arrays(tensors, None)
            return single_or_tuple(
                [hidet.from_torch(r) for r in (results if isinstance(results, tuple) else [results])]
            )
        given = [
            np.asarray(array, numpy_dtype(dtype)) if isinstance(array, numbers.Real | np.bool_) else array
            for array, dtype in zip(arrays, self._signature.dtypes, strict=False)
        ]

        def describe(shapes: Sequence[tuple[int, ...]], dtypes: Sequence[str]) -> Problem:
            return self._problem(tuple(shapes), tuple(dtypes))

        return dispatch.run(describe, given, out, self.target, False)


def compile_task(task: Any, target: str = "auto") -> CompiledTask:
    """Lowers a `hidet.ir.Task`. The result has `.rules`, `.source` and `.explain()`, and is built on its first call."""
    module = sys.modules.get("hidet.ir.task")
    if module is None or not isinstance(task, module.Task):
        raise ArgumentTypeError(
            f"task is a {type(task).__name__}; it must be a hidet.ir.Task, such as an operator's .task"
        )
    return CompiledTask(task, target)
