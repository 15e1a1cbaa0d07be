import ctypes
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import arm
import numpy as np
import pytest
import torch
from helpers import python, random_array

import graph_ops
from graph_ops.runtime import cache, cpu
from graph_ops.runtime.cpu import cxx

X = random_array((4, 16, 64, 64))
POOLED = X.reshape(4, 16, 32, 2, 32, 2).max(axis=(3, 5))


def is_right(scale=1):
    return bool((graph_ops.max_pool2d(X * scale, 2) == POOLED * scale).all())


def test_calls_from_several_threads():
    with ThreadPoolExecutor(6) as threads:
        assert all(threads.map(is_right, range(1, 200)))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_calls_after_fork():
    assert is_right()
    with multiprocessing.get_context("fork").Pool(2) as children:
        assert all(children.map_async(is_right, range(1, 9)).get(timeout=120))


def test_a_running_kernel_does_not_hold_the_gil():
    """This kernel waits, for a bounded time, for Python code in another thread."""
    source = """#include <stdint.h>
    #include <unistd.h>
    extern "C" int64_t pool_items() { return 1; }
    extern "C" int64_t pool_workspace_bytes() { return 0; }
    extern "C" int pool_run(int64_t, const int64_t* arguments) {
      volatile int* flag = (int*)arguments[0];
      *flag = 1;
      for (int wait = 0; wait < 30000 && *flag != 2; ++wait) usleep(1000);
      *flag = *flag == 2 ? 3 : 4;
      return 0;
    }"""
    kernel, flag = (
        cpu.CpuKernel(
            cache.Entry(cxx.compile_source(source), {"checks": [], "rules": [""], "order": "", "scratch_bytes": 0})
        ),
        ctypes.c_int(),
    )
    thread = threading.Thread(target=kernel.prepare(1, [], 1, 1, 0), args=([ctypes.addressof(flag)], 0))
    thread.start()
    while flag.value == 0 and thread.is_alive():
        pass
    flag.value = 2
    thread.join()
    assert flag.value == 3


@pytest.mark.slow
def test_100000_calls_leak_no_memory():
    assert is_right()
    script = """import numpy, graph_ops
x = numpy.ones((4, 16, 64, 64), "float32")
def resident_after(calls):
    for call in range(calls):
        graph_ops.max_pool2d(x if call % 100 == 0 else x[:1, :1], 2)
    return int(open("/proc/self/statm").read().split()[1]) * 4096
print(*numpy.diff([resident_after(calls) for calls in (2000, 50_000, 50_000)]))"""
    # A leak grows in both halves; resident memory can also take a single step.
    assert min(map(int, python("-c", script).stdout.split())) < 250_000


def test_loading_a_kernel_leaves_denormals_alone():
    tiny = np.full((1, 1, 32), 1e-42, np.float32)
    assert graph_ops.avg_pool1d(tiny, 2).min() == tiny[0, 0, 0] > 0


@arm.observes_the_process
def test_every_thread_follows_the_callers_denormal_mode():
    tiny = np.full((64, 128, 128), 1e-42, np.float32)
    for flush in (False, True, False):
        torch.set_flush_denormal(flush)
        assert set(np.unique(graph_ops.avg_pool2d(tiny, 2).view(np.int32) == 0)) == {flush}


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(33, 8192, 8192), (1, 46400, 46400)])
def test_the_far_end_of_more_than_2_to_the_31_elements(shape):
    x = np.zeros(shape, np.uint8)
    x[-1, -4:, -8:] = np.arange(32).reshape(4, 8)
    y, indices = (
        graph_ops.max_pool2d(x, 4, return_indices=True) if shape[0] == 1 else (graph_ops.max_pool2d(x, 4), None)
    )
    assert y[-1, -1, -3:].tolist() == [0, 27, 31]
    assert np.count_nonzero(y) == 2
    assert indices is None or indices[-1, -1, -1] == x.size - 1
