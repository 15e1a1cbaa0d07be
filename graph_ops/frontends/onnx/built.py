"""A folder that `graph-ops build` wrote, and the record in it of the model that it was built from.

The record lets the folder be checked against the reference later, with no other file. It is the source model,
compressed, in the built model's metadata. Tensors that the built model holds anyway are replaced by their digests.
"""

from __future__ import annotations

import base64
import copy
import hashlib
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper

from graph_ops.errors import ArgumentError
from graph_ops.frontends.onnx.loading import Loaded, load
from graph_ops.frontends.onnx.sessions import CPU_PROVIDER, CUDA_PROVIDER, Session, Settings
from graph_ops.frontends.onnx.weights import Weights, point_to

MODEL, LIBRARY, WEIGHTS = "model.onnx", "kernels.so", "weights.bin"
_SOURCE_KEY = "graph_ops.source"


def _digest(tensor: onnx.TensorProto, weights: Weights) -> str:
    if not external_data_helper.uses_external_data(tensor):
        return hashlib.sha256(tensor.SerializeToString()).hexdigest()
    digest = hashlib.sha256(repr((tensor.name, tensor.data_type, list(tensor.dims))).encode())
    digest.update(weights.buffers[tensor.external_data[0].value])
    return digest.hexdigest()


def _tensors_by_digest(model: onnx.ModelProto, weights: Weights) -> dict[str, onnx.TensorProto]:
    return {_digest(tensor, weights): tensor for tensor in external_data_helper._get_all_tensors(model)}


def record_source(built: onnx.ModelProto, source: onnx.ModelProto, weights: Weights) -> None:
    """Adds the record to `built`. Both models keep their large tensors in `weights`."""
    shipped, record = _tensors_by_digest(built, weights), copy.copy(source)
    for tensor in external_data_helper._get_all_tensors(record):
        if (digest := _digest(tensor, weights)) in shipped:
            tensor.Clear()
            point_to(tensor, digest, 0, 0)
        else:
            tensor.CopyFrom(weights.inlined(tensor))
    text = base64.b64encode(zlib.compress(record.SerializeToString())).decode()
    onnx.helper.set_model_props(built, {entry.key: entry.value for entry in built.metadata_props} | {_SOURCE_KEY: text})


def is_built(model: onnx.ModelProto) -> bool:
    """A build that left every pool to ONNX Runtime has no node of ours, and older builds have no record."""
    has_our_nodes = any(entry.domain.startswith("graph_ops.") for entry in model.opset_import)
    return has_our_nodes or any(entry.key == _SOURCE_KEY for entry in model.metadata_props)


class BuiltModel:
    """Runs the model as its users will: in stock ONNX Runtime, with the library beside it."""

    def __init__(self, path: Path, target: str, threads: int) -> None:
        if target == "cuda-sim":
            raise ArgumentError(f"target is 'cuda-sim', but {path} is built, and runs only the kernels built with it")
        self._path = path
        self._loaded: Loaded = load(path)
        if not (library := path.with_name(LIBRARY)).is_file():
            raise ArgumentError(f"{path} is a built model, but its {LIBRARY} is not beside it")
        providers = [CUDA_PROVIDER, CPU_PROVIDER] if target == "cuda" else None
        self._session = Session(*self._loaded[:2], Settings(threads, providers, [str(library.absolute())]))

    def run(self, inputs: Mapping[str, Any]) -> list[Any]:
        return self._session.run(inputs)

    def source(self) -> onnx.ModelProto:
        """The model that it was built from, with its weights inside."""
        model, weights, _ = self._loaded
        text = next((entry.value for entry in model.metadata_props if entry.key == _SOURCE_KEY), None)
        if text is None:
            raise ArgumentError(f"{self._path} has no record of its source model to check against; build it again")
        shipped = _tensors_by_digest(model, weights)
        try:
            source = onnx.load_model_from_string(zlib.decompress(base64.b64decode(text)))
            for tensor in filter(
                external_data_helper.uses_external_data, external_data_helper._get_all_tensors(source)
            ):
                tensor.CopyFrom(weights.inlined(shipped[tensor.external_data[0].value]))
        except (KeyError, ValueError, zlib.error, DecodeError):
            raise ArgumentError(f"{self._path} or its weights have changed since it was built") from None
        return source
