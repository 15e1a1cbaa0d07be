"""Notices when anything that a function can read has changed: globals, closures, and the attributes that it names."""

from __future__ import annotations

import dis
import enum
import functools
import numbers
import operator
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

_UNCHANGING = (type(None), numbers.Number, str, bytes, range, enum.Enum, np.generic, np.dtype, np.ufunc)
_PURE_PACKAGES = {
    "graph_ops",
    "builtins",
    "math",
    "operator",
    "_operator",
    "functools",
    "_functools",
    "itertools",
    "numpy",
    "hidet",
    "typing",
    "abc",
}
_UNPREDICTABLE_NAMES = {
    "getattr",
    "globals",
    "vars",
    "eval",
    "exec",
    "open",
    "input",
    "next",
    "random",
    "load",
    "loadtxt",
    "__dict__",
    "__getattr__",
}
_PLAIN_NEW: Any = object.__new__  # of a class that keeps its state in attributes
_MOST_OBJECTS, _LARGEST_ARRAY = 300, 1 << 12
_NOT_IN_A_TRACE = ("__init__", "__post_init__", "__repr__", "__setattr__", "__delattr__", "__eq__", "__hash__")
_IMPORT, _ABSENT = dis.opmap["IMPORT_NAME"], object()


class UnknowableError(Exception):
    """Something was met whose changes cannot be seen cheaply."""


def _names_in(code: types.CodeType) -> Iterator[str]:
    if any(opcode == _IMPORT for opcode in code.co_code[::2]):
        raise UnknowableError
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names_in(inner) if isinstance(inner, types.CodeType) else ()


def _is_pure(module: object) -> bool:
    is_known = str(module).partition(".")[0] in _PURE_PACKAGES and "random" not in str(module)
    return is_known or module == "torch.nn.modules.module"


class Snapshot:
    """Of what can be reached from `roots` through `names`, and through those that the functions so found mention."""

    def __init__(self, roots: Iterable[object], names: Iterable[str]) -> None:
        self._names, self._seen = set(names), dict[int, object]()
        self._spaces: list[Mapping[str, Any]] = []
        self._attributes: list[tuple[object, str, object]] = []
        self._collections: list[tuple[Any, list[object]]] = []
        self._arrays: list[tuple[Any, bytes]] = []
        waiting = list(roots)
        while waiting:
            value = waiting.pop()
            self._seen[id(value)] = value
            waiting += self._reached_from(value)
            waiting = [each for each in waiting if id(each) not in self._seen]
            if not waiting:
                waiting = [
                    v
                    for space in self._spaces
                    for n, v in space.items()
                    if self._matters(n, v) and id(v) not in self._seen
                ]
            if len(self._seen) > _MOST_OBJECTS or not self._names.isdisjoint(_UNPREDICTABLE_NAMES):
                raise UnknowableError
        self._entries = [(s, n, v) for s in self._spaces for n, v in s.items() if self._matters(n, v)]
        self._absent = [(space.keys(), self._names - space.keys()) for space in self._spaces]

    def _matters(self, name: str, value: object) -> bool:
        is_called_unnamed = (
            name.startswith("__") and name not in _NOT_IN_A_TRACE and isinstance(value, types.FunctionType)
        )
        return name in self._names or is_called_unnamed

    def _watched(self, owner: object, *names: str) -> list[object]:
        self._attributes += [(owner, name, getattr(owner, name)) for name in names]
        return [getattr(owner, name) for name in names]

    def _reached_from(self, value: Any) -> Iterable[object]:
        if isinstance(value, _UNCHANGING):
            return ()
        if isinstance(value, tuple | frozenset):
            return [type(value), *value]
        if type(value) in (list, set, dict):
            views: list[Any] = [value.keys(), value.values()] if isinstance(value, dict) else [value]
            self._collections += [(view, list(view)) for view in views]
            return [item for view in views for item in view]
        if type(value) is np.ndarray and value.nbytes <= _LARGEST_ARRAY and not value.dtype.hasobject:
            self._arrays.append((value, value.tobytes()))
            return ()
        if isinstance(value, types.MethodType | staticmethod | classmethod):
            return value.__func__, getattr(value, "__self__", None)
        if isinstance(value, property | functools.partial):
            return [value.fget] if isinstance(value, property) else [value.func, value.args, value.keywords]
        if isinstance(value, types.ModuleType):
            if not _is_pure(value.__name__):
                self._spaces.append(vars(value))
            return ()
        if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType) and _is_pure(value.__module__):
            return ()
        if isinstance(value, types.FunctionType):
            self._names.update(_names_in(value.__code__))
            self._spaces += [value.__globals__] * all(space is not value.__globals__ for space in self._spaces)
            defaults = [name for name in ("__defaults__", "__kwdefaults__") if getattr(value, name)]
            cells = [held for cell in value.__closure__ or () for held in self._watched(cell, "cell_contents")]
            return [*cells, *self._watched(value, "__code__", *defaults)[1:]]
        if isinstance(value, type):
            self._spaces.append(vars(value))
            return value.__bases__
        if hasattr(value, "__dict__") and (type(value).__new__ is _PLAIN_NEW or type(value) is types.SimpleNamespace):
            if hasattr(type(value), "__getattr__"):
                raise UnknowableError
            self._spaces.append(vars(value))
            return [] if type(value) is types.SimpleNamespace else [type(value)]
        raise UnknowableError

    def holds(self) -> bool:
        for space, name, value in self._entries:
            if space.get(name, _ABSENT) is not value:
                return False
        for owner, name, value in self._attributes:
            if getattr(owner, name) is not value:
                return False
        for present, names in self._absent:
            if not present.isdisjoint(names):
                return False
        for collection, items in self._collections:
            if len(collection) != len(items) or not all(map(operator.is_, collection, items)):
                return False
        return not self._arrays or all(array.tobytes() == content for array, content in self._arrays)
