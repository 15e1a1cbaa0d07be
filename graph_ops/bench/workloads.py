"""The built-in benchmark layers, and each as a call to our functions or to PyTorch's."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from graph_ops.bench.filters import FilterWorkload
from graph_ops.bench.images import ImageWorkload, peers_for
from graph_ops.bench.ranks import RankWorkload
from graph_ops.definitions.dtypes import Array, numpy_dtype
from graph_ops.testing import reference


@dataclass(frozen=True)
class Workload:
    name: str
    group: str
    op: str  # ONNX's name, AdaptiveAveragePool or BlurPool
    shape: Sequence[int]
    attrs: dict[str, Any]
    dtype: str = "float32"
    channels_last: bool = False
    backward: bool = False  # whether the backward pass is timed as well

    @property
    def rank(self) -> int:
        return len(self.shape) - 2

    @property
    def is_on_tensors(self) -> bool:
        """Whether it is timed as a PyTorch program would run it, beside PyTorch alone."""
        return self.group == "training" or self.backward

    def inputs(self) -> list[Array]:
        random = np.random.default_rng(0)
        x = random.standard_normal(self.shape, np.float32).astype(numpy_dtype(self.dtype))
        if self.op != "MaxUnpool":
            return [x]
        sizes = [
            (n - 1) * s + k
            for n, s, k in zip(x.shape[2:], self.attrs["strides"], self.attrs["kernel_shape"], strict=True)
        ]
        large = random.standard_normal((*x.shape[:2], *sizes), np.float32)
        return list(reference.extreme(large, reference.node_axes("MaxPool", self.attrs, sizes)))

    def expected(self, inputs: Sequence[Array]) -> Array:
        x = inputs[0]
        if self.op == "AdaptiveAveragePool":
            return reference.average(x, list(map(reference.adaptive, x.shape[2:], self.attrs["output_size"])))
        return reference.run_node(self.op, self.attrs, self.onnx_inputs(inputs))[0]

    def onnx_inputs(self, inputs: Sequence[Array]) -> Sequence[Array]:
        """ONNX counts unpooling indices from the start of the tensor, not of the plane."""
        if self.op != "MaxUnpool":
            return inputs
        plane = inputs[0][0, 0].size * int(np.prod(self.attrs["strides"]))
        return [
            inputs[0],
            inputs[1] + plane * np.arange(np.prod(self.shape[:2])).reshape(*self.shape[:2], *[1] * self.rank),
        ]

    def call(self, library: Any, **extras: Any) -> Callable[..., Any]:
        """`library` is graph_ops or torch.nn.functional, which take the same arguments."""
        attrs, rank = self.attrs, self.rank
        if self.op == "BlurPool":
            return (
                library.nn.BlurPool2d() if hasattr(library, "nn") else _blur_pool_by_convolution(library, self.shape[1])
            )
        kernel, stride = tuple(attrs.get("kernel_shape", ())), tuple(attrs.get("strides", [1] * rank))
        padding, ceil_mode = tuple(attrs.get("pads", [0] * rank)[:rank]), bool(attrs.get("ceil_mode"))
        name, arguments = {
            "MaxPool": ("max_pool", (kernel, stride, padding, tuple(attrs.get("dilations", [1] * rank)), ceil_mode)),
            "AveragePool": ("avg_pool", (kernel, stride, padding, ceil_mode, bool(attrs.get("count_include_pad")))),
            "GlobalAveragePool": ("adaptive_avg_pool", (1,)),
            "AdaptiveAveragePool": ("adaptive_avg_pool", (tuple(attrs.get("output_size", ())),)),
            "LpPool": ("lp_pool", (attrs.get("p"), kernel, stride)),
            "MaxUnpool": ("max_unpool", (kernel, stride)),
        }[self.op]
        function = getattr(library, f"{name}{rank}d")
        return lambda *inputs: function(*inputs, *arguments, **extras)

    def onnx_form(self) -> tuple[str, dict[str, Any]] | None:
        """None if no ONNX node computes it."""
        if self.op != "AdaptiveAveragePool":
            return self.op, self.attrs
        bins, remainders = zip(*map(divmod, self.shape[2:], self.attrs["output_size"]), strict=True)
        if max(self.attrs["output_size"]) == 1:
            return "GlobalAveragePool", {}
        return None if any(remainders) else ("AveragePool", {"kernel_shape": bins, "strides": bins})

    def array_peers(self, x: Array, threads: int) -> dict[str, Callable[[], Any]]:
        """OpenCV and bottleneck, for a window of stride 1 that is centred or has no padding."""
        attrs, kernel = self.attrs, self.attrs.get("kernel_shape", [])
        pads = attrs.get("pads", [0] * 2 * self.rank)
        if self.op not in ("MaxPool", "AveragePool") or {*attrs.get("strides", ()), *attrs.get("dilations", ())} - {1}:
            return {}
        how = "max" if self.op == "MaxPool" else "mean"
        like = partial(ImageWorkload, self.name, self.group, how, self.shape, self.dtype, [1, 1, *kernel])
        if not any(pads):
            centred, trailing = (
                (
                    ...,
                    *(
                        slice(k // 2 + (k - 1) // 2 * late, n - (k - 1) // 2 * (1 - late))
                        for k, n in zip(kernel, x.shape[2:], strict=True)
                    ),
                )
                for late in (0, 1)
            )
            found = (
                peers_for(like("constant"), x, threads, ["opencv"]),
                peers_for(like("trailing"), x, threads, ["bottleneck"]),
            )
            return {
                name: partial(_cropped, call, crop)
                for calls, crop in zip(found, (centred, trailing), strict=True)
                for name, call in calls.items()
            }
        is_centred = pads == [k // 2 for k in kernel] * 2 and all(k % 2 for k in kernel)
        is_alike = is_centred and (how == "max" or attrs.get("count_include_pad"))
        return peers_for(like("constant"), x, threads, ["opencv"]) if is_alike else {}


def _blur_pool_by_convolution(functional: Any, channels: int) -> Callable[[Any], Any]:
    """As timm computes it."""
    import torch

    line = torch.tensor([0.25, 0.5, 0.25])
    weights = functools.cache(lambda dtype: line.outer(line).repeat(channels, 1, 1, 1).to(dtype))
    return lambda x: functional.conv2d(
        functional.pad(x, [1] * 4, "reflect"), weights(x.dtype), stride=2, groups=channels
    )


def _cropped(call: Callable[[], Any], crop: Any) -> Any:
    return call()[crop]


def _entries(groups: Sequence[str]) -> list[dict[str, Any]]:
    entries = json.loads(Path(__file__).with_name("workloads.json").read_text())
    return [entry for entry in entries if entry["group"] in groups]


def workloads(*groups: str) -> list[Workload]:
    return [Workload(**entry) for entry in _entries(groups) if "op" in entry]


def image_workloads(*groups: str) -> list[ImageWorkload]:
    return [ImageWorkload(**entry) for entry in _entries(groups) if "size" in entry]


def filter_workloads(*groups: str) -> list[FilterWorkload]:
    return [
        (RankWorkload if entry["group"] == "ranks" else FilterWorkload)(**entry)
        for entry in _entries(groups)
        if "window" in entry
    ]
