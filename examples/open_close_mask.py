"""Cleans a noisy mask by opening and closing it. Each erosion, `-maxpool(-x)`, becomes one kernel."""

import io
import sys

import matplotlib.pyplot as plt
import numpy as np
import onnx
import skimage.data
import torch

import graph_ops


class OpenClose(torch.nn.Module):
    def forward(self, mask):
        def dilate(x):
            return torch.nn.functional.max_pool2d(x, 5, stride=1, padding=2)

        opened = dilate(-dilate(-mask))
        return -dilate(-dilate(opened))


def build():
    horse = ~skimage.data.horse()
    mask = (horse ^ (np.random.default_rng(0).random(horse.shape) < 0.02)).astype(np.float32)[None, None]
    file = io.BytesIO()
    torch.onnx.export(OpenClose(), (torch.from_numpy(mask),), file, input_names=["mask"], dynamo=False)
    return onnx.load_from_string(file.getvalue()), {"mask": mask}


if __name__ == "__main__":
    model, inputs = build()
    (cleaned,) = graph_ops.compile_onnx(model).run(inputs)
    np.testing.assert_array_equal(cleaned, OpenClose()(torch.from_numpy(inputs["mask"])))
    picture = np.hstack([inputs["mask"][0, 0], cleaned[0, 0]])
    plt.imsave(sys.argv[1] if len(sys.argv) > 1 else "mask.png", picture, cmap="gray")
    print(int((cleaned != inputs["mask"]).sum()), "pixels changed")
