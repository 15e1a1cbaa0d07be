"""The one place where arrays become addresses. Each array is compared with what its kernel was built for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graph_ops.definitions.specs import PoolSpec, Problem
from graph_ops.errors import ArgumentError, ArgumentTypeError, type_name
from graph_ops.runtime.memory import Memory, Storage, TensorForm, inverse


def _strides(shape: Sequence[int], pitches: Sequence[Any] = ()) -> tuple[int, ...]:
    """Row-major strides, except where a pitch is given. The `pitches` end at the last axis."""
    strides, inner = list[int](), 1
    given = [*[None] * len(shape), *pitches]
    for size, pitch in zip(reversed(shape), reversed(given), strict=False):
        strides.insert(0, pitch.elements if pitch else inner)
        inner = strides[0] * max(size, 1)
    return tuple(strides)


def forms_of(problem: Problem) -> list[TensorForm]:
    """The forms of the inputs, then of the outputs, with their dimensions in the caller's order."""
    spec, forms, inputs = problem.spec, [], len(problem.input_shapes)
    shapes, dtypes = problem.input_shapes + problem.output_shapes, problem.input_dtypes + problem.output_dtypes
    for number, (shape, dtype) in enumerate(zip(shapes, dtypes, strict=True)):
        strides = _strides(shape, spec.each_pitch if isinstance(spec, PoolSpec) and number < len(spec.sources) else ())
        if any(repeated := problem.repeated[number] if number < len(problem.repeated) else ()):
            stored = _strides([1 if flag else size for size, flag in zip(shape, repeated, strict=True)])
            strides = tuple(0 if flag else stride for stride, flag in zip(stored, repeated, strict=True))
        order = problem.order if len(shape) == len(problem.order) else ()  # a parameter has fewer dimensions
        if order:
            shape, strides = (tuple(by_axis[place] for place in inverse(order)) for by_axis in (shape, strides))
        if number >= inputs and isinstance(spec, PoolSpec) and spec.stores_planar:
            strides = _strides(shape)
        name = "out" if number >= inputs else f"input {number}" if number else "the input"
        forms.append(TensorForm(name, shape, strides, dtype, number >= inputs, order))
    return forms


def check_array(memory: Memory, array: Any, form: TensorForm) -> Storage:
    """Raises unless the array has the form's kind, device, type and shape. Its layout may be another."""
    if not isinstance(array, memory.array_type):
        wanted = f"{memory.array_type.__module__}.{memory.array_type.__name__}"
        raise ArgumentTypeError(f"{form.name} is a {type_name(array)}; it must be a {wanted}, as the input is")
    found, expected = memory.storage(array), "the result has" if form.is_output else "it must have"
    if found.device != memory.device:
        here, there = ("the CPU" if n is None else f"GPU {n}" for n in (found.device, memory.device))
        raise ArgumentError(f"{form.name} is on {here} and the input on {there}; all must share a device")
    if found.shape != form.shape:
        raise ArgumentError(f"{form.name} has shape {found.shape}, but {expected} shape {form.shape}")
    if found.dtype != form.dtype:
        raise ArgumentTypeError(f"{form.name} has type {found.dtype}, but {expected} type {form.dtype}")
    if form.is_output and not found.is_writable:
        raise ArgumentError(f"{form.name} is read-only")
    return found


def _has_layout(found: Storage, form: TensorForm) -> bool:
    axes = zip(form.shape, form.strides, found.strides, strict=True)
    is_laid_out = all(size == 1 or stride * found.item_bytes == given for size, stride, given in axes)
    return 0 in form.shape or (is_laid_out and found.is_usable)


class Gate:
    """Checks arrays against their forms. It remembers the last fingerprint that passed, so a warm call is cheap."""

    def __init__(self, forms: Sequence[TensorForm]) -> None:
        self.forms = forms
        self._admitted: object = None
        self._misplaced: object = None

    def addresses(self, memory: Memory, given: Sequence[Any], allocated: Sequence[Any] = ()) -> list[int] | None:
        """The arrays' addresses, or None if they have the right shapes and types but not the kernel's layout.

        The `allocated` arrays come last. They were just made from their forms, so they need no fingerprint.
        """
        try:
            fingerprint: object = type(memory), memory.device, memory.fingerprint(given)
        except (AttributeError, RuntimeError):  # it is not a strided array of this kind, as the full check will say
            fingerprint = object()
        arrays = (*given, *allocated)
        if len(arrays) != len(self.forms):
            raise ArgumentError(f"the kernel takes {len(self.forms)} arrays, and was given {len(arrays)}")
        if fingerprint != self._admitted:
            if fingerprint == self._misplaced:
                return None
            storages = [check_array(memory, *pair) for pair in zip(arrays, self.forms, strict=True)]
            if not all(map(_has_layout, storages, self.forms)):
                self._misplaced = fingerprint
                return None
            self._admitted = fingerprint
        return [*map(memory.address_of, arrays)]
