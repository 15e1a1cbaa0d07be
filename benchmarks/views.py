"""Times views and unusual axes against a dense array of the same bytes. Ends with status 1 if one takes over 3x."""

import argparse
import re
import sys
from functools import partial

import numpy as np
from tabulate import tabulate
from tqdm import tqdm

import graph_ops
from graph_ops.bench.timing import settle, time_interleaved

FRAME, MOST = (1080, 1920), 3
# Each view, and the shape of the array that it is taken from.
VIEWS = {
    "rgba[..., :3]": ((*FRAME, 4), np.s_[..., :3]),
    "rgb[..., ::-1]": ((*FRAME, 3), np.s_[..., ::-1]),
    "bgra[..., 2::-1]": ((*FRAME, 4), np.s_[..., 2::-1]),
    "rgb[:, ::-1]": ((*FRAME, 3), np.s_[:, ::-1]),
    "rgb[::-1]": ((*FRAME, 3), np.s_[::-1]),
    "rgb[9:-9, 9:-9]": ((*FRAME, 3), np.s_[9:-9, 9:-9]),
    "rgb[::2, ::2]": ((2160, 3840, 3), np.s_[::2, ::2]),
    "rgb[..., 1]": ((2160, 3840, 3), np.s_[..., 1]),
    "grey[:, ::-1]": ((2160, 3840), np.s_[:, ::-1]),
    "grey[:, ::2]": ((2160, 7680), np.s_[:, ::2]),
}
# Each transposition, and each choice of axes with its window. Both are compared with a 3x3 window on a dense frame.
ORDERS = {
    "grey.T": ((2160, 2880), (1, 0)),
    "planar as rgb": ((3, *FRAME), (1, 2, 0)),
    "rgb swapped": ((*FRAME, 3), (1, 0, 2)),
}
AXES = {
    **{
        f"coarsen over {n} channels": ((1080, 5760 // n, n), partial(graph_ops.coarsen, factors=n, axes=-1))
        for n in (2, 3, 4, 6, 16)
    },
    "rolling over 3 channels": ((*FRAME, 3), partial(graph_ops.rolling, size=3, axes=-1)),
    "rolling over 8 bands": ((1080, 720, 8), partial(graph_ops.rolling, size=3, axes=-1)),
    "rolling down rgb": ((*FRAME, 3), partial(graph_ops.rolling, size=3, axes=0)),
    "rolling across rgb": ((*FRAME, 3), partial(graph_ops.rolling, size=3, axes=1)),
    "rolling over all of rgb": ((*FRAME, 3), partial(graph_ops.rolling, size=3)),
    "rolling down 5 columns": ((1244160, 5), partial(graph_ops.rolling, size=3, axes=0)),
    "coarsen 2x2 of rgb": ((*FRAME, 3), partial(graph_ops.coarsen, factors=2, axes=(0, 1))),
    "coarsen over 3 planes": ((3, *FRAME), partial(graph_ops.coarsen, factors=3, axes=0)),
}
BOX = partial(graph_ops.rolling, size=3, axes=(0, 1))


def array(shape, dtype):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8).astype(dtype)


def ratio(name, how, dtype):
    function = BOX
    if name in VIEWS:
        dense = np.ascontiguousarray(x := array(VIEWS[name][0], dtype)[VIEWS[name][1]])
    elif name in ORDERS:
        dense = np.ascontiguousarray(x := array(ORDERS[name][0], dtype).transpose(ORDERS[name][1]))
    else:
        x, function, dense = array(AXES[name][0], dtype), AXES[name][1], array((*FRAME, 3), dtype)
    calls = {"own": partial(function, x, how), "dense": partial(BOX, dense, how)}
    np.testing.assert_allclose(calls["own"](), function(np.ascontiguousarray(x), how), 1e-6)
    for call in calls.values():
        settle(call)
    seconds = time_interleaved(calls, 1)
    return seconds["own"] / seconds["dense"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the rows that match this regular expression")
    names, columns = (
        filter(re.compile(parser.parse_args().only).search, VIEWS | ORDERS | AXES),
        [("max", "uint8"), ("mean", "float32")],
    )
    rows = [[name, *(ratio(name, *column) for column in columns)] for name in tqdm([*names], leave=False, disable=None)]
    print(tabulate(rows, ["case", *map(" of ".join, columns)], "github", ".1f"))
    return any(max(row[1:]) > MOST for row in rows)


if __name__ == "__main__":
    sys.exit(main())
