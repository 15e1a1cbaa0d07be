"""Generalised-mean pooling whose exponent is learned. Its gradient is derived from the methods below.

The trained network is exported to standard ONNX nodes, and built into a model whose pooling is one kernel again.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from sklearn.datasets import load_digits
from torch import nn

import graph_ops
from graph_ops import scalar


class GeM(nn.Module, graph_ops.Reducer):
    def __init__(self):
        super().__init__()
        self.p = nn.Parameter(torch.tensor(3.0))

    def identity(self, dtype):
        return 0

    def map(self, x):
        return scalar.maximum(x, 1e-6) ** self.p

    def combine(self, earlier, later):
        return earlier + later

    def finish(self, total, count):
        return (total / count) ** (1 / self.p)

    def forward(self, x):
        return graph_ops.pool(x, self, output_size=2)


def ship(network, images, folder):
    """Returns the answers of stock ONNX Runtime on the exported model, and on the built one."""
    exported, built = folder / "gem.onnx", folder / "built"
    torch.onnx.export(network.eval(), (images,), exported, input_names=["images"], verbose=False)
    command = "-m", "graph_ops", "build", exported, "--output", built, "--placement", "ours"
    subprocess.run([sys.executable, *command], check=True)
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(str(built / "kernels.so"))
    sessions = onnxruntime.InferenceSession(exported), onnxruntime.InferenceSession(built / "model.onnx", options)
    return [session.run(None, {"images": images.numpy()})[0] for session in sessions]


if __name__ == "__main__":
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = images.float().reshape(-1, 1, 8, 8) / 16
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), gem := GeM(), nn.Flatten(), nn.Linear(128, 10))
    optimiser, losses = torch.optim.Adam(network.parameters(), lr=0.02), []
    for batch, answers in list(zip(images.split(128), labels.split(128), strict=True)) * 8:
        loss = nn.functional.cross_entropy(network(batch), answers)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}, exponent 3 -> {gem.p.item():.3f}")
    assert losses[-1] < losses[0] / 4 and abs(gem.p.item() - 3) > 0.1
    with tempfile.TemporaryDirectory() as folder:
        for answers in ship(network, images[:64], Path(folder)):
            np.testing.assert_allclose(answers, network(images[:64]).detach(), rtol=1e-4, atol=1e-4)
    print("the exported and the built model both match PyTorch")
