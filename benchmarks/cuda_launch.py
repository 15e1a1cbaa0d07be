"""The host's time for a warm launch, on the tests' mock driver, beside PyTorch's whole call on a tiny CPU tensor.

The mock returns at once, so a real driver's own time comes on top, for us as for any library.
"""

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

CALLS, ROUNDS = 2000, 30


def main():
    mock_driver.install().listen(False)
    torch.set_num_threads(1)
    tiny, memory = torch.rand(1, 1, 4, 4), np.empty(64)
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
        rounds = [[timeit.timeit(call, number=CALLS) / CALLS * 1e6 for call in calls.values()] for _ in range(ROUNDS)]
    medians = np.median(rounds, axis=0)
    print(
        tabulate(
            zip(calls, medians, medians / medians[0], strict=True), ["call", "µs", "of PyTorch's"], "github", ".1f"
        )
    )


if __name__ == "__main__":
    main()
