"""torch.nn's pooling modules on our kernels, and two ways to put them into an existing model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

import graph_ops
import graph_ops.pytorch.functions  # registers the operators now, not in the middle of a trace
from graph_ops.errors import ArgumentTypeError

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
]


def _ours(module: Any, family: str) -> Any:
    return getattr(graph_ops, f"{family}{module._rank}d")


class _MaxPool:
    def forward(self: Any, input: Tensor) -> Any:
        return _ours(self, "max_pool")(
            input, self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode, self.return_indices
        )


class _AvgPool:
    def forward(self: Any, input: Tensor) -> Any:
        return _ours(self, "avg_pool")(
            input,
            self.kernel_size,
            self.stride,
            self.padding,
            self.ceil_mode,
            self.count_include_pad,
            getattr(self, "divisor_override", None),
        )


class _LPPool:
    def forward(self: Any, input: Tensor) -> Any:
        return _ours(self, "lp_pool")(input, self.norm_type, self.kernel_size, self.stride, self.ceil_mode)


class _AdaptiveAvgPool:
    def forward(self: Any, input: Tensor) -> Any:
        return _ours(self, "adaptive_avg_pool")(input, self.output_size)


class _AdaptiveMaxPool:
    def forward(self: Any, input: Tensor) -> Any:
        return _ours(self, "adaptive_max_pool")(input, self.output_size, self.return_indices)


class _MaxUnpool:
    def forward(self: Any, input: Tensor, indices: Tensor, output_size: list[int] | None = None) -> Any:
        return _ours(self, "max_unpool")(input, indices, self.kernel_size, self.stride, self.padding, output_size)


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


_SWAPS = {getattr(nn, name): globals()[name] for name in __all__ if hasattr(nn, name)}
_NOT_OFFERED = (nn.FractionalMaxPool2d, nn.FractionalMaxPool3d)


@dataclass(frozen=True)
class Replacements:
    """Modules by their qualified names: those swapped, and those skipped with the reason."""

    replaced: list[str]
    skipped: dict[str, str]


def replace_pooling(model: nn.Module) -> Replacements:
    """Swaps the model's pooling modules for ours, in place. Their hooks and settings stay."""
    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")
    report = Replacements([], {})
    for name, module in model.named_modules():
        kind = type(module)
        if kind in _SWAPS and "forward" not in vars(module):
            module.__class__ = _SWAPS[kind]
            report.replaced.append(name)
        elif isinstance(module, _NOT_OFFERED):
            report.skipped[name] = f"graph_ops has no {kind.__name__}"
        elif isinstance(module, tuple(_SWAPS)) and kind not in _SWAPS.values():
            report.skipped[name] = f"this {kind.__name__} has its own class or forward, so it may pool differently"
    return report


def _with_indices(function: Callable[..., Any], position: int, *args: Any, **kwargs: Any) -> Any:
    return function(*args[:position], **{**kwargs, "return_indices": True})


def _redirects() -> dict[Any, Callable[..., Any]]:
    table: dict[Any, Callable[..., Any]] = {}
    for name in graph_ops.__all__:
        ours = getattr(graph_ops, name)
        if hasattr(nn.functional, name):
            table[getattr(nn.functional, name)] = ours
        if name.startswith("max_pool"):
            table[getattr(torch, name)] = ours
        if hasattr(nn.functional, f"{name}_with_indices"):
            table[getattr(nn.functional, f"{name}_with_indices")] = partial(
                _with_indices, ours, 2 if "adaptive" in name else 6
            )
    return table


_REDIRECTS = _redirects()


class _Redirect(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _REDIRECTS.get(func, func)(*args, **(kwargs or {}))


def redirect_functional() -> TorchFunctionMode:
    """A context in which this thread's calls to torch.nn.functional's pooling run on our kernels."""
    return _Redirect()
