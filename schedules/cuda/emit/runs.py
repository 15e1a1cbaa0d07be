"""Vectorised loads and stores.

A run is a few neighbouring elements that move as one aligned access of up to 16 bytes.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

from hidet.ir import expr
from hidet.ir.type import DataType, OpaqueType, PointerType, TensorType

from ...ir.builder import Builder, Condition, c_type, carrier, stored_type
from ...ir.expressions import Expr, call
from ...ir.integers import Int

RUN_BYTES = 16
LONGEST_RUN = 8


def run_length(*multiples: Int, longest: int = LONGEST_RUN) -> int:
    """The longest run that stays aligned, if every offset is a sum of these `multiples`."""
    while longest > 1 and not all(isinstance(multiple, int) and multiple % longest == 0 for multiple in multiples):
        longest //= 2
    return longest


def per_access(dtype: DataType, run: int) -> int:
    return int(min(run, RUN_BYTES // dtype.nbytes))


def run_type(dtype: DataType, length: int) -> OpaqueType:
    return OpaqueType(f"Run<{c_type(dtype)}, {length}>")


def pointer_into(builder: Builder, buffer: Expr, offset: Int) -> Expr:
    kind = PointerType(stored_type(buffer)) if isinstance(buffer.type, TensorType) else buffer.type
    return builder.var("start", kind, expr.Add(buffer, expr.convert(offset)))


def _with_constant_apart(offset: Int) -> tuple[Int, int]:
    if isinstance(offset, int | expr.Constant):
        return 0, int(offset)
    if isinstance(offset, expr.Add | expr.Sub | expr.Multiply):
        (a, a_constant), (b, b_constant) = map(_with_constant_apart, (offset.a, offset.b))
        if not isinstance(offset, expr.Multiply):
            return (
                (a + b, a_constant + b_constant) if isinstance(offset, expr.Add) else (a - b, a_constant - b_constant)
            )
        if isinstance(b, int) or isinstance(a, int):
            return a * b_constant + b * a_constant, a_constant * b_constant
    return offset, 0


def addressed(builder: Builder, buffer: Expr, offset: Int) -> tuple[Expr, int]:
    """A pointer and a constant. Accesses that differ only in the constant then share their address arithmetic."""
    rest, constant = _with_constant_apart(offset)
    return pointer_into(builder, buffer, rest), constant


def load_run(builder: Builder, buffer: Expr, offset: Int, length: int, is_real: Condition, fill: Expr = 0) -> Expr:
    dtype, address = stored_type(buffer), expr.Add(buffer, expr.convert(offset))
    loaded = call("load_run", address, is_real, call(f"filled<{c_type(dtype)}, {length}>", fill))
    return builder.var("run", run_type(dtype, length), loaded)


def element_of(builder: Builder, run: Expr, dtype: DataType, lane: int) -> Expr:
    return builder.var("x", carrier(dtype), call(f"element<{lane}>", run))


def store_run(
    builder: Builder,
    buffer: Expr,
    offset: Int,
    values: Sequence[Expr],
    are_pairs: bool = False,
    wanted: Condition = True,
) -> None:
    run = call("joined" if are_pairs else f"run_of<{c_type(stored_type(buffer))}>", *values)
    builder.do("store_run", expr.Add(buffer, expr.convert(offset)), run, wanted)


@functools.lru_cache(4096)
def pieces(columns: tuple[int, ...], run: int, skew: int, shortest: int = 1) -> dict[int, tuple[int, int]]:
    """For each column, the start and length of the smallest aligned access that loads it and its wanted neighbours.

    Column 0 lies `skew` elements into a run.
    """
    found: dict[int, tuple[int, int]] = {}
    for _, group in itertools.groupby(columns, lambda column: (column + skew) // run):
        members, length = list(group), shortest
        while (members[0] + skew) // length != (members[-1] + skew) // length:
            length *= 2
        found |= dict.fromkeys(members, (members[0] - (members[0] + skew) % length, length))
    return found


class TapLoader:
    """Loads from dense arrays of one shape, at offsets from a thread's origin. Each run is loaded only once.

    An aligned run lies either wholly inside its row or wholly outside it, where it reads as the array's fill value.
    """

    def __init__(
        self,
        builder: Builder,
        starts: Sequence[Expr],
        pitches: Sequence[Int],
        run: int,
        skew: int,
        is_real: Callable[[tuple[int, ...]], Condition] = lambda offsets: True,
        fills: Sequence[Expr] = (),
    ) -> None:
        self._builder, self._starts, self._pitches, self._fills = builder, starts, pitches, fills
        self.run, self.skew, self.is_real, self.parts = run, skew, is_real, range(len(starts))
        self._pieces: list[dict[int, tuple[int, int]]] = []
        self._load = functools.cache(self._loaded)

    def load(self, reads: Sequence[tuple[int, ...]], in_pairs: bool) -> None:
        """Issues the loads for these offsets along each axis before any is used, so that they overlap."""
        columns = reads[-1]
        runs = (per_access(stored_type(start), self.run) for start in self._starts)
        self._pieces = [pieces(columns, run, self.skew, 1 + in_pairs) for run in runs]
        for found in self._pieces if in_pairs else ():
            found.update({column - (column + self.skew) % 2: piece for column, piece in list(found.items())})
        for offsets, part in itertools.product(itertools.product(*reads), self.parts):
            self._place(part, offsets)

    def _loaded(self, part: int, offsets: tuple[int, ...], length: int) -> Expr:
        offset = sum(at * pitch for at, pitch in zip(offsets, self._pitches, strict=True))
        fill = self._fills[part] if self._fills else 0
        return load_run(self._builder, self._starts[part], offset, length, self.is_real(offsets), fill)

    def _place(self, part: int, offsets: tuple[int, ...]) -> tuple[Expr, int]:
        start, length = self._pieces[part][offsets[-1]]
        return self._load(part, (*offsets[:-1], start), length), offsets[-1] - start

    def values(self, offsets: tuple[int, ...]) -> list[Expr]:
        places = (self._place(part, offsets) for part in self.parts)
        return [
            element_of(self._builder, run, stored_type(start), lane)
            for start, (run, lane) in zip(self._starts, places, strict=True)
        ]

    def pair(self, offsets: tuple[int, ...]) -> Expr:
        run, lane = self._place(0, offsets)
        return self._builder.var("pair", run_type(stored_type(self._starts[0]), 2), call(f"pair_at<{lane}>", run))
