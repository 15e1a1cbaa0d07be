"""Decides which kernel serves a size: one built for it, or the one that takes sizes at run time."""

from __future__ import annotations

import os
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from graph_ops import memo
from graph_ops.compiler import background
from graph_ops.definitions.run_time_windows import RunTimeWindow
from graph_ops.definitions.specs import IndexSpec, Spec, erase_sizes, has_short_rows, with_sizes
from graph_ops.errors import ArgumentError
from graph_ops.runtime import cache, cpu
from graph_ops.runtime.cuda import CudaKernel
from graph_ops.runtime.simulator import SimulatedKernel
from graph_ops.runtime.targets import Target
from graph_ops.runtime.tuning import TunedKernel

KERNEL_TYPES: dict[str, Any] = {"cpu": cpu.CpuKernel, "cuda": CudaKernel, "cuda-sim": SimulatedKernel}
CALLS_BEFORE_SPECIALISING = 16
WINDOW_SIZES_COMPILED_IN = 4


@memo.remembered
def kernel_for(spec: Spec, target: Target) -> Any:
    kind = KERNEL_TYPES[target.name]
    if target.tune:
        return TunedKernel(spec, target)
    return kind(cache.get_or_build(kind.key(spec, target.variant), lambda: kind.build(spec, target.variant)))


def _gains_nothing(spec: Spec) -> bool:
    return isinstance(spec, IndexSpec) and spec.kind in ("unpool", "take")


def _is_cached(spec: Spec, target: Target) -> bool:
    return cache.read(KERNEL_TYPES[target.name].key(spec, target.variant)) is not None


@dataclass
class _Operator:
    """What is known about one operator, over all the sizes it has met."""

    first_sizes: tuple[int, ...] | None = None
    is_general: bool = False  # whether its kernel for any size is loaded


@memo.remembered
def _operator(erased: Spec, target: Target) -> _Operator:
    return _Operator()


@memo.remembered
def _first_window_sizes(statistic: Hashable) -> set[tuple[int, ...]]:
    return set()


def is_compiled_in(window: RunTimeWindow, fixed: Spec, target: Target) -> bool:
    """Whether this window gets a kernel of its own at once, as a statistic's first few sizes do.

    Where the choice could change a result's last bits, it ignores the cache, so that a program repeats its results.
    """
    sizes = _first_window_sizes(window.statistic)
    if len(sizes) < WINDOW_SIZES_COMPILED_IN:
        sizes.add(window.size)
    return window.size in sizes or (window.is_exact and _is_cached(fixed, target))


def _specialises() -> bool:
    text = os.environ.get("GRAPH_OPS_SPECIALISE") or "1"
    if text not in ("0", "1"):
        raise ArgumentError(f"GRAPH_OPS_SPECIALISE is {text!r}; it must be 0 or 1")
    return text == "1"


class SizedKernel:
    """A `general` kernel with its sizes. If they recur, a kernel for them alone is built in the background.

    An `equivalent` spec is known to give the same bits, and is built instead.
    """

    def __init__(
        self, general: Spec, sizes: tuple[int, ...], target: Target, specialises: bool, equivalent: Spec | None = None
    ) -> None:
        self._general, self._target, self._calls, self._equivalent = general, target, 0, equivalent
        self.current = kernel_for(general, target), sizes
        self.is_final = not sizes or _gains_nothing(general) or not (specialises and _specialises())

    def _specialise(self) -> None:
        try:
            general, sizes = self.current
            specialised = kernel_for(self._equivalent or with_sizes(self._general, sizes), self._target)
            # Keep the general kernel if the specialised one would sum in another order, so that results never change
            # between calls.
            if self._equivalent or specialised.order == general.order:
                self.current = specialised, ()
        finally:
            self.is_final = True

    def next_call(self) -> tuple[Any, tuple[int, ...]]:
        """The kernel to run now, and the sizes that it takes as arguments. Read `is_final` before calling this."""
        if not self.is_final:
            self._calls += 1
            if self._calls == CALLS_BEFORE_SPECIALISING:
                background.submit(self._specialise)
        return self.current


sized_kernel = memo.remembered(SizedKernel)


@memo.remembered
def kernel_for_a_call(spec: Spec, target: Target) -> SizedKernel:
    """Most programs use only one size, so the first size that an operator meets gets a specialised kernel at once."""
    if has_short_rows(spec) and target.name == "cpu":
        return sized_kernel(spec, (), target, True)
    erased, sizes = erase_sizes(spec)
    operator = _operator(erased, target)
    operator.first_sizes = operator.first_sizes or sizes
    is_first = sizes == operator.first_sizes and not _is_cached(erased, target)
    if not (_gains_nothing(spec) or operator.is_general) and (is_first or _is_cached(spec, target)):
        return sized_kernel(spec, (), target, True)
    operator.is_general = True
    return sized_kernel(erased, sizes, target, True)
