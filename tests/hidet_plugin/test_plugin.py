import shutil
from pathlib import Path

import hidet
import numpy as np
import pytest
import torch
from helpers import DISPUTED_CASE, assert_same, awkward_array, backend_cases, needs_hidets_runtime, python, random_array
from hidet.graph.frontend.onnx import onnx as importer

import graph_ops
from graph_ops.testing import reference

pytestmark = needs_hidets_runtime
AXES = [reference.sliding(size, 3, 2, 1, (1, 1)) for size in (6, 9)]


@pytest.fixture(autouse=True)
def hidet_settings(tmp_path, monkeypatch):
    monkeypatch.setattr(importer, "dispatch_table", dict(importer.dispatch_table))
    with hidet.option.context():
        hidet.option.cache_dir(str(tmp_path))
        yield


@pytest.mark.slow
@pytest.mark.parametrize("share", range(4))
def test_onnx_cases_through_hidets_importer(share):
    graph_ops.register_with_hidet()
    names = sorted(set(backend_cases()) - {DISPUTED_CASE})
    assert len(names) == 68
    for case in map(backend_cases().get, names[share::4]):
        inputs, expected = case.data_sets[0]
        outputs = hidet.graph.frontend.from_onnx(case.model)(*map(hidet.asarray, inputs))
        for got, want in zip(outputs if isinstance(outputs, list) else [outputs], expected, strict=True):
            np.testing.assert_allclose(got.numpy(), want, case.rtol, case.atol, err_msg=case.name, strict=True)


def test_a_traced_graph_with_a_symbolic_batch_survives_optimize_and_keeps_nan():
    x = hidet.symbol(["batch", 2, 6, 9], device="cpu")
    values, indices = graph_ops.max_pool2d(x, 3, 2, 1, return_indices=True)
    graph = hidet.graph.optimize(hidet.trace_from([graph_ops.min_pool2d(values, 1), indices], [x]))
    for batch in (1, 3):
        given = awkward_array((batch, 2, 6, 9))
        assert_same([result.numpy() for result in graph(hidet.asarray(given))], reference.extreme(given, AXES))


@pytest.mark.slow
def test_symbolic_spatial_sizes():
    x = hidet.symbol(["n", 3, "h", "w"], device="cpu")
    pools = [
        lambda x: graph_ops.max_pool2d(x, 2),
        lambda x: graph_ops.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        lambda x: graph_ops.avg_pool2d(x, 4, 3, "same", count_include_pad=False),
        lambda x: graph_ops.adaptive_avg_pool2d(x, (3, None)),
        lambda x: graph_ops.adaptive_max_pool2d(x, 1),
        lambda x: graph_ops.max_pool2d(x, 2, channels_last=True),
        lambda x: graph_ops.max_unpool2d(*graph_ops.max_pool2d(x, 2, return_indices=True), 2, output_size=x.shape[2:]),
    ]
    graph = hidet.trace_from([pool(x) for pool in pools], [x])
    for shape in ((1, 3, 6, 9), (2, 3, 37, 20), (4, 3, 2, 2)):
        given = random_array(shape)
        results = [result.numpy() for result in graph(hidet.asarray(given))]
        assert_same(results, [pool(given) for pool in pools])
        assert_same(results[0], torch.nn.functional.max_pool2d(torch.from_numpy(given), 2).numpy())
    with pytest.raises(Exception, match="no window fits"):
        graph(hidet.asarray(random_array((1, 3, 1, 8))))


def test_one_symbol_for_two_sizes():
    x, given = hidet.symbol(["n", "n", 8], device="cpu"), random_array((4, 4, 8))
    graph = hidet.trace_from(graph_ops.avg_pool1d(x, 2), [x])
    assert_same(graph(hidet.asarray(given)).numpy(), given.reshape(4, 4, 4, 2).mean(axis=3))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_cuda_object_builds(tmp_path):
    hidet.option.cuda.arch("sm_90")
    task = graph_ops.max_pool2d(hidet.symbol([1, 2, 6, 9], device="cpu"), 2).op.task
    (path,) = task.implement_cuda(str(tmp_path)).object_files
    assert task.symbol.encode() in Path(path).read_bytes()


@pytest.mark.slow
def test_importing_and_pooling_change_nothing_in_hidet():
    script = """from hidet.graph.frontend.onnx.onnx import dispatch_table
before = dict(dispatch_table)
import graph_ops.frontends.hidet.converters
print(before == dispatch_table, end=" ")
graph_ops.register_with_hidet()
print(before == dispatch_table)"""
    assert python("-c", script).stdout == "True False\n"
