"""A CUDA kernel's launch sizes, for both the GPU and the simulator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from graph_ops._schedules.size_formulas import evaluate
from graph_ops.errors import ArgumentError

ALIGNMENT = 16
MAX_BLOCKS = 2**31 - 1


class Grid(NamedTuple):
    number: int  # of the kernel
    blocks: int
    threads: int
    integers: tuple[int, ...]  # its arguments after the tensors and workspaces; any carried words come first
    shared_bytes: int  # those that the launch must ask for


def grids_of(details: dict[str, Any], sizes: Sequence[int], is_aligned: bool = True) -> tuple[list[Grid], list[int]]:
    """The launches to make, and the bytes of each workspace. `is_aligned` says whether every tensor is aligned.

    If the kernel takes arrays by value, the `sizes` end with their words.
    """
    count = len(sizes) - details["carried_words"]
    values, carried, grids = (*sizes[:count], is_aligned), sizes[count:], []
    for number, formula in enumerate(details["blocks"]):
        if (blocks := evaluate(formula, values)) > MAX_BLOCKS:
            raise ArgumentError(f"the input needs {blocks} blocks, and a CUDA grid holds {MAX_BLOCKS}; split the batch")
        if blocks:
            integers = (*carried, *(evaluate(each, values) for each in details["integers"][number]))
            grids.append(Grid(number, blocks, details["threads"][number], integers, details["shared_bytes"][number]))
    return grids, [evaluate(formula, values) for formula in details["workspace_bytes"]]
