"""The engines that can be tested, and a child process that contains their crashes."""

from __future__ import annotations

import importlib
import multiprocessing
import os
import pkgutil
import sys
import unittest
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx

from graph_ops.definitions.dtypes import Array
from graph_ops.errors import ArgumentError, one_line
from graph_ops.frontends.onnx import compile_onnx
from graph_ops.runtime.targets import resolve_target
from graph_ops.testing.interpreter import Interpreter
from graph_ops.testing.models import feeds

Engine = Callable[[onnx.ModelProto, Sequence[Array]], Sequence[Any]]
_LOADING_SECONDS = 300


class EngineCrashError(Exception):
    """The engine raised, its process died, or it did not answer in time."""


class RefusalError(Exception):
    """The engine said that it does not support the case."""


class ChangedInputError(Exception):
    """The engine wrote to an array that it was given."""


def attempt(engine: Engine, model: onnx.ModelProto, inputs: Sequence[Array]) -> list[Array]:
    """An engine refuses a case by raising NotImplementedError, or SkipTest as ONNX's own test runner expects."""
    given = [array.copy() for array in inputs]
    try:
        outputs = [np.asarray(output) for output in engine(model, given)]
    except (EngineCrashError, RefusalError, ChangedInputError):
        raise
    except (NotImplementedError, unittest.SkipTest) as refusal:
        raise RefusalError(one_line(refusal)) from None
    except Exception as error:
        raise EngineCrashError(f"it raised {type(error).__name__}: {one_line(error)}") from None
    for number, (after, before) in enumerate(zip(given, inputs, strict=True)):
        if after.shape != before.shape or after.tobytes() != before.tobytes():
            raise ChangedInputError(f"it changed input {number}")
    return outputs


def _reference(model: onnx.ModelProto, inputs: Sequence[Array]) -> Sequence[Any]:
    return Interpreter(model).run(feeds(inputs))


def _peer(prepare: Callable[[onnx.ModelProto, int], Any], model: onnx.ModelProto, inputs: Sequence[Array]) -> Any:
    """These engines refuse with errors of their own: as they load a model, or in ONNX Runtime as they run it."""
    run = None
    try:
        run = prepare(model, 1)
        return run(feeds(inputs))
    except Exception as error:
        if run is None or type(error).__name__ in ("InvalidArgument", "NotImplemented", "Fail"):
            raise NotImplementedError(one_line(error)) from error
        raise


def _backend(backend: Any, model: onnx.ModelProto, inputs: Sequence[Array]) -> Any:
    if hasattr(backend, "is_compatible") and not backend.is_compatible(model, "CPU"):
        raise NotImplementedError("is_compatible is false")
    return backend.prepare(model, "CPU").run(list(inputs))


def _hidet(model: onnx.ModelProto, inputs: Sequence[Array]) -> Sequence[Any]:
    import hidet

    outputs = hidet.graph.frontend.from_onnx(model)(*map(hidet.asarray, inputs))
    return [output.cpu().numpy() for output in (outputs if isinstance(outputs, list) else [outputs])]


def _onnx_reference(model: onnx.ModelProto, inputs: Sequence[Array]) -> Sequence[Any]:
    from onnx.reference import ReferenceEvaluator

    return list(ReferenceEvaluator(model).run(None, feeds(inputs)))


def engine_for(backend: Any) -> Engine:
    """`backend` is a name, `module:attribute`, or an object with ONNX's Backend interface."""
    if backend in ("cpu", "cuda", "cuda-sim", "auto"):
        resolve_target(backend)
        return lambda model, inputs: compile_onnx(model, backend).run(feeds(inputs))
    if backend == "reference":
        return _reference
    if backend in ("onnxruntime", "openvino", "hidet", "onnx.reference"):
        from graph_ops.testing import peers

        importlib.import_module(backend)
        prepare = peers.installed_onnx_engines().get(backend)
        if prepare is None:
            return _hidet if backend == "hidet" else _onnx_reference
        return partial(_peer, prepare)
    if isinstance(backend, str) and ":" not in backend:
        raise ArgumentError(
            "it must be cpu, cuda, cuda-sim, reference, onnxruntime, openvino, hidet, onnx.reference "
            "or module:attribute"
        )
    found = pkgutil.resolve_name(backend) if isinstance(backend, str) else backend
    if not hasattr(found, "prepare"):
        raise ArgumentError(f"{found!r} has no prepare method, so it is not an ONNX backend")
    return partial(_backend, found)


def declared_unsupported(backend: Any) -> list[str]:
    """The features that a backend names in its attribute `unsupported`."""
    found = pkgutil.resolve_name(backend) if isinstance(backend, str) and ":" in backend else backend
    return list(getattr(found, "unsupported", ()))


def _serve(name: str, connection: Any) -> None:
    for descriptor in (1, 2):  # an engine's logging would tear the progress bar
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    sys.path.insert(0, os.getcwd())
    try:
        engine = engine_for(name)
        connection.send(declared_unsupported(name))
    except Exception as error:
        connection.send(one_line(error))
        return
    while True:
        request = connection.recv()
        try:
            connection.send(attempt(engine, *request))
        except (EngineCrashError, RefusalError, ChangedInputError) as error:
            connection.send(error)


class IsolatedEngine:
    """Runs an engine in a child process, which it restarts after a crash or a hang."""

    def __init__(self, name: str, timeout: float) -> None:
        self._name, self._timeout = name, timeout
        self._process: Any = None
        self.unsupported: list[str] = []

    def start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(self._name, theirs))
        self._process.start()
        theirs.close()
        try:
            answer = self._receive(_LOADING_SECONDS)
        except EngineCrashError as crash:
            answer = str(crash)
        if isinstance(answer, str):
            self.close()
            raise ArgumentError(f"cannot load backend {self._name!r}: {answer}")
        self.unsupported = answer

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._process = None

    def _receive(self, timeout: float) -> Any:
        try:
            if self._connection.poll(timeout):
                return self._connection.recv()
            cause = f"no answer in {timeout} s"
        except (EOFError, OSError):
            self._process.join(5)
            cause = f"its process ended with status {self._process.exitcode}"
        self.close()
        raise EngineCrashError(cause)

    def __call__(self, model: onnx.ModelProto, inputs: Sequence[Array]) -> Sequence[Any]:
        if self._process is None or not self._process.is_alive():
            self.start()
        self._connection.send((model, inputs))
        answer = self._receive(self._timeout)
        if isinstance(answer, Exception):
            raise answer
        return list(answer)
