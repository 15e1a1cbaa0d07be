"""Rewrites a task in plain hidet as our own compute nodes, with every type conversion written out.

Indices become int64 and carry no casts, so that the analysis can reason about them. Maxima keep NaN, and a sum of
float16 or bfloat16 values stays in float32 until it is stored.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from hidet.ir import dtypes, expr
from hidet.ir.compute import ArgReduceCompute, GridCompute, ReduceCompute, ScalarInput, TensorInput, tensor_input
from hidet.ir.dtypes import promote_type
from hidet.ir.tools import infer_type
from hidet.ir.type import DataType

from ..ir.builder import all_of, carrier, is_half, within
from ..ir.evaluator import FLOAT_FUNCTIONS
from ..ir.expressions import Expr, State, UnsupportedError, call, called, children, index_var, walk, with_children
from ..ir.integers import product
from ..ir.monoid import Monoid
from ..nodes import cast, fold, grid, select, size_symbol
from .guards import literal
from .stages import Definition

_TYPES = {"bool", "float16", "bfloat16", "float32", "float64"} | {
    f"{s}int{n}" for s in ("", "u") for n in (8, 16, 32, 64)
}
_COMPARISONS = (expr.LessThan, expr.LessEqual, expr.Equal, expr.NotEqual)
_ARITHMETIC = (expr.Add, expr.Sub, expr.Multiply, expr.Div, expr.Mod, expr.Neg)
_BITWISE = (expr.BitwiseAnd, expr.BitwiseOr, expr.BitwiseXor, expr.BitwiseNot, expr.LeftShift, expr.RightShift)
_LOGICAL = (expr.LogicalAnd, expr.LogicalOr, expr.LogicalNot)
_TESTS: dict[str, Callable[[Expr], Expr]] = {
    "isnan": lambda x: expr.NotEqual(x, x),
    "isinf": lambda x: expr.Equal(call("abs", x), expr.convert(math.inf)),
    "isfinite": lambda x: expr.LessThan(call("abs", x), expr.convert(math.inf)),
}
_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    **{name: functools.partial(call, name) for name in (*FLOAT_FUNCTIONS, "abs")},
    "max": functools.partial(call, "maximum"),
    "min": functools.partial(call, "minimum"),
    "mod": expr.Mod,
    "rsqrt": lambda x: expr.Div(expr.convert(1.0), call("sqrt", x)),
    "fma": lambda a, b, c: expr.Add(expr.Multiply(a, b), c),
}
_INDEX = None  # the type of a value made of loop variables, symbols and integers alone

Typed = tuple[Expr, DataType | None]


def _checked(dtype: Any, subject: str) -> DataType:
    if not isinstance(dtype, DataType) or dtype.name not in _TYPES:
        raise UnsupportedError(f"{subject} has the type {dtype}, which cannot be lowered")
    return dtype


def _stored(dtype: DataType) -> DataType:
    return dtypes.uint8 if dtype == dtypes.boolean else dtype


def _extreme_identity(largest: bool, dtype: DataType) -> Expr:
    lowest, highest = (-math.inf, math.inf) if dtype.is_float() else (dtype.min_value.value, dtype.max_value.value)
    return expr.Constant(lowest if largest else highest, dtype)


@functools.cache
def monoid_of(kind: str, dtype: DataType) -> Monoid:
    if kind in ("maximum", "minimum"):
        identity = _extreme_identity(kind == "maximum", dtype)
        return Monoid.of([identity], lambda a, b: [call(kind, *a, *b)], commutative=True, idempotent=True)
    identity, operation = (dtype.zero, expr.Add) if kind == "sum" else (dtype.one, expr.Multiply)
    return Monoid.of([identity], lambda a, b: [operation(*a, *b)], commutative=True)


@functools.cache
def first_extreme(largest: bool, dtype: DataType) -> Monoid:
    """The monoid of an arg_reduce, on (value, index).

    As in NumPy, the first of equal values wins, and NaN beats any number.
    """

    def beats(a: Expr, b: Expr) -> Expr:
        only_nan = expr.LogicalAnd(expr.NotEqual(a, a), expr.Equal(b, b))
        return expr.LogicalOr(expr.LessThan(b, a) if largest else expr.LessThan(a, b), only_nan)

    def combine(earlier: State, later: State) -> list[Expr]:
        ties_first = expr.LogicalAnd(expr.LogicalNot(beats(earlier[0], later[0])), later[1] < earlier[1])
        take = expr.LogicalOr(beats(later[0], earlier[0]), ties_first)
        return [select(take, b, a) for a, b in zip(earlier, later, strict=True)]

    identity = _extreme_identity(largest, dtype), dtypes.int64.max_value
    return Monoid.of(identity, combine, commutative=True, idempotent=True, ranked=True)


_REDUCTIONS = {
    "MaxReduce": "maximum", "MinReduce": "minimum", "OrReduce": "maximum", "AndReduce": "minimum",
    "SumReduce": "sum", "AverageReduce": "sum", "ProductReduce": "product",
}  # fmt: skip


class _Conversion:
    def __init__(self, known: Mapping[str, int]) -> None:
        self._known = known
        self.symbols: dict[str, Expr] = {}
        self.tensors: dict[Expr, tuple[Expr, DataType]] = {}
        self._done: dict[Expr, Typed] = {}

    def declare(self, node: Expr, number: int) -> None:
        """Registers an input under a fixed name, so that a user's names never reach the generated source."""
        if not isinstance(node, TensorInput | ScalarInput):
            raise UnsupportedError(f"input {number} is a {type(node).__name__}; it must come from tensor_input")
        dtype, shape = (node.dtype, []) if isinstance(node, ScalarInput) else (node.type.dtype, node.shape)
        dtype = _checked(dtype, f"the input {node.name!r}")
        self.tensors[node] = tensor_input("input", _stored(dtype), self._shape(shape, node)), dtype

    def _shape(self, shape: list[Expr], node: Expr) -> list[Expr]:
        sizes = [self.typed(size) for size in shape]
        if any(dtype is not _INDEX or _has_variables(size) for size, dtype in sizes):
            raise UnsupportedError(f"the shape of {node.name!r} is not integer arithmetic on symbols")
        return [size for size, _ in sizes]

    def tensor(self, node: Expr) -> tuple[Expr, DataType]:
        if node not in self.tensors:
            if not isinstance(node, GridCompute):
                name = getattr(node, "name", None) or getattr(node, "hint", "")
                raise UnsupportedError(
                    f"the {type(node).__name__} {name!r} is read, but is not among the task's inputs"
                )
            coords = self._bind(node.axes)
            value, dtype = self.data(node.value)
            self.tensors[node] = (
                grid("result", self._shape(node._shape, node), coords, value, _stored(carrier(dtype))),
                dtype,
            )
        return self.tensors[node]

    def output(self, node: Expr) -> Expr:
        tensor, dtype = self.tensor(node)
        if isinstance(tensor, GridCompute) and not is_half(dtype):
            return tensor
        shape = tensor._shape if isinstance(tensor, GridCompute) else tensor.shape
        coords = [index_var("at") for _ in shape]
        return grid("result", shape, coords, expr.TensorElement(tensor, tuple(coords)), _stored(dtype))

    def _bind(self, variables: tuple[Expr, ...]) -> list[Expr]:
        for variable in variables:
            self._done.setdefault(variable, (index_var("at"), _INDEX))
        return [self._done[variable][0] for variable in variables]

    def typed(self, node: Expr) -> Typed:
        node = expr.convert(node)
        if node not in self._done:
            self._done[node] = self._convert(node)
        return self._done[node]

    def data(self, node: Expr) -> tuple[Expr, DataType]:
        value, dtype = self.typed(node)
        if dtype is not _INDEX:
            return value, dtype
        dtype = infer_type(node)
        return cast(value, dtype), dtype

    def _as(self, node: Expr, dtype: DataType) -> Expr:
        """An operand, converted to `dtype`.

        A literal is converted directly, so that 0.1 keeps its precision in float64.
        """
        if isinstance(node, expr.Constant) and dtype.is_float() and not is_half(node.type):
            return expr.Constant(float(node.value), carrier(dtype))
        value, value_dtype = self.data(node)
        return value if value_dtype == dtype else cast(value, carrier(dtype))

    def _promoted(self, operands: list[Expr]) -> tuple[list[Expr], DataType]:
        dtype = functools.reduce(promote_type, (self.data(operand)[1] for operand in operands))
        return [self._as(operand, dtype) for operand in operands], dtype

    def _index(self, node: Expr) -> Expr:
        value, dtype = self.typed(node)
        if dtype is not _INDEX and dtype.is_float():
            raise UnsupportedError(f"the index or extent {node} has the type {dtype}; it must be an integer")
        return value if dtype is _INDEX else cast(value, dtypes.int64)

    def _convert(self, node: Expr) -> Typed:
        if isinstance(node, expr.Constant):
            dtype = _checked(node.type, f"the constant {node}")
            is_index = dtype in (dtypes.int32, dtypes.int64)
            return (node, _INDEX) if is_index else (cast(node, dtype) if is_half(dtype) else node, dtype)
        if isinstance(node, expr.SymbolVar):
            if not isinstance(node.type, DataType) or node.type.is_float():
                raise UnsupportedError(f"the symbol {node.name!r} has the type {node.type}; a symbol must be a size")
            if node.name in self._known:
                return expr.convert(self._known[node.name]), _INDEX
            return self.symbols.setdefault(node.name, size_symbol(f"size{len(self.symbols)}")), _INDEX
        if isinstance(node, expr.TensorElement | ScalarInput):
            return self._read(node)
        if isinstance(node, ReduceCompute | ArgReduceCompute):
            return self._reduction(node) if isinstance(node, ReduceCompute) else self._arg_reduction(node)
        if isinstance(node, expr.Let):
            self._done[node.var] = self.typed(node.value)
            return self.typed(node.body)
        if isinstance(node, expr.Cast):
            (value, dtype), target = self.typed(node.expr), _checked(node.target_type, "a cast")
            if dtype is _INDEX and target in (dtypes.int32, dtypes.int64):
                return value, _INDEX
            return cast(value, target), target
        if isinstance(node, expr.IfThenElse):
            values, dtype = self._promoted([node.then_expr, node.else_expr])
            return select(self._as(node.cond, dtypes.boolean), *values), dtype
        if isinstance(node, _LOGICAL):
            return with_children(node, [self._as(part, dtypes.boolean) for part in children(node)]), dtypes.boolean
        if isinstance(node, (*_COMPARISONS, *_ARITHMETIC, *_BITWISE, expr.FloorDiv, expr.Call)):
            return self._operation(node)
        name = f" {node.name or node.hint!r}" if isinstance(node, expr.Var) else ""
        raise UnsupportedError(f"a {type(node).__name__}{name} cannot be lowered")

    def _operation(self, node: Expr) -> Typed:
        operands = list(children(node))
        name = re.sub(r"^(generic|(cpu|cuda)_(b?f|[iu])\d+)_", "", called(node))
        if isinstance(node, expr.Call) and name not in _FUNCTIONS | _TESTS:
            raise UnsupportedError(f"the function {called(node)!r} cannot be lowered")
        typed = [self.typed(operand) for operand in operands]
        if all(dtype is _INDEX for _, dtype in typed) and (index := _on_indices(node, name, [v for v, _ in typed])):
            return index
        values, dtype = self._promoted(operands)
        if isinstance(node, _COMPARISONS) or name in _TESTS:
            return _TESTS[name](*values) if name else with_children(node, values), dtypes.boolean
        if isinstance(node, _BITWISE) and dtype.is_float():
            raise UnsupportedError(f"a {type(node).__name__} of {dtype} cannot be lowered")
        if isinstance(node, expr.FloorDiv):
            value = call("floor", expr.Div(*values)) if dtype.is_float() else call("floor_divide", *values)
        elif isinstance(node, expr.BitwiseNot) and dtype == dtypes.boolean:
            value = expr.LogicalNot(*values)
        elif name == "pow" and dtype.is_float() and literal(values[1]) == 2:
            value = expr.Multiply(values[0], values[0])
        elif name in FLOAT_FUNCTIONS and not dtype.is_float():
            value = _FUNCTIONS[name](*(cast(value, dtypes.float64) for value in values))
        else:
            value = _FUNCTIONS[name](*values) if name else with_children(node, values)
        return value if dtype.is_float() and not is_half(dtype) else cast(value, dtype), dtype

    def _read(self, node: Expr) -> Typed:
        base, indices = (node, ()) if isinstance(node, ScalarInput) else (node.base, node.indices)
        tensor, dtype = self.tensor(base)
        shape = tensor._shape if isinstance(tensor, GridCompute) else tensor.shape
        if len(indices) != len(shape):
            raise UnsupportedError(f"{base.name!r} has {len(shape)} axes, and is read with {len(indices)} indices")
        value = expr.TensorElement(tensor, tuple(map(self._index, indices)))
        if getattr(node, "protected", False):
            value = select(all_of(*map(within, value.indices, shape)), value, cast(0, _stored(carrier(dtype))))
        return cast(value, dtype) if dtype == dtypes.boolean else value, dtype

    def _reduction(self, node: Expr) -> Typed:
        operation = type(node.reduce_operation).__name__
        if operation not in _REDUCTIONS:
            raise UnsupportedError(f"the reduce operation {operation} cannot be lowered")
        extents, taps = [self._index(extent) for extent in node.shape], self._bind(node.axes)
        (value, dtype), kind, averages = self.data(node.value), _REDUCTIONS[operation], operation == "AverageReduce"
        state = _stored(carrier(dtype))
        if kind in ("sum", "product") and dtype.is_float():
            state = dtypes.float64 if node.accumulate_dtype == dtypes.float64 else state
        elif (averages and dtype != dtypes.uint64) or (kind == "sum" and dtype == dtypes.boolean):
            state = dtypes.int64
        (total,) = fold(monoid_of(kind, state), dict(zip(taps, extents, strict=True)), [cast(value, state)])
        total = expr.Div(total, product(cast(extent, state) for extent in extents)) if averages else total
        return total if state == carrier(dtype) else cast(total, carrier(dtype)), dtype

    def _arg_reduction(self, node: Expr) -> Typed:
        operation = type(node.reduce_operation).__name__
        if operation not in ("MaxReduce", "MinReduce"):
            raise UnsupportedError(f"an arg_reduce by {operation} cannot be lowered")
        extent, (tap,) = self._index(node.extent), self._bind((node.axis,))
        value, dtype = self.data(node.value)
        state = dtypes.int32 if dtype.nbytes < 4 and not dtype.is_float() else carrier(dtype)
        _, rank = fold(first_extreme(operation == "MaxReduce", state), {tap: extent}, [cast(value, state), tap])
        index = _checked(node.index_dtype, "an arg_reduce")
        return cast(select(rank == dtypes.int64.max_value, 0, rank), index), index


def _has_variables(value: Expr) -> bool:
    return any(type(node) is expr.Var for node in walk([value]))


def _on_indices(node: Expr, function: str, values: list[Expr]) -> Typed | None:
    if isinstance(node, _COMPARISONS):
        return with_children(node, values), dtypes.boolean
    if function in ("min", "max"):
        return call("least" if function == "min" else "most", *values), _INDEX
    # A size such as (h - 3) // 2 + 1 means what it would in Python, where it is 0 if no window fits.
    is_size = not any(map(_has_variables, values))
    if isinstance(node, expr.FloorDiv) or (isinstance(node, expr.Div) and is_size):
        return call("floor_divide", *values), _INDEX
    if isinstance(node, expr.Mod) and is_size:
        return values[0] - call("floor_divide", *values) * values[1], _INDEX
    return (with_children(node, values), _INDEX) if isinstance(node, _ARITHMETIC) else None


class ImportedTask:
    """A task in our nodes, and what a caller needs to know about it. The `known` symbols become constants."""

    def __init__(self, task: Any, known: Mapping[str, int]) -> None:
        conversion = _Conversion(known)
        for number, node in enumerate(task.inputs):
            conversion.declare(node, number)
        inputs = [conversion.tensors[node][0] for node in task.inputs]
        outputs = [conversion.output(node) for node in task.outputs]
        for node, (tensor, _) in conversion.tensors.items():
            tensor.title = f"task {task.name!r} reads outside a tensor: {node.name!r}"
        self.dtypes = [conversion.tensors[node][1].name for node in (*task.inputs, *task.outputs)]
        self.assertions = [(conversion.typed(test)[0], str(text or test)) for test, text in task.assertions]
        grids = [tensor for tensor, _ in conversion.tensors.values() if isinstance(tensor, GridCompute)]
        self.names = {
            tensor: str(node.name) for node, (tensor, _) in conversion.tensors.items() if tensor in set(grids)
        }
        self.shapes = [node.shape for node in inputs], *([node._shape for node in nodes] for nodes in (outputs, grids))
        self.symbol_names = list(conversion.symbols)
        self.definition = Definition(inputs, outputs, list(conversion.symbols.values()))
