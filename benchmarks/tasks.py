"""Times definitions that are written in plain hidet beside PyTorch's nearest operator, on the CPU."""

from functools import partial

import hidet
import torch
from hidet.ir import Task, primitives
from hidet.ir.compute import compute, reduce, tensor_input
from hidet.ir.expr import if_then_else, logical_and
from tabulate import tabulate
from torch.nn import functional

import graph_ops
from graph_ops.bench import timing

NEVER = float("-inf")


def padded(x, fill, n, c, i, j):
    return if_then_else(logical_and(i >= 0, i < x.shape[2], j >= 0, j < x.shape[3]), x[n, c, i, j], fill)


def depthwise(shape):
    x, w = tensor_input("x", "float32", shape), tensor_input("w", "float32", [shape[1], 1, 3, 3])

    def output(n, c, i, j):
        return reduce([3, 3], lambda r, s: padded(x, 0.0, n, c, i + r - 1, j + s - 1) * w[c, 0, r, s], "sum")

    return Task("depthwise", [x, w], [compute("y", shape, output)]), partial(
        functional.conv2d, padding=1, groups=shape[1]
    )


def gaussian(shape, taps=17):
    x, w, half = tensor_input("x", "float32", shape), tensor_input("w", "float32", [taps]), taps // 2

    def along(source, rows, columns):
        def output(n, c, i, j):
            def tap(k):
                at = (
                    primitives.max(primitives.min(p + step * (k - half), size - 1), 0) if step else p
                    for p, step, size in zip((i, j), (rows, columns), shape[2:], strict=True)
                )
                return source[(n, c, *at)] * w[k]

            return reduce([taps], tap, "sum")

        return compute("y", shape, output)

    def by_pytorch(x, w):
        w, x = w.expand(shape[1], 1, 1, taps), functional.pad(x, [half] * 4, "replicate")
        return functional.conv2d(functional.conv2d(x, w, groups=shape[1]), w.mT, groups=shape[1])

    return Task("gaussian", [x, w], [along(along(x, 0, 1), 1, 0)]), by_pytorch


def disk(shape, radius=5):
    """PyTorch has no disk, so it gets the square around it, and its result is not compared."""
    x = tensor_input("x", "float32", shape)

    def output(n, c, i, j):
        def tap(r, s):
            is_inside = (r - radius) * (r - radius) + (s - radius) * (s - radius) <= radius * radius
            return if_then_else(is_inside, padded(x, NEVER, n, c, i + r - radius, j + s - radius), NEVER)

        return reduce([2 * radius + 1] * 2, tap, "max")

    return Task("disk", [x], [compute("y", shape, output)]), partial(
        functional.max_pool2d, kernel_size=2 * radius + 1, stride=1, padding=radius
    )


def of_hidet(operator, peer, shape):
    return operator(hidet.symbol(shape)).op.task, peer


def main():
    rows, cases = [], {f"depthwise 3x3, {shape}": depthwise(shape) for shape in ([8, 96, 56, 56], [8, 384, 14, 14])}
    cases["Gaussian of 17, 1080p"], cases["disk maximum of radius 5"] = (
        gaussian([1, 3, 1080, 1920]),
        disk([1, 8, 256, 256]),
    )
    for shape in ([8, 128, 768], [8, 512, 3072]):
        cases[f"GELU, {shape}"] = of_hidet(hidet.ops.gelu, functional.gelu, shape)
        cases[f"layer norm, {shape}"] = of_hidet(
            hidet.ops.layer_norm, partial(functional.layer_norm, normalized_shape=shape[-1:]), shape
        )
    for name, (task, peer) in cases.items():
        ours, inputs = graph_ops.compile_task(task, "cpu"), [torch.randn(*map(int, node.shape)) for node in task.inputs]
        if task.name != "disk":
            torch.testing.assert_close(ours(*inputs), peer(*inputs), rtol=1e-4, atol=1e-4)
        seconds = timing.time_interleaved({"ours": partial(ours, *inputs), "pytorch": partial(peer, *inputs)}, 3)
        rows.append(
            [
                name,
                ", ".join(ours.rules),
                *(own * 1e6 for own in seconds.values()),
                seconds["pytorch"] / seconds["ours"],
            ]
        )
    print(tabulate(rows, ["task", "rules", "graph_ops (us)", "PyTorch (us)", "speedup"], "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
