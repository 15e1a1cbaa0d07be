"""The launch path, under the real cuda.core. The mock cannot be unloaded, so test_gpu.py gives these a process."""

import concurrent.futures
import contextlib
import re
import shutil
import sys
import time

import mock_cupy
import mock_driver
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from helpers import assert_same, built_runner, parse, random_array, random_inputs
from hidet.ir import Task
from hidet.ir.compute import compute, tensor_input
from layers import LAYERS

import graph_ops
from graph_ops import compiler
from graph_ops.cli import main
from graph_ops.compiler import background
from graph_ops.definitions.reducers.statistics import PAIRED_STATISTICS, STATISTICS, WEIGHTED_STATISTICS
from graph_ops.definitions.requests import Gradient
from graph_ops.frontends import dispatch
from graph_ops.frontends.onnx.program import Program
from graph_ops.runtime import cache, cuda, pieces
from graph_ops.runtime.cuda import gpu
from graph_ops.runtime.cuda.devices import driver as driver_api
from graph_ops.runtime.cuda.devices import driver_call
from graph_ops.testing.peers import onnxruntime_runner

LAUNCH = ("launch", 0, 0)


@pytest.fixture
def driver(monkeypatch):
    for device in (0, 1):
        gpu.context_of(device)
    monkeypatch.setattr(mock_driver.DRIVER, "log", [])
    return mock_driver.DRIVER


@pytest.fixture
def cupy(driver, monkeypatch):
    module = mock_cupy.module_for(driver)
    monkeypatch.setitem(sys.modules, "cupy", module)
    monkeypatch.setattr(driver, "memory", dict(driver.memory))
    return module


def test_host_arrays_are_copied_over_and_back(driver):
    _, x, expected = LAYERS["global, large"].make()
    assert_same(graph_ops.adaptive_max_pool1d(x, 1, True, target="cuda"), expected)
    assert driver.log == ["copy", LAUNCH, LAUNCH, "copy", "wait", "copy", "wait"]
    assert not driver.memory


def test_a_gradient(driver):
    x = torch.from_numpy(random_array((2, 3, 12, 16))).requires_grad_()
    ours, theirs = graph_ops.max_pool2d(x, 3, 2, 1, target="cuda"), torch.nn.functional.max_pool2d(x, 3, 2, 1)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, y) for y in (ours, theirs)))
    assert driver.log.count(LAUNCH) == 2


@pytest.mark.parametrize("offset", [0, 1])
def test_device_arrays_stay_on_their_device_and_stream(offset, driver, cupy):
    _, x, expected = LAYERS["stride 2"].make()
    x = cupy.ndarray(np.concatenate([np.zeros(offset, x.dtype), x.ravel()])[offset:].reshape(x.shape))
    for _ in range(2):
        assert_same(graph_ops.max_pool2d(x, 3, 2, 1).array, expected)
    assert driver.log == [("launch", 1, cupy.stream)] * 2
    assert int(driver_call("cuCtxGetCurrent")) == 0
    with pytest.raises(ValueError, match="the input is on a GPU"):
        graph_ops.max_pool2d(x, 3, 2, 1, target="cpu")


def test_a_crop_of_a_device_array_is_rolled_in_place(driver, cupy):
    x = random_array((150, 160))
    crop, options = cupy.ndarray(x)[2:-2, 4:-4], {"mode": "wrap", "how": "max", "size": 3}
    assert_same(graph_ops.rolling(crop, **options).array, graph_ops.rolling(x[2:-2, 4:-4], **options))
    assert driver.log == [("launch", 1, cupy.stream)]


def test_a_warm_call_prepares_nothing(driver, cupy, monkeypatch):
    _, x, expected = LAYERS["global, large"].make()
    graph_ops.adaptive_max_pool1d(cupy.ndarray(x), 1, True)
    with gpu.queue(1):
        for module, name in ((cuda, "grids_of"), (gpu, "queue"), (cache, "read")):
            monkeypatch.setattr(module, name, None)
        assert_same([result.array for result in graph_ops.adaptive_max_pool1d(cupy.ndarray(x), 1, True)], expected)


def test_a_recurring_size_moves_to_its_own_kernel(driver, fresh_kernels, monkeypatch):
    takes_sizes = []
    monkeypatch.setattr(driver, "duration", lambda source: takes_sizes.append("int64_t size0" in source))
    graph_ops.avg_pool1d(random_array((1, 2, 40)), 3, target="cuda")
    results = [graph_ops.avg_pool1d(random_array((1, 2, 50)), 3, target="cuda").tobytes() for _ in range(16)]
    background.finish()
    results.append(graph_ops.avg_pool1d(random_array((1, 2, 50)), 3, target="cuda").tobytes())
    assert takes_sizes == [False, *[True] * 16, False]
    assert len(set(results)) == 1


@pytest.mark.parametrize("current", [0, 1])
def test_the_threads_context_chooses_the_device_and_stays(current, driver, fresh_kernels):
    def call():
        driver_call("cuCtxSetCurrent", gpu.context_of(current))
        graph_ops.max_pool1d(random_array((1, 1, 8)), 2, target="cuda")
        return int(driver_call("cuCtxGetCurrent"))

    with concurrent.futures.ThreadPoolExecutor() as thread:
        assert thread.submit(call).result() == gpu.context_of(current)
    assert ("launch", current, 0) in driver.log


def test_a_failed_launch_is_our_error(driver, monkeypatch):
    monkeypatch.setattr(driver, "duration", lambda source: -1)
    with pytest.raises(graph_ops.GraphOpsError, match="failed to launch a kernel on device 0"):
        graph_ops.max_pool1d(random_array((1, 1, 8)), 2, target="cuda")


@pytest.mark.parametrize("name", ["stride 2", "global, large"])
def test_tuning_goes_by_the_devices_time_and_happens_once(name, driver, fresh_kernels, monkeypatch):
    """The winner's launches are the slowest on the host, by far more than they gain on the device."""
    problem, x, expected = LAYERS[name].make()
    (winner, details), prepare = compiler.generate(problem.spec, "cuda", "sm_90", None, 2), cuda.CudaKernel.prepare

    def slowed(kernel, *arguments):
        launch = prepare(kernel, *arguments)
        return lambda *given: time.sleep(0.002 * (kernel.details == details)) or launch(*given)

    def call():
        if name == "stride 2":
            return graph_ops.max_pool2d(x, 3, 2, 1, target="cuda", tune=True)
        return graph_ops.adaptive_max_pool1d(x, 1, True, target="cuda", tune=True)

    ran = []
    monkeypatch.setattr(cuda.CudaKernel, "prepare", slowed)
    monkeypatch.setattr(driver, "duration", lambda source: ran.append(source) or 1e5 + 100 * (source != winner))
    with monkeypatch.context() as patch:
        patch.setattr(driver, "runs_kernels", False)
        call()
    graph_ops.memo.forget()
    ran.clear()
    assert_same(call(), expected)
    assert ran == [winner] * (1 if name == "stride 2" else 2)


MIXED = """g (float[1, 2, 8, 8] x) => (float[1, 2, 2, 2] y) {
    a = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x)  b = Sin(a)
    y = AveragePool<kernel_shape = [2, 2], strides = [2, 2]>(b) }"""


ALL_OURS = MIXED.replace("Sin", "Neg")


@pytest.mark.parametrize("text", [MIXED, ALL_OURS], ids=["mixed", "all ours"])
def test_host_arrays_stay_on_the_cpu_unless_the_target_is_cuda(text, driver):
    inputs = random_inputs(model := parse(text))
    expected = onnxruntime_runner(model, 1)(inputs)
    assert_same((compiled := graph_ops.compile_onnx(model)).run(inputs), expected)
    assert (compiled.target, driver.log) == ("cpu", [])
    assert_same(graph_ops.compile_onnx(model, "cuda").run(inputs), expected)
    assert driver.log.count(LAUNCH) == (2 if text is MIXED else 1)


def test_a_model_keeps_device_arrays_on_their_device_and_stream(driver, cupy):
    x = random_inputs(model := parse(ALL_OURS))["x"]
    (y,) = graph_ops.compile_onnx(model).run({"x": cupy.ndarray(x)})
    assert_same(y.array, onnxruntime_runner(model, 1)({"x": x}))
    assert driver.log == [("launch", 1, cupy.stream)]
    with pytest.raises(ValueError, match="the input is on a GPU"):
        graph_ops.compile_onnx(model, "cpu").run({"x": cupy.ndarray(x)})


def test_a_mixed_model_with_no_cuda_provider_gives_device_arrays_back(driver, cupy):
    x = random_inputs(model := parse(MIXED))["x"]
    (y,) = graph_ops.compile_onnx(model).run({"x": cupy.ndarray(x)})
    assert_same(y.array, onnxruntime_runner(model, 1)({"x": x}))


def outside_read(cupy):
    x = tensor_input("signal", "float32", [4])
    return graph_ops.compile_task(Task("ahead", [x], [compute("y", [4], lambda t: x[t + 1])]))(
        cupy.asarray(PLANE[0, 0, 0])
    )


PLANE = np.ones((1, 1, 1, 4), np.float32)
BAD_INDICES = {
    "holds 9": lambda cupy: graph_ops.max_unpool2d(*map(cupy.asarray, (PLANE, np.int64([[[[0, 2, 9, 6]]]]))), (1, 2)),
    "batch index of box 0": lambda cupy: graph_ops.max_roi_pool(
        *map(cupy.asarray, (PLANE, np.float32([[3, 0, 0, 1, 0]]))), 1
    ),
    "'signal' is read at 4": outside_read,
    "does not fit dtype int64": lambda cupy: graph_ops.rolling(cupy.asarray(np.full(40, 2**62)), "sum", 3),
    "does not fit dtype int8": lambda cupy: graph_ops.coarsen(cupy.asarray(PLANE * 99), "sum", 2, dtype="int8"),
}


@pytest.mark.parametrize("message", BAD_INDICES)
def test_a_bad_index_on_the_device_fails_the_next_call_there(message, driver, cupy):
    BAD_INDICES[message](cupy)
    assert "wait" not in driver.log
    with pytest.raises(ValueError, match=f"an earlier call on GPU 1 failed: .*{message}"):
        graph_ops.max_pool2d(cupy.asarray(PLANE), 1)
    assert_same(graph_ops.max_pool2d(cupy.asarray(PLANE), 1).array, PLANE)
    assert "wait" not in driver.log


def assert_only_launches(driver, call):
    """After one warm call. Returns the second call's result."""
    call()
    driver.log.clear()
    result = call()
    assert driver.log and {entry[0] for entry in driver.log} == {"launch"}, driver.log
    return result


WARM_CALLS = [
    *((how, None) for how in STATISTICS),
    *((how, place) for how in WEIGHTED_STATISTICS for place in ("host", "device")),
]


def warm_call(how, place, dtype, cupy):
    """The call's arrays and keywords, on the host and on the device."""
    x = (abs(random_array((9, 12))) * (2 if how == "prod" else 50) + (how == "prod")).astype(dtype)
    inputs, weights = [x, x[::-1] + 1][: 1 + (how in PAIRED_STATISTICS)], (graph_ops.gaussian(0.5), np.ones(3))
    options = {"mode": "reflect", **({"weights": weights} if place else {"size": (5, 3)})}
    options |= {"q": 0.3} if how == "quantile" else {}
    moved = {"weights": tuple(map(cupy.asarray, weights))} if place == "device" else {}
    return tuple(inputs), options, tuple(map(cupy.asarray, inputs)), options | moved


@pytest.mark.parametrize("dtype", ["float32", "uint8", "int64"])
@pytest.mark.parametrize(("how", "place"), WARM_CALLS)
def test_a_warm_call_neither_copies_nor_waits(how, place, dtype, driver, cupy):
    inputs, options, on_device, device_options = warm_call(how, place, dtype, cupy)
    result = assert_only_launches(driver, lambda: graph_ops.rolling(on_device, how, **device_options))
    np.testing.assert_allclose(result.array, graph_ops.rolling(inputs, how, **options), 1e-4, 1e-3)


@pytest.mark.parametrize(
    ("how", "place"), [case for case in WARM_CALLS if not case[0].startswith(("arg", "count", "mad"))]
)
def test_nor_does_a_gradient(how, place, driver, cupy, monkeypatch):
    """PyTorch has no tensors on the mock device, so the two passes are run as its autograd function runs them."""
    inputs, options, on_device, device_options = warm_call(how, place, "float32", cupy)
    tensors, run = tuple(torch.from_numpy(x.copy()).requires_grad_() for x in inputs), dispatch.run
    y = graph_ops.rolling(tensors, how, **options)

    def both_passes(arguments, arrays, *_):
        needs = tuple(number < len(inputs) or place == "device" for number in range(len(arrays)))
        gradient = Gradient(needs, "int32", tuple(array.dtype.name for array in arrays), inputs[0].shape)
        request = arguments.request(arrays)
        backward = request._replace(gradient=gradient, recomputes=True)
        found = run(backward, [run(request, arrays, None, None), *arrays], None, None)
        return found[0] if isinstance(found, tuple) else found

    monkeypatch.setattr(dispatch, "run", both_passes)
    result = assert_only_launches(driver, lambda: graph_ops.rolling(on_device, how, **device_options))
    torch.testing.assert_close(
        torch.from_numpy(result.array), torch.autograd.grad(y, tensors, y)[0], atol=1e-2, rtol=1e-3
    )


def test_nor_does_a_view_that_is_cut_across_its_border(driver, cupy, monkeypatch):
    monkeypatch.setattr(pieces, "_DEVICE_PIECE_BYTES", 32 << 10)
    view = cupy.asarray(x := random_array((200, 320)))[:, ::2]
    result = assert_only_launches(driver, lambda: graph_ops.rolling(view, "sum", 5, mode="reflect"))
    assert len(driver.log) > 1
    assert_same(result.array, graph_ops.rolling(x[:, ::2], "sum", 5, mode="reflect"), 10)


@pytest.mark.parametrize("taps", [3, 33, 1500])
def test_host_weights_are_captured_by_value_and_are_never_stale(taps, driver, cupy):
    x, weights = cupy.asarray(series := random_array(40)), random_array(taps, seed=1)
    for _ in range(2):
        weights *= 2
        assert_same(
            graph_ops.rolling(x, "sum", weights=weights).array, graph_ops.rolling(series, "sum", weights=weights), 50
        )
    driver_call("cuStreamBeginCapture", cupy.stream, driver_api().CUstreamCaptureMode(0))
    result, expected = graph_ops.rolling(x, "sum", weights=weights), graph_ops.rolling(-series, "sum", weights=weights)
    graph = driver_call("cuStreamEndCapture", cupy.stream)
    x.array *= -1
    weights[:] = 0
    driver_call("cuGraphLaunch", int(graph), cupy.stream)
    assert_same(result.array, expected, 50)


@pytest.fixture
def cuda_provider(driver, monkeypatch):
    """One that loads only after `preload_dlls`. The device's memory is the host's, so the CPU's can stand for it."""
    session, register, preloaded = (
        onnxruntime.InferenceSession,
        onnxruntime.SessionOptions.register_custom_ops_library,
        [],
    )
    with gpu.queue(1):
        stream = int(driver_call("cuStreamCreate", 0))

    def opened(model, options, *rest, **more):
        found = session(model, options, ["CPUExecutionProvider"])
        found.get_providers = lambda: ["CUDAExecutionProvider"] * bool(preloaded) + ["CPUExecutionProvider"]
        return found

    monkeypatch.setattr(driver, "memory", {})
    monkeypatch.setattr(
        onnxruntime.SessionOptions,
        "register_custom_ops_library",
        lambda options, path: register(options, driver.as_cuda_provider(path, stream)),
    )
    monkeypatch.setattr(
        onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider", "CPUExecutionProvider"]
    )
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: preloaded.append(True))
    monkeypatch.setattr(onnxruntime, "InferenceSession", opened)
    return stream


def test_under_the_cuda_provider_a_node_launches_on_its_stream_and_never_waits(driver, cuda_provider, fresh_kernels):
    """The mock must see the library's first registration, and another test loads the one in the shared cache."""
    model, inputs = parse(MIXED), {"x": random_array((1, 2, 8, 8))}
    result = graph_ops.compile_onnx(model, providers=[("CUDAExecutionProvider", {"device_id": 1})]).run(inputs)
    assert_same(result, onnxruntime_runner(model, 1)(inputs))
    assert driver.log == [("launch", 1, cuda_provider)] * 2


def build_for_cuda(model, folder):
    onnx.save(model, folder / "given.onnx")
    assert main(["build", str(folder / "given.onnx"), "--target", "cuda", "--output", str(folder)]) == 0
    return folder


def test_a_build_whose_kernel_takes_hundreds_of_integers(driver, tmp_path):
    sizes = [(2 * n + 3, n + 1) for n in range(6)]
    pools = (f"y{k} = MaxPool<kernel_shape = {[k] * 3}, pads = {[pad] * 6}>(x)" for k, pad in sizes)
    model = parse(f"g (float[N, C, D, H, W] x) => ({', '.join(f'y{k}' for k, _ in sizes)}) {{ {' '.join(pools)} }}")
    inputs = {"x": random_array((1, 2, 5, 6, 7))}
    assert len(Program(model).steps) == 1
    assert_same(built_runner(build_for_cuda(model, tmp_path))(inputs), onnxruntime_runner(model, 1)(inputs))


def test_a_build_reports_a_bad_index_on_the_device(driver, cuda_provider, tmp_path):
    model = parse("g (float[1, 1, 2] x, int64[1, 1, 2] i) => (y) { y = MaxUnpool<kernel_shape = [2]>(x, i) }")
    run, x = built_runner(build_for_cuda(model, tmp_path)), np.float32([[[5, 6]]])
    with pytest.raises(Exception, match="an index or a box holds 3"):
        for indices in ([0, 3], [0, 2]):
            run({"x": x, "i": np.int64([[indices]])})
    assert run({"x": x, "i": np.int64([[[0, 2]]])})[0].tolist() == [[[5, 0, 6]]]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    model = parse("g (float[N, 2, W] x) => (y) { a = Sin(x)  y = GlobalMaxPool(a) }")
    return build_for_cuda(model, tmp_path_factory.mktemp("built"))


def check_built(folder):
    x = random_array((2, 2, 70_001))  # in parts, so with a workspace
    assert_same(built_runner(folder)({"x": x}), np.sin(x).max(axis=2, keepdims=True))


def test_a_build_under_the_cuda_provider(built, driver, cuda_provider):
    check_built(built)
    assert driver.log == [("launch", 1, cuda_provider)] * 2
    assert int(driver_call("cuCtxGetCurrent")) == 0


@pytest.mark.parametrize("architecture", [75, 89, 90, 103, 110, 121, 61])
def test_a_build_under_the_cpu_provider_on_each_card(architecture, built, driver, tmp_path):
    moved = shutil.copytree(built, tmp_path / "moved")  # so that it is loaded anew
    driver.become([architecture, 90])
    try:
        with pytest.raises(Exception, match="GPU 0 is sm_61") if architecture < 75 else contextlib.nullcontext():
            check_built(moved)
            assert driver.log == ["copy", LAUNCH, LAUNCH, "copy", "wait"]
    finally:
        driver.become([90, 90])
    assert not driver.memory


def test_a_build_names_a_driver_that_is_too_old(built, driver, tmp_path):
    driver.become([90, 90], 12080)
    try:
        with pytest.raises(Exception, match=r"the driver is for CUDA 12\.8, and these kernels were built with CUDA 13"):
            check_built(shutil.copytree(built, tmp_path / "moved"))
    finally:
        driver.become([90, 90])


def test_a_cuda_provider_that_does_not_load_is_an_error(cuda_provider, monkeypatch):
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
    with pytest.raises(graph_ops.GraphOpsError, match=re.escape("could not load its CUDAExecutionProvider")):
        graph_ops.compile_onnx(parse(MIXED), providers=["CUDAExecutionProvider"])


def test_a_kernel_asks_for_more_shared_memory_than_it_can_declare(driver, cupy):
    x = random_array((130, 130))
    found = graph_ops.rolling(cupy.ndarray(x), "median", 51, mode="nearest", step=(8, 1))
    assert_same(found.array, graph_ops.rolling(x, "median", 51, mode="nearest", step=(8, 1)))
    assert driver.log == [("launch", 1, cupy.stream)]


def test_host_weights_go_straight_to_the_kernel_that_uses_them(driver, cupy):
    x = random_array((40, 50))
    for weights in (np.float32([[1, 2, 3], [4, 5, 6]]), np.float32([[1, 0, 0], [0, 0, 2]])):
        driver.log.clear()
        found = graph_ops.rolling(cupy.ndarray(x), "sum", weights=weights)
        np.testing.assert_allclose(found.array, graph_ops.rolling(x, "sum", weights=weights), atol=1e-5)
        assert driver.log == [("launch", 1, cupy.stream)]


def test_tuning_a_filter_times_the_rules_that_compete(driver, cupy, fresh_kernels, monkeypatch):
    x, sources = random_array((60, 70)), []
    monkeypatch.setattr(
        driver, "duration", lambda source: sources.append(source) or (1e9 if "// histograms" in source else 2e9)
    )
    found = graph_ops.rolling(cupy.ndarray(x), "median", 5, mode="wrap", tune=True)
    assert_same(found.array, graph_ops.rolling(x, "median", 5, mode="wrap"))
    assert any("// strips" in source for source in sources)
    assert "// histograms" in sources[-1]
