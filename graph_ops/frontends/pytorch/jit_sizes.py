"""Under torch.jit.trace a size is a tensor. The trace can follow it into our operator only through TorchScript."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, Optional

import torch
from torch import Tensor

from graph_ops.frontends.checks import TracedSize


def _pooling(tensors: list[Tensor], request: str, sizes: Tensor, target: Optional[str], tune: bool) -> list[Tensor]:  # noqa: UP045
    return torch.ops.graph_ops.pooling(tensors, request, [int(sizes[n]) for n in range(sizes.size(0))], target, tune)  # type: ignore[no-any-return]


@functools.cache
def scripted_operator() -> Any:
    """It is scripted from a module's function, because a saved trace can only call one that has a qualified name."""
    with untraced():
        return torch.jit.script(_pooling)


def is_tracing() -> bool:
    return bool(torch.jit.is_tracing())  # type: ignore[attr-defined,no-untyped-call]


@contextlib.contextmanager
def _paused() -> Iterator[None]:
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def untraced() -> Any:
    """A context for checks, in which shapes are numbers."""
    return _paused() if is_tracing() else contextlib.nullcontext()


def stacked(sizes: Sequence[int]) -> Tensor:
    return torch.stack([size.tensor if isinstance(size, TracedSize) else torch.full((), size) for size in sizes])
