"""Each peer's fastest way to a `ChainWorkload`: its own function for the whole filter, or else the chain's steps."""

from __future__ import annotations

import contextlib
import functools
import operator
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from graph_ops.bench import chains
from graph_ops.bench.chains import ChainWorkload, Operations
from graph_ops.bench.peers import Call, Peers
from graph_ops.definitions.dtypes import Array


class _PeerOperations(Operations):
    """A peer takes a variance from the mean of squares. That is faster than ours, and loses digits far from zero."""

    def __init__(self, library: Any) -> None:
        self.library, self._means = library, dict[tuple[int, int], tuple[Any, Any]]()

    def box(self, x: Any, size: int) -> Any:
        return self.correlated(x, np.full(size, 1 / size), np.full(size, 1 / size))

    def mean(self, x: Any, size: int) -> Any:
        if (id(x), size) not in self._means:
            self._means[id(x), size] = x, self.box(x, size)
        return self._means[id(x), size][1]

    def covariance(self, x: Any, y: Any, size: int) -> Any:
        return self.box(x * y, size) - self.mean(x, size) * self.mean(y, size)

    def variance(self, x: Any, size: int) -> Any:
        return self.covariance(x, x, size)


class _OpenCv(_PeerOperations):
    def box(self, x: Any, size: int) -> Any:
        return self.library.blur(x, (size, size))

    def extreme(self, x: Any, how: str, size: int) -> Any:
        return (self.library.dilate if how == "max" else self.library.erode)(x, np.ones((size, size), np.uint8))

    def correlated(self, x: Any, down: Array, across: Array) -> Any:
        return self.library.sepFilter2D(x, -1, across, down)


def _opencv(cv2: Any, workload: ChainWorkload, inputs: list[Array], threads: int) -> Call:
    cv2.setNumThreads(threads)
    x, square = inputs[0], partial(np.ones, dtype=np.uint8)
    whole: dict[Callable[..., Any], Call] = {
        chains.top_hat: partial(cv2.morphologyEx, x, cv2.MORPH_TOPHAT, square((7, 7))),
        chains.gradient: partial(cv2.morphologyEx, x, cv2.MORPH_GRADIENT, square((3, 3))),
        chains.harris: partial(cv2.cornerHarris, x, 3, 3, 0.04),
        chains.unsharp: lambda: cv2.addWeighted(x, 2.5, cv2.GaussianBlur(x, (13, 13), 1.5), -1.5, 0),
    }
    return whole.get(workload.function, lambda: workload.function(_OpenCv(cv2), *inputs))


def _scikit_image(skimage: Any, workload: ChainWorkload, inputs: list[Array], threads: int) -> Call | None:
    x, similarity = inputs[0], {"data_range": 1, "use_sample_covariance": False, "full": True}
    whole: dict[Callable[..., Any], Call] = {
        chains.top_hat: partial(skimage.morphology.white_tophat, x, np.ones((7, 7), bool)),
        chains.band_pass: partial(skimage.filters.difference_of_gaussians, x, 1, 2),
        chains.sauvola: lambda: skimage.filters.threshold_sauvola(x, 25).astype(np.float32),
        chains.ssim: lambda: skimage.metrics.structural_similarity(*inputs, **similarity)[1],
    }
    return whole.get(workload.function)


class _Torch(_PeerOperations):
    """A window is a sum of shifted slices, which Inductor fuses better than it does pools or convolutions."""

    def _folded(self, x: Any, size: int, fold: Callable[[int, list[Any]], Any]) -> Any:
        for axis in (0, 1):
            length = x.shape[axis]
            padded = x.index_select(axis, self.library.arange(-(size // 2), length + size // 2).clamp(0, length - 1))
            x = fold(axis, [padded.narrow(axis, tap, length) for tap in range(size)])
        return x

    def extreme(self, x: Any, how: str, size: int) -> Any:
        return self._folded(x, size, lambda _, taps: functools.reduce(getattr(self.library, f"{how}imum"), taps))

    def correlated(self, x: Any, down: Array, across: Array) -> Any:
        def weighted(axis: int, taps: list[Any]) -> Any:
            return functools.reduce(operator.add, map(operator.mul, taps, (down, across)[axis].tolist()))

        return self._folded(x, len(down), weighted)

    def cast(self, x: Any, dtype: str) -> Any:
        return x.to(getattr(self.library, dtype))

    def sqrt(self, x: Any) -> Any:
        return x.sqrt()

    def where(self, condition: Any, a: Any, b: Any) -> Any:
        return a.where(condition, b)


def _torch_compile(torch: Any, workload: ChainWorkload, inputs: list[Array], threads: int) -> Call:
    from torch.fx.experimental.proxy_tensor import make_fx

    torch.set_num_threads(threads)
    torch.compiler.reset()
    tensors = [*map(torch.from_numpy, inputs)]
    graph = make_fx(lambda *given: workload.function(_Torch(torch), *given), tracing_mode="fake")(*tensors)
    return partial(torch.compile(graph, fullgraph=True, dynamic=False), *tensors)


class _Halide(_PeerOperations):
    """Its values are expressions at `place`. Only the inputs have a border, as is usual in Halide."""

    def __init__(self, library: Any, rank: int) -> None:
        super().__init__(library)
        self.place = [library.Var() for _ in range(rank)]  # the innermost first

    def _folded(self, x: Any, size: int, fold: Callable[[int, list[Any]], Any]) -> Any:
        function = self.function(x)
        for axis in (0, 1):
            moving = self.place[-1 - axis]
            places = ([v + (tap - size // 2) if v is moving else v for v in self.place] for tap in range(size))
            function = self.function(fold(axis, [function[place] for place in places]))
        return function[self.place] + 0

    def function(self, value: Any) -> Any:
        function = self.library.Func()
        function[self.place] = value
        return function

    def box(self, x: Any, size: int) -> Any:
        return self._folded(x, size, lambda _, taps: functools.reduce(operator.add, taps)) * self.library.f32(size**-2)

    def extreme(self, x: Any, how: str, size: int) -> Any:
        return self._folded(x, size, lambda _, taps: functools.reduce(getattr(self.library, how), taps))

    def correlated(self, x: Any, down: Array, across: Array) -> Any:
        def weighted(axis: int, taps: list[Any]) -> Any:
            pairs = zip(taps, (down, across)[axis].tolist(), strict=True)
            return functools.reduce(operator.add, (tap * self.library.f32(weight) for tap, weight in pairs if weight))

        return self._folded(x, len(down), weighted)

    def cast(self, x: Any, dtype: str) -> Any:
        return {"float32": self.library.f32, "uint8": self.library.u8}[dtype](x)

    def sqrt(self, x: Any) -> Any:
        return self.library.sqrt(x)

    def clip(self, x: Any, low: float, high: float | None) -> Any:
        return self.library.clamp(x, low, high)

    def where(self, condition: Any, a: Any, b: Any) -> Any:
        return self.library.select(condition, a, self.library.f32(b))


def _halide(search: str, halide: Any, workload: ChainWorkload, inputs: list[Array], threads: int) -> Call:
    ops, sizes = _Halide(halide, len(workload.shape)), workload.shape[::-1]
    buffers, target = [halide.Buffer(x) for x in inputs], halide.get_jit_target_from_environment()
    bounds = [(None, None)] * len(sizes[:-2]) + [(0, size) for size in sizes[-2:]]
    ranges = [halide.Range(*pair) if pair[1] else halide.Range(halide.Expr(), halide.Expr()) for pair in bounds]
    given = [halide.BoundaryConditions.repeat_edge(ops.function(each[ops.place]), ranges) for each in buffers]
    with warnings.catch_warnings(action="ignore"):  # that Python's numbers become float32
        result = ops.function(workload.function(ops, *(each[ops.place] + 0 for each in given)))
    for variable, size in zip(ops.place, sizes, strict=True):
        result.bound(variable, 0, size).set_estimate(variable, 0, size)
    halide.load_plugin(str(next(Path(halide.install_dir()).glob(f"lib*/*autoschedule_{search.lower()}*"))))
    pipeline = halide.Pipeline(result)
    with contextlib.redirect_stdout(None):  # it prints its warnings there
        pipeline.apply_autoscheduler(target, halide.AutoschedulerParams(search, {"parallelism": str(threads)}))
        compiled = pipeline.compile_to_callable([], target)
    dtype = np.uint8 if result.type().is_uint() else np.float32

    def call() -> Array:
        compiled(output := np.empty(workload.shape, dtype))
        return output

    return call


PEERS: Peers[ChainWorkload, list[Array]] = {
    "opencv": ("cv2", _opencv),
    "scikit-image": ("skimage", _scikit_image),
    "torch.compile": ("torch", _torch_compile),
    **{f"halide {search}": ("halide", partial(_halide, search)) for search in ("Adams2019", "Mullapudi2016")},
}
