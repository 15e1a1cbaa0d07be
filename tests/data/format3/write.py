"""Wrote the files beside it, at commit 3c9a809. Running it on later code would write that code's format instead."""

import io
import sys
import zipfile
from pathlib import Path

import torch

import graph_ops
import graph_ops.nn

FOLDER = Path(__file__).parent
sys.path.append(str(FOLDER.parents[1] / "support"))
from user_reducers import GeM, Welford  # noqa: E402

CROSS = ((False, True, False), (True, True, True), (False, True, False))


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.p = torch.nn.Parameter(torch.tensor([2.0, 3.0]))
        self.weights = torch.nn.Parameter(torch.arange(1.0, 7.0).reshape(2, 3))
        self.blur = graph_ops.nn.BlurPool2d(2)

    def forward(self, x):
        values, indices = graph_ops.max_pool2d(x, 2, return_indices=True)
        return (
            graph_ops.max_unpool2d(values, indices, 2),
            graph_ops.avg_pool2d(x, 3, 2, 1, True, False),
            graph_ops.adaptive_max_pool2d(x, (4, 3)),
            graph_ops.pool(x, GeM(self.p), 3, 2, 1),
            graph_ops.pool(x, Welford(), 3),
            self.blur(x),
            graph_ops.rolling(x, "mean", weights=self.weights, axes=(2, 3), mode="reflect"),
            graph_ops.rolling(x, "var", weights=self.weights, axes=(2, 3), mode="nearest"),
            graph_ops.rolling(x, "median", footprint=CROSS, axes=(2, 3), mode="constant", cval=0.5),
            graph_ops.rolling(x, "quantile", 4, axes=3, q=0.3, min_count=2),
            graph_ops.rolling((x, x * x), "cov", 3, axes=2, ddof=1, mode="wrap"),
            graph_ops.coarsen(x, "std", (1, 1, 2, 3), skipna=True),
        )


x = torch.rand(1, 2, 6, 8, generator=torch.Generator().manual_seed(0)).requires_grad_()
module = Network()
torch.jit.save(torch.jit.trace(module, x), saved := io.BytesIO())
with zipfile.ZipFile(saved) as whole, zipfile.ZipFile(FOLDER / "network.pt", "w") as kept:
    for member in whole.namelist():
        if not member.endswith(".debug_pkl"):  # it holds only source locations, with this machine's paths
            kept.writestr(member, whole.read(member))
program = torch.export.export(module, (x.detach(),))
for node in program.graph.nodes:
    node.meta.pop("stack_trace", None)  # it holds this machine's paths
torch.export.save(program, FOLDER / "network.pt2")
outputs = module(x)
gradients = torch.autograd.grad(sum(y.sum() for y in outputs), [x, *module.parameters()])
torch.save({"x": x.detach(), "network": [*(y.detach() for y in outputs), *gradients]}, FOLDER / "expected.pt")
(FOLDER / "schemas.txt").write_text(f"{torch.ops.graph_ops.pooling.default._schema}\n")
