"""Emits a model's kernel as C++, and links it into a C program that needs no Python."""

import subprocess
import sys
import tempfile
from pathlib import Path

import onnx

MODEL = """
<ir_version: 10, opset_import: ["" : 22]>
pool (float[N, 1, 4, 4] x) => (float[N, 1, 2, 2] y) { y = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x) }
"""

with tempfile.TemporaryDirectory() as folder:
    onnx.save(onnx.parser.parse_model(MODEL), Path(folder) / "model.onnx")
    for command in (
        [sys.executable, "-m", "graph_ops", "emit", "model.onnx", "--target", "cpu", "--output", "."],
        ["g++", "-O2", "-c", "pool0.cc"],
        ["gcc", "-I.", Path(__file__).resolve().with_suffix(".c"), "pool0.o", "-lm", "-o", "main"],
        ["./main"],
    ):
        subprocess.run(command, cwd=folder, check=True)
