import errno
import os
import signal
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers import python, random_array
from layers import LAYERS

import graph_ops
from graph_ops._schedules.instruction_sets import INSTRUCTION_SETS
from graph_ops.compiler import background
from graph_ops.runtime import cache, cpu

X = np.float32([[1, 5, 3, 2]])
POOL = "import graph_ops, numpy; print(graph_ops.max_pool1d(numpy.float32([[1, 5, 3, 2]]), 2).tolist())"
ENTRY = cache.Entry(b"binary" * 50_000, {"rule": "any"})
pytestmark = pytest.mark.usefixtures("fresh_kernels")


@pytest.mark.slow
def test_eight_threads_compile_one_kernel_once(fresh_kernels):
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(lambda _: graph_ops.max_pool1d(X, 2).tolist(), range(8))) == [[[5, 3]]] * 8
    assert len(fresh_kernels) == 1


@pytest.mark.slow
def test_eight_processes_share_a_cold_cache():
    with ThreadPoolExecutor(8) as threads:
        assert {result.stdout for result in threads.map(lambda _: python("-c", POOL), range(8))} == {"[[5.0, 3.0]]\n"}


def test_a_process_killed_while_building_leaves_nothing_harmful():
    die = "from graph_ops.runtime import cache; import os, pathlib\n"
    die += "pathlib.Path.replace = lambda *paths: os.kill(os.getpid(), 9)\n"
    die += "cache.get_or_build('key', lambda: cache.Entry(b'half', {}))"
    assert subprocess.run([sys.executable, "-c", die]).returncode == -signal.SIGKILL
    assert cache.get_or_build("key", lambda: ENTRY).binary == ENTRY.binary
    assert not list(cache.folder().glob("*.partial"))


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b[:99] + b"?" + b[100:], lambda b: b + b"\0"]
)
def test_a_damaged_entry_is_rebuilt(damage):
    cache.get_or_build("key", lambda: ENTRY)
    (path,) = (entry.path for entry in cache.entries())
    path.write_bytes(damage(path.read_bytes()))
    assert cache.read("key") is None
    assert cache.get_or_build("key", lambda: ENTRY).binary == cache.read("key").binary == ENTRY.binary


def test_an_entry_under_another_name_is_not_served():
    cache.get_or_build("one", lambda: ENTRY)
    (path,) = (entry.path for entry in cache.entries())
    path.rename(path.with_stem("two"))
    assert cache.read("two") is None


@pytest.mark.parametrize(("method", "code"), [("write_bytes", errno.ENOSPC), ("mkdir", errno.EROFS)])
def test_a_full_disk_or_read_only_cache_only_warns(monkeypatch, method, code):
    def fail(path, *arguments, **keywords):
        if path.is_relative_to(cache.folder()):
            raise OSError(code, os.strerror(code))
        return original(path, *arguments, **keywords)

    original = getattr(Path, method)
    monkeypatch.setattr(Path, method, fail)
    with pytest.warns(RuntimeWarning, match=os.strerror(code)):
        assert graph_ops.max_pool1d(X, 2).tolist() == [[5, 3]]


def test_a_compiler_that_cannot_write_gives_a_clear_error(monkeypatch, tmp_path):
    compiler = tmp_path / "g++"
    compiler.write_text("#!/bin/sh\necho 'fatal error: No space left on device' >&2; exit 1")
    compiler.chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    with pytest.raises(graph_ops.GraphOpsError, match="No space left"):
        graph_ops.max_pool1d(X, 2)
    compiler.unlink()
    with pytest.raises(graph_ops.GraphOpsError, match=r"g\+\+ is not on PATH.*apt install g\+\+, or apt install clang"):
        graph_ops.max_pool1d(X, 2)


def test_each_instruction_set_has_its_own_entries(monkeypatch):
    spec = LAYERS["global"].make()[0].spec
    assert len({cpu.CpuKernel.key(spec, isa) for isa in INSTRUCTION_SETS}) == 4
    monkeypatch.setattr(cpu, "host_instruction_sets", lambda: ("x86-64",))
    monkeypatch.setenv("GRAPH_OPS_ISA", "avx2")
    with pytest.raises(ValueError, match="this CPU runs x86-64"):
        graph_ops.max_pool1d(X, 2)


def test_the_cache_is_private():
    cache.get_or_build("key", lambda: ENTRY)
    assert cache.folder().stat().st_mode & 0o777 == 0o700
    cache.folder().chmod(0o777)
    with pytest.raises(graph_ops.GraphOpsError, match="writable by other users"):
        cache.read("key")


def test_the_least_recently_used_entries_go_first(monkeypatch):
    monkeypatch.setenv("GRAPH_OPS_CACHE_MB", "1")
    for age, key in enumerate("abc"):
        cache.get_or_build(key, lambda: ENTRY)
        os.utime(cache.folder() / f"{key}.kernel", (age, age))
    cache.read("a")
    cache.get_or_build("d", lambda: ENTRY)
    assert sorted(entry.path.stem for entry in cache.entries()) == ["a", "c", "d"]


def test_listing_a_full_cache_takes_little_memory():
    cache.get_or_build("a", lambda: ENTRY)
    for number in range(2000):
        (cache.folder() / f"{number:064}.kernel").touch()
    tracemalloc.start()
    listed = cache.entries()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(listed) == 2001
    assert peak < 400 * len(listed)


def test_a_new_batch_size_never_compiles(fresh_kernels):
    for batch in (1, 2, 7):
        x = random_array((batch, 3, 8))
        np.testing.assert_array_equal(graph_ops.max_pool1d(x, 2), x.reshape(batch, 3, 4, 2).max(-1))
    assert len(fresh_kernels) == 1


@pytest.mark.slow
def test_200_sizes_compile_two_kernels_and_a_recurring_size_keeps_its_bits(fresh_kernels):
    for number in range(200):
        x = random_array((1, 2, 20 + number, 250 - number))
        assert graph_ops.avg_pool2d(x, 9, 2, "same").shape == (1, 2, (21 + number) // 2, (251 - number) // 2)
    assert len(fresh_kernels) == 2
    before = {graph_ops.avg_pool2d(x, 9, 2, "same").tobytes() for _ in range(30)}
    background.finish()
    assert before == {graph_ops.avg_pool2d(x, 9, 2, "same").tobytes()}
    assert len(fresh_kernels) == 3
