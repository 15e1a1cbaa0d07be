"""Turns a spec, which is plain data, into compute nodes."""

from __future__ import annotations

from graph_ops._schedules.generate import Definition
from graph_ops._schedules.nodes import Expr, grid, index_var, select, size_symbol
from graph_ops._schedules.window import Sized
from graph_ops.compiler.nodes.chain_rule import chain_gradient
from graph_ops.compiler.nodes.chains import chain_definition
from graph_ops.compiler.nodes.correlation import correlation
from graph_ops.compiler.nodes.indexed import DEFINITIONS
from graph_ops.compiler.nodes.pooling import pool_definition
from graph_ops.compiler.nodes.regions import region_definition
from graph_ops.definitions.specs import (
    ArgumentsSpec,
    ChainRuleSpec,
    ChainSpec,
    CorrelationSpec,
    IndexSpec,
    PoolSpec,
    RegionSpec,
    Spec,
)


def _stored_arguments(count: int) -> Definition:
    words, at = [size_symbol(f"word{number}") for number in range(count)], index_var("at")

    def chosen(start: int, stop: int) -> Expr:
        middle = (start + stop) // 2
        return words[start] if middle == start else select(at < middle, chosen(start, middle), chosen(middle, stop))

    return Definition([], [grid("result", [count], [at], chosen(0, count), "int64")], words)


def definition_of(spec: Spec) -> Definition:
    """Sizes that `erase_sizes` took out become the kernel's last arguments, in the same order."""
    symbols: list[Expr] = []

    def with_symbols(axis: Sized) -> Sized:
        if axis.is_static:
            return axis
        symbols.extend([size_symbol(f"{field}{len(symbols)}") for field in axis.size_fields])
        return axis.with_sizes(symbols[-len(axis.size_fields) :])

    spec = spec.map_axes(with_symbols)
    if isinstance(spec, ArgumentsSpec):
        return _stored_arguments(spec.words)
    if isinstance(spec, ChainSpec):
        return chain_definition(spec, symbols)
    if isinstance(spec, IndexSpec):
        return DEFINITIONS[spec.kind](spec, symbols)
    if isinstance(spec, RegionSpec):
        return region_definition(spec, symbols)
    if isinstance(spec, ChainRuleSpec):
        return chain_gradient(spec, symbols)
    if isinstance(spec, CorrelationSpec):
        return correlation(spec, symbols)
    assert isinstance(spec, PoolSpec)
    return pool_definition(spec, symbols)
