import copy
import pickle

import pytest
import torch
import torchvision
from helpers import as_module, assert_same, export
from timm.layers.pool2d_same import MaxPool2dSame
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import graph_ops
import graph_ops.nn
from graph_ops.frontends.pytorch import functions
from graph_ops.testing.peers import onnxruntime_runner

X = torch.randn(2, 3, 12, 12, generator=torch.Generator().manual_seed(0))


def network():
    return nn.Sequential(
        nn.Conv2d(3, 4, 1), nn.MaxPool2d(3, 2, 1), nn.AvgPool2d(2, 1), nn.LPPool2d(2, 2, 1), nn.AdaptiveAvgPool2d(1)
    )


def test_swapped_models_pickle_copy_and_load_their_old_state():
    original = network()
    model, seen = copy.deepcopy(original), []
    assert graph_ops.nn.replace_pooling(model).replaced == ["1", "2", "3", "4"]
    model.load_state_dict(original.state_dict())
    for variant in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert type(variant[1]) is graph_ops.nn.MaxPool2d
        assert_close(variant(X), original(X))
    original[1].register_forward_hook(lambda module, *_: seen.append(type(module)))
    graph_ops.nn.replace_pooling(original)
    original(X)
    assert seen == [graph_ops.nn.MaxPool2d]


def test_subclasses_are_skipped_and_reported():
    model = nn.Sequential(MaxPool2dSame(3, 2), graph_ops.nn.AvgPool1d(2))
    report = graph_ops.nn.replace_pooling(model)
    assert (report.replaced, list(report.skipped)) == ([], ["0"])


def test_unpooling_and_adaptive_modules():
    results = []
    for library in (nn, graph_ops.nn):
        values, indices = library.MaxPool2d(2, return_indices=True)(X)
        results.append(
            [
                library.MaxUnpool2d(2)(values, indices),
                *library.AdaptiveMaxPool1d(5, True)(X[0]),
                library.AvgPool1d(2)(X[0]),
            ]
        )
    assert_close(*results)


@pytest.mark.slow
@pytest.mark.parametrize("dynamo", [False, True])
def test_swapped_models_export_standard_nodes(dynamo):
    def extras(x):
        return graph_ops.avg_pool2d(graph_ops.min_pool2d(x, 3, 2, "same"), 2, divisor_override=3)

    model = nn.Sequential(as_module(extras), network())
    graph_ops.nn.replace_pooling(model)
    x = X.repeat(1, 1, 4, 4)
    exported = export(model, x, dynamo)
    assert {node.domain for node in exported.graph.node} == {""}
    assert {"MaxPool", "AveragePool"} <= {node.op_type for node in exported.graph.node}
    assert_same(onnxruntime_runner(exported, 1)({"x": x.numpy()}), model(x).detach().numpy())


@pytest.mark.slow
def test_functional_calls_are_redirected_inside_the_context_only(monkeypatch):
    calls, pool = [], functions.layer
    monkeypatch.setattr(functions, "layer", lambda *arguments: calls.append(1) or pool(*arguments))
    model, x = torchvision.models.inception_v3(init_weights=False).eval(), torch.randn(1, 3, 107, 107)
    expected, with_indices = model(x), functional.max_pool2d(X, 2, return_indices=True)
    with graph_ops.nn.redirect_functional():
        assert_close(model(x), expected)
        assert len(calls) == 14
        assert_close(functional.max_pool2d(X, 2, return_indices=True), with_indices)
    functional.max_pool2d(X, 2)
    assert len(calls) == 15


def test_torch_export_with_a_kernel_taken_from_the_input():
    module = as_module(lambda x: graph_ops.avg_pool2d(x, x.shape[2:]))
    exported = torch.export.export(module, (X,), dynamic_shapes=({0: torch.export.Dim.AUTO, 2: torch.export.Dim.AUTO},))
    assert_close(exported.module()(X), X.mean((2, 3), keepdim=True))
