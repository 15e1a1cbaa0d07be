"""A chain on Dask arrays. Each chunk gets one halo, deep enough for the whole chain, and its results are trimmed."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import dask.array
import numpy as np
from dask.array import overlap
from dask.base import tokenize

from graph_ops import memo
from graph_ops.definitions.chain_problems import chain_problem, data_of, rank_of
from graph_ops.definitions.chains import TermChain, padded
from graph_ops.definitions.dtypes import dtype_name, numpy_dtype
from graph_ops.definitions.problems import reducer_of
from graph_ops.definitions.terms import Term, subterms
from graph_ops.definitions.windows import Shape
from graph_ops.errors import ArgumentTypeError
from graph_ops.frontends import dispatch
from graph_ops.frontends.dask_arrays import as_dask, narrowed, rechunked, usable_chunks
from graph_ops.frontends.fusing import explaining
from graph_ops.runtime.chains import fusible_steps, prepared_chain

__all__ = ["as_dask", "explanation", "run"]


class _Halo(NamedTuple):
    """Output `o` of a value depends on the inputs from `o * scale - before` to `o * scale + after`."""

    scale: int = 1
    before: int = 0
    after: int = 0


class _Axis:
    """How one dimension is chunked. With an `obstacle` it is not."""

    def __init__(self, chain: TermChain, shapes: dict[Term, Shape], number: int) -> None:
        self.size = max(shapes[term][number] for term in data_of(chain))
        self.halos: dict[Term, _Halo] = {}  # of the values that have it
        self.obstacle, modes = "", set[str]()
        for term in subterms(chain.results):
            given = chain.sources_of(term) if term.op == "pool" else term.args
            halos = [self.halos[arg] for arg in given if arg in self.halos]
            if term.op == "array" and shapes[term][number] != 1 and term in data_of(chain):
                halos = [_Halo()]
                self.obstacle = "the arrays' sizes differ" if shapes[term][number] != self.size else self.obstacle
            if not halos:
                continue
            scale, before, after = map(max, zip(*halos, strict=True))
            sizes = {shapes[arg][number] for arg in given if arg in self.halos}
            if len({halo.scale for halo in halos}) > 1 or len(sizes) > 1:
                self.obstacle = "values of different sizes are combined"
            request = chain.request_of(term) if term.op == "pool" else None
            if request and (axis := request.window.over(len(shapes[term]))[number]):
                begin = axis.pads(1)[0] + axis.border[0]
                before, after, scale = (
                    before + begin * scale,
                    after + (axis.extent - 1 - begin) * scale,
                    scale * axis.stride,
                )
                modes.update(
                    ["wrap" if axis.mode == "wrap" and axis.keeps_size else "other"] * (axis.extent * axis.stride > 1)
                )
                is_shifted = axis.has_automatic_padding and axis.stride > 1
                if (
                    axis.fit == "bins"
                    or is_shifted
                    or request.reduction.index_dtype
                    or (axis.mode == "wrap" and "other" in modes)
                ):
                    self.obstacle = "a window depends on positions in the whole array"
                self.obstacle = self.obstacle or "only some windows wrap around" * (len(modes) > 1)
            self.halos[term] = _Halo(scale, before, after)
        self.stride = math.lcm(*(halo.scale for halo in self.halos.values()))
        self.wraps, reach = modes == {"wrap"}, max((max(halo[1:]) for halo in self.halos.values()), default=0)
        self.depth = -(-reach // self.stride) * self.stride


class _Chunking(NamedTuple):
    """What a block needs to know of the whole call."""

    chunks: Sequence[Sequence[int]]
    depths: Sequence[int]
    wraps: Sequence[bool]
    scales: Sequence[Sequence[int | None]]  # of each result and each array of flags, on the axes that it has
    shapes: Sequence[Shape]

    def kept(self, result: int, block: Sequence[int]) -> Iterator[slice]:
        for axis, (scale, number) in enumerate(zip(self.scales[result], block, strict=True)):
            if scale is None or len(self.chunks[axis]) == 1:
                yield slice(None)
            else:
                skipped = self.depths[axis] // scale * (number > 0 or self.wraps[axis])
                yield slice(skipped, skipped + self.lengths(result, axis)[number])

    def lengths(self, result: int, axis: int) -> tuple[int, ...]:
        scale, size = self.scales[result][axis], self.shapes[result][axis]
        if scale is None or len(self.chunks[axis]) == 1:
            return (size,) * len(self.chunks[axis])
        starts = [min(start // scale, size) for start in itertools.accumulate(self.chunks[axis][:-1], initial=0)]
        return tuple(stop - start for start, stop in itertools.pairwise([*starts, size]))


_one_object = memo.remembered(TermChain)


def _run_block(
    *blocks: Any,
    fields: Any,
    others: dict[int, Any],
    layout: _Chunking,
    target: str | None,
    block_id: Sequence[int] = (),
) -> Any:
    """Near a cut the results are those of a border that is not there, but they lie in the halo and are dropped."""
    chain, left = _one_object(*fields), iter(blocks)
    inputs = [others[n] if n in others else next(left) for n in range(len(others) + len(blocks))]
    if any(isinstance(block, np.ma.MaskedArray) for block in blocks):
        raise ArgumentTypeError("a chunk is a masked array, whose mask a fused function would lose")
    for number in (n for n, dtype in enumerate(chain.dtypes) if n not in others and dtype_name(inputs[n]) != dtype):
        inputs[number] = narrowed(inputs[number], chain.dtypes[number])
    with (memory := dispatch.memory_of(blocks[0])).current():
        call = prepared_chain(chain, memory, inputs, target, is_worker=True)
        results = [y[(*layout.kept(n, block_id), ...)] for n, y in enumerate(call(memory, inputs))]
    return call.without_flags(results) if len(results) > len(chain.results) else results


def _with_fixed_taps(chain: TermChain, shapes: dict[Term, Shape]) -> TermChain:
    """Chunks then share their accumulators, and so a kernel."""
    requests = list(chain.requests)
    for pool in chain.pools:
        request = chain.request_of(pool)
        requests[int(pool.value)] = request._replace(taps=request.window.tap_count(shapes[pool.args[0]]))
    return replace(chain, requests=tuple(requests))


def _axes(chain: TermChain, inputs: Sequence[Any]) -> tuple[dict[Term, Shape], list[_Axis]]:
    if fusible_steps(chain, False):
        raise ArgumentTypeError(
            "on Dask arrays, a fused function cannot hold unpooling, fractional or RoI pooling, "
            "or windows that the data defines"
        )
    rank = rank_of(chain, given := [tuple(each.shape) for each in inputs])
    shapes = {term: padded(shape, rank) for term, shape in chain.shapes(given).items()}
    return shapes, [_Axis(chain, shapes, number) for number in range(rank)]


def run(chain: TermChain, inputs: Sequence[Any], target: str | None) -> list[Any]:
    (shapes, axes), data = _axes(chain, inputs), {int(term.value): term for term in data_of(chain)}
    chain_problem(chain, [tuple(each.shape) for each in inputs])  # so that a bad value is reported now
    chain, arrays = _with_fixed_taps(chain, shapes), {n: as_dask("an array", inputs[n]) for n in data}
    arrays = {n: array[(None,) * (len(axes) - array.ndim)] for n, array in arrays.items()}
    first = max((arrays[n] for n in data if isinstance(inputs[n], dask.array.Array)), key=lambda x: x.size)
    chunks = [
        usable_chunks(lengths, axis.depth, axis.stride)
        if sum(lengths) == axis.size and not axis.obstacle
        else (axis.size,)
        for lengths, axis in zip(first.chunks, axes, strict=True)
    ]
    blocks = []
    for array in arrays.values():
        cut = [n for n, size in enumerate(array.shape) if len(chunks[n]) > 1 and size > 1]
        array = array.rechunk({n: chunks[n] if n in cut else -1 for n in range(array.ndim)})
        depths = {n: axes[n].depth for n in cut if axes[n].depth}
        edges = {n: "periodic" if axes[n].wraps else "none" for n in depths}
        blocks.append(overlap.overlap(array, depths, edges, allow_rechunk=False) if depths else array)
    failing = [p for p in chain.pools if reducer_of(chain.request_of(p), p.args[0].dtype, shapes[p.args[0]]).failure]
    terms = [*chain.results, *failing]
    scales = [[axis.halos[term].scale if term in axis.halos else None for axis in axes] for term in terms]
    layout = _Chunking(
        chunks, [a.depth for a in axes], [a.wraps for a in axes], scales, [shapes[term] for term in terms]
    )
    others = {n: np.array(each) for n, each in enumerate(inputs) if n not in data}
    fields = chain.dtypes, chain.requests, chain.results, chain.numbers
    block = functools.partial(_run_block, fields=fields, others=others, layout=layout, target=target)
    name, meta = f"fused-{tokenize(blocks, repr(fields), others, target)}", first._meta
    together = dask.array.map_blocks(block, *blocks, name=name, chunks=tuple(chunks), meta=meta)
    results, given_shapes = [], chain.shapes([tuple(each.shape) for each in inputs])
    for number, term in enumerate(chain.results):
        lengths, dtype = tuple(layout.lengths(number, axis) for axis in range(len(axes))), numpy_dtype(term.dtype)
        result = together.map_blocks(operator.itemgetter(number), chunks=lengths, meta=meta.astype(dtype))
        result = result.blocks[tuple(slice(None if scale else 1) for scale in scales[number])]
        results.append(rechunked(result, first)[(0,) * (len(axes) - len(given_shapes[term]))])
    return results


def explanation(chain: TermChain, inputs: Sequence[Any], target: str | None) -> Iterator[str]:
    axes = _axes(chain, inputs)[1]
    yield f"each chunk gets one overlap, of {tuple(0 if axis.obstacle else axis.depth for axis in axes)}"
    yield from (f"axis {n} is one chunk, because {axis.obstacle}" for n, axis in enumerate(axes) if axis.obstacle)
    yield from explaining.whole_chain(
        chain, [tuple(each.shape) for each in inputs], explaining.target_for(target, None)
    )
