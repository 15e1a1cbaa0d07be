"""Draws windows that the data defines, and lists each one's rows by testing every row."""

import itertools

import numpy as np

DECAYING = ("sum", "mean", "var", "std", "cov", "corr")


def _draw_spans(call, draw, rows, times, keys):
    closed, align = draw.choice(("right", "right", "left", "both", "neither")), draw.choice(("center", "trailing"))
    size, has_times = draw.choice((1, 2, 5, 12, 40)), draw.random() < 0.7
    call.options |= {"size": size, "closed": closed, "align": align, "groups": keys} | (
        {"by": times} if has_times else {}
    )
    before, after = (
        (size, 0) if align == "trailing" else (size / 2, size / 2) if has_times else (size // 2 + 1, (size - 1) // 2)
    )
    for row in rows:
        own = rows[keys == keys[row]]
        gaps = times[own] - times[row] if has_times else np.arange(len(own)) - (own < row).sum()
        is_inside = (gaps >= -before if closed in ("left", "both") else gaps > -before) & (
            gaps <= after if closed in ("right", "both") else gaps < after
        )
        stops_at_row = align == "trailing" and call.container != "polars"
        yield own[is_inside & ((own <= row) | (not stops_at_row))]


def _draw_expanding(call, draw, rows, times, keys):
    reverse, is_grouped = draw.random() < 0.4, draw.random() < 0.4
    call.options |= {"reverse": reverse} | ({"groups": keys} if is_grouped else {})
    windows = [
        rows[(rows >= row if reverse else rows <= row) & ((keys == keys[row]) | (not is_grouped))] for row in rows
    ]
    if call.how in DECAYING and draw.random() < 0.6:
        halflife = call.options["halflife"] = draw.choice((2, 7.5, 100))
        distances = [np.arange(len(each))[:: 1 if reverse else -1] for each in windows]
        if draw.random() < 0.5:
            call.options["by"], distances = times, [abs(times[each] - times[row]) for row, each in enumerate(windows)]
        call.weights = [np.longdouble(0.5) ** (each / halflife) for each in distances]
    return windows


def _draw_segments(call, draw, generator, rows):
    count = draw.choice((1, 3, 20))
    if draw.random() < 0.5:
        offsets = call.options["offsets"] = np.sort(generator.integers(0, len(rows) + 1, count + 1))
        return [rows[first:stop] for first, stop in itertools.pairwise(offsets)]
    ids = generator.integers(0, count, len(rows), draw.choice(("int32", "int64", "uint8")))
    call.options |= {"ids": np.sort(ids) if draw.random() < 0.2 else ids, "count": count}
    return [rows[call.options["ids"] == number] for number in range(count)]


def _draw_bins(call, draw, rows, times, keys):
    factor, has_times = draw.choice((None, 2, 9)), draw.random() < 0.5
    call.options |= {"factors": factor, "groups": keys} | ({"by": times} if has_times and factor else {})
    for own in (rows[keys == key] for key in np.unique(keys)):
        bins = (times[own] if has_times else np.arange(len(own))) // factor if factor else 0 * own
        found = (own[bins == number] for number in range(bins[0], bins[-1] + 1))
        yield from (each for each in found if len(each) or call.container != "polars")


def draw_windows(call, draw, generator, axis):
    rows = np.arange(call.shape[axis])
    times = np.cumsum(generator.choice([0, 1, 1, 2, 3, 25], len(rows))) - 30
    keys = generator.integers(0, draw.choice((1, 1, 3)), len(rows)) * draw.choice((1, -1000))
    call.axis = call.options["axes" if call.function in ("rolling", "coarsen") else "axis"] = axis
    if call.function == "segments":
        call.taps[axis] = _draw_segments(call, draw, generator, rows)
    else:
        drawing = {"rolling": _draw_spans, "expanding": _draw_expanding, "coarsen": _draw_bins}[call.function]
        call.taps[axis] = list(drawing(call, draw, rows, times, keys))
