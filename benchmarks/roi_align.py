"""RoIAlign beside torchvision on a CPU, and its CUDA kernel by the model. It needs no GPU."""

from functools import partial

import torch
import torchvision
from exported_blocks import random_boxes
from kernel_counts import CARD, counts_of
from tabulate import tabulate

import graph_ops
from graph_ops.bench.timing import time_interleaved

# The feature map, its stride, the boxes, the bins on a side, and the samples on a bin's side.
CASES = {
    "box head": ((2, 256, 100, 136), 8, 512, 7, 2),
    "mask head": ((2, 256, 100, 136), 8, 128, 14, 2),
    "finest level": ((1, 256, 200, 272), 4, 1000, 7, 2),
    "C4, adaptive samples": ((1, 1024, 50, 68), 16, 64, 14, -1),
    "small": ((1, 32, 28, 28), 16, 8, 7, 2),
}


def row(name, shape, stride, count, bins, samples):
    x = torch.randn(shape, requires_grad=True)
    boxes, gradient = (
        random_boxes(count, shape[2] * stride, shape[3] * stride, shape[0]),
        torch.randn(count, shape[1], bins, bins),
    )
    options, functions = (
        (bins, 1 / stride, samples, True),
        {"ours": graph_ops.roi_align, "theirs": torchvision.ops.roi_align},
    )

    def trained(function):
        return torch.autograd.grad(function(x, boxes, *options), x, gradient)[0]

    torch.testing.assert_close(*map(trained, functions.values()), rtol=1e-3, atol=1e-3)
    forward = time_interleaved({key: partial(each, x.detach(), boxes, *options) for key, each in functions.items()}, 5)
    both = time_interleaved({key: partial(trained, each) for key, each in functions.items()}, 5)
    call = partial(graph_ops.roi_align, x.detach().numpy(), boxes.numpy(), *options)
    counts = counts_of(call, lambda workspaces: {1: boxes.numpy().ravel()})
    leads = [each["theirs"] / each["ours"] for each in (forward, both)]
    return [
        name,
        both["ours"] * 1e3,
        *leads,
        counts.modelled(),
        counts.modelled() / (counts.memory_bytes / CARD.memory_bandwidth),
    ]


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(2)
    headers = [
        "case",
        "with gradient (ms)",
        "lead, forward",
        "lead, with gradient",
        "H100, modelled (µs)",
        "over memory time",
    ]
    print(tabulate([row(name, *case) for name, case in CASES.items()], headers, "github", floatfmt=".1f"))
