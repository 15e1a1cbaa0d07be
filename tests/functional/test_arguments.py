import inspect
import pickle

import numpy as np
import pytest
from helpers import assert_same, random_array
from torch.nn import functional

import graph_ops

X = random_array((2, 3, 8, 10))
POOLED = X.reshape(2, 3, 4, 2, 5, 2).max(axis=(3, 5))


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"kernel_size": 0}, ValueError, r"kernel_size is \[0, 0\]"),
        ({"kernel_size": (2, 2, 2)}, ValueError, r"kernel_size is \(2, 2, 2\)"),
        ({"kernel_size": 2.5}, TypeError, "kernel_size is 2.5"),
        ({"kernel_size": 2.0}, TypeError, "kernel_size is 2.0"),
        ({"kernel_size": {2}}, TypeError, r"kernel_size is \{2\}"),
        ({"kernel_size": 2**31}, ValueError, "kernel_size is"),
        ({"kernel_size": 11}, ValueError, "no window fits spatial axis 0: kernel 11"),
        ({"stride": -1}, ValueError, r"stride is \[-1, -1\]"),
        ({"dilation": 0}, ValueError, "dilation is"),
        ({"padding": -1}, ValueError, "padding is"),
        ({"padding": "full"}, ValueError, "padding is 'full'"),
        ({"padding": 2**30}, ValueError, "over the limit"),
        ({"target": "tpu"}, ValueError, "target is 'tpu'"),
        ({"out": np.empty((2, 3, 4, 4), np.float32)}, ValueError, r"out has shape \(2, 3, 4, 4\)"),
        ({"out": np.empty((2, 3, 4, 5))}, TypeError, "out has type float64"),
        ({"out": np.broadcast_to(np.float32(0), (2, 3, 4, 5))}, ValueError, "read-only"),
        ({"out": X[..., :4, :5]}, ValueError, "overlaps the input"),
        ({"out": POOLED.copy(), "return_indices": True}, ValueError, "2 result"),
        ({"input": X[0, 0]}, ValueError, r"shape \(8, 10\)"),
        ({"input": X[:, :, :0]}, ValueError, "empty axis"),
        ({"input": X.astype(np.complex64)}, TypeError, "complex64"),
        ({"input": X.tolist()}, TypeError, "is a list"),
        ({"input": np.ma.masked_less(X, 0)}, TypeError, "masked"),
    ],
)
def test_bad_arguments_are_named(arguments, kind, message):
    graph_ops.max_pool2d(X, 2)  # a remembered plan must not let a bad argument through
    with pytest.raises(kind, match=message) as caught:
        graph_ops.max_pool2d(**{"input": X, "kernel_size": 2, **arguments})
    assert isinstance(caught.value, graph_ops.GraphOpsError)


def test_bad_parameters_are_named():
    with pytest.raises(ValueError, match="divisor_override is 0"):
        graph_ops.avg_pool2d(X, 2, divisor_override=0)
    with pytest.raises(ValueError, match="norm_type is 0"):
        graph_ops.lp_pool2d(X, 0, 2)
    with pytest.raises(TypeError, match="int32"):
        graph_ops.avg_pool2d(X.astype(np.int32), 2)
    with pytest.raises(ValueError, match=r"output_size is \[99, 99\]"):
        graph_ops.max_unpool2d(X, X.astype(np.int64), 2, output_size=(99, 99))


def test_any_memory_layout_gives_the_same_result():
    read_only, unaligned = X.copy(), np.empty(X.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(X.shape)
    read_only.flags.writeable, unaligned[...] = False, X
    for x in (
        np.asfortranarray(X),
        X.astype(">f4"),
        np.repeat(X, 2, -1)[..., ::2],
        X[::-1].copy()[::-1],
        read_only,
        unaligned,
    ):
        assert_same(graph_ops.max_pool2d(x, [2, np.int64(2)]), POOLED)
    assert_same(graph_ops.max_pool2d(X[0], 2), POOLED[0])


@pytest.mark.parametrize("order", ["C", "F"])
def test_out_is_filled_and_returned(order):
    out = np.zeros(POOLED.shape, np.float32, order)
    assert graph_ops.max_pool2d(X, 2, out=out) is out
    assert_same(out, POOLED)


def test_the_public_names():
    families = ("max_pool", "min_pool", "avg_pool", "lp_pool", "adaptive_avg_pool", "adaptive_max_pool", "max_unpool")
    others = {"GraphOpsError", "Reducer", "compile_onnx", "compile_task", "max_roi_pool", "pool", "register_with_hidet"}
    others |= {"fractional_max_pool2d", "fractional_max_pool3d", "rolling", "coarsen", "gaussian", "fuse"}
    others |= {"segments", "expanding", "roi_align"}
    assert set(graph_ops.__all__) == {f"{family}{rank}d" for family in families for rank in (1, 2, 3)} | others
    assert pickle.loads(pickle.dumps(graph_ops.avg_pool3d)) is graph_ops.avg_pool3d


@pytest.mark.parametrize("name", ["max_pool2d_with_indices", "lp_pool1d", "max_unpool3d", "adaptive_avg_pool2d"])
def test_signatures_follow_pytorch(name):
    def positional(function):
        return [
            (p.name, p.default) for p in inspect.signature(function).parameters.values() if p.kind != p.KEYWORD_ONLY
        ]

    assert positional(getattr(graph_ops, name.removesuffix("_with_indices"))) == positional(getattr(functional, name))
