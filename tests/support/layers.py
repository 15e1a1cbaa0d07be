"""Layers chosen to reach each rule and pass, with their inputs and reference results."""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
from helpers import awkward_array, random_array

from graph_ops.definitions.gradients.backward import backward_of
from graph_ops.definitions.problems import problem_of
from graph_ops.definitions.requests import Gradient, Reduction, Request
from graph_ops.definitions.windows import into_bins, layer_window
from graph_ops.frontends.layer_arguments import PoolArguments
from graph_ops.testing import reference


def indexed_problem(name, sizes, shapes, dtypes, scale=None):
    """Of "unpool", "take" or "roi_max", into planes of these sizes."""
    return problem_of(Request(layer_window([*map(into_bins, sizes)]), Reduction(name, argument=scale)), shapes, dtypes)


@dataclass
class Layer:
    kind: str
    shape: tuple
    size: tuple
    stride: int | tuple | None = 1  # None: adaptive
    padding: int = 0
    dilation: int = 1
    dtype: str = "float32"
    channels_last: bool = False

    def request(self, shape):
        name = {"avg": "avg_pool", "argmax": "max"}.get(self.kind, self.kind)
        window = (self.size, self.stride is None, self.stride, self.padding, self.dilation)
        arguments = PoolArguments(name, len(self.size), self.channels_last, *window, indices="arg" in self.kind)
        return arguments.request([SimpleNamespace(shape=shape)])

    def problem(self, shape, dtype):
        return problem_of(self.request(shape), [shape], [dtype])

    def gradient_problem(self, shape, dtype):
        (kernel,) = backward_of(self.request(shape)._replace(gradient=Gradient((True,))), shape, [dtype]).kernels
        return kernel.problem

    @property
    def looseness(self):
        """Extremes are exact."""
        return int(self.kind == "avg")

    def make(self):
        """The problem, its input, and its expected outputs."""
        x = (random_array if self.kind == "avg" else awkward_array)(self.shape, self.dtype)
        strides = np.broadcast_to(self.stride, len(self.size))
        axes = [
            reference.adaptive(n, k) if s is None else reference.sliding(n, k, s, self.dilation, (self.padding,) * 2)
            for n, k, s in zip(self.shape[2:], self.size, strides, strict=True)
        ]
        expected = (
            [reference.average(x, axes)]
            if self.kind == "avg"
            else reference.extreme(x, axes)[: 1 + (self.kind == "argmax")]
        )
        x, *expected = (
            np.ascontiguousarray(np.moveaxis(a, 1, -1)) if self.channels_last else a for a in (x, *expected)
        )
        return self.problem(x.shape, self.dtype), x, expected


LAYERS = {
    "stride 2": Layer("max", (2, 3, 20, 40), (3, 3), 2, 1),
    "stride 2, halves": Layer("max", (2, 3, 20, 48), (3, 3), 2, 1, dtype="float16"),
    "stride 3, indices": Layer("argmax", (1, 5, 11, 52), (3, 3), 3),
    "stride 4, bytes": Layer("max", (2, 2, 301), (4,), 4, dtype="uint8"),
    "stride 11": Layer("avg", (1, 2, 25, 130), (11, 11), 11),
    "small planes": Layer("avg", (3, 23, 7, 7), (3, 3), 1, 1),
    "planes in lanes": Layer("max", (1, 17, 10, 6), (13, 13), 1, 6),
    "ragged rows": Layer("avg", (1, 2, 33, 64), (4, 4), 1, 1, dtype="bfloat16"),
    "long row": Layer("avg", (1, 2, 9000), (8,), 1, 4, 3),
    "volume": Layer("max", (1, 2, 9, 10, 24), (3, 3, 3), 2, 1, dtype="float64"),
    "scan in registers": Layer("max", (1, 3, 19, 19), (13, 13), 1, 6),
    "scan in memory": Layer("avg", (1, 1, 60, 45), (18, 18), 1, 8),
    "wide volume": Layer("max", (1, 1, 12, 40, 20), (5, 5, 5), 1, 2),
    "wide, channels last": Layer("argmax", (1, 11, 14, 15), (6, 6), 1, 2, channels_last=True),
    "channels last": Layer("avg", (2, 20, 9, 10), (3, 3), 2, 1, channels_last=True),
    "global": Layer("avg", (3, 7, 7, 7), (1, 1), None),
    "global, large": Layer("argmax", (1, 2, 70000), (1,), None),
    "global, channels last": Layer("avg", (2, 37, 30, 20), (1, 1), None, channels_last=True),
    "long sums, channels last": Layer("avg", (1, 37, 90, 45), (2, 1), None, channels_last=True),
    "long sums, scanned": Layer("avg", (1, 1, 90, 45), (40, 3), 1, 1),
    "long axis": Layer("avg", (1, 2, 2100), (1100,), 1, 70),
    "long axis, channels last": Layer("argmax", (1, 5, 300), (70,), 1, 80, channels_last=True),
    "dilated, strided far": Layer("max", (1, 2, 30, 100), (3, 3), 5, 1, 2),
    "wide, strided": Layer("avg", (1, 2, 70, 90), (23, 31), (3, 2), 9),
    "stride 7": Layer("max", (1, 2, 20, 230), (3, 9), 7, 1, dtype="uint8"),
    "wide, stride 20": Layer("avg", (1, 2, 900), (101,), 20, 50),
    "colour": Layer("max", (1, 3, 20, 70), (5, 7), 1, 2, dtype="uint8", channels_last=True),
    "colour, stride 2": Layer("avg", (2, 3, 9, 61), (3, 3), 2, 1, channels_last=True),
    "seven channels, stride 3": Layer("argmax", (1, 7, 9, 40), (2, 4), 3, 1, channels_last=True),
    "bins": Layer("avg", (1, 3, 30, 41), (3, 6), None),
    "small bins, large plane": Layer("avg", (1, 1, 100, 130), (45, 64), None),
    "more bins than inputs": Layer("avg", (1, 3, 5, 9), (7, 20), None),
}
