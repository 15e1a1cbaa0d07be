"""torch.nn's pooling modules on our kernels, and two ways to put them into an existing model."""

from __future__ import annotations

import copy
import functools
import inspect
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import Proxy
from torch.overrides import TorchFunctionMode

import graph_ops
from graph_ops.definitions.dtypes import ALL, FLOATS, dtype_name
from graph_ops.errors import ArgumentError, ArgumentTypeError, type_name
from graph_ops.frontends import dispatch
from graph_ops.frontends.checks import integers
from graph_ops.frontends.layer_arguments import PoolArguments
from graph_ops.frontends.pytorch.jit_sizes import untraced
from graph_ops.frontends.tap_arrays import weights_like
from graph_ops.frontends.taps import TapArguments

__all__ = [
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AdaptiveAvgPool3d",
    "AdaptiveMaxPool1d",
    "AdaptiveMaxPool2d",
    "AdaptiveMaxPool3d",
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "BlurPool2d",
    "FractionalMaxPool2d",
    "FractionalMaxPool3d",
    "LPPool1d",
    "LPPool2d",
    "LPPool3d",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "MaxUnpool1d",
    "MaxUnpool2d",
    "MaxUnpool3d",
    "Replacements",
    "redirect_functional",
    "replace_pooling",
    "restore_pooling",
]

dispatch.for_torch()  # registers the operators now, not in the middle of a trace


def _is_served(name: str, x: Any) -> bool:
    """Whether our kernels take this tensor. Other kinds go to PyTorch's own code."""
    if not isinstance(x, Tensor):
        return True
    is_plain = (
        type(x) in (Tensor, nn.Parameter)
        or torch.compiler.is_compiling()
        or isinstance(x, FakeTensor | FunctionalTensor)
    )
    dtypes = (
        ALL if "max" in name and "fractional" not in name else (*FLOATS, "int64") if name.startswith("avg") else FLOATS
    )
    is_dense = x.layout == torch.strided and not x.is_nested
    return is_plain and is_dense and x.device.type in ("cpu", "cuda", "meta") and dtype_name(x) in dtypes


class _Ours:
    _family: str
    _function = ""  # its name, if that is not the family's with a rank
    _settings: tuple[str, ...]  # the attributes that the function takes after its tensors

    def _run(self: Any, *tensors: Any, **more: Any) -> Any:
        name, x = self._function or f"{self._family}{self._rank}d", tensors[0]
        if isinstance(x, Proxy) and x.tracer.root is not self and not (self._forward_hooks or self._forward_pre_hooks):  # type: ignore[attr-defined]
            # Under torch.fx, stay a leaf as PyTorch's own modules do. With hooks we cannot: they were just traced, and
            # would run twice.
            return x.tracer.create_proxy("call_module", x.tracer.path_of_module(self), tensors, more)  # type: ignore[attr-defined]
        if not _is_served(name, x):
            return super().forward(*tensors, **more)  # type: ignore[misc]
        return getattr(graph_ops, name)(*tensors, *[getattr(self, setting, None) for setting in self._settings], **more)

    def forward(self, input: Tensor) -> Any:
        return self._run(input)

    def __prepare_scriptable__(self) -> Any:
        """TorchScript cannot compile our Python, so it is given PyTorch's module."""
        plain = copy.copy(self)
        plain.__class__ = _ORIGINALS.get(type(self), type(self))
        return plain


class _MaxPool(_Ours):
    _family, _settings = "max_pool", ("kernel_size", "stride", "padding", "dilation", "ceil_mode", "return_indices")


class _AvgPool(_Ours):
    _family = "avg_pool"
    _settings = "kernel_size", "stride", "padding", "ceil_mode", "count_include_pad", "divisor_override"


class _LPPool(_Ours):
    _family, _settings = "lp_pool", ("norm_type", "kernel_size", "stride", "ceil_mode")


class _AdaptiveAvgPool(_Ours):
    _family, _settings = "adaptive_avg_pool", ("output_size",)


class _AdaptiveMaxPool(_Ours):
    _family, _settings = "adaptive_max_pool", ("output_size", "return_indices")


class _FractionalMaxPool(_Ours):
    _family = "fractional_max_pool"
    _settings = "kernel_size", "output_size", "output_ratio", "return_indices", "_random_samples"


class _MaxUnpool(_Ours):
    _family, _settings = "max_unpool", ("kernel_size", "stride", "padding")

    def forward(self, input: Tensor, indices: Tensor, output_size: list[int] | None = None) -> Any:  # type: ignore[override]
        return self._run(input, indices, output_size=output_size)


class FractionalMaxPool2d(_FractionalMaxPool, nn.FractionalMaxPool2d):
    _rank = 2


class FractionalMaxPool3d(_FractionalMaxPool, nn.FractionalMaxPool3d):
    _rank = 3


class MaxPool1d(_MaxPool, nn.MaxPool1d):
    _rank = 1


class MaxPool2d(_MaxPool, nn.MaxPool2d):
    _rank = 2


class MaxPool3d(_MaxPool, nn.MaxPool3d):
    _rank = 3


class AvgPool1d(_AvgPool, nn.AvgPool1d):
    _rank = 1


class AvgPool2d(_AvgPool, nn.AvgPool2d):
    _rank = 2


class AvgPool3d(_AvgPool, nn.AvgPool3d):
    _rank = 3


class LPPool1d(_LPPool, nn.LPPool1d):
    _rank = 1


class LPPool2d(_LPPool, nn.LPPool2d):
    _rank = 2


class LPPool3d(_LPPool, nn.LPPool3d):
    _rank = 3


class AdaptiveAvgPool1d(_AdaptiveAvgPool, nn.AdaptiveAvgPool1d):
    _rank = 1


class AdaptiveAvgPool2d(_AdaptiveAvgPool, nn.AdaptiveAvgPool2d):
    _rank = 2


class AdaptiveAvgPool3d(_AdaptiveAvgPool, nn.AdaptiveAvgPool3d):
    _rank = 3


class AdaptiveMaxPool1d(_AdaptiveMaxPool, nn.AdaptiveMaxPool1d):
    _rank = 1


class AdaptiveMaxPool2d(_AdaptiveMaxPool, nn.AdaptiveMaxPool2d):
    _rank = 2


class AdaptiveMaxPool3d(_AdaptiveMaxPool, nn.AdaptiveMaxPool3d):
    _rank = 3


class MaxUnpool1d(_MaxUnpool, nn.MaxUnpool1d):
    _rank = 1


class MaxUnpool2d(_MaxUnpool, nn.MaxUnpool2d):
    _rank = 2


class MaxUnpool3d(_MaxUnpool, nn.MaxUnpool3d):
    _rank = 3


class BlurPool2d(nn.Module):
    """A binomial blur and a stride, as in timm. Only the outputs that are kept are computed."""

    def __init__(self, channels: int | None = None, filt_size: int = 3, stride: int = 2) -> None:
        super().__init__()
        self.channels = channels
        (self.filt_size,), (self.stride,) = integers("filt_size", filt_size, 1, lowest=2), integers("stride", stride, 1)
        weights = [math.comb(self.filt_size - 1, tap) / 2 ** (self.filt_size - 1) for tap in range(self.filt_size)]
        self.register_buffer("weights", torch.tensor(weights), persistent=False)

    def forward(self, input: Tensor) -> Any:
        if self.channels is not None and not isinstance(input, Proxy):
            with untraced():
                if input.dim() in (3, 4) and input.shape[-3] != self.channels:
                    raise ArgumentError(f"the input has shape {tuple(input.shape)}, but channels is {self.channels}")
        size, padding = (self.filt_size,) * 2, (self.stride + self.filt_size - 2) // 2
        taps = TapArguments("weights", size, arrays=2)
        arguments = PoolArguments(
            "sum", 2, False, size, False, self.stride, padding, 1, False, False, False, None, taps, "mirror"
        )
        return dispatch.run(arguments, (input, *weights_like(input, [self.weights]) * 2), None, None)

    def extra_repr(self) -> str:
        return f"channels={self.channels}, filt_size={self.filt_size}, stride={self.stride}"


@functools.cache
def _roi_align_class() -> type:
    """It derives from torchvision's, which is imported only for those who use it."""
    from torchvision import ops

    class RoIAlign(_Ours, ops.RoIAlign):
        _settings = ("output_size", "spatial_scale", "sampling_ratio", "aligned")
        _function = "roi_align"

        def forward(self, input: Tensor, rois: Any) -> Any:  # type: ignore[override]
            return self._run(input, rois)

    RoIAlign.__qualname__ = "RoIAlign"
    _SWAPS[ops.RoIAlign], _ORIGINALS[RoIAlign] = RoIAlign, ops.RoIAlign
    return RoIAlign


def __getattr__(name: str) -> type:
    if name != "RoIAlign":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _roi_align_class()


_SWAPS = {getattr(nn, name): globals()[name] for name in __all__ if hasattr(nn, name)}
_ORIGINALS = {ours: theirs for theirs, ours in _SWAPS.items()}


@dataclass(frozen=True)
class Replacements:
    """Modules by their qualified names: those swapped, and those skipped with the reason."""

    replaced: list[str]
    skipped: dict[str, str]


def _modules_of(model: nn.Module) -> list[tuple[str, nn.Module]]:
    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(f"model is a {type_name(model)}; it must be a torch.nn.Module")
    return list(model.named_modules())


def restore_pooling(model: nn.Module) -> Replacements:
    """Undoes `replace_pooling`: each of our modules becomes PyTorch's, in place."""
    report = Replacements([], {})
    for name, module in _modules_of(model):
        if type(module) in _ORIGINALS:
            module.__class__ = _ORIGINALS[type(module)]
            report.replaced.append(name)
        elif isinstance(module, _Ours):
            report.skipped[name] = f"this {type(module).__name__} has its own class"
    return report


def replace_pooling(model: nn.Module) -> Replacements:
    """Swaps the model's pooling modules for ours, in place. Their hooks and settings stay."""
    if "torchvision" in sys.modules:
        _roi_align_class()
    report = Replacements([], {})
    for name, module in _modules_of(model):
        kind = type(module)
        if kind in _SWAPS and "forward" not in vars(module):
            module.__class__ = _SWAPS[kind]
            report.replaced.append(name)
        elif isinstance(module, tuple(_SWAPS)) and kind not in _SWAPS.values():
            report.skipped[name] = f"this {kind.__name__} has its own class or forward, so it may pool differently"
    return report


def _with_indices(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(function).bind(*args, **kwargs).arguments
    return function(**{**given, "return_indices": True})


def _redirects() -> dict[Any, tuple[str, Callable[..., Any]]]:
    table: dict[Any, tuple[str, Callable[..., Any]]] = {}
    for name in graph_ops.__all__:
        ours = getattr(graph_ops, name)
        if hasattr(nn.functional, name):
            table[getattr(nn.functional, name)] = name, ours
        if name.startswith("max_pool"):
            table[getattr(torch, name)] = name, ours
        if hasattr(nn.functional, f"{name}_with_indices"):
            table[getattr(nn.functional, f"{name}_with_indices")] = name, functools.partial(_with_indices, ours)
    return table


def _as_torchvision_operator(x: Any, boxes: Any, scale: float, height: int, width: int, *options: Any) -> Any:
    return graph_ops.roi_align(x, boxes, (height, width), scale, *options)


_REDIRECTS = _redirects()


class _Redirect(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, ours = _REDIRECTS.get(func, ("", func))
        is_ours = name and _is_served(name, args[0] if args else (kwargs or {}).get("input"))
        return (ours if is_ours else func)(*args, **(kwargs or {}))


def redirect_functional() -> TorchFunctionMode:
    """A context in which this thread's calls to torch.nn.functional's pooling and to `roi_align` are ours."""
    if "torchvision" in sys.modules:
        _REDIRECTS[torch.ops.torchvision.roi_align] = "roi_align", _as_torchvision_operator
    return _Redirect()
