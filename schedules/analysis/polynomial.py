"""Index arithmetic in a normal form, so that equal indices compare equal however they were written."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Literal, TypeAlias

from hidet.ir import expr

from ..ir.expressions import Expr, call
from ..ir.integers import Int


@dataclass(frozen=True)
class Atom:
    """A term that a polynomial treats as opaque. A "quotient" rounds down, and a "truncated" one toward zero."""

    kind: Literal["variable", "symbol", "quotient", "truncated", "least", "most"]
    parts: tuple[Polynomial, ...] = ()
    key: object = None
    node: Expr = field(default=None, compare=False)
    non_negative: bool = field(default=False, compare=False)  # the dividend is never negative, so C's `/` is right

    @staticmethod
    def of(variable: Expr) -> Atom:
        if isinstance(variable, expr.SymbolVar):
            return Atom("symbol", (), variable.name, variable)
        return Atom("variable", (), id(variable), variable)

    def __str__(self) -> str:
        return f"{self.kind}({', '.join(map(str, self.parts))})" if self.parts else self.node.name or self.node.hint

    def nested(self) -> Iterator[Atom]:
        yield self
        for part in self.parts:
            yield from part.nested()

    def as_int(self) -> Int:
        if not self.parts:
            return self.node
        a, b = (expr.convert(part.as_int()) for part in self.parts)
        if self.kind in ("least", "most"):
            return call(self.kind, a, b)
        return expr.Div(a, b) if self.kind == "truncated" or self.non_negative else call("floor_divide", a, b)


Monomial: TypeAlias = frozenset[tuple[Atom, int]]  # each atom, and its power
Operand: TypeAlias = "Polynomial | Atom | Fraction | int"
_ONE: Monomial = frozenset()


class Polynomial:
    def __init__(self, terms: Iterable[tuple[Monomial, Fraction]] = ()) -> None:
        totals: dict[Monomial, Fraction] = {}
        for monomial, coefficient in terms:
            totals[monomial] = totals.get(monomial, 0) + coefficient
        self.terms = {monomial: coefficient for monomial, coefficient in totals.items() if coefficient}

    @staticmethod
    def of(value: Operand) -> Polynomial:
        if isinstance(value, Polynomial):
            return value
        return Polynomial(
            [(frozenset([(value, 1)]), Fraction(1)) if isinstance(value, Atom) else (_ONE, Fraction(value))]
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial | Atom | int) and self.terms == Polynomial.of(other).terms

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __add__(self, other: Operand) -> Polynomial:
        return Polynomial([*self.terms.items(), *Polynomial.of(other).terms.items()])

    def __sub__(self, other: Operand) -> Polynomial:
        return self + Polynomial.of(other) * -1

    def __mul__(self, other: Operand) -> Polynomial:
        return Polynomial(
            (frozenset((Counter(dict(a)) + Counter(dict(b))).items()), x * y)
            for a, x in self.terms.items()
            for b, y in Polynomial.of(other).terms.items()
        )

    def __str__(self) -> str:
        return " + ".join("*".join([str(c), *map(str, _factors(m))]) for m, c in self.terms.items()) or "0"

    @property
    def offset(self) -> Fraction:
        return self.terms.get(_ONE, Fraction(0))

    @property
    def number(self) -> int | None:
        """Its value, if that is a whole constant."""
        return int(self.offset) if not self.atoms() and self.offset.denominator == 1 else None

    @property
    def is_integral(self) -> bool:
        has_whole_terms = all(coefficient.denominator == 1 for coefficient in self.terms.values())
        return has_whole_terms and all(part.is_integral for atom in self.atoms() for part in atom.parts)

    def atoms(self) -> list[Atom]:
        return list(dict.fromkeys(atom for monomial in self.terms for atom in _factors(monomial)))

    def nested(self) -> Iterator[Atom]:
        for atom in self.atoms():
            yield from atom.nested()

    def variables(self) -> set[Expr]:
        return {atom.node for atom in self.nested() if atom.kind == "variable"}

    def split(self, atom: Atom) -> tuple[Polynomial, Polynomial]:
        """Returns `factor` and `rest`, such that this polynomial is `factor * atom + rest`."""
        factor, rest = [], []
        for monomial, coefficient in self.terms.items():
            if atom in dict(monomial):
                factor.append((frozenset((Counter(dict(monomial)) - Counter([atom])).items()), coefficient))
            else:
                rest.append((monomial, coefficient))
        return Polynomial(factor), Polynomial(rest)

    def slope(self, variable: Expr) -> int | None:
        """What one step of the variable adds, if that is always the same whole number."""
        factor, rest = self.split(Atom.of(variable))
        return None if variable in rest.variables() else factor.number

    def as_int(self) -> Int:
        total: Int = 0
        for monomial, coefficient in sorted(self.terms.items(), key=lambda term: (not term[0], term[1] < 0)):
            assert coefficient.denominator == 1
            value: Int = abs(int(coefficient))
            for atom in _factors(monomial):
                value = atom.as_int() * value
            total = total + value if coefficient > 0 else total - value
        return total


def _factors(monomial: Monomial) -> list[Atom]:
    """The monomial's atoms, sorted, because generated source must be the same in every process."""
    factors = [atom for atom, power in monomial for _ in range(power)]
    return sorted(factors, key=str) if len(factors) > 1 else factors
