"""Source with a C launch function, for programs that run without graph_ops."""

from __future__ import annotations

from graph_ops.definitions.build import task_of
from graph_ops.definitions.specs import Spec
from schedules.cpu import source as cpu
from schedules.cuda import source as cuda


def standalone_source(spec: Spec, target: str, architecture: str, name: str) -> tuple[str, str]:
    """The source and its function's declaration."""
    task = task_of(spec)
    if target == "cpu":
        return cpu.standalone_source(cpu.schedule(task, architecture).result, architecture, name)
    return cuda.standalone_source(cuda.schedule(task, architecture).result[0].build(), name)
