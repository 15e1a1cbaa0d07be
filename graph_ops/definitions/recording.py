"""Records a user's reducer as text: the form in which saved PyTorch programs hold it, so it may only grow."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from graph_ops import memo
from graph_ops.definitions.arithmetic import Arithmetic, TracedReducer
from graph_ops.definitions.dtypes import ALL, FLOATS, limits, widened
from graph_ops.definitions.reducers import Reducer
from graph_ops.definitions.state_types import state_dtypes
from graph_ops.definitions.terms import Term, from_table, leaves, number_of, parts_of, substituted
from graph_ops.definitions.tracing import Table, Traced, is_tensor
from graph_ops.errors import ArgumentError, one_line

_FORMAT = 1


def tensor_attributes(reducer: Reducer) -> dict[str, Any]:
    """Its own, and a module's parameters and buffers."""
    own = reducer.__dict__
    found = [*own.items(), *own.get("_parameters", {}).items(), *own.get("_buffers", {}).items()]
    return {name: value for name, value in found if is_tensor(value)}


def with_traced_attributes(reducer: Reducer, kind: type[Traced]) -> Reducer:
    """A copy, in which arithmetic on a tensor is recorded rather than done."""
    tensors = tensor_attributes(reducer)
    if not tensors:
        return reducer
    copy = object.__new__(type(reducer))
    for name, value in reducer.__dict__.items():
        object.__setattr__(copy, name, value)
    for name, tensor in tensors.items():
        object.__setattr__(copy, name, kind("parameter", value=tensor))
    return copy


def _parts(value: Any, method: str, count: int | None = None) -> tuple[Any, ...]:
    parts = value if isinstance(value, tuple) else (value,)
    if count not in (None, len(parts)) or not parts or any(part is None for part in parts):
        raise ArgumentError(f"its {method} returned {value!r}; it must return {count or 1} value(s)")
    return parts


def _inner(dtype: str) -> str:
    return "uint8" if dtype == "bool" else dtype


def parameter_dtypes(dtype: str, given: Sequence[str]) -> tuple[str, ...]:
    return tuple(widened(dtype if dtype in FLOATS else _inner(own)) for own in given)


def first_state_dtype(rows: Any, element: Any, combined: Any, dtype: str, parameters: Any) -> str:
    terms = from_table(rows)
    groups = ([terms[number] for number in numbers] for numbers in (element, combined))
    return state_dtypes(next(groups), next(groups), _inner(dtype), parameter_dtypes(dtype, parameters))[0]


def as_text(*fields: Any) -> str:
    return json.dumps([_FORMAT, *fields], separators=(",", ":"))


def record(
    reducer: Reducer, dtype: str, kind: type[Traced], number: Callable[[Any], Any] = lambda value: value
) -> tuple[str, list[Any]]:
    """Also gives the tensors that are its parameters. `number` is applied to each constant."""
    table, wide = Table(number), widened(_inner(dtype))
    count = len(_parts(reducer.identity(wide), "identity"))

    def state(leaf: str) -> Any:
        return tuple([kind(leaf, value=part) for part in range(count)]) if count > 1 else kind(leaf)

    def rows(value: Any, method: str, count: int) -> tuple[int, ...]:
        return tuple([table.add(part) for part in _parts(value, method, count)])

    element = rows(reducer.map(kind("x")), "map", count)
    combined = rows(reducer.combine(state("earlier"), state("later")), "combine", count)
    results = rows(reducer.finish(state("total"), kind("count")), "finish", 1)
    parameters = tuple([str(tensor.dtype).removeprefix("torch.") for tensor in table.parameters])
    first = first_state_dtype(tuple(table.rows), element, combined, dtype, parameters)
    identity = rows(reducer.identity(first), "identity", count)
    if any(table.rows[row][0] != "constant" for row in identity):
        raise ArgumentError("its identity returned an expression; it must return Python numbers")
    if reducer.result_dtype not in (None, *ALL):
        raise ArgumentError(f"its result_dtype is {reducer.result_dtype!r}; it must be one of {', '.join(ALL)}")
    flags = bool(reducer.commutative), bool(reducer.idempotent), bool(reducer.count_padding)
    methods = identity, element, combined, results
    return as_text(tuple(table.rows), methods, flags, parameters, reducer.result_dtype), table.parameters


def text_of(reducer: TracedReducer) -> str:
    """The same text, for a reducer that was put together from terms."""
    own = reducer.arithmetic
    methods = own.identity, own.element, own.combined, own.results
    numbers = {term: number for number, term in enumerate(parts_of(term for method in methods for term in method))}
    rows = [
        (t.op, t.dtype, number_of(t) if t.op == "constant" else t.value, [numbers[arg] for arg in t.args])
        for t in numbers
    ]
    flags = own.commutative, own.idempotent, reducer.count_padding
    return as_text(rows, [[numbers[term] for term in m] for m in methods], flags, reducer.parameters, *reducer.gives)


def _fitted(identity: Term, dtype: str) -> Term:
    number = float(identity.value) if identity.value in ("inf", "-inf") else 0
    return Term.constant(limits(dtype)[number > 0]) if number else identity


def _with_parameters_in_the_state(arithmetic: Arithmetic, dtypes: Sequence[str]) -> Arithmetic:
    """A monoid sees only its states. An empty window's has no parameter, so it is never combined."""
    for number, parameter in enumerate(leaves("parameter", len(dtypes))):
        if parameter in parts_of(arithmetic.combined):
            count, none = len(arithmetic.combined), Term.constant(limits(dtypes[number])[0])
            carried = Term("Max", args=(Term("earlier", value=count), Term("later", value=count)))
            is_empty = Term("Equal", args=(carried, none))
            pairs = zip(leaves("earlier", count), substituted(arithmetic.combined, {parameter: carried}), strict=True)
            arithmetic = replace(
                arithmetic,
                state_dtypes=(*arithmetic.state_dtypes, dtypes[number]),
                identity=(*arithmetic.identity, none),
                element=(*arithmetic.element, parameter),
                combined=(*(Term("Where", args=(is_empty, *pair)) for pair in pairs), carried),
            )
    return arithmetic


@memo.remembered
def reducer_from(text: str, dtype: str) -> TracedReducer:
    try:
        version, rows, methods, (commutative, idempotent, count_padding), parameters, result = json.loads(text)
        terms = from_table(rows)
        identity, element, combined, results = (tuple(terms[row] for row in method) for method in methods)
        named = {*parameters, result or dtype, *(term.dtype for term in terms if term.dtype)}
        if version != _FORMAT or not named <= set(ALL):
            raise ValueError(f"it has format {version} and the types {sorted(named)}")
        parameters = parameter_dtypes(dtype, parameters)
        dtypes = state_dtypes(element, combined, _inner(dtype), parameters)
    except (ValueError, TypeError, LookupError) as error:
        raise ArgumentError(f"the recorded reducer cannot be read: {one_line(error)}") from None
    found = Arithmetic(
        dtypes, tuple(map(_fitted, identity, dtypes)), element, combined, results, commutative, idempotent
    )
    if kinds := found.kinds:
        found = replace(found, commutative=True, idempotent="Add" not in kinds)
    return TracedReducer(
        _with_parameters_in_the_state(found, parameters), count_padding, parameters, (result or dtype,)
    )
