"""Builds a task's backward pass: its own stages again, and then the adjoint of each, from the last to the first."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from hidet.ir import dtypes, expr

from ..analysis.borders import with_borders
from ..analysis.domains import Domain, domain_of
from ..analysis.lifting import lift
from ..analysis.plain_hidet import first_extreme
from ..analysis.stages import hoisted, ranges_of
from ..ir.builder import all_of, carrier
from ..ir.expressions import Expr, Interner, called, children, index_var, reads, substitute, walk
from ..ir.integers import flatten, is_exactly
from ..ir.stage import Stage, StagedTask, Store, Tensor, with_values, workspace
from ..nodes import cast, fold, is_fold, select
from .operands import has_slope, operand_gradients
from .transposition import Loops, transposed


def _with_folds_apart(stage: Stage) -> list[Stage]:
    """Gives each reduction a stage of its own, so that its total is computed once. One inside a branch stays there."""
    found = [
        node
        for node in walk(stage.values, lambda n: not (is_fold(n) or isinstance(n, expr.IfThenElse)))
        if is_fold(node)
    ]
    if not found:
        return [stage]
    first, rest = hoisted(stage, found[0])
    return [first, *_with_folds_apart(rest)]


def _read_where_stored(tensor: Tensor, store: Store, stage: Stage) -> Expr:
    """Plain indices are used where possible, since the analysis finds windows by them."""
    ranges, coords = (
        ranges_of(stage),
        [0 if is_exactly(n, 1) else c for c, n in zip(stage.coords, stage.shape, strict=True)],
    )
    is_plain = [*map(ranges.size, stage.shape)] == [*map(ranges.size, tensor.sizes)]
    if is_plain and ranges.size(store.offset) in (
        ranges.size(flatten(variables, stage.shape)) for variables in (coords, stage.coords)
    ):
        return tensor.at(stage.coords)
    return tensor.at_checked_offset(store.offset)


def _total(values: Sequence[Expr]) -> Expr:
    return functools.reduce(expr.Add, values)


class _Adjoint:
    def __init__(self, forward: Sequence[Stage], wanted: Sequence[Tensor]) -> None:
        self.stages, self._active = list(forward), {tensor.pointer for tensor in wanted}
        self.shares: dict[Expr, list[Tensor]] = defaultdict(list)  # a tensor's gradient is the sum of these
        for store in (store for stage in forward for store in stage.stores):
            if store.tensor.dtype.is_float() and self._is_active(store.value):
                self._active.add(store.tensor.pointer)

    def _is_active(self, node: Expr) -> bool:
        return any(read.base.pointer in self._active for read in reads([node]))

    def store_sum(self, result: Tensor, shares: Sequence[Tensor]) -> None:
        coords = tuple(index_var("at") for _ in result.sizes)
        total = _total([share.at(coords) for share in shares] or [cast(0, carrier(result.dtype))])
        self.stages.append(Stage(coords, result.sizes, (Store.at(result, coords, total),)))

    def add(self, stage: Stage) -> None:
        for store in stage.stores:
            shares = self.shares[store.tensor.pointer]
            if len(shares) > 1:
                self.store_sum(total := workspace(carrier(store.tensor.dtype), store.tensor.sizes), shares)
                shares[:] = [total]
            if shares:
                loops = Loops(dict(zip(stage.coords, stage.shape, strict=True)))
                self._pull(store.value, _read_where_stored(shares[0], store, stage), loops)

    def _pull(self, root: Expr, gradient: Expr, loops: Loops) -> None:
        """Passes an expression's gradient down to its reads."""
        gradients = defaultdict(list, {root: [gradient]})
        for node in reversed(walk([root], has_slope)):
            if node not in gradients or not self._is_active(node):
                continue
            node_gradient = _total(gradients[node])
            if has_slope(node):
                for operand, share in zip(children(node), operand_gradients(node, node_gradient), strict=True):
                    gradients[operand].append(share)
            elif isinstance(node, expr.IfThenElse):
                for branch, taken in ((node.then_expr, node.cond), (node.else_expr, expr.LogicalNot(node.cond))):
                    self._pull(branch, node_gradient, replace(loops, guards=(*loops.guards, taken)))
            elif called(node) == "component" and not node.args[0].reduce_operation.ranked:
                self._pull_through_fold(node.args[0], node_gradient, loops)
            elif isinstance(node, expr.TensorElement) and node.base.pointer in self._active:
                self.stages += transposed(node, node_gradient, loops, carrier(node.base.dtype))
                self.shares[node.base.pointer].append(self.stages[-1].stores[0].tensor)

    def _winner(self, domain: Domain, loops: Loops) -> Expr:
        """Whether a tap is the first that has the extreme."""
        monoid, coords, shape = domain.monoid, tuple(loops.coords), tuple(loops.coords.values())
        number = expr.convert(flatten(list(domain.extents), list(domain.extents.values())))
        ranking = first_extreme(called(monoid.combined[0]) == "maximum", monoid.types[0])
        first = fold(ranking, domain.extents, [domain.state[0], number])[1]
        for guard in reversed(loops.guards):
            first = select(guard, first, cast(-1, dtypes.int64))
        self.stages.append(Stage(coords, shape, (Store.at(kept := workspace(dtypes.int64, shape), coords, first),)))
        return expr.Equal(kept.at(coords), number)

    def _pull_through_fold(self, node: Expr, gradient: Expr, loops: Loops) -> None:
        stage = Stage(tuple(loops.coords), tuple(loops.coords.values()), ())
        lift(stage, [domain_of(node)])  # it declines anything but a window
        domain = domain_of(node).untangled(ranges_of(stage))
        inner, monoid = replace(loops, taps=domain.extents), domain.monoid
        (element,) = with_borders(domain.state, {**loops.coords, **domain.extents}, inner.ranges)
        if monoid.idempotent:
            inner = replace(inner, guards=(*loops.guards, self._winner(domain, loops)))
        elif not monoid.is_sum:  # a product's slope is the product of the other taps, which is right beside a zero too
            others = {tap: index_var("tap") for tap in domain.extents}
            is_own, (factor,) = (
                all_of(*(expr.Equal(*pair) for pair in others.items())),
                substitute(domain.state, others),
            )
            extents = dict(zip(others.values(), substitute(domain.extents.values(), others), strict=True))
            gradient = expr.Multiply(gradient, fold(monoid, extents, [select(is_own, monoid.identity[0], factor)])[0])
        self._pull(element, gradient, inner)


def _live(stages: Sequence[Stage], results: Sequence[Tensor]) -> tuple[Stage, ...]:
    needed, kept = {tensor.pointer for tensor in results}, []
    for stage in reversed(stages):
        stores = tuple(store for store in stage.stores if store.tensor.pointer in needed)
        if stores and not any(is_exactly(size, 0) for size in stage.shape):
            kept.append(replace(stage, stores=with_values(stores, Interner()([store.value for store in stores]))))
            needed |= {read.base.pointer for read in reads(kept[-1].values)}
    return tuple(reversed(kept))


def backward_task(program: StagedTask, needs: Sequence[bool]) -> StagedTask:
    """It takes the inputs and then each float output's gradient, and gives the gradients of the inputs that it `needs`.

    The forward program's outputs become workspaces of this one, so that program must not be used again.
    """
    inputs, outputs = program.tensors[: len(needs)], program.tensors[len(needs) :]
    wanted = [tensor for tensor, need in zip(inputs, needs, strict=True) if need]
    forward = [part for stage in program.stages for part in _with_folds_apart(stage)]
    adjoint, given = _Adjoint(forward, wanted), []
    for output in outputs:
        output.role = "workspace"
        if output.dtype.is_float():
            given.append(Tensor("gradient", output.dtype, output.sizes, "input"))
            adjoint.shares[output.pointer].append(given[-1])
    for stage in reversed(forward):
        adjoint.add(stage)
    results = [Tensor("result", tensor.dtype, tensor.sizes, "output") for tensor in wanted]
    for tensor, result in zip(wanted, results, strict=True):
        adjoint.store_sum(result, adjoint.shares[tensor.pointer])
    return StagedTask((*inputs, *given, *results), program.sizes, _live(adjoint.stages, results))
