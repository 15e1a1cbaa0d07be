"""Describes a step for inputs of any size: one kernel, with formulas that check a shape and give the kernel's sizes.

Python evaluates the formulas. For the ONNX Runtime operator and for `emit`, they are printed as C.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from graph_ops._schedules.size_formulas import Formula, Size, Statements, evaluate, formula_of
from graph_ops.definitions.specs import Problem, Spec, erase_sizes, with_sizes
from graph_ops.definitions.windows import MAX_ATTRIBUTE, MAX_ELEMENTS, MAX_RANK, Shape
from graph_ops.errors import ArgumentError, naming
from graph_ops.graph.dataflow import TensorInfo
from graph_ops.graph.operators import PoolOperator, RoiOperator, UnpoolOperator
from graph_ops.graph.steps import Step

KINDS = {PoolOperator: "pool", UnpoolOperator: "unpool", RoiOperator: "roi"}


@dataclass(frozen=True)
class RankCase:
    """The formulas for one input rank. They take the first input's sizes, and then `Step.problem`'s `more`."""

    rank: int
    checks: tuple[tuple[Formula, str], ...]  # in order, since an earlier check may keep a later one from overflowing
    output: tuple[Formula, ...]
    integers: tuple[Formula, ...]


@dataclass(frozen=True)
class Descriptor:
    title: str = field(compare=False, repr=False)
    kind: str
    spec: Spec
    input_dtypes: tuple[str, ...]  # of the kernel
    output_dtypes: tuple[str, ...]
    takes_shape: bool  # whether one more input holds the output's shape
    sources: int  # how many inputs have the first one's shape; a pool's others have the output's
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
        output, integers = (tuple(evaluate(f, given) for f in group) for group in (case.output, case.integers))
        others = (*more, 5) if self.kind == "roi" else output
        inputs = (shape,) * self.sources + (others,) * (len(self.input_dtypes) - self.sources)
        counts, sizes, outputs = integers[: self.counts], integers[self.counts :], (output,) * len(self.output_dtypes)
        return Problem(
            with_sizes(self.spec, sizes), counts, inputs, outputs, self.output_dtypes, self.input_dtypes
        ), sizes

    @property
    def _wrong_rank(self) -> str:
        return f"it must have {self.cases[0].rank}{f' to {self.cases[-1].rank}' * (len(self.cases) > 1)} axes"

    def in_c(self, name: str) -> str:
        """A C function that does what `bind` does. It returns an error message, or null."""
        parameters = "const int64_t* given, int64_t rank, int64_t* output, int64_t* output_rank, int64_t* integers"
        text = f"static const char* {name}({parameters}) {{\n"
        for case in self.cases:
            value = Statements("given[{}]".format)
            for test, message in case.checks:
                value.lines.append(f'if (!{value(test)}) return "{message}";')
            for array, formulas in (("output", case.output), ("integers", case.integers)):
                for number, formula in enumerate(formulas):
                    value.lines.append(f"{array}[{number}] = {value(formula)};")
            lines = [*value.lines, f"*output_rank = {len(case.output)};", "return 0;"]
            text += f"  if (rank == {case.rank}) {{\n" + "".join(f"    {line}\n" for line in lines) + "  }\n"
        return f'{text}  return "{self._wrong_rank}";\n}}\n'


def _ranks(step: Step, info: TensorInfo) -> Sequence[int]:
    operator = step.parts[0].operator
    if info.rank is not None or isinstance(operator, RoiOperator):
        return [4 if info.rank is None else info.rank]
    others = 1 + getattr(operator, "batched", True)
    return [len(operator.axes) + others] if operator.axes else range(1 + others, MAX_RANK + 1 + others)


def _pooled_axes(step: Step, rank: int) -> range:
    operator = step.parts[0].operator
    if not isinstance(operator, PoolOperator) or step.block:
        return range(2, rank)
    first = operator.batched + (not operator.channels_last)
    return range(first, rank - operator.channels_last)


def _fits(name: str, shape: Shape) -> tuple[Size | int, str]:
    room: Size | int = MAX_ELEMENTS
    for size in shape:
        room = Size.applied("floor_divide", room, Size.applied("most", size, 1))
    return Size.applied("LessThan", 0, room), f"{name} is over the limit of 2**40 elements"


def _checks(step: Step, shape: Shape, more: Shape, output: Shape) -> Iterator[tuple[Size | int, str]]:
    operator, holds, pooled = step.parts[0].operator, Size.applied, _pooled_axes(step, len(shape))
    for axis, size in enumerate(shape):
        given = Size(("size", axis))
        yield (
            (holds("LessEqual", 0, given), "no size can be negative")
            if size == given
            else (holds("Equal", given, size), f"axis {axis} must have the size {size}")
        )
    yield _fits("it", shape)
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
    for size, asked in zip(shape[:2], more if isinstance(operator, UnpoolOperator) else (), strict=False):
        yield holds("Equal", size, asked), "output_shape must start with the same two sizes"
    yield _fits("the output", output)


def describe(step: Step, infos: Sequence[TensorInfo], requested: Sequence[int] | None = None) -> Descriptor:
    """`infos` are of the step's inputs. `requested` is unpooling's output shape, if that is a constant."""
    kind, dtypes, cases = KINDS[type(step.parts[0].operator)], [str(info.dtype) for info in infos], []
    takes_shape = kind == "unpool" and len(infos) == 3
    for rank in _ranks(step, infos[0]):
        planes = 0 if kind == "unpool" else _pooled_axes(step, rank).start  # the number of planes is always an argument
        known = infos[0].shape or (None,) * rank
        shape = tuple(
            n if isinstance(n, int) and axis >= planes else Size(("size", axis)) for axis, n in enumerate(known)
        )
        more = tuple(requested or (Size(("size", rank + n)) for n in range(rank if takes_shape else kind == "roi")))
        with naming(step.title):
            problem = step.problem(shape, dtypes, more)
            checks = [check for check in _checks(step, shape, more, problem.output_shapes[0]) if check[0] != 1]
            for text in (text for test, text in checks if test == 0):
                raise ArgumentError(f"the input has shape {known}; {text}")
        spec, sizes = erase_sizes(problem.spec, only_symbolic=True)
        output, integers = (
            tuple(map(formula_of, group)) for group in (problem.output_shapes[0], problem.counts + sizes)
        )
        cases.append(RankCase(rank, tuple((formula_of(test), text) for test, text in checks), output, integers))
    sources = {"pool": len(step.sources), "unpool": 2, "roi": 1}[kind]
    types = problem.input_dtypes, problem.output_dtypes
    return Descriptor(step.title, kind, spec, *types, takes_shape, sources, len(problem.counts), tuple(cases))
