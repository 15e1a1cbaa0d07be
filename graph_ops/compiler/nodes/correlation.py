"""The gradient of weights that a sum is linear in: the correlation of the input with the result's gradient.

The input is first filtered with the other arrays of weights, if they are separable, and padded along the wanted axes.
The products are then summed in two stages, so that a large plane gives work to many threads.
"""

from __future__ import annotations

import functools

from hidet.ir import expr
from hidet.ir.compute import tensor_input

from graph_ops._schedules.generate import Definition
from graph_ops._schedules.nodes import Expr, fold, grid, index_var, size_symbol
from graph_ops._schedules.window import Sliding, ceil_div, is_exactly, least, most, product, spatial
from graph_ops.compiler.nodes.expressions import Translation
from graph_ops.compiler.nodes.pooling import Parameters, border_leaf, fold_window, monoid_of, read, source_inputs
from graph_ops.definitions.specs import CorrelationSpec

_PRODUCTS_IN_A_BLOCK = 4096
_FEW_CHANNELS = 4  # so few are better skipped over by a vector of columns than put in its lanes


def correlation(spec: CorrelationSpec, sizes: list[Expr]) -> Definition:
    branch, planes, plane = spec.branch, size_symbol("planes"), index_var("plane")
    reducer, axes, parameters = branch.reducer, branch.axes, Parameters(branch, [planes])
    monoid, wide, weight_axes = monoid_of(reducer), reducer.state_dtypes[0], parameters.along[spec.wanted] or []
    sources = source_inputs(spec, [planes], axes)
    gradients = [tensor_input("gradient", wide, [planes, *(axis.out for axis in axes)]) for _ in reducer.element]
    # A run-time pad is longer than these windows of one tap, which a schedule allows for only if they are oversized.
    padded = [
        Sliding(axis.size, axis.span(axis.out), begin=axis.begin, end=axis.end, oversized=not axis.is_static)
        if number in weight_axes
        else axis
        for number, axis in enumerate(axes)
    ]
    coords = [index_var("at") for _ in axes]

    def element(positions: list[Expr]) -> list[Expr]:
        numbers = [
            0 if n in weight_axes else number for n, number in enumerate(parameters.tap_numbers(coords, positions))
        ]
        known = {
            "x": [source[(plane, *positions)] for source in sources],
            "parameter": parameters.at([plane], positions, numbers),
            **border_leaf(spec, positions),
        }
        return list(map(Translation(known), reducer.element))

    shape, totals = [planes, *(axis.out for axis in padded)], fold_window(monoid, padded, coords, element)
    filtered = [grid("filtered", shape, [plane, *coords], total, wide, is_kept=True) for total in totals]

    rows = most(_PRODUCTS_IN_A_BLOCK // most(product(axis.out for axis in axes[1:]), 1), 1)
    blocks, block, numbers = (
        ceil_div(axes[0].out, rows),
        index_var("block"),
        {n: index_var("number") for n in weight_axes},
    )
    taps = [index_var("output") for _ in axes]
    extents = [
        (taps[0], least(axes[0].out - block * rows, rows)),
        *zip(taps[1:], (a.out for a in axes[1:]), strict=True),
    ]
    if len(axes) > len(spatial(axes)) and any(is_exactly(axes[-1].size, n) for n in range(_FEW_CHANNELS + 1)):
        extents.insert(0, extents.pop())
    outputs = [block * rows + taps[0], *taps[1:]]
    positions = [
        o * a.stride + numbers[n] * a.dilation if n in weight_axes else o
        for n, (a, o) in enumerate(zip(axes, outputs, strict=True))
    ]
    products = [
        expr.Multiply(g[(plane, *outputs)], x[(plane, *positions)]) for g, x in zip(gradients, filtered, strict=True)
    ]
    weight = read(parameters.tensors[spec.wanted], list(numbers.values()))
    for part in (part for part, power in enumerate(spec.powers) if power == 2):
        products[part] = expr.Multiply(products[part], expr.Add(weight, weight))
    adding, kernels = monoid.only([0]), [axes[n].kernel for n in weight_axes]
    (partial,) = fold(adding, dict(extents), [functools.reduce(expr.Add, products)])
    partials = grid(
        "partial", [planes, blocks, *kernels], [plane, block, *numbers.values()], partial, wide, is_kept=True
    )
    (total,) = fold(adding, {plane: planes, block: blocks}, [partials[(plane, block, *numbers.values())]])
    result = grid("result", kernels, list(numbers.values()), total, spec.parameters[spec.wanted])
    return Definition([*sources, *gradients, *parameters.tensors], [result], [planes, *sizes])
