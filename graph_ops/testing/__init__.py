"""Tests for any pooling engine: a NumPy reference, Hypothesis strategies, and a suite for ONNX backends.

`reference` needs only NumPy. The rest needs the `testing` extra, and loads on first use.
"""

from __future__ import annotations

import importlib
from typing import Any

__all__ = ["Case", "PoolingSuite", "reference", "strategies"]
_HOMES = {"Case": "cases", "PoolingSuite": "suite"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_HOMES.get(name, name)}")
    return getattr(module, name) if name in _HOMES else module
