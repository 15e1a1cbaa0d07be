"""The call that each row of `benchmarks/timings` was timed on. Inputs are allocated and never touched."""

import ast
import dataclasses
import re
import sys
from pathlib import Path

import numpy as np
import torch
from cuda_layers import benchmark_layers, network_layers

import graph_ops

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
import user_reducers

_DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16}


def _unpooled(x, **extras):
    return graph_ops.max_unpool2d(*graph_ops.max_pool2d(x, 2, return_indices=True, **extras), 2, **extras)


def _calling(function, *arguments, **options):
    return lambda x, **extras: function(x, *arguments, **options, **extras)


# The layers that `cuda_layers.Layer` cannot describe, by the start of their names.
_OTHER_LAYERS = {
    "adaptive avg 112 to 75": _calling(graph_ops.adaptive_avg_pool2d, 75),
    "adaptive avg 112 to 9": _calling(graph_ops.adaptive_avg_pool2d, 9),
    "adaptive max 112 to 7": _calling(graph_ops.adaptive_max_pool2d, 7),
    "avg 31x31/1": _calling(graph_ops.avg_pool2d, 31, 1, 15),
    "GeM 3x3/2": _calling(graph_ops.pool, user_reducers.GeM(torch.tensor(3.0, requires_grad=True)), 3, 2, 1),
    "GeM global": _calling(graph_ops.pool, user_reducers.GeM(torch.tensor(3.0, requires_grad=True)), output_size=1),
    "lp 3x3/2": _calling(graph_ops.lp_pool2d, 2, 3, 2),
    "max 13x13/1": _calling(graph_ops.max_pool2d, 13, 1, 6),
    "max 5x5/1": _calling(graph_ops.max_pool2d, 5, 1, 2),
    "pool and unpool": _unpooled,
    "SoftPool 2x2": _calling(graph_ops.pool, user_reducers.SoftPool(), 2),
    "SoftPool 3x3/2": _calling(graph_ops.pool, user_reducers.SoftPool(), 3, 2, 1),
}


def _on_an_empty_input(forward, shape, dtype, is_channels_last, trains):
    """A function of the keywords to add, such as `target`."""

    def call(**extras):
        x = torch.empty([shape[0], *shape[2:], shape[1]] if is_channels_last else shape, dtype=dtype)
        y = forward(x := (x.movedim(-1, 1) if is_channels_last else x).requires_grad_(trains), **extras)
        return torch.autograd.grad(y, x, y.detach()) if trains else y

    return call


def call_of_layer(layer):
    moves = layer.channels_last and len(layer.size) == 1  # PyTorch has no such memory format

    def forward(x, **extras):
        return layer.call(graph_ops, channels_last=moves, **extras)(x.mT if moves else x)

    return _on_an_empty_input(forward, layer.shape, getattr(torch, layer.dtype), layer.channels_last, layer.trains)


def layer_call(name, shape):
    """A name ends with any "training", and then any "CL f16" or "CL bf16" for channels-last halves."""
    shape, half = [*map(int, shape.split("x"))], name.partition(", CL ")[2]
    for layer in (layer for layer in (*benchmark_layers(), *network_layers()) if layer.name == name):
        return call_of_layer(dataclasses.replace(layer, shape=shape))
    forward = _OTHER_LAYERS[name.partition(",")[0]]
    return _on_an_empty_input(forward, shape, _DTYPES.get(half, torch.float32), bool(half), "training" in name)


def _window(kind, side, rank):
    offsets = np.arange(side) - side // 2
    if kind == "gaussian":
        weights = np.exp(-0.5 * (offsets / (side // 2 / 4 + 0.3)) ** 2)
        return {"weights": (np.float32(weights / weights.sum()),) * rank}
    if kind == "weights":
        return {"weights": np.random.default_rng(0).standard_normal([side] * rank, np.float32)}
    distances = sum(each**2 for each in np.ix_(*[offsets] * rank))
    return {"footprint": distances <= (side // 2) ** 2} if kind == "disk" else {"size": side}


def filter_call(name):
    """The name has one of these forms:

    max disk 15 of uint8 4320x7680x3
    mean blocks (2, 2, 1) of uint8[4320, 7680, 3]
    (2000, 4000) float16 median box 101 {axes: (1,), mode: constant}
    """
    if found := re.fullmatch(r"(\w+) blocks (\(.*\)) of (\w+)(\[.*\])", name):
        x = np.empty(ast.literal_eval(found[4]), found[3])
        return lambda **extras: graph_ops.coarsen(x, found[1], ast.literal_eval(found[2]), **extras)
    if found := re.fullmatch(r"(\w+) (\w+) (\d+) of (\w+) (\S+)", name):
        (how, kind, side, dtype), shape = found.groups()[:4], [*map(int, found[5].split("x"))]
        options = {"axes": range(len(shape) - (shape[-1] == 3)), "mode": "nearest"}
    else:
        shape, dtype, how, kind, side, rest = re.fullmatch(r"(\(.*?\)) (\w+) (\w+) (\w+) (\d+) (\{.*\})", name).groups()
        shape, options = ast.literal_eval(shape), ast.literal_eval(re.sub(r"\b([a-z]+)\b", r"'\1'", rest))
    x, options["axes"] = np.empty(shape, dtype), tuple(options["axes"])
    options |= _window(kind, int(side), len(options["axes"]))
    return lambda **extras: graph_ops.rolling((x, x) if how == "corr" else x, how, **options, **extras)
