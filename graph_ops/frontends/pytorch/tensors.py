"""The adapter for torch tensors, which keep their device, stream and threads."""

from __future__ import annotations

import ctypes
import functools
import math
import mmap
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from graph_ops.definitions.dtypes import ALL, Array, dtype_name, numpy_dtype
from graph_ops.errors import ArgumentError, ArgumentTypeError, type_name
from graph_ops.runtime.memory import Memory, Storage, TensorForm

unpack_dual: Any = forward_ad.unpack_dual
_is_dynamo_compiling, _is_tracing = torch.compiler.is_dynamo_compiling, torch._C._is_tracing
_has_function_mode, _dispatch_modes = torch._C._is_torch_function_mode_enabled, torch._C._len_torch_dispatch_stack
_has_transforms, _has_storage, _STRIDED = (
    torch._C._are_functorch_transforms_active,
    torch._C._has_storage,
    torch.strided,
)
_PLAIN = (Tensor, torch.nn.Parameter)
_DTYPES = {name: getattr(torch, name) for name in ALL}
_FRESH_BYTES = 32 << 20  # from here on, malloc always maps new pages
_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)(
    ("madvise", ctypes.CDLL(None))
)


def are_ordinary(tensors: Sequence[Any]) -> bool:
    """Whether the tensors have plain memory, and nothing is tracing or intercepting what is done to them."""
    if _is_dynamo_compiling() or torch.compiler._is_compiling_flag or _is_tracing() or _has_function_mode():
        return False
    if _dispatch_modes() or _has_transforms() or forward_ad._current_level >= 0:
        return False
    for x in tensors:
        is_dense = type(x) in _PLAIN and (x.is_cpu or x.is_cuda) and x.layout is _STRIDED and not x.is_nested
        if not (is_dense and _has_storage(x)):
            return False
    return True


def fingerprint(tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    """See `Memory.fingerprint`. Contiguous slices of one tensor share theirs."""
    found: tuple[Any, ...] = ()
    for x in tensors:
        room, address = x.untyped_storage().nbytes() - x.storage_offset() * x.itemsize, x.data_ptr()
        room = -1 if room >= x.nbytes and x.is_contiguous() else max(room, 0)
        found += x.shape, x.stride(), x.dtype, x.get_device(), x.is_neg(), room, address and 8 + address % 8
    return found


def _in_huge_pages(new: Tensor) -> Tensor:
    """Asks for huge pages, as NumPy does. Faulting in small pages takes longer than pooling into them."""
    if new.nbytes >= _FRESH_BYTES and new.is_cpu:
        skipped = -new.data_ptr() % mmap.PAGESIZE
        _madvise(new.data_ptr() + skipped, new.nbytes - skipped - mmap.PAGESIZE, mmap.MADV_HUGEPAGE)
    return new


def _check_dense(tensor: Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise ArgumentTypeError(f"a tensor is sparse, nested or quantised ({tensor.layout}); it must be a dense tensor")
    if tensor.device.type not in ("cpu", "cuda"):
        raise ArgumentError(f"a tensor is on {tensor.device}; all must share a CPU or GPU")


def _has_memory(tensor: Tensor) -> bool:
    """False for a tensor whose storage was freed, as in sharded training, and for a subclass that only wraps one."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    try:
        needed = (int(tensor.storage_offset()) + span) * tensor.itemsize
        return needed <= tensor.untyped_storage().nbytes() and tensor.data_ptr() != 0
    except RuntimeError:
        return False


class TorchMemory(Memory):
    array_type = Tensor
    # These are PyTorch's own functions where possible, since a warm call has time for only a few of Python's.
    fingerprint, address_of = staticmethod(fingerprint), staticmethod(Tensor.data_ptr)  # type: ignore[assignment]
    openmp_threads = staticmethod(torch.get_num_threads)

    def __init__(self, device: torch.device) -> None:
        self._device, self.device = device, device.index if device.type == "cuda" else None
        if self.device is not None:
            self.stream = functools.partial(torch._C._cuda_getCurrentRawStream, self.device)  # type: ignore[method-assign]

    def storage(self, array: Tensor) -> Storage:
        _check_dense(array)
        size, is_lazy = array.itemsize, array._is_zerotensor()  # autograd's zeros hold no memory until they are copied
        if array.numel() and not is_lazy and not _has_memory(array):
            raise ArgumentError(f"a tensor has shape {tuple(array.shape)}, but no memory that holds so many values")
        layout = tuple(array.shape), tuple([stride * size for stride in array.stride()]), dtype_name(array), size
        device = array.device.index if array.is_cuda else None
        return Storage(array.data_ptr(), *layout, device, not (is_lazy or array.is_neg()), not is_lazy)

    def layouts(self, arrays: Sequence[Tensor]) -> tuple[Any, ...]:
        return tuple([(x.shape, x.stride(), x.dtype) for x in arrays])

    def empty(self, shape: Sequence[int], dtype: str) -> Tensor:
        return _in_huge_pages(torch.empty(tuple(shape), dtype=getattr(torch, dtype), device=self._device))

    def allocate(self, form: TensorForm) -> Tensor:
        return _in_huge_pages(
            torch.empty_strided(form.shape, form.strides, dtype=_DTYPES[form.dtype], device=self._device)
        )

    def allocator(self, form: TensorForm) -> Callable[[], Tensor]:
        dtype = _DTYPES[form.dtype]
        if self.device is not None:
            return functools.partial(torch.empty_strided, form.shape, form.strides, dtype=dtype, device=self._device)
        if math.prod(form.shape) * dtype.itemsize >= _FRESH_BYTES:
            return super().allocator(form)
        # Inductor's own allocation parses no keywords, and takes half the time.
        return functools.partial(torch._C._dynamo.guards._empty_strided_cpu, form.shape, form.strides, dtype)  # type: ignore[attr-defined]

    def broadcast(self, array: Tensor, form: TensorForm) -> Tensor:
        return self.allocate(form).copy_(array)

    def permuted(self, array: Tensor, order: Sequence[int]) -> Tensor:
        return array.permute(tuple(order))

    def flipped(self, array: Tensor, axis: int) -> Tensor:
        if array.dtype.is_signed or array.itemsize == 1:
            return array.flip(axis)
        signed = _DTYPES[dtype_name(array).removeprefix("u")]  # PyTorch cannot flip the wider unsigned types
        return array.view(signed).flip(axis).view(array.dtype)

    def dense(self, array: Tensor) -> Tensor:
        if array._is_zerotensor():
            return torch.zeros(array.shape, dtype=array.dtype, device=self._device)
        is_dense = array.is_contiguous() and not array.is_neg() and not array.data_ptr() % array.itemsize
        return array if is_dense else self.empty(array.shape, dtype_name(array)).copy_(array.detach())

    def from_numpy(self, array: Array) -> Tensor:
        if not array.size:
            return self.empty(array.shape, dtype_name(array))
        raw = torch.from_numpy(np.require(array, requirements=["C", "W"]).reshape(-1).view("uint8"))  # for bfloat16
        return raw.to(self._device).view(getattr(torch, dtype_name(array))).reshape(array.shape)

    def to_numpy(self, array: Tensor) -> Array:
        self.storage(array)  # refuses a tensor that has no memory
        raw = self.dense(array).detach().as_strided([array.numel()], [1]).view(torch.uint8).cpu().numpy()
        return raw.view(numpy_dtype(dtype_name(array))).reshape(array.shape)

    def host_values(self, array: Tensor) -> Array | None:
        return memory_on(array.device).to_numpy(array) if array.is_cpu else None

    def bare(self, array: Tensor) -> Tensor:
        return self.dense(array) if array._is_zerotensor() else array.detach()

    def mapping_owner(self, array: Tensor) -> object | None:
        """Only a storage from PyTorch's own allocator can be resized."""
        storage = array.untyped_storage()
        return None if array.is_cuda or (storage.resizable() and not storage.is_shared()) else storage

    def mark_changed(self, array: Tensor) -> None:
        torch.autograd.graph.increment_version(array)

    def workspace(self, size: int) -> tuple[Any, int]:
        workspace = torch.empty(size, dtype=torch.uint8, device=self._device)
        return workspace, workspace.data_ptr()


memory_on = functools.cache(TorchMemory)


def memory_of(*tensors: Any) -> TorchMemory:
    """The adapter for the first tensor's device. All must be dense tensors."""
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise ArgumentTypeError(f"an input is a {type_name(tensor)}; with a torch input it must be a tensor")
        _check_dense(tensor)
    return memory_on(tensors[0].device)


def parameter_for(tensor: Tensor, x: Tensor) -> Tensor:
    """A parameter in host memory stays there unless it needs a gradient, since a launch can carry its values."""
    stays = tensor.device == x.device or (x.is_cuda and tensor.is_cpu and not tensor.requires_grad)
    return tensor if stays else tensor.to(x.device)


def needs_gradients(arrays: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(isinstance(array, Tensor) and array.requires_grad for array in arrays)


def _transform_of(tensors: Sequence[Tensor]) -> str:
    """The name of what is recording or transforming these tensors' operations, if anything is."""
    c = torch._C
    if c._is_tracing():
        return "torch.jit.trace"
    if torch.compiler.is_exporting() or c._get_dispatch_mode(c._TorchDispatchModeKey.PROXY) is not None:
        return "torch.export"
    if any(map(c._functorch.is_functorch_wrapped_tensor, tensors)):
        return "torch.func"
    has_tangent = forward_ad._current_level >= 0 and any(unpack_dual(x).tangent is not None for x in tensors)
    return "forward-mode differentiation" if has_tangent else ""


def refuse_transforms(what: str, arrays: Sequence[Any]) -> None:
    """For a call that bypasses our operator. PyTorch would see only an empty tensor being made, and record that."""
    if not torch.compiler.is_dynamo_compiling() and (
        name := _transform_of([x for x in arrays if isinstance(x, Tensor)])
    ):
        exporter = "ONNX export" if torch.onnx.is_in_onnx_export() else name
        raise ArgumentError(f"{what} cannot be used under {exporter}, which cannot see what its kernel computes")


def refuse_gradients(what: str, arrays: Sequence[Any]) -> None:
    refuse_transforms(what, arrays)
    if needs_gradients(arrays):
        raise ArgumentError(f"a tensor requires grad, but {what} has no gradient")
