"""Reads input tensors as people save them, and writes outputs without risking an existing file."""

from __future__ import annotations

import contextlib
import os
import sys
import uuid
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper

from graph_ops.definitions.dtypes import FLOATS, Array, numpy_dtype
from graph_ops.definitions.windows import check_size
from graph_ops.errors import ArgumentError, one_line
from graph_ops.frontends.onnx.graph import Graph, to_array
from graph_ops.frontends.onnx.inference import info_of
from graph_ops.frontends.onnx.loading import read_file
from graph_ops.graph.dataflow import TensorInfo

_OTHER_FORMATS = {
    b"\x89PNG": "a PNG image", b"\xff\xd8\xff": "a JPEG image", b"GIF8": "a GIF image", b"II*\0": "a TIFF image",
    b"MM\0*": "a TIFF image", b"BM": "a BMP image", b"RIFF": "a WebP, WAV or AVI file", b"\x89HDF": "an HDF5 file",
    b"\x1f\x8b": "a gzip file", b"MATLAB": "a MATLAB file",
}  # fmt: skip
_LONGEST_MEMBER_NAME = 65_000  # in bytes; a zip file has 16 bits for the length


def note(message: str) -> None:
    print(f"graph-ops: {message}", file=sys.stderr)


def _read_tensors(path: Path) -> dict[str, Array]:
    """Detects the format from the content, not the suffix. A file of one unnamed array gives the name ""."""
    head = read_file(path, limit=64)
    for kind in (kind for start, kind in _OTHER_FORMATS.items() if head.startswith(start)):
        raise ArgumentError(f"{path} is {kind}; give the tensor itself, as a .npy, .npz or ONNX .pb file")
    try:
        if head.startswith(b"\x93NUMPY"):
            # Mapped, so that a corrupt header cannot allocate memory.
            return {"": np.load(path, mmap_mode="r", allow_pickle=False)}
        if head.startswith(b"PK"):
            with np.load(path, allow_pickle=False) as archive:
                if not archive.files:
                    raise ValueError("it holds no arrays")
                return {name: archive[name] for name in archive.files}
        if head.startswith(b"\x80"):
            raise ValueError("pickle")
        tensor = onnx.load_tensor_from_string(read_file(path))
        if not tensor.data_type or external_data_helper.uses_external_data(tensor):
            raise ValueError("it holds no tensor data")
        return {"": to_array(tensor)}
    except DecodeError:
        raise ArgumentError(f"{path} is not a .npy, .npz or ONNX .pb tensor; it starts with {head[:16]!r}") from None
    except Exception as error:  # NumPy, zipfile and protobuf each have their own errors
        if "pickle" in str(error) or "Python objects" in str(error):
            raise ArgumentError(
                f"{path} holds pickled objects, which are refused; save numbers with numpy.save"
            ) from None
        raise ArgumentError(f"{path} is not a whole .npy, .npz or ONNX .pb tensor: {one_line(error)}") from None


def _converted(name: str, array: Array, declared: TensorInfo) -> Array:
    if not isinstance(array, np.ndarray):
        raise ArgumentError(f"the file for input {name!r} holds something other than arrays")
    if declared.dtype == "bfloat16" and array.dtype == "V2":  # NumPy saves bfloat16 as two raw bytes
        return array.view(numpy_dtype("bfloat16"))
    if declared.dtype in FLOATS and array.dtype.kind == "f" and array.dtype.name != declared.dtype:
        note(f"input {name!r} is {array.dtype.name}; converted to the model's {declared.dtype}")
        with np.errstate(over="ignore"):
            converted = array.astype(numpy_dtype(declared.dtype))
        if np.any(overflowed := np.isinf(converted) & np.isfinite(array)):
            raise ArgumentError(f"input {name!r} holds {array[overflowed][0]}, which {declared.dtype} cannot")
        return converted
    return array


def read_inputs(graph: Graph, arguments: Sequence[str]) -> tuple[dict[str, Array], list[Path]]:
    """Each argument is NAME=FILE, or just FILE for an archive of named inputs or a model's only input."""
    required = [name for name in graph.inputs if name not in graph.optional]
    inputs, paths = dict[str, Array](), list[Path]()
    for argument in arguments:
        name = max((name for name in graph.inputs if argument.startswith(name + "=")), key=len, default="")
        if not name and "=" in argument and not os.path.exists(argument):
            raise ArgumentError(f"the model has no input {argument.split('=')[0]!r}; its inputs are {required}")
        path = Path(os.path.expanduser(argument[len(name) + 1 :] if name else argument))
        tensors = _read_tensors(path)
        paths.append(path)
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
    return inputs, paths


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


def refuse_to_overwrite(path: Path, read: Iterable[Path]) -> None:
    """Raises if an output would replace an input, even through a link or another spelling of its path."""
    for source in (source for source in read if path.exists() and path.samefile(source)):
        raise ArgumentError(f"--output would overwrite {source}, which the model or its inputs are read from")


def member_names(names: Iterable[str]) -> dict[str, str]:
    """A name for each output in an archive, made safe so that unpacking cannot treat it as a path."""
    members: dict[str, str] = {}
    for name in dict.fromkeys(names):
        member = name if ".." not in name.replace("\\", "/").split("/") else name.replace("..", "__")
        if len(member.encode()) > _LONGEST_MEMBER_NAME:
            raise ArgumentError(f"the output {name[:20]!r}... has a name of {len(name)} characters, too long for .npz")
        if "\0" in member or member in members.values():
            raise ArgumentError(f"the output {name!r} cannot be saved under a name of its own in .npz")
        members[name] = member
    return members


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Writes to a temporary file, which replaces `path` only once everything is written."""
    path = path.resolve()
    if path.exists() and not path.is_file():
        raise ArgumentError(f"cannot write {path}: it is not a regular file")
    partial = path.with_name(f".graph-ops-{uuid.uuid4().hex}.partial")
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


def write_folder(folder: Path, contents: Mapping[str, Iterable[Any]], read: Iterable[Path]) -> None:
    """Writes files whose contents are given in pieces. No existing file changes until all are written."""
    for name in contents:
        refuse_to_overwrite(folder / name, read)
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as unfinished:
        for name, pieces in contents.items():
            file = unfinished.enter_context(replacing(folder / name))
            file.writelines(pieces)
            file.flush()
    print(*(folder / name for name in contents), sep="\n")


def save_outputs(path: Path, outputs: Mapping[str, Any]) -> None:
    """Like numpy.savez, but for any name. That function takes names as keywords, and so refuses "file"."""
    arrays = [
        (f"{name}.{number}" if isinstance(value, list) else name, np.asarray(item))
        for name, value in outputs.items()
        for number, item in enumerate(value if isinstance(value, list) else [value])
    ]
    members = member_names(name for name, _ in arrays)
    if len(members) < len(arrays):
        raise ArgumentError("an output has the name that an item of a sequence would be saved under")
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays:
            with archive.open(f"{members[name]}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(
                    member, array.astype(str) if array.dtype == object else array, allow_pickle=False
                )
