"""A hidet operator for any of our problems.

hidet builds with fast math, which drops NaN. So our kernel is compiled separately, and hidet only links it.
"""

from __future__ import annotations

import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import hidet
from hidet.graph.operator import Operator
from hidet.ir import expr
from hidet.ir.compute import tensor_input
from hidet.ir.func import Function
from hidet.ir.module import IRModule
from hidet.ir.stmt import BlackBoxStmt, SeqStmt
from hidet.ir.task import Task
from hidet.ir.tools import rewrite
from hidet.ir.type import PointerType, VoidType

from graph_ops._schedules.nodes import Expr, grid, in_plain_hidet, index_var
from graph_ops._schedules.window import Axis, Int, flatten, unflatten
from graph_ops.compiler import standalone_source
from graph_ops.compiler.nodes import definition_of
from graph_ops.definitions.problems import problem_of
from graph_ops.definitions.specs import IndexSpec, PoolSpec, Problem, erase_sizes
from graph_ops.errors import ArgumentError, ToolError
from graph_ops.runtime import cache, cpu
from graph_ops.runtime.cpu import cxx
from graph_ops.runtime.prepared import Arguments


def _reshaped(tensor: Expr, shape: Sequence[Int], dtype: str) -> Expr:
    coords = [index_var("at") for _ in shape]
    return grid(tensor.name, shape, coords, tensor[tuple(unflatten(flatten(coords, shape), tensor.shape))], dtype)


def _symbolic_axes(problem: Problem) -> list[Axis]:
    spec = problem.spec
    axes = spec.axes if isinstance(spec, IndexSpec) else spec.branch.axes if isinstance(spec, PoolSpec) else ()
    return [axis for axis in axes if not axis.is_static]


class _PoolingTask(Task):
    def __init__(self, problem: Problem, dtypes: Sequence[str]) -> None:
        self.spec, sizes = erase_sizes(problem.spec, only_symbolic=True)
        self.integers = [in_plain_hidet(size) for size in (*problem.counts, *sizes)]
        self.at_least_one = [in_plain_hidet(n) for axis in _symbolic_axes(problem) for n in (axis.size, axis.out)]
        inner = definition_of(self.spec)
        inputs = [tensor_input("x", dtype, shape) for dtype, shape in zip(dtypes, problem.input_shapes, strict=True)]
        known = dict(zip(inner.sizes, self.integers, strict=True))
        views = {
            t: _reshaped(x, rewrite(t.shape, known), t.type.dtype.name)
            for t, x in zip(inner.inputs, inputs, strict=True)
        }
        outputs = map(_reshaped, rewrite(inner.outputs, known | views), problem.output_shapes, problem.output_dtypes)
        # hidet keys its cache on a task's text, which leaves out much of what our kernel depends on.
        self.symbol = "pool_" + cache.key_of(self.spec, cpu.instruction_set())[:24]
        super().__init__("graph_ops_pool", inputs, list(outputs), attributes={"kernel": self.symbol})

    def allow_prologue(self) -> bool:
        return False

    def allow_epilogue(self) -> bool:
        return False

    def is_injective(self) -> bool:
        return False

    def _linking(self, folder: Path, stream: Sequence[str]) -> IRModule:
        params = [expr.Var(tensor.name, PointerType(tensor.type.dtype)) for tensor in self.params]
        types = ["void*"] * len(params) + ["long"] * len(self.integers) + ["void*"] * len(stream)
        (folder / "pool.h").write_text(f'extern "C" int {self.symbol}({", ".join(types)});\n')
        call = f"{self.symbol}({', '.join(['{}'] * (len(types) - len(stream)) + list(stream))})"
        failure = 'throw HidetException("graph_ops: an index or a box is out of range, or the launch failed");'
        misfit = 'if ({} < 1) throw HidetException("graph_ops: no window fits an input of this size");'
        checks = [BlackBoxStmt(misfit, size) for size in self.at_least_one]
        body = SeqStmt([*checks, BlackBoxStmt(f"if ({call}) {failure}", *params, *self.integers)])
        launch = Function("launch", params, body, VoidType(), kind="public")
        return IRModule(
            {"launch": launch}, include_headers=[str(folder / "pool.h")], object_files=[str(folder / "pool.o")]
        )

    def implement_cpu(self, working_dir: str) -> IRModule:
        folder = Path(working_dir).resolve()
        source, _ = standalone_source(self.spec, "cpu", cpu.instruction_set(), self.symbol)
        # hidet links with g++ whatever CXX says, and Clang's OpenMP would need another library.
        (folder / "pool.o").write_bytes(cxx.compile_source(source, ["-c", "-fopenmp"], tool=cxx.compiler("g++")))
        return self._linking(folder, [])

    def implement_cuda(self, working_dir: str) -> IRModule:
        folder, architecture = Path(working_dir).resolve(), hidet.option.cuda.get_arch()
        (folder / "pool.cu").write_text(standalone_source(self.spec, "cuda", architecture, self.symbol)[0])
        command = ["nvcc", f"-arch={architecture}", "-fmad=false", "-Xcompiler=-fPIC", "-c", "pool.cu", "-o", "pool.o"]
        try:
            subprocess.run(command, cwd=folder, check=True, capture_output=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise ToolError(f"hidet's CUDA graphs need nvcc on PATH, and it failed: {error}") from error
        return self._linking(folder, ["get_cuda_stream()"])


class GraphOpsPoolOp(Operator):
    def __init__(self, *inputs: Any, problem: Problem) -> None:
        super().__init__(list(inputs), {"problem": problem}, _PoolingTask(problem, [x.dtype.name for x in inputs]))


class _Described(NamedTuple):
    """A hidet tensor's shape with its constants as numbers, and its type."""

    shape: tuple[Int, ...]
    dtype: Any


def described(tensor: Any) -> _Described:
    return _Described(tuple(int(size) if expr.is_constant(size) else size for size in tensor.shape), tensor.dtype)


def run_in_hidet(arguments: Arguments, tensors: Sequence[Any], out: Any = None) -> list[Any]:
    if out is not None:
        raise ArgumentError("out is given, but hidet allocates its own outputs")
    inputs = [*map(described, tensors)]
    request = arguments.request(inputs)._replace(order=())  # hidet's tensors are all row-major
    return apply(problem_of(request, [x.shape for x in inputs], [x.dtype.name for x in inputs]), tensors)


def apply(problem: Problem, tensors: Sequence[Any]) -> list[Any]:
    if (machine := cxx.host_architecture().machine) != "x86_64":
        raise ToolError(f"hidet's graphs run only on x86-64, and this is {machine}; pass a NumPy or PyTorch array")
    if problem.failure and any(x.is_symbolic() for x in tensors):
        raise ArgumentError(
            "a result might not fit its type, which a hidet graph cannot check; give a float result_dtype"
        )
    results = list(GraphOpsPoolOp(*tensors, problem=problem).outputs)
    if problem.failure and results.pop().torch().any():
        raise ArgumentError(problem.failure)
    return results
