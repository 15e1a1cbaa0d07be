"""Takes the tables of pandas, polars and Arrow apart into NumPy arrays, and puts results back together."""

from __future__ import annotations

import copy
import functools
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graph_ops import memo
from graph_ops.definitions.dtypes import ALL
from graph_ops.errors import ArgumentError, ArgumentTypeError


class ColumnBlock(NamedTuple):
    """The columns of one type, with a row of `values` for each. Those are masked where a value is missing."""

    numbers: Any
    values: Any
    is_nullable: bool = True


def _unusable(name: object, dtype: object) -> ArgumentTypeError:
    return ArgumentTypeError(f"the column {name!r} has type {dtype}, which cannot be pooled; select the others first")


def by_type(dtypes: Sequence[Any]) -> dict[Any, list[int]]:
    numbers = defaultdict(list)
    for number, dtype in enumerate(dtypes):
        numbers[dtype].append(number)
    return numbers


class TableAdapter:
    """A series or a frame of one library. `frame` is it as a frame, unless the library treats both alike."""

    frame: Any
    is_series: bool

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.frame), 1 if self.is_series else self.frame.shape[1]

    def names(self) -> Sequence[Any]:
        return list(self.frame.columns)

    def dtypes(self) -> Sequence[Any]:
        return list(self.frame.dtypes)

    def blocks(self, groups: Sequence[Sequence[int]] = ()) -> Iterator[ColumnBlock]:
        """A block for each group of columns, which by default are those of each type."""
        raise NotImplementedError

    def check_rows(self, other: TableAdapter, name: str) -> None:
        """Raises unless another input's rows have the same labels. Only pandas has any."""

    def rebuilt(self, blocks: Sequence[ColumnBlock], rows: Any) -> Any:
        """A table of the input's kind with these values. `rows` is a slice of the input's labels, or new ones."""
        raise NotImplementedError

    def without(self, names: Collection[Any]) -> Any:
        raise NotImplementedError

    def taken(self, column: Any, rows: Any) -> Any:
        return column.take(rows)

    def as_column(self, values: Any, like: Any) -> Any:
        """Labels from pandas, polars or NumPy as a column. Dates and durations get the type of `like`."""
        raise NotImplementedError

    def with_columns(self, result: Any, columns: Mapping[Any, Any]) -> Any:
        """Undoes `without` for a result, with these columns."""
        raise NotImplementedError


class PandasTable(TableAdapter):
    def __init__(self, table: Any) -> None:
        self._pandas, self._is_array = sys.modules["pandas"], not hasattr(table, "iloc")
        self.frame = self._pandas.Series(table, copy=False) if self._is_array else table
        self.is_series = self.frame.ndim == 1  # making a frame of it would take longer than pooling a short one

    def names(self) -> Sequence[Any]:
        names: Sequence[Any] = [self.frame.name] if self.is_series else self.frame.columns
        return names

    def dtypes(self) -> Sequence[Any]:
        return [self.frame.dtype] if self.is_series else list(self.frame.dtypes.tolist())

    def blocks(self, groups: Sequence[Sequence[int]] = ()) -> Iterator[ColumnBlock]:
        dtypes = self.dtypes()
        for numbers in groups or by_type(dtypes).values():
            part, dtype = self.frame if len(numbers) == len(dtypes) else self.frame.iloc[:, numbers], dtypes[numbers[0]]
            stored = getattr(dtype, "numpy_dtype", dtype)
            if dtype.kind in "Mm":
                columns = [part] if self.is_series else [part.iloc[:, n] for n in range(len(numbers))]
                kind = self._pandas.DatetimeIndex if dtype.kind == "M" else self._pandas.TimedeltaIndex
                yield ColumnBlock(numbers, np.stack([kind(column).values for column in columns]), False)
            elif not isinstance(stored, np.dtype) or stored.name not in ALL:
                raise _unusable(self.names()[numbers[0]], dtype)
            elif stored is dtype:
                yield ColumnBlock(numbers, self._as_rows(part.values), False)
            else:
                filled = part.fillna(stored.type(0).item()).to_numpy(stored)
                yield ColumnBlock(numbers, np.ma.MaskedArray(*map(self._as_rows, (filled, part.isna().to_numpy()))))

    def _as_rows(self, columns: Any) -> Any:
        return columns[None] if self.is_series else columns.T

    def check_rows(self, other: TableAdapter, name: str) -> None:
        has_labels = isinstance(other, PandasTable) and not (self._is_array or other._is_array)
        if has_labels and not other.frame.index.equals(self.frame.index):
            raise ArgumentError(f"{name} does not have the input's index; align them first")

    def _table_of(self, block: ColumnBlock, index: Any) -> Any:
        pandas, values = self._pandas, block.values[0] if self.is_series else block.values.T
        kind = functools.partial(pandas.Series, name=self.frame.name) if self.is_series else pandas.DataFrame
        dtype = self.dtypes()[block.numbers[0]]
        if values.dtype.kind == "M" and (zone := getattr(getattr(dtype, "pyarrow_dtype", dtype), "tz", None)):
            zoned = [pandas.DatetimeIndex(row).tz_localize("UTC").tz_convert(zone).array for row in block.values]
            return kind(zoned[0] if self.is_series else dict(enumerate(zoned)), index)
        if not block.is_nullable:
            return kind(np.ma.filled(values, np.nan if values.dtype.kind == "f" else 0), index, copy=False)
        is_arrow = isinstance(dtype, pandas.ArrowDtype)
        nullable = f"{values.dtype}[pyarrow]" if is_arrow else pandas.array(np.empty(0, values.dtype)).dtype
        return kind(np.ma.getdata(values), index).astype(nullable).mask(np.ma.getmaskarray(values))

    def rebuilt(self, blocks: Sequence[ColumnBlock], rows: Any) -> Any:
        index = self.frame.index
        index = rows if not isinstance(rows, slice) else index if rows == slice(0, len(index), 1) else index[rows]
        result, *others = [self._table_of(block, index) for block in blocks] or [self._pandas.DataFrame(index=index)]
        if others:
            order = np.argsort(np.concatenate([block.numbers for block in blocks]))
            result = self._pandas.concat([result, *others], axis=1, ignore_index=True).iloc[:, order]
        if not self.is_series:
            result.columns = self.frame.columns
        if self.frame.attrs:
            result.attrs = copy.deepcopy(self.frame.attrs)
        return result.array if self._is_array else result

    def without(self, names: Collection[Any]) -> Any:
        return self.frame.drop(columns=list(names), errors="ignore")

    def as_column(self, values: Any, like: Any) -> Any:
        return self._pandas.Index(values)

    def with_columns(self, result: Any, columns: Mapping[Any, Any]) -> Any:
        for place, name in enumerate(self.names()):
            if name in columns:
                result.insert(place, name, self._pandas.Series(columns[name].array, result.index, copy=False))
        return result


class PolarsTable(TableAdapter):
    def __init__(self, table: Any) -> None:
        self._polars, self.is_series = sys.modules["polars"], not hasattr(table, "columns")
        self.frame = table.to_frame() if self.is_series else table

    def blocks(self, groups: Sequence[Sequence[int]] = ()) -> Iterator[ColumnBlock]:
        dtypes = self.dtypes()
        for numbers in groups or by_type(dtypes).values():
            part, dtype = self.frame if len(numbers) == len(dtypes) else self.frame[:, numbers], dtypes[numbers[0]]
            if dtype in (self._polars.Date, self._polars.Datetime, self._polars.Duration):
                yield ColumnBlock(numbers, np.stack([column.to_numpy() for column in part]))
            elif str(dtype).lower().replace("boolean", "bool") not in ALL:
                raise _unusable(part.columns[0], dtype)
            elif any(part.null_count().row(0)):
                filled = part.fill_null(strategy="zero").to_numpy().T
                yield ColumnBlock(
                    numbers, np.ma.MaskedArray(filled, part.select(self._polars.all().is_null()).to_numpy().T)
                )
            else:
                yield ColumnBlock(numbers, part.to_numpy().T)

    def rebuilt(self, blocks: Sequence[ColumnBlock], rows: Any) -> Any:
        """A block is converted as one long series, and then cut, which costs far less than a conversion for each."""
        polars = self._polars
        columns: dict[int, Any] = {}
        for numbers, values, _ in blocks:
            # The series is given a name because a frame clones each unnamed column twice.
            height = values.shape[1]
            if values.dtype.kind in "Mm":
                series = self.as_column(values.ravel(), self.frame.to_series(numbers[0]))
            else:
                series = polars.Series("block", np.ma.getdata(values).ravel())
            if np.ma.is_masked(values):
                series = series.set(polars.Series(values.mask.ravel()), None)
            columns |= {number: series.slice(place * height, height) for place, number in enumerate(numbers)}
        order = sorted(columns)
        frame = polars.DataFrame([columns[number] for number in order], [*map(str, order)])
        frame.columns = self.frame.columns  # the constructor would replace an empty name
        return frame.to_series() if self.is_series else frame

    def without(self, names: Collection[Any]) -> Any:
        return self.frame.drop(list(names), strict=False)

    def taken(self, column: Any, rows: Any) -> Any:
        return column.gather(rows)

    def as_column(self, values: Any, like: Any) -> Any:
        if isinstance(values, self._polars.Series):
            return values
        values = getattr(values, "values", values)  # pandas gives them in UTC
        is_coarse = values.dtype.kind in "Mm" and np.datetime_data(values.dtype)[0] in ("D", "s")
        series = self._polars.Series("block", values.astype(f"{values.dtype.kind}8[ms]") if is_coarse else values)
        return series.cast(like.dtype) if values.dtype.kind == "M" else series

    def with_columns(self, result: Any, columns: Mapping[Any, Any]) -> Any:
        return self._polars.DataFrame(
            {name: columns[name] if name in columns else result[name] for name in self.names()}
        )


class ArrowTable(TableAdapter):
    def __init__(self, table: Any) -> None:
        self._arrow, self._table = sys.modules["pyarrow"], table
        self.is_series = not hasattr(table, "schema")
        self.frame = self._arrow.table({"": table} if self.is_series else table)

    def names(self) -> Sequence[Any]:
        return list(self.frame.column_names)

    def dtypes(self) -> Sequence[Any]:
        return list(self.frame.schema.types)

    def blocks(self, groups: Sequence[Sequence[int]] = ()) -> Iterator[ColumnBlock]:
        dtypes, types = self.dtypes(), self._arrow.types
        for numbers in groups or by_type(dtypes).values():
            dtype, columns = dtypes[numbers[0]], [*map(self.frame.column, numbers)]
            if types.is_timestamp(dtype) or types.is_date(dtype) or types.is_duration(dtype):
                yield ColumnBlock(numbers, np.stack([column.to_numpy() for column in columns]))
                continue
            if not (types.is_integer(dtype) or types.is_floating(dtype) or types.is_boolean(dtype)):
                raise _unusable(self.names()[numbers[0]], dtype)
            zero = self._arrow.array(np.zeros(1, dtype.to_pandas_dtype()))[0]
            values = np.stack([column.fill_null(zero).to_numpy() for column in columns])
            if any(column.null_count for column in columns):
                values = np.ma.MaskedArray(values, np.stack([column.is_null().to_numpy() for column in columns]))
            yield ColumnBlock(numbers, values)

    def rebuilt(self, blocks: Sequence[ColumnBlock], rows: Any) -> Any:
        columns = {
            number: self.as_column(row, self.frame.column(number))
            for numbers, values, _ in blocks
            for number, row in zip(numbers, values, strict=True)
        }
        if self.is_series:
            return self._arrow.chunked_array([columns[0]]) if hasattr(self._table, "chunks") else columns[0]
        arrays = [columns[number] for number in sorted(columns)]
        return type(self._table).from_arrays(arrays, self.names(), metadata=self.frame.schema.metadata)

    def without(self, names: Collection[Any]) -> Any:
        return self._table.select([name for name in self.names() if name not in names])

    def as_column(self, values: Any, like: Any) -> Any:
        values = getattr(values, "values", values)
        column = self._arrow.array(values.astype("m8[s]") if values.dtype == "m8[D]" else values)
        return column.cast(like.type) if values.dtype.kind == "M" else column

    def with_columns(self, result: Any, columns: Mapping[Any, Any]) -> Any:
        arrays = (columns[name] if name in columns else result[name] for name in self.names())
        whole = [array.combine_chunks() if hasattr(array, "chunks") else array for array in arrays]
        return type(self._table).from_arrays(whole, self.names(), metadata=self.frame.schema.metadata)


_KINDS = (
    (PandasTable, "pandas", ("Series", "DataFrame")),
    (PandasTable, "pandas.api.extensions", ("ExtensionArray",)),
    (PolarsTable, "polars", ("Series", "DataFrame")),
    (ArrowTable, "pyarrow", ("Table", "RecordBatch", "Array", "ChunkedArray")),
)


@memo.remembered
def _adapter_for(kind: type) -> Any:
    """A class's library was imported before the class could exist, so the answer never changes."""
    known = (
        (adapter, getattr(sys.modules.get(module), name, ())) for adapter, module, names in _KINDS for name in names
    )
    return next((adapter for adapter, base in known if issubclass(kind, base)), None)


def is_table(x: object) -> bool:
    return _adapter_for(x.__class__) is not None


def table_of(x: object) -> TableAdapter:
    table: TableAdapter = _adapter_for(x.__class__)(x)
    return table
