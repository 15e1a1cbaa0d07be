"""Generalised-mean pooling whose exponent is learned. Its gradient is derived from the three methods below."""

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
