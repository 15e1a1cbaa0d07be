"""A short cut for ordinary eager calls, which spares them the dispatcher and the argument checks.

It runs the same kernels as the operators. Anything that traces or intercepts calls takes those instead.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from graph_ops import memo
from graph_ops.definitions.dtypes import dtype_name
from graph_ops.definitions.gradients import gradient_problem
from graph_ops.definitions.pools import Pool
from graph_ops.definitions.specs import Problem
from graph_ops.pytorch import autograd
from graph_ops.pytorch.settings import Settings
from graph_ops.pytorch.tensors import in_huge_pages, memory_on
from graph_ops.runtime.execution import complete
from graph_ops.runtime.gate import Gate
from graph_ops.runtime.plan import Outcome, plan_for

_PLAIN = (Tensor, torch.nn.Parameter)
_UINT16_PLANE = 2**16 - 1  # the last value is left for a window that holds nothing


def is_ordinary(x: Tensor) -> bool:
    """Whether the tensor has plain memory, and nothing is tracing or intercepting what is done to it."""
    c = torch._C
    return (
        type(x) in _PLAIN
        and (x.is_cpu or x.is_cuda)
        and x.layout is torch.strided
        and not (x.is_neg() or x.is_nested or c._is_torch_function_mode_enabled())
        and not (c._len_torch_dispatch_stack() or c._are_functorch_transforms_active())
        and not (c._is_tracing() or forward_ad._current_level >= 0)
        and c._has_storage(x)
        and not x._is_zerotensor()
    )


class Kernel:
    """`permuted` tensors have their channels second in their shapes, and last in memory."""

    def __init__(self, problem: Problem, settings: Settings, device: torch.device, permuted: bool) -> None:
        self._memory, self._device, self._permuted = memory_on(device), device, permuted
        self._plan = plan = plan_for(problem, settings.target, self._memory.device, settings.tune)
        self._gate = Gate([form.with_last_axis_second() for form in plan.gate.forms]) if permuted else plan.gate
        forms = [(form.shape, form.strides, getattr(torch, form.dtype)) for form in self._gate.forms]
        self.inputs = [(shape, dtype, device) for shape, _, dtype in forms[: len(problem.input_shapes)]]
        self._outputs = forms[len(self.inputs) :][: len(plan.results)]

    def takes(self, *tensors: Tensor) -> bool:
        return [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors] == self.inputs

    def __call__(self, *tensors: Tensor, allocated: Sequence[Tensor] = ()) -> list[Tensor]:
        """The `allocated` inputs come last, and were just made from `self.inputs`."""
        outputs = [
            in_huge_pages(torch.empty_strided(shape, strides, dtype=dtype, device=self._device))
            for shape, strides, dtype in self._outputs
        ]
        outcome = self._plan.run(self._memory, tensors, (*allocated, *outputs), gate=self._gate)
        if outcome is not Outcome.DONE:
            read, written = (
                [x.movedim(1, -1) if self._permuted else x for x in own] for own in ((*tensors, *allocated), outputs)
            )
            complete(self._plan, self._memory, read, written, outcome)
        return outputs


class PreparedCall:
    """For one shape, type, layout and device. `permuted` tensors are stored channels-last."""

    def __init__(self, x: Tensor, pool: Pool, settings: Settings, permuted: bool) -> None:
        self._pool, self.settings, self.permuted, self.device = pool, settings, permuted, x.device
        self._shape, self._dtype = tuple((x.movedim(1, -1) if permuted else x).shape), dtype_name(x)
        is_small = math.prod(pool.layout(self._shape).spatial) <= _UINT16_PLANE
        if pool.index_dtype == "int32" and is_small and x.is_cpu and settings.target in (None, "auto", "cpu"):
            self._pool = replace(pool, index_dtype="uint16")  # only the gradient sees them
        self.forward = Kernel(self._pool.problem(self._shape, self._dtype), settings, self.device, permuted)

    @memo.lazy_property
    def _backward(self) -> Kernel:
        return Kernel(gradient_problem(self._pool, self._shape, self._dtype), self.settings, self.device, self.permuted)

    def backward(self, gradient: Tensor, *saved: Tensor) -> Tensor | None:
        if not gradient.numel() or torch.is_grad_enabled() or not all(map(is_ordinary, (gradient, *saved))):
            return None
        # A hook may hand back other tensors than were saved.
        return self._backward(gradient, *saved)[0] if self._backward.takes(gradient, *saved) else None

    def __call__(self, x: Tensor, needs_gradient: bool) -> Sequence[Tensor]:
        return _Pool.apply(x, self) if needs_gradient else self.forward(x)


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, call: PreparedCall) -> tuple[Tensor, ...]:
        ctx.call, results = call, call.forward(x)
        autograd.save(ctx, call.settings, x, results, call.permuted)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, *_: Any) -> tuple[Tensor | None, None]:
        return autograd.input_gradient(ctx, gradient, ctx.call.backward), None
