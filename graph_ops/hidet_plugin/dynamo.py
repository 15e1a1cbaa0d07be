"""Our torch.library operators, in the form that hidet's torch.compile backend calls."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from hidet.graph.frontend.torch.registry import Registry, register_function

import graph_ops.pytorch.functions  # noqa: F401  (registers the operators)
from graph_ops.definitions.index_problems import fractional_problem, unpool_problem
from graph_ops.definitions.layouts import Layout
from graph_ops.hidet_plugin.operator import apply
from graph_ops.pytorch.settings import Settings, pool_of


def _pooled(tensors: Sequence[Any], arguments: Sequence[Any]) -> list[Any]:
    return apply(
        lambda shapes, dtypes: pool_of(Settings.of(arguments), dtypes[0]).problem(shapes[0], dtypes[0]), tensors
    )


def _pool(x: Any, *arguments: Any) -> tuple[Any, ...]:
    return (*_pooled([x], arguments), None)[:2]


def _reduce(x: Any, parameters: Any, *arguments: Any) -> Any:
    return _pooled([x, *parameters], arguments)[0]


def _unpool(x: Any, indices: Any, size: Any, channels_last: Any, target: Any) -> Any:
    def describe(shapes: Any, dtypes: Any) -> Any:
        return unpool_problem(
            Layout.of(shapes[0], len(size), channels_last), tuple(size), dtypes[0], shapes[1], dtypes[1]
        )

    return apply(describe, [x, indices])[0]


def _fractional_pool(x: Any, samples: Any, kernel: Any, size: Any, target: Any) -> Any:
    return apply(
        lambda shapes, dtypes: fractional_problem(shapes[0], dtypes[0], tuple(kernel), tuple(size)), [x, samples]
    )


def register() -> None:
    functions = {
        "pool": _pool,
        "adaptive_pool": _pool,
        "reduce": _reduce,
        "unpool": _unpool,
        "fractional_pool": _fractional_pool,
    }
    for name, function in functions.items():
        for operator in (packet := getattr(torch.ops.graph_ops, name), packet.default):
            if operator not in Registry.registered_functions:
                register_function(operator)(function)
