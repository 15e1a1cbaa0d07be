"""The model that ranks a rule's candidates. Its weights are estimates; none has been timed on a GPU."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..window import Axis, Sliding

NOMINAL_SIZE = 1024  # stands for a size that is given at run time
_SECTOR_BYTES = 32
_INSTRUCTIONS_PER_BYTE = 10  # an H100 issues about this many in the time that it moves a byte
_BYTES_PER_BLOCK = 256 << 10  # blocks this large leave a small tensor on a few multiprocessors


def nominal_out(axis: Axis) -> int:
    return int(axis.out) if axis.is_static else NOMINAL_SIZE


def _distinct_inputs(axis: Axis, outputs: int) -> int:
    if isinstance(axis, Sliding) and outputs * axis.kernel <= 4096:
        return len(
            {output * axis.stride + tap * axis.dilation for output in range(outputs) for tap in range(axis.kernel)}
        )
    if isinstance(axis, Sliding):
        return int(min(axis.span(outputs), outputs * axis.kernel))
    return int(axis.span(outputs) or outputs)


def rereads(axes: Sequence[Axis], block_extents: Sequence[int], element_bytes: int) -> float:
    """How many blocks read each input, on average, when each computes a box of these extents."""
    factor = 1.0
    for index, (axis, extent) in enumerate(zip(axes, block_extents, strict=True)):
        out = nominal_out(axis)
        if extent < out:
            ragged = _SECTOR_BYTES // element_bytes if index == len(axes) - 1 else 0
            full, rest = divmod(out, extent)
            read = full * _distinct_inputs(axis, extent) + (_distinct_inputs(axis, rest) if rest else 0)
            needed = _distinct_inputs(axis, out)
            shared = read - needed + (math.ceil(out / extent) - 1) * ragged
            factor *= 1 + max(shared, 0) / (min(needed, axis.size) if axis.is_static else needed)
    return factor


def estimate(reread: float, instructions: float, block_bytes: float) -> float:
    """`instructions` is per byte moved. Issue overlaps with memory, so it counts for little until it binds."""
    issue = instructions / _INSTRUCTIONS_PER_BYTE
    return max(reread, issue) + (reread - 1) + 0.2 * issue + 0.1 * block_bytes / _BYTES_PER_BLOCK
