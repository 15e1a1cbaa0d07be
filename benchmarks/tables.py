"""Times a moving statistic of a 5,000 by 500 frame beside pandas and polars, from a frame to a frame."""

import os
from functools import partial

os.environ["POLARS_MAX_THREADS"] = os.environ["GRAPH_OPS_THREADS"] = "2"

import numpy as np
import pandas
import polars
from tabulate import tabulate

import graph_ops
from graph_ops.bench.timing import settle, time_interleaved

SIZE = 21


def row(how):
    values = np.random.default_rng(0).standard_normal((5000, 500)).cumsum(0)
    frames = pandas.DataFrame(values), polars.DataFrame(values)
    options = {"align": "trailing", "min_count": SIZE, "ddof": int(how == "std")}
    calls = [partial(graph_ops.rolling, frame, how, SIZE, **options) for frame in frames]
    calls += [
        lambda: getattr(frames[0].rolling(SIZE), how)(),
        lambda: frames[1].select(getattr(polars.all(), f"rolling_{how}")(SIZE)),
    ]
    for call in calls:
        np.testing.assert_allclose(call().to_numpy(), calls[2]().to_numpy(), 1e-6, 1e-9)
    for call in calls[:2]:
        settle(call)
    times = [seconds * 1e3 for seconds in time_interleaved(dict(enumerate(calls)), 3).values()]
    return [how, *times, *(min(times[2:]) / ours for ours in times[:2])]


if __name__ == "__main__":
    headers = [
        "statistic",
        "ours on pandas (ms)",
        "ours on polars",
        "pandas",
        "polars",
        "lead on pandas",
        "lead on polars",
    ]
    print(tabulate([*map(row, ("mean", "std", "median"))], headers, "github", ".1f"))
