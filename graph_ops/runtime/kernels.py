"""Decides which kernel serves a size: one built for it, or the one that takes sizes at run time.

The choice depends on earlier calls and on the cache, and a result's bits must not. So the kernel for any size defines
them, and another serves in its place only if the arithmetic is exact, or if it combines the taps in the same order.
"""

from __future__ import annotations

import os
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from graph_ops import compiler, memo
from graph_ops.compiler import background
from graph_ops.definitions.broadcasts import with_broadcasts
from graph_ops.definitions.requests import Request
from graph_ops.definitions.run_time_windows import RunTimeWindow, run_time_window
from graph_ops.definitions.specs import (
    ChainSpec,
    IndexSpec,
    PoolSpec,
    Problem,
    RegionSpec,
    Spec,
    bounds_of,
    erase_sizes,
    has_short_rows,
    reducers_of,
    with_sizes,
)
from graph_ops.definitions.windows import Shape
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


@memo.remembered
def details_of(spec: Spec, target: Target) -> dict[str, Any]:
    """How the scheduler lowers a spec, without compiling it."""
    language = "cpu" if target.name == "cpu" else "cuda"

    def generated() -> cache.Entry:
        details = compiler.generate(spec, language, target.variant)[1]
        return cache.Entry(b"", {name: details[name] for name in ("order", "rules", "grouping")})

    return cache.get_or_build(cache.key_of("details", language, spec, target.variant), generated).details


def _is_exact(spec: Spec) -> bool:
    return isinstance(spec, PoolSpec | ChainSpec) and all(reducer.is_exact for reducer in reducers_of(spec))


def _gives_the_same_bits(spec: Spec, general: Spec, target: Target) -> bool:
    return (
        spec == general or _is_exact(general) or kernel_for(spec, target).order == details_of(general, target)["order"]
    )


def _gains_nothing(spec: Spec) -> bool:
    only_moves = isinstance(spec, IndexSpec) and spec.kind in ("unpool", "take")
    return only_moves or isinstance(spec, RegionSpec) or bounds_of(spec) is not None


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


def _is_compiled_in(window: RunTimeWindow, fixed: Spec, target: Target) -> bool:
    """Whether this window gets a kernel of its own at once, as a statistic's first few sizes do."""
    sizes = _first_window_sizes(window.statistic)
    if len(sizes) < WINDOW_SIZES_COMPILED_IN:
        sizes.add(window.size)
    if not (window.size in sizes or _is_cached(fixed, target)):
        return False
    if _is_exact(fixed):
        return True
    specialised, general = (details_of(erase_sizes(spec)[0], target) for spec in (fixed, window.problem.spec))
    return bool(specialised["order"] == general["order"])


class Sizing(NamedTuple):
    """What a caller asks of the choice."""

    any_size: bool = False  # start on the kernel for any size
    equivalent: Spec | None = None  # it computes the same, and is built when the size recurs
    general: tuple[Spec, tuple[int, ...]] | None = None  # a model's own kernel for any size, and these sizes for it


ANY_KERNEL = Sizing()


def problem_to_run(
    request: Request,
    shapes: Sequence[Shape],
    dtypes: Sequence[str],
    problem: Problem,
    repeated: Sequence[Sequence[bool]],
    target: Target,
) -> tuple[Problem, Sizing]:
    """On the CPU, a box's later sizes share a kernel that takes the window's size at run time.

    `repeated` is as for `with_broadcasts`.
    """
    fixed = with_broadcasts(problem, repeated)
    window = run_time_window(request, shapes, dtypes, fixed) if target.name == "cpu" else None
    if window is None or _is_compiled_in(window, fixed.spec, target):
        return fixed, ANY_KERNEL
    return with_broadcasts(window.problem, repeated), Sizing(True, fixed.spec)


def _specialises() -> bool:
    text = os.environ.get("GRAPH_OPS_SPECIALISE") or "1"
    if text not in ("0", "1"):
        raise ArgumentError(f"GRAPH_OPS_SPECIALISE is {text!r}; it must be 0 or 1")
    return text == "1"


class SizedKernel:
    """A `general` kernel with its sizes. If they recur, a kernel for them alone is built in the background.

    An `equivalent` spec computes the same, and is built instead.
    """

    def __init__(
        self, general: Spec, sizes: tuple[int, ...], target: Target, specialises: bool, equivalent: Spec | None = None
    ) -> None:
        self._general, self._target, self._calls, self._equivalent = general, target, 0, equivalent
        self.current = kernel_for(general, target), sizes
        self.is_final = not sizes or _gains_nothing(general) or not (specialises and _specialises())

    def _specialise(self) -> None:
        try:
            spec = self._equivalent or with_sizes(self._general, self.current[1])
            if _gives_the_same_bits(spec, self._general, self._target):
                self.current = kernel_for(spec, self._target), ()
        finally:
            self.is_final = True

    def next_call(self) -> tuple[Any, tuple[int, ...]]:
        """The kernel to run now, and the sizes that it takes as arguments. Read `is_final` before calling this."""
        if not self.is_final:
            self._calls += 1
            if self._calls == CALLS_BEFORE_SPECIALISING:
                background.submit(self._specialise)
        return self.current


_sized_kernel = memo.remembered(SizedKernel)


def _is_built_at_once(spec: Spec, erased: Spec, sizes: tuple[int, ...], target: Target) -> bool:
    """Most programs use only one size, so the first size that an operator meets gets a specialised kernel at once."""
    if _gains_nothing(spec):
        return False
    if has_short_rows(spec) and target.name == "cpu":
        return True
    if isinstance(spec, PoolSpec) and any(spec.broadcasts) and not _is_exact(spec):
        return True  # with run-time sizes only the general rule reads a broadcast, and it sums in another order
    operator = _operator(erased, target)
    operator.first_sizes = operator.first_sizes or sizes
    is_first = sizes == operator.first_sizes and not _is_cached(erased, target)
    is_wanted = not operator.is_general and (is_first or _is_cached(spec, target))
    if is_wanted and _gives_the_same_bits(spec, erased, target):
        return True
    operator.is_general = True
    return False


@memo.remembered
def sized_kernel(spec: Spec, target: Target, sizing: Sizing, is_worker: bool) -> SizedKernel:
    """A worker runs one of many blocks side by side, so it takes the kernel for any size, and builds no other."""
    erased, sizes = sizing.general or erase_sizes(spec)
    is_free = not (sizing.any_size or sizing.general or is_worker)
    if target.tune or (is_free and _is_built_at_once(spec, erased, sizes, target)):
        return _sized_kernel(spec, (), target, True)
    return _sized_kernel(erased, sizes, target, not is_worker, sizing.equivalent)
