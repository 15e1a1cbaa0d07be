"""The compiler's process: answers pickled requests until its input closes."""

from __future__ import annotations

import gc
import importlib
import importlib.util
import os
import pickle
import sys
import traceback
import types
from unittest import mock

from graph_ops.errors import GraphOpsError, ToolError

_NATIVE_MODULES = ("cuda", "cuda.bindings", "cuda.bindings.runtime", "hip", "hip.hip", "hidet.ffi.ffi")
_RECURSION_LIMIT = 100_000  # the limit that hidet itself sets, for its visitors
_OBJECTS_BETWEEN_COLLECTIONS = 50_000  # with Python's default, collecting takes a tenth of the time


def _import_hidet_ir() -> None:
    """Imports hidet.ir without running hidet's `__init__`, which spends seconds on PyTorch and on unused operators."""
    spec = importlib.util.find_spec("hidet")
    if spec is None:
        raise ModuleNotFoundError("hidet is not installed")
    sys.modules["hidet"] = importlib.util.module_from_spec(spec)
    # hidet's simplifier would import all of that anyway, only to ask whether a value is a Device.
    operator = sys.modules["hidet.graph.operator"] = types.ModuleType("hidet.graph.operator")
    vars(operator)["Device"] = type("Device", (), {})
    # hidet imports the GPU vendors' bindings and a library that exists only for x86-64, but its IR never calls them.
    sys.modules.update({name: mock.MagicMock() for name in _NATIVE_MODULES})
    os.environ["GIT_PYTHON_REFRESH"] = "quiet"  # GitPython would insist on finding git
    for name in ("hidet.option", "hidet.ir"):
        importlib.import_module(name)


def serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a stray print must not reach the pipe
    sys.setrecursionlimit(_RECURSION_LIMIT)
    _import_hidet_ir()
    from graph_ops.compiler import lowering

    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        function, arguments = pickle.load(sys.stdin.buffer)
        try:
            answer = pickle.dumps((getattr(lowering, function)(*arguments), None))
        except GraphOpsError as error:
            answer = pickle.dumps((None, error))
        except Exception:
            answer = pickle.dumps((None, ToolError(f"the compiler failed:\n{traceback.format_exc()}")))
        answers.write(answer)
        answers.flush()
