"""The features that an engine is tested on, each with what ONNX's text has to say about it.

A feature's cases exercise that feature and no disputed point but its own, so that a wrong answer
in a settled feature is a breach of the text.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graph_ops.testing import disputes, reference
from graph_ops.testing.cases import Case

WINDOWED = ("MaxPool", "AveragePool", "LpPool")
GLOBAL = ("GlobalMaxPool", "GlobalAveragePool", "GlobalLpPool")
_SAME = ("SAME_UPPER", "SAME_LOWER")


@dataclass(frozen=True)
class OnnxFeature:
    name: str
    needs: frozenset[str] = frozenset()  # traits that every case has
    op_types: tuple[str, ...] = WINDOWED[:2]
    choices: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)  # attribute -> its values
    dispute: str = ""  # why the text does not settle it
    settled: disputes.Check = Case.difference  # checks the part of a result that the dispute does not touch
    allows: frozenset[str] = frozenset()  # traits that a case may also have
    dtypes: tuple[str, ...] = ("float32",)
    ranks: tuple[int, ...] = (1, 2, 3)
    outputs: int = 1
    opset: int = 22
    scale: str = ""  # what is large in every case: "batch", "channels", "width", "kernel" or "sum"

    def admits(self, case: Case) -> bool:
        try:
            found = traits(case)
        except (ValueError, IndexError):  # no window fits, or an index is out of range
            return False
        return self.needs <= found <= self.needs | self.allows and case.inputs[0].ndim - 2 >= min(self.ranks)


def traits(case: Case) -> set[str]:
    x, attributes = case.inputs[0], case.attributes
    expected = case.expected() if case.op_type not in (*WINDOWED, *GLOBAL) or np.any(x == -np.inf) else [x]
    found = {
        "empty": x.size == 0,
        "nan": np.any(x != x),
        "all -inf": "Max" in case.op_type and np.any(expected[0] == -np.inf),
    }
    if case.op_type in WINDOWED:
        sizes, kernel, rank = x.shape[2:], attributes["kernel_shape"], x.ndim - 2
        strides, dilations = (attributes.get(name, [1] * rank) for name in ("strides", "dilations"))
        axes, pads = reference.node_axes(case.op_type, attributes, sizes), attributes.get("pads", [0] * 2 * rank)
        extents = [(k - 1) * d + 1 for k, d in zip(kernel, dilations, strict=True)]
        same, counts = attributes.get("auto_pad") in _SAME, [len(axis.positions) for axis in axes]
        undropped = [-(-(sizes[a] + sum(pads[a::rank]) - extents[a]) // strides[a]) + 1 for a in range(rank)]
        unread = max(sizes[a] - (counts[a] - 1) * strides[a] - extents[a] for a in range(rank))
        found |= {
            "dilation": any(extent > k for extent, k in zip(extents, kernel, strict=True)),
            "overhang": any(min(axis.padded_counts) < k for axis, k in zip(axes, kernel, strict=True)),
            "dropped": attributes.get("ceil_mode") and not same and undropped != counts,
            "padding only": any(not taps for axis in axes for taps in axis.positions),
            "large pad": any(pad >= kernel[n % rank] for n, pad in enumerate(pads)),
            "negative pad": same and unread > 0,
            "negative pad on both sides": same and unread > 1,
            "ties": case.outputs > 1 and len(np.unique(x)) < x.size,
        }
        found["all -inf"] = found["all -inf"] and not found["padding only"]
    return {name for name, present in found.items() if present}


def _feature(name: str, needs: str = "", allows: str = "", **settings: Any) -> OnnxFeature:
    needed, allowed = (frozenset(filter(None, text.split(", "))) for text in (needs, allows))
    return OnnxFeature(name, needed, allows=allowed, **settings)


_CEIL, _COUNTED, _MAX, _AVERAGE = {"ceil_mode": (1,)}, {"count_include_pad": (1,)}, ("MaxPool",), ("AveragePool",)
_SAMPLED = {"spatial_scale": (1.0, 0.5, 0.25), "sampling_ratio": (0, 0, 1, 2, 3)}
_ALIGNED = _SAMPLED | {"coordinate_transformation_mode": ("half_pixel", "output_half_pixel")}
_NORMALISED = {"alpha": (1e-4, 0.5, 2.0), "beta": (0.75, 0.5, 1.0, 0.3), "bias": (1.0, 2.0)}
FEATURES = (
    _feature("windows"),
    _feature("dilation", "dilation"),
    _feature("ceil mode", "overhang", "dropped", choices=_CEIL),
    _feature("dropped window", "dropped", "overhang", choices=_CEIL),
    _feature("SAME", choices={"auto_pad": _SAME}),
    _feature("SAME with dilation", "dilation", choices={"auto_pad": _SAME}),
    _feature("divisor", allows="dilation", op_types=_AVERAGE, choices=_COUNTED),
    _feature("indices", allows="dilation", op_types=_MAX, outputs=2),
    _feature("infinity", "all -inf", op_types=("MaxPool", "GlobalMaxPool")),
    _feature("half precision", dtypes=("float16",)),
    _feature("bfloat16", dtypes=("bfloat16",)),
    _feature("double precision", dtypes=("float64",), op_types=(*WINDOWED, *GLOBAL[:2]), ranks=(2, 1)),
    _feature("8-bit", op_types=_MAX, dtypes=("int8", "uint8")),
    _feature("Lp", allows="dilation", op_types=("LpPool",), choices={"p": (1, 2, 3)}),
    _feature("global", op_types=GLOBAL),
    _feature("unpool", op_types=("MaxUnpool",)),
    _feature("RoiAlign", op_types=("RoiAlign",), ranks=(2,), choices=_ALIGNED, opset=16),
    _feature("RoiAlign before opset 16", op_types=("RoiAlign",), ranks=(2,), choices=_SAMPLED, opset=10),
    _feature("RoiAlign maximum", op_types=("RoiAlign",), ranks=(2,), choices=_ALIGNED | {"mode": ("max",)}, opset=16),
    _feature("LRN", op_types=("LRN",), ranks=(2,), choices=_NORMALISED | {"size": (1, 3, 5, 9)}),
    _feature("LRN of any size and rank", op_types=("LRN",), choices=_NORMALISED | {"size": (2, 4, 3, 6)}),
    _feature("four axes", ranks=(4,)),
    _feature("large batches", op_types=(*WINDOWED[:2], *GLOBAL[:2]), scale="batch"),
    _feature("many channels", op_types=WINDOWED, ranks=(2,), scale="channels"),
    _feature("many channels, global", op_types=GLOBAL[:2], ranks=(2,), scale="channels"),
    _feature("wide rows", scale="width"),
    _feature("large kernels", ranks=(2, 1), op_types=WINDOWED, scale="kernel"),
    _feature("long sums", op_types=GLOBAL[1:2], dtypes=("float32", "float16"), scale="sum"),
    _feature(
        "NaN", "nan", dispute="the text does not mention NaN; we propagate it", settled=disputes.windows_without_nan
    ),
    _feature(
        "index ties",
        "ties",
        op_types=_MAX,
        outputs=2,
        dispute="the text names no winner; we keep the first",
        settled=disputes.indices_of_any_maximum,
    ),
    _feature(
        "storage order",
        op_types=_MAX,
        outputs=2,
        choices={"storage_order": (1,)},
        ranks=(2, 3),
        dispute="the text may also mean N and C; we reverse the spatial axes",
        settled=disputes.values_but_not_indices,
    ),
    _feature(
        "SAME with a long stride",
        "negative pad, negative pad on both sides",
        choices={"auto_pad": _SAME},
        dispute="the text's padding is negative; we clamp it to zero",
        settled=disputes.windows_at_any_shift,
    ),
    _feature(
        "divisor in ceil mode",
        "overhang",
        "dropped",
        op_types=_AVERAGE,
        choices=_CEIL | _COUNTED,
        dispute="the text is unclear; we do not count taps beyond the padding",
        settled=disputes.windows_without_overhang,
    ),
    _feature(
        "VALID in ceil mode",
        "overhang",
        choices={**_CEIL, "auto_pad": ("VALID",)},
        dispute="the text ignores ceil_mode and shape inference does not; we apply it",
        settled=disputes.all_but_the_last_window,
    ),
    _feature(
        "ceil mode before opset 22",
        "dropped",
        "overhang",
        choices=_CEIL,
        opset=19,
        dispute="the text keeps a window that runtimes drop; we drop it",
        settled=disputes.all_but_the_last_window,
    ),
    _feature(
        "windows of padding",
        "padding only",
        "large pad, dilation",
        dispute="the text is silent; we give -inf or 0",
        settled=disputes.windows_with_a_real_tap,
    ),
    _feature(
        "empty batch", "empty", dispute="the text is silent; we give an empty result", settled=disputes.any_empty_result
    ),
    _feature(
        "RoI",
        op_types=("MaxRoiPool",),
        ranks=(2,),
        opset=21,
        dispute="the text gives no rule for bins; we use Caffe's",
        settled=disputes.elements_of_the_right_plane,
    ),
)
BY_NAME = {feature.name: feature for feature in FEATURES}
