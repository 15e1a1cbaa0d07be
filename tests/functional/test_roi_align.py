import numpy as np
import pytest
import torch
import torchvision
from boxes import drawn_boxes, with_gradient
from helpers import assert_same, random_array

import graph_ops
from graph_ops.testing import reference
from graph_ops.testing.drawing import draw_cases
from graph_ops.testing.features import BY_NAME
from graph_ops.testing.models import feeds, node_model


@pytest.mark.parametrize("seed", range(24))
def test_values_and_gradients_are_torchvisions(target, seed):
    arguments = drawn_boxes(seed)
    expected = with_gradient(torchvision.ops.roi_align, *arguments)
    torch.testing.assert_close(
        with_gradient(graph_ops.roi_align, *arguments, target=target), expected, atol=2e-4, rtol=1e-4
    )


def test_every_derivative(target):
    x, boxes = torch.randn(2, 2, 4, 5, dtype=torch.float64, requires_grad=True), [[1, 0.3, -1, 4, 3.2], [0, 1, 1, 2, 2]]

    def pooled(x):
        return graph_ops.roi_align(x, torch.tensor(boxes).double(), 2, aligned=True, target=target)

    assert torch.autograd.gradcheck(pooled, x, check_forward_ad=True, check_batched_grad=False, fast_mode=True)
    assert torch.autograd.gradgradcheck(lambda x: pooled(x) ** 2, x, fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_keep_float32_boxes(target, dtype):
    x, boxes, *rest = drawn_boxes(3)
    found, expected = (
        with_gradient(graph_ops.roi_align, x.to(dtype).to(each), boxes, *rest, target=target)
        for each in (dtype, x.dtype)
    )
    torch.testing.assert_close(found, tuple(each.to(dtype) for each in expected), atol=0.1, rtol=0.02)


def test_lists_views_and_no_boxes():
    x, boxes = torch.randn(2, 5, 9, 8), [torch.tensor([[0.5, 1, 6, 7]]), torch.tensor([[1.0, 1, 3, 3], [0, 0, 8, 9]])]
    expected = torchvision.ops.roi_align(x, boxes, 3)
    torch.testing.assert_close(graph_ops.roi_align(x.to(memory_format=torch.channels_last), boxes, 3), expected)
    np.testing.assert_allclose(graph_ops.roi_align(x.numpy(), [each.numpy() for each in boxes], 3), expected, atol=1e-5)
    y, gradient = with_gradient(graph_ops.roi_align, x, torch.zeros(0, 5), 3)
    assert y.shape == (0, 5, 3, 3) and torch.equal(gradient, torch.zeros_like(x))


def test_nan_reaches_only_the_bins_that_weigh_it(target):
    x, boxes = random_array((1, 2, 8, 8)), np.float32([[0, 0, 0, 8, 8], [0, -9, -9, 3, 3]])
    x[0, 0, 0, 0] = x[0, 1, 4, 4] = np.nan
    expected = reference.roi_align(x, boxes[:, 1:], np.int64([0, 0]), (4, 4))
    assert np.isnan(expected[0]).sum() == 2
    np.testing.assert_allclose(graph_ops.roi_align(x, boxes, 4, aligned=True, target=target), expected, atol=1e-5)


def test_a_huge_box_takes_no_longer_than_the_image(target):
    y = graph_ops.roi_align(np.ones((1, 1, 8, 8), np.float32), np.float32([[0, 0, 0, 1e6, 1e6]]), 1, target=target)
    assert_same(y, np.float32([[[[64e-12]]]]))


def test_compiled_exported_and_batched():
    x, boxes, *rest = drawn_boxes(2)
    model = torch.nn.Sequential()
    model.forward = lambda x, boxes: graph_ops.roi_align(x, boxes, *rest)
    expected = with_gradient(torchvision.ops.roi_align, x, boxes, *rest)
    compiled = torch.compile(model.forward, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(with_gradient(compiled, x, boxes), expected, atol=2e-4, rtol=1e-4)
    torch.testing.assert_close(torch.export.export(model, (x, boxes)).module()(x, boxes), expected[0])
    torch.testing.assert_close(torch.vmap(model.forward, (0, None))(torch.stack([x, -x]), boxes)[1], -expected[0])


@pytest.mark.parametrize(
    ("box", "image", "message"),
    [
        ([0, np.inf, 1, 1], 0, "box 1 is not finite"),
        ([0, 0, 1, 1], 2, "batch index of box 1"),
        ([0, 0, 1, 1], -1, "box 1 is out"),
    ],
)
def test_bad_boxes_are_named(target, box, image, message):
    inputs = random_array((2, 1, 4, 4)), np.float32([[0, 0, 1, 1], box]), np.int64([0, image])
    with pytest.raises(ValueError, match=message):
        graph_ops.roi_align(inputs[0], np.column_stack(inputs[:0:-1]).astype(np.float32), 2, target=target)
    with pytest.raises(ValueError, match=f"RoiAlign node 'y0'.*{message}"):
        graph_ops.compile_onnx(node_model("RoiAlign", {}, inputs), target).run(feeds(inputs))


@pytest.mark.parametrize("feature", [name for name in BY_NAME if name.startswith(("RoiAlign", "LRN"))])
def test_nodes_match_the_reference(target, feature):
    for case in draw_cases(BY_NAME[feature], 4, 1):
        assert case.difference(graph_ops.compile_onnx(case.model(), target).run(feeds(case.inputs))) is None, case
