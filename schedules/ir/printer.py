"""hidet's code generator, changed to print self-contained source with vectors and exact literals."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hidet.backend.codegen import Codegen
from hidet.ir import expr, stmt
from hidet.ir.type import DataType, PointerType, TensorType
from hidet.utils.doc import Doc, NewLine, Text

from .builder import Vector, c_type
from .expressions import Expr


def header_text(name: str) -> str:
    return (Path(__file__).parents[1] / name).read_text()


class Printer(Codegen):
    """Shared arrays that have one of the `shared_offsets` lie in the memory that a launch asks for."""

    def __init__(self, unroll_pragma: str, shared_offsets: Mapping[Expr, int] | None = None) -> None:
        super().__init__()
        self._shared_offsets = shared_offsets or {}
        self.memo = None
        self.unroll_pragma = unroll_pragma
        self._names: dict[Expr, str] = {}
        self._uses: Counter[str] = Counter()

    def __call__(self, node: Any) -> Doc:
        """Looks the visitor up by the node's class name, which is faster than hidet's chain of isinstance tests."""
        visitor: Any = getattr(self, f"visit_{type(node).__name__}", self.visit)
        return visitor(node)

    def visit_Var(self, e: Expr) -> Doc:
        """Names variables here, because hidet's own namer imports its graph layer, and with it PyTorch."""
        if e not in self._names:
            self._names[e] = e.name or (f"{e.hint}_{self._uses[e.hint]}" if self._uses[e.hint] else e.hint)
            self._uses[e.hint] += 1
        return Text(self._names[e])

    def parameters(self, params: Sequence[Expr]) -> str:
        return ", ".join(str(self.param_declare(param)) for param in params)

    def c_parameters(self, params: Sequence[Expr]) -> str:
        """The parameters for a plain C declaration, in which half-precision tensors are uint16_t."""
        declared = ", ".join(f"{self(param.type)} {self(param)}" for param in params)
        return re.sub(r"\bb?f16\*", "uint16_t*", declared)

    def function(self, prefix: str, name: str, params: Sequence[Expr], body: Any) -> str:
        return f"{prefix} {name}({self.parameters(params)}) {{{self(body).indent()}\n}}\n"

    def scalar_literal(self, value: Any, dtype: DataType) -> Doc:
        if dtype.name == "bool":
            return Text("true" if value else "false")
        if not dtype.is_float():
            digits = (
                f"({value + 1} - 1)" if value in (-(2**31), -(2**63)) else str(int(value))
            )  # C has no negative literal
            return Text(digits if dtype.name == "int32" else f"({c_type(dtype)}){digits}")
        cast = "(double)" if dtype.name == "float64" else "(float)"
        if math.isfinite(value):
            return Text(f"{cast}{float(value)!r}")
        return Text(cast + ("not_a_number()" if math.isnan(value) else "infinity()" if value > 0 else "-infinity()"))

    def binary_arith_op(self, e: Expr, op: str) -> Doc:
        return Text(f"({self(e.a)} {op} {self(e.b)})")

    def visit_Add(self, e: Expr) -> Doc:
        return self.binary_arith_op(e, "+")

    def visit_Neg(self, e: Expr) -> Doc:
        return "(- " + self(e.a) + ")"

    def visit_Cast(self, e: Expr) -> Doc:
        return Text(f"(({self(e.target_type)}){self(e.expr)})")

    def visit_Call(self, e: Expr) -> Doc:
        return Text(f"{e.func_var.name}({self.visit_Tuple(e.args)})")

    def visit_Tuple(self, items: Sequence[Expr]) -> Doc:
        return Text(", ".join(str(self(item)) for item in items))

    def visit_DataType(self, t: DataType) -> Doc:
        return Text(c_type(t))

    def visit_Vector(self, t: Vector) -> Doc:
        return Text(t.cpp_name)

    def visit_PointerType(self, t: PointerType) -> Doc:
        return Text("".join(f"{word} " for word in t.specifiers)) + self(t.base_type) + "*"

    def visit_DeclareStmt(self, statement: Any) -> Doc:
        variable = statement.var
        if statement.scope == stmt.DeclareScope.Shared and isinstance(variable.type, TensorType):
            arguments = (variable.type.dtype, variable, variable.type.shape[0])
            if variable in self._shared_offsets:
                return NewLine() + "SHARED_PART(" + self(arguments) + f", {self._shared_offsets[variable]});"
            return NewLine() + "SHARED_ARRAY(" + self(arguments) + ");"
        # hidet would keep each word as a token, and copy them all for every level of indentation.
        value = "" if statement.init is None else f" = {self(statement.init)}"
        return NewLine() + f"{self.local_var_declare(variable)}{value};"

    def visit_BlackBoxStmt(self, statement: Any) -> Doc:
        return NewLine() + statement.template_string.format(*map(self, statement.exprs))

    def visit_ForStmt(self, statement: Any) -> Doc:
        index, doc = self(statement.loop_var), Doc()
        if statement.attr.unroll:
            doc += NewLine() + f"{self.unroll_pragma} {statement.attr.unroll_factor}"
        doc += NewLine() + "for (" + self(statement.loop_var.type) + " " + index + " = 0; "
        doc += index + " < " + self(statement.extent) + "; ++" + index + ") {"
        return doc + self(statement.body).indent() + NewLine() + "}"

    def visit_IfStmt(self, statement: Any) -> Doc:
        condition = self(statement.cond)
        # An equality is printed in parentheses already, and Clang warns about `if ((a == b))`.
        if not isinstance(statement.cond, expr.Equal):
            condition = f"({condition})"
        doc = NewLine() + f"if {condition} {{" + self(statement.then_body).indent() + NewLine() + "}"
        if statement.else_body:
            doc += " else {" + self(statement.else_body).indent() + NewLine() + "}"
        return doc
