"""Runs a problem on torch tensors, on their device, stream and threads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from graph_ops.definitions.dtypes import Array, dtype_name, numpy_dtype
from graph_ops.definitions.specs import Problem
from graph_ops.errors import ArgumentError, ArgumentTypeError
from graph_ops.runtime import gpu
from graph_ops.runtime.outputs import check_out
from graph_ops.runtime.plan import Plan, plan_for


def plan_on(problem: Problem, device: torch.device, target: str | None, tune: bool) -> Plan:
    return plan_for(problem, target, device.index if device.type == "cuda" else None, tune)


def _as_array(tensor: torch.Tensor) -> Array:
    in_memory_order = tensor.detach().as_strided([tensor.numel()], [1])
    return in_memory_order.view(torch.uint8).numpy().view(numpy_dtype(dtype_name(tensor)))


def launch(plan: Plan, tensors: Sequence[torch.Tensor]) -> None:
    """The inputs, then the outputs, each dense in the order that the kernel reads."""
    if plan.target.name == "cpu":
        plan.run_with_openmp([tensor.data_ptr() for tensor in tensors], torch.get_num_threads())
    elif plan.target.name == "cuda" and tensors[0].is_cuda:

        def allocate(size: int) -> tuple[Any, int]:
            workspace = torch.empty(size, dtype=torch.uint8, device=tensors[0].device)
            return workspace, workspace.data_ptr()

        with torch.cuda.device(tensors[0].device):  # DLPack exports only from the current device
            addresses = [gpu.address_of(tensor.detach()) for tensor in tensors]
            plan.launch(addresses, torch.cuda.current_stream().cuda_stream, allocate)
    elif not plan.problem.is_empty:
        arrays, inputs = list(map(_as_array, tensors)), len(plan.problem.input_shapes)
        plan.run_into(arrays[:inputs], arrays[inputs:])


def _overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    def end(t: torch.Tensor) -> int:
        return t.data_ptr() + t.element_size() * (
            1 + sum((n - 1) * s for n, s in zip(t.shape, t.stride(), strict=True))
        )

    return a.numel() > 0 and b.numel() > 0 and a.data_ptr() < end(b) and b.data_ptr() < end(a)


def _check(problem: Problem, tensors: Sequence[Any], out: Sequence[Any] | None) -> None:
    device = tensors[0].device
    for tensor in (*tensors, *(out or ())):
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
            raise ArgumentTypeError(
                f"got a {type(tensor).__name__}; with a torch input, every array must be a dense tensor"
            )
        if tensor.device != device or device.type not in ("cpu", "cuda"):
            raise ArgumentError(
                f"a tensor is on {tensor.device} and the input on {device}; all must share a CPU or GPU"
            )
        if tensor.requires_grad and torch.is_grad_enabled():
            raise ArgumentError("a tensor requires grad, but out=, RoI pooling and your own reducers have no gradient")
    if out is not None:
        check_out(problem, tensors, out, torch.Tensor, _overlap)


def execute(
    problem: Problem, tensors: Sequence[torch.Tensor], target: str | None, tune: bool, out: Sequence[Any] | None = None
) -> list[torch.Tensor]:
    """The tensors have the problem's shapes and types, and share a device."""
    device, inputs = tensors[0].device, [tensor.resolve_neg().contiguous() for tensor in tensors]
    outputs = [
        out[n] if out and out[n].is_contiguous() else torch.empty(shape, dtype=getattr(torch, dtype), device=device)
        for n, (shape, dtype) in enumerate(zip(problem.output_shapes, problem.output_dtypes, strict=True))
    ]
    launch(plan_on(problem, device, target, tune), [*inputs, *outputs])
    return outputs


def run_problem(
    problem: Problem, tensors: Sequence[Any], target: str | None, tune: bool, out: Sequence[Any] | None
) -> list[Any]:
    """Outside autograd."""
    _check(problem, tensors, out)
    outputs = execute(problem, tensors, target, tune, out)
    for given, result in zip(out or (), outputs, strict=False):
        if given is result:
            torch.autograd.graph.increment_version(given)
        else:
            given.copy_(result)
    return list(out or outputs)
