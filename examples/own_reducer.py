"""Log-sum-exp pooling, a smooth maximum, defined once and compiled like the built-in operators."""

import math

import numpy as np

import graph_ops
from graph_ops import scalar


class LogSumExp(graph_ops.Reducer):
    commutative = True

    def identity(self, dtype):
        return -math.inf

    def combine(self, earlier, later):
        high, low = scalar.maximum(earlier, later), scalar.minimum(earlier, later)
        return scalar.where(low == -math.inf, high, high + scalar.log1p(scalar.exp(low - high)))


if __name__ == "__main__":
    x = 100 * np.random.default_rng(0).standard_normal((1, 3, 32, 32), np.float32)
    y = graph_ops.pool(x, LogSumExp(), kernel_size=(4, 4))
    blocks = x.reshape(1, 3, 8, 4, 8, 4)
    np.testing.assert_allclose(y, np.logaddexp.reduce(np.logaddexp.reduce(blocks, 5), 3), rtol=1e-5)
    print("log-sum-exp pooling matches NumPy:", y.shape)
