"""Trains a small PointNet to tell spheres, cubes and cylinders apart. Each cloud has its own number of points."""

import torch

import graph_ops


def batch_of(count):
    """All the clouds' points in one tensor, the offset of each cloud, and its shape."""
    shapes, lengths = torch.randint(3, (count,)), torch.randint(20, 300, (count,))
    points = torch.randn(int(lengths.sum()), 3)
    norms = [points.norm(dim=1), points.abs().amax(1), points[:, :2].norm(dim=1).maximum(points[:, 2].abs())]
    points /= torch.stack(norms, 1).gather(1, shapes.repeat_interleave(lengths)[:, None])
    return points + 0.02 * torch.randn_like(points), torch.nn.functional.pad(lengths.cumsum(0), (1, 0)), shapes


class PointNet(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.features = torch.nn.Sequential(torch.nn.Linear(3, 32), torch.nn.ReLU(), torch.nn.Linear(32, 32))
        self.head = torch.nn.Sequential(torch.nn.BatchNorm1d(64), torch.nn.Linear(64, 3))

    def forward(self, points, offsets):
        return self.head(torch.cat(graph_ops.segments(self.features(points), ["max", "mean"], offsets), 1))


torch.manual_seed(0)
model = PointNet()
optimiser = torch.optim.Adam(model.parameters(), 0.01)
for _ in range(150):
    *clouds, shapes = batch_of(32)
    optimiser.zero_grad()
    torch.nn.functional.cross_entropy(model(*clouds), shapes).backward()
    optimiser.step()

*clouds, shapes = batch_of(500)
accuracy = (model.eval()(*clouds).argmax(1) == shapes).float().mean()
assert accuracy > 0.9
print(f"{accuracy:.0%} of new clouds are classified correctly")
