"""A new pooling in plain hidet: the range of a dilated 3x3 window, at any image size."""

import numpy as np
from hidet.ir import Task
from hidet.ir.compute import compute, reduce, tensor_input
from hidet.ir.expr import symbol_var

import graph_ops

planes, height, width = map(symbol_var, ("planes", "height", "width"))
x = tensor_input("x", "float32", [planes, height, width])


def spread(plane, row, column):
    def tap(r, c):
        return x[plane, row + 2 * r, column + 2 * c]

    return reduce([3, 3], tap, "max") - reduce([3, 3], tap, "min")


task = Task("dilated_range", [x], [compute("y", [planes, height - 4, width - 4], spread)])

cuda = graph_ops.compile_task(task, "cuda")
print(cuda.source[cuda.source.index('extern "C"') :])
print("CUDA rules:", cuda.rules)

cpu = graph_ops.compile_task(task, "cpu")
print(cpu.explain())
image = np.random.default_rng(0).random((3, 480, 640), np.float32)
windows = np.lib.stride_tricks.sliding_window_view(image, (5, 5), (1, 2))[..., ::2, ::2]
np.testing.assert_array_equal(cpu(image), np.ptp(windows, (3, 4)))
print("matches NumPy")
