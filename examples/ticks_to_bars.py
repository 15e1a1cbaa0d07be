"""Turns a day of ticks into bars of one minute, and gives each tick its symbol's volatility over five minutes."""

import numpy as np
import pandas

import graph_ops

random, count = np.random.default_rng(0), 200_000
times = pandas.Timestamp("2026-03-09 09:30", tz="America/New_York") + pandas.to_timedelta(
    np.sort(random.integers(0, 390 * 60_000, count)), "ms"
)
ticks = pandas.DataFrame({"time": times, "symbol": random.choice(["ANT", "BEE", "ELK", "OWL"], count)})
ticks["change"] = random.normal(0, 1e-4, count) * ticks.symbol.map({"ANT": 1, "BEE": 2, "ELK": 3, "OWL": 4})
ticks["price"] = 100 * np.exp(graph_ops.expanding(ticks.change, "sum", groups=ticks.symbol))

parts = graph_ops.coarsen(ticks.price, ["first", "max", "min", "last"], "1min", by=ticks.time, groups=ticks.symbol)
bars = pandas.concat(parts, axis=1, keys=["open", "high", "low", "close"])
ticks["volatility"] = graph_ops.rolling(
    ticks.change, "std", "5min", by=ticks.time, groups=ticks.symbol, align="trailing", ddof=1
)
print(bars.head(), ticks.groupby("symbol").volatility.last(), sep="\n")

by_symbol = ticks.set_index("time").groupby("symbol")
pandas.testing.assert_frame_equal(bars, by_symbol.price.resample("1min").ohlc())
np.testing.assert_allclose(
    ticks.sort_values("symbol", kind="stable").volatility, by_symbol.change.rolling("5min").std()
)
print("both match pandas")
