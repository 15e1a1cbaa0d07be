"""Scalar expressions as plain data, so that they can key the cache and be sent to the compiler's process."""

from __future__ import annotations

import contextlib
import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from graph_ops.definitions.dtypes import FLOATS, numpy_dtype, value_range
from graph_ops.errors import ArgumentError


@dataclass(frozen=True, eq=False, repr=False)
class Term:
    """A node of an expression DAG: an operator from `operators.OPERATORS`, a constant, or a leaf such as "x".

    A term with a `dtype` is rounded to that type. One without has its operands' type. Terms are compared by a digest,
    because a recursive comparison would visit shared subterms exponentially often.
    """

    op: str
    dtype: str = ""
    args: tuple[Term, ...] = ()
    value: int | str = 0  # a leaf's number; or a constant, as text so that -0.0 and 0.0 differ
    _digest: str = field(init=False)

    def __post_init__(self) -> None:
        text = repr((self.op, self.dtype, self.args, self.value))
        object.__setattr__(self, "_digest", hashlib.blake2b(text.encode(), digest_size=16).hexdigest())

    def __repr__(self) -> str:
        return f"{self.op}:{self._digest}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Term) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __add__(self, other: Term) -> Term:
        return term("add", self, other)

    def __sub__(self, other: Term) -> Term:
        return term("sub", self, other)

    def __neg__(self) -> Term:
        return term("neg", self)

    def __truediv__(self, other: Term) -> Term:
        return term("div", self, other)

    def __mul__(self, other: Term) -> Term:
        """The product, without the factors of one that differentiation starts from."""
        return other if self.is_typed_one else self if other.is_typed_one else term("mul", self, other)

    @property
    def is_typed_one(self) -> bool:
        return (self.op, self.value) == ("constant", "1.0") and bool(self.dtype)

    @staticmethod
    def constant(value: float, dtype: str = "") -> Term:
        return Term("constant", dtype, value=repr(value))

    def cast(self, dtype: str) -> Term:
        return self if dtype == self.dtype else Term("cast", dtype, (self,))


ZERO, ONE = Term.constant(0.0), Term.constant(1.0)


def term(op: str, *args: Term) -> Term:
    return Term(op, args=args)


def leaves(kind: str, count: int, first: int = 0) -> tuple[Term, ...]:
    return tuple(Term(kind, value=first + number) for number in range(count))


def _stored(value: float, dtype: str) -> float | None:
    """The number as that type holds it, or None if it cannot. A float may be rounded."""
    with np.errstate(over="ignore"), contextlib.suppress(OverflowError, ValueError):
        if dtype in FLOATS:
            stored = float(np.array(float(value)).astype(numpy_dtype(dtype)))
            if math.isfinite(stored) or not math.isfinite(value):
                return stored
        elif int(value) == value and value_range(dtype)[0] <= value <= value_range(dtype)[1]:
            return int(value)
    return None


def can_hold(dtype: str, value: float) -> bool:
    return _stored(value, dtype) is not None


def constant_of(name: str, value: float, dtype: str) -> Term:
    """A user's number, which the type must hold."""
    if (stored := _stored(value, dtype)) is None:
        raise ArgumentError(f"{name} is {value!r}, which the type {dtype} cannot hold")
    return Term.constant(stored, dtype)


def parse_number(text: str) -> float:
    """The inverse of `repr`, for a bool, an int or a float."""
    return text == "True" if text in ("True", "False") else int(text) if text.lstrip("-").isdecimal() else float(text)


def number_of(constant: Term) -> float:
    return parse_number(str(constant.value))


def subterms(roots: Iterable[Term]) -> list[Term]:
    """Every term under the roots, once, and in topological order: each comes after its arguments."""
    seen: dict[Term, None] = {}

    def visit(node: Term) -> None:
        if node not in seen:
            for arg in node.args:
                visit(arg)
            seen[node] = None

    for root in roots:
        visit(root)
    return list(seen)


def mentions(roots: Iterable[Term], op: str) -> bool:
    return any(node.op == op for node in subterms(roots))


def substituted(roots: Sequence[Term], values: Mapping[Term, Term]) -> tuple[Term, ...]:
    done: dict[Term, Term] = {}
    for node in subterms(roots):
        done[node] = values.get(node) or replace(node, args=tuple(done[arg] for arg in node.args))
    return tuple(done[root] for root in roots)


def from_table(rows: Iterable[Sequence[Any]]) -> list[Term]:
    """Builds a term from each row, which holds its op, dtype and value, and the row numbers of its arguments."""
    terms: list[Term] = []
    for op, dtype, value, args in rows:
        value = repr(value) if op == "constant" else value
        terms.append(value if isinstance(value, Term) else Term(op, dtype, tuple(terms[n] for n in args), value))
    return terms
