"""A hidet operator for any of our problems.

hidet builds with fast-math, which drops NaN. So our kernel is compiled apart, and hidet only links it.
"""

from __future__ import annotations

import math
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import hidet
from hidet.graph.operator import Operator
from hidet.ir import expr
from hidet.ir.compute import tensor_input
from hidet.ir.func import Function
from hidet.ir.module import IRModule
from hidet.ir.stmt import BlackBoxStmt
from hidet.ir.task import Task
from hidet.ir.tools import rewrite
from hidet.ir.type import PointerType, VoidType

from graph_ops.definitions.build import task_of
from graph_ops.definitions.specs import Problem
from graph_ops.definitions.tasks import grid, index_var
from graph_ops.errors import ArgumentError, ToolError
from graph_ops.runtime import cache, cpu, gxx
from graph_ops.runtime.standalone import standalone_source
from schedules.ir import Expr
from schedules.window import Int, flatten


def _reshaped(tensor: Expr, shape: Sequence[Int], dtype: str) -> Expr:
    coords = [index_var("at") for _ in shape]
    rest, indices = flatten(coords, shape), list[Expr]()
    for extent in reversed(tensor.shape):
        indices, rest = [rest % extent, *indices], rest // extent
    return grid(tensor.name, shape, coords, tensor[tuple(indices)], dtype)


class _PoolingTask(Task):
    def __init__(self, problem: Problem, dtypes: Sequence[str]) -> None:
        inner = task_of(problem.spec)
        inputs = [tensor_input("x", dtype, shape) for dtype, shape in zip(dtypes, problem.input_shapes, strict=True)]
        known = dict(zip(inner.sizes, map(expr.convert, problem.counts), strict=True))
        views = {
            t: _reshaped(x, rewrite(t.shape, known), t.type.dtype.name)
            for t, x in zip(inner.inputs, inputs, strict=True)
        }
        outputs = map(_reshaped, rewrite(inner.outputs, known | views), problem.output_shapes, problem.output_dtypes)
        self.problem = problem
        # hidet keys its cache on a task's text, which leaves out much of what our kernel depends on.
        self.symbol = "pool_" + cache.key_of(problem.spec, cpu.instruction_set())[:24]
        super().__init__("graph_ops_pool", inputs, list(outputs), attributes={"kernel": self.symbol})

    def allow_prologue(self) -> bool:
        return False

    def allow_epilogue(self) -> bool:
        return False

    def is_injective(self) -> bool:
        return False

    def _linking(self, folder: Path, stream: Sequence[str]) -> IRModule:
        params = [expr.Var(tensor.name, PointerType(tensor.type.dtype)) for tensor in self.params]
        types = ["void*"] * len(params) + ["long"] * len(self.problem.counts) + ["void*"] * len(stream)
        (folder / "pool.h").write_text(f'extern "C" int {self.symbol}({", ".join(types)});\n')
        call = f"{self.symbol}({', '.join(['{}'] * (len(types) - len(stream)) + list(stream))})"
        failure = 'throw HidetException("graph_ops: an index is out of range, or the launch failed");'
        body = BlackBoxStmt(f"if ({call}) {failure}", *params, *self.problem.counts)
        launch = Function("launch", params, body, VoidType(), kind="public")
        return IRModule(
            {"launch": launch}, include_headers=[str(folder / "pool.h")], object_files=[str(folder / "pool.o")]
        )

    def implement_cpu(self, working_dir: str) -> IRModule:
        folder = Path(working_dir).resolve()
        source, _ = standalone_source(self.problem.spec, "cpu", cpu.instruction_set(), self.symbol)
        (folder / "pool.o").write_bytes(gxx.compile_source(source, ["-c", "-fopenmp"]))
        return self._linking(folder, [])

    def implement_cuda(self, working_dir: str) -> IRModule:
        folder, architecture = Path(working_dir).resolve(), hidet.option.cuda.get_arch()
        (folder / "pool.cu").write_text(standalone_source(self.problem.spec, "cuda", architecture, self.symbol)[0])
        command = ["nvcc", f"-arch={architecture}", "-fmad=false", "-Xcompiler=-fPIC", "-c", "pool.cu", "-o", "pool.o"]
        try:
            subprocess.run(command, cwd=folder, check=True, capture_output=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise ToolError(f"hidet's CUDA graphs need nvcc on PATH, and it failed: {error}") from error
        return self._linking(folder, ["get_cuda_stream()"])


class GraphOpsPoolOp(Operator):
    def __init__(self, *inputs: Any, problem: Problem) -> None:
        super().__init__(list(inputs), {"problem": problem}, _PoolingTask(problem, [x.dtype.name for x in inputs]))


def _with_symbols(describe: Callable[..., Problem], tensors: Sequence[Any]) -> Problem:
    """A symbolic batch or channel count only multiplies sizes, so trying it at 2 and 3 finds where."""
    symbols = list({str(size): size for x in tensors for size in x.shape if not expr.is_constant(size)}.values())

    def tried(raised: Expr) -> Problem:
        shapes = [
            tuple(int(n) if expr.is_constant(n) else 2 + (str(n) == str(raised)) for n in x.shape) for x in tensors
        ]
        return describe(shapes, [x.dtype.name for x in tensors])

    if not symbols:
        return tried(None)
    unsupported = (
        f"the sizes {[str(size) for size in symbols]} are symbolic; only a batch or leading channel count may be"
    )
    try:
        base, trials = tried(None), [tried(symbol) for symbol in symbols]
    except ArgumentError as error:
        raise ArgumentError(f"{unsupported} (with each set to 2, {error})") from None
    if any(trial.spec != base.spec for trial in trials):
        raise ArgumentError(unsupported)

    def generalised(sizes: Sequence[int], *others: Sequence[int]) -> tuple[Int, ...]:
        factors = [
            [s for s, other in zip(symbols, others, strict=True) if other[n] != size] for n, size in enumerate(sizes)
        ]
        return tuple(math.prod(found, start=size >> len(found)) for size, found in zip(sizes, factors, strict=True))

    return replace(
        base,
        counts=generalised(base.counts, *(trial.counts for trial in trials)),
        input_shapes=tuple(tuple(x.shape) for x in tensors),
        output_shapes=tuple(map(generalised, base.output_shapes, *(trial.output_shapes for trial in trials))),
    )


def apply(describe: Callable[..., Problem], tensors: Sequence[Any], out: Any = None) -> list[Any]:
    if out is not None:
        raise ArgumentError("out is given, but hidet allocates its own outputs")
    return list(GraphOpsPoolOp(*tensors, problem=_with_symbols(describe, tensors)).outputs)
