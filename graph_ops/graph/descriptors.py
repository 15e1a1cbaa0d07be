"""Describes a step for inputs of any size: one kernel, with formulas that check a shape and give the kernel's sizes.

Python evaluates the formulas. For the ONNX Runtime operator and for `emit`, they are printed as C.
"""

from __future__ import annotations

import string
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from graph_ops._schedules.size_formulas import Formula, Size, Statements, evaluate, formula_of
from graph_ops.definitions.bounds import MOST_ROWS
from graph_ops.definitions.specs import Problem, Spec, erase_sizes, with_sizes
from graph_ops.definitions.windows import MAX_ATTRIBUTE, MAX_ELEMENTS, MAX_RANK, Shape
from graph_ops.errors import ArgumentError, naming
from graph_ops.graph.dataflow import TensorInfo
from graph_ops.graph.operators import LrnOperator, Operator, PoolOperator, RoiOperator, SegmentOperator, UnpoolOperator
from graph_ops.graph.steps import FusedStep, OperatorStep, Step

KINDS = {
    PoolOperator: "pool",
    UnpoolOperator: "unpool",
    RoiOperator: "roi",
    LrnOperator: "pool",
    SegmentOperator: "segments",
}
_COUNTED_KINDS = ("roi", "segments")
_PLAIN = string.ascii_letters + string.digits + " ,.:;'*_-"
_Check: TypeAlias = tuple[Size | int, str]  # a condition, and what to say if it does not hold


@dataclass(frozen=True)
class RankCase:
    """The formulas for one input rank. They take the first input's sizes, and then `Step.problem`'s `more`."""

    rank: int
    checks: tuple[tuple[Formula, str], ...]  # in order, since an earlier check may keep a later one from overflowing
    output: tuple[Formula, ...]
    others: tuple[tuple[Formula, ...], ...]  # the shapes of the kernel's later inputs
    integers: tuple[Formula, ...]


@dataclass(frozen=True)
class Descriptor:
    title: str = field(compare=False, repr=False)
    kind: str
    spec: Spec
    input_dtypes: tuple[str, ...]  # of the kernel
    output_dtypes: tuple[str, ...]
    takes_shape: bool  # whether one more input holds the output's shape
    counts: int  # how many integers come before the spec's sizes
    cases: tuple[RankCase, ...]

    def bind(self, shape: Shape, more: Shape = ()) -> tuple[Problem, tuple[int, ...]]:
        """The problem, and the sizes that the general kernel takes."""
        given, case = (*shape, *more), next((case for case in self.cases if case.rank == len(shape)), None)
        failed = (text for test, text in case.checks if not evaluate(test, given)) if case else iter([self._wrong_rank])
        if self.takes_shape and len(more) != len(shape):
            failed = iter(["output_shape must have a value for each axis"])
        for text in failed:
            raise ArgumentError(f"{self.title}: the input has shape {shape}; {text}")
        assert case
        groups = case.output, case.integers, *case.others
        output, integers, *others = (tuple(evaluate(formula, given) for formula in group) for group in groups)
        inputs = (shape, *others)
        counts, sizes, outputs = integers[: self.counts], integers[self.counts :], (output,) * len(self.output_dtypes)
        return Problem(
            with_sizes(self.spec, sizes), counts, inputs, outputs, self.output_dtypes, self.input_dtypes
        ), sizes

    @property
    def takes_length(self) -> bool:
        """Whether `more` is the length of the second input: its boxes or its offsets."""
        return self.kind in _COUNTED_KINDS

    @property
    def _wrong_rank(self) -> str:
        return f"it must have {self.cases[0].rank}{f' to {self.cases[-1].rank}' * (len(self.cases) > 1)} axes"

    @property
    def shape_words(self) -> int:
        """The room that the C function needs for its `shapes`."""
        return max(sum(1 + len(shape) for shape in (case.output, *case.others)) for case in self.cases)

    def in_c(self, name: str) -> str:
        """A C function that does what `bind` does. It returns an error message, or null.

        `shapes` gets the outputs' rank and sizes, and then those of each later input.
        """
        text = f"static const char* {name}(const int64_t* given, int64_t rank, int64_t* shapes, int64_t* integers) {{\n"
        for case in self.cases:
            value = Statements("given[{}]".format)
            for test, message in case.checks:
                value.lines.append(f"if (!{value(test)}) return {_in_quotes(message)};")
            shapes = [word for shape in (case.output, *case.others) for word in (len(shape), *shape)]
            for array, formulas in (("shapes", shapes), ("integers", case.integers)):
                for number, formula in enumerate(formulas):
                    value.lines.append(f"{array}[{number}] = {value(formula)};")
            lines = "".join(f"    {line}\n" for line in (*value.lines, "return 0;"))
            text += f"  if (rank == {case.rank}) {{\n{lines}  }}\n"
        return f'{text}  return "{self._wrong_rank}";\n}}\n'


def _in_quotes(text: str) -> str:
    """A C string. A message may hold a node's name, which must stay text."""
    plain = (chr(byte) if chr(byte) in _PLAIN else f"\\{byte:03o}" for byte in text.encode(errors="replace"))
    return f'"{"".join(plain)}"'


def _ranks(step: Step, info: TensorInfo) -> Sequence[int]:
    if isinstance(step, FusedStep):
        return [len(step.layouts[step.inputs[0]].places)]
    assert isinstance(step, OperatorStep)
    if info.rank is not None or isinstance(step.operator, RoiOperator):
        return [4 if info.rank is None else info.rank]
    if isinstance(step.operator, LrnOperator):
        return range(3, MAX_RANK + 3)
    others = 1 + getattr(step.operator, "batched", True)
    return [len(step.operator.axes) + others] if step.operator.axes else range(1 + others, MAX_RANK + 1 + others)


def _pooled_axes(step: OperatorStep, rank: int) -> Sequence[int]:
    if isinstance(step.operator, LrnOperator):
        return range(1, 2)
    if isinstance(step.operator, SegmentOperator):
        return [step.operator.axis]
    is_plain = isinstance(step.operator, PoolOperator) and not step.block
    return step.operator.pooled_axes(rank) if is_plain else range(2, rank)  # type: ignore[union-attr]


def _plane_axes(step: Step, rank: int) -> int:
    """How many of the first input's axes only count planes. That number is an argument of every kernel.

    An input with no axis to pool gets 0 here, and `step.problem` refuses it.
    """
    if isinstance(step, OperatorStep):
        return 0 if isinstance(step.operator, UnpoolOperator) else min(_pooled_axes(step, rank), default=0)
    assert isinstance(step, FusedStep)
    first_pooled = min((axis for pool in step.pools for axis in pool.operator.pooled_axes(step.rank)), default=0)
    return sum(place is not None and place < first_pooled for place in step.layouts[step.inputs[0]].places)


def _fits(name: str, shape: Shape) -> _Check:
    room: Size | int = MAX_ELEMENTS
    for size in shape:
        room = Size.applied("floor_divide", room, Size.applied("most", size, 1))
    return Size.applied("LessThan", 0, room), f"{name} is over the limit of 2**40 elements"


def _window_checks(operator: Operator, pooled: Sequence[int], shape: Shape, output: Shape) -> Iterator[_Check]:
    holds = Size.applied
    for number, axis in enumerate(pooled):
        if isinstance(operator, UnpoolOperator):
            yield holds("LessEqual", shape[axis], MAX_ATTRIBUTE), f"axis {axis} is over the limit of {MAX_ATTRIBUTE}"
            yield holds("LessThan", 0, output[axis]), f"the output's axis {axis} would have no elements"
            continue
        if number not in getattr(operator, "empty_axes", ()):
            yield holds("LessThan", 0, shape[axis]), f"no window fits spatial axis {number}, which is empty"
        if isinstance(operator, PoolOperator) and operator.axes:
            text = f"no window fits spatial axis {number}: with its pads it is under {operator.axes[number].extent}"
            yield holds("LessThan", 0, output[axis]), text


def _checks(step: Step, shape: Shape, more: Shape, output: Shape) -> Iterator[_Check]:
    holds = Size.applied
    for axis, size in enumerate(shape):
        given = Size(("size", axis))
        yield (
            (holds("LessEqual", 0, given), "no size can be negative")
            if size == given
            else (holds("Equal", given, size), f"axis {axis} must have the size {size}")
        )
    yield _fits("it", shape)
    if isinstance(step, FusedStep):
        for (own, operator, _), (read, result) in zip(step.pools, step.shapes(shape)[1], strict=True):
            checks = (
                *_window_checks(operator, operator.pooled_axes(step.rank), read, result),
                _fits("the output", result),
            )
            yield from ((test, f"in {own.title}, " * (own.node is not step.node) + text) for test, text in checks)
    elif isinstance(step, OperatorStep) and isinstance(step.operator, SegmentOperator):
        yield holds("LessThan", 0, more[0]), "offsets is empty"
        yield (
            holds("LessEqual", holds("most", shape[step.operator.axis], more[0]), MOST_ROWS),
            f"the limit is {MOST_ROWS} rows",
        )
    elif isinstance(step, OperatorStep):
        yield from _window_checks(step.operator, _pooled_axes(step, len(shape)), shape, output)
        for size, asked in zip(shape[:2], more if isinstance(step.operator, UnpoolOperator) else (), strict=False):
            yield holds("Equal", size, asked), "output_shape must start with the same two sizes"
    yield _fits("the output", output)


def describe(step: Step, infos: Sequence[TensorInfo], requested: Sequence[int] | None = None) -> Descriptor:
    """`infos` are of the step's inputs. `requested` is unpooling's output shape, if that is a constant."""
    kind = KINDS[type(step.operator)] if isinstance(step, OperatorStep) else "pool"
    dtypes, takes_shape, cases = [str(info.dtype) for info in infos], kind == "unpool" and len(infos) == 3, []
    for rank in _ranks(step, infos[0]):
        planes, known = _plane_axes(step, rank), infos[0].shape or (None,) * rank
        if len(known) != rank:
            raise ArgumentError(f"{step.title}: the input has shape {known}; it must have {rank} axes")
        shape = tuple(
            n if isinstance(n, int) and axis >= planes else Size(("size", axis)) for axis, n in enumerate(known)
        )
        more = tuple(
            requested or (Size(("size", rank + n)) for n in range(rank if takes_shape else kind in _COUNTED_KINDS))
        )
        with naming(step.title):
            problem = step.problem(shape, dtypes, more)
            checks = [check for check in _checks(step, shape, more, problem.output_shapes[0]) if check[0] != 1]
            for text in (text for test, text in checks if test == 0):
                raise ArgumentError(f"the input has shape {known}; {text}")
        spec, sizes = erase_sizes(problem.spec, only_symbolic=True)
        groups = problem.output_shapes[0], problem.counts + sizes, *problem.input_shapes[1:]
        output, integers, *others = (tuple(map(formula_of, group)) for group in groups)
        tests = tuple(dict.fromkeys((formula_of(test), text) for test, text in checks))
        cases.append(RankCase(rank, tests, output, tuple(others), integers))
    types = problem.input_dtypes, problem.output_dtypes
    return Descriptor(step.title, kind, spec, *types, takes_shape, len(problem.counts), tuple(cases))
