"""Windows that the data defines, on series and frames. `by` and `groups` may name columns, which then pass through."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from graph_ops.errors import ArgumentError
from graph_ops.frontends.arrays.arguments import ArrayArguments
from graph_ops.frontends.arrays.table_libraries import PandasTable, PolarsTable, TableAdapter, is_table, table_of
from graph_ops.frontends.arrays.tables import pool_table
from graph_ops.frontends.ragged.pooling import RowPooling
from graph_ops.frontends.ragged.windows import BinLabels, RowQuery
from graph_ops.runtime.memory.outputs import as_outputs, single_or_tuple


class _Keys:
    """Looks up a query's names. `named` are the table's columns among its keys."""

    def __init__(self, table: TableAdapter, query: RowQuery) -> None:
        self._table, self.named = table, dict[Any, Any]()
        self._by_name = query.by if isinstance(query.by, str) else None
        by, groups = self._column("by", query.by), query.groups
        if query.needs_own_times:
            by = self._own_times(query)
        if groups is not None:
            is_several = isinstance(groups, (list, tuple)) and 0 < len(groups) != table.shape[0]
            is_several |= isinstance(groups, (list, tuple)) and len(groups) > 0 and all(map(self._is_column, groups))
            groups = [self._column("groups", each) for each in (groups if is_several else [groups])]
        self.query = query._replace(by=by, groups=groups, follows_polars=isinstance(table, PolarsTable))

    def _is_column(self, name: Any) -> bool:
        return isinstance(name, (str, int)) and not self._table.is_series and name in self._table.names()

    def _column(self, argument: str, value: Any) -> Any:
        table = self._table
        if is_table(value):
            table.check_rows(table_of(value), argument)
        if not isinstance(value, (str, int)):
            return value
        if self._is_column(value):
            return self.named.setdefault(value, table.frame[value])
        if isinstance(table, PandasTable) and value in table.frame.index.names:
            return table.frame.index.get_level_values(value)
        raise ArgumentError(
            f"{argument} names {value!r}, but the columns are {list(table.names()) * (not table.is_series)}"
        )

    def _own_times(self, query: RowQuery) -> Any:
        index = self._table.frame.index if isinstance(self._table, PandasTable) else None
        return index if index is not None and index.dtype.kind in "Mm" else None

    def row_labels(self, labels: BinLabels | None, count: int) -> Any:
        """A pandas index. Keys that are not columns become its levels, as in `groupby`."""
        if not isinstance(self._table, PandasTable):
            return slice(None)
        pandas, query = sys.modules["pandas"], self.query
        if labels is None:
            return pandas.RangeIndex(count) if query.function == "segments" else self._table.frame.index
        unnamed = (each for each in query.groups or () if not any(each is known for known in self.named.values()))
        levels = [pandas.Index(each).take(labels.rows) for each in unnamed]
        if labels.periods is not None and self._by_name not in self.named:
            levels.append(pandas.Index(labels.periods, name=getattr(query.by, "name", None)))
        elif labels.periods is None and query.size is not None:
            index = self._table.frame.index.take(labels.rows)
            levels += map(index.get_level_values, range(index.nlevels))
        return (
            pandas.MultiIndex.from_arrays(levels) if levels[1:] else levels[0] if levels else pandas.RangeIndex(count)
        )

    def restored(self, result: Any, labels: BinLabels | None) -> Any:
        """The result, with the named columns back in their places."""
        if not self.named:
            return result
        table, columns = self._table, dict(self.named)
        for name, column in self.named.items() if labels else ():
            assert labels
            is_period = name == self._by_name and labels.periods is not None
            columns[name] = table.as_column(labels.periods, column) if is_period else table.taken(column, labels.rows)
        return table.with_columns(result, columns)


def pool_table_rows(pooling: RowPooling, arguments: ArrayArguments, arrays: Sequence[Any], out: Any) -> Any:
    table = table_of(arrays[0])
    keys = _Keys(table, pooling.query)
    pooling, rows = pooling._replace(query=keys.query), table.shape[0]
    windows = pooling.windows(arguments, np.broadcast_to(0, rows), 0)
    if keys.named:
        frames = (table_of(each) if is_table(each) else None for each in arrays)
        arrays = [
            t.without(keys.named) if t and not t.is_series else each for t, each in zip(frames, arrays, strict=True)
        ]
    labels = keys.row_labels(windows.labels, windows.axis.output_size(rows))
    results = pool_table(arguments._replace(bounded=windows.axis), arrays, out, partial(pooling.over, windows), labels)
    return single_or_tuple([keys.restored(result, windows.labels) for result in as_outputs(results) or ()])
