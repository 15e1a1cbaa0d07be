"""`Rounds` for a line with no channels. Rows are scanned a vector at a time, and outputs are written so too."""

from __future__ import annotations

from collections.abc import Sequence

from hidet.ir import dtypes, expr

from ....ir.builder import stored_type, value_type
from ....ir.expressions import Expr, State, call
from ....ir.integers import Int, least
from ....shared.bounded import Round, Rounds
from .lines import RowLanes

_MOST_SHORT_ROWS = 96  # over the number of a state's parts; up to here, a vector of windows takes its rows one by one


class LaneRounds(Rounds):
    line: RowLanes

    def stores_prefixes(self) -> bool:
        return self.stop_slope != 0

    def scan(self, slots: Sequence[Expr], total: State, first: Int, count: Int, is_backward: bool) -> None:
        line, lanes, builder = self.line, self.line.lanes, self.builder
        carry = builder.copy_state("carry", lanes.converted(total))

        def vector(offset: Int, left: Int | None) -> None:
            scanned = lanes.scanned(line.elements(first + offset, left), carry, is_backward)
            lanes.store_state(slots, offset + int(not is_backward), scanned)

        if is_backward:
            full = builder.let("full", count // lanes.count)
            vector(full * lanes.count, builder.let("left", count % lanes.count))
            builder.each("vector", full, lambda number: vector((full - 1 - number) * lanes.count, None))
        else:
            line.store(slots, 0, total)
            lanes.each_vector(count, vector)

    def _ends(self, output: Int, left: Int | None) -> State:
        return self.line.along(self.windows.output, output, left).results(self.windows.bounds[:2], [dtypes.int64] * 2)

    def _slots(self, slots: Sequence[Expr], ends: Expr, origin: Int, count: Int) -> State:
        lanes = self.line.lanes
        numbers = expr.Sub(ends, self.builder.var("origin", dtypes.int64, expr.convert(origin)))
        inside = call("least", call("most", numbers, 0), self.builder.var("count", dtypes.int64, expr.convert(count)))
        at = lanes.evaluator()(inside)
        return tuple(
            self.builder.var("kept", value_type(stored_type(b), lanes.count), call("load_each", b, at)) for b in slots
        )

    def write(self, turn: Round, core: State) -> None:
        lanes = self.line.lanes

        def vector(offset: Int, left: Int | None) -> None:
            output = self.builder.let("output", turn.start + offset)
            sides = zip(
                (self.suffixes, self.prefixes),
                (self.first_slope, self.stop_slope),
                self._ends(output, left),
                (turn.first, turn.stop),
                (turn.before, turn.after),
                strict=True,
            )
            parts = [
                lanes.load_state(slots, offset) if slope == 1 else self._slots(slots, *ends)
                for slots, slope, *ends in sides
                if slots
            ]
            self.line.finish_each(output, left, lanes.combine_all(parts))

        lanes.each_vector(turn.end - turn.start, vector)

    def take_short(self, output: Expr, end: Int, following: Expr) -> None:
        """Each row is offered to all of a vector's windows, and taken by those that hold it."""
        line, lanes, builder = self.line, self.line.lanes, self.builder
        left = builder.let("left", least(end - output, lanes.count))
        first, stop = self.limits(output)[0], self.limits(builder.let("last", output + left - 1))[1]
        with builder.when(expr.convert(stop - first <= lanes.count + _MOST_SHORT_ROWS // len(lanes.monoid.types))):
            (lows, highs), total = self._ends(output, left), lanes.accumulator()
            with builder.loop("step", stop - first) as step:
                row = builder.var("row", dtypes.int64, expr.convert(first + step))
                holds = lanes.evaluator()(expr.LogicalAnd(expr.LessEqual(lows, row), expr.LessThan(row, highs)))
                lanes.update(total, lanes.select(holds, lanes.converted(line.element(row)), lanes.identity()))
            line.finish_each(output, left, total)
            builder.assign(following, output + left)
