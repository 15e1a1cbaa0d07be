"""What a target's name stands for on this machine."""

from __future__ import annotations

from dataclasses import dataclass

from graph_ops.errors import ArgumentError
from graph_ops.runtime import cpu
from graph_ops.runtime.cuda import devices

TARGETS = ("auto", "cpu", "cuda", "cuda-sim")
_ASSUMED_ARCHITECTURE = "sm_90"


@dataclass(frozen=True)
class Target:
    name: str  # "cpu", "cuda" or "cuda-sim"
    variant: str  # the instruction set and caches, or the GPU architecture
    device: int = 0
    tune: bool = False


def check_target(name: object) -> None:
    if name is not None and (not isinstance(name, str) or name not in TARGETS):
        raise ArgumentError(f"target is {name!r}; it must be one of {', '.join(TARGETS)}")


def resolve_target(name: object, device: int | None = None, tune: bool = False) -> Target:
    """`device` is the GPU that holds the arrays, or None for host memory. "auto" and None follow the arrays."""
    check_target(name)
    if device is not None and name in ("cpu", "cuda-sim"):
        raise ArgumentError(f"target is {name!r}, but the input is on a GPU; move it, or leave target out")
    if name == "cuda-sim":
        return Target("cuda-sim", _ASSUMED_ARCHITECTURE)
    if name == "cuda" or device is not None:
        card = devices.card(device)
        return Target("cuda", card.architecture, card.number, tune)
    return Target("cpu", cpu.host_variant())


def generation_target(name: object) -> Target:
    """CUDA source can be generated with no GPU."""
    return Target("cuda", _ASSUMED_ARCHITECTURE) if name == "cuda" and not devices.is_usable() else resolve_target(name)
