"""What can be proved about indices from the ranges of their variables. Symbols are never negative."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from fractions import Fraction
from typing import TypeAlias

from hidet.ir import expr

from ..ir.expressions import Expr, State, called, children, rewrite, walk
from ..ir.integers import Int
from ..ir.stage import require
from ..ir.views import ViewAxis
from .polynomial import Atom, Polynomial

Interval: TypeAlias = tuple[Polynomial | None, Polynomial | None]  # inclusive; None for no bound
_ZERO = Polynomial()
_MOST_PROOF_STEPS = 2000  # nested minima make proofs branch; giving up costs only a run-time check or a fast rule
_MOST_TERMS = 64  # a product of sums can grow exponentially


class Ranges:
    """An interval for each variable, which may mention earlier ones. `solved` variables are replaced by polynomials."""

    def __init__(
        self, intervals: Mapping[Expr, Interval] | None = None, solved: Mapping[Expr, Polynomial] | None = None
    ) -> None:
        self.intervals, self.solved = dict(intervals or {}), dict(solved or {})
        self._known: dict[Expr, Polynomial | None] = {}
        self._steps = 0

    def where(self, intervals: Mapping[Expr, Interval], solved: Mapping[Expr, Polynomial] | None = None) -> Ranges:
        return Ranges({**self.intervals, **intervals}, {**self.solved, **(solved or {})})

    def counting(self, variables: Sequence[Expr], extents: Sequence[Int]) -> Ranges:
        """Adds variables that each run from 0 to below their extent."""
        ranges = self
        for variable, extent in zip(variables, extents, strict=True):
            limit = ranges.polynomial(extent)
            ranges = ranges.where({variable: (_ZERO, None if limit is None else limit - 1)})
        return ranges

    def polynomial(self, node: Int) -> Polynomial | None:
        """None unless the node is arithmetic on integers, symbols and these variables alone."""
        if isinstance(node, int):
            return Polynomial.of(node)
        if node not in self._known:
            found = self._convert(node)
            self._known[node] = found if found is not None and len(found.terms) <= _MOST_TERMS else None
        return self._known[node]

    def size(self, size: Int) -> Polynomial:
        found = self.polynomial(size)
        assert found is not None, "sizes are arithmetic on symbols"
        return found

    def _convert(self, node: Expr) -> Polynomial | None:
        if isinstance(node, expr.Constant):
            return Polynomial.of(int(node)) if type(node.value) is int and node.type.name != "bool" else None
        if isinstance(node, expr.Var):
            if node in self.solved:
                return self.solved[node]
            return Polynomial.of(Atom.of(node)) if node in self.intervals or isinstance(node, expr.SymbolVar) else None
        operation = _OPERATIONS.get(called(node) or type(node))
        parts = [self.polynomial(child) for child in children(node)] if operation else []
        return operation(self, *parts) if operation and all(part is not None for part in parts) else None

    def _truncated(self, a: Polynomial, b: Polynomial) -> Polynomial:
        if self.never_negative(a) and self.never_negative(b):
            return self.quotient(a, b)
        return Polynomial.of(Atom("truncated", (a, b)))

    def quotient(self, a: Polynomial, b: Polynomial) -> Polynomial:
        divisor = b.number
        if divisor is None or divisor < 1 or not a.is_integral:
            return Polynomial.of(Atom("quotient", (a, b)))
        whole = Polynomial((m, Fraction(c // divisor)) for m, c in a.terms.items() if not m or c % divisor == 0)
        rest = a - whole * divisor
        common = math.gcd(divisor, *(int(c) for m, c in rest.terms.items() if m))
        rest, divisor = (rest - rest.offset % common) * Fraction(1, common), divisor // common
        if self.is_within(rest, Polynomial.of(divisor)):
            return whole
        return whole + Atom("quotient", (rest, Polynomial.of(divisor)), non_negative=self.never_negative(rest))

    def _least(self, a: Polynomial, b: Polynomial) -> Polynomial:
        if self.never_negative(b - a) or self.never_negative(a - b):
            return a if self.never_negative(b - a) else b
        return Polynomial.of(Atom("least", tuple(sorted((a, b), key=str))))

    def _most(self, a: Polynomial, b: Polynomial) -> Polynomial:
        if self.never_negative(b - a) or self.never_negative(a - b):
            return b if self.never_negative(b - a) else a
        return Polynomial.of(Atom("most", tuple(sorted((a, b), key=str))))

    def never_negative(self, value: Polynomial) -> bool:
        """Whether the value is provably at least 0. It is a whole number, so a bound above -1 is enough."""
        self._steps = 0
        return self._proves(value, lambda lowest: lowest > -1)

    def is_within(self, index: Polynomial | None, size: Polynomial) -> bool:
        return index is not None and self.never_negative(index) and self.never_negative(size - 1 - index)

    def _proves(self, value: Polynomial, enough: Callable[[Fraction], bool]) -> bool:
        """Seeks a lower bound that is `enough`, by replacing one atom at a time with the bound that lowers it."""
        self._steps += 1
        atoms = value.atoms()
        if not atoms or self._steps > _MOST_PROOF_STEPS:
            return not atoms and enough(value.offset)
        atom = max(atoms, key=self._precedence)
        factor, rest = value.split(atom)
        for rising in (True, False):
            if self._proves(factor if rising else factor * -1, lambda lowest: lowest >= 0):
                proofs = (self._proves(factor * bound + rest, enough) for bound in self._bounds(atom, rising))
                return all(proofs) if atom.kind == ("least" if rising else "most") else any(proofs)
        return False

    def _precedence(self, atom: Atom) -> tuple[int, int]:
        """Orders atoms so that each is replaced before any that its bounds may mention."""
        numbers = {variable: number for number, variable in enumerate(self.intervals)}
        nested = list(atom.nested())
        return max(numbers.get(inner.node, -1) for inner in nested), len(nested)

    def _bounds(self, atom: Atom, lower: bool) -> Iterable[Polynomial]:
        if atom.kind in ("least", "most"):
            yield from atom.parts
        elif atom.kind == "symbol":
            yield from [_ZERO] * lower
        elif atom.kind == "variable":
            bound = self.intervals.get(atom.node, (None, None))[not lower]
            yield from [] if bound is None else [bound]
        elif atom.kind == "quotient":
            a, b = atom.parts
            if (b.number or 0) > 0:
                yield (a - b + 1 if lower else a) * (1 / b.offset)
            if all(self._proves(part, lambda lowest: lowest >= 0) for part in atom.parts):
                yield _ZERO if lower else a

    def decide(self, comparison: Expr) -> bool | None:
        """The result of a comparison of indices, or None unless it is the same throughout the ranges."""
        gap = self.gap(comparison)
        if gap is None:
            return None
        below, above = self.never_negative(gap - 1), self.never_negative(gap * -1 - 1)
        if isinstance(comparison, expr.LessThan):
            return True if below else False if self.never_negative(gap * -1) else None
        if isinstance(comparison, expr.LessEqual):
            return False if above else True if self.never_negative(gap) else None
        return (gap == 0) == isinstance(comparison, expr.Equal) if gap == 0 or below or above else None

    def gap(self, node: Expr) -> Polynomial | None:
        """The right side minus the left, if the node compares indices."""
        if not isinstance(node, expr.LessThan | expr.LessEqual | expr.Equal | expr.NotEqual):
            return None
        a, b = self.polynomial(node.a), self.polynomial(node.b)
        return None if a is None or b is None else b - a

    def compares_indices(self, condition: Expr) -> bool:
        return any(self.gap(node) is not None for node in walk([condition]))

    def normalised(self, roots: Iterable[Expr]) -> State:
        """The expressions, with all their index arithmetic in normal form."""

        def change(node: Expr, _: object) -> Expr | None:
            index = None if isinstance(node, expr.Constant) else self.polynomial(node)
            return None if index is None else expr.convert(index.as_int())

        return rewrite(map(expr.convert, roots), change)


_OPERATIONS: dict[object, Callable[..., Polynomial]] = {
    expr.Add: lambda ranges, a, b: a + b,
    expr.Sub: lambda ranges, a, b: a - b,
    expr.Multiply: lambda ranges, a, b: a * b,
    expr.Neg: lambda ranges, a: a * -1,
    expr.Div: Ranges._truncated,
    expr.Mod: lambda ranges, a, b: a - ranges._truncated(a, b) * b,
    "floor_divide": Ranges.quotient,
    "least": Ranges._least,
    "most": Ranges._most,
}


_ON_NUMBERS: dict[object, Callable[[int, int], int]] = {
    expr.Add: operator.add,
    expr.Sub: operator.sub,
    expr.Multiply: operator.mul,
    **dict.fromkeys((expr.Div, "floor_divide"), lambda a, b: a // max(b, 1)),
    "least": min,
    "most": max,
}


def slope(node: Expr, variable: Expr, others: Iterable[Expr]) -> int | None:
    """What one step of `variable` adds to an index, whatever the `others` are."""
    index = Ranges(dict.fromkeys([*others, variable], (None, None))).polynomial(node)
    return None if index is None else index.slope(variable)


def is_dense(outer: ViewAxis, inner: ViewAxis) -> bool:
    """Whether the inner dimension has no border, and exactly fills the outer one's pitch."""
    pitch = Ranges().polynomial(outer.pitch)
    return not inner.mode and pitch is not None and pitch == Ranges().polynomial(inner.size * inner.pitch)


def largest(size: Int, bounds: Mapping[str, int]) -> int:
    """A bound on a size, given one on each symbol, by its name. It declines if a symbol has none."""

    def interval(node: Expr) -> tuple[int, int]:
        if isinstance(node, expr.Constant):
            return int(node), int(node)
        if isinstance(node, expr.Var):
            require(node.name in bounds, "a workspace has no bound")
            return 0, bounds[node.name]
        a, b = map(interval, children(node))
        operation = _ON_NUMBERS[called(node) or type(node)]
        ends = [operation(x, y) for x in a for y in b]
        return min(ends), max(ends)

    return interval(*Ranges().normalised([size]))[1]
