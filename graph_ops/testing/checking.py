"""A model's reference outputs, and how far from them a right engine may be.

That depends on the model: a sum may cancel, and a rounding may move a value across a quantisation step. So it is
measured, by running the reference again with each inexact node nudged, and seeing how far each output moves.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx

from graph_ops.testing import reference
from graph_ops.testing.comparison import RELATIVE_ERROR, difference, rounding_bound
from graph_ops.testing.interpreter import Interpreter, is_pool, pooling_attributes

_NUDGED_PAIRS = 3  # each nudge is tried in both directions, so that a threshold shows from either side
_MARGIN = 8  # the tolerance is this multiple of the largest movement seen, which may be small by chance
_STEPPED_SHARE = 0.25
_EXACT = {
    "Abs", "And", "ArgMax", "ArgMin", "Cast", "Ceil", "Clip", "Concat", "Constant", "ConstantOfShape", "DepthToSpace",
    "DequantizeLinear", "Equal", "Expand", "Flatten", "Floor", "Gather", "GatherElements", "GatherND", "Greater",
    "GreaterOrEqual", "Identity", "IsInf", "IsNaN", "Less", "LessOrEqual", "Max", "Min", "Neg", "NonZero", "Not",
    "Or", "Pad", "ReduceMax", "ReduceMin", "Relu", "Reshape", "Round", "ScatterElements", "ScatterND", "Shape",
    "Sign", "Size", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "TopK", "Transpose", "Unsqueeze", "Where",
    "Xor",
}  # fmt: skip
_Run = Callable[[Mapping[str, Any]], list[Any]]


def _is_data(value: Any) -> bool:
    """Whether the value is a real tensor, and not one of the few numbers that shapes are computed from."""
    return isinstance(value, np.ndarray) and value.ndim > 1


class _Rounding:
    def __init__(self, seed: int, sign: int) -> None:
        self._random, self._sign = np.random.default_rng(seed), sign

    def _nudged(self, value: Any, bound: Any = None) -> Any:
        if not _is_data(value) or value.dtype.name not in RELATIVE_ERROR:
            return value
        noise = self._sign * self._random.choice([-1, 1], value.shape) * self._random.uniform(0.5, 1, value.shape)
        bound = np.nan_to_num(rounding_bound(value) if bound is None else bound, posinf=0) * (
            value != 0 if bound is None else 1
        )
        return (value.astype(np.float64) + noise * bound).astype(value.dtype)

    def __call__(self, node: onnx.NodeProto, run: _Run, inputs: dict[str, Any]) -> list[Any]:
        if is_pool(node):
            results = run(inputs)
            bound = reference.error_bound(node.op_type, pooling_attributes(node), *(inputs[n] for n in node.input if n))
            return [self._nudged(results[0], bound / _MARGIN), *results[1:]] if np.any(bound) else results
        if node.op_type in _EXACT or "Quantize" in node.op_type:
            return run(inputs)
        return list(map(self._nudged, run({name: self._nudged(value) for name, value in inputs.items()})))


class _Steps:
    """Engines fuse quantised nodes into integer kernels, which round some values to the next step."""

    def __init__(self) -> None:
        self._random = np.random.default_rng(0)

    def _stepped(self, value: Any) -> Any:
        if not _is_data(value) or value.dtype.kind not in "iu" or not value.size:
            return value
        chosen, limits = self._random.random(value.shape) < _STEPPED_SHARE, np.iinfo(value.dtype)
        chosen.flat[[value.argmin(), value.argmax()]] = True
        up = (value == limits.min) | ((value < limits.max) & (self._random.random(value.shape) < 0.5))
        return (value + chosen * np.where(up, 1, -1)).astype(value.dtype)

    def __call__(self, node: onnx.NodeProto, run: _Run, inputs: dict[str, Any]) -> list[Any]:
        rounds = node.op_type.startswith(("QLinear", "QGemm", "QuantizeLinear", "DynamicQuantizeLinear"))
        return list(map(self._stepped, run(inputs))) if rounds else run(inputs)


@np.errstate(all="ignore")
def _movement(moved: Any, value: Any) -> Any:
    if isinstance(value, list):
        return max((np.max(_movement(a, b), initial=0) for a, b in zip(moved, value, strict=False)), default=0)
    if not isinstance(value, np.ndarray) or value.dtype.kind in "OU" or np.shape(moved) != value.shape:
        return 0
    return np.nan_to_num(abs(moved.astype(np.float64) - value.astype(np.float64)), posinf=0)


def _tolerance(value: Any, rtol: float, atol: float) -> Any:
    if isinstance(value, list):
        return [_tolerance(item, rtol, atol) for item in value]
    is_number = isinstance(value, np.ndarray) and value.dtype.kind not in "OU"
    return atol + rtol * np.nan_to_num(abs(value.astype(np.float64)), posinf=0) if is_number else 0


class Expectation:
    """With `rtol` or `atol`, each element may be off by `atol + rtol * abs(expected)`, and nothing is measured."""

    def __init__(
        self, model: onnx.ModelProto, inputs: Mapping[str, Any], rtol: float | None = None, atol: float | None = None
    ) -> None:
        interpreter = Interpreter(model)
        self.outputs = interpreter.run(inputs)
        if rtol is not None or atol is not None:
            self.allowed = [_tolerance(value, rtol or 0, atol or 0) for value in self.outputs]
            return
        self.allowed = [
            2 * np.max(m, initial=0) for m in map(_movement, interpreter.run(inputs, _Steps()), self.outputs)
        ]
        for nudge in (_Rounding(seed, sign) for seed in range(_NUDGED_PAIRS) for sign in (1, -1)):
            movements = map(_movement, interpreter.run(inputs, nudge), self.outputs)
            self.allowed = [np.maximum(a, _MARGIN * m) for a, m in zip(self.allowed, movements, strict=True)]

    def difference(self, actual: list[Any]) -> str | None:
        return difference(actual, self.outputs, self.allowed)
