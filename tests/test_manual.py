"""Every snippet in the manual runs."""

import configparser
import re
import shlex

import numpy as np
import onnx
import pytest
from helpers import ROOT, parse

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
