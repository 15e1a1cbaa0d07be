"""Forward plus backward through a user's reducers, beside the best composition of PyTorch's operators."""

import argparse
import re
import statistics
import sys
import timeit
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import torch
from tabulate import tabulate
from torch.nn import functional
from tqdm import tqdm

import graph_ops
from graph_ops.bench.suites import copy_of
from graph_ops.bench.timing import settle, time_interleaved

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
import user_reducers as own

THREADS = 2
P = torch.tensor(3.0, requires_grad=True)
# Each reducer, and the same by a window's mean of `taps` elements, where that is possible.
REDUCERS = {
    "GeM": (own.GeM(P), lambda x, mean, taps: mean(x.clamp(min=1e-6).pow(P)).pow(1 / P)),
    "SoftPool": (own.SoftPool(), lambda x, mean, taps: mean(x * (weights := x.exp())) / mean(weights)),
    "log-sum-exp": (own.LogSumExp(), lambda x, mean, taps: (mean(x.exp()) * taps).log()),
    "variance": (own.Variance(), lambda x, mean, taps: mean(x * x) - mean(x).square()),
    "masked mean": (own.MaskedMean(), lambda x, mask, mean, taps: mean(x * mask) / mean(mask).clamp(min=1e-6 / taps)),
    "local importance": (own.LocalImportance(), lambda x, logit, mean, taps: mean(x * (w := logit.exp())) / mean(w)),
    "stable SoftPool": (own.StableSoftPool(), None),
    "stable log-sum-exp": (own.StableLogSumExp(), None),
    "top-3 mean": (own.TopThreeMean(), None),
}
LAYERS = {"3x3, stride 2": (8, 64, 56, 56), "global": (32, 512, 14, 14)}
GAUSSIAN = graph_ops.gaussian(1.5, 3.5)


def trained(forward, inputs, parameters):
    y = forward(*inputs)
    return torch.autograd.grad(y, [x for x in (*inputs, *parameters) if x.requires_grad], y.detach())


def compare(ours, composed, inputs, parameters=()):
    """The first composition is also compiled. The copy moves what forward and backward must read and write."""
    torch.compiler.reset()
    forwards = [ours, *composed, torch.compile(composed[0])]
    calls = dict(enumerate(partial(trained, forward, inputs, parameters) for forward in forwards))
    for call in calls.values():
        torch.testing.assert_close(call(), calls[1](), rtol=1e-3, atol=1e-4)
    settle(calls[0])
    moved = sum(x.nbytes * (2 + x.requires_grad) for x in inputs) + 2 * ours(*inputs).nbytes
    seconds = time_interleaved(calls | {"copy": copy_of(moved, THREADS)}, 5).values()
    ours, *eager, compiled, copy = (each * 1e3 for each in seconds)
    return [ours, min(eager), compiled, copy, min(*eager, compiled) / ours]


def layer_row(name, layer):
    (reducer, composed), inputs = REDUCERS[name], [torch.randn(shape := LAYERS[layer], requires_grad=True)]
    inputs += [torch.rand(shape[0], 1, *shape[2:]).round()] * (name == "masked mean")
    inputs += [torch.randn(shape, requires_grad=True)] * (name == "local importance")
    parameters, is_global = [P] * (name == "GeM"), layer == "global"
    window = {"output_size": 1} if is_global else {"kernel_size": 3, "stride": 2}
    mean = partial(torch.mean, dim=(2, 3), keepdim=True) if is_global else partial(functional.avg_pool2d, **window)

    def by_taps(taps_of, *inputs):
        taps = [*map(taps_of, inputs)]
        return reducer.expected(*taps, *parameters).reshape(taps[0].shape[:4])

    def unfolded(x):
        return x.flatten(2)[:, :, None, None] if is_global else x.unfold(2, 3, 2).unfold(3, 3, 2).flatten(-2)

    def sliced(x):
        return torch.stack([x[..., r : r + 53 : 2, c : c + 53 : 2] for r in range(3) for c in range(3)], -1)

    forwards = [partial(composed, mean=mean, taps=196 if is_global else 9)] if composed else []
    forwards += [partial(by_taps, sliced)] * (not is_global and not composed) + [partial(by_taps, unfolded)]
    return compare(lambda *inputs: graph_ops.pool(inputs, reducer, **window), forwards, inputs, parameters)


def ssim_by(blur, x, y):
    return own.Ssim().finish([blur(each) for each in (x, y, x * x + y * y, x * y)], None)


def ssim_row():
    line, inputs = (
        torch.tensor(GAUSSIAN).float(),
        [torch.rand(4, 3, 256, 256, requires_grad=True), torch.rand(4, 3, 256, 256)],
    )

    def blur(x):
        down = functional.conv2d(x, line.view(-1, 1).expand(3, 1, -1, 1), groups=3)
        return functional.conv2d(down, line.expand(3, 1, 1, -1), groups=3)

    ours = partial(graph_ops.pool, reducer=own.Ssim(), stride=1, weights=(line, line))
    return compare(lambda *inputs: ours(inputs), [partial(ssim_by, blur)], inputs)


def ssim_of_frames():
    cv2.setNumThreads(THREADS)
    x, y = np.random.default_rng(0).random((2, 1080, 1920), np.float32)
    calls = {
        "ours": partial(graph_ops.rolling, (x, y), own.Ssim(), weights=(GAUSSIAN, GAUSSIAN), mode="mirror"),
        "OpenCV": partial(ssim_by, partial(cv2.GaussianBlur, ksize=(11, 11), sigmaX=1.5), x, y),
    }
    np.testing.assert_allclose(*(call() for call in calls.values()), atol=1e-4)
    settle(calls["ours"])
    ours, theirs = time_interleaved(calls).values()
    return f"SSIM of two 1080p frames: {ours * 1e3:.1f} ms, {theirs / ours:.1f}x as fast as on OpenCV's filters"


def warm_calls():
    x, p = torch.rand(1, 2, 4, 4), P.detach()
    calls = {
        "avg_pool2d": lambda: graph_ops.avg_pool2d(x, 2),
        "SoftPool": lambda: graph_ops.pool(x, REDUCERS["SoftPool"][0], (2, 2)),
        "a new GeM": lambda: graph_ops.pool(x, own.GeM(p), (2, 2)),
    }
    rounds = [[timeit.timeit(call, number=1000) * 1e3 for call in calls.values()] for _ in range(21)]
    return ", ".join(f"{name} {statistics.median(times):.1f}" for name, *times in zip(calls, *rounds, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the rows that match this regular expression")
    only, jobs = parser.parse_args().only, {("SSIM", "11x11 Gaussian"): ssim_row}
    torch.set_num_threads(THREADS)
    jobs = {(name, layer): partial(layer_row, name, layer) for layer in LAYERS for name in REDUCERS} | jobs
    chosen = [names for names in jobs if re.search(only, " ".join(names))]
    rows = [[*names, *jobs[names]()] for names in tqdm(chosen, leave=False, disable=None)]
    headers = ["reducer", "window", "ours (ms)", "PyTorch", "torch.compile", "copy", "lead"]
    print(tabulate(rows, headers, "github", ".2f"))
    leads = [row[-1] for row in rows]
    print(f"Geometric mean {statistics.geometric_mean(leads):.2f}, worst {min(leads):.2f}")
    print(f"{ssim_of_frames()}\nWarm calls, µs: {warm_calls()}")


if __name__ == "__main__":
    main()
