"""Elementwise expressions as plain data, which can key the cache and cross to the compiler's process."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True, eq=False, repr=False)
class Term:
    """An operator of `definitions/elementwise.py`, a constant, or a leaf such as source, operand or pooled.

    One with a `dtype` is rounded to it; without, it has its operands' type. Terms share their parts, so they are
    compared by a digest.
    """

    op: str
    dtype: str = ""
    args: tuple[Term, ...] = ()
    value: int | str = 0  # which leaf of its kind; or a number as text, so that -0.0 != 0.0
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

    @staticmethod
    def constant(value: float, dtype: str = "") -> Term:
        return Term("constant", dtype, value=repr(value))

    def cast(self, dtype: str) -> Term:
        return self if dtype == self.dtype else Term("Cast", dtype, (self,))


def number_of(constant: Term) -> float:
    text = str(constant.value)
    return text == "True" if text in ("True", "False") else int(text) if text.lstrip("-").isdecimal() else float(text)


def parts_of(roots: Iterable[Term]) -> list[Term]:
    """Every term once, each after its arguments."""
    seen: dict[Term, None] = {}

    def visit(term: Term) -> None:
        if term not in seen:
            for arg in term.args:
                visit(arg)
            seen[term] = None

    for root in roots:
        visit(root)
    return list(seen)


def mentions(roots: Iterable[Term], leaf: str) -> bool:
    return any(term.op == leaf for term in parts_of(roots))


def leaves(kind: str, count: int, first: int = 0) -> tuple[Term, ...]:
    return tuple(Term(kind, value=first + number) for number in range(count))


def substituted(roots: Sequence[Term], values: Mapping[Term, Term]) -> tuple[Term, ...]:
    done: dict[Term, Term] = {}
    for term in parts_of(roots):
        done[term] = values.get(term) or replace(term, args=tuple(done[arg] for arg in term.args))
    return tuple(done[root] for root in roots)


def from_table(rows: Iterable[Sequence[Any]]) -> list[Term]:
    """A row is a term's op, dtype and value, and the numbers of earlier rows as its arguments."""
    terms: list[Term] = []
    for op, dtype, value, args in rows:
        value = repr(value) if op == "constant" else value
        terms.append(value if isinstance(value, Term) else Term(op, dtype, tuple(terms[n] for n in args), value))
    return terms
