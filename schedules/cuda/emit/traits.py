"""Properties of a reduction's arithmetic that let a kernel save instructions."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence

from hidet.ir import dtypes, expr
from hidet.ir.type import DataType

from ...analysis.guards import literal
from ...analysis.ranges import Ranges
from ...analysis.reduction import WindowReduction
from ...ir.builder import carrier, is_half
from ...ir.evaluator import FLOAT_FUNCTIONS
from ...ir.expressions import Expr, called, is_copy, is_count, reads, rewrite, walk
from ...ir.integers import ceil_div, flatten, product
from ...ir.monoid import Monoid
from ...ir.stencil import Weighing
from .runs import LONGEST_RUN, run_length

_PACKED_FUNCTIONS = ("maximum", "minimum")


def instructions_in(formulas: Sequence[Expr]) -> int:
    """A rough count of instructions, leaving out conversions and index arithmetic."""

    def cost_of_node(node: Expr) -> int:
        if isinstance(node, expr.Constant | expr.Var | expr.Cast | expr.LogicalAnd | expr.LogicalOr | expr.LogicalNot):
            return 0
        if isinstance(node, expr.Div | expr.Mod):
            return 4 if is_count(node.b) else 12
        return 16 if called(node) in FLOAT_FUNCTIONS else 4 if isinstance(node, expr.TensorElement) else 1

    formulas = rewrite(formulas, lambda node, again: again(node.args[1]) if called(node) == "repaired" else None)
    return sum(map(cost_of_node, walk(formulas, lambda node: not isinstance(node, expr.TensorElement))))


def words_of(types: Iterable[DataType]) -> int:
    """How many registers hold a value of each type."""
    return sum(ceil_div(dtype.nbytes, 4) for dtype in types)


def weighed_instructions(monoid: Monoid, weighing: Weighing | None) -> int:
    """Those that add one tap to a total."""
    if weighing and weighing.is_linear and all(map(monoid.adds, range(len(monoid.types)))):
        return len(monoid.types)
    return max(instructions_in([*(weighing.formula if weighing else ()), *monoid.combined]), 1)


def _is_zero(node: Expr, zeros: Sequence[Expr]) -> bool:
    if isinstance(node, expr.Cast):
        return _is_zero(node.expr, zeros)
    if isinstance(node, expr.IfThenElse):
        return _is_zero(node.then_expr, zeros) and _is_zero(node.else_expr, zeros)
    if isinstance(node, expr.Multiply | expr.Div):
        return _is_zero(node.a, zeros) and (is_count(node.b) or (node.b is node.a and isinstance(node, expr.Multiply)))
    return any(node is zero for zero in zeros) or literal(node) == 0


class Traits:
    def __init__(self, reduction: WindowReduction) -> None:
        monoid, (variable, tensor), *others = reduction.monoid, *reduction.sources.items()
        self._reduction, dtype, combined = reduction, tensor.dtype, monoid.combined[0]
        is_plain = not others and monoid.types == reduction.element_types == [carrier(dtype)]
        is_plain = is_plain and is_copy(reduction.element[0], variable, dtype, carrier(dtype))
        # The value to load for padding, if some value's state is the identity. Then no select is needed.
        self.fills: Sequence[Expr] = ()
        identity = literal(monoid.identity[0])
        if is_plain and (not is_half(dtype) or (identity is not None and (math.isinf(identity) or identity in (0, 1)))):
            self.fills = monoid.identity
        elif monoid.is_sum and identity == 0 and _is_zero(reduction.element[0], list(reduction.sources)):
            self.fills = [0] * len(reduction.sources)
        if any(place.mode == "constant" for place in reduction.view):  # the border's own value must be loaded instead
            self.fills = ()
        if (stencil := reduction.stencil) and not (
            stencil.pads_with_identity and all(w.is_linear for w in stencil.weighings)
        ):
            self.fills = ()
        # The name of the function that combines packed pairs of half-precision values, if there is one.
        self.packed = ""
        if is_plain and self.fills and not stencil and is_half(dtype) and called(combined) in _PACKED_FUNCTIONS:
            self.packed = called(combined) if set(combined.args) == {*monoid.left, *monoid.right} else ""
        self.kept_types = [dtype] if self.packed else monoid.types
        self.stores_totals = all(
            store.tensor.dtype == dtype and is_copy(store.value, monoid.left[0], dtype, dtypes.float32)
            for store in reduction.stores
        )
        self.reads_beside = bool(reads(reduction.results))
        self.instructions = [instructions_in(f) for f in (reduction.element, monoid.combined, reduction.results)]
        self._find_store_pattern()

    def tap_instructions(self) -> int:
        stencil = self._reduction.stencil
        return weighed_instructions(self._reduction.monoid, next(iter(stencil.weighings if stencil else ()), None))

    def _find_store_pattern(self) -> None:
        reduction, column = self._reduction, self._reduction.coords[-1]
        variables, sizes = [reduction.plane, *reduction.coords], [reduction.planes, *reduction.outs]
        ranges = Ranges().counting(variables, sizes)
        offsets = [ranges.size(store.offset) for store in reduction.stores]
        rests = [offset - ranges.size(column) for offset in offsets]
        multiples = [int(c) if c.denominator == 1 else 1 for rest in rests for c in rest.terms.values()]
        is_contiguous = all(column not in rest.variables() for rest in rests)
        whole = all(ranges.size(store.tensor.length) == ranges.size(product(sizes)) for store in reduction.stores)
        # This many neighbouring outputs can always be stored as one aligned run.
        self.store_run = run_length(reduction.outs[-1], *multiples, longest=LONGEST_RUN if is_contiguous else 1)
        self.stores_densely = whole and all(offset == ranges.size(flatten(variables, sizes)) for offset in offsets)
        # For each store, how far a step along each axis moves it, if that is constant.
        self.store_pitches = [[offset.slope(coord) for coord in reduction.coords] for offset in offsets]


traits_of = functools.lru_cache(16)(Traits)
