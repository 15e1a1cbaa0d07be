"""Classifies a photograph with a pretrained ResNet-18 whose pooling runs on graph_ops."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import skimage.data
import timm
import torch
from PIL import Image, ImageOps

import graph_ops

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("image", nargs="?", help="default: scikit-image's cat")
parser.add_argument("--target", default="auto", choices=["auto", "cpu", "cuda", "cuda-sim"])
arguments = parser.parse_args()
path = arguments.image
try:
    image = ImageOps.exif_transpose(Image.open(path)) if path else Image.fromarray(skimage.data.chelsea())
except OSError as error:
    parser.exit(1, f"cannot read {path}: {error}\n")

network = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
pixels = transform(image.convert("RGB"))[None]

with tempfile.TemporaryDirectory() as folder:
    file = Path(folder) / "resnet18.onnx"
    torch.onnx.export(network, (pixels,), file, input_names=["pixels"], verbose=False)
    (ours,) = graph_ops.compile_onnx(file, arguments.target).run({"pixels": pixels.numpy()})
    (theirs,) = onnxruntime.InferenceSession(file).run(None, {"pixels": pixels.numpy()})

np.testing.assert_allclose(ours, theirs, atol=1e-3)
labels = timm.data.ImageNetInfo()
for engine, logits in (("graph_ops", ours), ("ONNX Runtime", theirs)):
    print(engine)
    scores, classes = torch.from_numpy(logits[0]).softmax(0).topk(5)
    for score, index in zip(scores.tolist(), classes.tolist(), strict=True):
        print(f"  {score:6.1%}  {labels.index_to_description(index)}")
