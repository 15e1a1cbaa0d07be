"""Reads ONNX models, takes their pooling, and leaves the rest to ONNX Runtime."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from graph_ops import forks
from graph_ops.errors import importing_for

if TYPE_CHECKING:
    from onnx import ModelProto

    from graph_ops.frontends.onnx.model import CompiledModel


def compile_onnx(
    model: str | os.PathLike[str] | ModelProto,
    target: str = "auto",
    threads: int | None = None,
    *,
    placement: str = "ours",
    providers: Sequence[Any] | None = None,
    fuse: bool = True,
    tune: bool = False,
) -> CompiledModel:
    """Compiles a model, given as a path or a proto. `.run({name: array})` returns its outputs in order.

    With `placement="fastest"`, a pooling node stays with ONNX Runtime where changing layout or device would
    cost more than our kernel saves. `providers` is passed to ONNX Runtime.
    """
    with forks.postponed, importing_for("compile_onnx"):
        from graph_ops.frontends.onnx.model import CompiledModel, Options
        from graph_ops.frontends.onnx.program import Program

    return CompiledModel(Program(model, placement, fuse), Options(target, threads, providers, tune))
