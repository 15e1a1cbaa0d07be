"""Tasks as a user writes them in plain hidet, each beside the same thing in NumPy."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from helpers import random_array
from hidet.ir import Task, expr
from hidet.ir import primitives as prim
from hidet.ir.compute import arg_reduce, compute, reduce, tensor_input
from hidet.ir.expr import if_then_else, logical_and, logical_or, symbol_var
from numpy.lib.stride_tricks import sliding_window_view

INF = float("inf")


@dataclass
class Case:
    shapes: list
    define: Callable
    expected: Callable
    dtype: str = "float32"
    fixed: tuple = ()  # the sizes that stay constants in a symbolic task

    def task(self, symbolic=False):
        """A symbolic task has one symbol for each distinct size above 1."""
        shapes = [
            [symbol_var(f"n{n}") if symbolic and n not in (1, *self.fixed) else n for n in shape]
            for shape in self.shapes
        ]
        return task_of(self.define, *shapes, dtype=self.dtype)

    def arrays(self):
        scale = 1 if "float" in self.dtype else 30
        return [
            (random_array(shape, seed=n) * scale).astype(np.int64 if scale > 1 else np.float32).astype(self.dtype)
            for n, shape in enumerate(self.shapes)
        ]


def task_of(define, *shapes, dtype="float32"):
    inputs = [tensor_input(f"x{number}", dtype, list(shape)) for number, shape in enumerate(shapes)]
    outputs = define(*inputs)
    return Task("case", inputs, list(outputs) if isinstance(outputs, tuple) else [outputs])


def inside(x, *indices):
    return logical_and(*(logical_and(at >= 0, at < size) for at, size in zip(indices, x.shape, strict=True)))


def padded(x, fill, *indices):
    return if_then_else(inside(x, *indices), x[indices], expr.Constant(fill, x.type.dtype))


def windows(x, kernel, stride=1, pad=0, fill=0, dilation=1):
    """Over the last two axes."""
    x = np.pad(x, [(0, 0)] * (x.ndim - 2) + [(pad, pad)] * 2, constant_values=fill)
    view = sliding_window_view(x, [(kernel - 1) * dilation + 1] * 2, (-2, -1))
    return view[..., ::stride, ::stride, ::dilation, ::dilation]


def pooled(x, how, kernel, stride, pad, element, dilation=1, after=lambda value, c, i, j: value):
    """A 2-D pool of a (C, H, W) tensor, of `element(c, row, column)`."""
    outs = [(size + 2 * pad - (kernel - 1) * dilation - 1) // stride + 1 for size in x.shape[1:]]

    def output(c, i, j):
        def tap(r, s):
            return element(c, i * stride + r * dilation - pad, j * stride + s * dilation - pad)

        return after(reduce([kernel, kernel], tap, how), c, i, j)

    return compute("y", [x.shape[0], *outs], output)


def plain(x):
    return lambda *at: x[at]


def filled(x, fill):
    return lambda *at: padded(x, fill, *at)


def mean_of_real_taps(x):
    def output(c, i, j):
        total = reduce([3, 3], lambda r, s: padded(x, 0, c, i + r - 1, j + s - 1), "sum")
        return total / reduce([3, 3], lambda r, s: if_then_else(inside(x, c, i + r - 1, j + s - 1), 1.0, 0.0), "sum")

    return compute("y", x.shape, output)


def clipped_mean(x):
    def output(c, i, j):
        top, left = prim.max(i - 2, 0), prim.max(j - 2, 0)
        extents = [prim.min(i + 3, x.shape[1]) - top, prim.min(j + 3, x.shape[2]) - left]
        return reduce(extents, lambda r, s: x[c, top + r, left + s], "avg")

    return compute("y", x.shape, output)


def edges(size, out, at):
    return at * size // out, ((at + 1) * size + out - 1) // out


def adaptive(x):
    def output(c, i, j):
        (top, bottom), (left, right) = edges(x.shape[1], 3, i), edges(x.shape[2], 7, j)
        return reduce([bottom - top, right - left], lambda r, s: x[c, top + r, left + s], "avg")

    return compute("y", [x.shape[0], 3, 7], output)


def adaptive_with_a_guard(x):
    def output(c, i, j):
        left, right = edges(38, 7, j)
        return reduce([7], lambda s: if_then_else(left + s < right, x[c, i, left + s], -INF), "max")

    return compute("y", [*x.shape[:2], 7], output)


def bins(x, how, rows):
    cells = [
        [x[:, slice(*edges(x.shape[1], rows, i)), slice(*edges(x.shape[2], 7, j))] for j in range(7)]
        for i in range(rows)
    ]
    return np.array([[how(cell, axis=(1, 2)) for cell in row] for row in cells]).transpose(2, 0, 1)


def padded_first(x):
    c, h, w = x.shape
    wider = compute("wider", [c, h + 2, w + 2], lambda c, i, j: padded(x, 0, c, i - 1, j - 1))
    squares = compute("squares", wider.shape, lambda *at: wider[at] * wider[at])
    total = pooled(squares, "sum", 3, 2, 0, plain(squares))
    return compute("y", total.shape, lambda *at: prim.sqrt(total[at]))


def combined(a, b, operation):
    return compute("y", a.shape, lambda *at: operation(a[at], b[at]))


def opening(x):
    eroded = pooled(x, "min", 3, 1, 1, filled(x, INF))
    return pooled(eroded, "max", 3, 1, 1, filled(eroded, -INF))


def pyramid(x):
    small, large = (pooled(x, "max", k, 1, k // 2, filled(x, -INF)) for k in (5, 9))
    return compute(
        "y",
        [9, *x.shape[1:]],
        lambda c, i, j: if_then_else(c < 3, x[c, i, j], if_then_else(c < 6, small[c - 3, i, j], large[c - 6, i, j])),
    )


def variance(x):
    mean = compute("mean", x.shape[:2], lambda c, i: reduce([x.shape[2]], lambda j: x[c, i, j], "avg"))
    return compute(
        "y", mean.shape, lambda c, i: reduce([x.shape[2]], lambda j: prim.pow(x[c, i, j] - mean[c, i], 2.0), "avg")
    )


def outside_first(x):
    def element(c, i, j):
        return if_then_else(logical_or(i < 0, j < 0, i >= x.shape[1], j > x.shape[2] - 1), 0.5, x[c, i, j])

    return pooled(x, "sum", 3, 1, 1, element)


def nested_loops(x):
    def output(c, i, j):
        def row(r):
            columns = reduce(
                [3], lambda s: if_then_else(inside(x, c, 0, j + s - 1), x[c, i + r - 1, j + s - 1], -INF), "max"
            )
            return if_then_else(inside(x, c, i + r - 1, 0), columns, -INF)

        return reduce([3], row, "max")

    return compute("y", x.shape, output)


def sliding(x, kernel, axis):
    return sliding_window_view(x, kernel, axis)


def shorter(x, axis, by):
    return [size - by * (number == axis) for number, size in enumerate(x.shape)]


X, TAPS = (3, 13, 38), (-2, -1)
FAST = {
    "sliding": Case([X], lambda x: pooled(x, "max", 3, 2, 0, plain(x)), lambda x: windows(x, 3, 2).max(TAPS)),
    "dilated": Case(
        [X], lambda x: pooled(x, "sum", 3, 1, 0, plain(x), 2), lambda x: windows(x, 3, dilation=2).sum(TAPS)
    ),
    "dilated, strided far": Case(
        [X], lambda x: pooled(x, "min", 3, 5, 0, plain(x), 2), lambda x: windows(x, 3, 5, dilation=2).min(TAPS)
    ),
    "product": Case([X], lambda x: pooled(x, "prod", 2, 2, 0, plain(x)), lambda x: windows(x, 2, 2).prod(TAPS)),
    "reversed taps": Case(
        [X],
        lambda x: compute("y", shorter(x, 2, 6), lambda c, i, j: reduce([4], lambda s: x[c, i, j + 6 - 2 * s], "max")),
        lambda x: sliding(x, 7, 2)[..., ::2].max(-1),
    ),
    "reversed outputs": Case(
        [X],
        lambda x: compute(
            "y", shorter(x, 2, 2), lambda c, i, j: reduce([3], lambda s: x[c, i, x.shape[2] - 1 - j - s], "sum")
        ),
        lambda x: sliding(x[..., ::-1], 3, 2).sum(-1),
    ),
    "causal": Case(
        [X],
        lambda x: compute(
            "y", x.shape, lambda c, i, j: reduce([6], lambda s: if_then_else(s <= j, x[c, i, j - s], 0.0), "sum")
        ),
        lambda x: sliding(np.pad(x, [(0, 0), (0, 0), (5, 0)]), 6, 2).sum(-1),
    ),
    "cropped": Case(
        [X],
        lambda x: compute("y", shorter(x, 2, 9), lambda c, i, j: reduce([3], lambda s: x[c, i, j + s + 4], "max")),
        lambda x: sliding(x[..., 4:-3], 3, 2).max(-1),
    ),
    "padded": Case(
        [X], lambda x: pooled(x, "max", 3, 2, 1, filled(x, -INF)), lambda x: windows(x, 3, 2, 1, -INF).max(TAPS)
    ),
    "padded with zero": Case(
        [X], lambda x: pooled(x, "max", 3, 1, 1, filled(x, 0)), lambda x: windows(x, 3, 1, 1).max(TAPS)
    ),
    "padded past the window": Case(
        [X], lambda x: pooled(x, "sum", 2, 1, 3, filled(x, 2)), lambda x: windows(x, 2, 1, 3, 2).sum(TAPS)
    ),
    "outside first": Case([X], outside_first, lambda x: windows(x, 3, 1, 1, 0.5).sum(TAPS)),
    "padded first": Case([X], padded_first, lambda x: np.sqrt(windows(x * x, 3, 2, 1).sum(TAPS))),
    "protected reads": Case(
        [X], lambda x: pooled(x, "avg", 3, 1, 1, lambda *at: x.read(at)), lambda x: windows(x, 3, 1, 1).mean(TAPS)
    ),
    "mean of real taps": Case([X], mean_of_real_taps, lambda x: np.nanmean(windows(x, 3, 1, 1, np.nan), TAPS)),
    "clipped loops": Case([X], clipped_mean, lambda x: np.nanmean(windows(x, 5, 1, 2, np.nan), TAPS)),
    "nested loops": Case([X], nested_loops, lambda x: windows(x, 3, 1, 1, -INF).max(TAPS)),
    "one flat loop": Case(
        [X],
        lambda x: compute(
            "y",
            [x.shape[0], x.shape[1] // 2, x.shape[2] // 3],
            lambda c, i, j: reduce([6], lambda t: x[c, 2 * i + t // 3, 3 * j + t % 3], "max"),
        ),
        lambda x: x[:, :12, :36].reshape(3, 6, 2, 12, 3).max((2, 4)),
    ),
    "adaptive": Case([X], adaptive, lambda x: bins(x, np.mean, 3)),
    "adaptive with a guard": Case([X], adaptive_with_a_guard, lambda x: bins(x, np.max, 13)),
    "global": Case(
        [X],
        lambda x: compute("y", x.shape[:1], lambda c: reduce(x.shape[1:], lambda i, j: x[c, i, j], "avg")),
        lambda x: x.mean((1, 2)),
    ),
    "global, channels last": Case(
        [X],
        lambda x: compute("y", x.shape[2:], lambda c: reduce(x.shape[:2], lambda i, j: x[i, j, c], "max")),
        lambda x: x.max((0, 1)),
    ),
    "around the channels": Case(
        [X],
        lambda x: compute("y", x.shape[1:2], lambda c: reduce(x.shape[::2], lambda n, j: x[n, c, j], "sum")),
        lambda x: x.sum((0, 2)),
    ),
    "everything": Case(
        [X], lambda x: compute("y", [], lambda: reduce(x.shape, plain(x), "min")), lambda x: np.asarray(x.min())
    ),
    "along the first axis": Case(
        [(13, 3, 38)],
        lambda x: compute("y", shorter(x, 0, 4), lambda t, i, j: reduce([5], lambda r: x[t + r, i, j], "avg")),
        lambda x: sliding(x, 5, 0).mean(-1),
    ),
    "blocked layout": Case(
        [(2, 3, 9, 11, 8)],
        lambda x: compute(
            "y",
            [*x.shape[:2], x.shape[2] - 2, x.shape[3] - 2, x.shape[4]],
            lambda n, c, i, j, b: reduce([3, 3], lambda r, s: x[n, c, i + r, j + s, b], "max"),
        ),
        lambda x: sliding(x, (3, 3), (2, 3)).max(TAPS),
    ),
    "transposed result": Case(
        [X],
        lambda x: compute("y", shorter(x, 2, 2)[::-1], lambda j, i, c: reduce([3], lambda s: x[c, i, j + s], "max")),
        lambda x: sliding(x, 3, 2).max(-1).T,
    ),
    "work before and after": Case(
        [X, X, X[:1], X[2:]],
        lambda x, z, scale, shift: pooled(
            x,
            "max",
            3,
            1,
            1,
            lambda c, i, j: if_then_else(
                inside(x, c, i, j), prim.abs(x[c, i, j] - z[c, i, j]) * scale[c] + shift[j], -INF
            ),
            after=lambda y, c, i, j: prim.tanh(y) - z[c, i, j] + shift[j] * scale[c],
        ),
        lambda x, z, scale, shift: (
            np.tanh(windows(abs(x - z) * scale[:, None, None] + shift, 3, 1, 1, -INF).max(TAPS))
            - z
            + shift * scale[:, None, None]
        ),
    ),
    "a mask for every channel": Case(
        [X, X[:0:-1]],
        lambda x, mask: pooled(x, "sum", 2, 2, 0, lambda c, i, j: if_then_else(mask[j, i] > 0, x[c, i, j], 0.0)),
        lambda x, mask: windows(x * (mask.T > 0), 2, 2).sum(TAPS),
    ),
    "two results": Case(
        [X],
        lambda x: tuple(pooled(x, how, 3, 2, 0, plain(x)) for how in ("max", "avg")),
        lambda x: (windows(x, 3, 2).max(TAPS), windows(x, 3, 2).mean(TAPS)),
    ),
    "range": Case(
        [X],
        lambda x: combined(*(pooled(x, how, 3, 1, 0, plain(x)) for how in ("max", "min")), expr.Sub),
        lambda x: np.ptp(windows(x, 3), TAPS),
    ),
    "two windows, one result": Case(
        [X],
        lambda x: combined(*(pooled(x, "avg", k, 1, k // 2, filled(x, 0)) for k in (3, 7)), expr.Sub),
        lambda x: windows(x, 3, 1, 1).mean(TAPS) - windows(x, 7, 1, 3).mean(TAPS),
    ),
    "pyramid": Case(
        [X], pyramid, lambda x: np.concatenate([x, *(windows(x, k, 1, k // 2, -INF).max(TAPS) for k in (5, 9))])
    ),
    "opening": Case([X], opening, lambda x: windows(windows(x, 3, 1, 1, INF).min(TAPS), 3, 1, 1, -INF).max(TAPS)),
    "variance": Case([X], variance, lambda x: x.var(2)),
    "argmax": Case(
        [X],
        lambda x: compute(
            "y",
            x.shape,
            lambda c, i, j: arg_reduce(
                9, lambda t: padded(x, 20, c, i + t // 3 * 2 - 2, j + t % 3 * 2 - 2), "max", "int64"
            ),
        ),
        lambda x: windows(x, 3, 1, 2, 20, 2).reshape(*X, 9).argmax(-1),
        "int32",
    ),
    "halves": Case(
        [(2, 4000)],
        lambda x: compute("y", x.shape[:1], lambda c: reduce(x.shape[1:], lambda j: prim.abs(x[c, j]), "sum")),
        lambda x: abs(x).sum(1, np.float64).astype(np.float16),
        "float16",
    ),
    "bytes": Case(
        [X], lambda x: pooled(x, "min", 3, 2, 1, filled(x, 9)), lambda x: windows(x, 3, 2, 1, 9).min(TAPS), "uint8"
    ),
    "doubles": Case(
        [X],
        lambda x: pooled(x, "avg", 3, 1, 0, lambda *at: x[at] * 0.1),
        lambda x: windows(x * 0.1, 3).mean(TAPS),
        "float64",
    ),
}
ONLY_AT_FIXED_SIZES = ("adaptive with a guard", "pyramid")


def with_guard(guard):
    return lambda x: pooled(
        x,
        "sum",
        3,
        1,
        1,
        lambda c, i, j: if_then_else(logical_and(inside(x, c, i, j), guard(x, i, j)), x[c, i, j], 0.0),
    )


def clamped(at, size):
    return prim.min(prim.max(at, 0), size - 1)


ROW, COLUMN = np.indices(X[1:])


def reflected(at, size):
    return if_then_else(at < 0, -at, if_then_else(at >= size, 2 * size - 2 - at, at))


def depthwise(x, w, stride=1):
    def output(c, i, j):
        return reduce([3, 3], lambda r, s: padded(x, 0, c, i * stride + r - 1, j * stride + s - 1) * w[c, r, s], "sum")

    return compute("y", [x.shape[0], *((n - 1) // stride + 1 for n in x.shape[1:])], output)


def separable_gaussian(x, radius=3):
    def weight(tap):
        return prim.exp(-0.125 * expr.cast((tap - radius) * (tap - radius), "float32"))

    def output(c, i, j):
        def tap(r, s):
            return (
                weight(r)
                * x[c, reflected(i + r - radius, x.shape[1]), reflected(j + s - radius, x.shape[2])]
                * weight(s)
            )

        return reduce([2 * radius + 1] * 2, tap, "sum")

    return compute("y", x.shape, output)


def disk_maximum(x, radius=4, fill=-INF):
    def output(c, i, j):
        def tap(r, s):
            is_inside = (r - radius) * (r - radius) + (s - radius) * (s - radius) <= radius * radius
            return if_then_else(is_inside, padded(x, fill, c, i + r - radius, j + s - radius), -INF)

        return reduce([2 * radius + 1] * 2, tap, "max")

    return compute("y", x.shape, output)


DISK = np.hypot(*np.ogrid[-4:5, -4:5]) <= 4
GAUSSIAN = np.exp(-0.125 * np.arange(-3, 4) ** 2)
FAST |= {
    "a running total": Case(
        [X],
        lambda x: compute("y", x.shape, lambda c, i, j: reduce([j + 1], lambda s: x[c, i, s], "sum")),
        lambda x: x.cumsum(2),
    ),
    "a ring": Case(
        [X],
        lambda x: compute(
            "y",
            shorter(x, 2, 2),
            lambda c, i, j: reduce([3], lambda s: if_then_else(s != 1, x[c, i, j + s], -INF), "max"),
        ),
        lambda x: np.maximum(x[..., :-2], x[..., 2:]),
    ),
    "edges repeated": Case(
        [X],
        lambda x: pooled(x, "sum", 3, 1, 1, lambda c, i, j: x[c, clamped(i, x.shape[1]), clamped(j, x.shape[2])]),
        lambda x: windows(np.pad(x, [(0, 0), (1, 1), (1, 1)], "edge"), 3).sum(TAPS),
    ),
    "wrapped around": Case(
        [X],
        lambda x: compute("y", x.shape, lambda c, i, j: reduce([2], lambda s: x[c, i, (j + s) % x.shape[2]], "max")),
        lambda x: np.maximum(x, np.roll(x, -1, 2)),
    ),
    "weights": Case(
        [X, (3,)],
        lambda x, w: compute(
            "y", shorter(x, 2, 2), lambda c, i, j: reduce([3], lambda s: x[c, i, j + s] * w[s], "sum")
        ),
        lambda x, w: sliding(x, 3, 2) @ w,
    ),
    "depthwise": Case([X, (X[0], 3, 3)], depthwise, lambda x, w: np.einsum("cijrs,crs->cij", windows(x, 3, 1, 1), w)),
    "depthwise, strided": Case(
        [X, (X[0], 3, 3)],
        lambda x, w: depthwise(x, w, 2),
        lambda x, w: np.einsum("cijrs,crs->cij", windows(x, 3, 2, 1), w),
    ),
    "depthwise, channels last": Case(
        [(9, 11, 21), (3, 3, 21)],
        lambda x, w: compute(
            "y",
            x.shape,
            lambda i, j, c: reduce([3, 3], lambda r, s: padded(x, 0, i + r - 1, j + s - 1, c) * w[r, s, c], "sum"),
        ),
        lambda x, w: np.einsum("cijrs,rsc->ijc", windows(x.transpose(2, 0, 1), 3, 1, 1), w),
    ),
    "a convolution, padded with ones": Case(
        [X, (5,)],
        lambda x, w: compute(
            "y", x.shape, lambda c, i, j: reduce([5], lambda s: w[s] * padded(x, 1, c, i, j + 2 - s), "sum")
        ),
        lambda x, w: sliding(np.pad(x, [(0, 0), (0, 0), (2, 2)], constant_values=1), 5, 2) @ w[::-1],
    ),
    "a Gaussian, reflected": Case(
        [X],
        separable_gaussian,
        lambda x: (windows(np.pad(x, [(0, 0), (3, 3), (3, 3)], "reflect"), 7) @ GAUSSIAN @ GAUSSIAN).astype(np.float32),
    ),
    "a disk": Case([X], disk_maximum, lambda x: windows(x, 9, 1, 4, -INF)[..., DISK].max(-1)),
    "a disk, padded with twos": Case(
        [X], lambda x: disk_maximum(x, fill=2), lambda x: windows(x, 9, 1, 4, 2)[..., DISK].max(-1)
    ),
    "a grey dilation": Case(
        [X, (3,)],
        lambda x, w: compute(
            "y", shorter(x, 2, 2), lambda c, i, j: reduce([3], lambda s: x[c, i, j + s] + w[s], "max")
        ),
        lambda x, w: (sliding(x, 3, 2) + w).max(-1),
    ),
}
for _case in FAST.values():  # the sizes of weights are a kernel's, which must be constants
    _case.fixed = (3, 5) if _case.shapes[-1] in ((3,), (5,), (X[0], 3, 3), (3, 3, 21)) else ()
ONLY_AT_FIXED_SIZES = {*ONLY_AT_FIXED_SIZES, "wrapped around", "a Gaussian, reflected"}
NEAR_MISSES = {
    "a guard one short of the bounds": Case(
        [X], with_guard(lambda x, i, j: j < x.shape[2] - 1), lambda x: windows(x * (COLUMN < 37), 3, 1, 1).sum(TAPS)
    ),
    "a guard on the diagonal": Case(
        [X], with_guard(lambda x, i, j: i <= j), lambda x: windows(x * (ROW <= COLUMN), 3, 1, 1).sum(TAPS)
    ),
    "a fill for each side": Case(
        [X],
        lambda x: compute(
            "y",
            x.shape,
            lambda c, i, j: reduce(
                [3],
                lambda s: if_then_else(j + s < 1, 1.0, if_then_else(j + s > x.shape[2], 2.0, x[c, i, j + s - 1])),
                "sum",
            ),
        ),
        lambda x: sliding(np.pad(x, [(0, 0), (0, 0), (1, 1)], constant_values=(1, 2)), 3, 2).sum(-1),
    ),
    "distance from the centre": Case(
        [X],
        lambda x: compute(
            "y",
            shorter(x, 2, 2),
            lambda c, i, j: reduce([3], lambda s: prim.abs(x[c, i, j + s] - x[c, i, j + 1]), "max"),
        ),
        lambda x: abs(sliding(x, 3, 2) - x[..., 1:-1, None]).max(-1),
    ),
    "a matrix product": Case(
        [(5, 40), (40, 7)],
        lambda a, b: compute(
            "y", [a.shape[0], b.shape[1]], lambda i, j: reduce([a.shape[1]], lambda k: a[i, k] * b[k, j], "sum")
        ),
        np.matmul,
    ),
    "diagonal taps": Case(
        [X],
        lambda x: compute(
            "y",
            [x.shape[0], x.shape[1] - 1, x.shape[2] - 1],
            lambda c, i, j: reduce([2], lambda t: x[c, i + t, j + t], "sum"),
        ),
        lambda x: x[:, :-1, :-1] + x[:, 1:, 1:],
    ),
    "the largest row sum": Case(
        [X],
        lambda x: compute(
            "y",
            x.shape[:1],
            lambda c: reduce([x.shape[1]], lambda i: reduce([x.shape[2]], lambda j: x[c, i, j], "sum"), "max"),
        ),
        lambda x: x.sum(2).max(1),
    ),
    "a padded product": Case(
        [X], lambda x: pooled(x, "prod", 2, 1, 1, filled(x, 2)), lambda x: windows(x, 2, 1, 1, 2).prod(TAPS)
    ),
    "a gather": Case(
        [(256,), X],
        lambda table, at: compute("y", at.shape, lambda *i: table[at[i]]),
        lambda table, at: table[at],
        "uint8",
    ),
}
