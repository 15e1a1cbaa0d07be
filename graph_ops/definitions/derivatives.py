"""Differentiates terms, forwards. None stands for zero."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from graph_ops.definitions.dtypes import FLOATS
from graph_ops.definitions.terms import Term, parts_of

_ZERO, _ONE = Term.constant(0.0), Term.constant(1.0)
_NAMES = {"add": "Add", "sub": "Sub", "mul": "Mul", "truediv": "Div", "floordiv": "Div", "mod": "Rem"}


def one(dtype: str) -> Term:
    return Term.constant(1.0, dtype)


def term(op: str, *args: Term) -> Term:
    return Term(op, args=args)


def plus(a: Term | None, b: Term | None) -> Term | None:
    return term("Add", a, b) if a and b else a or b


def times(a: Term, b: Term) -> Term:
    units = [factor for factor in (a, b) if (factor.op, factor.value) == ("constant", "1.0") and factor.dtype]
    return (b if units[0] is a else a) if units else term("Mul", a, b)


def where(condition: Term, a: Term | None, b: Term | None) -> Term | None:
    return term("Where", condition, a or _ZERO, b or _ZERO) if a or b else None


def is_zero(value: Term) -> Term:
    return term("Equal", value, _ZERO)


class _Tangents:
    def __init__(self, careful: bool) -> None:
        self._careful = careful

    def scaled(self, tangent: Term | None, factor: Term) -> Term | None:
        product = tangent and times(tangent, factor)
        if tangent and self._careful:
            return where(term("Or", is_zero(tangent), is_zero(factor)), None, product)
        return product

    def divided(self, tangent: Term | None, divisor: Term) -> Term | None:
        quotient = tangent and term("Div", tangent, divisor)
        return where(is_zero(tangent), None, quotient) if tangent and self._careful else quotient

    def of(self, value: Term, given: Sequence[Term | None]) -> Term | None:
        op, (a, b, *_), (da, db, *_) = _NAMES.get(value.op, value.op), (*value.args, _ONE), (*given, None)
        match op:
            case "Add":
                return plus(da, db)
            case "Sub":
                return plus(da, db and term("Neg", db))
            case "Neg":
                return da and term("Neg", da)
            case "Mul":
                return plus(self.scaled(da, b), self.scaled(db, a))
            case "Div":
                return self.divided(plus(da, self.scaled(db, term("Neg", value))), b)
            case "Rem":
                return plus(da, self.scaled(db, term("Div", term("Sub", value, a), b)))
            case "Abs":
                return where(term("Greater", a, _ZERO), da, where(term("Less", a, _ZERO), da and term("Neg", da), None))
            case "Max" | "Min":
                wins = term("Greater" if op == "Max" else "Less", b, a)
                return where(term("Or", wins, term("ne", b, b)), db, da)
            case "Where":
                return where(a, *given[1:])
            case "Sqrt":
                return self.divided(da, term("Add", value, value))
            case "exp":
                return self.scaled(da, value)
            case "log" | "log1p":
                return self.divided(da, a if op == "log" else term("Add", a, _ONE))
            case "pow":
                lower = Term.constant(float(b.value) - 1, b.dtype) if b.op == "constant" else term("Sub", b, _ONE)
                by_base = term("Where", is_zero(b), _ZERO, term("Mul", b, term("pow", a, lower)))
                by_exponent = term("Where", is_zero(a), _ZERO, term("Mul", value, term("log", a)))
                return plus(self.scaled(da, by_base), self.scaled(db, by_exponent))
            case "Cast":
                return da if value.dtype in FLOATS else None
        return None  # conditions, and arithmetic on bits


def tangents(roots: Sequence[Term], seeds: Mapping[Term, Term | None], careful: bool = False) -> list[Term | None]:
    """How each root moves as the leaves move by their `seeds`. Of equal arguments, an extreme follows its first.

    If `careful`, a zero factor gives zero even beside an infinite one, as where an identity takes part.
    """
    rules, found = _Tangents(careful), dict(seeds)
    for value in parts_of(roots):
        given = [found[arg] for arg in value.args]
        found.setdefault(value, rules.of(value, given) if any(given) else None)
    return [found[root] for root in roots]
