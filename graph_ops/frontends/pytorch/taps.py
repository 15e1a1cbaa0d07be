"""Footprints and weights for a torch input, both eagerly and under torch.compile."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from graph_ops.errors import ArgumentTypeError
from graph_ops.frontends import taps
from graph_ops.frontends.pytorch import export
from graph_ops.frontends.pytorch.dynamo import constant_result
from graph_ops.frontends.pytorch.jit_sizes import untraced
from graph_ops.frontends.pytorch.tensors import are_ordinary, parameter_for

_CHANGED = "footprint changed after torch.compile made it a constant; give it as nested tuples, which recompile"


is_compiling = torch.compiler.is_dynamo_compiling


def as_weights(weights: Any, x: Tensor) -> Tensor:
    if not isinstance(weights, Tensor):
        if torch.compiler.is_dynamo_compiling():
            weights = torch.as_tensor(weights, dtype=None if isinstance(weights, np.ndarray) else torch.float64)
        else:
            weights = torch.from_numpy(taps.as_numpy("weights", weights).astype(np.float64))
    if weights.is_complex():
        raise ArgumentTypeError(f"weights has type {weights.dtype}; it must hold real numbers or booleans")
    tensor: Tensor = weights if isinstance(x, torch.fx.Proxy) else parameter_for(weights, x)
    return tensor


def can_read(weights: Tensor) -> bool:
    """Whether its values can be looked at without waiting for a GPU, or fixing them in a traced program."""
    return are_ordinary([weights]) and weights.is_cpu


def with_unit_peak(weights: Tensor) -> Tensor:
    """See `tap_arrays._with_unit_peak`."""
    if weights.is_complex():
        return weights  # which `as_weights` refuses
    weights = weights if weights.dtype in (torch.float32, torch.float64) else weights.double()
    peak = weights.detach().abs().max()
    if export.is_under_way():  # ONNX has no frexp
        return weights / peak
    return weights / (peak / (2 * torch.frexp(peak).mantissa))


@constant_result
def _as_text(footprint: Any) -> str:
    """torch.compile follows the parts of a constant string, but not those of a constant tuple."""
    shape, text = taps.read_footprint(footprint)
    return " ".join([*map(str, shape), text])


def constant_footprint(footprint: Any) -> tuple[tuple[int, ...], str]:
    """A kernel is built for its footprint. torch.compile guards only an array's shape, so its values are asserted."""
    if not is_compiling():
        with untraced():
            return taps.read_footprint(footprint)
    tensor = torch.as_tensor(footprint) if isinstance(footprint, (Tensor, np.ndarray)) else None
    *sizes, text = _as_text(footprint if tensor is None else tensor).split(" ")
    shape = tuple([int(size) for size in sizes])
    if tensor is None:
        return shape, text
    expected = torch.tensor([bit == "1" for bit in text] or True, device=tensor.device)
    torch._assert_async(((tensor != 0).reshape(-1) == expected).all(), _CHANGED)
    return shape, text


constant_result(taps._transposed)
