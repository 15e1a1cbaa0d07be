"""Exports a reducer whose state is sums and extremes, as elementwise nodes around one standard pool for each part."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from graph_ops.definitions.dtypes import FLOATS, dtype_name
from graph_ops.definitions.gradients.tangents import degree_in
from graph_ops.definitions.problems import fills_of, reducer_of
from graph_ops.definitions.reducers.traced import COUNT_AS_STATE, WEIGHT, TracedReducer, weight_product
from graph_ops.definitions.requests import Request
from graph_ops.definitions.terms import Term, mentions, number_of, substituted
from graph_ops.errors import ArgumentError
from graph_ops.frontends.pytorch.export_nodes import refusal
from graph_ops.frontends.pytorch.export_windows import AxisOrder, ExportedWindows

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(torch, name)
        for name in ("add", "sub", "mul", "div", "neg", "abs", "pow", "where", "floor", "round")
    },
    **{name: getattr(torch, name) for name in ("sqrt", "exp", "log", "log1p", "lt", "le", "eq", "ne")},
    **{name: getattr(torch, name) for name in ("logical_and", "logical_or", "logical_not")},
    **dict.fromkeys(("cast", "stop_gradient", "stop_gradient_where"), lambda value, *_: value),
    "truediv": torch.div,
    "rem": torch.fmod,
    "max": torch.maximum,
    "min": torch.minimum,
}
# ONNX Runtime has few operators for most integer types, so their values travel in a type that holds them exactly.
_CARRIERS = {
    **dict.fromkeys(("float16", "bfloat16", "int8", "uint8", "int16", "uint16"), torch.float32),
    **dict.fromkeys(("int32", "uint32"), torch.float64),
}


def _carrier(dtype: str) -> torch.dtype:
    if dtype == "uint64":
        raise refusal("ONNX Runtime has no arithmetic on uint64")
    found: torch.dtype = _CARRIERS.get(dtype) or getattr(torch, dtype)
    return found


def _cast(value: Tensor, dtype: torch.dtype) -> Tensor:
    """The older exporter would write a node even for a cast that changes nothing."""
    return value if value.dtype == dtype else value.to(dtype)


def _converted(value: Tensor, node: Term) -> Tensor:
    """The value rounded to the term's type, and in that type's carrier."""
    rounded = value if node.op == "constant" else _cast(value, getattr(torch, node.dtype))
    return _cast(rounded, _carrier(node.dtype))


def _evaluated(roots: Sequence[Term], known: Mapping[Term, Any], like: Tensor) -> list[Tensor]:
    """`known` has a tensor, or a function that makes one, for some terms. A plain number takes the type of `like`."""
    values: dict[Term, Tensor] = {}

    def value_of(node: Term) -> Tensor:
        if node not in values:
            given = known.get(node if node.args or node.op == "constant" else Term(node.op, value=node.value))
            if given is not None:
                found = given() if callable(given) else given
            elif node.op == "constant":
                found = like.new_full((), number_of(node), dtype=_carrier(node.dtype) if node.dtype else like.dtype)
            elif node.op == "add" and node.args[1] == Term.constant(0):
                # It only clears the sign of a zero, and ONNX Runtime's optimiser can corrupt a graph in removing it.
                found = value_of(node.args[0])
            elif node.op == "mul" and WEIGHT in node.args:  # the pool applies the weights
                found = value_of(node.args[node.args[0] == WEIGHT])
            elif node.op in _FUNCTIONS:
                found = _applied(node.op, [*map(value_of, node.args)])
            else:
                raise refusal(f"its arithmetic uses {node.op!r}")
            values[node] = _converted(found, node) if node.dtype else found
        return values[node]

    return [*map(value_of, roots)]


def _applied(op: str, args: list[Tensor]) -> Tensor:
    conditions = len(args) if op.startswith("logical") else op == "where"
    args[:conditions] = [arg if arg.dtype == torch.bool else arg != 0 for arg in args[:conditions]]
    if op == "div" and not any(arg.is_floating_point() for arg in args):
        raise refusal("it divides integers")
    found: Tensor = _FUNCTIONS[op](*args)
    return found


def _weights(request: Request, given: Sequence[Tensor]) -> Tensor:
    """The product of the arrays of weights, with its dimensions in the order of the input's."""
    along = [number for weight_axes in request.weight_axes for number in weight_axes or ()]
    product = functools.reduce(lambda a, b: a[..., None] * b, given)
    return product.permute([*map(along.index, sorted(along))])


def _reducer(request: Request, dtype: str) -> TracedReducer:
    """Of integers, only extremes and counts are exported, since those are exact in a carrier."""
    reduction = request.reduction
    name = repr(reduction.name) if reduction.name else "its reducer"
    if reduction.name in ("fractional_max", "argmax", "argmin"):
        raise refusal(f"ONNX has no operator for {name}")
    if reduction.index_dtype:
        raise refusal("ONNX gives indices only for floats, in even bins of a fixed size or with PyTorch's own padding")
    reducer = reducer_of(request, dtype)
    if not reducer.simple_operators:
        raise refusal(f"the state of {name} is not made only of sums, maxima and minima")
    is_exact = reduction.name in ("max", "min", "count") and reducer.result_dtypes[0] in (dtype, "int64", *FLOATS)
    if reducer.failure or not (is_exact or set(reducer.state_dtypes) <= set(FLOATS)):
        raise refusal(f"ONNX pools floats, and {name} pools {reducer.state_dtypes} into {reducer.result_dtypes[0]}")
    return reducer


def _extreme(windows: ExportedWindows, x: Tensor, is_maximum: bool) -> Any:
    if is_maximum:
        return windows.maximum(x)
    # Negating the lowest integer would overflow.
    return -windows.maximum(-x) if x.is_floating_point() else -1 - windows.maximum(-1 - x)


def pool(request: Request, tensors: Sequence[Tensor], sizes: Sequence[Any]) -> Sequence[Tensor]:
    """`sizes` are those of the pooled axes."""
    reduction, x, arrays = request.reduction, tensors[0], len(tensors) - request.parameters
    reducer, layout = _reducer(request, dtype_name(x)), AxisOrder(request.window, x)
    if mentions(reducer.element, "center"):
        raise ArgumentError(f"{reduction.name or 'a reducer that reads its center'} cannot be exported to ONNX")
    operators, windows = reducer.operators, ExportedWindows(request.window, sizes)
    fills = [*map(number_of, fills_of(request, dtype_name(x)))] or [0] * arrays
    inputs = [layout.apply(_cast(each, _carrier(dtype_name(each)))) for each in tensors[:arrays]]
    first = inputs[0]
    inputs = [windows.with_constant_border(each, fill) for each, fill in zip(inputs, fills, strict=True)]
    like = x.new_empty((), dtype=_carrier(reducer.state_dtypes[0]))
    first_weights = request.parameters - reduction.weights
    known: dict[Term, Any] = {Term("x", value=number): each for number, each in enumerate(inputs)}
    known[Term("is_in_constant_border")] = lambda: (
        windows.with_constant_border(torch.zeros_like(first, dtype=like.dtype), 1) > 0
    )
    for number, dtype in enumerate(reducer.parameter_dtypes[:first_weights]):
        parameter = tensors[arrays + number].to(x.device, getattr(torch, dtype))
        shaped = parameter.reshape(-1, *[1] * len(request.window.pooled)) if parameter.dim() else parameter
        known[Term("parameter", value=number)] = shaped
    element, weights = reducer.element, None
    if reduction.weights:
        element = substituted(element, {weight_product(first_weights, reduction.weights): WEIGHT})
        weights = _weights(request, [each.to(x.device) for each in tensors[arrays + first_weights :]])
        known[WEIGHT] = like.new_ones(())
    # If scaling every sum and the count alike changes no result, means will do, and nothing need be counted.
    count, sums = Term("count"), [part for part, op in enumerate(operators) if op == "add"]
    scaled = substituted(reducer.results, {Term("total", value=part): count for part in sums})
    takes_means = all(degree_in(each, count) == 0 for each in scaled)
    takes_means = takes_means and all(windows.has_a_mean(_carrier(reducer.state_dtypes[part])) for part in sums)
    takes_means = takes_means and not (reduction.weights or reducer.count_padding)
    for part, (op, value) in enumerate(zip(operators, _evaluated(element, known, like), strict=True)):
        total, degree, dtype = Term("total", value=part), degree_in(element[part], WEIGHT), reducer.state_dtypes[part]
        if degree not in (0, 1) or (degree and op != "add"):
            raise refusal("its state is not linear in the weights")
        value = _cast(value, _carrier(dtype))
        value = value if value.dim() == first.dim() else torch.ones_like(inputs[0], dtype=value.dtype) * value
        if op != "add":
            known[total] = _extreme(windows, value, op == "max")
            continue
        known[total] = windows.mean(value) if takes_means else windows.total(value, weights if degree else None)
        if dtype not in FLOATS:  # it counts taps, and an average pool times its volume is only near a whole number
            known[total] = known[total].round() if value.is_floating_point() else known[total]

    def counted() -> Any:
        return windows.count(
            inputs[0], like.dtype if like.is_floating_point() else torch.float64, reducer.count_padding
        )

    known[count] = known[COUNT_AS_STATE] = like.new_ones(()) if takes_means else functools.cache(counted)
    results = zip(_evaluated(reducer.results, known, like), reducer.result_dtypes, strict=True)
    return [layout.undo(_cast(y, getattr(torch, dtype))) for y, dtype in results]
