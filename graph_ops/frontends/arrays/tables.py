"""`rolling` and `coarsen` on series and frames. Each column is pooled down its rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graph_ops import memo
from graph_ops.definitions.dtypes import FLOATS
from graph_ops.errors import ArgumentError, ArgumentTypeError, naming, type_name
from graph_ops.frontends.arrays.arguments import ArrayArguments, as_list
from graph_ops.frontends.arrays.table_libraries import ColumnBlock, TableAdapter, by_type, is_table, table_of
from graph_ops.frontends.options import NO_OPTIONS, are_several
from graph_ops.runtime.memory.outputs import as_outputs, single_or_tuple

_GROUPINGS = ("GroupBy", "Groupby", "Resampler", "Resample", "Rolling", "Coarsen", "Expanding")


def refuse_other_tables(name: str, x: object) -> None:
    """NumPy can read frames that we do not know, but they would lose their nulls and be pooled across columns."""
    kind = type(x)
    if kind.__name__.endswith(_GROUPINGS):
        raise ArgumentTypeError(
            f"{name} is a {type_name(x)}, which holds groups or windows and not values; pass the table itself, "
            "or pool each group in turn, as with .transform or .map"
        )
    if any(hasattr(kind, attribute) for attribute in ("columns", "iloc", "__dataframe__", "__arrow_c_stream__")):
        raise ArgumentTypeError(f"{name} is a {type_name(x)}; convert it to a table of pandas, polars or pyarrow")


def _other_blocks(first: TableAdapter, groups: Sequence[Sequence[int]], name: str, other: Any) -> list[Any]:
    """Another input's values for each group of columns. A series, or an array of one axis, serves every column."""
    if is_table(other):
        table = table_of(other)
        first.check_rows(table, name)
        if table.is_series:
            return [next(table.blocks()).values] * len(groups)
        if list(table.names()) != list(first.names()):
            raise ArgumentError(f"{name} has the columns {list(table.names())}; it must have the input's")
        return [block.values for block in table.blocks(groups)]
    array = np.asanyarray(other)
    return [array.T[numbers] if array.ndim == 2 and array.shape[1] == first.shape[1] else array.T for numbers in groups]


def pool_table(
    arguments: ArrayArguments, arrays: Sequence[Any], out: Any, pool: Callable[..., Any], rows: Any = None
) -> Any:
    """Unless `rows` gives their labels, a coarsened row has that of the first row of its block, as in `resample`."""
    if out is not None:
        raise ArgumentError(f"out is given, but a {type_name(arrays[0])} gives a new one; pass its .to_numpy()")
    table = table_of(arrays[0])
    if arguments.axes is not None and as_list(arguments.axes) not in ([0], ["index"], [-2 + table.is_series]):
        raise ArgumentError(f"axes is {arguments.axes!r}, but a table is pooled down its rows; pass its .to_numpy()")
    arguments = arguments._replace(axes=1, is_labelled=True)
    frames = [
        table,
        *(other for other in map(table_of, filter(is_table, arrays[1:])) if other.shape[1] == table.shape[1]),
    ]
    groups = list(by_type([*zip(*(frame.dtypes() for frame in frames), strict=True)]).values())
    others = [_other_blocks(table, groups, *pair) for pair in zip(arguments.array_names[1:], arrays[1:], strict=True)]
    if rows is None:
        rows = memo.recall(("rows", arguments.key(), table.shape[0]), arguments.labels, (1, table.shape[0]))[1]
    results = []
    for block, *beside in zip(table.blocks(groups), *others, strict=True):
        with naming(f"column {table.names()[block.numbers[0]]!r}"):
            results.append([block._replace(values=result) for result in _pooled(arguments, block, beside, pool)])
    return single_or_tuple(
        [table.rebuilt(blocks, rows) for blocks in zip(*results, strict=True)] or [table.rebuilt([], rows)]
    )


def _short_windows(arguments: ArrayArguments, rows: int, pool: Callable[..., Any]) -> Any:
    """Which windows have too few taps, in a column with no gaps."""
    counting = arguments._replace(how="count", min_count=0, dtype=None, cval=0, options=NO_OPTIONS)
    return pool(counting, [np.zeros((1, rows), np.uint8)], None) < arguments.min_count


def _pooled(
    arguments: ArrayArguments, block: ColumnBlock, others: Sequence[Any], pool: Callable[..., Any]
) -> Sequence[Any]:
    """In a nullable column, a window with too few taps is null. The masked form says which those are."""
    values, options = block.values, arguments.options
    if values.dtype.kind in "Mm":  # NaT stands for a missing one
        is_nullable = block.is_nullable or arguments.skipna
        return as_outputs(pool(arguments._replace(skipna=is_nullable), [values, *others], None)) or ()
    has_masks = any(map(np.ma.isMaskedArray, (values, *others)))
    bounds = arguments.bounded.bounds if arguments.bounded else None
    may_be_empty = bounds is not None and bounds.may_be_empty and arguments.how != "count"
    if block.is_nullable and options.fill is None:
        depends_on_statistic = may_be_empty and are_several(arguments.how, options)
        if has_masks or arguments.skipna or options.has_where or arguments.taps or depends_on_statistic:
            values = np.ma.asarray(values)
        elif (
            arguments.min_count != 1 or may_be_empty
        ):  # every column has the same short windows, so no mask need be read
            results = as_outputs(pool(arguments._replace(options=options._replace(fill=0)), [values, *others], None))
            is_short = _short_windows(arguments, values.shape[1], pool)
            return [np.ma.MaskedArray(result, is_short.repeat(len(result), 0)) for result in results or ()]
    elif has_masks and options.fill is None and arguments.dtype is None and values.dtype.name not in FLOATS:
        arguments = arguments._replace(dtype="float64")  # which has a NaN for them
    results = as_outputs(pool(arguments, [values, *others], None)) or ()
    return results if options.fill is None else [*map(np.ma.getdata, results)]
