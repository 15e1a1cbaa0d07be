"""Records a user's reducer as JSON text, and reads it back. Saved PyTorch programs hold this text.

The text is `[version, rows, methods, flags, parameter types, result type]`. `rows` are the terms, as `from_table` reads
them. `methods` gives the rows of the identity and of what `map`, `combine` and `finish` return. In version 2 the
operators have Python's meaning; for version 1 see `version1.py`.
"""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from graph_ops import memo
from graph_ops.definitions.dtypes import ALL, FLOATS, INTEGERS, limits, stored_as, widened
from graph_ops.definitions.reducers import Reducer, version1
from graph_ops.definitions.reducers.laws import check_laws
from graph_ops.definitions.reducers.python_semantics import StateTypes, uses_integers
from graph_ops.definitions.reducers.traced import SIDES, TracedReducer
from graph_ops.definitions.terms import Term, from_table, leaves, number_of, substituted, subterms, term
from graph_ops.definitions.terms.tracing import Table, Traced
from graph_ops.errors import ArgumentError, one_line

_VERSION = 2


class Leaves:
    """The arguments of a reducer's methods. `make` is given a leaf's kind and number."""

    def __init__(self, make: Callable[[str, int], Traced]) -> None:
        self.make, self.x, self.count = make, make("x", 0), make("count", 0)
        self.weight = make("weight", 0)
        self.single_states = [make(side, 0) for side in SIDES]
        self._tuple_states: dict[int, list[Any]] = {}

    def tuple_states(self, parts: int) -> list[Any]:
        if parts not in self._tuple_states:
            self._tuple_states[parts] = [tuple([self.make(side, n) for n in range(parts)]) for side in SIDES]
        return self._tuple_states[parts]


def tensor_attributes(reducer: Reducer) -> dict[str, Any]:
    """The reducer's tensors by name, with its parameters and buffers if it is a module. It needs PyTorch imported."""
    attributes, tensor = reducer.__dict__, sys.modules["torch"].Tensor
    if "_parameters" in attributes:
        attributes = {**attributes, **attributes["_parameters"], **attributes.get("_buffers", {})}
    return {name: value for name, value in attributes.items() if isinstance(value, tensor)}


def with_attributes(reducer: Reducer, attributes: dict[str, Any]) -> Reducer:
    """A copy, in which traced values can stand for tensors, so that arithmetic on them is recorded and not done."""
    copy = object.__new__(type(reducer))
    for name, value in {**reducer.__dict__, **attributes}.items():
        copy.__dict__[name] = value
    return copy


def _parts(value: Any, method: str, count: int | None = None) -> tuple[Any, ...]:
    parts = value if isinstance(value, tuple) else (value,)
    if (count is not None and count != len(parts)) or not parts or parts[0] is None or parts[-1] is None:
        raise ArgumentError(f"its {method} returned {value!r}; it must return {count or 1} value(s)")
    return parts


def _names_center(reducer: Reducer) -> bool:
    code = getattr(type(reducer).map, "__code__", None)  # `inspect.signature` would take longer than a small call
    return code is not None and "center" in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def trace(reducer: Reducer, leaves: Leaves, inputs: int, is_weighted: bool) -> tuple[tuple[Any, ...], ...]:
    """What `map`, `combine` and `finish` return, each as a tuple. The state is a tuple if `map` returns one."""
    x = (leaves.x,) if inputs == 1 else [leaves.x, *[leaves.make("x", number) for number in range(1, inputs)]]
    named: dict[str, Any] = {"weight": leaves.weight} if is_weighted else {}
    if _names_center(reducer):
        centres = tuple([leaves.make("center", number) for number in range(inputs)])
        named["center"] = centres if inputs > 1 else centres[0]
    element = reducer.map(*x, **named)
    parts = _parts(element, "map")
    earlier, later, total = leaves.tuple_states(len(parts)) if parts is element else leaves.single_states
    combined = _parts(reducer.combine(earlier, later), "combine", len(parts))
    return parts, combined, _parts(reducer.finish(total, leaves.count), "finish")


def parameter_dtypes(dtype: str, given: Sequence[str]) -> tuple[str, ...]:
    """The types in which a kernel reads parameters of the `given` types. A float input decides them."""
    return tuple(widened(dtype if dtype in FLOATS else stored_as(parameter)) for parameter in given)


def first_state_dtype(rows: Any, methods: Any, dtypes: Sequence[str], parameters: Any) -> str:
    """The type that `identity` is told. A long window may need a wider one, but one text serves every window."""
    terms = from_table(rows)
    element, combined, results = (tuple(terms[number] for number in numbers) for numbers in methods)
    traced = TracedReducer((Term.constant(math.inf),) * len(element), element, combined, results)
    return StateTypes(
        replace(traced, parameter_dtypes=parameter_dtypes(dtypes[0], parameters)), dtypes, 2
    ).state_dtypes[0]


def as_text(*fields: Any) -> str:
    return json.dumps(fields, separators=(",", ":"))


class Recording:
    """A trace on its way to text. `number` is applied to each constant, and `dtype_of` to each parameter."""

    def __init__(
        self,
        traced: Sequence[Sequence[Any]],
        dtypes: tuple[str, ...],
        dtype_of: Callable[[Any], Any] = lambda tensor: tensor.dtype,
        number: Callable[[Any], Any] = lambda value: value,
    ) -> None:
        self._table = Table(number)
        self._methods = tuple([tuple([self._table.add(part) for part in parts]) for parts in traced])
        self.parameters = list(self._table.parameters)
        self._dtypes = tuple([str(dtype_of(each)).removeprefix("torch.") for each in self.parameters])
        self.first_state_dtype = first_state_dtype(tuple(self._table.rows), self._methods, dtypes, self._dtypes)

    def text(self, reducer: Reducer, identity: Any) -> str:
        rows = tuple([self._table.add(part) for part in _parts(identity, "identity", len(self._methods[0]))])
        if any(self._table.rows[row][0] != "constant" for row in rows):
            raise ArgumentError("its identity returned an expression; it must return Python numbers")
        if reducer.result_dtype not in (None, *ALL):
            raise ArgumentError(f"its result_dtype is {reducer.result_dtype!r}; it must be one of {', '.join(ALL)}")
        flags = bool(reducer.commutative), bool(reducer.idempotent), bool(reducer.count_padding)
        fields = tuple(self._table.rows), (rows, *self._methods), flags, self._dtypes, reducer.result_dtype
        return as_text(_VERSION, *fields)


def _skipping_empty_states(reducer: TracedReducer) -> TracedReducer:
    """Adds a part that says whether a state holds any tap, so that the identity is never combined with anything."""
    count, (has_earlier, has_later, _) = len(reducer.element), reducer.next_part
    combined = tuple(
        term("where", has_later, term("where", has_earlier, both, later), earlier)
        for earlier, later, both in zip(leaves("earlier", count), leaves("later", count), reducer.combined, strict=True)
    )
    has_any = term("max", has_earlier, has_later)
    return replace(reducer, combined=combined).with_part("", Term.constant(0), Term.constant(1), has_any)


def _computes_with_an_integer_infinity(reducer: TracedReducer, dtypes: Sequence[str]) -> bool:
    """The end of an integer's range can stand for an infinite identity only while `combine` just compares it."""
    ends = {abs(end) for integer in INTEGERS for end in limits(integer)} - {0} | {math.inf}
    computes = any(node.args and node.op not in ("max", "min") for node in subterms(reducer.combined))
    is_infinite = any(abs(number_of(part)) in ends for part in reducer.identity)
    return computes and is_infinite and not reducer.simple_operators and uses_integers(reducer, dtypes)


def _about_one(reducer: TracedReducer, dtype: str) -> TracedReducer:
    """The laws hold within one window, where the centre is a constant."""
    centres = {
        node: Term.constant(1.0 if dtype in FLOATS else 1) for node in subterms(reducer.element) if node.op == "center"
    }
    return replace(reducer, element=substituted(reducer.element, centres))


@memo.remembered
def parse(text: str, dtype: str, *other_dtypes: str) -> tuple[TracedReducer, bool]:
    """The reducer, and whether it is in the machine's types already. If it is not, its laws are checked here."""
    try:
        version, rows, methods, flags, parameters, result, *rest = json.loads(text)
        terms, extras = from_table(version1.with_todays_operators(rows) if version == 1 else rows), dict(*rest)
        identity, element, combined, results = (tuple(terms[row] for row in method) for method in methods)
        named = {*parameters, result or dtype, *extras.get("states", ()), *(node.dtype for node in terms if node.dtype)}
        if version not in (1, _VERSION) or not named <= set(ALL):
            raise ValueError(f"it has version {version} and the types {sorted(named)}")
        if any(node.op in ("x", "center") and int(node.value) > len(other_dtypes) for node in terms) and version != 1:
            raise ValueError(f"it reads more than {1 + len(other_dtypes)} input(s)")
        values = 1 if version == 1 else len(results)
        types = (*[result or dtype] * values, *["bool"] * (len(results) - values))
        commutative, idempotent, count_padding = flags
        reducer = TracedReducer(identity, element, combined, results, (), types, commutative, idempotent, count_padding)
        reducer = replace(reducer, parameter_dtypes=parameter_dtypes(dtype, parameters), values=values)
        if version == 1:
            reducer = version1.typed(reducer, dtype, extras)
        identity_is_exact = version == 1 or check_laws(_about_one(reducer, dtype), dtype, other_dtypes)
    except ArgumentError:
        raise
    except (ValueError, TypeError, LookupError) as error:
        raise ArgumentError(f"the recorded reducer cannot be read: {one_line(error)}") from None
    if operators := reducer.simple_operators:
        reducer = replace(reducer, commutative=True, idempotent="add" not in operators)
    if version == 1:
        return reducer, True
    if not identity_is_exact or _computes_with_an_integer_infinity(reducer, (dtype, *other_dtypes)):
        reducer = _skipping_empty_states(reducer)
    return replace(
        reducer, results=tuple(each.cast("bool") for each in results)
    ) if result == "bool" else reducer, False
