"""The host's time for a warm launch, on the tests' mock driver, beside PyTorch's whole call on a tiny CPU tensor.

The mock returns at once, so a real driver's own time comes on top, for us as for any library.
"""

import ctypes
import sys
import timeit
from pathlib import Path

import numpy as np
import torch
from cuda_layers import Layer
from tabulate import tabulate

import graph_ops
from graph_ops.runtime.cuda import gpu
from graph_ops.runtime.plan import shared_plan
from graph_ops.runtime.targets import resolve_target

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
import mock_driver

CALLS, ROUNDS, LAYERS = 2000, 30, 40


class Bare(torch.autograd.Function):
    """The least that a layer written in Python can do: each way, one allocation and one foreign call."""

    foreign = ctypes.CDLL(None).labs

    @staticmethod
    def forward(ctx, x):
        y = torch.empty_like(x)
        Bare.foreign(ctypes.c_int64(x.data_ptr()), ctypes.c_int64(y.data_ptr()))
        return y

    @staticmethod
    def backward(ctx, gradient):
        return Bare.forward(ctx, gradient)


def chained(layer, x):
    def step():
        y = x
        for _ in range(LAYERS):
            y = layer(y)
        torch.autograd.grad(y, x, x)

    return step


def table(calls, number, each):
    rounds = [[timeit.timeit(call, number=number) for call in calls.values()] for _ in range(ROUNDS)]
    medians = np.median(rounds, axis=0) / number / each * 1e6
    return tabulate(
        zip(calls, medians, medians / medians[0], strict=True), ["call", "µs", "of the first"], "github", ".2f"
    )


def with_gradients(tiny):
    layers = {
        "A bare autograd.Function, forward and backward": Bare.apply,
        "PyTorch's max_pool2d": lambda x: torch.nn.functional.max_pool2d(x, 3, 1, 1),
        "Our max_pool2d": lambda x: graph_ops.max_pool2d(x, 3, 1, 1),
        "Our avg_pool2d": lambda x: graph_ops.avg_pool2d(x, 3, 1, 1),
    }
    print(table({name: chained(layer, tiny.clone().requires_grad_()) for name, layer in layers.items()}, 20, LAYERS))


def launches(tiny):
    mock_driver.install().listen(False)
    memory = np.empty(64)
    layers = Layer("", "max", (8, 64, 112, 112), (3, 3), 2, 1), Layer("", "avg", (1, 3, 1080, 1920), (1, 1))
    stem, mean = (shared_plan(layer.problems()[0], resolve_target("cuda", 0)) for layer in layers)
    addresses, workspace = [memory.ctypes.data] * 2, (memory, memory.ctypes.data)
    calls = {
        "PyTorch's whole call, on a tiny CPU tensor": lambda: torch.nn.functional.max_pool2d(tiny, 3, 2, 1),
        "Our warm launch": lambda: stem.launch(addresses, gpu.LEGACY_STREAM, None),
        "The same with two kernels and a workspace": lambda: mean.launch(
            addresses, gpu.LEGACY_STREAM, lambda _: workspace
        ),
        "Our whole call, on the tiny CPU tensor": lambda: graph_ops.max_pool2d(tiny, 3, 2, 1),
    }
    with gpu.queue(0):  # as PyTorch leaves a thread
        print(table(calls, CALLS, 1))


if __name__ == "__main__":
    torch.set_num_threads(1)
    with_gradients(torch.rand(1, 1, 4, 4))  # first, since autograd would look for GPUs through the mock
    print()
    launches(torch.rand(1, 1, 4, 4))
