"""Finds the installed libraries that can compute a workload."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

Call = Callable[[], Any]
Work = TypeVar("Work")
Input = TypeVar("Input")
# For each peer: its module, and a function of that module, a workload, its input and a number of threads.
Peers: TypeAlias = dict[str, tuple[str, Callable[[Any, Work, Input, int], Call | None]]]


def calls_of(peers: Peers[Work, Input], workload: Work, x: Input, threads: int) -> dict[str, Call]:
    calls = {}
    for name, (module, prepare) in peers.items():
        is_installed = importlib.util.find_spec(module.partition(".")[0])
        if is_installed and (call := prepare(importlib.import_module(module), workload, x, threads)):
            calls[name] = call
    return calls
