"""Plain descriptions of kernels. A spec keys the kernel cache, so running a cached kernel does not need hidet."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

import numpy as np

from graph_ops._schedules.window import LONG_NEIGHBOUR, SHORT_ROW, Axis, Int, Sized, stored_positions
from graph_ops.definitions.bounds import Bounded, Bounds
from graph_ops.definitions.reducers.traced import TracedReducer
from graph_ops.definitions.terms import Term, mentions

Resize: TypeAlias = Callable[[Any], Any]  # maps a `Sized` record to another of the same class


class BorderRun(NamedTuple):
    """Neighbouring positions that have the values of neighbouring stored elements, or all the value of one."""

    positions: slice
    stored: slice
    is_reversed: bool


@dataclass(frozen=True)
class Border(Sized):
    """Only `size` elements of an axis are stored, starting at position `begin`. The rest follow `mode`."""

    size: Int
    begin: Int
    mode: str

    size_fields: ClassVar[tuple[str, ...]] = ("size", "begin")

    def runs(self, start: int, stop: int) -> Iterator[BorderRun]:
        """Which stored elements the positions from `start` to `stop` repeat, in any mode but "constant".

        The answer is in slices, because an array of indices would have to be copied to a GPU.
        """
        begin, size = int(self.begin), int(self.size)
        period = size - (self.mode == "mirror")
        if self.mode == "nearest" or size == 1:
            cuts: Sequence[int] = begin, begin + size
        else:
            cuts = range(start - (start - begin) % period, stop, period)
        for low, high in itertools.pairwise([start, *(cut for cut in cuts if start < cut < stop), stop]):
            first, last = stored_positions(np.array([low, high - 1]) - begin, size, self.mode).tolist()
            yield BorderRun(slice(low, high), slice(min(first, last), max(first, last) + 1), last < first)


@dataclass(frozen=True)
class Pitch(Sized):
    """The distance in memory between neighbours along an axis that is not dense."""

    elements: Int

    size_fields: ClassVar[tuple[str, ...]] = ("elements",)


@dataclass(frozen=True)
class Broadcast(Sized):
    """An input that stores only `planes` planes, of which plane `p` of the kernel reads `p // repeats % planes`."""

    planes: Int
    repeats: Int
    axes: tuple[bool, ...]  # whether it stores a single element along each axis

    size_fields: ClassVar[tuple[str, ...]] = ("planes", "repeats")


@dataclass(frozen=True)
class MinCount(Sized):
    """The fewest taps that give a result. It is a size, so that it can change from call to call as the window does."""

    taps: Int

    size_fields: ClassVar[tuple[str, ...]] = ("taps",)


@dataclass(frozen=True)
class TapLayout:
    """A window's footprint and weights. Both leave out axes with a single tap, and number the others from 0."""

    footprint: str = ""
    weight_axes: tuple[tuple[int, ...] | None, ...] = ()  # as in `Request`
    is_transposed: bool = False  # the window is a gradient's, so along an axis of stride 1 its taps run backwards
    centre: tuple[int, ...] | None = None  # as in `Request`


@dataclass(frozen=True)
class Branch:
    """What a pooling kernel computes: `results(reduce(inputs(sources)), operands)`."""

    axes: tuple[Axis, ...]
    reducer: TracedReducer
    inputs: tuple[Term, ...]  # the reducer's "x" leaves, in terms of the "source" leaves
    results: tuple[Term, ...]  # in terms of "operand" leaves, and of "pooled" ones for the reducer's results
    counted: tuple[Axis, ...] = ()  # the windows that `count` refers to, if they are not `axes`
    taps: TapLayout | None = None

    @property
    def unweighted_parameters(self) -> int:
        """How many parameters come before the first array of weights."""
        along = self.taps.weight_axes if self.taps else ()
        return next(
            (n for n, weight_axes in enumerate(along) if weight_axes is not None), len(self.reducer.parameter_dtypes)
        )

    @staticmethod
    def of(
        axes: Iterable[Axis],
        reducer: TracedReducer,
        inputs: Iterable[Term],
        counted: Iterable[Axis] = (),
        taps: TapLayout | None = None,
    ) -> Branch:
        """A window far longer than its input is trimmed here, so that its cost follows the input's size."""
        axes, inputs = tuple(axes), tuple(x.cast("uint8") if x.dtype == "bool" else x for x in inputs)
        trimmed = axes if taps or mentions(reducer.element, "place") else tuple(axis.trimmed() for axis in axes)
        results = tuple(Term("pooled", dtype, value=number) for number, dtype in enumerate(reducer.result_dtypes))
        return Branch(trimmed, reducer, inputs, results, tuple(counted) or (() if trimmed == axes else axes), taps)


def source_terms(dtypes: Iterable[str]) -> list[Term]:
    return [Term("source", dtype, value=number) for number, dtype in enumerate(dtypes)]


@dataclass(frozen=True)
class WindowSpec:
    sources: tuple[str, ...]  # the types of the tensors that the windows slide over
    branch: Branch
    borders: tuple[Border | None, ...] = ()  # of the sources, on each axis
    fills: tuple[Term, ...] = ()  # the first sources' values in a constant border; the others' is 0
    # Of the sources' planes and of each axis, where they are not dense. The last axis has one only if it is gathered.
    pitches: tuple[Pitch | None, ...] = ()

    @property
    def parameters(self) -> tuple[str, ...]:
        bounds = bounds_of(self)
        return self.branch.reducer.parameter_dtypes + (bounds.dtypes if bounds else ())

    def map_axes(self, change: Resize) -> Self:
        axes, counted = (tuple(map(change, each)) for each in (self.branch.axes, self.branch.counted))
        borders = tuple(border and change(border) for border in self.borders)
        pitches = tuple(pitch and change(pitch) for pitch in self.pitches)
        return replace(self, branch=replace(self.branch, axes=axes, counted=counted), borders=borders, pitches=pitches)


@dataclass(frozen=True)
class PoolSpec(WindowSpec):
    """A pooling kernel. It takes the sources, then the operands, which have the output's shape, then the parameters."""

    operands: tuple[str, ...] = ()
    broadcasts: tuple[Broadcast | None, ...] = ()  # of the sources and then the operands, if any has one
    min_count: MinCount | None = None  # the value of the reducer's "min_count" leaf
    reports_failure: bool = False  # a failure flag goes to the fault record, as a bad index does, and is not stored
    carries_weights: bool = False  # a launch carries the weights by value, so they are not among its tensors
    stores_planar: bool = False  # in the results, the channels come before the pooled axes

    @property
    def each_pitch(self) -> tuple[Pitch | None, ...]:
        return (*self.pitches, None)[: 1 + len(self.branch.axes)]

    def map_axes(self, change: Resize) -> Self:
        resized = super().map_axes(change)
        broadcasts = tuple(each and change(each) for each in self.broadcasts)
        return replace(resized, broadcasts=broadcasts, min_count=self.min_count and change(self.min_count))


@dataclass(frozen=True)
class ChainRuleSpec(WindowSpec):
    """The gradient of its branch, for any reducer. It takes the results' gradients, the sources and parameters."""

    taps: tuple[int, ...] = ()  # a bound for each pooled axis
    wanted: tuple[int, ...] = ()  # the sources whose gradients it gives
    wanted_weights: tuple[int, ...] = ()  # and then the weights


@dataclass(frozen=True)
class CorrelationSpec(WindowSpec):
    """The gradient of one array of weights, where each of the branch's sums has the weight or its square as a factor.

    The branch's element is what the weights multiply. The kernel takes the sources, then the gradient of each of those
    sums, then the parameters.
    """

    wanted: int = 0
    powers: tuple[int, ...] = ()  # of the weight, in each sum


@dataclass(frozen=True)
class Extent(Sized):
    """A size that several of a chain's values share."""

    size: Int

    size_fields: ClassVar[tuple[str, ...]] = ("size",)


@dataclass(frozen=True)
class FixedExtent(Extent):
    stays_fixed = True


@dataclass(frozen=True)
class CountExtent(Extent):
    """A number of planes. It is one of the problem's `counts`, so no kernel is specialised for it."""

    size: Int = None

    size_fields: ClassVar[tuple[str, ...]] = ()


class Measure(NamedTuple):
    """Stands for a size in a chain's pool: that of the extent with this number, and `plus` more."""

    extent: int
    plus: int = 0


Dimensions: TypeAlias = tuple[int | None, ...]  # the number of each one's extent, or None where it has one element


@dataclass(frozen=True)
class Link:
    """A pool of a chain, whose sizes are `Measure`s. Its axes are the last dimensions of its results."""

    name: str
    spec: PoolSpec
    results: Dimensions


@dataclass(frozen=True)
class ChainSpec:
    """The terms of a `TermChain`, whose pools are the `links`. All its values have the same number of dimensions.

    It takes the arrays, the links' parameters with the weights last, and then the numbers. It gives the results, and
    then the flags of each link that can fail.
    """

    extents: tuple[Extent, ...]
    arrays: tuple[tuple[str, Dimensions], ...]
    links: tuple[Link, ...]
    results: tuple[Term, ...]
    numbers: tuple[int, ...]
    reports_failure: bool = False  # this and the next are as in `PoolSpec`; the numbers go with the weights
    carries_weights: bool = False

    def map_axes(self, change: Resize) -> ChainSpec:
        return replace(self, extents=tuple(map(change, self.extents)))

    @property
    def failures(self) -> list[str]:
        return [reducer.failure for reducer in reducers_of(self) if reducer.failure]


@dataclass(frozen=True)
class IndexSpec:
    """An operator that reads a tensor of indices or of random samples beside its values."""

    kind: str  # "unpool", "take", "extreme_gradient" or "fractional_max"
    dtype: str
    index_dtype: str
    axes: tuple[Axis, ...]
    routes: int = 1  # how many pairs of a gradient and its indices an "extreme_gradient" takes
    is_plain_extreme: bool = False  # the indices are those of a box's maximum or minimum
    routes_by_axis: bool = False  # which lets the gradient be gathered one axis at a time

    def map_axes(self, change: Resize) -> IndexSpec:
        return replace(self, axes=tuple(map(change, self.axes)))


@dataclass(frozen=True)
class RegionSpec:
    """Pools each of some boxes into bins. A box is (x1, y1, x2, y2), after its batch index unless it `has_indices`."""

    kind: str  # "max" for RoI pooling, "align", "align_max" or "align_gradient"
    dtype: str
    box_dtype: str
    axes: tuple[Axis, ...]  # the image's
    bins: tuple[int, ...]
    scale: float
    samples: int = 0  # along each axis of a bin, or 0 for about one for each pixel
    is_aligned: bool = False  # a pixel's centre lies at a half, and not at a whole number
    has_indices: bool = False

    def map_axes(self, change: Resize) -> RegionSpec:
        return replace(self, axes=tuple(map(change, self.axes)))


@dataclass(frozen=True)
class SourceSpec:
    """A user's task. Its generated source identifies it."""

    source: str
    details: dict[str, Any] = field(hash=False)

    def map_axes(self, change: Resize) -> SourceSpec:
        return self


@dataclass(frozen=True)
class ArgumentsSpec:
    """A kernel that takes this many 64-bit integers, and stores them."""

    words: int

    def map_axes(self, change: Resize) -> ArgumentsSpec:
        return self


Spec: TypeAlias = (
    PoolSpec | ChainSpec | IndexSpec | RegionSpec | ChainRuleSpec | CorrelationSpec | SourceSpec | ArgumentsSpec
)


def bounds_of(spec: object) -> Bounds | None:
    """If the data gives its windows, a kernel takes those arrays after all its other inputs."""
    axes = spec.axes if isinstance(spec, IndexSpec) else ()
    axes = (*spec.branch.axes, *spec.branch.counted) if isinstance(spec, WindowSpec) else axes
    return next((axis.bounds for axis in axes if isinstance(axis, Bounded)), None)


def reducers_of(spec: Spec) -> list[TracedReducer]:
    """Those whose totals the kernel computes."""
    if isinstance(spec, ChainSpec):
        return [reducer for link in spec.links for reducer in reducers_of(link.spec)]
    return [spec.branch.reducer] if isinstance(spec, PoolSpec | ChainRuleSpec) else []


def with_reducers(spec: Any, change: Callable[[TracedReducer], TracedReducer]) -> Any:
    if isinstance(spec, ChainSpec):
        return replace(spec, links=tuple(replace(link, spec=with_reducers(link.spec, change)) for link in spec.links))
    return replace(spec, branch=replace(spec.branch, reducer=change(spec.branch.reducer)))


def _pooled_channels(spec: Spec) -> Axis | None:
    """The last axis, if it is as short as a pixel's channels and follows a long one."""
    if not isinstance(spec, PoolSpec) or any(spec.borders) or len(axes := spec.branch.axes) < 2:
        return None
    before, last = axes[-2:]
    is_fixed = before.is_static and last.is_static
    return last if is_fixed and max(last.size, last.out) <= SHORT_ROW and before.size >= LONG_NEIGHBOUR else None


def erase_sizes(spec: Spec, only_symbolic: bool = False) -> tuple[Spec, tuple[Int, ...]]:
    """The spec of a kernel that takes its sizes as arguments, and the sizes to pass it.

    A fixed number of channels stays compiled in, pooled or not, since it seldom varies between calls.
    """
    sizes, pooled_channels = list[Int](), _pooled_channels(spec)

    def erase(axis: Sized) -> Sized:
        if axis.is_static and (only_symbolic or axis.stays_fixed or axis == pooled_channels):
            return axis
        sizes.extend(axis.sizes())
        return axis.with_sizes([None] * len(axis.size_fields))

    return spec.map_axes(erase), tuple(sizes)


def has_short_rows(spec: Spec) -> bool:
    """Whether its only axis is as short as a pixel's channels. Then a kernel is fast only if it knows that length."""
    if not isinstance(spec, PoolSpec) or len(axes := spec.branch.axes) > 1 or not axes[0].is_static or bounds_of(spec):
        return False
    return bool(((spec.borders and spec.borders[0]) or axes[0]).size <= SHORT_ROW >= axes[0].out)


def with_sizes(spec: Spec, sizes: Iterable[int]) -> Spec:
    """Undoes `erase_sizes`."""
    left = iter(sizes)
    return spec.map_axes(lambda a: a if a.is_static else a.with_sizes([next(left) for _ in a.size_fields]))


@dataclass(frozen=True)
class Problem:
    """A spec with the tensors of one call. `counts` are the kernel's first integer arguments."""

    spec: Spec
    counts: tuple[int, ...]
    input_shapes: tuple[tuple[int, ...], ...]
    output_shapes: tuple[tuple[int, ...], ...]
    output_dtypes: tuple[str, ...]
    input_dtypes: tuple[str, ...]
    failure: str = ""  # if given, the last output holds flags, and this is the error to raise if any is set
    order: tuple[int, ...] = ()  # the shapes are in memory order; this is the caller's number for each dimension
    repeated: tuple[tuple[bool, ...], ...] = ()  # for the first inputs: whether each dimension has a stride of 0
    carried: tuple[int, ...] = ()  # the 64-bit words of weights that a launch carries; each array starts a word

    @property
    def is_empty(self) -> bool:
        return all(0 in shape for shape in self.output_shapes)
