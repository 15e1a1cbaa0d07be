"""`graph_ops::pooling`, the operator that PyTorch sees for any one window. It takes any request.

`autograd.py` adds its autograd kernel.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graph_ops.definitions.dtypes import dtype_name
from graph_ops.definitions.gradients.backward import saving_of
from graph_ops.definitions.index_problems import REGION_OPERATORS
from graph_ops.definitions.problems import reducer_of, results_of
from graph_ops.definitions.reducers.resolve import value_count
from graph_ops.definitions.requests import Request
from graph_ops.definitions.windows import Shape
from graph_ops.errors import ArgumentError, ArgumentTypeError
from graph_ops.frontends.checks import TracedSize
from graph_ops.frontends.pytorch.encoding import decode, encode
from graph_ops.frontends.pytorch.jit_sizes import is_tracing, scripted_operator, stacked
from graph_ops.frontends.pytorch.tensors import memory_of
from graph_ops.runtime.prepared import prepared

LIBRARY: Any = torch.library.Library("graph_ops", "FRAGMENT")  # type: ignore[no-untyped-call]
LIBRARY.define(
    "pooling(Tensor[] tensors, str request, SymInt[] sizes, str? target, bool tune) -> Tensor[]",
    tags=[torch.Tag.pt2_compliant_tag],
)
POOLING = torch.ops.graph_ops.pooling.default
# Calls an operator on tensors of which some have a leading batch. It takes those, which do, its size, and the rest.
Batched = Callable[..., Any]


def call_operator(request: Request, tensors: Sequence[Tensor], target: str | None, tune: bool) -> list[Tensor]:
    if target is not None and not isinstance(target, str):
        raise ArgumentTypeError(f"target is {target!r}; it must be a string")
    if not is_tracing():
        return list(POOLING(list(tensors), *encode(request), target, bool(tune)))
    # If this trace also records the backward pass, it cannot follow tensors that the autograd kernel saves.
    text, sizes = encode(request if request.is_backward else request._replace(recomputes=True))
    if any(isinstance(size, TracedSize) for size in sizes):
        return list(scripted_operator()(list(tensors), text, stacked(sizes), target, bool(tune)))
    return list(POOLING(list(tensors), text, sizes, target, bool(tune)))


class _Encoded(NamedTuple):
    text: str
    sizes: tuple[int, ...]

    def key(self) -> _Encoded:
        return self

    def request(self, arrays: Sequence[Any]) -> Request:
        return decode(*self)


def _run(tensors: Sequence[Tensor], text: str, sizes: Sequence[int], target: str | None, tune: bool) -> list[Tensor]:
    memory = memory_of(*tensors)
    return prepared(_Encoded(text, tuple(sizes)), memory, tensors, target, tune)(memory, tensors)


def _results(request: Request, tensors: Sequence[Tensor]) -> list[tuple[Shape, str]]:
    shapes, dtypes, gradient = [tuple(x.shape) for x in tensors], [*map(dtype_name, tensors)], request.gradient
    if gradient is None:
        return results_of(request, shapes, dtypes[0])
    if not request.is_backward:
        values = results_of(request, shapes, dtypes[0])[: value_count(request.reduction, dtypes[0])]
        return [*values, *((values[0][0], saved_dtype) for saved_dtype in saving_of(request, dtypes).dtypes)]
    shape, arrays = request.input_shape(shapes[0]), len(gradient.needs) - request.parameters
    inputs = [(shape, dtype) for dtype in gradient.input_dtypes[:arrays]]
    if request.parameters:
        dtypes = list(reducer_of(request, inputs[0][1], has_surrogates=True).parameter_dtypes)
        dtypes += request.window.bounds.dtypes if request.window.bounds else ()
        inputs += zip(request.parameter_shapes(shape), dtypes, strict=True)
    return [each for each, need in zip(inputs, gradient.needs, strict=True) if need]


def _fake(tensors: Sequence[Tensor], text: str, sizes: Sequence[int], target: str | None, tune: bool) -> list[Tensor]:
    # One meta tensor sends a call here, and the empty result would then pass for a real one.
    request, x, results = decode(text, sizes), tensors[0], []
    first = len(tensors) - request.parameters
    placed = (t for number, t in enumerate(tensors) if not (number >= first and t.is_cpu and x.is_cuda))
    if len(devices := {str(tensor.device) for tensor in placed}) > 1:
        raise ArgumentError(f"the tensors are on {' and '.join(sorted(devices))}; all must share a device")
    arrays = (
        sum(request.gradient.needs[: -request.parameters or None])
        if request.gradient and request.is_backward
        else math.inf
    )
    for number, (shape, dtype) in enumerate(_results(request, tensors)):
        order = request.memory_order(x.dim()) if len(shape) == x.dim() and number < arrays else range(len(shape))
        results.append(torch.empty_permuted(shape, tuple(order), dtype=getattr(torch, dtype), device=x.device))
    return results


def one_at_a_time(
    operator: Any, tensors: Sequence[Tensor], is_batched: Sequence[bool], size: int, *arguments: Any
) -> Any:
    calls = ([x[n] if has else x for x, has in zip(tensors, is_batched, strict=True)] for n in range(size))
    return [torch.stack(results) for results in zip(*(operator(given, *arguments) for given in calls), strict=True)]


def _with_leading_batch(tensors: Sequence[Tensor], is_batched: Sequence[bool], size: int, *arguments: Any) -> Any:
    """A window covers an array's last dimensions, so a mapped dimension in front is only more planes."""
    request, batched = decode(*arguments[:2]), list[Tensor]()
    first_parameter = len(tensors) - request.parameters
    needs = request.gradient.needs[len(request.gradient.needs) - request.parameters :] if request.gradient else ()
    varies = [a or (b and request.is_backward) for a, b in itertools.zip_longest(is_batched[first_parameter:], needs)]
    has_own_weights = any(axes is not None and each for axes, each in zip(request.weight_axes, varies, strict=False))
    if (
        has_own_weights
        or request.reduction.name in REGION_OPERATORS
        or any(is_batched[len(tensors) - request.bound_arrays :])
    ):
        # All planes share their weights and bounds, so a batch of those or of their gradients takes a call for each.
        return one_at_a_time(POOLING, tensors, is_batched, size, *arguments)
    for number, (x, has_batch) in enumerate(zip(tensors, is_batched, strict=True)):
        if number < first_parameter:
            x = x if has_batch else x.expand(size, *x.shape)
        elif has_batch:  # a parameter broadcasts from the right, so its batch must be moved to the planes' first place
            x = x[
                (
                    slice(None),
                    *[None] * (len(request.parameter_shapes(batched[0].shape)[number - first_parameter]) - x.dim()),
                )
            ]
        batched.append(x)
    return POOLING(batched, *arguments)


def _vmap(
    with_batch: Batched, info: Any, dims: Sequence[Any], tensors: Sequence[Tensor], *arguments: Any
) -> tuple[list[Tensor], list[int]]:
    moved = [x if dim is None else x.movedim(dim, 0) for x, dim in zip(tensors, dims[0], strict=True)]
    results = with_batch(moved, [dim is not None for dim in dims[0]], info.batch_size, *arguments)
    return results, [0] * len(results)


def _legacy_vmap(with_batch: Batched, tensors: Sequence[Tensor], *arguments: Any) -> list[Tensor]:
    """The batching behind `is_grads_batched` and vectorised Jacobians. Its fallback cannot take lists of tensors."""
    torch._C._vmapmode_increment_nesting()
    for level in range(torch._C._vmapmode_decrement_nesting(), 0, -1):
        moved = [torch._remove_batch_dim(x, level, 0, 0) for x in tensors]  # a tensor with no batch gets an empty one
        if size := max(len(x) for x in moved):
            given = [new if len(new) else old for new, old in zip(moved, tensors, strict=True)]
            results = with_batch(given, [len(x) > 0 for x in moved], size, *arguments)
            return [torch._add_batch_dim(result, 0, level) for result in results]
    raise ArgumentError("a batch of gradients is empty")


def register(operator: Any, run: Callable[..., Any], fake: Callable[..., Any], with_batch: Batched) -> None:
    torch.library.register_kernel(operator, ("cpu", "cuda"), run, lib=LIBRARY)
    torch.library.register_fake(operator, fake, lib=LIBRARY)
    torch.library.register_vmap(operator, partial(_vmap, with_batch), lib=LIBRARY)
    LIBRARY.impl(operator, partial(_legacy_vmap, with_batch), "Batched")


register(POOLING, _run, _fake, _with_leading_batch)
