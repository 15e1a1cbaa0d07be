"""A pooling operator, checked against its input's shape and type. Nothing is computed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from graph_ops._schedules.window import Int
from graph_ops.definitions.arithmetic import TracedReducer
from graph_ops.definitions.dtypes import FLOATS, numpy_dtype, require_dtype
from graph_ops.definitions.layouts import Layout, Shape
from graph_ops.definitions.reducers import Average, IndexedExtreme, Reducer
from graph_ops.definitions.specs import Branch, PoolSpec, Problem
from graph_ops.definitions.terms import Term
from graph_ops.definitions.windows import SlidingWindow, Window, check_size, is_symbolic
from graph_ops.errors import ArgumentError, ArgumentTypeError

INT32_PLANE = 2**30


@dataclass(frozen=True)
class Pool:
    """A pooling operator: a window and a reducer."""

    window: Window
    reducer: Reducer
    channels_last: bool = False
    absolute: bool = False  # pool |x|
    index_dtype: str = "int64"

    def layout(self, shape: Sequence[Int]) -> Layout:
        return Layout.of(shape, self.window.rank, self.channels_last)

    def output_shape(self, shape: Sequence[Int]) -> Shape:
        layout = self.layout(shape)
        return layout.resized(self.window.output_sizes(layout.spatial))

    def branch(self, shape: Sequence[Int], element: Term, keeps_axes: bool = False) -> Branch:
        """Its results are the pooled value, and the index if the reducer has one."""
        if isinstance(self.reducer, Average) and element.dtype not in self.reducer.dtypes:
            raise ArgumentTypeError(
                f"input has type {element.dtype}; this operator takes {', '.join(self.reducer.dtypes)}. "
                "graph_ops.rolling and graph_ops.coarsen give exact means of any integers"
            )
        require_dtype(element.dtype, self.reducer.dtypes)
        check_size("the input", shape)
        check_size("the output", self.output_shape(shape))
        layout, reducer, dtype = self.layout(shape), self.reducer, element.dtype
        element = Term("Abs", dtype, (element,)) if self.absolute else element
        element = element.cast("uint8") if dtype == "bool" else element
        results = [Term("pooled", element.dtype).cast(dtype)]
        if isinstance(reducer, TracedReducer):
            results = [Term("pooled", given, value=number) for number, given in enumerate(reducer.gives)]
        may_flatten, plane = True, math.prod(layout.spatial)
        if isinstance(reducer, IndexedExtreme):
            wide = numpy_dtype(dtype).itemsize == 8 or is_symbolic(plane) or plane > INT32_PLANE
            reducer, may_flatten = replace(reducer, rank_dtype="int64" if wide else "int32"), not reducer.column_major
            results.append(Term("pooled", self.index_dtype, value=1))
        counts_volume = dtype not in FLOATS and reducer.count_padding and isinstance(self.window, SlidingWindow)
        if counts_volume and math.prod(kernel := getattr(self.window, "kernel", ())) >= 2**63:
            raise ArgumentError(f"kernel_size is {list(kernel)}, whose volume does not fit the type {dtype}")
        axes = layout.with_channels(self.window.axes(layout.spatial, may_flatten and not keeps_axes))
        return Branch.of(axes, reducer, element, tuple(results))

    def problem(self, shape: Sequence[Int], dtype: str) -> Problem:
        branch = self.branch(shape, Term("source", dtype))
        dtypes = tuple(result.dtype for result in branch.results)
        shapes = (self.output_shape(shape),) * len(dtypes)
        layout, parameters = self.layout(shape), getattr(self.reducer, "parameters", ())
        spec, inputs = (
            PoolSpec((dtype,), (branch,), parameters=parameters),
            (tuple(shape), *[layout.unpooled] * len(parameters)),
        )
        return Problem(
            spec, layout.counts, inputs, shapes, dtypes, (dtype, *parameters), getattr(self.reducer, "failure", "")
        )
