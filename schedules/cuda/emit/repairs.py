"""Takes rescaled sums out of a kernel's main pass. They are needed only after an overflow or an underflow.

A definition at full range carries the plain state and rescaled copies of it side by side, and `repaired` nodes choose
among their results. Here a thread block computes only the plain state. If it sees a suspect total, it runs the same
code again on the rescaled elements, and replaces the results that need it. The bits are those of the definition.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from hidet.ir import dtypes, expr

from ...analysis.reduction import WindowReduction
from ...ir.builder import Builder, Condition, all_of, carrier, stored_type
from ...ir.expressions import Expr, State, call, called, substitute, uses, walk, without_casts
from ...ir.integers import Int
from ...ir.moments import Moments
from ...ir.stage import with_values
from ...nodes import usual
from ...shared.access import Access, Scalars, load, store


def _parts_behind(reduction: WindowReduction, roots: Sequence[Expr]) -> list[int]:
    monoid, parts = reduction.monoid, list[int]()
    for _ in monoid.types:
        read = [*roots, *(monoid.combined[part] for part in parts)]
        parts = [n for n, operands in enumerate(zip(monoid.left, monoid.right, strict=True)) if uses(read, operands)]
    return parts


@dataclass(frozen=True)
class Retry:
    """`reduction` has the plain state, and one store, whose value is in terms of the `stored` one."""

    reduction: WindowReduction
    stored: Expr


@dataclass(frozen=True)
class Repairs:
    plain: WindowReduction
    retries: tuple[Retry, ...] = ()
    is_suspect: Expr = None  # in terms of the plain total

    @staticmethod
    def of(reduction: WindowReduction) -> Repairs:
        """If the state cannot be taken apart, the main pass computes all of it."""
        whole, value, stencil = Repairs(reduction), reduction.results[0], reduction.stencil
        markers = [node for node in walk([value]) if called(node) == "repaired"]
        is_linear = all(weighing.is_linear for weighing in (stencil.weighings if stencil else ()))
        if called(without_casts(value)) != "repaired" or not is_linear or isinstance(reduction.monoid, Moments):
            return whole
        results, left = usual(reduction.results), reduction.monoid.left
        parts = _parts_behind(reduction, results)
        plain, retries = replace(reduction.with_parts(parts), stores=with_values(reduction.stores, results)), []
        for marker in markers:
            stored = expr.Var("stored", carrier(reduction.stores[0].tensor.dtype))
            (better,) = substitute([marker.args[1]], {marker.args[0]: stored})
            if len(behind := _parts_behind(reduction, [better])) != len(parts) or {*behind} & {*parts}:
                return whole
            (better,) = substitute([better], {left[a]: left[b] for a, b in zip(behind, parts, strict=True)})
            element, stores = reduction.with_parts(behind).element, with_values(plain.stores[:1], (better,))
            retries.append(Retry(replace(plain, element=element, stores=stores), stored))
        return Repairs(plain, tuple(retries), functools.reduce(expr.LogicalOr, usual([m.args[2] for m in markers])))


class Attempts:
    """Emits what differs between a block's main pass and its retries."""

    def __init__(self, builder: Builder, repairs: Repairs) -> None:
        self._builder, self._repairs, self.access = builder, repairs, Access(builder, repairs.plain)
        self.retries = [Access(builder, retry.reduction) for retry in repairs.retries]
        self.number: Int = builder.var("attempt", dtypes.int32, expr.convert(0)) if self.retries else 0
        self._saw_suspect = builder.var("saw_suspect", dtypes.boolean, expr.convert(False))

    @contextmanager
    def loop(self) -> Iterator[None]:
        if not self.retries:
            yield
            return
        with self._builder.while_(self.number <= len(self.retries)):
            yield
            goes_on = self._builder.var("goes_on", dtypes.boolean, call("any_in_block", self._saw_suspect))
            self._builder.assign(
                self.number, expr.IfThenElse(goes_on, self.number + 1, expr.convert(len(self.retries) + 1))
            )

    def each_retry(self) -> Iterator[Access]:
        """Yields inside a branch that only that retry takes."""
        for number, access in enumerate(self.retries, 1):
            with self._builder.when(self.number == number):
                yield access

    def watch(self, plane: Int, outputs: Sequence[tuple[Sequence[Int], State]], are_real: Condition) -> None:
        """Notes whether any of these outputs, each of which is its coordinates and its total, needs a retry."""
        if self.retries:
            found = [self._scalars(plane, *output, {})(self._repairs.is_suspect) for output in outputs]
            is_suspect = all_of(are_real, functools.reduce(expr.BitwiseOr, found))
            self._builder.assign(self._saw_suspect, expr.BitwiseOr(self._saw_suspect, expr.convert(is_suspect)))

    def _scalars(self, plane: Int, coords: Sequence[Int], total: State, others: dict[Expr, Expr]) -> Scalars:
        plain = self._repairs.plain
        indices = dict(zip((plain.plane, *plain.coords), (plane, *coords), strict=True))
        return Scalars(self._builder, indices, dict(zip(plain.monoid.left, total, strict=True)) | others, True)

    def write(self, plane: Int, coords: Sequence[Int], total: State) -> None:
        """Stores one output, in any attempt."""
        with self._builder.when(self.number == 0):
            self.access.write(plane, coords, total)
        for retry, access in zip(self._repairs.retries, self.each_retry(), strict=True):
            (output,), (offset,) = access.outputs, access.output_offsets(plane, coords)
            scalars = self._scalars(plane, coords, total, {retry.stored: load(self._builder, output, offset)})
            store(self._builder, output, offset, *scalars.results(retry.reduction.results, [stored_type(output)]))
