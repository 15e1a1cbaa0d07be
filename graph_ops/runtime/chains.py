"""Runs a chain on arrays of any kind."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from graph_ops import memo
from graph_ops.definitions.chain_problems import allows_order, chain_problem, data_of, parameters_of, rank_of
from graph_ops.definitions.chains import ChainStep, TermChain, padded, run_steps, steps_of
from graph_ops.definitions.dtypes import dtype_name
from graph_ops.definitions.index_problems import INDEX_OPERATORS
from graph_ops.definitions.requests import Request
from graph_ops.definitions.specs import ChainSpec, erase_sizes
from graph_ops.definitions.terms import Term
from graph_ops.errors import ArgumentError, ArgumentTypeError
from graph_ops.runtime.execution import execute
from graph_ops.runtime.host_values import carrying
from graph_ops.runtime.kernels import Sizing, details_of
from graph_ops.runtime.memory import Memory
from graph_ops.runtime.memory.gate import Gate
from graph_ops.runtime.plan import shared_plan
from graph_ops.runtime.prepared import ParameterForms, prepared
from graph_ops.runtime.targets import Target, resolve_target


def order_of(sizes: Sequence[Any], strides: Sequence[Any]) -> tuple[int, ...]:
    """The dimensions from the outermost in memory to the innermost. Those of one element stay where they are."""
    long: list[int] = []
    for number in (number for number, size in enumerate(sizes) if size != 1):  # `sorted` cannot take symbols
        long.insert(sum(bool(abs(strides[n]) >= abs(strides[number])) for n in long), number)
    moved = iter(long if all(strides[number] != 0 for number in long) else sorted(long))
    return tuple(number if size == 1 else next(moved) for number, size in enumerate(sizes))


def memory_order(chain: TermChain, shapes: Sequence[Any], strides: Sequence[Sequence[int]]) -> tuple[int, ...]:
    """That of the largest array, if it is transposed and the pools allow it. Otherwise it is empty."""
    largest = max((int(x.value) for x in data_of(chain)), key=lambda number: sum(bool(n != 1) for n in shapes[number]))
    order = order_of(*(padded(each[largest], rank_of(chain, shapes)) for each in (shapes, strides)))
    is_allowed = all(allows_order(chain.request_of(pool), pool.args[0].dtype, order) for pool in chain.pools)
    return order if is_allowed and list(order) != sorted(order) else ()


class PreparedChain:
    """A chain whose pools can all be fused, for arrays of one layout. Each call takes the arrays and the numbers.

    Its kernels take their sizes at run time, so that a new size builds nothing. A worker is given its failure flags.
    """

    def __init__(
        self, chain: TermChain, memory: Memory, arrays: Sequence[Any], target: Target, is_worker: bool
    ) -> None:
        shapes, strides, _ = zip(*memory.layouts(arrays), strict=True)
        shapes, parameters = tuple(map(tuple, shapes)), parameters_of(chain)
        for term in (term for term in data_of(chain) if dtype_name(arrays[int(term.value)]) != term.dtype):
            raise ArgumentTypeError(
                f"array {term.value} has type {dtype_name(arrays[int(term.value)])}, not {term.dtype}"
            )
        problem = chain_problem(chain, shapes, memory_order(chain, shapes, strides))
        spec = problem.spec
        assert isinstance(spec, ChainSpec)
        self.failures, self._checks_flags = spec.failures, not is_worker
        if self.failures and target.name != "cpu" and not is_worker:  # reading the flags would wait for the kernel
            count, self.failures, spec = len(chain.results), [], replace(spec, reports_failure=True)
            shapes_and_types = {
                "output_shapes": problem.output_shapes[:count],
                "output_dtypes": problem.output_dtypes[:count],
            }
            problem = replace(problem, spec=spec, **shapes_and_types)  # type: ignore[arg-type]
        self.plan = shared_plan(problem, target, Sizing(any_size=True), is_worker)
        forms, rank, found = self.plan.gate.forms, rank_of(chain, shapes), chain.shapes(shapes)
        self._data = [(int(x.value), len(found[x]) < rank and padded(found[x], rank)) for x in data_of(chain)]
        self._others = [*(int(term.value) for term, _ in parameters), *range(len(chain.dtypes), len(arrays))]
        axes = [*(along for _, along in parameters), *[(0,)] * (len(arrays) - len(chain.dtypes))]
        self._parameters = ParameterForms(axes, forms[len(self._data) : len(problem.input_shapes)])
        self._lowered = [(n, found[term]) for n, term in enumerate(chain.results) if len(found[term]) < rank]

    def _inputs(self, arrays: Sequence[Any]) -> list[Any]:
        return [arrays[number].reshape(shape) if shape else arrays[number] for number, shape in self._data]

    def __call__(self, memory: Memory, arrays: Sequence[Any]) -> list[Any]:
        plan, parameters, inputs = self.plan, self._parameters, self._inputs(arrays)
        if others := [arrays[number] for number in self._others]:
            if parameters.carriable and plan.target.name != "cpu" and (content := parameters.carried(memory, others)):
                plan, others = carrying(plan, parameters.carriable, content), others[: -parameters.carriable]
            inputs += parameters.filled(memory, others)
        results = execute(plan, memory, inputs)
        for number, shape in self._lowered:
            results[number] = results[number].reshape(shape)
        return self.without_flags(results) if self._checks_flags else results

    def without_flags(self, results: list[Any]) -> list[Any]:
        for message in reversed(self.failures):
            if results.pop().any():
                raise ArgumentError(message)
        return results

    def explanation(self, memory: Memory, arrays: Sequence[Any]) -> Iterator[str]:
        spec, forms = self.plan.problem.spec, self.plan.gate.forms
        assert isinstance(spec, ChainSpec)
        for (number, _), array, form in zip(self._data, self._inputs(arrays), forms, strict=False):
            if Gate([form]).addresses(memory, [array]) is None:
                yield f"array {number} is copied first, because it is not dense, or not in the largest one's order"
        yield from grouping_of(spec, self.plan.target)
        yield from ["it stores a flag for each element, because an integer result might not fit"] * bool(self.failures)


def grouping_of(spec: ChainSpec, target: Target) -> list[str]:
    lines: list[str] = details_of(erase_sizes(spec)[0], target)["grouping"]
    return lines or [f"one kernel: {', '.join(link.name for link in spec.links) or 'elementwise'}"]


@memo.remembered
def fusible_steps(chain: TermChain, is_empty: bool) -> list[ChainStep]:
    """The chain cut at the operators that take indices or boxes, or at every pool if a value is empty."""

    def runs_alone(pool: Term) -> bool:
        request = chain.request_of(pool)
        return is_empty or request.reduction.name in INDEX_OPERATORS or request.window.bounds is not None

    return [*steps_of(chain, runs_alone)] if any(map(runs_alone, chain.pools)) else []


def _prepare(chain: TermChain, memory: Memory, arrays: Sequence[Any], target: str | None, is_worker: bool) -> Any:
    is_empty = any(0 in shape for shape in chain.shapes([tuple(array.shape) for array in arrays]).values())
    resolved = resolve_target(target, memory.device)
    if not (steps := fusible_steps(chain, is_empty)):
        return PreparedChain(chain, memory, arrays, resolved, is_worker)

    def run(memory: Memory, work: TermChain | Request, inputs: list[Any]) -> list[Any]:
        if isinstance(work, TermChain):
            return prepared_chain(work, memory, inputs, target)(memory, inputs)  # type: ignore[no-any-return]
        return prepared(work, memory, inputs, target, False)(memory, inputs)

    return lambda memory, given: run_steps(chain, steps, given, lambda *step: run(memory, *step))


def prepared_chain(
    chain: TermChain, memory: Memory, arrays: Sequence[Any], target: str | None, is_worker: bool = False
) -> Any:
    """Call it with the memory and with arrays of these layouts."""
    key = chain, memory.layouts(arrays), memory.device, target, is_worker
    return memo.recall(key, _prepare, chain, memory, arrays, target, is_worker)
