"""Reads a model as people save it, or says in one line why it cannot be read."""

from __future__ import annotations

import codecs
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import onnx
from onnx import external_data_helper

from graph_ops.errors import ArgumentError, ArgumentTypeError, one_line

_LFS_POINTER = b"version https://git-lfs"
_TEXT_FORMATS = ("textproto", "json", "onnxtxt")
_LARGEST_FILE = 2**31  # protobuf's own limit; larger models keep their weights as external data
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_file(path: Path, limit: int | None = None) -> bytes:
    """The file's bytes, or its first `limit`."""
    try:
        if path.exists() and not path.is_file():
            raise ArgumentError(f"{path} is not a regular file")
        if limit is None and path.stat().st_size >= _LARGEST_FILE:
            raise ArgumentError(f"{path} is over 2 GB, the limit for a protobuf file")
        with path.open("rb") as file:
            content = file.read(limit)
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from None
    if not content:
        raise ArgumentError(f"{path} is empty")
    if content.removeprefix(codecs.BOM_UTF8).startswith(_LFS_POINTER):
        raise ArgumentError(f"{path} is a Git LFS pointer, not the data; run `git lfs pull`")
    return content


def _parse(content: bytes, path: Path) -> onnx.ModelProto:
    """By content rather than by suffix, because files get renamed."""
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS.items() if content.startswith(mark)), "utf-8-sig")
    for form in ("protobuf", *_TEXT_FORMATS):
        try:
            with warnings.catch_warnings(action="ignore"):
                data = content if form == "protobuf" else content.decode(encoding).encode()
                model = onnx.load_model_from_string(data, form)
        except Exception:  # each parser has its own errors
            continue
        if model.HasField("graph"):
            return model
    raise ArgumentError(f"{path} is not an ONNX model, or is truncated")


def _external_bytes(model: Path, entries: dict[str, str]) -> tuple[bytes, Path]:
    """A download cache keeps both files as links, so the data may lie beside the model or beside its target."""
    location = Path(os.path.normpath(entries.get("location", "")))
    path, folders = model.parent / location, (model.parent.resolve(), model.resolve().parent)
    if location.is_absolute() or ".." in location.parts or not any(map(path.resolve().is_relative_to, folders)):
        raise ArgumentError("it lies outside the model's folder")
    read_file(path, limit=len(_LFS_POINTER) + 3)
    size, offset = path.stat().st_size, int(entries.get("offset", 0))
    length = int(entries.get("length", size - offset))
    if not 0 <= offset <= offset + length <= size:
        raise ArgumentError(f"it is {length} bytes at offset {offset}, but the file has {size}; it may be truncated")
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(length), path


def _load_external_data(model: onnx.ModelProto, path: Path | None) -> Iterator[Path]:
    for tensor in filter(external_data_helper.uses_external_data, external_data_helper._get_all_tensors(model)):
        entries = {entry.key: entry.value for entry in tensor.external_data}
        subject = f"the external data {entries.get('location', '')!r} of tensor {tensor.name!r}"
        if path is None:
            raise ArgumentError(f"{subject} is not loaded; pass the model's path instead of its proto")
        try:
            tensor.raw_data, read = _external_bytes(path, entries)
        except (ValueError, TypeError, OSError, RuntimeError) as error:
            raise ArgumentError(f"{subject}: {one_line(error)}") from None
        tensor.data_location = onnx.TensorProto.DEFAULT
        del tensor.external_data[:]
        yield read


def load(source: object) -> tuple[onnx.ModelProto, set[Path]]:
    """A private copy with its weights in memory, and the files that it was read from."""
    path = None
    if isinstance(source, onnx.ModelProto):
        model = onnx.ModelProto()
        model.CopyFrom(source)
    elif isinstance(source, str | os.PathLike):
        path = Path(source)
        model = _parse(read_file(path), path)
    else:
        raise ArgumentTypeError(f"model is a {type(source).__name__}; it must be a path or an onnx.ModelProto")
    subject = "the model" if path is None else str(source)
    if not model.graph.output:
        raise ArgumentError(f"{subject} has no outputs")
    if not model.opset_import and model.ir_version >= 3:
        raise ArgumentError(f"{subject} names no opset; it may be truncated")
    return model, {*_load_external_data(model, path), *filter(None, [path])}
