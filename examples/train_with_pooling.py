"""Trains a small network on scikit-learn's digits twice, with PyTorch's pooling and with ours.

Under `torchrun --nproc-per-node 2` it trains with DistributedDataParallel.
"""

import copy
import os

import torch
from sklearn.datasets import load_digits
from torch import distributed, nn

import graph_ops.nn

rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
images, labels = map(torch.tensor, load_digits(return_X_y=True))
images, labels = images[rank:1792:ranks].reshape(-1, 1, 8, 8) / 16, labels[rank:1792:ranks]


def train(network):
    network = nn.parallel.DistributedDataParallel(network) if ranks > 1 else network
    optimiser, losses = torch.optim.Adam(network.parameters(), lr=0.01), []
    for batch, answers in list(zip(images.split(128 // ranks), labels.split(128 // ranks), strict=True)) * 5:
        loss = nn.functional.cross_entropy(network(batch), answers)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return losses


if ranks > 1:
    distributed.init_process_group("gloo")
torch.manual_seed(0)
first = [nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
second = [nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.AvgPool2d(2, 1), nn.AdaptiveAvgPool2d(2)]
original = nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(128, 10)).double()
swapped = copy.deepcopy(original)
print("swapped modules:", graph_ops.nn.replace_pooling(swapped).replaced)

theirs, ours = train(original), train(swapped)
torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=0)
print(f"rank {rank}: loss {ours[0]:.4f} -> {ours[-1]:.4f}, matching PyTorch's at every step")
if ranks > 1:
    distributed.destroy_process_group()
