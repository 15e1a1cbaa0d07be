"""Our pooling between hidet's own operators, traced and optimised as one graph."""

import hidet
import numpy as np

import graph_ops

x = hidet.symbol([1, 2, 6, 6], device="cpu")
y = graph_ops.max_pool2d(x * 2.0, kernel_size=3, stride=2, padding="same") + 1.0
graph = hidet.graph.optimize(hidet.trace_from(y, [x]))

values = np.arange(72, dtype=np.float32).reshape(1, 2, 6, 6)
result = graph(hidet.asarray(values)).numpy()
np.testing.assert_array_equal(result, 2 * values[:, :, [2, 4, 5]][..., [2, 4, 5]] + 1)
print("hidet graph with graph_ops pooling:", result.shape)
