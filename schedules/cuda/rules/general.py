"""The fallback rules, which lower a stage exactly as it is written: `general` for any, and `gather` for gathers."""

from __future__ import annotations

from functools import partial

from hidet.ir import dtypes, expr

from ...ir.expressions import reads
from ...ir.integers import ceil_div, least, product
from ...ir.stage import Stage, require
from ...nodes import folds
from ...shared.access import store
from ...shared.general import stored_values
from ..cost import GpuModel
from ..kernel import THREADS, Candidate, LaunchSequence, Offer, split

_OUTPUTS_PER_THREAD = 2


def _build(stage: Stage, count: int, kernel: LaunchSequence) -> None:
    """Each thread computes `count` outputs, a block apart. It stores none until it has all, so their loads overlap."""
    total = product(stage.shape)
    builder, block, thread = kernel.launch(ceil_div(total, THREADS * count), THREADS, dtypes.int64)
    counter = kernel.index_type(total // 2)
    first = builder.var("first", counter, expr.Cast(block, counter) * (THREADS * count) + thread)
    numbers, values = [builder.let("number", first + n * THREADS, counter) for n in range(count)], []
    for number in numbers:
        coords = split(builder, builder.let("number", least(number, total - 1), counter), stage.shape)
        values.append(stored_values(builder, stage, [builder.let("at", at) for at in coords]))
    for number, stores in zip(numbers, values, strict=True):
        with builder.when(number < total):
            for buffer, offset, value in stores:
                store(builder, buffer, offset, value)


def gather(stage: Stage, card: GpuModel) -> Offer:
    require(not folds(stage.values), "there is a reduction")
    require(any(reads(read.indices) for read in reads(stage.values)), "no index comes from the data")
    return Offer(
        "as written",
        [Candidate(f"{_OUTPUTS_PER_THREAD} outputs a thread", partial(_build, stage, _OUTPUTS_PER_THREAD))],
    )


def general(stage: Stage, card: GpuModel) -> Offer:
    return Offer("as written", [Candidate("a thread for each output", partial(_build, stage, 1))])
