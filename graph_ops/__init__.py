"""A tensor compiler for pooling. Only the names in `__all__` and the documented submodules are public."""

from __future__ import annotations

import contextlib
import importlib
import sys
from types import ModuleType

from graph_ops import errors, forks
from graph_ops.definitions.reducers import Reducer
from graph_ops.errors import GraphOpsError, ToolError
from graph_ops.frontends import dispatch
from graph_ops.frontends.arrays import coarsen, expanding, rolling, segments
from graph_ops.frontends.functional.indexed import (
    fractional_max_pool2d,
    fractional_max_pool3d,
    max_roi_pool,
    max_unpool1d,
    max_unpool2d,
    max_unpool3d,
    roi_align,
)
from graph_ops.frontends.functional.pooling import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    adaptive_max_pool3d,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    lp_pool1d,
    lp_pool2d,
    lp_pool3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
    min_pool1d,
    min_pool2d,
    min_pool3d,
    pool,
)
from graph_ops.frontends.fusing import fuse
from graph_ops.frontends.hidet import register_with_hidet
from graph_ops.frontends.onnx import compile_onnx
from graph_ops.frontends.taps import gaussian
from graph_ops.frontends.tasks import compile_task

__all__ = [
    "GraphOpsError",
    "Reducer",
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "coarsen",
    "compile_onnx",
    "compile_task",
    "expanding",
    "fractional_max_pool2d",
    "fractional_max_pool3d",
    "fuse",
    "gaussian",
    "lp_pool1d",
    "lp_pool2d",
    "lp_pool3d",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "max_roi_pool",
    "max_unpool1d",
    "max_unpool2d",
    "max_unpool3d",
    "min_pool1d",
    "min_pool2d",
    "min_pool3d",
    "pool",
    "register_with_hidet",
    "roi_align",
    "rolling",
    "segments",
]

if "torch" in sys.modules:  # so that saved programs find our operators
    with contextlib.suppress(ToolError):  # a PyTorch that we cannot use matters only once we are given its tensors
        dispatch.for_torch()


def __getattr__(name: str) -> ModuleType:
    """The public submodules load on first use, because most import onnx or torch."""
    if name in ("filters", "nn", "onnx_backend", "scalar", "testing"):
        with forks.postponed, errors.importing_for(f"graph_ops.{name}"):
            return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
