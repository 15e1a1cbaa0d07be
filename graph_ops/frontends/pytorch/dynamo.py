"""What torch.compile's tracer must be told, for it to follow a call from its arguments to our operator."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from graph_ops.definitions.reducers import recording, resolve

Function = TypeVar("Function", bound=Callable[..., Any])
_REFLECTED = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}


def constant_result(function: Function) -> Function:
    """This is `torch.compiler.assume_constant_result`, which would import the whole compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def constant(number: Any) -> Any:
    """The number's value. If it is a symbol, the compiled graph is guarded on that value."""
    if number is None or (type(number) is int and number in (0, 1)) or not torch.compiler.is_compiling():
        return number
    return torch.fx.experimental.symbolic_shapes.guard_scalar(number)


@functools.cache
def compare_with_symbols(kind: type) -> None:
    """Makes torch.compile call this class's comparison methods when the other side is a symbolic number.

    A number becomes one once it has changed between calls. Dynamo would then take `==` as false, and fail on `<`.
    """
    from torch._dynamo.variables import BuiltinVariable, UserDefinedObjectVariable
    from torch._dynamo.variables.tensor import SymNodeVariable

    def calling(method: str, is_first: bool, tx: Any, *sides: Any) -> Any:
        ours, number = sides if is_first else sides[::-1]
        return ours.call_method(tx, method, [number], {}) if isinstance(ours.value, kind) else None

    for name, reflected in _REFLECTED.items():
        BuiltinVariable._binop_handlers()[getattr(operator, name)][:0] = [
            ((UserDefinedObjectVariable, SymNodeVariable), functools.partial(calling, f"__{name}__", True)),
            ((SymNodeVariable, UserDefinedObjectVariable), functools.partial(calling, f"__{reflected}__", False)),
        ]
    BuiltinVariable.call_function_handler_cache.clear()


for _function in (recording.first_state_dtype, recording.as_text, resolve.is_commutative):
    constant_result(_function)
