"""A CUDA kernel's source and launch sizes, for both the GPU and the simulator."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from graph_ops.definitions.specs import Spec
from graph_ops.errors import ArgumentError

MAX_BLOCKS = 2**31 - 1
_OPERATORS: dict[str, Callable[..., int]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Multiply": operator.mul,
    "Div": operator.floordiv,
    "Mod": operator.mod,
    "LessThan": operator.lt,
    "LessEqual": operator.le,
    "Equal": operator.eq,
    "IfThenElse": lambda condition, a, b: a if condition else b,
    "least": min,
    "most": max,
}


def generate(spec: Spec, architecture: str, rule: str | None = None, candidate: int = 0) -> tuple[str, dict[str, Any]]:
    from graph_ops.definitions.build import task_of
    from schedules.cuda import source

    choice = source.schedule(task_of(spec), architecture, rule)
    chosen = choice.result[candidate]
    kernel = chosen.build()
    details = {"rule": choice.rule, "candidate": chosen.label, "candidates": len(choice.result)}
    return source.device_source(kernel), details | source.launch_details(kernel)


def _evaluate(formula: Any, sizes: Sequence[int]) -> int:
    if isinstance(formula, int):
        return formula
    if formula[0] == "size":
        return int(sizes[formula[1]])
    return _OPERATORS[formula[0]](*(_evaluate(part, sizes) for part in formula[1:]))


def grid_sizes(details: dict[str, Any], sizes: Sequence[int]) -> tuple[list[int], list[int]]:
    """The blocks of each launch, and the bytes of each workspace."""
    blocks, workspaces = (
        [_evaluate(formula, sizes) for formula in details[key]] for key in ("blocks", "workspace_bytes")
    )
    if max(blocks) > MAX_BLOCKS:
        raise ArgumentError(
            f"the input needs {max(blocks)} blocks, and a CUDA grid holds {MAX_BLOCKS}; split the batch"
        )
    return blocks, workspaces
