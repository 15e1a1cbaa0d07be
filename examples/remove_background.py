"""Removes a micrograph's uneven background with a top-hat by a disk, and thresholds what is left.

Saves a picture of the steps, by default as remove_background.png.
"""

import sys

import matplotlib.figure
import numpy as np
import skimage

import graph_ops

# Colonic glands, from the Center for Microscopy And Molecular Imaging. Stain is dark, so the red channel is inverted.
image = skimage.util.invert(skimage.data.immunohistochemistry()[..., 0])
disk = skimage.morphology.disk(12)

smooth = graph_ops.rolling(image, "mean", weights=(graph_ops.gaussian(1.5),) * 2)
background = graph_ops.rolling(graph_ops.rolling(smooth, "min", footprint=disk), "max", footprint=disk)
top_hat = smooth - background
found = top_hat > skimage.filters.threshold_otsu(top_hat)
np.testing.assert_array_equal(top_hat, skimage.morphology.white_tophat(smooth, disk, mode="ignore"))

steps = {"micrograph": image, "background": background, "top-hat": top_hat, "threshold": found}
figure = matplotlib.figure.Figure((12, 3.3), layout="constrained")
for axes, (title, values) in zip(figure.subplots(1, len(steps)), steps.items(), strict=True):
    axes.imshow(values, "gray")
    axes.set(title=title, xticks=[], yticks=[])
figure.savefig(path := sys.argv[1] if len(sys.argv) > 1 else "remove_background.png")
print(f"{found.mean():.0%} of the pixels are foreground; saved {path}")
