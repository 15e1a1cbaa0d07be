"""One pooling node with its inputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from graph_ops.definitions.dtypes import Array
from graph_ops.testing import reference
from graph_ops.testing.comparison import difference
from graph_ops.testing.models import node_model


@dataclass(frozen=True, eq=False)
class Case:
    op_type: str
    attributes: dict[str, Any]
    inputs: tuple[Array, ...]
    outputs: int = 1
    opset: int = 22

    def model(self) -> onnx.ModelProto:
        return node_model(self.op_type, self.attributes, self.inputs, self.outputs, self.opset)

    def expected(self) -> list[Array]:
        return reference.run_node(self.op_type, self.attributes, self.inputs, self.opset)[: self.outputs]

    def difference(self, outputs: Sequence[Any]) -> str | None:
        """Describes where an engine's outputs are wrong, or returns None. Extremes and indices must be exact."""
        allowed = reference.error_bound(self.op_type, self.attributes, *self.inputs)
        return difference(outputs, self.expected(), [allowed, 0])

    def save(self, folder: Path) -> None:
        """Saves the case in the layout of ONNX's own backend tests."""
        data = folder / "test_data_set_0"
        data.mkdir(parents=True, exist_ok=True)
        onnx.save(self.model(), folder / "model.onnx")
        for role, prefix, arrays in (("input", "x", self.inputs), ("output", "y", self.expected())):
            for number, array in enumerate(arrays):
                onnx.save_tensor(numpy_helper.from_array(array, f"{prefix}{number}"), data / f"{role}_{number}.pb")

    def __repr__(self) -> str:
        x = self.inputs[0]
        values = " ".join(np.array2string(x.ravel(), threshold=12).split())
        return f"{self.op_type}-{self.opset} {self.attributes} on {x.dtype}{list(x.shape)} {values}"
