"""Whole networks, the example models and exported pooling blocks, beside other engines. Random weights, two threads."""

import argparse
import contextlib
import io
import runpy
import statistics
import tempfile
import warnings
from functools import partial
from pathlib import Path

import onnx
import onnxruntime
import timm
import torch
import torchvision
from exported_blocks import BLOCKS
from tabulate import tabulate
from tqdm import tqdm

import graph_ops
from graph_ops.bench.suites import copy_of
from graph_ops.bench.timing import time_interleaved
from graph_ops.cli import main
from graph_ops.testing.comparison import difference
from graph_ops.testing.peers import installed_onnx_engines

NETWORKS = ("resnet18", "googlenet", "inception_v3", "densenet121", "squeezenet1_0", "poolformer_s12")
EXAMPLES = ("keypoint_suppression", "open_close_mask", "yolo_sppf")
THREADS, RUNTIME = 2, "onnxruntime"
BUILT = {"built": "fastest", "built, ours": "ours"}


def random_network(name):
    torch.manual_seed(0)
    options = {"aux_logits": False, "init_weights": False} if name in ("googlenet", "inception_v3") else {}
    network = (
        timm.create_model(name) if name.startswith("poolformer") else torchvision.models.get_model(name, **options)
    )
    x = torch.randn(1, 3, *[299 if name == "inception_v3" else 224] * 2)
    for module in network.modules():
        if isinstance(module, torch.nn.Conv2d):  # the default lets the signal die out, which would hide errors
            torch.nn.init.kaiming_normal_(module.weight)
        elif isinstance(module, torch.nn.BatchNorm2d):  # or the exporter merges the equal biases into one
            torch.nn.init.normal_(module.bias, std=0.1)
    return network.eval(), x


def build(name):
    if name in BLOCKS:
        torch.manual_seed(0)
        return BLOCKS[name]()
    if name in EXAMPLES:
        return runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"))["build"]()
    (network, x), file = random_network(name), io.BytesIO()
    torch.onnx.export(network, (x,), file, input_names=["x"], dynamo=False)
    return onnx.load_from_string(file.getvalue()), {"x": x.numpy()}


def built(model, placement):
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(None):
        onnx.save(model, given := f"{folder}/given.onnx")
        if main(["build", given, "--output", folder, "--placement", placement]):
            raise SystemExit(1)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = THREADS
        options.register_custom_ops_library(f"{folder}/kernels.so")
        return onnxruntime.InferenceSession(f"{folder}/model.onnx", options)


def measure(name, rounds):
    model, inputs = build(name)
    engines = {
        each: prepare for each, prepare in installed_onnx_engines().items() if each == RUNTIME or name not in NETWORKS
    }
    calls = {engine: partial(prepare(model, THREADS), inputs) for engine, prepare in engines.items()}
    calls["compile_onnx"] = partial(graph_ops.compile_onnx(model, "cpu", THREADS).run, inputs)
    calls |= {form: partial(built(model, placement).run, None, inputs) for form, placement in BUILT.items()}
    expected = calls[RUNTIME]()
    for form in ("compile_onnx", *BUILT):
        if cause := difference(calls[form](), expected, [1e-3 * abs(y).mean() for y in expected]):
            raise SystemExit(f"{name}, {form}: {cause}")
    calls |= (
        {} if name in NETWORKS else {"copy": copy_of(sum(x.nbytes for x in (*inputs.values(), *expected)), THREADS)}
    )
    bursts = [time_interleaved(calls, 1) for _ in range(rounds)]
    ratios = {
        form: statistics.median(each[form] / each[RUNTIME] for each in bursts) for form in calls if form != RUNTIME
    }
    ratios["lead"] = min(1, ratios.get("openvino", 1)) / ratios["compile_onnx"]
    return {"model": name, "ONNX Runtime (ms)": statistics.median(each[RUNTIME] for each in bursts) * 1e3, **ratios}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=(*NETWORKS, *EXAMPLES, *BLOCKS))
    parser.add_argument("--rounds", type=int, default=31)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    rows = [measure(name, arguments.rounds) for name in tqdm(arguments.names, leave=False, disable=None)]
    print(tabulate(rows, "keys", "github", floatfmt=".2f"))
