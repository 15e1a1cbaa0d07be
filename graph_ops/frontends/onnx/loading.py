"""Reads a model as people save it, or says in one line why it cannot be read."""

from __future__ import annotations

import codecs
import functools
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import external_data_helper

from graph_ops.errors import ArgumentError, ArgumentTypeError, one_line
from graph_ops.frontends.onnx.weights import LARGE_BYTES, Weights, fill, without

_LFS_POINTER = b"version https://git-lfs"
# The text formats, each with a pattern that matches how it starts.
_TEXT_FORMATS = {"textproto": r"\w+\s*[:{]", "json": r"\{", "onnxtxt": r"<\s*\w+\s*:|\w+\s*\("}
_SNIFFED_BYTES = 4096
_LARGEST_FILE = 2**31  # protobuf's own limit; larger models keep their weights as external data
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class Loaded(NamedTuple):
    model: onnx.ModelProto  # a private copy
    weights: Weights
    files: set[Path]  # every file that it was read from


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


def _likely_text_format(text: str, path: Path) -> str | None:
    """Guesses the intended format of a file that no parser accepted: by how it starts, or else by its suffix."""
    by_start = (form for form, start in _TEXT_FORMATS.items() if re.match(rf"(\s|#.*\n)*({start})", text))
    return next(by_start, onnx.serialization.registry.get_format_from_file_extension(path.suffix))


def _parse(content: bytes, path: Path) -> onnx.ModelProto:
    """Detects the format from the content, not the suffix, because files get renamed."""
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS.items() if content.startswith(mark)), "utf-8-sig")
    reasons = {}
    for form in ("protobuf", *_TEXT_FORMATS):
        try:
            with warnings.catch_warnings(action="ignore"):
                data = content if form == "protobuf" else content.decode(encoding).encode()
                model = onnx.load_model_from_string(data, form)
        except Exception as error:  # each parser has its own errors
            reasons[form] = error
            continue
        if model.HasField("graph"):
            return model
    likely = _likely_text_format(content[:_SNIFFED_BYTES].decode(encoding, "ignore"), path)
    if likely not in _TEXT_FORMATS or likely not in reasons:
        raise ArgumentError(f"{path} is not an ONNX model, or is truncated")
    # ONNX's own parser gives its message as bytes. Parsers quote the line, which may be the whole file.
    first = reasons[likely].args[0]
    reason = " ".join((first.decode(errors="replace") if isinstance(first, bytes) else str(reasons[likely])).split())
    reason = reason if len(reason) < 400 else f"{reason[:200]} ... {reason[-200:]}"
    raise ArgumentError(f"{path} is not an ONNX model in the {likely} format: {reason}")


def _external_bytes(model: Path, entries: dict[str, str], mapped: Callable[[Path], Any]) -> tuple[Any, Path]:
    """A tensor's external data. A download cache stores links, so it may lie beside the model or the link's target."""
    location = Path(os.path.normpath(entries.get("location", "")))
    path, folders = model.parent / location, (model.parent.resolve(), model.resolve().parent)
    if location.is_absolute() or ".." in location.parts or not any(map(path.resolve().is_relative_to, folders)):
        raise ArgumentError("it lies outside the model's folder")
    read_file(path, limit=len(_LFS_POINTER) + 3)
    size, offset = path.stat().st_size, int(entries.get("offset", 0))
    length = int(entries.get("length", size - offset))
    if not 0 <= offset <= offset + length <= size:
        raise ArgumentError(f"it is {length} bytes at offset {offset}, but the file has {size}; it may be truncated")
    if length >= LARGE_BYTES:
        return mapped(path)[offset : offset + length], path
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(length), path


def _external_data(
    tensors: Iterable[onnx.TensorProto], path: Path | None, mapped: Callable[[Path], Any]
) -> Iterator[tuple[onnx.TensorProto, Any, Path]]:
    for tensor in filter(external_data_helper.uses_external_data, tensors):
        entries = {entry.key: entry.value for entry in tensor.external_data}
        subject = f"the external data {entries.get('location', '')!r} of tensor {tensor.name!r}"
        if path is None:
            raise ArgumentError(f"{subject} is not loaded; pass the model's path instead of its proto")
        try:
            content, read = _external_bytes(path, entries, mapped)
        except (ValueError, TypeError, OSError, RuntimeError) as error:
            raise ArgumentError(f"{subject}: {one_line(error)}") from None
        yield tensor, content, read


def _set_weights_aside(given: onnx.ModelProto, path: Path | None) -> Loaded:
    model, weights, files = without(given, "graph"), Weights(), {path} if path else set[Path]()
    mapped = functools.cache(lambda file: np.memmap(file, np.uint8, "r"))
    model.graph.CopyFrom(without(given.graph, "initializer"))
    for tensor, content, read in _external_data(external_data_helper._get_all_tensors(model), path, mapped):
        fill(tensor, bytes(content))
        files.add(read)
    for tensor in given.graph.initializer:
        content = tensor.raw_data
        for _, content, read in _external_data([tensor], path, mapped):  # noqa: B007
            files.add(read)
        model.graph.initializer.append(without(tensor, "raw_data"))
        if len(content) >= LARGE_BYTES:
            weights.hold(model.graph.initializer[-1], content)
        elif tensor.HasField("raw_data") or tensor.external_data:
            fill(model.graph.initializer[-1], content)
    return Loaded(model, weights, files)


def load(source: object) -> Loaded:
    path = None
    if isinstance(source, onnx.ModelProto):
        model = source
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
    return _set_weights_aside(model, path)
