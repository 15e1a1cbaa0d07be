"""The pooling blocks of real models, as PyTorch exports them, for networks.py."""

import numpy as np
import onnx
import timm.layers
import torch
import torchvision
from torch.nn import functional


class Block(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


def _exported(function, *tensors):
    names = ["x", "other"][: len(tensors)]
    program = torch.onnx.export(Block(function).eval(), tensors, input_names=names, verbose=False)
    return program.model_proto, {name: tensor.numpy() for name, tensor in zip(names, tensors, strict=True)}


def pspnet_bins():
    return _exported(
        lambda x: [functional.adaptive_avg_pool2d(x, n) for n in (1, 2, 3, 6)], torch.randn(1, 512, 65, 65)
    )


def random_boxes(count, height, width, images=1):
    corners, sides = torch.rand(count, 2) * torch.tensor([width, height]) * 0.8, 32 + torch.rand(count, 2) * 128
    return torch.cat([torch.randint(images, (count, 1)), corners, corners + sides], 1)


def roi_align():
    boxes = random_boxes(300, 800, 1088)
    return _exported(torchvision.ops.RoIAlign(7, 1 / 8, 2, True), torch.randn(1, 256, 100, 136), boxes)


def lrn():
    """AlexNet's first, as the ONNX model zoo has it."""
    text = "g (float[1, 96, 55, 55] x) => (float[1, 96, 55, 55] y) { y = LRN<size = 5, alpha = 0.0001>(x) }"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20]> {text}')
    return model, {"x": torch.randn(1, 96, 55, 55).numpy() * np.float32(20)}


def masked_mean():
    def pooled(tokens, mask):
        mask = mask.unsqueeze(-1).expand(tokens.size()).float()
        return (tokens * mask).sum(1) / mask.sum(1).clamp(min=1e-9)

    return _exported(pooled, torch.randn(32, 128, 384), (torch.arange(128) < torch.randint(8, 129, (32, 1))).long())


def mean_and_deviation():
    return _exported(lambda x: torch.cat([x.mean(2), x.std(2)], 1), torch.randn(8, 1500, 300))


def blur_pool():
    return _exported(timm.layers.BlurPool2d(64), torch.randn(1, 64, 112, 112))


BLOCKS = {each.__name__: each for each in (pspnet_bins, roi_align, lrn, masked_mean, mean_and_deviation, blur_pool)}
