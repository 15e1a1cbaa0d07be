"""The GPU runtime's own logic, over a stand-in for cuda.core that runs kernels in the simulator."""

import contextlib
import ctypes
import sys
import types

import numpy as np
import pytest
import torch
from helpers import assert_same, parse, random_array, random_inputs
from layers import LAYERS

import graph_ops
from graph_ops import compiler
from graph_ops.runtime import cuda, gpu, simulator
from graph_ops.testing.peers import onnxruntime_runner

REAL = gpu.core()


class FakeCuda:
    LaunchConfig = REAL.LaunchConfig

    def __init__(self):
        self.log, self.current, self.times = [], 0, []
        fake = self

        class Buffer:
            def __init__(self, handle, size, owner=None):
                self.handle, self.size, self.owner = handle, size, owner

            def copy_from(self, source, *, stream):
                assert source.size == self.size
                fake.log.append("copy")
                ctypes.memmove(self.handle, source.handle, self.size)

        class Stream:
            def __init__(self, handle):
                self.handle = handle

            def sync(self):
                fake.log.append("sync")

            def record(self, event):
                pass

        class Event:
            def sync(self):
                pass

            def __sub__(self, other):
                return fake.times.pop(0)

        class Device:
            arch, name = "90", "fake"

            def __init__(self, number):
                self.device_id = fake.current if number is None else number

            def set_current(self):
                fake.current = self.device_id

            def allocate(self, size, *, stream):
                memory = np.empty(size, np.uint8)
                return Buffer(memory.ctypes.data, size, memory)

            def create_event(self, options):
                assert REAL.EventOptions(**options).timing_enabled
                return Event()

        Buffer.from_handle, Stream.from_handle = Buffer, Stream
        self.Buffer, self.Stream, self.Device, self.LEGACY_DEFAULT_STREAM = Buffer, Stream, Device, Stream(0)
        self.ObjectCode = types.SimpleNamespace(from_cubin=self.load)

    def load(self, binary):
        library = simulator.gxx.load(simulator.cache.Entry(binary, {}))
        return types.SimpleNamespace(get_kernel=lambda name: library[f"simulate_{name}"])

    def launch(self, stream, config, kernel, *arguments):
        self.log.append(("launch", self.current, stream.handle))
        values, message = np.array(arguments, np.int64), ctypes.create_string_buffer(256)
        everything = np.array([[0, 2**62, 0]], np.int64)
        simulate = simulator._simulate()
        simulate(
            kernel,
            values.ctypes.data,
            everything.ctypes.data,
            0,
            0,
            config.grid[0],
            config.block[0],
            False,
            None,
            message,
        )
        assert not message.value


@pytest.fixture
def fake(monkeypatch, fresh_kernels):
    def unchecked_build(source, architecture):
        """The stand-in knows no buffer sizes, so accesses go unchecked."""
        unchecked = "#define read_memory(from, ...) (*(from))\n#define write_memory(to, value, ...) (*(to) = (value))\n"
        unchecked = "#undef AT_SITE\n#define AT_SITE\n" + unchecked
        return simulator.build_simulated(
            unchecked + source, {"blocks": range(source.count('extern "C" KERNEL'))}
        ).binary, ""

    fake = FakeCuda()
    monkeypatch.setattr(gpu, "core", lambda: fake)
    monkeypatch.setattr(gpu, "_why_unusable", lambda: None)
    monkeypatch.setattr(cuda, "compile_cubin", unchecked_build)
    return fake


def test_without_a_gpu_cuda_says_what_to_do_and_auto_uses_the_cpu(monkeypatch):
    monkeypatch.setattr(gpu, "_why_unusable", lambda: "no driver")
    x = np.float32([[1, 5, 3, 2, 0, 7]])
    with pytest.raises(graph_ops.GraphOpsError, match=r'needs an NVIDIA GPU.*use target "cpu"'):
        graph_ops.max_pool1d(x, 2, target="cuda")
    assert graph_ops.max_pool1d(x, 2, target="auto").tolist() == [[5, 3, 7]]


def test_host_arrays_are_copied_over_and_back(fake):
    _, x, expected = LAYERS["global, large"].make()
    assert_same(graph_ops.adaptive_max_pool1d(x, 1, True, target="cuda"), expected)
    assert fake.log == ["copy", ("launch", 0, 0), ("launch", 0, 0), "copy", "sync", "copy", "sync"]


def test_tuning_keeps_the_fastest_candidate_and_times_once(fake):
    problem, x, expected = LAYERS["stride 2"].make()
    fake.times = [time for time in (3, 2, 1, 4) for _ in range(5)]
    for _ in range(2):
        assert_same(graph_ops.max_pool2d(x, 3, 2, 1, target="cuda", tune=True), expected)
    assert fake.times == []
    ((path, _),) = [entry for entry in simulator.cache.entries() if b'"candidate"' in entry[0].read_bytes()]
    assert simulator.cache.read(path.stem).details == compiler.generate(problem.spec, "cuda", "sm_90", None, 2)[1]


def test_device_arrays_stay_on_their_device_and_stream(fake, monkeypatch):
    class Device(contextlib.nullcontext):
        id = 1

    class DeviceArray:
        device = Device()

        def __init__(self, array):
            self.array = array

        def __getattr__(self, name):
            return getattr(self.array, name)

        def __dlpack__(self, stream=None, **keywords):
            assert stream in (-1, None)
            return self.array.__dlpack__(**keywords)

    cupy = types.SimpleNamespace(ndarray=DeviceArray, ascontiguousarray=lambda array: array)
    cupy.empty = lambda *arguments: DeviceArray(np.empty(*arguments))
    cupy.cuda = types.SimpleNamespace(get_current_stream=lambda: types.SimpleNamespace(ptr=1234))
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    _, x, expected = LAYERS["stride 2"].make()
    assert_same(graph_ops.max_pool2d(DeviceArray(x), 3, 2, 1).array, expected)
    assert (fake.log, fake.current) == ([("launch", 1, 1234)], 0)
    with pytest.raises(ValueError, match="the input is on a GPU"):
        graph_ops.max_pool2d(DeviceArray(x), 3, 2, 1, target="cpu")


def test_dlpack_gives_a_torch_tensors_own_address():
    for dtype in (torch.float32, torch.bfloat16, torch.bool):
        tensor = torch.zeros(9, dtype=dtype)[1:]
        assert gpu.address_of(tensor) == tensor.data_ptr()


MIXED = """g (float[1, 2, 8, 8] x) => (float[1, 2, 2, 2] y) {
    a = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x)  b = Sin(a)
    y = AveragePool<kernel_shape = [2, 2], strides = [2, 2]>(b) }"""


def test_auto_keeps_a_mixed_model_beside_its_neighbours(fake):
    model = parse(MIXED)
    assert graph_ops.compile_onnx(model).target == "cpu"
    assert graph_ops.compile_onnx(parse("g (float[1, 1, 4] x) => (y) { y = GlobalMaxPool(x) }")).target == "cuda"
    inputs = random_inputs(model)
    assert_same(graph_ops.compile_onnx(model, "cuda").run(inputs), onnxruntime_runner(model, 1)(inputs))


def test_with_the_cuda_provider_nothing_is_copied_at_a_seam(fake, monkeypatch):
    """The fake device's memory is the host's, so the real bindings work once "cuda" is read as "cpu"."""
    import onnxruntime

    session, binding = onnxruntime.InferenceSession, onnxruntime.IOBinding
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])

    def on_cpu(bind):
        return lambda self, name, device, *rest: bind(self, name, "cpu", *rest)

    for name in ("bind_input", "bind_output"):
        monkeypatch.setattr(binding, name, on_cpu(getattr(binding, name)))
    model, x = parse(MIXED), random_array((1, 2, 8, 8))
    expected = session(model.SerializeToString(), providers=["CPUExecutionProvider"]).run(None, {"x": x})
    monkeypatch.setattr(
        onnxruntime,
        "InferenceSession",
        lambda model, options, *rest, **more: session(model, options, ["CPUExecutionProvider"]),
    )
    assert_same(graph_ops.compile_onnx(model, providers=["CUDAExecutionProvider"]).run({"x": x}), expected)
    assert fake.log == ["copy", ("launch", 0, 0), "sync", ("launch", 0, 0), "copy", "sync"]


@pytest.mark.skipif(not gpu.is_usable(), reason="needs a GPU")
def test_on_a_real_gpu_torch_streams_graphs_and_unaligned_views():
    x = torch.randn(2 * 3 * 32 * 32 + 1, device="cuda")[1:].view(2, 3, 32, 32)
    with torch.cuda.stream(torch.cuda.Stream()):
        graph_ops.max_pool2d(x, 3, 2, 1, tune=True)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = graph_ops.max_pool2d(x, 3, 2, 1, tune=True)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(y, torch.nn.functional.max_pool2d(x, 3, 2, 1))
