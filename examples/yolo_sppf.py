"""The pooling of YOLO's SPPF block: three chained pools and their Concat become one kernel."""

import io

import numpy as np
import onnx
import torch

import graph_ops


class PyramidPooling(torch.nn.Module):
    def forward(self, x):
        levels = [x]
        for _ in range(3):
            levels.append(torch.nn.functional.max_pool2d(levels[-1], 5, stride=1, padding=2))
        return torch.cat(levels, dim=1)


def build():
    features = np.random.default_rng(0).standard_normal((1, 256, 20, 20), np.float32)
    file = io.BytesIO()
    torch.onnx.export(PyramidPooling(), (torch.from_numpy(features),), file, input_names=["features"], dynamo=False)
    return onnx.load_from_string(file.getvalue()), {"features": features}


if __name__ == "__main__":
    model, inputs = build()
    (pyramid,) = graph_ops.compile_onnx(model).run(inputs)
    np.testing.assert_array_equal(pyramid, PyramidPooling()(torch.from_numpy(inputs["features"])))
    print("SPPF matches PyTorch:", pyramid.shape)
