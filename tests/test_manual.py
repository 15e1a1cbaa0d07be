"""Every snippet in the manual runs."""

import configparser
import doctest
import re
import shlex
import shutil

import numpy as np
import onnx
import pytest
from helpers import ROOT, parse, python

from graph_ops.cli import main
from graph_ops.testing import PoolingSuite

PAGES = ["README.md", "CHANGELOG.md", *(f"docs/{path.name}" for path in sorted((ROOT / "docs").glob("*.md")))]


def snippets(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def defined_by(code):
    exec(code, names := {"__name__": __name__})
    return names


TestMyEngine = defined_by(*snippets("docs/conformance.md", "python"))["TestMyEngine"]
assert issubclass(TestMyEngine, PoolingSuite)


@pytest.mark.parametrize("page", PAGES)
def test_python_runs_and_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (ROOT / page).read_text()
    assert text.startswith("# ")
    for code in snippets(page, "python"):
        defined_by(code)
    assert not [link for link in re.findall(r"\]\(([^)#]+)", text) if not ((ROOT / page).parent / link).exists()]


@pytest.mark.slow
@pytest.mark.parametrize(
    "line", [line for page in PAGES for code in snippets(page, "sh") for line in code.splitlines()]
)
def test_commands(line, tmp_path, monkeypatch):
    """`make` and `pip` would install everything again, so only what they name is checked."""
    program, *arguments = shlex.split(line, comments=True)
    if program == "make":
        assert f"\n{arguments[0]}:" in (ROOT / "Makefile").read_text()
    elif "-r" in arguments:
        assert (ROOT / arguments[-1]).read_text().count(shlex.join([program, *arguments])) == 1
    elif program == "pip":
        command, requirement = arguments
        folder, _, extra = requirement.removesuffix("]").partition("[")
        (project := configparser.ConfigParser()).read(ROOT / folder / "setup.cfg")
        assert command == "install"
        assert (project["options.extras_require"][extra] if extra else project["options"]["install_requires"]).split()
    else:
        monkeypatch.chdir(tmp_path)
        onnx.save(parse("g (float[1, 3, 224, 224] x) => (y) { a = Sin(x)  y = GlobalMaxPool(a) }"), "model.onnx")
        np.save("image.npy", np.ones((1, 3, 224, 224), np.float32))
        assert program == "graph-ops"
        assert main(arguments) == ("onnxruntime" in arguments)  # which has faults that conform finds


def test_the_call_that_the_architecture_follows():
    outcome = doctest.testfile(str(ROOT / "docs/architecture.md"), module_relative=False, optionflags=doctest.ELLIPSIS)
    assert outcome.attempted > 10
    assert not outcome.failed


@pytest.mark.slow
def copy_source(destination):
    for folder in ("graph_ops", "schedules"):
        shutil.copytree(ROOT / folder, destination / folder, ignore=shutil.ignore_patterns("__pycache__"))


def test_adding_a_statistic_as_the_manual_says(tmp_path):
    copy_source(tmp_path)
    (name,) = re.findall(r"both in `(.*?)`", (ROOT / "docs/extending.md").read_text())
    definition, row, _ = snippets("docs/extending.md", "py")
    before = (tmp_path / name).read_text()
    after = re.sub(r"^STATISTICS.*\n", lambda table: f"{definition}\n\n{table[0]}{row}", before, flags=re.MULTILINE)
    (tmp_path / name).write_text(after)
    assert 0 < after.count("\n") - before.count("\n") <= 25
    script = """import graph_ops, torch
print(graph_ops.__file__)
x = torch.randn(2, 3, 8, 9, dtype=torch.float64, generator=torch.manual_seed(0), requires_grad=True)
for target in ("cpu", "cuda-sim"):
    y = graph_ops.pool(x, "rms", 3, 2, target=target)
    expected = torch.nn.functional.avg_pool2d(x * x, 3, 2).sqrt()
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().cos().sum(), x) for each in (y, expected)))
torch.testing.assert_close(graph_ops.coarsen(torch.tensor([3e38, 3e38, 0, 0]), "rms", 2), torch.tensor([3e38, 0]))"""
    assert python("-c", script, cwd=tmp_path, PYTHONPATH=str(tmp_path)).stdout.startswith(str(tmp_path))


@pytest.mark.slow
def test_adding_a_pass_as_the_manual_says(tmp_path):
    copy_source(tmp_path)
    (name,) = re.findall(r"this as `(.*?)`", (ROOT / "docs/extending.md").read_text())
    (tmp_path / name).write_text(snippets("docs/extending.md", "py")[-1])
    shutil.copy(ROOT / "tests/support/new_pass_check.py", tmp_path)
    assert python("new_pass_check.py", cwd=tmp_path, PYTHONPATH=str(tmp_path)).stdout.startswith(str(tmp_path))
