"""Tells fusion which ONNX nodes are elementwise, and gives their terms."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Iterable

import numpy as np

from graph_ops.definitions.dtypes import ALL, FLOATS, Array, float_info, limits
from graph_ops.definitions.terms import Term, number_of
from graph_ops.frontends.onnx.graph import Graph, argument, attribute, to_array
from graph_ops.graph.dataflow import Node
from graph_ops.graph.operators import PoolOperator
from graph_ops.graph.steps import OperatorStep

_UNARY = {
    "Neg": "neg",
    "Abs": "abs",
    "Sqrt": "sqrt",
    "Exp": "exp",
    "Log": "log",
    "Reciprocal": "div",
    "Not": "logical_not",
    "Cast": "cast",
    "Identity": "cast",
    "Relu": "max",
}
_BINARY = {
    "Add": "add", "Sub": "sub", "Mul": "mul", "Div": "div", "Pow": "pow",
    "And": "logical_and", "Or": "logical_or", "Xor": "ne",
    "Equal": "eq", "Less": "lt", "LessOrEqual": "le", "Greater": "lt", "GreaterOrEqual": "le",
}  # fmt: skip
_OPERATORS = _UNARY | _BINARY | {"Where": "where", "Max": "max", "Min": "min"}  # their names in our own table
_ARITY = dict.fromkeys(_UNARY, (1, 1)) | dict.fromkeys(_BINARY, (2, 2))
_ARITY |= {"Where": (3, 3), "Clip": (1, 3), "Max": (1, 8), "Min": (1, 8), "QuantizeLinear": (2, 3)}
_ATTRIBUTES = {"Cast": {"to", "saturate", "round_mode"}, "Clip": {"min", "max"}}
_ONLY_ON_FLOATS = ("Div", "Sqrt", "Exp", "Log", "Pow", "Reciprocal")
_LARGEST_INSPECTED_CONSTANT = 1 << 24
_QUANTISED = ("int8", "uint8", "int16", "uint16")
_ROUNDS_TO_EVEN = 1.5 * 2**23  # adding this to a float32 rounds it to a whole number


class Elementwise:
    """`pools` are those that have been recognised, whose results' shapes inference may not know."""

    def __init__(self, graph: Graph, pools: Iterable[tuple[OperatorStep, PoolOperator]] = ()) -> None:
        self.graph = graph
        self._same_size = {
            step.outputs[0]: step.inputs[0]
            for step, pool in pools
            if pool.axes and all(a.keeps_size for a in pool.axes)
        }
        self._shapes: dict[str, Hashable] = {}
        self._uniform: dict[str, Array | None] = {}
        self._first_pooled: dict[Hashable, str] = {}
        for node in graph.nodes:
            if (model := self._shaped_like(node)) is not None:
                self._shapes[node.outputs[0]] = self.shape(model)

    def shape(self, name: str) -> Hashable:
        """A key that is equal for values that are sure to have the same shape, even if that shape is unknown."""
        if name in self._shapes:
            return self._shapes[name]
        shape = self.graph.info(name).shape
        return shape if shape is not None and None not in shape else name

    def size_labels(self, name: str, rank: int) -> tuple[Hashable, ...]:
        key = self.shape(name)
        return key if isinstance(key, tuple) and len(key) == rank else tuple((key, axis) for axis in range(rank))

    def is_single(self, name: str) -> bool:
        """Whether the value is one constant number, which broadcasts without changing a pooled tensor's shape."""
        sizes = self.graph.info(name).sizes()
        return name in self.graph.constants and sizes is not None and math.prod(sizes) == 1 and len(sizes) <= 2

    def _filled_like(self, node: Node | None) -> str | None:
        """If the node is an exporter's form of `zeros_like(x)` or `full_like(x)`, the name of x."""
        if node is None or not (
            node.op == "ConstantOfShape" or (node.op == "Expand" and self.is_single(argument(node, 0)))
        ):
            return None
        shape = self.graph.produced_by(argument(node, node.op == "Expand"), "Shape")
        whole = shape is not None and not attribute(shape, "start") and attribute(shape, "end") is None
        return argument(shape, 0) if shape is not None and whole else None

    def _tensors(self, node: Node) -> list[str]:
        ranks = [self.graph.info(name).rank or 0 for name in node.inputs if name not in self.graph.constants]

        def is_number(name: str) -> bool:
            sizes = self.graph.info(name).sizes() if name in self.graph.constants else None
            return sizes is not None and math.prod(sizes) == 1 and len(sizes) <= max([2, *ranks])

        return [name for name in node.inputs if not is_number(name)]

    def _shaped_like(self, node: Node) -> str | None:
        operator = self.graph.operators.get(node)
        if node.outputs and node.outputs[0] in self._same_size:
            return self._same_size[node.outputs[0]]
        if isinstance(operator, PoolOperator) and operator.keeps_size:
            return node.inputs[0]
        if isinstance(operator, PoolOperator):  # the same window of the same shape
            return self._first_pooled.setdefault((operator.axes, self.shape(node.inputs[0])), node.outputs[0])
        tensors = self._tensors(node) if node.op in (*_ARITY, "DequantizeLinear") else []
        return tensors[0] if len({self.shape(name) for name in tensors}) == 1 else self._filled_like(node)

    def uniform(self, name: str) -> Term | None:
        """A constant term, if every element of the value is one number."""
        if name not in self._uniform:
            node, sizes, value = self.graph.producers.get(name), self.graph.info(name).sizes(), None
            if node is not None and self._filled_like(node):
                fill = attribute(node, "value")
                value = (
                    self.graph.constant(argument(node, 0))
                    if node.op == "Expand"
                    else to_array(fill)
                    if fill
                    else np.zeros(1, "float32")
                )
            elif sizes is not None and 0 < math.prod(sizes) <= _LARGEST_INSPECTED_CONSTANT:
                value = self.graph.constant(name)
            same = value is not None and value.size and value.tobytes() == value.ravel()[:1].tobytes() * value.size
            self._uniform[name] = value.ravel()[:1] if value is not None and same and value.dtype.name in ALL else None
        number = self._uniform[name]
        if number is None:
            return None
        return Term.constant(float(number[0]) if number.dtype.name in FLOATS else int(number[0]), number.dtype.name)

    def concatenation_axis(self, node: Node) -> int | None:
        axis = attribute(node, "axis") if node.op == "Concat" else None
        return axis if isinstance(axis, int) else None

    def _scale_and_zero(self, node: Node, stored: str, real: str) -> tuple[float, int] | None:
        """The scale and zero point, if one pair serves the whole tensor and the arithmetic is float32."""
        graph = self.graph
        scale = graph.constant(argument(node, 1))
        zero = graph.constant(argument(node, 2)) if argument(node, 2) else np.zeros((), int)
        if scale is None or zero is None or {scale.size, zero.size} != {1} or scale.dtype != np.float32:
            return None
        is_plain = (
            not attribute(node, "block_size") and not attribute(node, "precision") and 1e-30 < scale.item() < 1e30
        )
        has_types = graph.info(stored).dtype in _QUANTISED and graph.info(real).dtype == "float32"
        return (scale.item(), int(zero.item())) if is_plain and has_types else None

    def is_decoding(self, node: Node) -> bool:
        return node.op == "DequantizeLinear" and bool(self._scale_and_zero(node, argument(node, 0), node.outputs[0]))

    def _decoded(self, node: Node, value: Term) -> Term:
        scale, zero = self._scale_and_zero(node, node.inputs[0], node.outputs[0]) or (1, 0)
        centred = Term("sub", "float32", (value.cast("float32"), Term.constant(float(zero), "float32")))
        return Term("mul", "float32", (centred, Term.constant(scale, "float32")))

    def _quantised(self, node: Node, value: Term) -> Term:
        (scale, zero), dtype = (
            self._scale_and_zero(node, node.outputs[0], node.inputs[0]) or (1, 0),
            self.graph.info(node.outputs[0]).dtype,
        )
        low, high = limits(str(dtype))
        for op, number in (
            ("div", scale),
            ("max", low - zero),
            ("min", high - zero),
            ("add", _ROUNDS_TO_EVEN),
            ("sub", _ROUNDS_TO_EVEN - zero),
        ):
            value = Term(op, "float32", (value, Term.constant(float(number), "float32")))
        return value.cast("int32").cast(str(dtype))

    def _ends_a_quantised_pool(self, node: Node) -> bool:
        """Whether this QuantizeLinear follows a dequantised average.

        Any other may meet NaN, or belong to a node that ONNX Runtime runs on integers.
        """
        pool = self.graph.produced_by(node.inputs[0], "AveragePool", "GlobalAveragePool", "ReduceMean")
        before = pool and self.graph.produced_by(pool.inputs[0], "DequantizeLinear")
        return bool(before and self.is_decoding(before) and self._scale_and_zero(node, node.outputs[0], node.inputs[0]))

    def is_fusible(self, node: Node) -> bool:
        return self.is_elementwise(node) and node.outputs[0] in self._shapes

    def is_elementwise(self, node: Node) -> bool:
        """Whether the node has a `term`, however its operands broadcast."""
        fewest, most = _ARITY.get(node.op, (1, 0))
        if not fewest <= len(node.inputs) <= most or len(node.outputs) != 1:
            return False
        if node.op == "QuantizeLinear":
            return self._ends_a_quantised_pool(node)
        dtypes = [self.graph.info(name).dtype for name in (*node.inputs, *node.outputs)]
        if any(dtype not in ALL for dtype in dtypes) or {a.name for a in node.origin.attribute} - _ATTRIBUTES.get(
            node.op, set()
        ):
            return False
        if node.op == "Cast":  # a float outside the integer's range gives different results on each target
            return dtypes[0] not in FLOATS or dtypes[1] in (*FLOATS, "bool")
        same_types = len(set(dtypes[node.op == "Where" : -1])) == 1
        return same_types and (node.op not in _ONLY_ON_FLOATS or dtypes[0] in FLOATS)

    def term(self, node: Node, term_of: Callable[[str], Term]) -> Term:
        dtype = str(self.graph.info(node.outputs[0]).dtype)

        def operand(name: str) -> Term:
            return self.uniform(name) or term_of(name)

        if node.op == "QuantizeLinear":
            return self._quantised(node, operand(node.inputs[0]))
        if node.op == "DequantizeLinear":
            return self._decoded(node, operand(node.inputs[0]))
        if node.op == "Clip":
            result = operand(argument(node, 0))
            for op, name, number, sign in (("max", "min", 1, -1), ("min", "max", 2, 1)):
                if argument(node, number):
                    result = Term(op, dtype, (result, operand(argument(node, number))))
                elif dtype in FLOATS:  # a bound that is left out is the largest finite value, not infinity
                    largest = float(
                        float_info("float32" if self.graph.opset < 11 and dtype == "float64" else dtype).max
                    )
                    result = Term(op, dtype, (result, Term.constant(attribute(node, name, sign * largest), dtype)))
            return result
        op, args = _OPERATORS[node.op], tuple(map(operand, node.inputs))
        if node.op in ("Max", "Min", "Identity"):
            return functools.reduce(lambda a, b: Term(op, dtype, (a, b)), args)
        if node.op == "Reciprocal":
            return Term(op, dtype, (Term.constant(1.0, dtype), *args))
        if node.op == "Pow" and args[1].op == "constant" and number_of(args[1]) in (2, 3):  # as ONNX Runtime does
            return functools.reduce(lambda a, b: Term("mul", dtype, (a, b)), args[:1] * int(number_of(args[1])))
        if node.op == "Relu":
            return Term(op, dtype, (*args, Term.constant(0)))
        return Term(op, dtype, args[::-1] if node.op.startswith("Greater") else args)
