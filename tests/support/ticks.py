"""Irregular series for the tests of windows that the data defines."""

import numpy as np
import pandas

ZONE = "Europe/Berlin"


def ticks(seed, rows=3000):
    """Times that repeat, pause and cross a change of daylight saving; values with NaN; and keys, of which some lack."""
    random = np.random.default_rng(seed)
    gaps = random.choice([0, 1, 7, 40, 200, 30_000], rows, p=[0.2, 0.3, 0.3, 0.15, 0.048, 0.002])
    start = pandas.Timestamp(("2024-03-30 12:00", "2024-10-26 12:00")[seed % 2], tz=ZONE)
    values = np.where(random.random(rows) < 0.05, np.nan, random.normal(50, 3, rows).round(1))
    columns = {"x": values, "key": random.choice(np.array(["a", "bb", "c", None]), rows)}
    return pandas.DataFrame(columns, pandas.DatetimeIndex(start + pandas.to_timedelta(gaps.cumsum(), "s"), name="time"))


def options_for(how):
    """What pandas does by default."""
    return (
        {"skipna": True} | ({"ddof": 1} if how in ("std", "var") else {}) | ({"min_count": 0} if how == "count" else {})
    )
