"""The operation of a compute node that selects among a window's values, instead of combining them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hidet.ir import expr

from .evaluator import Evaluator
from .expressions import Expr, State, call
from .monoid import Folding, Monoid


@dataclass(frozen=True, eq=False)
class Selection(Monoid):
    """An order statistic has no state of a fixed size, so only rules that know of selections may take one.

    A tap is a key and its *presence*, which is 1 if the tap counts. Otherwise the presence is 0 or negative, and the
    key is the largest of its type. No key is NaN. The results are the sum of the presences, and then a key for each of
    the `ranks`: the one at that place among the present keys in rising order. With no ranks, it is their smallest mode.
    Each rank is the one before it, or the next.

    As a monoid it says only how presences add and what a tap in the padding is. The key is repeated for each result.
    """

    ranks: State = ()  # in terms of the total presence, `left[0]`; each lies below the number of present keys, or is 0
    usual_total: int = 0  # that of a whole window with every tap present
    usual_ranks: tuple[int, ...] = ()  # the ranks then, which no smaller total exceeds
    has_gaps: bool = False  # whether taps inside the input are often absent
    # The only negative presence, or 0 if there is none. It marks a NaN, and a window that holds one has the results
    # that it would have with NaN for its selected keys.
    nan_presence: int = 0

    @staticmethod
    def with_ranks(identity: Sequence[Expr], ranks: Callable[[Expr], Sequence[Expr]], **usual: object) -> Selection:
        def combine(a: State, b: State) -> list[Expr]:
            return [expr.Add(a[0], b[0]), *(call("minimum", *pair) for pair in zip(a[1:], b[1:], strict=True))]

        plain = Monoid.of(identity, combine)
        fields = plain.identity, plain.left, plain.right, plain.combined
        return Selection(*fields, commutative=True, ranks=tuple(ranks(plain.left[0])), **usual)  # type: ignore[arg-type]

    def ranks_at(self, folding: Folding, total: Expr) -> State:
        """Emits the ranks, in the presence's type."""
        evaluator = Evaluator(folding.builder, folding.count, {self.left[0]: total})
        return evaluator.results(self.ranks, [self.types[0]] * len(self.ranks))

    def highest_rank(self, taps: int) -> int:
        """A bound on the places in a sorted window of this many taps that the results depend on."""
        return min(max(self.usual_ranks, default=taps), taps - 1)
