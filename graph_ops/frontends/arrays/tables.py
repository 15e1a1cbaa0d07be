"""`rolling` and `coarsen` on pandas' and polars' series and frames. Each column is pooled down its rows."""

from __future__ import annotations

import copy
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from graph_ops.definitions.dtypes import ALL, FLOATS
from graph_ops.errors import ArgumentError, ArgumentTypeError, naming, type_name
from graph_ops.frontends.array_kinds import is_instance
from graph_ops.frontends.arrays.arguments import ArrayArguments, as_list
from graph_ops.frontends.options import NO_OPTIONS
from graph_ops.runtime.memory.outputs import as_outputs, single_or_tuple


class _Block(NamedTuple):
    """The columns of one type, with a row of `values` for each. Those are masked where a value is missing."""

    numbers: Any
    values: Any
    is_nullable: bool = True


def _unusable(name: object, dtype: object) -> ArgumentTypeError:
    return ArgumentTypeError(f"the column {name!r} has type {dtype}, which cannot be pooled; select the others first")


def _by_type(dtypes: Sequence[Any]) -> dict[Any, list[int]]:
    numbers = defaultdict(list)
    for number, dtype in enumerate(dtypes):
        numbers[dtype].append(number)
    return numbers


class _Pandas:
    def __init__(self, table: Any) -> None:
        self._pandas, self.table, self.is_series = sys.modules["pandas"], table, table.ndim == 1
        self.frame = table.to_frame(table.name) if self.is_series else table

    def blocks(self, groups: Sequence[Sequence[int]] = ()) -> Iterator[_Block]:
        dtypes = self.frame.dtypes.tolist()
        for numbers in groups or _by_type(dtypes).values():
            part, dtype = self.frame if len(numbers) == len(dtypes) else self.frame.iloc[:, numbers], dtypes[numbers[0]]
            stored = getattr(dtype, "numpy_dtype", dtype)
            if not isinstance(stored, np.dtype) or stored.name not in ALL:
                raise _unusable(self.frame.columns[numbers[0]], dtype)
            if stored is dtype:
                yield _Block(numbers, part.to_numpy().T, False)
            else:
                filled = part.fillna(stored.type(0).item()).to_numpy(stored)
                yield _Block(numbers, np.ma.MaskedArray(filled.T, part.isna().to_numpy().T))

    def dtypes(self) -> Sequence[Any]:
        return list(self.frame.dtypes.tolist())

    def check_rows(self, other: _Pandas | _Polars, name: str) -> None:
        if isinstance(other, _Pandas) and not other.frame.index.equals(self.frame.index):
            raise ArgumentError(f"{name} does not have the input's index; align them first")

    def _frame_of(self, block: _Block, index: Any) -> Any:
        pandas, values, dtype = self._pandas, block.values, self.frame.dtypes.iloc[block.numbers[0]]
        if not block.is_nullable:
            return pandas.DataFrame(
                np.ma.filled(values, np.nan if values.dtype.kind == "f" else 0).T, index, copy=False
            )
        is_arrow = isinstance(dtype, pandas.ArrowDtype)
        nullable = f"{values.dtype}[pyarrow]" if is_arrow else pandas.array(np.empty(0, values.dtype)).dtype
        return pandas.DataFrame(np.ma.getdata(values).T, index).astype(nullable).mask(np.ma.getmaskarray(values).T)

    def rebuilt(self, blocks: Sequence[_Block], rows: slice) -> Any:
        index = self.frame.index[rows]
        frames = [self._frame_of(block, index) for block in blocks] or [self.frame.iloc[rows]]
        frame = frames[0]
        if frames[1:]:
            order = np.argsort(np.concatenate([block.numbers for block in blocks]))
            frame = self._pandas.concat(frames, axis=1, ignore_index=True).iloc[:, order]
        frame.columns = self.frame.columns
        result = frame.iloc[:, 0].rename(self.table.name) if self.is_series else frame
        result.attrs = copy.deepcopy(self.table.attrs)
        return result


class _Polars:
    def __init__(self, table: Any) -> None:
        self._polars, self.is_series = sys.modules["polars"], not hasattr(table, "columns")
        self.frame = table.to_frame() if self.is_series else table

    def blocks(self, groups: Sequence[Sequence[int]] = ()) -> Iterator[_Block]:
        dtypes = self.dtypes()
        for numbers in groups or _by_type(dtypes).values():
            part, dtype = self.frame if len(numbers) == len(dtypes) else self.frame[:, numbers], dtypes[numbers[0]]
            if str(dtype).lower().replace("boolean", "bool") not in ALL:
                raise _unusable(part.columns[0], dtype)
            if any(part.null_count().row(0)):
                filled = part.fill_null(strategy="zero").to_numpy().T
                yield _Block(numbers, np.ma.MaskedArray(filled, part.select(self._polars.all().is_null()).to_numpy().T))
            else:
                yield _Block(numbers, part.to_numpy().T)

    def dtypes(self) -> Sequence[Any]:
        return list(self.frame.dtypes)

    def check_rows(self, other: _Pandas | _Polars, name: str) -> None:
        """polars has no index."""

    def rebuilt(self, blocks: Sequence[_Block], rows: slice) -> Any:
        """A block is converted as one long series, and then cut, which costs far less than a conversion for each."""
        polars = self._polars
        columns: dict[int, Any] = {}
        for numbers, values, _ in blocks:
            # The series is given a name because a frame clones each unnamed column twice.
            series, height = polars.Series("block", np.ma.getdata(values).ravel()), values.shape[1]
            if np.ma.is_masked(values):
                series = series.set(polars.Series(values.mask.ravel()), None)
            columns |= {number: series.slice(place * height, height) for place, number in enumerate(numbers)}
        order = sorted(columns)
        frame = polars.DataFrame([columns[number] for number in order], [*map(str, order)])
        frame.columns = self.frame.columns  # the constructor would replace an empty name
        return frame.to_series() if self.is_series else frame


def is_table(x: object) -> bool:
    return any(is_instance(x, library, name) for library in ("pandas", "polars") for name in ("Series", "DataFrame"))


def _adapter(table: Any) -> _Pandas | _Polars:
    return _Pandas(table) if hasattr(table, "iloc") else _Polars(table)


def _other_blocks(first: _Pandas | _Polars, groups: Sequence[Sequence[int]], name: str, other: Any) -> list[Any]:
    """Another input's values for each group of columns. A series, or an array of one axis, serves every column."""
    if is_table(other):
        table = _adapter(other)
        first.check_rows(table, name)
        if table.is_series:
            return [next(table.blocks()).values] * len(groups)
        if list(table.frame.columns) != list(first.frame.columns):
            raise ArgumentError(f"{name} has the columns {list(table.frame.columns)}; it must have the input's")
        return [block.values for block in table.blocks(groups)]
    array = np.asanyarray(other)
    return [
        array.T[numbers] if array.ndim == 2 and array.shape[1] == first.frame.shape[1] else array.T
        for numbers in groups
    ]


def pool_table(arguments: ArrayArguments, arrays: Sequence[Any], out: Any, pool: Callable[..., Any]) -> Any:
    """A coarsened row is labelled by the first row of its block, as in pandas' `resample`."""
    if out is not None:
        raise ArgumentError(f"out is given, but a {type_name(arrays[0])} gives a new one; pass its .to_numpy()")
    table = _adapter(arrays[0])
    if arguments.axes is not None and as_list(arguments.axes) not in ([0], ["index"], [-2 + table.is_series]):
        raise ArgumentError(f"axes is {arguments.axes!r}, but a table is pooled down its rows; pass its .to_numpy()")
    arguments = arguments._replace(axes=1, is_labelled=True)
    frames = [own for own in map(_adapter, filter(is_table, arrays)) if own.frame.shape[1] == table.frame.shape[1]]
    groups = list(_by_type([*zip(*(own.dtypes() for own in frames), strict=True)]).values())
    others = [_other_blocks(table, groups, *pair) for pair in zip(arguments.array_names[1:], arrays[1:], strict=True)]
    axis, results = arguments.axis_windows(2)[1], []
    for block, *beside in zip(table.blocks(groups), *others, strict=True):
        with naming(f"column {table.frame.columns[block.numbers[0]]!r}"):
            results.append([block._replace(values=own) for own in _pooled(arguments, block, beside, pool)])
    rows = slice(0, max(axis.output_size(len(table.frame)), 0) * axis.stride, axis.stride)
    return single_or_tuple(
        [table.rebuilt(blocks, rows) for blocks in zip(*results, strict=True)] or [table.rebuilt([], rows)]
    )


def _short_windows(arguments: ArrayArguments, rows: int, pool: Callable[..., Any]) -> Any:
    """Which windows have too few taps, in a column with no gaps."""
    counting = arguments._replace(how="count", min_count=0, dtype=None, options=NO_OPTIONS)
    return pool(counting, [np.zeros((1, rows), np.uint8)], None) < arguments.min_count


def _pooled(arguments: ArrayArguments, block: _Block, others: Sequence[Any], pool: Callable[..., Any]) -> Sequence[Any]:
    """In a nullable column, a window with too few taps is null. The masked form says which those are."""
    values, options = block.values, arguments.options
    has_masks = any(map(np.ma.isMaskedArray, (values, *others)))
    if block.is_nullable and options.fill is None:
        if has_masks or arguments.skipna or options.has_where or arguments.taps:
            values = np.ma.asarray(values)
        elif arguments.min_count != 1:  # every column has the same short windows, so no mask need be read
            results = as_outputs(pool(arguments._replace(options=options._replace(fill=0)), [values, *others], None))
            is_short = _short_windows(arguments, values.shape[1], pool)
            return [np.ma.MaskedArray(own, is_short.repeat(len(own), 0)) for own in results or ()]
    elif has_masks and options.fill is None and arguments.dtype is None and values.dtype.name not in FLOATS:
        arguments = arguments._replace(dtype="float64")  # which has a NaN for them
    results = as_outputs(pool(arguments, [values, *others], None)) or ()
    return results if options.fill is None else [*map(np.ma.getdata, results)]
