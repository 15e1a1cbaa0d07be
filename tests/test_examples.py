import contextlib
import runpy
import socket
import sys

import hidet
import numpy as np
import onnx
import pytest
import timm
import torch
import zarr
from dask.distributed import LocalCluster
from helpers import ROOT, check_against_runtime, export, needs_hidets_runtime, python

from graph_ops import compiler

pytestmark = pytest.mark.slow
EXAMPLES = ROOT / "examples"


@pytest.mark.parametrize(
    ("name", "printed", "picture"),
    [
        ("demo", "ONNX Runtime:", None),
        ("own_task", "CUDA rules: ['register_tiles']", None),
        ("ticks_to_bars", "both match pandas", None),
        ("point_clouds", "classified correctly", None),
        ("own_reducer", "matches NumPy", None),
        ("learnable_gem", "both match PyTorch", None),
        pytest.param("hidet_graph", "(1, 2, 3, 3)", None, marks=needs_hidets_runtime),
        ("call_from_c", "5 7 13 15", None),
        ("keypoint_suppression", "keypoints", "keypoints.png"),
        ("open_close_mask", "pixels changed", "mask.png"),
        ("remove_background", "foreground", "remove_background.png"),
        ("gallery", "24 pictures", "gallery/a-footprint.png"),
        ("yolo_sppf", "(1, 1024, 20, 20)", None),
        ("train_with_pooling", "matching PyTorch's", None),
    ],
)
def test_examples(name, printed, picture, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(sys, "argv", [name])
    with contextlib.chdir(tmp_path), hidet.option.context():
        hidet.option.cache_dir(str(tmp_path))
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert printed in capfd.readouterr().out
    assert picture is None or (tmp_path / picture).read_bytes().startswith(b"\x89PNG")


def test_the_photograph_is_classified_on_the_fast_rules(target, monkeypatch, capfd, fresh_kernels):
    rules, generate = [], compiler.generate
    monkeypatch.setattr(
        compiler, "generate", lambda *given: rules.append(generate(*given)[1]["rules"]) or generate(*given)
    )
    monkeypatch.setattr(sys, "argv", ["classify_image", "--target", target])
    runpy.run_path(str(EXAMPLES / "classify_image.py"), run_name="__main__")
    assert "tabby" in capfd.readouterr().out
    assert sorted(rules) == [["separable" if target == "cpu" else "register_tiles"], ["whole_planes"]]


def test_its_network_builds_for_cuda_with_no_driver(tmp_path):
    """In a process of its own, where several threads make the first calls into NVRTC at once."""
    network = timm.create_model("resnet18").eval()
    onnx.save(export(network, torch.zeros(1, 3, 224, 224)), tmp_path / "resnet.onnx")
    python("-m", "graph_ops", "build", "resnet.onnx", "--target", "cuda", "--output", "built", cwd=tmp_path)
    nodes = onnx.load(tmp_path / "built/model.onnx").graph.node
    assert sum(node.domain.startswith("graph_ops.") for node in nodes) == 2
    assert b".target sm_80" in (tmp_path / "built/kernels.so").read_bytes()  # the PTX, for cards yet to come


@pytest.mark.parametrize(("name", "kernels"), [("keypoint_suppression", 1), ("open_close_mask", 1), ("yolo_sppf", 1)])
def test_example_models_are_wholly_fused(name, kernels):
    program = check_against_runtime(*runpy.run_path(str(EXAMPLES / f"{name}.py"))["build"]())
    assert (len(program.steps), len(program.runtime_nodes)) == (kernels, 0)


def test_training_as_two_ranks_that_share_a_cold_cache(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    result = python(*launch, EXAMPLES / "train_with_pooling.py", GRAPH_OPS_CACHE=str(tmp_path), GLOO_SOCKET_IFNAME="lo")
    assert result.stdout.count("matching PyTorch's") == 2


def test_the_pyramid_on_a_cluster_of_its_own_and_on_a_given_one(tmp_path):
    script = EXAMPLES / "zarr_pyramid.py"
    assert "100% Completed" in python(script, "--levels", 2, cwd=tmp_path).stdout
    assert (tmp_path / "pyramid.png").read_bytes().startswith(b"\x89PNG")
    x = np.random.default_rng(0).integers(0, 256, (301, 8, 36), np.uint8)
    zarr.create_array(tmp_path / "odd é.zarr", data=x, chunks=(75, 3, 36))
    with LocalCluster(processes=False, protocol="tcp", host="127.0.0.1", dashboard_address=None) as cluster:
        given = script, "odd é.zarr", "--scheduler", cluster.scheduler_address, "--levels", 1
        assert "'pyramid.zarr' exists" in python(*given, cwd=tmp_path, check=False).stderr
        python(*given, "--output", "other.zarr", cwd=tmp_path)
    blocks = np.concatenate([x, x[-1:]]).reshape(151, 2, 4, 2, 18, 2)
    np.testing.assert_array_equal(zarr.open(tmp_path / "other.zarr")["1"], np.rint(blocks.mean((1, 3, 5))))


def test_the_pyramid_of_a_label_volume(tmp_path):
    x = np.random.default_rng(0).choice(np.uint64([0, 2**63 + 1, 2**63 + 2]), (12, 8, 20))
    zarr.create_array(tmp_path / "labels.zarr", data=x, chunks=(5, 8, 7))
    python(EXAMPLES / "zarr_pyramid.py", "labels.zarr", "--labels", "--levels", 1, cwd=tmp_path)
    blocks = x.reshape(6, 2, 4, 2, 10, 2).transpose(0, 2, 4, 1, 3, 5).reshape(-1, 8)
    expected = [found.values[found.counts.argmax()] for found in map(np.unique_counts, blocks)]
    np.testing.assert_array_equal(zarr.open(tmp_path / "pyramid.zarr")["1"][:].ravel(), np.uint64(expected))
