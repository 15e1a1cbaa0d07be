"""Runs a problem on torch tensors, on their device, stream and threads."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from graph_ops.definitions.dtypes import Array, dtype_name, numpy_dtype
from graph_ops.definitions.specs import Problem
from graph_ops.errors import ArgumentError, ArgumentTypeError
from graph_ops.runtime import strided
from graph_ops.runtime.outputs import Footprint, check_out
from graph_ops.runtime.plan import Plan, plan_for

_FRESH_BYTES = 32 << 20  # from here on, malloc always maps new pages
_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)(
    ("madvise", ctypes.CDLL(None))
)


def in_huge_pages(new: torch.Tensor) -> torch.Tensor:
    """As NumPy asks for them. Faulting in small pages takes longer than pooling into them."""
    if new.nbytes >= _FRESH_BYTES and new.is_cpu:
        skipped = -new.data_ptr() % mmap.PAGESIZE
        _madvise(new.data_ptr() + skipped, new.nbytes - skipped - mmap.PAGESIZE, mmap.MADV_HUGEPAGE)
    return new


def plan_on(problem: Problem, device: torch.device, target: str | None, tune: bool, any_size: bool = False) -> Plan:
    return plan_for(problem, target, device.index if device.type == "cuda" else None, tune, any_size)


def _span(tensor: torch.Tensor) -> int:
    """In elements, from the first to the last."""
    if tensor.is_contiguous():
        return tensor.numel()
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _as_array(tensor: torch.Tensor) -> Array:
    in_memory_order = tensor.detach().as_strided([_span(tensor)], [1])
    return in_memory_order.view(torch.uint8).numpy().view(numpy_dtype(dtype_name(tensor)))


def launcher(plan: Plan, device: torch.device) -> Callable[[Sequence[torch.Tensor]], None]:
    """It takes the inputs, then the outputs, each on `device` and laid out as the kernel expects."""
    address, number = torch.Tensor.data_ptr, device.index

    def allocate(size: int) -> tuple[Any, int]:
        workspace = torch.empty(size, dtype=torch.uint8, device=device)
        return workspace, workspace.data_ptr()

    def on_gpu(tensors: Sequence[torch.Tensor]) -> None:
        plan.launch([*map(address, tensors)], torch._C._cuda_getCurrentRawStream(number), allocate)

    def on_cpu(tensors: Sequence[torch.Tensor]) -> None:
        plan.run_with_openmp([*map(address, tensors)], torch.get_num_threads())

    def through_numpy(tensors: Sequence[torch.Tensor]) -> None:
        if not plan.problem.is_empty:
            arrays, inputs = list(map(_as_array, tensors)), len(plan.problem.input_shapes)
            plan.run_into(arrays[:inputs], arrays[inputs:])

    return on_gpu if device.type == "cuda" else on_cpu if plan.target.name == "cpu" else through_numpy


@dataclass
class TorchMemory:
    device: torch.device
    target: str | None
    tune: bool = False

    def __post_init__(self) -> None:
        self.piece_bytes = strided.DEVICE_PIECE_BYTES if self.device.type == "cuda" else strided.HOST_PIECE_BYTES

    def strides(self, array: torch.Tensor) -> Sequence[int]:
        return [stride * array.itemsize for stride in array.stride()]

    def is_native(self, array: torch.Tensor) -> bool:
        """Only dense tensors cross to a card."""
        return not array.is_neg() and (array.is_cuda or self.target != "cuda" or array.is_contiguous())

    def dense(self, array: torch.Tensor) -> torch.Tensor:
        return array.resolve_neg().contiguous()

    def empty(self, shape: Sequence[int], dtype: str) -> torch.Tensor:
        return in_huge_pages(torch.empty(tuple(shape), dtype=getattr(torch, dtype), device=self.device))

    def run(self, problem: Problem, inputs: Sequence[Any], outputs: Sequence[Any], any_size: bool) -> None:
        launcher(plan_on(problem, self.device, self.target, self.tune, any_size), self.device)([*inputs, *outputs])


def has_memory(tensor: torch.Tensor) -> bool:
    """Autograd's zeros have none, nor has a tensor whose storage was freed, as sharded training does."""
    if not torch._C._has_storage(tensor) or tensor._is_zerotensor():
        return False
    if not tensor.numel():
        return True
    needed = (int(tensor.storage_offset()) + _span(tensor)) * tensor.element_size()
    return needed <= tensor.untyped_storage().nbytes() and tensor.data_ptr() != 0


def _require_memory(tensor: torch.Tensor, role: str) -> torch.Tensor:
    if not has_memory(tensor):
        raise ArgumentError(f"{role} has shape {tuple(tensor.shape)}, but no memory that holds so many values")
    return tensor


def _readable(problem: Problem, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Every address that reaches a kernel from here has passed these checks."""
    given = [(tuple(tensor.shape), dtype_name(tensor), str(tensor.device)) for tensor in tensors]
    wanted = [(*form, given[0][2]) for form in zip(problem.input_shapes, problem.input_dtypes, strict=True)]
    if given != wanted:
        raise ArgumentError(f"the tensors are {given}, but must be {wanted}")
    filled = [torch.zeros(t.shape, dtype=t.dtype, device=t.device) if t._is_zerotensor() else t for t in tensors]
    return [_require_memory(tensor, "an input") for tensor in filled]


def _footprint(tensor: torch.Tensor) -> Footprint:
    size = tensor.element_size()
    return Footprint(tensor.data_ptr(), tuple(tensor.shape), tuple(size * stride for stride in tensor.stride()), size)


def check_tensors(problem: Problem, tensors: Sequence[Any], out: Sequence[Any] | None) -> None:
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
            raise ArgumentError("a tensor requires grad, but out= and RoI pooling have no gradient")
    if out is not None:
        for tensor in out:
            _require_memory(tensor, "out")
        check_out(problem, [t for t in tensors if has_memory(t)], out, torch.Tensor, _footprint)


def execute(
    problem: Problem, tensors: Sequence[torch.Tensor], target: str | None, tune: bool, out: Sequence[Any] | None = None
) -> list[torch.Tensor]:
    memory, inputs = TorchMemory(tensors[0].device, target, tune), _readable(problem, tensors)
    wanted = list(out or map(memory.empty, problem.output_shapes, problem.output_dtypes))
    if not all(tensor.is_contiguous() for tensor in (inputs[0], *wanted)) and strided.takes(problem, inputs[0]):
        strided.run(memory, problem, inputs, wanted)
        return wanted
    outputs = [*map(memory.dense, wanted)]
    memory.run(problem, [*map(memory.dense, inputs)], outputs, False)
    return outputs


def run_problem(
    problem: Problem, tensors: Sequence[Any], target: str | None, tune: bool, out: Sequence[Any] | None
) -> list[Any]:
    """Outside autograd."""
    check_tensors(problem, tensors, out)
    outputs = execute(problem, tensors, target, tune, out)
    for given, result in zip(out or (), outputs, strict=False):
        if given is result:
            torch.autograd.graph.increment_version(given)
        else:
            given.copy_(result)
    return list(out or outputs)
