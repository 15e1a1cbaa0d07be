"""What an engine must still get right on a feature whose meaning ONNX's text leaves open.

Each check takes a case and an engine's outputs. It returns a difference that the open point cannot explain, or None.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graph_ops.definitions.dtypes import Array
from graph_ops.testing import reference
from graph_ops.testing.cases import Case
from graph_ops.testing.comparison import difference

Check = Callable[[Case, Sequence[Any]], str | None]


def _axes(case: Case) -> list[reference.Taps]:
    return reference.node_axes(case.op_type, case.attributes, case.inputs[0].shape[2:])


def _on_any_axis(flags: Sequence[Sequence[bool]]) -> Array:
    """Marks each window that is flagged along at least one axis."""
    return np.asarray(np.any(np.meshgrid(*flags, indexing="ij"), axis=0))


def _difference_outside(case: Case, outputs: Sequence[Any], excused: Any, number: int = 0) -> str | None:
    """Compares everything but the `excused` elements of output `number`. Shapes and types must always match."""
    outputs, expected = list(outputs), case.expected()
    if len(outputs) == len(expected) and np.shape(given := outputs[number]) == expected[number].shape:
        outputs[number] = np.where(excused, expected[number], given).astype(np.asarray(given).dtype)
    return case.difference(outputs)


def windows_without_nan(case: Case, outputs: Sequence[Any]) -> str | None:
    return _difference_outside(case, outputs, np.isnan(case.expected()[0]))


def windows_with_a_real_tap(case: Case, outputs: Sequence[Any]) -> str | None:
    is_empty = _on_any_axis([[not taps for taps in axis.positions] for axis in _axes(case)])
    return _difference_outside(case, outputs, is_empty)


def windows_without_overhang(case: Case, outputs: Sequence[Any]) -> str | None:
    axes = zip(_axes(case), case.attributes["kernel_shape"], strict=True)
    overhangs = _on_any_axis([[count < kernel for count in axis.padded_counts] for axis, kernel in axes])
    return _difference_outside(case, outputs, overhangs)


def values_but_not_indices(case: Case, outputs: Sequence[Any]) -> str | None:
    return _difference_outside(case, outputs, True, number=1)


def indices_of_any_maximum(case: Case, outputs: Sequence[Any]) -> str | None:
    """An index may name any tap of its own window that holds the maximum."""
    if cause := values_but_not_indices(case, outputs):
        return cause
    x, (values, indices), axes = case.inputs[0], outputs, _axes(case)
    for at, index in np.ndenumerate(indices):
        if not 0 <= index < x.size:
            return f"output 1 at {list(at)} is {index}, which is outside the input"
        position = tuple(map(int, np.unravel_index(index, x.shape)))
        is_tap = all(tap in axis.positions[out] for axis, out, tap in zip(axes, at[2:], position[2:], strict=True))
        if position[:2] != at[:2] or not is_tap or x[position] != values[at]:
            return f"output 1 at {list(at)} is {index}, which is no maximum of that window"
    return None


def all_but_the_last_window(case: Case, outputs: Sequence[Any]) -> str | None:
    """Each axis may have one window more or fewer. The windows that both sides have must agree."""
    (expected,), shapes = case.expected(), [np.shape(output) for output in outputs]
    if [len(shape) for shape in shapes] != [expected.ndim] or shapes[0][:2] != expected.shape[:2]:
        return case.difference(outputs)
    if np.any(abs(np.subtract(shapes[0], expected.shape)) > 1):
        return case.difference(outputs)
    shared = tuple(map(slice, np.minimum(shapes[0], expected.shape)))
    allowed = np.broadcast_to(reference.error_bound(case.op_type, case.attributes, case.inputs[0]), expected.shape)
    return difference([np.asarray(outputs[0])[shared]], [expected[shared]], [allowed[shared]])


def windows_at_any_shift(case: Case, outputs: Sequence[Any]) -> str | None:
    """A negative pad may be ignored, or may crop the input by half of itself, rounded either way."""
    x, shifts = case.inputs[0], []
    for size, axis in zip(x.shape[2:], _axes(case), strict=True):
        unread = size - 1 - axis.positions[-1][-1]
        shifts.append({0, unread // 2, (unread + 1) // 2})
    for starts in itertools.product(*shifts):
        cropped = x[tuple(slice(start, None) for start in (0, 0, *starts))]
        if replace(case, inputs=(cropped,)).difference(outputs) is None:
            return None
    return case.difference(outputs)


def any_empty_result(case: Case, outputs: Sequence[Any]) -> str | None:
    return None if [np.size(output) for output in outputs] == [0] * case.outputs else case.difference(outputs)


def elements_of_the_right_plane(case: Case, outputs: Sequence[Any]) -> str | None:
    """Whatever its bins, an RoI's result comes from its own image and channel, or stands for an empty bin."""
    if cause := _difference_outside(case, outputs, True):
        return cause
    x, rois = case.inputs
    empty = [0, -np.inf, np.finfo(x.dtype).min]
    is_element = np.zeros(outputs[0].shape, bool)
    for box, channel in np.ndindex(is_element.shape[:2]):
        is_element[box, channel] = np.isin(outputs[0][box, channel], [*x[int(rois[box, 0]), channel].flat, *empty])
    return _difference_outside(case, outputs, is_element)
