"""A reducer as JSON text: the form in which saved PyTorch programs hold it, so every version must stay readable.

Version 2 is a user's reducer as traced, with Python's meaning. Version 1 has the machine's types and operators.
"""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from graph_ops import memo
from graph_ops.definitions.arithmetic import Arithmetic, Homogeneity, TracedReducer
from graph_ops.definitions.dtypes import ALL, FLOATS, INTEGERS, limits, widened
from graph_ops.definitions.laws import check_laws
from graph_ops.definitions.outcomes import Counting, with_outcomes
from graph_ops.definitions.python_numbers import TypedReducer, uses_integers
from graph_ops.definitions.reducers import Reducer
from graph_ops.definitions.state_types import state_dtypes
from graph_ops.definitions.terms import Term, from_table, leaves, number_of, parts_of, substituted
from graph_ops.definitions.tracing import Table, Traced
from graph_ops.errors import ArgumentError, one_line

_IN_MACHINE_TYPES, _AS_TRACED = 1, 2

_SIDES = ("earlier", "later", "total")


class Leaves:
    """The arguments of a reducer's methods. `make` is given a leaf's kind and number."""

    def __init__(self, make: Callable[[str, int], Traced]) -> None:
        self.make, self.x, self.count = make, make("x", 0), make("count", 0)
        self.single_states = [make(side, 0) for side in _SIDES]
        self._tuple_states: dict[int, list[Any]] = {}

    def tuple_states(self, parts: int) -> list[Any]:
        if parts not in self._tuple_states:
            self._tuple_states[parts] = [tuple([self.make(side, n) for n in range(parts)]) for side in _SIDES]
        return self._tuple_states[parts]


def tensor_attributes(reducer: Reducer) -> dict[str, Any]:
    """Its own, and a module's parameters and buffers. PyTorch must have been imported."""
    own, tensor = reducer.__dict__, sys.modules["torch"].Tensor
    if "_parameters" in own:
        own = {**own, **own["_parameters"], **own.get("_buffers", {})}
    return {name: value for name, value in own.items() if isinstance(value, tensor)}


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


def trace(reducer: Reducer, leaves: Leaves) -> tuple[tuple[Any, ...], ...]:
    """What `map`, `combine` and `finish` return, each as a tuple. The state is a tuple if `map` returns one."""
    element = reducer.map(leaves.x)
    parts = _parts(element, "map")
    earlier, later, total = leaves.tuple_states(len(parts)) if parts is element else leaves.single_states
    combined = _parts(reducer.combine(earlier, later), "combine", len(parts))
    return parts, combined, _parts(reducer.finish(total, leaves.count), "finish", 1)


def _inner(dtype: str) -> str:
    return "uint8" if dtype == "bool" else dtype


def parameter_dtypes(dtype: str, given: Sequence[str]) -> tuple[str, ...]:
    return tuple(widened(dtype if dtype in FLOATS else _inner(own)) for own in given)


def first_state_dtype(rows: Any, methods: Any, dtype: str, parameters: Any) -> str:
    """What `identity` is told. A longer window may need a wider type, but the text is the same for every window."""
    terms = from_table(rows)
    element, combined, results = (tuple(terms[number] for number in numbers) for numbers in methods)
    traced = Arithmetic((), (Term.constant(math.inf),) * len(element), element, combined, results, False, False)
    return TypedReducer(traced, dtype, parameter_dtypes(dtype, parameters), 2).state_dtypes[0]


def as_text(*fields: Any) -> str:
    return json.dumps(fields, separators=(",", ":"))


class Recording:
    """A trace on its way to text. `number` is applied to each constant, and `dtype_of` to each parameter."""

    def __init__(
        self,
        traced: Sequence[Sequence[Any]],
        dtype: str,
        dtype_of: Callable[[Any], Any] = lambda tensor: tensor.dtype,
        number: Callable[[Any], Any] = lambda value: value,
    ) -> None:
        self._table = Table(number)
        self._methods = tuple([tuple([self._table.add(part) for part in parts]) for parts in traced])
        self.parameters = list(self._table.parameters)
        self._dtypes = tuple([str(dtype_of(each)).removeprefix("torch.") for each in self.parameters])
        self.first_state_dtype = first_state_dtype(tuple(self._table.rows), self._methods, dtype, self._dtypes)

    def text(self, reducer: Reducer, identity: Any) -> str:
        rows = tuple([self._table.add(part) for part in _parts(identity, "identity", len(self._methods[0]))])
        if any(self._table.rows[row][0] != "constant" for row in rows):
            raise ArgumentError("its identity returned an expression; it must return Python numbers")
        if reducer.result_dtype not in (None, *ALL):
            raise ArgumentError(f"its result_dtype is {reducer.result_dtype!r}; it must be one of {', '.join(ALL)}")
        flags = bool(reducer.commutative), bool(reducer.idempotent), bool(reducer.count_padding)
        fields = tuple(self._table.rows), (rows, *self._methods), flags, self._dtypes, reducer.result_dtype
        return as_text(_AS_TRACED, *fields)


def text_of(reducer: TracedReducer) -> str:
    """The text of a reducer that is in machine types already."""
    own = reducer.arithmetic
    methods = own.identity, own.element, own.combined, own.results
    numbers = {term: number for number, term in enumerate(parts_of(term for method in methods for term in method))}
    rows = [
        (t.op, t.dtype, number_of(t) if t.op == "constant" else t.value, [numbers[arg] for arg in t.args])
        for t in numbers
    ]
    flags = own.commutative, own.idempotent, reducer.count_padding
    fields = rows, [[numbers[term] for term in method] for method in methods], flags, reducer.parameters
    more = {"states": own.state_dtypes, "failure": reducer.failure, "homogeneity": reducer.homogeneity}
    return as_text(_IN_MACHINE_TYPES, *fields, reducer.gives[0], more)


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


def _skipping_empty_states(traced: Arithmetic) -> Arithmetic:
    """One more part says whether a state holds any tap, so that the identity is never combined with anything."""
    count, zero = len(traced.element), Term.constant(0)
    has_earlier, has_later = (Term(side, value=count) for side in ("earlier", "later"))
    combined = [
        Term("Where", args=(has_later, Term("Where", args=(has_earlier, both, later)), earlier))
        for earlier, later, both in zip(leaves("earlier", count), leaves("later", count), traced.combined, strict=True)
    ]
    return replace(
        traced,
        identity=(*traced.identity, zero),
        element=(*traced.element, Term.constant(1)),
        combined=(*combined, Term("Max", args=(has_earlier, has_later))),
    )


def _adds_to_an_integer_infinity(traced: Arithmetic, dtype: str) -> bool:
    """An integer stands for an infinite identity only while `combine` does nothing with it but compare."""
    ends = {abs(end) for own in INTEGERS for end in limits(own)} - {0} | {math.inf}
    computes = any(term.args and term.op not in ("Max", "Min") for term in parts_of(traced.combined))
    is_infinite = any(abs(number_of(term)) in ends for term in traced.identity)
    return computes and is_infinite and not traced.kinds and uses_integers(traced, dtype)


class _Parsed(NamedTuple):
    version: int
    reducer: TracedReducer  # in version 2 it has no state types yet


@memo.remembered
def parse(text: str, dtype: str) -> _Parsed:
    """Also tries the laws of a user's reducer."""
    try:
        version, rows, methods, (commutative, idempotent, count_padding), parameters, result, *rest = json.loads(text)
        terms, more = from_table(rows), dict(*rest)
        identity, element, combined, results = (tuple(terms[row] for row in method) for method in methods)
        named = {*parameters, result or dtype, *more.get("states", ()), *(term.dtype for term in terms if term.dtype)}
        if version not in (_IN_MACHINE_TYPES, _AS_TRACED) or not named <= set(ALL):
            raise ValueError(f"it has version {version} and the types {sorted(named)}")
        parameters = parameter_dtypes(dtype, parameters)
        found = Arithmetic((), identity, element, combined, results, commutative, idempotent)
        if version == _IN_MACHINE_TYPES:
            dtypes = tuple(more.get("states") or state_dtypes(element, combined, _inner(dtype), parameters))
            found = replace(found, state_dtypes=dtypes, identity=tuple(map(_fitted, identity, dtypes)))
        else:
            identity_is_exact = check_laws(found, dtype, parameters)
        homogeneity = more.get("homogeneity") and Homogeneity(*more["homogeneity"])
    except ArgumentError:
        raise
    except (ValueError, TypeError, LookupError) as error:
        raise ArgumentError(f"the recorded reducer cannot be read: {one_line(error)}") from None
    if kinds := found.kinds:
        found = replace(found, commutative=True, idempotent="Add" not in kinds)
    if version == _AS_TRACED and (not identity_is_exact or _adds_to_an_integer_infinity(found, dtype)):
        found = _skipping_empty_states(found)
    if version == _AS_TRACED and result == "bool":
        found = replace(found, results=(results[0].cast("bool"),))
    gives = (result or dtype, *["bool"] * (len(results) - 1))
    return _Parsed(
        version, TracedReducer(found, count_padding, parameters, gives, more.get("failure", ""), homogeneity)
    )


@memo.remembered
def reducer_from(text: str, dtype: str, counting: Counting, result: str | None = None) -> TracedReducer:
    """The reducer for this input type and these windows. `result` overrides the type of a user's reducer's result."""
    version, reducer = parse(text, dtype)
    if version == _IN_MACHINE_TYPES:
        return replace(reducer, arithmetic=_with_parameters_in_the_state(reducer.arithmetic, reducer.parameters))
    arithmetic, value = TypedReducer(reducer.arithmetic, dtype, reducer.parameters, counting.taps).lowered()
    arithmetic = _with_parameters_in_the_state(arithmetic, reducer.parameters)
    reducer = replace(reducer, arithmetic=arithmetic, gives=(result,) if result else reducer.gives)
    return with_outcomes(reducer, dtype, value.dtype, value.interval, counting)


def result_dtype(text: str, dtype: str) -> str:
    return parse(text, dtype).reducer.gives[0]
