"""Elementwise expressions as plain data, which can key the cache and cross to the compiler's process."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field


@dataclass(frozen=True, eq=False, repr=False)
class Term:
    """An operator of `definitions/elementwise.py`, a constant, or a leaf such as source, operand or pooled.

    One with a `dtype` is rounded to it; without, it has its operands' type. Terms share their parts, so they are
    compared by a digest.
    """

    op: str
    dtype: str = ""
    args: tuple[Term, ...] = ()
    value: int | str = 0  # which leaf of its kind; or a number as text, so that -0.0 != 0.0
    _digest: str = field(init=False)

    def __post_init__(self) -> None:
        text = repr((self.op, self.dtype, self.args, self.value))
        object.__setattr__(self, "_digest", hashlib.blake2b(text.encode(), digest_size=16).hexdigest())

    def __repr__(self) -> str:
        return f"{self.op}:{self._digest}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Term) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    @staticmethod
    def constant(value: float, dtype: str = "") -> Term:
        return Term("constant", dtype, value=repr(value))

    def cast(self, dtype: str) -> Term:
        return self if dtype == self.dtype else Term("Cast", dtype, (self,))
