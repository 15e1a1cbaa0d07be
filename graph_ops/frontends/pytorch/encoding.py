"""A request as the arguments of our operator: JSON text, and a list of sizes.

Stored programs hold both. The text is an object with a "version" and the fields of `Request`, by name; a field that has
its default is left out. The window's integers travel as the sizes instead, so that they can be symbolic: `_AXIS_SIZES`
for each pooled axis, and then a backward pass's `input_sizes`.

A chain's text has its terms as rows for `from_table`, and the text of each request. Their sizes follow one another.
"""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Sequence
from typing import Any

from graph_ops import memo
from graph_ops.definitions.bounds import DECAYS, KINDS, Bounds
from graph_ops.definitions.chains import TermChain
from graph_ops.definitions.dtypes import ALL, FLOATS
from graph_ops.definitions.requests import Gradient, Reduction, Request
from graph_ops.definitions.terms import Term, from_table, number_of, subterms
from graph_ops.definitions.terms.operators import OPERATORS
from graph_ops.definitions.windows import BORDER_MODES, FITS, AxisWindow, Window, check_range
from graph_ops.errors import ArgumentError, one_line
from graph_ops.frontends.pytorch.dynamo import constant, constant_result

_VERSION = 1
_AXIS_SIZES = 8  # kernel, stride, dilation, begin, end, bins, and the two sides of the border


def _as_json(value: Any) -> Any:
    if not hasattr(value, "_fields"):
        return [*map(_as_json, value)] if isinstance(value, tuple) else value
    fields, defaults = value._asdict().items(), value._field_defaults
    return {
        name: _as_json(field_value)
        for name, field_value in fields
        if name not in defaults or repr(field_value) != repr(defaults[name])
    }


@constant_result
def _text(axes: Any, window: Any, reduction: Any, gradient: Any, rest: Any) -> str:
    """It takes the records as plain tuples, since torch.compile cannot pass it named ones."""
    kinds = (axis and AxisWindow(fit=axis[0], mode=axis[1], bounds=axis[2] and Bounds(*axis[2])) for axis in axes)
    request = Request(Window(tuple(kinds), *window), Reduction(*reduction), *rest)._replace(
        gradient=gradient and Gradient(*gradient)
    )
    return json.dumps({"version": _VERSION, **_as_json(request)}, separators=(",", ":"))


def encode(request: Request) -> tuple[str, list[int]]:
    window, reduction, gradient = request.window, request.reduction, request.gradient
    # Before PyTorch 2.12, torch.compile can neither slice a named tuple nor iterate over a property of one.
    sizes: list[Any] = [size for axis in window.axes if axis is not None for size in (*tuple(axis)[:6], *axis.border)]
    text = _text(
        tuple(
            [
                None if axis is None else (axis.fit, axis.mode, None if axis.bounds is None else tuple(axis.bounds))
                for axis in window.axes
            ]
        ),
        (constant(window.fill), *tuple(window)[2:]),
        tuple(
            reduction._replace(
                argument=constant(reduction.argument),
                min_count=constant(reduction.min_count),
                ddof=constant(reduction.ddof),
                fill=constant(reduction.fill),
            )
        ),
        None if gradient is None else tuple(gradient)[:-1],
        tuple(request)[2:],
    )
    return text, sizes if gradient is None else [*sizes, *gradient.input_sizes]


def _as_tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _as_tuples(member) for name, member in value.items()}
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def _has_valid_bounds(request: Request) -> bool:
    pooled = request.window.pooled
    if not any(axis.bounds for axis in pooled):
        return True
    bounds, has_taps = request.window.bounds, request.window.footprint or request.weight_axes or pooled[0].mode
    if bounds is None or len(pooled) > 1 or has_taps or pooled[0].fit != ("bins" if bounds.are_disjoint else "floor"):
        return False
    return bounds.kind in KINDS and bounds.dtype in ("int32", "int64") and bounds.decay in DECAYS


@memo.remembered
def parsed(text: str) -> Request:
    """A program may come from anywhere, and its names of types go into generated source, so it is checked."""
    try:
        fields = _as_tuples(json.loads(text))
        if (version := fields.pop("version")) != _VERSION:
            raise ValueError(f"it has version {version}, and this release reads {_VERSION}")
        axes = tuple(None if axis is None else AxisWindow(**axis) for axis in fields["window"]["axes"])
        axes = tuple(axis and axis._replace(bounds=axis.bounds and Bounds(**axis.bounds)) for axis in axes)  # type: ignore[arg-type]
        window, reduction = Window(**{**fields["window"], "axes": axes}), Reduction(**fields["reduction"])
        gradient = Gradient(**fields["gradient"]) if "gradient" in fields else None
        request = Request(**{**fields, "window": window, "reduction": reduction, "gradient": gradient, "taps": None})
        dtypes = {
            reduction.index_dtype,
            reduction.result_dtype,
            *reduction.other_dtypes,
            *((gradient.index_dtype, *gradient.input_dtypes) if gradient else ()),
        }
        has_names = dtypes <= {"", *ALL} and all(a.fit in FITS and a.mode in ("", *BORDER_MODES) for a in window.pooled)
        has_numbers = all(
            type(n) in (int, float)
            for n in (window.fill, reduction.argument or 0, reduction.min_count, reduction.ddof, reduction.fill or 0)
        )
        has_numbers = has_numbers and type(reduction.samples) is int and type(reduction.is_aligned) is bool
        spans = [number for weight_axes in request.weight_axes for number in weight_axes or ()]
        has_taps = set(window.footprint) <= {"0", "1"} and set(spans) <= set(range(len(axes)))
        has_taps = has_taps and all(type(number) is int and number >= 0 for number in request.centre or ())
        has_taps = has_taps and len(request.weight_axes) in (0, request.parameters)
        if not (
            has_names
            and has_numbers
            and has_taps
            and _has_valid_bounds(request)
            and sorted(request.order) in ([], list(range(len(axes))))
        ):
            raise ValueError("a field has a value that it cannot take")
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise ArgumentError(f"the stored request cannot be read: {one_line(error)}") from None
    return request


def _has_real_centre(axes: Sequence[AxisWindow | None], centre: Sequence[int]) -> bool:
    """A kernel reads it with no check."""
    long = [axis for axis in axes if axis and axis.kernel > 1]
    is_plain = all(a.fit == "floor" and (a.kernel > 1 or not a.begin + a.end + sum(a.border)) for a in axes if a)
    return (
        is_plain
        and len(long) == len(centre)
        and all(
            axis.begin + axis.border[0] <= number * axis.dilation < axis.extent - axis.end - axis.border[1]
            for axis, number in zip(long, centre, strict=True)
        )
    )


def decode(text: str, sizes: Sequence[int]) -> Request:
    """Only the number of bins and the input's sizes stay symbolic, since kernels take those as arguments."""
    request, axes, left = parsed(text), [], list(sizes)
    if len(left) != _AXIS_SIZES * len(request.window.pooled) + len(request.window.axes) * request.is_backward:
        raise ArgumentError(f"the stored request does not take {len(left)} sizes")
    for axis in request.window.axes:
        if axis is not None:
            (kernel, stride, dilation, begin, end), bins, (before, after) = (
                map(int, left[:5]),
                left[5],
                map(int, left[6:8]),
            )
            check_range("the kernel, stride and dilation", (kernel, stride, dilation), 1)
            check_range("the pads and borders", (begin, end, before, after), 0)
            if axis.bounds and (kernel, stride, begin, end) != (1, 1, 0, 0):
                raise ArgumentError("the stored request has both a kernel and bounds")
            axis, left = (
                AxisWindow(
                    kernel, stride, dilation, begin, end, bins, axis.fit, (before, after), axis.mode, axis.bounds
                ),
                left[8:],
            )
        axes.append(axis)
    if request.window.footprint and len(request.window.footprint) != math.prod(axis.kernel for axis in axes if axis):
        raise ArgumentError("the stored request's footprint does not have the shape of its window")
    if request.centre is not None and not _has_real_centre(axes, request.centre):
        raise ArgumentError("the stored request's center is not an element of its input")
    gradient = request.gradient and request.gradient._replace(input_sizes=tuple(left))
    return request._replace(window=request.window._replace(axes=tuple(axes)), gradient=gradient)


def chain_text(fields: tuple[Any, Any, Any], requests: Sequence[tuple[str, int]]) -> str:
    """`fields` are a `TermChain`'s, apart from its requests. Each of those is its text and its number of sizes."""
    dtypes, results, numbers = fields
    rows = {term: number for number, term in enumerate(subterms(results))}
    table = [[t.op, t.dtype, number_of(t) if t.op == "constant" else t.value, [rows[a] for a in t.args]] for t in rows]
    named = {"dtypes": dtypes, "numbers": numbers, "terms": table, "results": [rows[term] for term in results]}
    return json.dumps({"version": _VERSION, **named, "requests": requests}, separators=(",", ":"))


@memo.remembered
def encode_chain(chain: TermChain) -> tuple[str, list[int]]:
    encoded = [encode(request) for request in chain.requests]
    text = chain_text((chain.dtypes, chain.results, chain.numbers), [(text, len(sizes)) for text, sizes in encoded])
    return text, [size for _, sizes in encoded for size in sizes]


def _is_valid(term: Term, dtypes: Sequence[str], numbers: Sequence[int], requests: int) -> bool:
    counts = {"array": len(dtypes), "number": numbers[term.dtype not in FLOATS], "pool": requests, "result": math.inf}
    if term.op == "constant":
        return type(number_of(term)) in (bool, int, float)
    is_in_range = type(term.value) is int and 0 <= term.value < counts.get(term.op, term.op in OPERATORS)
    return is_in_range and (term.op != "array" or term.dtype == dtypes[int(term.value)])


@memo.remembered
def _decoded_chain(text: str, sizes: tuple[int, ...]) -> TermChain:
    try:
        fields, left = _as_tuples(json.loads(text)), iter(sizes)
        if fields["version"] != _VERSION:
            raise ValueError(f"it has version {fields['version']}, and this release reads {_VERSION}")
        requests = tuple(decode(each, [*itertools.islice(left, count)]) for each, count in fields["requests"])
        terms, dtypes, numbers = from_table(fields["terms"]), fields["dtypes"], tuple(map(int, fields["numbers"]))
        has_types = {*dtypes, *(term.dtype for term in terms if term.dtype)} <= set(ALL)
        if not (has_types and all(_is_valid(term, dtypes, numbers, len(requests)) for term in terms)):
            raise ValueError("a field has a value that it cannot take")
        return TermChain(dtypes, requests, tuple(terms[row] for row in fields["results"]), numbers)
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise ArgumentError(f"the stored fused function cannot be read: {one_line(error)}") from None


def decode_chain(text: str, sizes: Sequence[int]) -> TermChain:
    return _decoded_chain(text, tuple(map(int, sizes)))
