"""SuperPoint's non-maximum suppression on a heat map: five pools and the logic between them, fused."""

import io
import sys

import matplotlib.pyplot as plt
import numpy as np
import onnx
import skimage
import torch

import graph_ops


class Suppression(torch.nn.Module):
    def forward(self, scores):
        def widen(x):
            return torch.nn.functional.max_pool2d(x, 9, stride=1, padding=4)

        zeros = torch.zeros_like(scores)
        kept = scores == widen(scores)
        for _ in range(2):
            near_kept = widen(kept.float()) > 0
            rest = torch.where(near_kept, zeros, scores)
            kept = kept | ((rest == widen(rest)) & ~near_kept)
        return torch.where(kept, scores, zeros)


def build():
    heat = skimage.feature.corner_shi_tomasi(skimage.data.camera() / 255, sigma=2).astype(np.float32)[None, None]
    file = io.BytesIO()
    torch.onnx.export(Suppression(), (torch.from_numpy(heat),), file, input_names=["heat"], dynamo=False)
    return onnx.load_from_string(file.getvalue()), {"heat": heat}


if __name__ == "__main__":
    model, inputs = build()
    (peaks,) = graph_ops.compile_onnx(model).run(inputs)
    np.testing.assert_array_equal(peaks, Suppression()(torch.from_numpy(inputs["heat"])))
    rows, columns = np.nonzero(peaks[0, 0] > 0.05 * peaks.max())
    plt.imshow(skimage.data.camera(), cmap="gray")
    plt.scatter(columns, rows, s=6, c="red")
    plt.savefig(sys.argv[1] if len(sys.argv) > 1 else "keypoints.png")
    print(len(rows), "keypoints")
