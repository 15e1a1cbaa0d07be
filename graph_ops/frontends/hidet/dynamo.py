"""Our PyTorch operator, in the form that hidet's torch.compile backend calls."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import hidet
from hidet.graph.frontend.torch.registry import Registry, register_function

from graph_ops.definitions.problems import reducer_of
from graph_ops.frontends.hidet.operator import described, run_in_hidet
from graph_ops.frontends.pytorch.encoding import decode
from graph_ops.frontends.pytorch.operator import POOLING


def _pooling(tensors: Sequence[Any], text: str, sizes: Sequence[int], target: str | None, tune: bool) -> list[Any]:
    request = decode(text, sizes)._replace(order=())
    first, shapes = len(tensors) - request.parameters, request.parameter_shapes(described(tensors[0]).shape)
    dtypes = reducer_of(request, tensors[0].dtype.name).parameter_dtypes if request.parameters else ()
    parameters = [
        hidet.ops.broadcast(x.astype(t), shape) for x, t, shape in zip(tensors[first:], dtypes, shapes, strict=True)
    ]
    return run_in_hidet(request, [*tensors[:first], *parameters])


def register() -> None:
    for operator in (POOLING, POOLING.overloadpacket):
        if operator not in Registry.registered_functions:
            register_function(operator)(_pooling)
