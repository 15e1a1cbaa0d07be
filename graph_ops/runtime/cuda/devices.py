"""Finds which GPUs can run our kernels, and why the others cannot. It creates no context on any of them."""

from __future__ import annotations

import ctypes
import functools
import importlib
from dataclasses import dataclass
from typing import Any

from graph_ops import forks
from graph_ops.errors import ToolError, importing_for, one_line

OLDEST_ARCHITECTURE = 75


def _imported(name: str) -> Any:
    """Imports cuda.core under a lock. It replaces its own module spec, so Python's import lock does not protect it."""
    with forks.postponed, importing_for("a GPU"):
        return importlib.import_module(name)


core = functools.cache(functools.partial(_imported, "cuda.core"))
driver = functools.cache(functools.partial(_imported, "cuda.bindings.driver"))
nvrtc = functools.cache(functools.partial(_imported, "cuda.bindings.nvrtc"))


def driver_call(name: str, *arguments: Any) -> Any:
    """Calls the driver directly, for the few things that cuda.core does not offer."""
    status, *results = getattr(driver(), name)(*arguments)
    if status:
        raise ToolError(f"CUDA failed in {name}: {status.name}")
    return results[0] if results else None


@functools.cache
def nvrtc_version() -> tuple[int, ...]:
    try:
        return tuple(nvrtc().nvrtcVersion()[1:])
    except Exception as error:  # its errors have no public base class
        raise ToolError(f"NVRTC, which builds CUDA kernels, cannot be loaded: {one_line(error)}") from error


@dataclass(frozen=True)
class Card:
    number: int
    name: str
    architecture: str
    problem: str  # why it cannot be used, or nothing


def _card(device: Any) -> Card:
    level, problem = int(device.arch), ""
    if level < OLDEST_ARCHITECTURE:
        problem = f"older than sm_{OLDEST_ARCHITECTURE}"
    elif level not in nvrtc().nvrtcGetSupportedArchs()[1]:
        problem = f"unknown to NVRTC {'.'.join(map(str, nvrtc_version()))}"
    problem = problem and f"GPU {device.device_id} ({device.name}) is sm_{level}, which is {problem}"
    return Card(int(device.device_id), str(device.name), f"sm_{level}", problem)


@dataclass(frozen=True)
class _Survey:
    cards: tuple[Card, ...] = ()
    problem: str = ""  # why none can be used


@functools.cache
def _survey() -> _Survey:
    try:
        ctypes.CDLL("libcuda.so.1")  # with no driver, skip the slow import of cuda.core
    except OSError:
        return _Survey(problem="there is no NVIDIA driver")
    try:
        major, minor = divmod(driver_call("cuDriverGetVersion") // 10, 100)
        if major < (needed := nvrtc_version()[0]):
            return _Survey(
                problem=f"the driver is for CUDA {major}.{minor}, and kernels are built with CUDA {needed}; update it"
            )
        cards = tuple(map(_card, core().Device.get_all_devices()))
    except Exception as error:
        return _Survey(problem=one_line(error))
    problem = "" if any(not card.problem for card in cards) else "; ".join(card.problem for card in cards)
    return _Survey(cards, problem if cards else "no GPU is visible")


def is_usable() -> bool:
    return not _survey().problem


def card(number: int | None) -> Card:
    """The GPU with this number.

    The default is the thread's current one if that is usable, or else the first usable one.
    """
    cards = _survey().cards
    if not is_usable():
        raise ToolError(
            f'target "cuda" needs an NVIDIA GPU that it can use, but {_survey().problem}. '
            'Use target "cpu", or "cuda-sim" to check the CUDA kernels without one'
        )
    if number is None:
        current = int(driver_call("cuCtxGetDevice")) if int(driver_call("cuCtxGetCurrent")) else 0
        return next(card for card in (cards[current], *cards) if not card.problem)
    if not 0 <= number < len(cards):
        raise ToolError(f"GPU {number} was asked for, but the visible ones are 0 to {len(cards) - 1}")
    if cards[number].problem:
        raise ToolError(cards[number].problem)
    return cards[number]
