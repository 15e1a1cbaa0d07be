"""Random calls of `roi_align`."""

import numpy as np
import torch
from helpers import random_array


def drawn_boxes(seed, dtype=torch.float32):
    """Boxes are small, large, reversed and partly outside."""
    random = np.random.default_rng(seed)
    batch, channels, height, width = (int(random.choice(n)) for n in ([1, 3], [1, 3, 17, 40], [1, 6, 23], [1, 9, 50]))
    count, scale = int(random.choice([1, 7, 40])), [1.0, 0.25][seed % 2]
    starts = random.uniform(-3, [width + 2, height + 2], (count, 2))
    stops = starts + random.uniform(-0.2, 1.2, (count, 2)) * random.choice([1, width], (count, 1))
    boxes = np.column_stack([random.integers(0, batch, count), starts / scale, stops / scale])
    x = torch.from_numpy(random.standard_normal((batch, channels, height, width))).to(dtype)
    return (
        x,
        torch.from_numpy(boxes).to(dtype),
        [(7, 7), (2, 5)][seed % 2],
        scale,
        [-1, 2][seed // 2 % 2],
        seed % 4 in (0, 3),
    )


def with_gradient(function, x, *arguments, **options):
    y = function(x := x.clone().requires_grad_(), *arguments, **options)
    return y.detach(), *torch.autograd.grad(y, x, torch.from_numpy(random_array(y.shape)).to(y.dtype))
