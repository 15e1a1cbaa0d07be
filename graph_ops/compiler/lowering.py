"""The requests that the compiler's process answers. It imports hidet, but takes and returns only plain data."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from graph_ops._schedules.generate import (
    Declined,
    Definition,
    Generated,
    ImportedTask,
    UnsupportedError,
    as_data,
    check_differentiable,
    recorded,
    restored,
)
from graph_ops.compiler import nodes
from graph_ops.definitions.signatures import Signature
from graph_ops.definitions.specs import SourceSpec, Spec
from graph_ops.errors import ArgumentError


@contextmanager
def _reporting() -> Iterator[None]:
    try:
        yield
    except (Declined, UnsupportedError) as error:
        raise ArgumentError(str(error)) from None


def _library(definition: Definition, target: str, *choices: Any) -> tuple[str, dict[str, Any]]:
    generated = Generated(definition, target != "cpu", *choices)
    return generated.source.library(), generated.details()


@_reporting()
def library(spec: Spec, target: str, variant: str, rule: str | None, candidate: int) -> tuple[str, dict[str, Any]]:
    return _library(nodes.definition_of(spec), target, variant, rule, candidate)


@_reporting()
def standalone(spec: Spec, target: str, variant: str, name: str) -> tuple[str, str]:
    return Generated(nodes.definition_of(spec), target != "cpu", variant).source.standalone(name)


@_reporting()
def task_text(task: Any) -> str:
    """Records a user's task, always in their own process."""
    ImportedTask(task, {})  # its errors name what cannot be lowered
    return recorded(task)


@_reporting()
def task(text: str, target: str, variant: str, known: Mapping[str, int]) -> tuple[SourceSpec, Signature]:
    """The `known` symbols become constants."""
    foreign = ImportedTask(task := restored(text), known)
    definition = foreign.definition
    inputs, outputs, others = (
        [[as_data(size, definition.sizes) for size in shape] for shape in shapes] for shapes in foreign.shapes
    )
    assertions = [(as_data(test, definition.sizes), text) for test, text in foreign.assertions]
    names = [str(node.name) for node in task.inputs]
    signature = Signature(task.name, names, foreign.symbol_names, foreign.dtypes, inputs, outputs, others, assertions)
    return SourceSpec(*_library(definition, target, variant)), signature


@_reporting()
def task_backward(text: str, target: str, variant: str, known: Mapping[str, int], needs: Sequence[bool]) -> SourceSpec:
    foreign = ImportedTask(restored(text), known)
    try:
        return SourceSpec(*_library(foreign.definition, target, variant, None, 0, needs))
    except Declined:
        check_differentiable(foreign, needs)
        raise
