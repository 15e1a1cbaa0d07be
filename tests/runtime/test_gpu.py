"""Machines with a mock driver, each in a process of its own."""

import ctypes.util

import numpy as np
import pytest
from helpers import ROOT, python

import graph_ops

SUPPORT = str(ROOT / "tests/support")
pytestmark = pytest.mark.skipif(bool(ctypes.util.find_library("cuda")), reason="there is a real driver")


def on_the_mock(*arguments):
    return python("-m", "pytest", "-q", "-p", "mock_driver", *arguments, cwd=ROOT, PYTHONPATH=SUPPORT).stdout


def on_a_machine(version, architectures, script):
    start = f"import mock_driver, numpy, graph_ops; driver = mock_driver.install({version}, {architectures})"
    return python("-c", f"{start}\nx = numpy.float32([[1, 5, 3, 2, 0, 7]])\n{script}", PYTHONPATH=SUPPORT)


@pytest.mark.slow
def test_the_launch_path():
    assert "skipped" not in on_the_mock("tests/runtime/on_mock_driver.py")


@pytest.mark.slow
def test_values_through_the_cuda_target():
    files = (
        "tests/functional/test_indexed.py",
        "tests/schedules/test_cuda.py",
        "tests/onnx_frontend/test_conformance.py",
    )
    assert "passed" in on_the_mock(*files, "-k", "indexed or run_time_sizes or backend_runner")


def test_without_a_driver_cuda_says_what_to_do_and_auto_quietly_uses_the_cpu(recwarn):
    x = np.float32([[1, 5, 3, 2, 0, 7]])
    with pytest.raises(graph_ops.GraphOpsError, match=r'no NVIDIA driver. Use target "cpu"'):
        graph_ops.max_pool1d(x, 2, target="cuda")
    assert graph_ops.max_pool1d(x, 2, target="auto").tolist() == [[5, 3, 7]]
    assert not recwarn


@pytest.mark.slow
@pytest.mark.parametrize(
    ("version", "architectures", "reason"),
    [
        (12080, [90], "the driver is for CUDA 12.8, and kernels are built with CUDA 13; update it"),
        (13000, [61], "GPU 0 (Mock 61) is sm_61, which is older than sm_75"),
        (14000, [150], "sm_150, which is unknown to NVRTC 13"),
    ],
)
def test_cuda_says_why_it_cannot_use_a_gpu(version, architectures, reason):
    script = """print(graph_ops.max_pool1d(x, 2, target="auto"), driver.log)
try: graph_ops.max_pool1d(x, 2, target="cuda")
except graph_ops.GraphOpsError as error: print(error)"""
    result = on_a_machine(version, architectures, script)
    assert result.stdout.startswith("[[5. 3. 7.]] []")
    assert reason in result.stdout


@pytest.mark.slow
def test_an_old_card_beside_a_new_one_is_left_alone():
    script = """print(graph_ops.max_pool1d(x, 2, target="cuda"), [entry for entry in driver.log if len(entry[0]) > 1])
print(int(graph_ops.runtime.cuda.devices.driver_call("cuCtxGetCurrent")))"""
    assert on_a_machine(13000, [61, 90], script).stdout == "[[5. 3. 7.]] [('context', 1), ('launch', 1, 0)]\n0\n"


@pytest.mark.slow
def test_threads_that_make_their_first_cuda_calls_at_once():
    script = """import concurrent.futures
def call(kernel): return graph_ops.max_pool1d(x, kernel, target="cuda").tolist()
print(*concurrent.futures.ThreadPoolExecutor().map(call, (2, 3, 6)))"""
    assert on_a_machine(13000, [90], script).stdout == "[[5.0, 3.0, 7.0]] [[5.0, 7.0]] [[7.0]]\n"
