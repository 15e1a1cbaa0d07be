"""In-memory caches. Each is bounded, and `forget` clears them all."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

CAPACITY = 4096
Result = TypeVar("Result")
Function = TypeVar("Function", bound=Callable[..., Any])

_by_key: dict[Any, Any] = {}
_clearers: list[Callable[[], None]] = [_by_key.clear]


def remembered(function: Function) -> Function:
    cached = functools.lru_cache(CAPACITY)(function)
    _clearers.append(cached.cache_clear)
    return cast(Function, cached)


class lazy_property(Generic[Result]):
    """`functools.cached_property` without its lock, which Python 3.11 shares across a class and a fork can inherit."""

    def __init__(self, compute: Callable[[Any], Result]) -> None:
        self._compute = compute

    def __get__(self, instance: object, owner: type) -> Result:
        found: Result = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return found


def table() -> dict[Any, Any]:
    """A dict that `forget` clears. Fill it with `remember`."""
    _clearers.append((found := dict[Any, Any]()).clear)
    return found


def remember(cache: dict[Any, Any], key: Any, value: Result) -> Result:
    """Stores the value unless it is None. A full cache starts afresh."""
    if value is not None:
        if len(cache) >= CAPACITY:
            cache.clear()
        cache[key] = value
    return value


def forget() -> None:
    for clear in _clearers:
        clear()


def recall(key: Any, prepare: Callable[..., Result], *arguments: Any) -> Result:
    """The cache of prepared calls. A key is made of a user's arguments, so it may not be hashable."""
    try:
        found: Result | None = _by_key.get(key)
    except TypeError:
        return prepare(*arguments)  # an unhashable argument is never valid, and the checks will name it
    return remember(_by_key, key, prepare(*arguments)) if found is None else found
