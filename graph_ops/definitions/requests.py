"""What a frontend asks for: a window and a reduction. Nothing after this point knows which frontend it was.

A request is plain, hashable data. It holds no array, no user's code and no input size, so it can key a cache, travel to
a Dask worker, and be stored in a PyTorch program. Stored requests name these fields, so a field keeps its name and its
default.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from graph_ops.definitions.windows import Shape, TapCount, Window

Item = TypeVar("Item")


class Reduction(NamedTuple):
    """What to compute from each window's taps."""

    name: str  # a key of `STATISTICS`, `LAYER_STATISTICS` or `INDEX_OPERATORS`, or empty for a user's reducer
    text: str = ""  # a user's reducer, as `reducers/recording.py` writes it
    argument: float | None = None  # an average's divisor, a norm's p, a quantile's q, or RoI pooling's scale
    count_padding: bool = False
    index_dtype: str = ""  # if given, an extreme's index is a second result
    # ONNX counts indices from the start of the tensor, in "row-major" or "column-major" planes. By default they are
    # row-major offsets into the plane.
    index_numbering: str = ""
    result_dtype: str = ""  # empty for the statistic's default
    skipna: bool = False
    is_masked: int = 0  # how many masks follow the inputs; if there is any, the last result is the output's mask
    min_count: int = 1
    weights: int = 0  # a tap's weight is the product of this many parameters, which follow the reducer's own
    is_convex: bool = False  # every weight is positive, so a mean lies among its elements
    method: str = "linear"  # of a quantile, by NumPy's name
    ddof: float = 0
    other_dtypes: tuple[str, ...] = ()  # of the inputs after the first
    has_where: bool = False  # the last array says which elements count
    fill: float | None = None  # the result of a window with too few taps; by default NaN
    has_small_weights: bool = False  # their magnitudes add up to so little that a sum of 32-bit integers stays exact
    has_extreme_weights: bool = False  # some are too large or too small for float32 arithmetic
    whole_weights: tuple[int, ...] = ()  # if all are whole: bounds on the sums of the positive and of the negative ones
    samples: int = 0  # this and the next are RoIAlign's, as in `RegionSpec`
    is_aligned: bool = False

    @property
    def inputs(self) -> int:
        return 1 + len(self.other_dtypes)

    @property
    def skips_taps(self) -> bool:
        """Whether the data decides which taps count."""
        return self.skipna or self.is_masked > 0 or self.has_where


class Gradient(NamedTuple):
    """Makes a request one of the two passes of reverse-mode differentiation.

    | Pass | Takes | Gives |
    |---|---|---|
    | Forward | The inputs | The results, then the tensors that the backward pass needs saved |
    | Backward | The results' gradients, the saved tensors, and the inputs if it reads them | The gradients it `needs` |

    If the request `recomputes`, nothing is saved, and the backward pass takes the results' gradients and the inputs.
    """

    needs: tuple[bool, ...]  # for each input
    index_dtype: str = "int64"  # in which the positions of extremes are saved
    input_dtypes: tuple[str, ...] = ()  # given only for the backward pass
    input_sizes: Shape = ()  # likewise: the first input's sizes in the window's dimensions


class Request(NamedTuple):
    """Its arrays are the inputs and any masks, all of one shape, and then the `parameters`.

    Those are the reducer's own, then any weights, then the arrays of the window's `bounds`.
    """

    window: Window
    reduction: Reduction
    parameters: int = 0
    # The window's dimensions in the order of the arrays' memory, outermost first. Results are laid out the same way.
    order: tuple[int, ...] = ()
    taps: TapCount | None = None  # overrides the bound from the input's shape, so that blocks of it share a kernel
    # Each entry asks for a directional derivative, and says which inputs come with a tangent. The tangents of arrays
    # follow the arrays, and those of parameters follow the parameters.
    tangents: tuple[tuple[bool, ...], ...] = ()
    gradient: Gradient | None = None
    recomputes: bool = False
    # For each parameter, or for none if there are no weights: the window's dimensions that its own lie along, or None
    # if it has a value for each plane and channel instead of each tap.
    weight_axes: tuple[tuple[int, ...] | None, ...] = ()
    prefers_planar: bool = False  # a GPU then gives row-major results for a channels-last input
    # If the reducer reads the output's own element: that tap's number, on each axis that has several taps.
    centre: tuple[int, ...] | None = None

    @property
    def is_backward(self) -> bool:
        return self.gradient is not None and len(self.gradient.input_dtypes) > 0

    @property
    def bound_arrays(self) -> int:
        return len(self.window.bounds.dtypes) if self.window.bounds else 0

    def key(self) -> tuple[Request, str]:
        """Implements the `Arguments` protocol, so that a request can be prepared directly."""
        return self, repr(self.window.fill)  # -0.0 equals 0.0

    def request(self, arrays: Sequence[Any]) -> Request:
        return self

    def input_shape(self, gradient_shape: Shape) -> Shape:
        """For a backward pass: the shape of the forward pass's first input."""
        sizes = self.gradient.input_sizes if self.gradient else ()
        return (*gradient_shape[: len(gradient_shape) - len(sizes)], *sizes)

    def with_dimensions(self, rank: int, places: Sequence[int | None]) -> Request:
        """For an array of this rank that is given unpooled dimensions of one element, where `places` has None."""
        axes, added = self.window.over(rank), rank - len(self.window.axes)
        weight_axes = tuple([along and tuple([places.index(added + n) for n in along]) for along in self.weight_axes])
        window = self.window._replace(axes=tuple([None if place is None else axes[place] for place in places]))
        return self._replace(window=window, order=(), weight_axes=weight_axes)

    def memory_order(self, rank: int) -> tuple[int, ...]:
        """`order` for every dimension of an array of this rank."""
        leading = rank - len(self.order)
        return (*range(leading), *(leading + number for number in self.order))

    def in_memory_order(self, values: Sequence[Item]) -> tuple[Item, ...]:
        return tuple(values[number] for number in self.memory_order(len(values)))

    def parameter_shapes(self, shape: Sequence[int]) -> list[Shape]:
        """A kernel takes a parameter with one value for each plane and channel: the sizes around the pooled axes.

        Weights have the kernel's sizes instead.
        """
        is_pooled = [axis is not None for axis in self.in_memory_order(self.window.over(len(shape)))]
        sizes = list(enumerate(self.in_memory_order(shape)))
        unpooled = tuple(size for n, size in sizes if not (any(is_pooled[: n + 1]) and any(is_pooled[n:])))
        kernels = [axis.kernel if axis else 1 for axis in self.window.axes]
        along = self.weight_axes or (None,) * (self.parameters - self.bound_arrays)
        shapes = [unpooled if axes is None else tuple(kernels[number] for number in axes) for axes in along]
        for axis, size in zip(self.window.over(len(shape)), shape, strict=True):
            shapes += axis.bounds.shapes(size, axis.output_size(size)) if axis and axis.bounds else []
        return shapes
