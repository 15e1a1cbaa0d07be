"""What earlier releases saved still loads, and gives the same results."""

import io
import pickle
import subprocess
import sys

import pytest
import torch
from helpers import ROOT
from torch.nn import functional
from torch.testing import assert_close

import graph_ops.nn

FORMAT_1, FORMAT_2, FORMAT_3 = (ROOT / f"tests/data/format{number}" for number in (1, 2, 3))


def test_pickled_modules():
    modules = pickle.loads((FORMAT_1 / "modules.pickle").read_bytes())
    assert len(modules) == 18
    for name, module in modules.items():
        x = torch.rand(2, 3, *[6] * int(name[-2]))
        inputs = getattr(functional, f"max_pool{name[-2:]}")(x, 2, return_indices=True) if "Unpool" in name else [x]
        assert type(module) is getattr(graph_ops.nn, name)
        assert_close(module(*inputs), getattr(torch.nn, name)(*[2] * (1 + name.startswith("LP")))(*inputs))


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ["exported.pt2", "traced.pt"])
def test_saved_programs(name):
    x, is_exported = torch.rand(1, 2, 6, 8), name.endswith("2")
    program = torch.export.load(FORMAT_1 / name).module() if is_exported else torch.jit.load(FORMAT_1 / name)
    values, indices = functional.max_pool2d(x, 2, return_indices=True)
    expected = [
        functional.max_unpool2d(values, indices, 2) if is_exported else indices,
        functional.avg_pool2d(x, 3, 2, 1, True, False),
        functional.lp_pool2d(x, 2, 2),
        functional.adaptive_avg_pool2d(x, (3, None)),
        -functional.max_pool2d(-x, 3, 1, 1),
    ]
    assert_close(list(program(x)), expected)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "path",
    [*sorted(FORMAT_2.glob("network.*")), FORMAT_2 / "filters.pt", *sorted(FORMAT_3.glob("network.*"))],
    ids=lambda path: f"{path.parent.name}-{path.name}",
)
def test_saved_programs_that_hold_reducers_and_requests(path, tmp_path):
    """The results and gradients are those that the release which saved them computed."""
    expected = torch.load(path.parent / "expected.pt")
    if path == FORMAT_3 / "network.pt":  # it takes sizes from a traced shape, so its own release could not load it
        subprocess.run([sys.executable, ROOT / "examples/repair_trace.py", path, tmp_path / path.name], check=True)
        path = tmp_path / path.name
    program = torch.export.load(path).module() if path.suffix == ".pt2" else torch.jit.load(path)
    outputs = program(x := expected["x"].requires_grad_())
    gradients = torch.autograd.grad(sum(y.sum() for y in outputs if y.requires_grad), [x, *program.parameters()])
    assert_close([*outputs, *gradients], expected[path.stem])


@pytest.mark.parametrize("folder", [FORMAT_1, FORMAT_2, FORMAT_3], ids=["1", "2", "3"])
def test_schemas(folder):
    for schema in (folder / "schemas.txt").read_text().splitlines():
        name = schema.removeprefix("graph_ops::").partition("(")[0]
        assert str(getattr(torch.ops.graph_ops, name).default._schema) == schema


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_a_saved_trace_takes_its_sizes_from_the_input():
    def ours(x):
        return graph_ops.adaptive_avg_pool2d(x, (x.shape[2] // 2, 3))

    torch.jit.save(torch.jit.trace(ours, torch.rand(1, 2, 6, 8)), file := io.BytesIO())
    x = torch.rand(1, 2, 10, 7)
    assert_close(torch.jit.load(io.BytesIO(file.getvalue()))(x), functional.adaptive_avg_pool2d(x, (5, 3)))
