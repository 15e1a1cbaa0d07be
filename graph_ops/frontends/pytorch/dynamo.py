"""What torch.compile's tracer must be told, for it to follow a call from its arguments to our operator."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from graph_ops.definitions.reducers import recording, resolve

Function = TypeVar("Function", bound=Callable[..., Any])


def constant_result(function: Function) -> Function:
    """This is `torch.compiler.assume_constant_result`, which would import the whole compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def constant(number: Any) -> Any:
    """The number's value. If it is a symbol, the compiled graph is guarded on that value."""
    if number is None or (type(number) is int and number in (0, 1)) or not torch.compiler.is_compiling():
        return number
    return torch.fx.experimental.symbolic_shapes.guard_scalar(number)


for _function in (recording.first_state_dtype, recording.as_text, resolve.is_commutative):
    constant_result(_function)
