"""`graph_ops::fused`, the operator that runs a chain, and its gradients.

A backward pass needs each window's inputs. So when a gradient is recorded, every window is a call of its own, and only
the elementwise steps between them are fused, in both directions.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graph_ops import memo
from graph_ops.definitions.chain_problems import allows_order, data_of, parameters_of, rank_of
from graph_ops.definitions.chains import ChainStep, TermChain, padded, run_steps, steps_of
from graph_ops.definitions.dtypes import dtype_name
from graph_ops.definitions.gradients.chains import backward_chain, tangent_chain
from graph_ops.definitions.index_problems import INDEX_OPERATORS
from graph_ops.definitions.requests import Request
from graph_ops.definitions.terms import subterms
from graph_ops.errors import ArgumentError
from graph_ops.frontends.pytorch.autograd import apply, below_autograd, record, recorded, with_gradients
from graph_ops.frontends.pytorch.derivatives import Derivative, Optionals, Tensors
from graph_ops.frontends.pytorch.encoding import decode_chain, encode_chain
from graph_ops.frontends.pytorch.operator import LIBRARY, one_at_a_time, register
from graph_ops.frontends.pytorch.tensors import are_ordinary, memory_of
from graph_ops.runtime.chains import fusible_steps, memory_order, order_of, prepared_chain

LIBRARY.define(
    "fused(Tensor[] tensors, str chain, SymInt[] sizes, str? target) -> Tensor[]", tags=[torch.Tag.pt2_compliant_tag]
)
FUSED = torch.ops.graph_ops.fused.default


@memo.remembered
def _data(chain: TermChain) -> list[int]:
    return [int(term.value) for term in data_of(chain)]


@memo.remembered
def training_steps(chain: TermChain) -> list[ChainStep]:
    return [*steps_of(chain, lambda pool: True)]


class _ElementwiseDerivative(Derivative):
    def __init__(self, chain: TermChain, needs: tuple[bool, ...], target: str | None) -> None:
        self._chain, self._needs, self._target = chain, needs, target

    def saved(self, inputs: Tensors, results: Tensors) -> Tensors:
        return inputs

    def _derived(self, chain: TermChain, saved: Tensors, given: Tensors) -> Tensors:
        count = len(self._chain.dtypes)
        return run_chain(chain, [*saved[:count], *given, *saved[count:]], self._target) if chain.results else ()

    def vjp(self, saved: Tensors, gradients: Optionals) -> Optionals:
        """Results of different shapes are taken apart, since an input's gradient is summed over each one's own."""
        wanted, left = (
            tuple(n for n, need in enumerate(self._needs) if need),
            {n: g for n, g in enumerate(gradients) if g is not None},
        )
        totals: list[Any] = [None] * len(saved)
        while left:
            shape = next(iter(left.values())).shape
            alike = {number: left.pop(number) for number in list(left) if left[number].shape == shape}
            backward, places = backward_chain(self._chain, tuple(alike), wanted)
            for place, found in zip(places, self._derived(backward, saved, [*alike.values()]), strict=True):
                number = wanted[place]
                found = found.sum_to_size(saved[number].shape)
                totals[number] = found if totals[number] is None else totals[number] + found
        return [
            torch.zeros_like(x) if need and total is None else total
            for x, need, total in zip(saved, self._needs, totals, strict=True)
        ]

    def jvp(self, saved: Tensors, tangents: Optionals) -> Optionals:
        given = {number: tangent for number, tangent in enumerate(tangents) if tangent is not None}
        chain, places = tangent_chain(self._chain, tuple(given))
        found, shapes = (
            dict(zip(places, self._derived(chain, saved, [*given.values()]), strict=True)),
            self._chain.shapes([x.shape for x in saved]),
        )
        return [found[n].expand(shapes[term]) if n in found else None for n, term in enumerate(self._chain.results)]


def _in_steps(chain: TermChain, tensors: Tensors, target: str | None) -> list[Tensor]:
    def run(work: TermChain | Request, inputs: Tensors) -> Tensors:
        if isinstance(work, TermChain):
            return run_chain(work, inputs, target)
        (x, *others), count = inputs, len(inputs) - work.parameters
        if work.reduction.name not in INDEX_OPERATORS:  # the other inputs of a statistic broadcast
            others[: count - 1] = [each.expand_as(x) for each in others[: count - 1]]
        return apply(_InItsOrder(work), [x, *others], target, False)

    return run_steps(chain, training_steps(chain), tensors, run)


class _InItsOrder(NamedTuple):
    """A chain's request has no order of its own, so a call of it alone takes its input's."""

    alone: Request

    def key(self) -> tuple[Any, ...]:
        return "alone", self.alone.key()

    def request(self, arrays: Sequence[Any]) -> Request:
        x, request = arrays[0], self.alone
        if request.reduction.name in INDEX_OPERATORS or x.is_contiguous():
            return request
        order = order_of(x.shape, x.stride())
        if len(request.window.axes) < x.dim() and order[0] == 0:
            order = tuple(number - 1 for number in order[1:])
        is_usable = len(order) == len(request.window.axes) and allows_order(request, dtype_name(x), order)
        return request._replace(order=order) if is_usable else request


def _without_unrelated_gradients(chain: TermChain, needs: Sequence[bool], results: Tensors) -> list[Tensor]:
    return [
        y if is_related else y.detach() for y, is_related in zip(results, _related(chain, tuple(needs)), strict=True)
    ]


@memo.remembered
def _related(chain: TermChain, needs: tuple[bool, ...]) -> list[bool]:
    """Whether each result depends on an input that needs a gradient, and is not detached."""
    roots = (each.args[0] if each.op == "cast" else each for each in chain.results)
    return [
        root.op != "stop_gradient" and any(term.op == "array" and needs[int(term.value)] for term in subterms([root]))
        for root in roots
    ]


def _launch(chain: TermChain, tensors: Tensors, target: str | None) -> list[Tensor]:
    memory = memory_of(tensors[_data(chain)[0]], *tensors)
    return prepared_chain(chain, memory, tensors, target)(memory, tensors)  # type: ignore[no-any-return]


def run_chain(chain: TermChain, tensors: Tensors, target: str | None) -> list[Tensor]:
    """Ordinary eager calls skip PyTorch's dispatcher."""
    if not are_ordinary(tensors):
        return list(FUSED(list(tensors), *encode_chain(chain), target))
    if not any(needs := with_gradients(tensors)):
        return _launch(chain, tensors, target)
    if chain.pools:
        return _in_steps(chain, tensors, target)
    results = record(_ElementwiseDerivative(chain, needs, target), partial(_launch, chain, target=target), *tensors)
    return _without_unrelated_gradients(chain, needs, results)


def _checked(tensors: Tensors, text: str, sizes: Sequence[int]) -> TermChain:
    chain = decode_chain(text, sizes)
    if len(tensors) != (count := len(chain.dtypes) + sum(map(bool, chain.numbers))):
        raise ArgumentError(f"the stored fused function takes {count} tensors, and was given {len(tensors)}")
    return chain


def _run(tensors: Tensors, text: str, sizes: Sequence[int], target: str | None) -> list[Tensor]:
    results = _launch(chain := _checked(tensors, text, sizes), tensors, target)
    return [y.contiguous() for y in results] if fusible_steps(chain, False) else results


def _fake(tensors: Tensors, text: str, sizes: Sequence[int], target: str | None) -> list[Tensor]:
    chain, shapes = _checked(tensors, text, sizes), [tuple(x.shape) for x in tensors]
    found, rank, device = chain.shapes(shapes), rank_of(chain, shapes), tensors[_data(chain)[0]].device
    order = () if fusible_steps(chain, False) else memory_order(chain, shapes, [x.stride() for x in tensors])
    results = []
    for term in chain.results:
        whole = torch.empty_permuted(
            padded(found[term], rank), order or tuple(range(rank)), dtype=getattr(torch, term.dtype), device=device
        )
        results.append(
            whole
            if len(found[term]) == rank
            else whole.new_empty_strided(found[term], whole.stride()[rank - len(found[term]) :])
        )
    return results


def _with_leading_batch(tensors: Tensors, is_batched: Sequence[bool], size: int, *arguments: Any) -> Any:
    """The batch becomes a first dimension of all the data. A batch of weights takes a call for each."""
    chain = decode_chain(*arguments[:2])
    shapes = [tuple(x.shape[has:]) for x, has in zip(tensors, is_batched, strict=True)]
    if fusible_steps(chain, False) or any(is_batched[int(term.value)] for term, _ in parameters_of(chain)):
        return one_at_a_time(FUSED, tensors, is_batched, size, *arguments)
    rank, found, given = rank_of(chain, shapes), chain.shapes(shapes), list(tensors)
    for number in _data(chain):
        shape = padded(shapes[number], rank)
        given[number] = given[number].reshape(size if is_batched[number] else 1, *shape).expand(size, *shape)
    return [y.reshape(size, *found[term]) for y, term in zip(FUSED(given, *arguments), chain.results, strict=True)]


def _autograd_kernel(keys: Any, tensors: Tensors, text: str, sizes: Sequence[int], target: str | None) -> Any:
    def below(given: Tensors) -> Any:
        return below_autograd(FUSED, keys, given, text, sizes, target)

    if not any(needs := with_gradients(tensors)):
        return below(tensors)
    if (chain := _checked(tensors, text, sizes)).pools:
        return _in_steps(chain, tensors, target)
    return _without_unrelated_gradients(
        chain, needs, recorded(_ElementwiseDerivative(chain, needs, target), below, tensors)
    )


register(FUSED, _run, _fake, _with_leading_batch)
LIBRARY.impl("fused", _autograd_kernel, "Autograd", with_keyset=True)
