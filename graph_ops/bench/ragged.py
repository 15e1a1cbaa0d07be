"""The `ragged` workloads: windows that the data defines. Each engine starts from its own container, and ends in one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import graph_ops
from graph_ops.bench.peers import Call, Peers, calls_of
from graph_ops.definitions.dtypes import Array

TICKS, SYMBOLS = 2_000_000, 2000


@functools.cache
def _ticks() -> tuple[Any, Any]:
    """About a tick a second, as frames of pandas and of polars. No two times are equal, so the two agree."""
    import pandas
    import polars

    random = np.random.default_rng(0)
    times = np.datetime64("2026-01-05", "us") + np.cumsum(random.exponential(1e6, TICKS).astype(np.int64) + 1)
    symbols = pandas.Categorical.from_codes(random.integers(0, SYMBOLS, TICKS), [f"S{n:04}" for n in range(SYMBOLS)])
    columns = {"price": 100 + 0.01 * np.cumsum(random.standard_normal(TICKS)), "symbol": symbols}
    frame = pandas.DataFrame(columns, pandas.Index(times, name="time"))
    return frame, polars.from_pandas(frame.reset_index()).set_sorted("time")


def _options(how: str) -> dict[str, Any]:
    return {"ddof": 1} if how == "std" else {}


def _spans(how: str, threads: int) -> dict[str, Call]:
    frame, table = _ticks()
    return {
        "graph_ops": partial(graph_ops.rolling, frame.price, how, "5min", align="trailing", **_options(how)),
        "pandas": lambda: getattr(frame.price.rolling("5min"), how)(),
        "polars": lambda: getattr(table["price"], f"rolling_{how}_by")(table["time"], "5m"),
    }


def _within_symbols(how: str, size: Any, threads: int) -> dict[str, Call]:
    import polars

    (frame, table), price = _ticks(), polars.col("price")
    if isinstance(size, str):
        window = getattr(price, f"rolling_{how}_by")("time", size)
    else:
        window = getattr(price, f"rolling_{how}")(size, min_samples=1)
    options = {"groups": frame.symbol, "align": "trailing", **_options(how)}
    return {
        "graph_ops": partial(graph_ops.rolling, frame.price, how, size, **options),
        "pandas": lambda: getattr(frame.groupby("symbol").price.rolling(size, 1), how)().droplevel(0).sort_index(),
        "polars": lambda: table.select(window.over("symbol")).to_series(),
    }


def _decaying(how: str, threads: int) -> dict[str, Call]:
    import numbagg

    frame, table = _ticks()
    moving = getattr(numbagg, f"move_exp_nan{how}")
    return {
        "graph_ops": partial(graph_ops.expanding, frame.price, how, halflife=100, **_options(how)),
        "pandas": lambda: getattr(frame.price.ewm(halflife=100), how)(),
        "polars": lambda: getattr(table["price"], f"ewm_{how}")(half_life=100),
        "numbagg": partial(moving, frame.price.to_numpy(), alpha=1 - 0.5**0.01),
    }


def _running_peak(threads: int) -> dict[str, Call]:
    import torch

    frame, table = _ticks()
    prices = torch.tensor(frame.price.to_numpy())
    return {
        "graph_ops": partial(graph_ops.expanding, frame.price, "max"),
        "pandas": frame.price.cummax,
        "polars": table["price"].cum_max,
        "pytorch": lambda: prices.cummax(0).values,
    }


def _bars(threads: int) -> dict[str, Call]:
    import polars

    (frame, table), names = _ticks(), ["first", "max", "min", "last"]
    columns = {name: getattr(polars.col("price"), name)() for name in names}
    return {
        "graph_ops": lambda: np.stack(graph_ops.coarsen(frame.price, names, "5min"), 1),
        "pandas": lambda: frame.price.resample("5min").ohlc(),
        "polars": lambda: table.group_by_dynamic("time", every="5m").agg(**columns).drop("time"),
    }


def _by_symbol(how: str, threads: int) -> dict[str, Call]:
    import polars

    frame, table = _ticks()
    prices, ids = frame.price.to_numpy(), frame.symbol.cat.codes.to_numpy(np.int64)
    return _by_ids(how, prices, ids, SYMBOLS, threads) | {
        "pandas": lambda: getattr(frame.groupby("symbol").price, how)(),
        "polars": lambda: table.group_by("symbol").agg(getattr(polars.col("price"), how)()).sort("symbol")["price"],
    }


_Labelled = tuple[Array, Array, int]


def _flox(flox: Any, how: str, given: _Labelled, threads: int) -> Call:
    x, ids, count = given
    return lambda: flox.groupby_reduce(x.T, ids, func=how, expected_groups=np.arange(count), fill_value=np.nan)[0].T


def _numbagg(numbagg: Any, how: str, given: _Labelled, threads: int) -> Call | None:
    (x, ids, count), function = given, getattr(numbagg, f"group_nan{how}", None)
    return function and (lambda: function(x, ids, axis=0, num_labels=count).T)


def _scattered(torch: Any, how: str, x: Any, ids: Any, count: int) -> Any:
    index = ids.reshape(-1, *[1] * (x.ndim - 1)).expand_as(x)
    return x.new_full((count, *x.shape[1:]), torch.nan).scatter_reduce(
        0, index, x, how.replace("max", "amax"), include_self=False
    )


def _pytorch(torch: Any, how: str, given: _Labelled, threads: int) -> Call | None:
    x, ids, count = given
    return None if how == "median" else partial(_scattered, torch, how, torch.tensor(x), torch.tensor(ids), count)


_BY_IDS: Peers[str, _Labelled] = {
    "flox": ("flox", _flox),
    "numbagg": ("numbagg", _numbagg),
    "pytorch": ("torch", _pytorch),
}


def _by_ids(how: str, x: Array, ids: Array, count: int, threads: int) -> dict[str, Call]:
    ours = partial(graph_ops.segments, x, how, ids=ids, count=count)
    return {"graph_ops": ours, **calls_of(_BY_IDS, how, (x, ids, count), threads)}


def _features(rows: int, channels: int, count: int) -> _Labelled:
    random = np.random.default_rng(0)
    return random.standard_normal((rows, channels), np.float32), random.integers(0, count, rows), count


def _messages(threads: int) -> dict[str, Call]:
    return _by_ids("max", *_features(500_000, 32, 50_000), threads)


def _runs(how: str, x: Array, ids: Array, count: int, threads: int) -> dict[str, Call]:
    import torch

    offsets = np.searchsorted(ids, np.arange(count + 1))
    return _by_ids(how, x, ids, count, threads) | {
        "graph_ops": partial(graph_ops.segments, x, how, offsets),
        "segment_reduce": partial(torch.segment_reduce, torch.from_numpy(x), how, offsets=torch.from_numpy(offsets)),
    }


def _sequences(threads: int) -> dict[str, Call]:
    x, ids, count = _features(200_000, 64, 8000)
    return _runs("mean", x, np.sort(ids), count, threads)


def _months(threads: int) -> dict[str, Call]:
    """xarray hands `resample` to flox."""
    import torch
    import xarray

    days = np.arange("2000", "2005", dtype="M8[D]")
    x = np.random.default_rng(0).standard_normal((len(days), 90 * 180), np.float32)
    grid = xarray.DataArray(x, {"time": days}, ("time", "cell"))

    def by_month(pool: Callable[..., Any]) -> Any:
        months = grid.time.values.astype("M8[M]")
        ids, labels = (months - months[0]).astype(np.int64), np.arange(months[0], months[-1] + 1).astype("M8[s]")
        return xarray.DataArray(np.asarray(pool(ids, len(labels))), {"time": labels}, grid.dims)

    tensor = torch.from_numpy(x)
    return {
        "graph_ops": partial(graph_ops.coarsen, grid, "mean", {"time": "MS"}),
        "flox": lambda: grid.resample(time="MS").mean(),
        "pytorch": partial(
            by_month, lambda ids, count: _scattered(torch, "mean", tensor, torch.from_numpy(ids), count)
        ),
    }


def _point_clouds(threads: int) -> dict[str, Call]:
    import torch

    values, ids, count = _features(65_536, 128, 64)
    x, batch = torch.from_numpy(values).requires_grad_(), torch.from_numpy(np.sort(ids))
    offsets = torch.searchsorted(batch, torch.arange(count + 1))
    pools = {
        "graph_ops": partial(graph_ops.segments, x, "max", ids=batch, count=count),
        "pytorch": partial(_scattered, torch, "max", x, batch, count),
        "segment_reduce": partial(torch.segment_reduce, x, "max", offsets=offsets),
    }
    return {name: partial(lambda pool: torch.autograd.grad(pool().sum(), x)[0], pool) for name, pool in pools.items()}


@dataclass(frozen=True)
class RaggedWorkload:
    name: str
    calls: Callable[[int], dict[str, Call]]  # given the number of threads; the first peer is the reference
    allowed: float = 1e-6
    group: str = "ragged"


RAGGED = (
    *(RaggedWorkload(f"ticks_5min_{how}", partial(_spans, how)) for how in ("mean", "std", "max", "median")),
    RaggedWorkload("symbols_20_rows_mean", partial(_within_symbols, "mean", 20)),
    RaggedWorkload("symbols_12h_std", partial(_within_symbols, "std", "12h")),
    *(RaggedWorkload(f"halflife_{how}", partial(_decaying, how)) for how in ("mean", "std")),
    RaggedWorkload("running_peak", _running_peak),
    RaggedWorkload("bars_5min", _bars),
    *(RaggedWorkload(f"by_symbol_{how}", partial(_by_symbol, how)) for how in ("mean", "median")),
    RaggedWorkload("monthly_means", _months, 1e-5),
    RaggedWorkload("sequence_means", _sequences, 1e-5),
    RaggedWorkload("graph_messages_max", _messages),
    RaggedWorkload("point_cloud_max_and_gradient", _point_clouds),
)
