"""A recorded hidet task, with a plan for each set of inputs that it meets, forwards and backwards."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from graph_ops import compiler, memo
from graph_ops.definitions.dtypes import FLOATS, dtype_name
from graph_ops.definitions.specs import Problem, SourceSpec
from graph_ops.definitions.windows import Shape
from graph_ops.errors import naming
from graph_ops.runtime.memory import Memory
from graph_ops.runtime.plan import Plan
from graph_ops.runtime.targets import generation_target, resolve_target

NUMBERS = (int, float, np.number, np.bool_)  # what a scalar input may be given


class TaskPlans:
    """`text` is the task as `recorded_task.py` writes it."""

    def __init__(self, text: str, target: str) -> None:
        self.text, self.asked_target, first = text, target, generation_target(target)
        self._generated = functools.lru_cache(memo.CAPACITY)(self._generate)
        self._backward = functools.lru_cache(memo.CAPACITY)(self._generate_backward)
        self._key = object()  # not `self`, which the cache would keep alive
        self._spec, self._signature = self._generated(first.name, first.variant)
        self.target, self._title = first.name, f"task {self._signature.task!r}"
        self.input_dtypes: list[str] = self._signature.dtypes[: len(self._signature.names)]
        self.source: str = self._spec.source
        self.rules: list[str] = list(self._spec.details["rules"])

    def explain(self) -> str:
        """For each kernel: the window that was found, the rules that declined and why, and the rule that took it."""
        symbols = self._signature.symbols
        return re.sub(r"\bsize(\d+)", lambda found: str(symbols[int(found[1])]), self._spec.details["explanation"])

    def _generate(self, target: str, variant: str, *known: tuple[str, int]) -> tuple[SourceSpec, Any]:
        spec, signature = compiler.request("task", self.text, target, variant, dict(known))
        return spec, signature

    def _generate_backward(self, target: str, variant: str, needs: Sequence[bool], *known: tuple[str, int]) -> Any:
        with naming(self._title):
            return compiler.request("task_backward", self.text, target, variant, dict(known), needs)

    def _bound(self, arrays: Sequence[Any]) -> Any:
        with naming(self._title):
            return self._signature.bind([tuple(array.shape) for array in arrays], [*map(dtype_name, arrays)])

    def results(self, arrays: Sequence[Any]) -> list[tuple[Shape, str]]:
        """The shape and type of each result. The arrays' sizes may be PyTorch's symbols."""
        return [*zip(self._bound(arrays)[1], self._signature.dtypes[len(arrays) :], strict=True)]

    def _new_plan(self, device: int | None, arrays: Sequence[Any], needs: tuple[bool, ...]) -> Plan:
        shapes, dtypes = tuple(tuple(array.shape) for array in arrays), tuple(map(dtype_name, arrays))
        values, outputs, has_empty = self._bound(arrays)
        target, known = resolve_target(self.asked_target, device), []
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

    def plan(self, memory: Memory, arrays: Sequence[Any], needs: tuple[bool, ...] = ()) -> Plan:
        """With `needs`, it is the plan of the backward pass that gives those inputs' gradients."""
        key = self._key, memory.device, memory.layouts(arrays), needs
        return memo.recall(key, self._new_plan, memory.device, arrays, needs)
