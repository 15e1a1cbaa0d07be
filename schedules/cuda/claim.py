"""Unpooling: each value claims its position, the last claim wins, and each position fetches its winner.

The atomic is an integer maximum, so the result does not depend on the order of the threads.
"""

from __future__ import annotations

from functools import partial

from hidet.ir import dtypes

from schedules.cuda.kernel import Candidate, CudaKernel, load, store
from schedules.ir import within
from schedules.rules import Declined
from schedules.task import KernelTask, RouteTask


def _build(task: RouteTask) -> CudaKernel:
    kernel, channels = CudaKernel(task), task.channels
    values, indices, output = kernel.pointers.values()
    outputs = task.planes * task.outputs_per_plane * channels
    winners = kernel.workspace(dtypes.int64, outputs)
    with kernel.each_element(outputs) as (builder, index):
        store(builder, winners, index, -1)
    with kernel.each_element(task.planes * task.values_per_plane * channels) as (builder, index):
        plane, _, channel = builder.split("at", index, [task.planes, task.values_per_plane, channels])
        position = load(builder, indices, index)
        with builder.when(within(position, task.outputs_per_plane)):
            builder.do("raise_to", winners + ((plane * task.outputs_per_plane + position) * channels + channel), index)
    with kernel.each_element(outputs) as (builder, index):
        winner = load(builder, winners, index)
        with builder.when(winner >= 0):
            store(builder, output, index, load(builder, values, winner))
        with builder.otherwise():
            store(builder, output, index, 0)
    return kernel


def claims(task: KernelTask, architecture: str) -> list[Candidate]:
    if not isinstance(task, RouteTask) or task.monoid is not None:
        raise Declined("the task does not keep the last value sent to each position")
    return [Candidate("three passes", 1.0, partial(_build, task))]
