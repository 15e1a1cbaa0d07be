"""One converter for each ONNX pooling operator. Every attribute is consumed, or refused by name."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import onnx
from onnx import AttributeProto

from graph_ops.definitions.requests import Reduction
from graph_ops.definitions.windows import AxisWindow, check_range, check_rank, into_bins
from graph_ops.errors import ArgumentError, naming
from graph_ops.graph.operators import LrnOperator, Operator, PoolOperator, RoiOperator, UnpoolOperator

DOMAINS = ("", "ai.onnx")


def describe_node(node: onnx.NodeProto) -> str:
    return f"{node.op_type} node {node.name or next(iter(node.output), '')!r}"


class _Attributes:
    def __init__(self, node: onnx.NodeProto, opset: int) -> None:
        self.opset, self.unread = opset, {attribute.name: attribute for attribute in node.attribute}
        self.rank = 0
        if len(self.unread) != len(node.attribute):
            raise ArgumentError(f"an attribute is given twice in {[a.name for a in node.attribute]}")

    def take(self, name: str, kind: int, default: Any = None, since: int = 1) -> Any:
        attribute = self.unread.pop(name, None)
        if attribute is None:
            if default is None:
                raise ArgumentError(f"the attribute {name} is missing")
            return default
        if self.opset < since:
            raise ArgumentError(f"the attribute {name} needs opset {since}, and the model's is {self.opset}")
        if attribute.type != kind or attribute.ref_attr_name:
            raise ArgumentError(f"the attribute {name} must be of type {AttributeProto.AttributeType.Name(kind)}")
        return onnx.helper.get_attribute_value(attribute)

    def flag(self, name: str, since: int) -> bool:
        value = self.take(name, AttributeProto.INT, 0, since)
        if value not in (0, 1):
            raise ArgumentError(f"{name} is {value}; it must be 0 or 1")
        return bool(value)

    def choice(self, name: str, options: tuple[str, ...], since: int = 1) -> str:
        """The first option is the default."""
        value = str(self.take(name, AttributeProto.STRING, options[0].encode(), since).decode(errors="replace"))
        if value not in options:
            raise ArgumentError(f"{name} is {value!r}; it must be {' or '.join(options)}")
        return value

    def size(self, name: str, default: int | None = None, lowest: int = 1) -> int:
        check_range(name, [value := int(self.take(name, AttributeProto.INT, default))], lowest)
        return value

    def sizes(self, name: str, length: int | None, default: int | None = None, since: int = 1) -> tuple[int, ...]:
        values = self.take(name, AttributeProto.INTS, None if default is None else [default] * (length or 0), since)
        if length not in (None, len(values)):
            because = "" if default is None else f", since kernel_shape has {self.rank}"
            raise ArgumentError(f"{name} is {values}; it must have {length} values{because}")
        self.rank = self.rank or len(values)
        check_range(name, values, 1 if default is None else default)
        return tuple(values)

    def window(self, ceil_since: int, dilations_since: int) -> tuple[AxisWindow, ...]:
        kernel = self.sizes("kernel_shape", None)
        rank = len(kernel)
        check_rank(rank)
        pads, mode = (
            self.sizes("pads", 2 * rank, 0),
            self.take("auto_pad", AttributeProto.STRING, b"").decode(errors="replace"),
        )
        if mode not in ("", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
            raise ArgumentError(f"auto_pad is {mode!r}; it must be NOTSET, VALID, SAME_UPPER or SAME_LOWER")
        if mode not in ("", "NOTSET") and any(pads):
            raise ArgumentError(f"pads is {list(pads)} and auto_pad is {mode}; give only one")
        dilations, strides = self.sizes("dilations", rank, 1, dilations_since), self.sizes("strides", rank, 1)
        fit = "ceil" if self.flag("ceil_mode", ceil_since) else "floor"
        axes = map(AxisWindow, kernel, strides, dilations, pads[:rank], pads[rank:])
        return tuple(axis._replace(fit=mode.lower() if mode.startswith("SAME") else fit) for axis in axes)

    def norm(self) -> Reduction:
        p = self.take("p", AttributeProto.INT if self.opset >= 2 else AttributeProto.FLOAT, 2)
        if p == 0 or not math.isfinite(p):
            raise ArgumentError(f"p is {p}; it must be finite and not zero")
        return Reduction("norm", argument=float(p))


def _max_pool(attributes: _Attributes) -> Operator:
    numbering = "column-major" if attributes.flag("storage_order", 8) else "row-major"
    return PoolOperator(attributes.window(10, 10), Reduction("max", index_dtype="int64", index_numbering=numbering))


def _max_unpool(attributes: _Attributes) -> Operator:
    kernel = attributes.sizes("kernel_shape", None)
    rank = len(kernel)
    check_rank(rank)
    pads, strides = attributes.sizes("pads", 2 * rank, 0), attributes.sizes("strides", rank, 1)
    return UnpoolOperator(tuple(map(AxisWindow, kernel, strides, [1] * rank, pads[:rank], pads[rank:])))


def _roi_pool(attributes: _Attributes) -> Operator:
    scale = attributes.take("spatial_scale", AttributeProto.FLOAT, 1.0)
    return RoiOperator(tuple(map(into_bins, attributes.sizes("pooled_shape", 2))), Reduction("roi_max", "", scale))


def _roi_align(attributes: _Attributes) -> Operator:
    bins = tuple(into_bins(attributes.size(f"output_{side}", 1)) for side in ("height", "width"))
    name = {"avg": "roi_align", "max": "roi_align_max"}[attributes.choice("mode", ("avg", "max"))]
    mode = attributes.choice("coordinate_transformation_mode", ("half_pixel", "output_half_pixel"), 16)
    scale, samples = (
        attributes.take("spatial_scale", AttributeProto.FLOAT, 1.0),
        attributes.size("sampling_ratio", 0, 0),
    )
    is_aligned = mode == "half_pixel" and attributes.opset >= 16
    return RoiOperator(bins, Reduction(name, "", scale, samples=samples, is_aligned=is_aligned))


def _lrn(attributes: _Attributes) -> Operator:
    size, defaults = attributes.size("size"), {"alpha": 1e-4, "beta": 0.75, "bias": 1.0}
    alpha, beta, bias = (attributes.take(name, AttributeProto.FLOAT, value) for name, value in defaults.items())
    return LrnOperator(AxisWindow(size, begin=(size - 1) // 2, end=size // 2), alpha / size, beta, bias)


_CONVERTERS: dict[str, Callable[[_Attributes], Operator]] = {
    "MaxPool": _max_pool,
    "AveragePool": lambda a: PoolOperator(
        a.window(10, 19), Reduction("avg_pool", count_padding=a.flag("count_include_pad", 7))
    ),
    "LpPool": lambda a: PoolOperator(a.window(18, 18), a.norm()),
    "GlobalMaxPool": lambda a: PoolOperator((), Reduction("max")),
    "GlobalAveragePool": lambda a: PoolOperator((), Reduction("avg_pool")),
    "GlobalLpPool": lambda a: PoolOperator((), a.norm()),
    "MaxUnpool": _max_unpool,
    "MaxRoiPool": _roi_pool,
    "RoiAlign": _roi_align,
    "LRN": _lrn,
}
OPERATORS = tuple(_CONVERTERS)


def is_pooling(node: onnx.NodeProto) -> bool:
    return node.domain in DOMAINS and node.op_type in _CONVERTERS


def convolution_window(node: onnx.NodeProto, kernel: Sequence[int]) -> tuple[AxisWindow, ...]:
    """A Conv has a pool's attributes, but may leave its kernel's shape to its weights."""
    attributes = _Attributes(node, opset=1)
    attributes.unread["kernel_shape"] = onnx.helper.make_attribute("kernel_shape", list(kernel))
    return attributes.window(1, 1)


def convert(node: onnx.NodeProto, opset: int) -> Operator:
    with naming(describe_node(node)):
        fewest, most = {"MaxUnpool": (2, 3), "MaxRoiPool": (2, 2), "RoiAlign": (3, 3)}.get(node.op_type, (1, 1))
        if not fewest <= len(node.input) <= most or not all(node.input[:fewest]):
            raise ArgumentError(
                f"its inputs are {list(node.input)}; it takes {fewest}" + f" to {most}" * (most > fewest)
            )
        if not 1 <= len(node.output) <= 1 + (node.op_type == "MaxPool" and opset >= 8) or not node.output[0]:
            raise ArgumentError(f"it cannot have the outputs {list(node.output)} at opset {opset}")
        attributes = _Attributes(node, opset)
        operator = _CONVERTERS[node.op_type](attributes)
        if attributes.unread:
            raise ArgumentError(f"it has no attribute named {next(iter(attributes.unread))!r}")
    has_indices = len(node.output) > 1 and node.output[1]
    return operator.without_indices() if isinstance(operator, PoolOperator) and not has_indices else operator
