import ast
import configparser
import graphlib
import importlib.metadata
import os
import re
import shutil
import subprocess
from collections import Counter

import pytest
from helpers import ROOT, python
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from graph_ops.frontends.dispatch import OLDEST_TORCH


def imports():
    """Each module's own imports, wherever in it they stand."""
    paths = [path for folder in ("graph_ops", "schedules") for path in (ROOT / folder).rglob("*.py")]
    files = {".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path for path in paths}
    found = {}
    for module, path in files.items():
        names = []
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                package = path.relative_to(ROOT).parts[: -node.level] if node.level else ()
                base = ".".join([*package, *filter(None, [node.module])]).replace("graph_ops._schedules", "schedules")
                names += [name if (name := f"{base}.{alias.name}") in files else base for alias in node.names]
        found[module] = set(names) & set(files)
    return found


@pytest.mark.parametrize("depth", [2, None], ids=["packages", "modules"])
def test_imports_run_one_way(depth):
    graph = {}
    for module, imported in imports().items():
        owner, *others = (".".join(name.split(".")[:depth]) for name in (module, *imported))
        graph.setdefault(owner, set()).update(set(others) - {owner})
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > 15


@pytest.mark.parametrize(
    ("package", "unknown"),
    [
        ("schedules", "graph_ops"),
        ("graph_ops.definitions", "graph_ops.runtime"),
        ("graph_ops.graph", "graph_ops.frontends"),
        ("graph_ops.runtime", "graph_ops.frontends"),
        ("graph_ops.frontends.pytorch", "graph_ops.frontends.functional"),
        ("graph_ops.frontends.functional", "graph_ops.frontends.pytorch"),
    ],
)
def test_layers_that_know_nothing_of_others(package, unknown):
    imported = {name for module, names in imports().items() if module.startswith(package) for name in names}
    assert imported
    assert not [name for name in imported if name.startswith(unknown)]


def test_no_two_classes_share_a_name():
    paths = [path for folder in ("graph_ops", "schedules") for path in (ROOT / folder).rglob("*.py")]
    names = Counter(name for path in paths for name in re.findall(r"^class (\w+)", path.read_text(), re.MULTILINE))
    assert len(names) > 100
    assert not [name for name, count in names.items() if count > 1]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_and_runs_away_from_the_checkout(source, tmp_path):
    copy, site = tmp_path / "copy", tmp_path / "site"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "*.egg-info", "build", "__pycache__"))
    if source == "wheel":
        python("-m", "build", "--wheel", "--no-isolation", cwd=copy)
        (requirement,) = (copy / "dist").glob("*.whl")
    else:
        for command in ("init -q", "add .", "-c user.name=test -c user.email=test@example.com commit -qm copy"):
            subprocess.run(["git", *command.split()], cwd=copy, check=True)
        requirement = f"git+{copy.as_uri()}"
    python("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, requirement)
    shutil.rmtree(copy)
    script = """import graph_ops._schedules as schedules, graph_ops, numpy
from graph_ops.bench.workloads import workloads
x = numpy.float32([[1, 9, 3, 4, 5, 2, 0, 0]])
print(graph_ops.__file__, schedules.__file__, len(workloads("cnn")))
print(*(graph_ops.max_pool1d(x, 4, target=target).tolist() for target in ("cpu", "cuda-sim")))"""
    printed = python("-c", script, cwd=tmp_path, PYTHONPATH=str(site)).stdout
    assert (
        printed
        == f"{site}/graph_ops/__init__.py {site}/graph_ops/_schedules/__init__.py 11\n[[9.0, 5.0]] [[9.0, 5.0]]\n"
    )
    assert (site / "bin/graph-ops").exists() and not (site / "schedules").exists()
    written = [*(ROOT / "graph_ops").rglob("*.py"), *(ROOT / "schedules").rglob("*.py")]
    assert len(list((site / "graph_ops").rglob("*.py"))) == len(written) - 1  # the checkout's pointer to schedules/


@pytest.mark.slow
def test_the_light_install(tmp_path):
    copy, environment = tmp_path / "copy", tmp_path / "environment"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "*.egg-info", "build", "__pycache__"))
    python("-m", "venv", environment)
    subprocess.run(
        [environment / "bin/pip", "install", "-q", "--no-deps", "-r", "requirements-light.txt"], cwd=copy, check=True
    )
    shutil.rmtree(copy)
    assert sum(path.lstat().st_size for path in environment.rglob("*")) < 200e6
    script = """import graph_ops, numpy
image = numpy.zeros((40, 60), numpy.uint8)
image[10:13, 20:23] = 9
print(graph_ops.rolling(image, "median", 3).sum(), graph_ops.max_pool2d(image[None], 20, target="cuda-sim").sum())
for feature in ("graph_ops.nn", "graph_ops.compile_onnx('a.onnx')"):
    try: eval(feature)
    except graph_ops.GraphOpsError as error: print(error)"""
    variables = os.environ | {"GRAPH_OPS_CACHE": str(tmp_path / "cache"), "PYTHONPATH": ""}
    printed = subprocess.check_output(
        [environment / "bin/python", "-c", script], cwd=tmp_path, env=variables, text=True
    )
    assert re.match(r"45 9\n.*pip install torch\n.*pip install onnx", printed)


@pytest.mark.slow
def test_the_stand_in_for_what_hidet_lacks_on_arm(tmp_path):
    copy, site = tmp_path / "a copy", tmp_path / "site"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "*.egg-info", "build", "__pycache__"))
    script = """import platform, runpy, setuptools
platform.machine, setuptools.setup = lambda: "aarch64", lambda install_requires: print(install_requires[-1])
runpy.run_path("setup.py")"""
    python("-m", "pip", "install", "--target", site, python("-c", script, cwd=copy).stdout.strip())
    script = f"""import runpy, site, sys
sys.path.insert(0, "{site}"), site.addsitedir("{site}")
runpy.run_path("{ROOT}/examples/own_task.py", run_name="__main__")
print(sys.modules["hip"].__file__, "libhidet" in open("/proc/self/maps").read())"""
    assert python("-c", script, cwd=tmp_path).stdout.endswith(f"{site}/hip/__init__.py False\n")


@pytest.mark.slow
def test_gpu_check_logic_on_the_simulator(tmp_path):
    command = ROOT / "benchmarks/gpu_check.py", "--simulate", "--output", (table := tmp_path / "table.md")
    python(*command, "--stage", "cnn-half", "--stage", "calls", "--only", "resnet_global")
    assert re.search(r"simulator.*resnet_global_avg, CL f16 \| 1x8x7x7.*not timed", table.read_text(), re.DOTALL)
    python(*command, "--stage", "ranks", "--only", "median51_u8")
    assert "| median51_u8 | 70x70 | - |" in table.read_text()
    assert python(*command, "--stage", "suite", "--only", "fu", "--tests", "(", check=False).returncode == 1
    assert re.search(r"not timed.*functional \| FAILED.*fusion \| FAILED", table.read_text(), re.DOTALL)


def test_the_stated_bounds():
    """Each is where something was seen to break; the comments in setup.cfg say what."""
    (project := configparser.ConfigParser()).read(ROOT / "setup.cfg")
    lines = project["options"]["install_requires"].strip().splitlines()
    bounds = {requirement.name: requirement.specifier for requirement in map(Requirement, lines)}
    assert str(bounds["torch"]) == f">={OLDEST_TORCH}"
    assert [version in bounds["cuda-bindings"] for version in ("12.9.7", "12.9.8")] == [False, True]
    assert list(SpecifierSet(project["options"]["python_requires"]).filter(["3.10", "3.11", "3.13", "3.14"])) == [
        "3.11",
        "3.13",
    ]
    for name, bound in bounds.items():
        assert importlib.metadata.version(name) in bound


@pytest.mark.slow
def test_a_pytorch_that_lacks_our_private_names_does_not_break_the_import():
    script = """import sys, numpy, torch
sys.modules["torch._C._dynamo.eval_frame"] = None
import graph_ops
print(graph_ops.max_pool1d(numpy.float32([[1, 2]]), 2))
try: graph_ops.max_pool1d(torch.ones(1, 2), 2)
except graph_ops.GraphOpsError as error: print(error)"""
    assert re.match(rf"\[\[2.\]\]\n.*needs {OLDEST_TORCH} or later", python("-c", script).stdout)
