"""From a chain and its arrays' shapes to the problem that its kernels solve."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from graph_ops._schedules.window import Axis, Carried, Channels, Int, Unpadded, Whole, is_exactly
from graph_ops.definitions.chains import NUMBER_DTYPES, TermChain, padded
from graph_ops.definitions.geometry import Geometry
from graph_ops.definitions.problems import (
    branch_of,
    check_inputs,
    fills_of,
    may_flatten,
    reducer_of,
    without_redundant_borders,
)
from graph_ops.definitions.reducers.resolve import is_commutative
from graph_ops.definitions.requests import Request
from graph_ops.definitions.specs import (
    Border,
    ChainSpec,
    CountExtent,
    Dimensions,
    Extent,
    FixedExtent,
    Link,
    Measure,
    PoolSpec,
    Problem,
    source_terms,
)
from graph_ops.definitions.terms import Term, subterms
from graph_ops.definitions.windows import AxisWindow, Shape, check_size

_FEW_CHANNELS = 16  # a last dimension this short is compiled in, whether or not it is pooled


def rank_of(chain: TermChain, shapes: Sequence[Shape]) -> int:
    arrays = (len(shapes[int(term.value)]) for term in data_of(chain))
    return max([1, *arrays, *(len(chain.request_of(pool).window.axes) for pool in chain.pools)])


def _without_parameters(chain: TermChain) -> tuple[Term, ...]:
    """The results, with the pools numbered in order, and with only their sources as arguments."""
    done, pools = dict[Term, Term](), chain.pools
    for term in subterms(chain.results):
        is_pool = term.op == "pool"
        args = tuple(done[arg] for arg in (chain.sources_of(term) if is_pool else term.args))
        done[term] = replace(term, args=args, value=pools.index(term) if is_pool else term.value)
    return tuple(done[term] for term in chain.results)


def data_of(chain: TermChain) -> list[Term]:
    """The arrays that are not only parameters."""
    return sorted((term for term in subterms(_without_parameters(chain)) if term.op == "array"), key=lambda t: t.value)


def parameters_of(chain: TermChain) -> list[tuple[Term, object]]:
    """Each pool's parameters with their weight axes, in the order in which the kernel takes them."""
    found: list[tuple[Term, object]] = []
    for pool in chain.pools:
        given = pool.args[len(chain.sources_of(pool)) :]
        found += zip(given, chain.request_of(pool).weight_axes or [None] * len(given), strict=True)
    return sorted(found, key=lambda pair: pair[1] is not None)


def allows_order(request: Request, dtype: str, order: Sequence[int]) -> bool:
    """Whether taking the dimensions in this order leaves the request's result as it is."""
    axes, reduction = request.window.over(len(order)), request.reduction
    pooled, unpooled = ([number for number in order if (axes[number] is None) == kind] for kind in (False, True))
    is_free = not reduction.index_dtype and is_commutative(*reduction[:2], dtype, *reduction.other_dtypes)
    has_channels = None in (request.weight_axes or [None] * request.parameters)
    return (is_free or pooled == sorted(pooled)) and (not has_channels or unpooled == sorted(unpooled))


def _with_explicit_pads(axis: AxisWindow) -> AxisWindow:
    if not (axis.has_automatic_padding and axis.stride == 1):
        return axis
    begin, end = axis.pads(1)
    return axis._replace(begin=begin, end=end, fit="floor")


class _Frame:
    """Gives every value the same dimensions, in memory order. Neighbours that nothing tells apart become one."""

    def __init__(self, chain: TermChain, shapes: Sequence[Shape], order: Sequence[int]) -> None:
        self.rank, self._chain, found = rank_of(chain, shapes), chain, chain.shapes(shapes)
        self._order, self.extents = order or range(self.rank), dict[tuple[int, Int], Extent]()
        values = [*data_of(chain), *chain.pools]
        self.given = {term: padded(shape, self.rank) for term, shape in found.items()}
        self.requests = {
            pool: chain.request_of(pool).with_dimensions(self.rank, range(self.rank)) for pool in chain.pools
        }
        apart = {int(term.value) for term in chain.results if term.op == "concat"}
        self.runs: list[list[int]] = []
        for number in self._order:
            if self.runs and number not in apart and self._merges(values, self.runs[-1], number):
                self.runs[-1].append(number)
            else:
                self.runs.append([number])
        self._is_long = [any(not is_exactly(self.size(term, run), 1) for term in values) for run in self.runs]
        pooled = (n for n, run in enumerate(self.runs) if any(r.window.axes[run[0]] for r in self.requests.values()))
        self._planes = next(pooled, 0)  # how many runs come before the first pooled one

    def _merges(self, values: Sequence[Term], run: Sequence[int], number: int) -> bool:
        if any(request.window.axes[n] for request in self.requests.values() for n in (run[-1], number)):
            return False
        before, here = ([is_exactly(self.size(term, part), 1) for term in values] for part in (run, [number]))
        return before == here or all(before) or all(here)

    def size(self, term: Term, run: Sequence[int]) -> Int:
        return math.prod(self.given[term][number] for number in run) if run[1:] else self.given[term][run[0]]

    def in_memory_order(self, term: Term) -> Shape:
        return tuple(self.given[term][number] for number in self._order)

    def extent(self, place: int, size: Int) -> int:
        """The number of the extent that has this size at this dimension."""
        is_fixed = isinstance(size, int) and 0 < place == len(self.runs) - 1 and size <= self._most_channels()
        extent = CountExtent() if 0 <= place < self._planes else (FixedExtent if is_fixed else Extent)(size)
        self.extents.setdefault((place, size), extent)
        return list(self.extents).index((place, size))

    def _most_channels(self) -> float:
        windows = [request.window for request in self.requests.values()]
        if any(window.axes[self.runs[-1][0]] for window in windows):
            return _FEW_CHANNELS
        limits = (math.inf if each.most_fixed_channels is None else each.most_fixed_channels for each in windows)
        return max(limits, default=_FEW_CHANNELS)

    def dimensions(self, term: Term) -> Dimensions:
        sizes = enumerate(self.size(term, run) for run in self.runs)
        return tuple(None if is_exactly(size, 1) and self._is_long[n] else self.extent(n, size) for n, size in sizes)

    def _axes(self, source: Term, windows: Sequence[AxisWindow | None], is_global: bool) -> Iterator[Axis]:
        """From the first pooled dimension on."""
        pooled = [place for place, window in enumerate(windows) if window] or [len(windows) - 1]
        for place in range(pooled[0], len(windows)):
            size = self.size(source, self.runs[place])
            if window := windows[place]:
                yield Whole(size) if is_global else window.axis(size)
            else:
                yield (Channels if place > pooled[-1] else Carried)(size, size)

    def _measured(self, axis: Axis, window: AxisWindow | None, ends: Sequence[int | None], is_exact: bool) -> Axis:
        """`ends` are the extents of its input and of its output."""
        border = sum(window.border) if window and window.mode else 0
        size, out = (1 + plus if n is None else Measure(n, plus) for n, plus in zip(ends, (border, 0), strict=True))
        pads = (pad if isinstance(pad, int) else Measure(self.extent(-1, pad)) for pad in (axis.begin, axis.end))
        is_inside = window and axis.slides and window[3:5] == (0, 0) and (window.fit == "floor" or is_exact)
        axis = Unpadded(**vars(axis)) if is_inside and is_exactly(axis.begin, 0) and not axis.oversized else axis
        return axis.with_sizes([size] if isinstance(axis, Carried | Whole) else [size, out, *pads])

    def link(self, pool: Term) -> tuple[Link, Geometry]:
        sources, request = self._chain.sources_of(pool), self.requests[pool]
        dtypes, shape = [source.dtype for source in sources], self.given[sources[0]]
        check_inputs(request.reduction, dtypes)
        reducer = reducer_of(request, dtypes[0], shape)
        axes = tuple(axis and _with_explicit_pads(axis) for axis in request.window.axes)
        request = request._replace(window=request.window._replace(axes=axes), order=tuple(self._order))
        geometry = Geometry.of(request := without_redundant_borders(request, reducer), shape)
        windows = [request.window.axes[run[0]] for run in self.runs]
        is_global = geometry.is_global and may_flatten(request, reducer) and any(windows)
        branch = branch_of(
            request, reducer, geometry, source_terms(dtypes), [*self._axes(sources[0], windows, is_global)]
        )
        read, first = self.dimensions(sources[0]), len(windows) - len(branch.axes)
        written = tuple(None if is_global and w else n for w, n in zip(windows, self.dimensions(pool), strict=True))
        places, is_exact = (
            [*zip(windows, zip(read, written, strict=True), strict=True)][first:],
            request.window.tap_count(shape).is_exact,
        )

        def measured(axes: Sequence[Axis]) -> tuple[Axis, ...]:
            return tuple(self._measured(axis, *place, is_exact) for axis, place in zip(axes, places, strict=False))

        borders = [
            Border(1 if n is None else Measure(n), w.border[0], w.mode) if w and w.mode else None
            for w, (n, _) in places
        ]
        branch = replace(branch, axes=measured(branch.axes), counted=measured(branch.counted))
        spec = PoolSpec(tuple(dtypes), branch, tuple(borders) if any(borders) else (), fills_of(request, dtypes[0]))
        return Link(request.reduction.name or "a reducer", spec, written), geometry


def chain_problem(chain: TermChain, shapes: Sequence[Shape], order: Sequence[int] = ()) -> Problem:
    """Its inputs are `data_of` the chain, with leading dimensions added, then `parameters_of` it, then the numbers."""
    frame, data, results = _Frame(chain, shapes, order), data_of(chain), _without_parameters(chain)
    arrays = tuple((term.dtype, frame.dimensions(term)) for term in data)
    links, geometries = zip(*map(frame.link, chain.pools), strict=True) if chain.pools else ((), ())
    renumbered, done = {term: replace(term, value=number) for number, term in enumerate(data)}, dict[Term, Term]()
    for term in subterms(results):
        place = next(n for n, run in enumerate(frame.runs) if term.value in run) if term.op == "concat" else term.value
        done[term] = renumbered.get(term) or replace(term, args=tuple(done[arg] for arg in term.args), value=place)
    spec = ChainSpec(tuple(frame.extents.values()), arrays, links, tuple(done[term] for term in results), chain.numbers)
    parameters = []
    for link, geometry in zip(links, geometries, strict=True):
        branch, dtypes = link.spec.branch, link.spec.parameters
        forms = enumerate(zip(geometry.parameter_shapes(len(dtypes)), dtypes, strict=True))
        parameters += [(number >= branch.unweighted_parameters, form) for number, form in forms]
    inputs = [(frame.in_memory_order(term), term.dtype) for term in data]
    inputs += [form for _, form in sorted(parameters, key=lambda pair: pair[0])]
    inputs += [((count,), dtype) for count, dtype in zip(chain.numbers, NUMBER_DTYPES, strict=True) if count]
    outputs = [(frame.in_memory_order(term), term.dtype) for term in chain.results]
    failing = (pool for pool, link in zip(chain.pools, links, strict=True) if link.spec.branch.reducer.failure)
    outputs += [(frame.in_memory_order(pool), "bool") for pool in failing]
    for shape, _ in outputs:
        check_size("a result", shape)
    (input_shapes, input_dtypes), (output_shapes, output_dtypes) = zip(*inputs, strict=True), zip(*outputs, strict=True)
    counts = tuple(size for (_, size), extent in frame.extents.items() if isinstance(extent, CountExtent))
    return Problem(spec, counts, input_shapes, output_shapes, output_dtypes, input_dtypes, order=tuple(order))
