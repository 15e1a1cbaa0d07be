"""CXX chooses the compiler. `CXX=clang++ make test` runs every other test with Clang."""

import shutil

import numpy as np
import pytest
from helpers import assert_same, check_against_runtime, parse, run_kernel
from layers import LAYERS

import graph_ops
from graph_ops import memo
from graph_ops.runtime import cpu

X = np.float32([[1, 5, 3, 2]])
needs_both = pytest.mark.skipif(not (shutil.which("g++") and shutil.which("clang++")), reason="needs g++ and clang++")


@pytest.fixture(autouse=True)
def no_loaded_kernels():
    memo.forget()
    yield
    memo.forget()


@needs_both
@pytest.mark.slow
@pytest.mark.parametrize("name", list(LAYERS)[::4])
def test_clang_gives_the_bits_of_gcc(name, monkeypatch):
    (problem, x, expected), bits = LAYERS[name].make(), []
    for command in ("g++", "clang++"):
        monkeypatch.setenv("CXX", command)
        assert_same(outputs := run_kernel(problem, [x], "cpu")[0], expected, LAYERS[name].looseness)
        bits.append([output.tobytes() for output in outputs])
    assert bits[0] == bits[1]


@needs_both
@pytest.mark.slow
def test_clang_builds_a_model(target, monkeypatch):
    monkeypatch.setenv("CXX", "clang++")
    model = parse("g (float[2, 3, 20, 30] x) => (y) { a = Sin(x)  y = MaxPool<kernel_shape = [3, 3]>(a) }")
    assert check_against_runtime(model, target=target).descriptors


@needs_both
def test_the_cache_tells_compilers_apart(fresh_kernels, monkeypatch):
    for command in ("g++", "clang++", "g++"):
        monkeypatch.setenv("CXX", command)
        memo.forget()
        assert graph_ops.max_pool1d(X, 2).tolist() == [[5, 3]]
    assert len(fresh_kernels) == 2
    assert b"clang version" not in cpu.CpuKernel.build(fresh_kernels[0], cpu.instruction_set()).binary
    monkeypatch.setenv("CXX", "clang++")
    assert b"clang version" in cpu.CpuKernel.build(fresh_kernels[0], cpu.instruction_set()).binary


@needs_both
def test_it_may_be_a_command_with_arguments_whose_name_hides_its_kind(fresh_kernels, monkeypatch, tmp_path):
    (wrapper := tmp_path / "my c++").write_text('#!/bin/sh\nexec "$@"')
    wrapper.chmod(0o700)
    monkeypatch.setenv("CXX", f"'{wrapper}' clang++")
    assert graph_ops.max_pool1d(X, 2).tolist() == [[5, 3]]


@pytest.mark.parametrize(
    ("command", "message"),
    [("no-such-c++", r"no-such-c\+\+ is not on PATH.*apt install clang"), ("g++ '", "CXX is .* not a command")],
)
def test_a_command_that_cannot_run_is_named(command, message, fresh_kernels, monkeypatch):
    monkeypatch.setenv("CXX", command)
    with pytest.raises(graph_ops.GraphOpsError, match=message):
        graph_ops.max_pool1d(X, 2)
