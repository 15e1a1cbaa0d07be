"""Decides which kernel serves a size: one built for it, or the one that takes sizes at run time."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from graph_ops import memo
from graph_ops.definitions.specs import IndexSpec, Spec, erase_sizes
from graph_ops.runtime import cache, cpu
from graph_ops.runtime.cuda import CudaKernel
from graph_ops.runtime.simulator import SimulatedKernel
from graph_ops.runtime.targets import Target
from graph_ops.runtime.tuning import TunedKernel

KERNEL_TYPES: dict[str, Any] = {"cpu": cpu.CpuKernel, "cuda": CudaKernel, "cuda-sim": SimulatedKernel}
CALLS_BEFORE_SPECIALISING = 16
_NEVER_SPECIALISED = ("unpool", "take")  # they gain nothing, and under ONNX their sizes include the batch


@memo.remembered
def kernel_for(spec: Spec, target: Target) -> Any:
    kind = KERNEL_TYPES[target.name]
    if target.tune:
        return TunedKernel(spec, target)
    return kind(cache.get_or_build(kind.key(spec, target.variant), lambda: kind.build(spec, target.variant)))


def _is_cached(spec: Spec, target: Target) -> bool:
    return cache.read(KERNEL_TYPES[target.name].key(spec, target.variant)) is not None


@dataclass
class _Operator:
    """What is known about one operator, over all the sizes it has met."""

    first_sizes: tuple[int, ...] | None = None
    any_size: Any = None


@memo.remembered
def _operator(erased: Spec, target: Target) -> _Operator:
    return _Operator()


class SizedKernel:
    """Most programs use one size, so the first is specialised; later ones only if they recur."""

    def __init__(self, spec: Spec, target: Target, specialise: bool) -> None:
        self._spec, self._target, self._calls = spec, target, 0
        erased, self.sizes = erase_sizes(spec)
        operator = _operator(erased, target)
        operator.first_sizes = operator.first_sizes or self.sizes
        if isinstance(spec, IndexSpec) and spec.kind in _NEVER_SPECIALISED:
            specialise, self._calls = False, CALLS_BEFORE_SPECIALISING
        elif not specialise and operator.any_size is None:
            specialise = _is_cached(spec, target) or (
                self.sizes == operator.first_sizes and not _is_cached(erased, target)
            )
        if not specialise and operator.any_size is None:
            operator.any_size = kernel_for(erased, target)
        self._current = (kernel_for(spec, target), ()) if specialise else (operator.any_size, self.sizes)

    @property
    def is_final(self) -> bool:
        return not self._current[1] or self._calls >= CALLS_BEFORE_SPECIALISING

    def next_call(self) -> tuple[Any, tuple[int, ...]]:
        """The kernel to run now, and the sizes that it takes as arguments."""
        if self._current[1]:
            self._calls += 1
            if self._calls == CALLS_BEFORE_SPECIALISING:
                specialised = kernel_for(self._spec, self._target)
                # A size keeps its first kernel rather than move to one that sums in another order.
                if specialised.order == self._current[0].order:
                    self._current = specialised, ()
        return self._current


sized_kernel = memo.remembered(SizedKernel)
