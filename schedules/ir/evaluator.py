"""Evaluates a definition's scalar expressions as IR, on scalars or on vectors of any width."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from hidet.ir import dtypes, expr
from hidet.ir.dtypes import promote_type
from hidet.ir.type import DataType, data_type

from .builder import Builder, Vector, c_type, carrier, is_half, value_type
from .expressions import Expr, State, UnsupportedError, call, called

_COMPARISONS = (expr.LessThan, expr.LessEqual, expr.Equal, expr.NotEqual)
_DIVISIONS = {expr.Div: "divide", expr.Mod: "remainder_of"}
_EXACT_FUNCTIONS = {"abs": "absolute", "most": "maximum", "least": "minimum"}
_EXACT_FUNCTIONS |= {
    name + form: name + form for name in ("maximum", "minimum") for form in ("", "_unless_nan", "_of_screened")
}
_EXACT_FUNCTIONS |= {name: name for name in ("floor_divide", "multiply_add", "multiply_q15")}
FLOAT_FUNCTIONS = (
    "sqrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf", "floor", "ceil", "round", "trunc", "sin",
    "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "pow", "atan2", "fmod",
)  # fmt: skip


def dtype_of(value: Expr) -> DataType:
    if isinstance(value.type, Vector):
        return dtypes.boolean if value.type.is_mask else value.type.dtype
    return value.type


def lanes_of(value: Expr) -> int:
    return value.type.lanes if isinstance(value.type, Vector) else 1


def common_type(values: Sequence[Expr]) -> DataType:
    """Literals take the type of the other operand, so that 0.1 keeps its precision in float64."""
    variables = [dtype_of(value) for value in values if not isinstance(value, expr.Constant)]
    literals = [value.type for value in values if isinstance(value, expr.Constant)]
    if not any(dtype.is_float() for dtype in variables):
        variables += [dtype for dtype in literals if dtype.is_float() or not variables]
        if any(isinstance(v, expr.Constant) and not -(2**31) <= v.value < 2**31 for v in values):
            variables = [dtypes.int64 if dtype == dtypes.int32 else dtype for dtype in variables]
    result = variables[0]
    for dtype in variables[1:]:
        result = promote_type(result, dtype)
    return result


class Evaluator:
    """Emits one statement per expression node. A binding may be a function, called on first use."""

    def __init__(self, builder: Builder, lanes: int, bindings: Mapping[Expr, Any]) -> None:
        self.builder, self.lanes = builder, lanes
        self.values: dict[Expr, Any] = dict(bindings)

    def results(self, formulas: Sequence[Expr], types: Sequence[DataType]) -> State:
        return tuple(self.cast(self(formula), carrier(dtype)) for formula, dtype in zip(formulas, types, strict=True))

    def __call__(self, node: Expr) -> Expr:
        if node not in self.values:
            self.values[node] = self.visit(node)
        elif not isinstance(self.values[node], expr.Expr | tuple):
            self.values[node] = self.values[node]()
        return self.values[node]

    def visit(self, node: Expr) -> Expr:
        if called(node) in ("unguarded", "rounded_mean"):
            return self(node.args[0])
        if called(node) == "repaired":
            return self(node.args[1])
        if called(node) == "weighed":
            value, weight = map(self, node.args)
            is_zero = self.binary(expr.Equal, weight, expr.convert(0))
            return self.select(is_zero, expr.convert(0), self.binary(expr.Multiply, value, weight))
        if isinstance(node, expr.Constant | expr.Var):
            return node
        if isinstance(node, expr.Cast):
            return self.cast(self(node.expr), node.target_type)
        if isinstance(node, expr.IfThenElse):
            return self.select(self(node.cond), self(node.then_expr), self(node.else_expr))
        if isinstance(node, expr.LogicalAnd | expr.LogicalOr):
            return self._logical(type(node), self(node.a), self(node.b))
        if isinstance(node, expr.BinaryExpr):
            return self.binary(type(node), self(node.a), self(node.b))
        if isinstance(node, expr.UnaryExpr):
            operand = self(node.a)
            operand = self.cast(operand, dtypes.boolean if isinstance(node, expr.LogicalNot) else dtype_of(operand))
            kind = expr.BitwiseNot if isinstance(node, expr.LogicalNot) and self.lanes > 1 else type(node)
            return self.builder.var("t", operand.type, kind(operand))
        if called(node) == "divide_to_even":
            return self._quotient(*node.args)
        if isinstance(node, expr.Call):
            return self._function(node.func_var.name, [self(arg) for arg in node.args])
        raise UnsupportedError(f"a {type(node).__name__} cannot be lowered")

    def cast(self, value: Expr, dtype: DataType) -> Expr:
        """`value` as `dtype`, at this evaluator's width. Half types are rounded but stay in float32."""
        source, target = dtype_of(value), value_type(dtype, self.lanes)
        if is_half(dtype):
            return self.builder.var("t", target, call(f"round_{c_type(dtype)}", self.cast(value, dtypes.float32)))
        if source == dtype and lanes_of(value) == self.lanes:
            return value
        if dtype == dtypes.boolean:
            number = self.cast(value, dtypes.int32 if source == dtypes.boolean else source)
            return self.binary(expr.NotEqual, number, expr.convert(0))
        if isinstance(value, expr.Constant) and (dtype.is_float() or math.isfinite(value.value)):
            value = expr.Constant(float(value) if dtype.is_float() else int(value), dtype)
            if self.lanes == 1:
                return value
        if self.lanes == 1:
            # Processors disagree on a float that does not fit an integer, and `convert` makes them agree.
            truncates = source.is_float() and not dtype.is_float()
            converted = call(f"convert<{c_type(dtype)}>", value) if truncates else expr.Cast(value, dtype)
            return self.builder.var("t", target, converted)
        if lanes_of(value) == 1:
            return self.builder.var("t", target, call(f"splat<{target.cpp_name}>", value))
        if source == dtypes.boolean:
            return self.select(value, self.cast(expr.convert(1), dtype), self.cast(expr.convert(0), dtype))
        return self.builder.var("t", target, call(f"convert<{target.cpp_name}>", value))

    def _mask_type(self, dtype: DataType) -> Any:
        return dtypes.boolean if self.lanes == 1 else Vector(data_type(f"int{dtype.nbits}"), self.lanes, True)

    def _mask_as(self, mask: Expr, mask_type: Any) -> Expr:
        mask = self.cast(mask, dtypes.boolean)
        if self.lanes == 1 or mask.type.dtype == mask_type.dtype:
            return mask
        return self.builder.var("mask", mask_type, call(f"convert<{mask_type.cpp_name}>", mask))

    def binary(self, kind: Any, a: Expr, b: Expr) -> Expr:
        dtype = common_type([a, b])
        dtype = dtypes.int32 if dtype == dtypes.boolean else dtype
        result_type = self._mask_type(dtype) if kind in _COMPARISONS else value_type(dtype, self.lanes)
        if kind is expr.Mod and dtype.is_float():
            return self._function("fmod", [a, b])
        # x86 traps on an integer divisor of 0 or -1, even in a lane that nothing reads.
        may_trap = kind in _DIVISIONS and not dtype.is_float() and not (isinstance(b, expr.Constant) and b.value > 0)
        operands = self.cast(a, dtype), self.cast(b, dtype)
        return self.builder.var("t", result_type, call(_DIVISIONS[kind], *operands) if may_trap else kind(*operands))

    def _logical(self, kind: Any, a: Expr, b: Expr) -> Expr:
        a = self.cast(a, dtypes.boolean)
        bitwise = expr.BitwiseAnd if kind is expr.LogicalAnd else expr.BitwiseOr
        return self.builder.var("t", a.type, bitwise(a, self._mask_as(b, a.type)))

    def select(self, mask: Expr, a: Expr, b: Expr) -> Expr:
        dtype = common_type([a, b])
        if dtype == dtypes.boolean:
            return self.cast(self.select(mask, self.cast(a, dtypes.int32), self.cast(b, dtypes.int32)), dtype)
        chosen = call("pick", self._mask_as(mask, self._mask_type(dtype)), self.cast(a, dtype), self.cast(b, dtype))
        return self.builder.var("t", value_type(dtype, self.lanes), chosen)

    def _quotient(self, total: Expr, usual: Expr, *count: Expr) -> Expr:
        """Unsigned division, rounded half to even.

        The divisor is `count` if that is given, or else the constant `usual`.
        """
        dtype = dtype_of(self(total))
        helper = f"divide_{'to_even' if count else 'by_constant'}<{int(usual)}, {c_type(dtype)}>"
        operands = [self.cast(self(operand), dtype) for operand in (total, *count)]
        return self.builder.var("t", value_type(dtype, self.lanes), call(helper, *operands))

    def _function(self, name: str, args: list[Expr]) -> Expr:
        dtype = common_type(args)
        if name in FLOAT_FUNCTIONS:
            helper, dtype = f"math_{name}", dtype if dtype.is_float() else dtypes.float32
        elif name in _EXACT_FUNCTIONS:
            helper = _EXACT_FUNCTIONS[name]
        else:
            raise UnsupportedError(f"the function {name!r} cannot be lowered")
        result = call(helper, *(self.cast(arg, dtype) for arg in args))
        return self.builder.var("t", value_type(dtype, self.lanes), result)
