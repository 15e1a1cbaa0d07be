"""A chain as compute nodes: a grid for each pool's inputs and results. The scheduler decides which are stored."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hidet.ir.compute import tensor_input
from hidet.ir.type import data_type

from graph_ops._schedules.generate import Definition, Tensor
from graph_ops._schedules.nodes import Bordered, Expr, cast, grid, index_var, select, size_symbol, unguarded
from graph_ops._schedules.window import Int, Sized
from graph_ops.compiler.nodes.expressions import Translation
from graph_ops.compiler.nodes.pooling import Parameters, border_values, pooled_values, read, source_view
from graph_ops.definitions.chains import NUMBER_DTYPES
from graph_ops.definitions.dtypes import FLOATS, stored_as
from graph_ops.definitions.specs import ChainSpec, CountExtent, Dimensions, Extent, Measure
from graph_ops.definitions.terms import Term, subterms


class _ChainTranslation(Translation):
    """Translates the terms at one position. A term that has a node of its own is read from that."""

    def __init__(self, nodes: _Nodes, coords: Sequence[Expr]) -> None:
        super().__init__({})
        self._nodes, self._coords = nodes, coords

    def _translate(self, term: Term) -> Expr:
        nodes = self._nodes
        if term in nodes.nodes:
            places = (0 if n is None else at for n, at in zip(nodes.dimensions[term], self._coords, strict=True))
            value = read(nodes.nodes[term], [*places])
            return cast(value, "bool") if term.dtype == "bool" else value
        if term.op == "number":
            return cast(read(nodes.numbers[term.dtype not in FLOATS], [int(term.value)]), term.dtype)
        if term.op == "where":  # every read here is in bounds, so neither side needs a branch
            value = select(self(term.args[0]), *(unguarded(self(arg)) for arg in term.args[1:]))
            return cast(value, term.dtype) if term.dtype else value
        return super()._translate(term)


class _Nodes:
    def __init__(self, spec: ChainSpec) -> None:
        self._spec, self.nodes, self.dimensions = spec, dict[Term, Expr](), dict[Term, Dimensions]()
        self.arrays = [tensor_input("array", stored_as(dtype), self._shape(found)) for dtype, found in spec.arrays]
        role: Any = "argument" if spec.carries_weights else "input"
        self.numbers = [
            Tensor("numbers", data_type(t), [n], role) for t, n in zip(NUMBER_DTYPES, spec.numbers, strict=True)
        ]
        self.parameters: list[tuple[bool, Expr]] = []  # each with whether it holds weights
        self.flags: list[Expr] = []
        self._pooled: dict[Term, list[Expr]] = {}
        terms = subterms(spec.results)
        wanted = {*spec.results, *(arg for term in terms if term.op == "pool" for arg in term.args)}
        for term in terms:
            self.dimensions[term] = self._dimensions_of(term)
            if term.op == "array":
                self.nodes[term] = self.arrays[int(term.value)]
            elif term.op == "pool":
                self._pooled[term] = self._pool(term)
            elif term.op == "result":
                self.nodes[term] = self._pooled[term.args[0]][int(term.value)]
            elif term.op == "concat":
                self.nodes[term] = self._joined(term)
            elif term in wanted:
                self.nodes[term] = self.grid_of(term, self.dimensions[term])

    def _dimensions_of(self, term: Term) -> Dimensions:
        if term.op in ("array", "pool"):
            number = int(term.value)
            return self._spec.arrays[number][1] if term.op == "array" else self._spec.links[number].results
        found = [self.dimensions[arg] for arg in term.args] or [(None,) * len(self._spec.arrays[0][1])]
        return tuple(next((n for n in extents if n is not None), None) for extents in zip(*found, strict=True))

    def _shape(self, dimensions: Dimensions) -> list[Int]:
        return [1 if number is None else self._spec.extents[number].size for number in dimensions]

    def grid_of(self, term: Term, dimensions: Dimensions) -> Expr:
        coords = [index_var("at") for _ in dimensions]
        value = _ChainTranslation(self, coords)(term)
        return grid("result", self._shape(dimensions), coords, value, stored_as(term.dtype))

    def _joined(self, term: Term) -> Expr:
        axis, shape, part = int(term.value), self._shape(self.dimensions[term]), index_var("part")
        coords = [index_var("at") for _ in shape]
        *values, joined = map(_ChainTranslation(self, coords), term.args)
        for number, value in reversed(list(enumerate(values))):
            joined = select(part < number + 1, value, joined)
        shape.insert(axis, len(term.args))
        return grid("result", shape, [*coords[:axis], part, *coords[axis:]], joined, stored_as(term.dtype))

    def _resolved(self, record: Sized) -> Sized:
        extents = self._spec.extents
        return record.with_sizes(
            extents[n.extent].size + n.plus if isinstance(n, Measure) else n for n in record.sizes()
        )

    def _pool(self, term: Term) -> list[Expr]:
        link, dimensions = self._spec.links[int(term.value)], self.dimensions[term.args[0]]
        spec, outs = link.spec.map_axes(self._resolved), self._shape(link.results)
        branch, coords = spec.branch, [index_var("at") for _ in outs]
        planes = outs[: -len(branch.axes)]
        sources = [
            self.nodes[x] if self.dimensions[x] == dimensions else self.grid_of(x, dimensions) for x in term.args
        ]
        if spec.borders:
            shape = [*planes, *(axis.size for axis in branch.axes)]
            pairs = zip(sources, border_values(spec), strict=False)
            sources = [Bordered(source, shape, source_view(spec, shape), fill) for source, fill in pairs]
        parameters = Parameters(branch, planes, self._spec.carries_weights)
        self.parameters += [(n >= branch.unweighted_parameters, t) for n, t in enumerate(parameters.tensors)]
        place = coords[: len(planes)], coords[len(planes) :]
        values = pooled_values(spec, branch, sources, [], parameters, *place, link.name)
        found = [
            grid("result", outs, coords, v, stored_as(t.dtype)) for v, t in zip(values, branch.results, strict=True)
        ]
        self.flags += found[-1:] * bool(branch.reducer.failure)
        return found


def chain_definition(spec: ChainSpec, sizes: list[Expr]) -> Definition:
    counts = {n: size_symbol(f"planes{n}") for n, each in enumerate(spec.extents) if isinstance(each, CountExtent)}
    extents = tuple(Extent(counts.get(n, each.size)) for n, each in enumerate(spec.extents))
    nodes, sizes = _Nodes(replace(spec, extents=extents)), [*counts.values(), *sizes]
    outputs = [nodes.grid_of(t, nodes.dimensions[t]) if t.op == "array" else nodes.nodes[t] for t in spec.results]
    parameters = [tensor for _, tensor in sorted(nodes.parameters, key=lambda pair: pair[0])]
    inputs = [*nodes.arrays, *parameters, *(tensor for tensor in nodes.numbers if tensor.length)]
    return Definition(inputs, [*outputs, *nodes.flags], sizes, spec.failures * spec.reports_failure)
