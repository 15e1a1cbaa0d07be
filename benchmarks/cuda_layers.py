"""The layers that the CUDA kernels are held to the model on, each as the problems that a call launches."""

import math
from dataclasses import dataclass, replace
from types import SimpleNamespace

from graph_ops.bench.workloads import workloads
from graph_ops.definitions.gradients.backward import backward_of
from graph_ops.definitions.problems import problem_of
from graph_ops.definitions.requests import Gradient
from graph_ops.frontends.layer_arguments import PoolArguments


@dataclass(frozen=True)
class Layer:
    name: str
    kind: str  # "max", "argmax" or "avg"
    shape: tuple  # with the channels second
    size: tuple  # of the kernel, or with no stride of the output
    stride: object = None
    padding: object = 0
    dilation: object = 1
    ceil_mode: bool = False
    count_padding: bool = True
    dtype: str = "float32"
    channels_last: bool = False
    trains: bool = False
    group: str = "training"

    def in_channels_last_halves(self):
        return replace(self, name=f"{self.name}, CL f16", dtype="float16", channels_last=True)

    def call(self, library, **extras):
        """`library` is graph_ops or torch.nn.functional. The function takes a tensor with its channels second."""
        window, indices = (self.size, self.stride, self.padding), self.kind == "argmax"
        if self.stride is None:
            name, arguments = f"adaptive_{self.kind[-3:]}", (self.size,)
        elif self.kind == "avg":
            name, arguments = "avg", (*window, self.ceil_mode, self.count_padding)
        else:
            name, arguments = "max", (*window, self.dilation, self.ceil_mode)
        function = getattr(library, f"{name}_pool{len(self.size)}d")
        return lambda x: function(x, *arguments, **{"return_indices": True} if indices else {}, **extras)

    def problems(self):
        """The forward one, and in training the gradient. Training keeps a maximum's indices in 32 bits."""
        window = self.size, self.stride is None, self.stride, self.padding, self.dilation, self.ceil_mode
        name, flags = "avg_pool" if self.kind == "avg" else "max", (self.kind == "argmax", self.count_padding)
        shape = (self.shape[0], *self.shape[2:], self.shape[1]) if self.channels_last else tuple(self.shape)
        arguments = PoolArguments(name, len(self.size), self.channels_last, *window, *flags)
        request = arguments.request([SimpleNamespace(shape=shape)])
        if not self.trains:
            return [problem_of(request, [shape], [self.dtype])]
        passes = backward_of(request._replace(gradient=Gradient((True,), "int32")), shape, [self.dtype])
        return [passes.forward, *(kernel.problem for kernel in passes.kernels)]


def _of_workload(workload):
    attrs, rank, kind = workload.attrs, workload.rank, "max" if workload.op == "MaxPool" else "avg"
    if "kernel_shape" not in attrs:
        return Layer(
            workload.name, kind, workload.shape, tuple(attrs.get("output_size", [1] * rank)), dtype=workload.dtype
        )
    window = [tuple(attrs.get(name, [n] * rank)[:rank]) for name, n in (("strides", 1), ("pads", 0), ("dilations", 1))]
    flags = bool(attrs.get("ceil_mode")), bool(attrs.get("count_include_pad"))
    return Layer(workload.name, kind, workload.shape, tuple(attrs["kernel_shape"]), *window, *flags, workload.dtype)


def _in_both_forms(layers):
    return [*layers, *(layer.in_channels_last_halves() for layer in layers)]


def benchmark_layers():
    stem = Layer("stem, training", "max", (256, 64, 112, 112), (3, 3), 2, 1, trains=True)
    return _in_both_forms([*(replace(_of_workload(w), group=w.group) for w in workloads("gpu", "cnn", "wide")), stem])


def network_layers():
    """From well-known networks and image filters, at a batch of one and at a large one."""
    layers = [
        Layer("vgg_14", "max", (512, 14, 14), (2, 2), 2),
        Layer("vgg_224, training", "max", (64, 224, 224), (2, 2), 2, trains=True),
        Layer("googlenet_branch", "max", (832, 7, 7), (3, 3), 1, 1, ceil_mode=True),
        Layer("googlenet_branch, training", "max", (192, 28, 28), (3, 3), 1, 1, trains=True),
        Layer("googlenet_head", "avg", (512, 14, 14), (4, 4)),
        Layer("inception_147", "max", (64, 147, 147), (3, 3), 2),
        Layer("inception_71, training", "max", (192, 71, 71), (3, 3), 2, trains=True),
        Layer("inception_17, training", "avg", (768, 17, 17), (3, 3), 1, 1, trains=True),
        Layer("inception_head", "avg", (768, 17, 17), (5, 5), 3),
        Layer("densenet, training", "avg", (256, 28, 28), (2, 2), 2, trains=True),
        Layer("squeezenet", "max", (96, 109, 109), (3, 3), 2, ceil_mode=True),
        Layer("poolformer, training", "avg", (64, 56, 56), (3, 3), 1, 1, count_padding=False, trains=True),
        Layer("yolo_9", "max", (256, 20, 20), (9, 9), 1, 4),
        Layer("centernet", "max", (80, 128, 128), (3, 3), 1, 1),
        Layer("segnet", "argmax", (64, 180, 240), (2, 2), 2),
        Layer("pspnet_6", "avg", (2048, 60, 60), (6, 6)),
        Layer("resnet_head, training", "avg", (2048, 7, 7), (1, 1), trains=True),
        Layer("squeeze_excite", "avg", (96, 56, 56), (1, 1)),
        Layer("pointnet", "max", (1024, 2500), (1,)),
        Layer("c3d_first", "max", (64, 16, 112, 112), (1, 2, 2), (1, 2, 2)),
        Layer("i3d_branch", "max", (192, 32, 28, 28), (3, 3, 3), 1, 1),
        Layer("autoformer", "avg", (512, 120), (25,), 1),
        Layer("ssim", "avg", (3, 194, 642), (3, 3), 1),
        Layer("box_11", "avg", (3, 512, 512), (11, 11), 1, 5),
        Layer("dilate_15", "max", (1, 1080, 1920), (15, 15), 1, 7),
        Layer("dilate_21", "max", (1, 333, 501), (21, 21), 1, 10),
        Layer("volume_avg5", "avg", (1, 64, 128, 128), (5, 5, 5), 1, 2),
    ]
    sized = [
        replace(layer, name=f"{layer.name} x{batch}", shape=(batch, *layer.shape))
        for layer in layers
        for batch in (1, max((1 << 25) // math.prod(layer.shape), 2))
    ]
    return _in_both_forms(sized)
