"""`out=`: one check, for every kind of array."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from graph_ops.definitions.dtypes import dtype_name
from graph_ops.definitions.specs import Problem
from graph_ops.errors import ArgumentError, ArgumentTypeError


def as_outputs(out: Any) -> Sequence[Any] | None:
    return out if out is None or isinstance(out, tuple | list) else (out,)


def single_or_tuple(results: Sequence[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


def check_out(
    problem: Problem, inputs: Sequence[Any], out: Sequence[Any], kind: type, overlap: Callable[[Any, Any], bool]
) -> None:
    if len(out) != len(problem.output_shapes):
        raise ArgumentError(f"out holds {len(out)} array(s), but there are {len(problem.output_shapes)} result(s)")
    for number, (array, shape, dtype) in enumerate(zip(out, problem.output_shapes, problem.output_dtypes, strict=True)):
        if not isinstance(array, kind):
            wanted = f"{kind.__module__}.{kind.__name__}"
            raise ArgumentTypeError(f"out is a {type(array).__name__}; it must be a {wanted}, as the input is")
        if tuple(array.shape) != shape:  # type: ignore[attr-defined]
            raise ArgumentError(f"out has shape {tuple(out[number].shape)}, but the result has shape {shape}")
        if dtype_name(array) != dtype:
            raise ArgumentTypeError(f"out has type {dtype_name(array)}, but the result has type {dtype}")
        if any(overlap(array, other) for other in (*inputs, *out[:number])):
            raise ArgumentError("out overlaps the input, or another array in out")
