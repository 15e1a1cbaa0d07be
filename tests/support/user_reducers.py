"""Reducers as users write them, each with the same thing said in PyTorch on the last axis of unfolded windows."""

import math

import torch

import graph_ops
from graph_ops import scalar


class Sums(graph_ops.Reducer):
    def identity(self, dtype):
        return 0

    def combine(self, earlier, later):
        return earlier + later


class TwoSums(graph_ops.Reducer):
    def identity(self, dtype):
        return 0, 0

    def combine(self, earlier, later):
        return earlier[0] + later[0], earlier[1] + later[1]


class GeM(Sums):
    def __init__(self, p):
        self.p, self.eps = p, 1e-6

    def map(self, x):
        return scalar.maximum(x, self.eps) ** self.p

    def finish(self, state, count):
        return (state / count) ** (1 / self.p)

    def expected(self, x, p):
        return (x.clamp(min=self.eps) ** p).mean(-1, keepdim=True) ** (1 / p)


class SoftPool(TwoSums):
    def map(self, x):
        return x * scalar.exp(x), scalar.exp(x)

    def finish(self, state, count):
        return state[0] / state[1]

    def expected(self, x):
        return (x * x.softmax(-1)).sum(-1)


class LogSumExp(Sums):
    def map(self, x):
        return scalar.exp(x)

    def finish(self, state, count):
        return scalar.log(state)

    def expected(self, x):
        return x.logsumexp(-1)


class Variance(TwoSums):
    def map(self, x):
        return x, x**2

    def finish(self, state, count):
        return state[1] / count - (state[0] / count) ** 2

    def expected(self, x):
        return x.var(-1, correction=0)


class Range(graph_ops.Reducer):
    def identity(self, dtype):
        return math.inf, -math.inf

    def map(self, x):
        return x, x

    def combine(self, earlier, later):
        return scalar.minimum(earlier[0], later[0]), scalar.maximum(earlier[1], later[1])

    def finish(self, state, count):
        return state[1] - state[0]

    def expected(self, x):
        return x.max(-1).values - x.min(-1).values


class Product(graph_ops.Reducer):
    commutative = True

    def identity(self, dtype):
        return 1

    def combine(self, earlier, later):
        return earlier * later

    def expected(self, x):
        return x.prod(-1)


class Mixed(graph_ops.Reducer):
    """A sum and an extreme, with a parameter in each."""

    def __init__(self, p):
        self.p = p

    def identity(self, dtype):
        return 0.0, -math.inf

    def map(self, x):
        return abs(x), self.p * x

    def combine(self, earlier, later):
        return earlier[0] + later[0], scalar.maximum(earlier[1], later[1])

    def finish(self, state, count):
        return state[1] * state[0] / count + 2**self.p

    def expected(self, x, p):
        return (p * x).max(-1, keepdim=True).values * x.abs().mean(-1, keepdim=True) + 2**p


class Tempered(graph_ops.Reducer):
    """Log-sum-exp that cannot overflow, with its parameter inside `combine`."""

    commutative = True

    def __init__(self, p):
        self.p = p

    def identity(self, dtype):
        return -math.inf

    def combine(self, earlier, later):
        high, low = scalar.maximum(earlier, later), scalar.minimum(earlier, later)
        return scalar.where(low == -math.inf, high, high + scalar.log1p(scalar.exp((low - high) * self.p)) / self.p)

    def expected(self, x, p):
        return (x * p).logsumexp(-1, keepdim=True) / p


class Decay(graph_ops.Reducer):
    """It does not commute."""

    def __init__(self, p):
        self.p = p

    def identity(self, dtype):
        return 0.0, 1.0

    def map(self, x):
        return x, 1 / self.p

    def combine(self, earlier, later):
        return earlier[0] * later[1] + later[0], earlier[1] * later[1]

    def finish(self, state, count):
        return state[0]

    def expected(self, x, p):
        return (x / p ** torch.arange(x.shape[-1]).flip(0)).sum(-1, keepdim=True)


class Welford(graph_ops.Reducer):
    commutative = True

    def identity(self, dtype):
        return 0, 0, 0

    def map(self, x):
        return 1, x, 0

    def combine(self, earlier, later):
        (m, a, s), (n, b, t) = earlier, later
        share = n / scalar.maximum(m + n, 1)
        return m + n, a + (b - a) * share, s + t + (b - a) ** 2 * m * share

    def finish(self, state, count):
        return scalar.sqrt(state[2] / count + 1)

    def expected(self, x):
        return (x.var(-1, correction=0) + 1).sqrt()


class StableLogSumExp(graph_ops.Reducer):
    """The state is the running maximum, and the sum of exponentials relative to it."""

    commutative = True

    def identity(self, dtype):
        return -math.inf, 0

    def map(self, x):
        return x, 1

    def combine(self, earlier, later):
        peak = scalar.maximum(earlier[0], later[0])
        a, b = scalar.exp(earlier[0] - peak), scalar.exp(later[0] - peak)
        return peak, *(own * a + other * b for own, other in zip(earlier[1:], later[1:], strict=True))

    def finish(self, state, count):
        return state[0] + scalar.log(state[1])

    def expected(self, x):
        return x.logsumexp(-1)


class StableSoftPool(StableLogSumExp):
    def identity(self, dtype):
        return -math.inf, 0, 0

    def map(self, x):
        return x, x, 1

    def finish(self, state, count):
        return state[1] / state[2]

    def expected(self, x):
        return (x * x.softmax(-1)).sum(-1)


class TopThreeMean(graph_ops.Reducer):
    commutative = True

    def identity(self, dtype):
        return (-math.inf,) * 3

    def map(self, x):
        return x, -math.inf, -math.inf

    def combine(self, earlier, later):
        (a, b, c), (x, y, z), high, low = earlier, later, scalar.maximum, scalar.minimum
        return high(a, x), high(low(a, x), high(b, y)), high(high(low(a, y), low(b, x)), high(c, z))

    def finish(self, state, count):
        return (state[0] + state[1] + state[2]) / 3

    def expected(self, x):
        return x.topk(3).values.mean(-1)


class MaskedMean(TwoSums):
    def map(self, x, mask):
        return x * mask, mask

    def finish(self, state, count):
        return state[0] / scalar.maximum(state[1], 1e-6)

    def expected(self, x, mask):
        return (x * mask).sum(-1) / mask.sum(-1).clamp(min=1e-6)


class LocalImportance(TwoSums):
    def map(self, x, logit):
        return x * scalar.exp(logit), scalar.exp(logit)

    def finish(self, state, count):
        return state[0] / state[1]

    def expected(self, x, logit):
        return (x * logit.softmax(-1)).sum(-1)


class Ssim(graph_ops.Reducer):
    """Structural similarity, for weights that add up to 1 and values from 0 to 1."""

    def identity(self, dtype):
        return (0,) * 4

    def map(self, x, y, weight):
        return weight * x, weight * y, weight * (x * x + y * y), weight * (x * y)

    def combine(self, earlier, later):
        return tuple(a + b for a, b in zip(earlier, later, strict=True))

    def finish(self, state, count):
        x, y, squares, product = state
        means, both = x * x + y * y, x * y
        return (2 * both + 1e-4) * (2 * (product - both) + 9e-4) / ((means + 1e-4) * (squares - means + 9e-4))


REDUCERS = (GeM, SoftPool, LogSumExp, Variance, Range, Product, Mixed, Tempered, Decay, Welford)


def window_by_window(reducer, x, rows, columns):
    """`rows` and `columns` give each output's slice."""
    parameters = [reducer.p.reshape(-1, 1)] if hasattr(reducer, "p") else []
    windows = (x[..., row, column].flatten(-2) for row in rows for column in columns)
    results = [reducer.expected(window, *parameters).reshape(x.shape[:-2]) for window in windows]
    return torch.stack(results, -1).unflatten(-1, (len(rows), len(columns)))
