"""From a plain spec to its hidet task."""

from __future__ import annotations

from graph_ops.definitions.index_tasks import DEFINITIONS
from graph_ops.definitions.specs import PoolSpec, Spec
from graph_ops.definitions.tasks import pool_task, size_symbol
from schedules.ir import Expr
from schedules.task import KernelTask
from schedules.window import Axis


def task_of(spec: Spec) -> KernelTask:
    """Sizes that `erase_sizes` took out become the kernel's last arguments, in the same order."""
    symbols: list[Expr] = []

    def with_symbols(axis: Axis) -> Axis:
        if axis.is_static:
            return axis
        symbols.extend([size_symbol(f"{field}{len(symbols)}") for field in axis.size_fields])
        return axis.with_sizes(symbols[-len(axis.size_fields) :])

    spec = spec.map_axes(with_symbols)
    return pool_task(spec, symbols) if isinstance(spec, PoolSpec) else DEFINITIONS[spec.kind](spec, symbols)
