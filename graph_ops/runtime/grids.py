"""A CUDA kernel's launch sizes, for both the GPU and the simulator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graph_ops.definitions.formulas import evaluate
from graph_ops.errors import ArgumentError

ALIGNMENT = 16
MAX_BLOCKS = 2**31 - 1


def grid_sizes(details: dict[str, Any], sizes: Sequence[int], is_aligned: bool = True) -> tuple[list[int], list[int]]:
    """The blocks of each launch, and the bytes of each workspace. `is_aligned` is of every tensor's address."""
    blocks, workspaces = (
        [evaluate(f, (*sizes, is_aligned)) for f in details[key]] for key in ("blocks", "workspace_bytes")
    )
    if max(blocks, default=0) > MAX_BLOCKS:
        raise ArgumentError(
            f"the input needs {max(blocks)} blocks, and a CUDA grid holds {MAX_BLOCKS}; split the batch"
        )
    return blocks, workspaces
