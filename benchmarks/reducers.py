"""Forward plus backward through a user's reducers, beside the best composition of PyTorch's operators."""

import statistics
import sys
import timeit
from functools import partial
from pathlib import Path

import torch
from tabulate import tabulate
from torch.nn import functional
from tqdm import tqdm

import graph_ops
from graph_ops.bench.timing import settle, time_interleaved

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
from user_reducers import GeM, LogSumExp, SoftPool, Variance

P = torch.tensor(3.0, requires_grad=True)
# Each reducer, and the same by a window's mean of `taps` elements.
REDUCERS = {
    "GeM": (GeM(P), lambda x, mean, taps: mean(x.clamp(min=1e-6).pow(P)).pow(1 / P)),
    "SoftPool": (SoftPool(), lambda x, mean, taps: mean(x * (weights := x.exp())) / mean(weights)),
    "log-sum-exp": (LogSumExp(), lambda x, mean, taps: (mean(x.exp()) * taps).log()),
    "variance": (Variance(), lambda x, mean, taps: mean(x * x) - mean(x).square()),
}
LAYERS = {"3x3, stride 2": (8, 64, 56, 56), "global": (32, 512, 14, 14)}


def trained(forward, x, parameters):
    y = forward(x)
    return torch.autograd.grad(y, [x, *parameters], y.detach())


def measure(name, layer):
    (reducer, composed), x = REDUCERS[name], torch.randn(LAYERS[layer], requires_grad=True)
    parameters, is_global = [P] * (name == "GeM"), layer == "global"
    window = {"output_size": 1} if is_global else {"kernel_size": 3, "stride": 2}
    mean = partial(torch.mean, dim=(2, 3), keepdim=True) if is_global else partial(functional.avg_pool2d, **window)
    by_means = partial(composed, mean=mean, taps=196 if is_global else 9)

    def by_windows(x):
        taps = x.flatten(2)[:, :, None, None] if is_global else x.unfold(2, 3, 2).unfold(3, 3, 2).flatten(-2)
        return reducer.expected(taps, *parameters).reshape(taps.shape[:4])

    torch.compiler.reset()
    forwards = [partial(graph_ops.pool, reducer=reducer, **window), by_means, by_windows, torch.compile(by_means)]
    calls = dict(enumerate(partial(trained, forward, x, parameters) for forward in forwards))
    for call in calls.values():
        torch.testing.assert_close(call(), calls[1](), rtol=1e-3, atol=1e-4)
    settle(calls[0])
    ours, *composed_times, compiled = (seconds * 1e3 for seconds in time_interleaved(calls, 7).values())
    return [name, layer, ours, min(composed_times), compiled, min(composed_times) / ours]


def warm_calls():
    x, p = torch.rand(1, 2, 4, 4), P.detach()
    calls = {
        "avg_pool2d": lambda: graph_ops.avg_pool2d(x, 2),
        "SoftPool": lambda: graph_ops.pool(x, REDUCERS["SoftPool"][0], (2, 2)),
        "a new GeM": lambda: graph_ops.pool(x, GeM(p), (2, 2)),
    }
    rounds = [[timeit.timeit(call, number=1000) * 1e3 for call in calls.values()] for _ in range(21)]
    return ", ".join(f"{name} {statistics.median(times):.1f}" for name, *times in zip(calls, *rounds, strict=True))


if __name__ == "__main__":
    torch.set_num_threads(2)
    rows = [
        measure(*job) for job in tqdm([(n, layer) for layer in LAYERS for n in REDUCERS], leave=False, disable=None)
    ]
    print(tabulate(rows, ["reducer", "window", "ours (ms)", "PyTorch", "torch.compile", "lead"], "github", ".2f"))
    print(f"Geometric mean: {statistics.geometric_mean(row[-1] for row in rows):.2f}. Warm calls, µs: {warm_calls()}")
