"""Large weights, which are held beside a model: a protobuf message cannot exceed 2 GB, and is slow to copy."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import onnx
from onnx import external_data_helper

LARGE_BYTES = 1 << 16


class Weights:
    """Each buffer is one tensor's bytes. That tensor names it as the location of its external data."""

    def __init__(self) -> None:
        self.buffers: dict[str, Any] = {}

    def hold(self, tensor: onnx.TensorProto, buffer: Any) -> None:
        self.buffers[location := f"weight{len(self.buffers)}"] = buffer
        point_to(tensor, location, 0, len(buffer))

    def held_in(self, model: onnx.ModelProto) -> Iterator[tuple[onnx.TensorProto, Any]]:
        for tensor in filter(external_data_helper.uses_external_data, model.graph.initializer):
            yield tensor, self.buffers[tensor.external_data[0].value]

    def inlined(self, tensor: onnx.TensorProto) -> onnx.TensorProto:
        if not external_data_helper.uses_external_data(tensor):
            return tensor
        raw = bytes(self.buffers[tensor.external_data[0].value])
        return onnx.TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, raw_data=raw)

    def put_back(self, model: onnx.ModelProto) -> onnx.ModelProto:
        """A copy of the model, with its weights inside."""
        whole = onnx.ModelProto()
        whole.CopyFrom(model)
        for tensor, buffer in self.held_in(whole):
            fill(tensor, bytes(buffer))
        return whole


def point_to(tensor: onnx.TensorProto, location: str, offset: int, length: int) -> None:
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    del tensor.external_data[:]
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


def fill(tensor: onnx.TensorProto, raw: bytes) -> None:
    tensor.raw_data, tensor.data_location = raw, onnx.TensorProto.DEFAULT
    del tensor.external_data[:]


def without(message: Any, *fields: str) -> Any:
    """A copy of a protobuf message that lacks these fields."""
    try:
        return type(message)(**{field.name: value for field, value in message.ListFields() if field.name not in fields})
    except UnicodeDecodeError:  # text in another encoding can be copied, but not assigned
        whole = copy.copy(message)
        for name in fields:
            whole.ClearField(name)
        return whole
