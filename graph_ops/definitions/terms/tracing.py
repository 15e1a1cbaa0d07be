"""The values that a reducer's methods are called with. They record the operations applied to them, without hidet.

torch.compile traces through this module, and so guards every constant that a reducer reads. Keep it plain Python.
"""

from __future__ import annotations

import functools
import numbers
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graph_ops.definitions.terms import Term, from_table
from graph_ops.definitions.terms.operators import OPERATORS

# The operators that are named after Python's special methods.
_BINARY_METHODS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "and", "or", "xor", "lshift", "rshift")
_COMPARISON_METHODS = ("lt", "le", "eq", "ne")
_SWAPPED_UFUNCS = {"greater": "lt", "greater_equal": "le"}
_UFUNCS = {
    "add": "add", "subtract": "sub", "multiply": "mul", "divide": "truediv", "floor_divide": "floordiv",
    "remainder": "mod", "bitwise_and": "and", "bitwise_or": "or", "bitwise_xor": "xor", "left_shift": "lshift",
    "right_shift": "rshift", "less": "lt", "less_equal": "le", "equal": "eq", "not_equal": "ne",
}  # fmt: skip
_FROM_HIDET = {row.hidet: name for name, row in OPERATORS.items() if name != "rem"}
_LARGEST_MULTIPLIED_POWER = 64


class Traced:
    """A symbolic value. If it belongs to an `InternTable`, repeating an operation on it returns the same object."""

    __hash__ = object.__hash__

    def __init__(
        self, op: str, dtype: str = "", value: Any = 0, args: Sequence[Traced] = (), known: InternTable | None = None
    ) -> None:
        self.node, self.known = (op, dtype, value, args), known
        self.place: tuple[Table, int] | None = None

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **options: Any) -> Any:
        """NumPy's scalars come here for their operators, as in `np.float32(2) * x`."""
        name, args = ufunc.__name__, tuple(a.item() if isinstance(a, np.ndarray) and not a.ndim else a for a in args)
        if method == "__call__" and not options and (name in _UFUNCS or name == "power"):
            return power(*args) if name == "power" else apply(_UFUNCS[name], *args)
        if method == "__call__" and not options and name in _SWAPPED_UFUNCS:
            return apply(_SWAPPED_UFUNCS[name], *reversed(args))
        raise TypeError(f"numpy.{name} cannot see a traced value; use the functions of graph_ops.scalar")

    def __float__(self) -> float:
        raise TypeError("math's functions and float() cannot see a traced value; use the functions of graph_ops.scalar")

    def __repr__(self) -> str:
        return f"<traced {self.node[0]}>"

    def __bool__(self) -> bool:
        raise TypeError("Python's if, and, or, max and min cannot see a traced value; use those of graph_ops.scalar")

    def __neg__(self) -> Any:
        return apply("neg", self)

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return apply("abs", self)

    def __pow__(self, exponent: Any) -> Any:
        return power(self, exponent)

    def __rpow__(self, base: Any) -> Any:
        return power(base, self)


class InternTable:
    """Interned values. An operation is looked up by its operands' `id`s, and failing that by their values."""

    def __init__(self) -> None:
        self.by_identity: dict[tuple[Any, ...], Traced] = {}
        self.by_value: dict[tuple[Any, ...], Traced] = {}
        self.operands: list[Sequence[Any]] = []  # kept alive, so that no other object is given one of their ids


def _method(op: str) -> Callable[[Traced, Any], Any]:
    def method(self: Traced, other: Any) -> Any:
        if self.known is not None:  # the lookup that `apply` makes, at half its cost
            found = self.known.by_identity.get((op, "", id(self), id(other)))
            if found is not None:
                return found
        return apply(op, self, other)

    return method


def _reflected_method(op: str) -> Callable[[Traced, Any], Any]:
    return lambda self, other: apply(op, other, self)


for _op in (*_BINARY_METHODS, *_COMPARISON_METHODS):
    setattr(Traced, f"__{_op}__", _method(_op))
for _name, _op in (*((f"r{op}", op) for op in _BINARY_METHODS), ("gt", "lt"), ("ge", "le")):
    setattr(Traced, f"__{_name}__", _reflected_method(_op))


@functools.cache
def _also_a_hidet_variable(expr: Any) -> type[Traced]:
    """Lets a reducer pass traced values to hidet's own functions, such as `if_then_else`."""
    return type("Traced", (Traced, expr.Var), {"hint": "x", "name": None, "type": sys.modules["hidet.ir"].float32})


def traced_class() -> type[Traced]:
    expr = sys.modules.get("hidet.ir.expr")
    return _also_a_hidet_variable(expr) if expr else Traced


def traced(term: Term) -> Any:
    return Traced("term", value=term)


def is_tensor(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _from_hidet(node: Any) -> Any:
    kind = type(node).__name__
    if kind == "Constant":
        return Traced("constant", "" if node.type.name in ("int32", "float32", "bool") else node.type.name, node.value)
    if kind == "Cast":
        return apply("cast", node.expr, dtype=node.target_type.name)
    if kind == "IfThenElse":
        return apply("where", node.cond, node.then_expr, node.else_expr)
    if kind in _FROM_HIDET:
        return apply(_FROM_HIDET[kind], node.a, *([node.b] if hasattr(node, "b") else []))
    raise TypeError(f"hidet's {node.func_var.name if kind == 'Call' else kind} cannot be used; see graph_ops.scalar")


def _as_traced(value: Any) -> Any:
    if isinstance(value, Traced):
        return value
    if type(value) in (bool, int, float):
        return Traced("constant", value=value)
    if isinstance(value, (int, float)):  # a subclass, such as an enum's member or NumPy's float64
        return Traced("constant", value=value + 0 if isinstance(value, int) else float(value))
    if is_tensor(value):
        return Traced("parameter", value=value)
    if isinstance(value, numbers.Real | np.bool_):
        return Traced("constant", value=value.item() if isinstance(value, np.generic) else float(value))
    if type(value).__module__.startswith("hidet."):
        return _from_hidet(value)
    raise TypeError(f"{value!r} is neither a number nor a traced value")


def key_of(value: Any, known: InternTable) -> Any:
    """A key that is equal only for the same number or the same interned value. It is None for anything else."""
    if isinstance(value, Traced):
        return id(value) if value.known is known else None  # the table keeps it alive, so its id is not reused
    return value.hex() if type(value) is float else (type(value), value) if type(value) in (int, bool) else None


def _new(op: str, dtype: str, args: Sequence[Any], known: InternTable | None = None) -> Traced:
    parts = [_as_traced(arg) for arg in args]
    kinds = [type(part) for part in parts if type(part) is not Traced and part.node[0] != "parameter"]
    return (kinds[0] if kinds else Traced)(op, dtype, 0, parts, known)


def apply(op: str, *args: Any, dtype: str = "") -> Any:
    for arg in args:
        if isinstance(arg, Traced) and (known := arg.known) is not None:
            break
    else:
        return _new(op, dtype, args)
    found = known.by_identity.get(identities := (op, dtype, *map(id, args)))
    if found is None:
        values = (op, dtype, *[key_of(arg, known) for arg in args])
        found = known.by_value.get(values)
        if found is None:
            if None in values:
                return _new(op, dtype, args)
            known.operands.append(args)
            found = known.by_identity[identities] = known.by_value.setdefault(values, _new(op, dtype, args, known))
    return found


def power(x: Any, exponent: Any) -> Any:
    """`x ** exponent`. Small whole exponents become multiplications."""
    if type(exponent) is not float and (isinstance(exponent, Traced) or is_tensor(exponent)):
        return apply("pow", x, exponent)
    if exponent == 2:
        return x * x
    if exponent == 0.5:
        return apply("sqrt", x)
    if not 0 < abs(exponent) <= _LARGEST_MULTIPLIED_POWER or exponent != int(exponent):
        return apply("pow", x, float(exponent)) if exponent else apply("where", True, 1.0, x)
    if exponent < 0:
        return 1.0 / power(x, -exponent)
    if exponent == 1:
        return x
    half = power(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


class Table:
    """Numbers traced values as rows for `from_table`. `parameters` lists the distinct tensors that they refer to."""

    def __init__(self, number: Callable[[Any], Any] = lambda value: value) -> None:
        self.rows: list[tuple[Any, ...]] = []
        self.parameters: list[Any] = []
        self._number = number

    def add(self, given: Any) -> int:
        value = _as_traced(given)
        if value.place is None or value.place[0] is not self:
            op, dtype, held, args = value.node
            if op == "parameter":
                known = [number for number, tensor in enumerate(self.parameters) if tensor is held]
                self.parameters += [] if known else [held]
                held = known[0] if known else len(self.parameters) - 1
            numbers = tuple([self.add(arg) for arg in args])
            self.rows.append((op, dtype, self._number(held) if op == "constant" else held, numbers))
            value.place = self, len(self.rows) - 1
        return int(value.place[1])


def terms_of(values: Any) -> tuple[Term, ...]:
    """The term of one traced value or number, or of each in a tuple."""
    table = Table()
    roots = [table.add(value) for value in (values if isinstance(values, tuple) else (values,))]
    terms = from_table(table.rows)
    return tuple(terms[root] for root in roots)
