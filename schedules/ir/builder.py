"""Builds flat hidet IR. It needs no lowering passes, so float arithmetic stays as written."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from hidet.ir import dtypes, expr, stmt
from hidet.ir.type import DataType, OpaqueType, PointerType, TensorType, tensor_type

from .expressions import Expr, State, call, walk
from .integers import Int, ceil_div, is_exactly, least, round_up

Condition: TypeAlias = Any  # a bool, or a hidet expression of boolean type

STEPS_BETWEEN_CHECKPOINTS = 1 << 16  # this many steps of a simple loop take under a millisecond
_CHECK_CODES = 2**22 - 1  # a code shares a 64-bit word with a size; see `fault_record` in scalars.h
SHARED_ALIGNMENT = 16
EXPRESSION_FIELDS = ("init", "expr", "value", "extent", "cond")  # of hidet's statements
C_TYPES = {"float16": "f16", "bfloat16": "bf16", "float32": "float", "float64": "double", "bool": "bool"}


def c_type(dtype: DataType) -> str:
    return C_TYPES.get(dtype.name, f"{dtype.name}_t")


def is_half(dtype: DataType) -> bool:
    return dtype.name in ("float16", "bfloat16")


def carrier(dtype: DataType) -> DataType:
    """The type that holds a value of `dtype` in a register."""
    return dtypes.float32 if is_half(dtype) else dtype


class Vector(OpaqueType):
    """A vector of generated C++. A mask is a vector of integers that are 0 or -1."""

    def __init__(self, dtype: DataType, lanes: int, is_mask: bool = False) -> None:
        super().__init__(f"Vec<{c_type(dtype)}, {lanes}>")
        self.dtype, self.lanes, self.is_mask = dtype, lanes, is_mask


class FailureFlags(OpaqueType):
    """Stands for a pointer to bytes. Storing a nonzero one reports the error `message`, and no memory is written."""

    base_type = dtypes.uint8

    def __init__(self, message: str) -> None:
        super().__init__("FailureFlags")
        self.message = message


def check_code(message: str) -> int:
    """The number by which a kernel reports an error. It is a hash, since all the kernels on a GPU share one record."""
    return 1 + zlib.crc32(message.encode(errors="replace")) % _CHECK_CODES


def value_type(dtype: DataType, lanes: int) -> Any:
    return carrier(dtype) if lanes == 1 else Vector(carrier(dtype), lanes)


def all_of(*conditions: Condition) -> Condition:
    result: Condition = True
    for condition in conditions:
        if isinstance(condition, bool | expr.Constant):
            if not condition:
                return False
        else:
            result = condition if result is True else expr.LogicalAnd(result, condition)
    return result


def negated(condition: Condition) -> Condition:
    return not condition if isinstance(condition, bool | expr.Constant) else expr.LogicalNot(condition)


def choose(condition: Condition, if_true: Expr, if_false: Expr) -> Expr:
    if isinstance(condition, bool):
        return if_true if condition else if_false
    return expr.IfThenElse(condition, expr.convert(if_true), expr.convert(if_false))


def within(position: Int, size: Int) -> Condition:
    return all_of(position >= 0, position < size)


def pointer(name: str, dtype: DataType, read_only: bool = False) -> Expr:
    return expr.Var(name, PointerType(dtype, specifiers=["const"] if read_only else []))


def stored_type(buffer: Expr) -> DataType:
    return buffer.type.dtype if isinstance(buffer.type, TensorType) else buffer.type.base_type


class _TableDeclaration(stmt.BlackBoxStmt):
    """Declares its one expression. hidet's own declaration cannot list an array's values."""


def statements_in(statement: Any) -> Iterator[Any]:
    yield statement
    bodies = (getattr(statement, field, None) for field in ("body", "then_body", "else_body"))
    for inner in (*getattr(statement, "seq", ()), *filter(None, bodies)):
        yield from statements_in(inner)


def free_variables(body: Any) -> list[Expr]:
    """The variables that these statements use but do not declare, in the order of their first use."""
    statements = list(statements_in(body))
    declared = {getattr(each, "loop_var", None) for each in statements}
    declared |= {each.var for each in statements if isinstance(each, stmt.DeclareStmt)}
    declared |= {each.exprs[0] for each in statements if isinstance(each, _TableDeclaration)}
    roots = [getattr(each, field, None) for each in statements for field in (*EXPRESSION_FIELDS, "buf")]
    roots += [part for each in statements for field in ("indices", "exprs") for part in getattr(each, field, ())]
    nodes = walk(root for root in roots if root is not None)
    found = (node.base if isinstance(node, expr.TensorElement) else node for node in nodes)
    return list(dict.fromkeys(node for node in found if isinstance(node, expr.Var) and node not in declared))


class TooLongError(Exception):
    """The kernel has more statements than it was allowed, counting those that the C++ compiler would unroll."""


class Builder:
    """Collects statements. Conditions and integers known at compile time are folded away."""

    def __init__(self, index_type: DataType = dtypes.int64, most_statements: float = math.inf) -> None:
        self.index_type = index_type
        self._scopes: list[list[Any]] = [[]]
        self._room, self._copies = most_statements, 1
        self.checks: dict[int, str] = {}  # the message of each `check_index`, by the code that the kernel reports
        self.shared_offsets: dict[Expr, int] = {}  # where each shared array would lie, if all were one allocation
        self.shared_bytes = 0

    def add(self, statement: Any) -> None:
        self._room -= self._copies
        if self._room < 0:
            raise TooLongError
        self._scopes[-1].append(statement)

    def do(self, name: str, *args: Expr) -> None:
        self.add(stmt.EvaluateStmt(call(name, *args)))

    def var(self, hint: str, var_type: Any, value: Expr = None) -> Expr:
        variable = expr.Var(hint, var_type)
        self.add(stmt.DeclareStmt(variable, value))
        return variable

    def let(self, hint: str, value: Int, dtype: DataType | None = None) -> Int:
        """Binds an integer expression to a variable. A constant is returned as a Python int."""
        if isinstance(value, int | expr.Constant):
            return int(value)
        return self.var(hint, dtype or self.index_type, value)

    def offset_pointer(self, hint: str, base: Expr, offset: Int) -> Expr:
        return self.var(hint, base.type, base + offset)

    def array(self, hint: str, element: Any, length: int, shared: bool = False) -> Expr:
        array_type = tensor_type("int32", [length])
        array_type.dtype = element  # tensor_type refuses vectors
        variable = expr.Var(hint, array_type)
        self.add(stmt.DeclareStmt(variable, scope=stmt.DeclareScope.Shared if shared else None))
        if shared:
            self.shared_offsets[variable] = self.shared_bytes
            self.shared_bytes += round_up(length * element.nbytes, SHARED_ALIGNMENT)
        return variable

    def table(self, hint: str, values: Sequence[int], dtype: DataType = dtypes.int32) -> Expr:
        """An array of constants."""
        variable, listed = pointer(hint, dtype, read_only=True), ", ".join(map(str, values))
        self.add(_TableDeclaration(f"static const {c_type(dtype)} {{}}[] = {{{{{listed}}}}};", variable))
        return variable

    def add_text(self, template: str, *values: Expr) -> None:
        """A line of C++ that hidet's IR has no statement for. The values are printed into it by `str.format`."""
        self.add(stmt.BlackBoxStmt(template, *values))

    def assign(self, target: Expr, value: Expr) -> None:
        if isinstance(target, expr.TensorElement):
            self.add(stmt.BufferStoreStmt(target.base, target.indices, value))
        else:
            self.add(stmt.AssignStmt(target, value))

    def copy_state(self, hint: str, state: State) -> State:
        return tuple(self.var(hint, value.type, value) for value in state)

    def assign_state(self, targets: Sequence[Expr], state: State) -> None:
        for target, value in zip(targets, state, strict=True):
            self.assign(target, value)

    def split(self, hint: str, flat: Int, extents: Sequence[Int]) -> list[Int]:
        """The row-major coordinates of `flat`. The first extent does not wrap."""
        coords = []
        for extent in reversed(extents[1:]):
            if is_exactly(extent, 1):
                coords.append(0)
                continue
            coords.append(self.let(hint, flat % extent))
            flat = self.let(hint, flat // extent, None if isinstance(flat, int) else flat.type)
        return [flat, *reversed(coords)]

    @contextmanager
    def _scope(self) -> Iterator[list[Any]]:
        self._scopes.append([])
        try:
            yield self._scopes[-1]
        finally:
            self._scopes.pop()

    @contextmanager
    def loop(self, hint: str, extent: Int, unroll: int = 0) -> Iterator[Int]:
        """A loop from 0 to `extent`. Unrolling is left to the C++ compiler, which keeps the IR small."""
        extent = self.let("extent", extent)
        if isinstance(extent, int) and extent <= 1:
            with self.when(extent == 1):
                yield 0
            return
        index = expr.Var(hint, self.index_type)
        copies = self._copies
        self._copies *= max(min(unroll, extent) if isinstance(extent, int) else unroll, 1)
        with self._scope() as body:
            yield index
        self._copies = copies
        attribute = stmt.ForStmtAttr(unroll=unroll > 0, unroll_factor=unroll)
        self.add(stmt.ForStmt(index, extent, stmt.SeqStmt(body), attr=attribute))

    @contextmanager
    def while_(self, condition: Condition) -> Iterator[None]:
        with self._scope() as body:
            yield
        self.add(stmt.WhileStmt(condition, stmt.SeqStmt(body)))

    @contextmanager
    def when(self, condition: Condition) -> Iterator[None]:
        condition = all_of(condition)
        with self._scope() as body:
            yield
        if condition is True:
            self._scopes[-1].extend(body)
        elif condition is not False:
            self.add(stmt.IfStmt(condition, stmt.SeqStmt(body)))

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """The else branch of the run-time `when` just closed."""
        branch = self._scopes[-1][-1]
        with self._scope() as body:
            yield
        branch.else_body = stmt.SeqStmt(body)

    def hoister(self) -> Callable[[Callable[[], Any]], Any]:
        """Returns `hoist(emit)`.

        Inside a loop that is opened later, it puts the code from `emit` ahead of that loop.
        """
        depth = len(self._scopes)

        def hoist(emit: Callable[[], Any]) -> Any:
            inner, self._scopes = self._scopes, self._scopes[:depth]
            result, self._scopes = emit(), inner
            return result

        return hoist

    def each(self, hint: str, extent: Int, body: Callable[[Int], None], unroll: int = 0) -> None:
        with self.loop(hint, extent, unroll) as index:
            body(index)

    @contextmanager
    def blocks(self, count: Int, length: int) -> Iterator[tuple[Int, Int]]:
        """Loops over `count` steps in blocks, with a checkpoint in each. Yields a block's first step and its length."""
        with self.loop("block", ceil_div(count, length)) as block:
            first = self.let("first", block * length)
            steps = self.let("steps", least(count - first, length))
            self.checkpoint(steps)
            yield first, steps

    def checkpoint(self, work: Int) -> None:
        """Counts this much `work`. Every so often, a CPU kernel checks here whether it was interrupted."""
        self.do("CHECKPOINT", work)

    def check_index(self, index: Int, size: Int, message: str) -> None:
        """Reports an index outside `[0, size)`. The runtime fills in the message's {index}, {size} and {last}.

        A CPU kernel stops there, and a CUDA kernel goes on.
        """
        self.check(within(index, size), index, size, message)

    def check(self, condition: Condition, index: Int, size: Int, message: str) -> None:
        """The same for any condition."""
        code = check_code(message)
        self.checks[code] = message
        with self.when(negated(condition)):
            self.do("OUT_OF_RANGE", code, index, size)

    def give(self, value: Expr = None) -> None:
        self.add(stmt.ReturnStmt(expr.convert(value)))

    def body(self) -> Any:
        return stmt.SeqStmt(self._scopes[0])
