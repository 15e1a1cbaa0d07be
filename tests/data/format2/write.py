"""Wrote the files beside it, at commit b44c093. Running it on later code would write that code's format instead."""

import io
import sys
import zipfile
from pathlib import Path

import torch

import graph_ops
import graph_ops.nn

FOLDER = Path(__file__).parent
sys.path.append(str(FOLDER.parents[1] / "support"))
from user_reducers import Decay, GeM, Range, SoftPool, Tempered, Welford  # noqa: E402


class IntegerMean(SoftPool):
    dtypes = ("int32",)

    def map(self, x):
        return x, 1


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.p = torch.nn.Parameter(torch.tensor([2.0, 3.0]))

    def forward(self, x):
        return (
            graph_ops.pool(x, GeM(self.p), 3, 2, 1),
            graph_ops.pool(x, SoftPool(), output_size=(2, 3)),
            graph_ops.pool(x, Range(), 2),
            graph_ops.pool(x, Tempered(self.p), 2),
            graph_ops.pool(x, Decay(self.p), (2, 3)),
            graph_ops.pool(x, Welford(), 3),
            graph_ops.pool((x * 100).int(), IntegerMean(), 2),
        )


class Filters(torch.nn.Module):
    def forward(self, x):
        return (
            graph_ops.rolling(x, "mean", (1, 1, 3, 3), mode="reflect"),
            graph_ops.coarsen(x, "std", (1, 1, 2, 3), skipna=True),
        )


x = torch.rand(1, 2, 6, 8, generator=torch.Generator().manual_seed(0)).requires_grad_()
expected = {"x": x.detach()}
for name, module in (("network", Network()), ("filters", Filters())):
    torch.jit.save(torch.jit.trace(module, x), saved := io.BytesIO())
    with zipfile.ZipFile(saved) as whole, zipfile.ZipFile(FOLDER / f"{name}.pt", "w") as kept:
        for member in whole.namelist():
            if not member.endswith(".debug_pkl"):  # it holds only source locations, with this machine's paths
                kept.writestr(member, whole.read(member))
    outputs = module(x)
    total = sum(y.sum() for y in outputs if y.requires_grad)
    expected[name] = [*(y.detach() for y in outputs), *torch.autograd.grad(total, [x, *module.parameters()])]
program = torch.export.export(Network(), (x.detach(),))
for node in program.graph.nodes:
    node.meta.pop("stack_trace", None)  # it holds this machine's paths
torch.export.save(program, FOLDER / "network.pt2")
torch.save(expected, FOLDER / "expected.pt")
operators = ("reduce", "reduce_backward")
(FOLDER / "schemas.txt").write_text("".join(f"{getattr(torch.ops.graph_ops, n).default._schema}\n" for n in operators))
