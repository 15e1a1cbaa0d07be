"""Records what a function does to its arrays, as rows of plain data.

A function is traced on every call, so that nothing it reads can go stale. Python's numbers become inputs of the kernel,
and so the rows stay the same when a threshold changes. torch.compile follows this module, so keep it plain Python.

| Row | Holds |
|---|---|
| `("array", dtype)`, `("number", dtype)` | The next input of that kind |
| `("pool", number, operands)` | The request with this number |
| `("result", dtype, pool, number)` | |
| `(function, dtype, operands, their dtypes, constant exponent)` | One of `terms/elementwise.py` |
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graph_ops import memo
from graph_ops.definitions.chains import TermChain, broadcast_shapes, number_term, padded
from graph_ops.definitions.dtypes import ALL, FLOATS, dtype_name, require_dtype
from graph_ops.definitions.problems import results_of
from graph_ops.definitions.requests import Request
from graph_ops.definitions.terms import Term
from graph_ops.definitions.terms.elementwise import elementwise_term
from graph_ops.definitions.windows import Shape
from graph_ops.errors import ArgumentError, UntraceableError
from graph_ops.frontends.array_kinds import ArrayStandIn

Row = tuple[Any, ...]
_ALLOWED = "a fused function may use operators, elementwise functions, where, clip, astype or to, and graph_ops"
_LARGEST_CONSTANT_POWER = 64
_WHOLE_POWERS = sorted(range(-_LARGEST_CONSTANT_POWER, _LARGEST_CONSTANT_POWER + 1), key=abs)


def untraceable(what: str, advice: str = _ALLOWED) -> UntraceableError:
    return UntraceableError(f"fuse cannot trace {what}; {advice}")


def has_more_than_values(value: Any) -> bool:
    """Whether it is a masked array or a table, whose mask, nulls or labels a chain would lose."""
    is_table = hasattr(type(value), "to_numpy") or hasattr(type(value), "columns") or hasattr(type(value), "data_vars")
    return is_table or isinstance(value, np.ma.MaskedArray)


def terms_of_rows(
    rows: Sequence[Row], results: Sequence[int]
) -> tuple[tuple[str, ...], tuple[Term, ...], tuple[int, int]]:
    """The fields of a `TermChain`, apart from its requests."""
    terms, arrays, numbers = list[Term](), list[str](), list[str]()
    for kind, *rest in rows:
        if kind == "array":
            terms.append(Term("array", rest[0], value=len(arrays)))
            arrays.append(rest[0])
        elif kind == "number":
            terms.append(number_term(rest[0], numbers))
            numbers.append(rest[0])
        elif kind == "pool":
            terms.append(Term("pool", "", tuple(terms[row] for row in rest[1]), rest[0]))
        elif kind == "result":
            terms.append(Term("result", rest[0], (terms[rest[1]],), rest[2]))
        else:
            dtype, operands, dtypes, exponent = rest
            terms.append(elementwise_term(kind, dtype, dtypes, [terms[row] for row in operands], exponent))
    reals = sum(dtype in FLOATS for dtype in numbers)
    return tuple(arrays), tuple(terms[row] for row in results), (reals, len(numbers) - reals)


@memo.remembered
def _chain(rows: tuple[Row, ...], results: tuple[int, ...], keys: tuple[tuple[Request, str], ...]) -> TermChain:
    dtypes, terms, numbers = terms_of_rows(rows, results)
    return TermChain(dtypes, tuple(request for request, _ in keys), terms, numbers)


class Trace:
    """One call's record. A subclass for each library knows that library's types."""

    array_class: type[TracedArray]

    def __init__(self, like: Any) -> None:
        self.like, self.is_open = like, True
        self.rows: list[Row] = []
        self.shapes: list[Shape] = []
        self.arrays: list[Any] = []
        self.array_rows: list[int] = []
        self.requests: list[Request] = []
        self.reals: list[float] = []
        self.integers: list[int] = []

    def describe(self, operand: Any) -> Any:
        """What the library's rules for types look at, in a traced array or a number."""
        raise NotImplementedError

    def types(self, name: str, operands: tuple[Any, ...]) -> tuple[tuple[str, ...], str]:
        """The types that a function converts such operands to, and that of its result."""
        raise NotImplementedError

    def lifted(self, value: Any) -> Any:
        """A traced array for any array that this library's functions take. A number is returned as it is."""
        raise NotImplementedError

    def beside(self, value: Any) -> TracedArray:
        """The same for another input of a window, which may be a list or a number too."""
        raise NotImplementedError

    def fits(self, name: str, number: Any, dtype: str) -> bool:
        """False if the library would compare in a wider type. It raises if the library refuses the number."""
        return True

    def chain(self, results: Sequence[int]) -> TermChain:
        return _chain(tuple(self.rows), tuple(results), tuple([request.key() for request in self.requests]))

    def add(self, row: Row, shape: Shape) -> int:
        self.rows.append(row)
        self.shapes.append(shape)
        return len(self.rows) - 1

    def value(self, row: Row, shape: Shape) -> TracedArray:
        if not self.is_open:
            raise untraceable("an array that was kept from an earlier call", "return it from the function instead")
        return self.array_class(self, self.add(row, shape), shape, row[1])

    def array(self, array: Any, name: str = "an array") -> TracedArray:
        dtype, shape = dtype_name(array), tuple(array.shape)
        for known, row in zip(self.arrays, self.array_rows, strict=True):
            if known is array:
                return self.array_class(self, row, shape, dtype)
        require_dtype(dtype, ALL, name)
        self.arrays.append(array)
        self.array_rows.append(len(self.rows))
        return self.value(("array", dtype), shape)

    def _number(self, number: Any, dtype: str) -> int:
        if dtype in FLOATS:
            self.reals.append(float(number))
        else:
            whole = int(number != 0) if dtype == "bool" else int(number)
            self.integers.append(whole if whole < 2**63 else whole - 2**64)
        return self.add(("number", dtype), ())

    def operand(self, value: Any) -> Any:
        if isinstance(value, TracedArray):
            if value.trace is not self:
                raise untraceable("an array of another call", "pass it as an argument")
            return value
        return value if type(value) in (int, float, bool) else self.lifted(value)

    def apply(self, name: str, *given: Any) -> TracedArray:
        """Records an elementwise function."""
        operands, exponent = [self.operand(each) for each in given], None
        dtypes, dtype = self.types(name, tuple([self.describe(each) for each in operands]))
        if name == "power":
            exponent = _constant_exponent(operands[1], dtype)
            operands, dtypes = (operands, dtypes) if exponent is None else (operands[:1], dtypes[:1])
        rows, shape = [], None
        for each, each_dtype in zip(operands, dtypes, strict=True):
            if isinstance(each, TracedArray):
                rows.append(each.row)
                shape = each.shape if shape is None or shape == each.shape else broadcast_shapes([shape, each.shape])
            elif self.fits(name, each, each_dtype):
                rows.append(self._number(each, each_dtype))
            else:  # every element is then on one side of it
                return self.apply(name, *[float("inf") * (1 if each > 0 else -1) if x is each else x for x in operands])
        return self.value((name, dtype, tuple(rows), dtypes, exponent), shape or ())

    def converted(self, x: TracedArray, dtype: str) -> TracedArray:
        require_dtype(dtype, ALL, "the conversion")
        return self.value(("astype", dtype, (x.row,), (dtype,), None), x.shape)

    def _resolved(self, arguments: Any, arrays: Sequence[TracedArray]) -> tuple[Request, list[tuple[Shape, str]]]:
        request = arguments.request(arrays)
        return request, results_of(request, [each.shape for each in arrays], arrays[0].type_name)

    def resolved(self, arguments: Any, arrays: Sequence[TracedArray]) -> tuple[Request, list[tuple[Shape, str]]]:
        key = "traced", arguments.key(), tuple([(each.shape, each.type_name) for each in arrays])
        return memo.recall(key, self._resolved, arguments, arrays)

    def pool(
        self, request: Request, operands: Sequence[int], results: Sequence[tuple[Shape, str]]
    ) -> list[TracedArray]:
        self.requests.append(request)
        pool = self.add(("pool", len(self.requests) - 1, tuple(operands)), results[0][0])
        return [self.value(("result", dtype, pool, number), shape) for number, (shape, dtype) in enumerate(results)]

    def rearranged(self, row: int, rank: int, axes: Sequence[int | None], done: dict[int, int]) -> int:
        """The row of this value with its dimensions as `axes` says, where None is a new one.

        A chain has no such step, so it is applied to the arrays that the value is computed from.
        """
        if row not in done:
            done[row] = self._rearranged(row, rank, axes, done)
        return done[row]

    def _rearranged(self, row: int, rank: int, axes: Sequence[int | None], done: dict[int, int]) -> int:
        (kind, *rest), given = self.rows[row], padded(self.shapes[row], rank)
        shape, kept = tuple([1 if n is None else given[n] for n in axes]), [n for n in axes if n is not None]
        if kind == "number":
            return row
        if kind == "array":
            array = self.permuted(self.arrays[self.array_rows.index(row)].reshape(given), kept)
            return self.array(array[tuple([None if n is None else slice(None) for n in axes])]).row
        if kind == "result":
            return self.add((kind, rest[0], self.rearranged(rest[1], rank, axes, done), rest[2]), shape)
        if kind != "pool":
            operands = tuple([self.rearranged(each, rank, axes, done) for each in rest[1]])
            return self.add((kind, rest[0], operands, *rest[2:]), shape)
        request, count = self.requests[rest[0]], len(rest[1]) - self.requests[rest[0]].parameters
        if (
            kept != list(range(rank))
            or request.reduction.index_dtype
            or None in (request.weight_axes or [None] * request.parameters)
        ):
            raise untraceable("a transpose or a new axis of this window's result", "rearrange its input instead")
        self.requests.append(request.with_dimensions(rank, axes))
        operands = (*[self.rearranged(each, rank, axes, done) for each in rest[1][:count]], *rest[1][count:])
        return self.add((kind, len(self.requests) - 1, operands), shape)

    def permuted(self, array: Any, order: Sequence[int]) -> Any:
        return array.transpose(order)


def _constant_exponent(exponent: Any, dtype: str) -> Any:
    """Small whole exponents and square roots are compiled in, since they need no logarithm."""
    if type(exponent) in (int, float) and (
        exponent == 0.5 or (abs(exponent) <= _LARGEST_CONSTANT_POWER and exponent % 1 == 0)
    ):
        if dtype not in FLOATS and exponent < 0:
            raise ArgumentError(f"the exponent is {exponent}, but integers cannot be raised to a negative power")
        return 0.5 if exponent == 0.5 else next(n for n in _WHOLE_POWERS if n == exponent)
    if dtype not in FLOATS:
        raise untraceable("a power of integers", f"its exponent must be a number up to {_LARGEST_CONSTANT_POWER}")
    return None


class TracedArray(ArrayStandIn):
    """Stands for an array, and records the operations that are applied to it."""

    __hash__ = object.__hash__

    def __init__(self, trace: Trace, row: int, shape: Shape, type_name: str) -> None:
        self.trace, self.row, self.shape, self.type_name = trace, row, shape, type_name

    @property
    def like(self) -> Any:
        return self.trace.like

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_given(self) -> bool:
        return bool(self.trace.rows[self.row][0] == "array")

    def given(self, name: str) -> Any:
        if not self.is_given:
            raise untraceable(f"{name} that it computes", "compute them before the call")
        return self.trace.arrays[self.trace.array_rows.index(self.row)]

    def beside(self, value: Any) -> Any:
        return self.trace.operand(value) if isinstance(value, TracedArray) else self.trace.beside(value)

    def pooled(self, arguments: Any, arrays: Sequence[Any]) -> list[Any]:
        trace = self.trace
        operands = [trace.operand(each) if isinstance(each, TracedArray) else trace.array(each) for each in arrays]
        request, results = trace.resolved(arguments, operands)
        return trace.pool(request, [each.row for each in operands], results)

    def with_axes(self, axes: Sequence[int | None]) -> TracedArray:
        shape = tuple([1 if number is None else self.shape[number] for number in axes])
        is_same = list(axes) == list(range(self.ndim))
        row = self.row if is_same else self.trace.rearranged(self.row, self.ndim, axes, {})
        return type(self)(self.trace, row, shape, self.type_name)

    def __getitem__(self, index: Any) -> TracedArray:
        """Only new axes, as in `mask[..., None]`."""
        parts, taken = index if isinstance(index, tuple) else (index,), 0
        axes: list[int | None] = []
        whole = len([part for part in parts if isinstance(part, slice)])
        for part in parts if any(part is Ellipsis for part in parts) else (*parts, Ellipsis):
            is_whole = isinstance(part, slice) and part.start is None and part.stop is None and part.step is None
            if not (part is None or part is Ellipsis or is_whole) or whole > self.ndim:
                raise untraceable("indexing", "index the arrays before the call, or its results after it")
            count = 0 if part is None else 1 if is_whole else self.ndim - whole
            axes, taken = [*axes, *([None] if part is None else range(taken, taken + count))], taken + count
        return self.with_axes(axes)

    def assign(self, result: TracedArray) -> TracedArray:
        """For an operator such as `+=`."""
        if self.is_given:
            raise untraceable("a change to its argument", "write x = x + y, not x += y")
        loses = (
            result.type_name in FLOATS and self.type_name not in FLOATS
        ) or self.type_name == "bool" != result.type_name
        if loses or result.shape != self.shape:
            raise ArgumentError(
                f"a result of shape {result.shape} and type {result.type_name} cannot be assigned to an array of shape "
                f"{self.shape} and type {self.type_name}"
            )
        self.row = self.trace.converted(result, self.type_name).row
        return self

    def __len__(self) -> int:
        return int(self.shape[0])

    def __repr__(self) -> str:
        return f"<traced {self.type_name} array of shape {self.shape}>"

    def __bool__(self) -> bool:
        raise untraceable("a branch on an array's value", "use where, or & and | for conditions")

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name) if name.startswith("_") else untraceable(f".{name}")


def _refusing(what: str) -> Callable[..., Any]:
    def method(self: TracedArray, *arguments: Any, **options: Any) -> Any:
        raise untraceable(what)

    return method


def _applying(name: str, form: str = "") -> Callable[..., Any]:
    def method(self: TracedArray, *other: Any) -> Any:
        result = self.trace.apply(name, *other, self) if form == "r" else self.trace.apply(name, self, *other)
        return self.assign(result) if form == "i" else result

    return method


_ARITHMETIC = {
    "add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "floordiv": "floor_divide",
    "mod": "remainder", "pow": "power", "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor",
    "lshift": "left_shift", "rshift": "right_shift",
}  # fmt: skip
_OTHER_OPERATORS = {
    "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal", "eq": "equal", "ne": "not_equal",
    "neg": "negative", "pos": "positive", "abs": "absolute", "invert": "invert",
}  # fmt: skip
OPERATOR_METHODS = {
    f"__{form}{method}__": (name, form) for method, name in _ARITHMETIC.items() for form in ("", "r", "i")
}
OPERATOR_METHODS |= {f"__{method}__": (name, "") for method, name in _OTHER_OPERATORS.items()}
_REFUSED = {
    "array": "a conversion to a real array", "float": "float()", "int": "int()", "index": "int()", "iter": "iteration",
    "setitem": "assignment by index", "matmul": "@", "rmatmul": "@", "divmod": "divmod()", "round": "round()",
}  # fmt: skip
for _method, (_name, _form) in OPERATOR_METHODS.items():
    setattr(TracedArray, _method, _applying(_name, _form))
for _method, _what in _REFUSED.items():
    setattr(TracedArray, f"__{_method}__", _refusing(_what))
