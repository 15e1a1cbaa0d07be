"""Reads input tensors as people save them, and writes outputs without risking an existing file."""

from __future__ import annotations

import contextlib
import os
import sys
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from onnx import external_data_helper

from graph_ops.definitions.dtypes import FLOATS, Array, numpy_dtype
from graph_ops.definitions.windows import check_size
from graph_ops.errors import ArgumentError, one_line
from graph_ops.onnx_frontend.graph import Graph, to_array
from graph_ops.onnx_frontend.inference import info_of
from graph_ops.onnx_frontend.loading import read_file
from graph_ops.taskgraph.graph import TensorInfo


def note(message: str) -> None:
    print(f"graph-ops: {message}", file=sys.stderr)


def _read_tensors(path: Path) -> dict[str, Array]:
    """By content rather than by suffix. A file of one unnamed array gives the name ""."""
    head = read_file(path, limit=64)
    try:
        if head.startswith(b"\x93NUMPY"):
            return {"": np.load(path, mmap_mode="r", allow_pickle=False)}  # mapped, so a false header allocates nothing
        if head.startswith(b"PK"):
            with np.load(path, allow_pickle=False) as archive:
                return {name: archive[name] for name in archive.files}
        if head.startswith(b"\x80"):
            raise ValueError("pickle")
        tensor = onnx.load_tensor_from_string(read_file(path))
        if not tensor.data_type or external_data_helper.uses_external_data(tensor):
            raise ValueError("it holds no tensor data")
        return {"": to_array(tensor)}
    except Exception as error:  # NumPy, zipfile and protobuf each have their own errors
        if "pickle" in str(error) or "Python objects" in str(error):
            raise ArgumentError(
                f"{path} holds pickled objects, which are refused; save numbers with numpy.save"
            ) from None
        raise ArgumentError(f"{path} is not a whole .npy, .npz or ONNX .pb tensor: {one_line(error)}") from None


def _converted(name: str, array: Array, declared: TensorInfo) -> Array:
    if not isinstance(array, np.ndarray):
        raise ArgumentError(f"the file for input {name!r} holds something other than arrays")
    if declared.dtype == "bfloat16" and array.dtype == "V2":  # how NumPy saves it
        return array.view(numpy_dtype("bfloat16"))
    if declared.dtype in FLOATS and array.dtype.kind == "f" and array.dtype.name != declared.dtype:
        note(f"input {name!r} is {array.dtype.name}; converted to the model's {declared.dtype}")
        with np.errstate(over="ignore"):
            converted = array.astype(numpy_dtype(declared.dtype))
        if np.any(overflowed := np.isinf(converted) & np.isfinite(array)):
            raise ArgumentError(f"input {name!r} holds {array[overflowed][0]}, which {declared.dtype} cannot")
        return converted
    return array


def read_inputs(graph: Graph, arguments: Sequence[str]) -> dict[str, Array]:
    """Each argument is NAME=FILE, or just FILE for an archive of named inputs or a model's only input."""
    required = [name for name in graph.inputs if name not in graph.optional]
    inputs: dict[str, Array] = {}
    for argument in arguments:
        name = max((name for name in graph.inputs if argument.startswith(name + "=")), key=len, default="")
        if not name and "=" in argument and not os.path.exists(argument):
            raise ArgumentError(f"the model has no input {argument.split('=')[0]!r}; its inputs are {required}")
        path = Path(os.path.expanduser(argument[len(name) + 1 :] if name else argument))
        tensors = _read_tensors(path)
        if name or not set(tensors) <= set(graph.inputs):
            name = name or (required[0] if len(required) == 1 else "")
            if not name or (name not in tensors and len(tensors) != 1):
                raise ArgumentError(
                    f"{path} holds {list(tensors)}, but the model's inputs are {required}; use NAME=FILE"
                )
            tensors = {name: tensors[name] if name in tensors else next(iter(tensors.values()))}
        for name, array in tensors.items():
            if name in inputs:
                raise ArgumentError(f"input {name!r} is given twice")
            inputs[name] = _converted(name, array, info_of(graph.inputs[name]))
    return inputs


def with_random_inputs(graph: Graph, given: Mapping[str, Array]) -> dict[str, Array]:
    inputs, random = dict(given), np.random.default_rng(0)
    batch = next((array.shape[0] for array in given.values() if array.ndim), 1)
    for name in (name for name in graph.inputs if name not in given and name not in graph.optional):
        info = graph.info(name)
        shape = info.sizes(batch)
        if shape is None or info.dtype in (None, "object"):
            raise ArgumentError(
                f"input {name!r} has shape {info.shape}; give --shape {name}=... or --input {name}=FILE"
            )
        check_size(f"input {name!r}", shape)
        dtype = numpy_dtype(str(info.dtype))
        values: Any
        if info.dtype in FLOATS:
            values = random.standard_normal(shape, np.float32)
        else:  # wider integers are usually indices, so they stay small
            values = random.integers(0, 128 if info.dtype in ("int8", "uint8") else 2, shape, np.uint8)
        inputs[name] = np.asarray(values).astype(dtype, copy=False)
        note(f"input {name!r} was not given; using seeded random data of shape {shape}")
    return inputs


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """The file changes only once everything is written."""
    path = path.resolve()
    if path.exists() and not path.is_file():
        raise ArgumentError(f"cannot write {path}: it is not a regular file")
    partial = path.with_name(f".graph-ops-{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        if path.exists():
            partial.chmod(path.stat().st_mode)
        partial.replace(path)
    except OSError as error:
        raise ArgumentError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def save_outputs(path: Path, outputs: Mapping[str, Any]) -> None:
    """As numpy.savez does, but for any name: it takes names as keywords, and so refuses "file"."""
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, value in outputs.items():
            parts = {f"{name}.{n}": item for n, item in enumerate(value)} if isinstance(value, list) else {name: value}
            for key, array in parts.items():
                array = np.asarray(array)
                # A name must not become a path when the archive is unpacked.
                safe = key if ".." not in key.replace("\\", "/").split("/") else key.replace("..", "__")
                with archive.open(f"{safe}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(
                        member, array.astype(str) if array.dtype == object else array, allow_pickle=False
                    )
