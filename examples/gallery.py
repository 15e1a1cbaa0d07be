"""Draws each kind of window, and each filter, on a photograph. It writes the manual's two gallery pages."""

import argparse
from pathlib import Path

import numpy as np
import skimage

SETUP = """import numpy as np
import skimage
from graph_ops import coarsen, filters, gaussian, rolling

photo = skimage.data.camera()[60:316, 140:396]
disk = skimage.morphology.disk(6)
damaged = np.random.default_rng(0).random(photo.shape) < 0.3
speckled = np.where(damaged, 255 - photo, photo)
labels = photo // 52"""
WINDOWS = {
    "The input": "photo",
    "A box": 'rolling(photo, "mean", 9)',
    "A line": 'rolling(photo, "min", (1, 21))',
    "A footprint": 'rolling(photo, "max", footprint=disk)',
    "Separable weights": 'rolling(photo, "mean", weights=(gaussian(3),) * 2)',
    "Full weights": 'rolling(photo, "sum", weights=[[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]], mode="nearest")',
    "A border": 'rolling(photo, "mean", 41, mode="constant")',
    "Blocks": 'coarsen(photo, "mean", 8)',
    "A deviation": 'rolling(photo, "std", 5)',
    "A damaged input": "speckled",
    "Its median": 'rolling(speckled, "median", 5)',
    "Only its good pixels": 'rolling(speckled, "mean", 3, where=~damaged, fill=0)',
    "The mode of labels": 'rolling(labels, "mode", footprint=disk)',
    "Two inputs": 'rolling((photo, speckled), "corr", 9)',
}
FILTERS = {
    "An opening": "filters.opening(photo, 10)",
    "A closing": "filters.closing(photo, footprint=disk)",
    "A white top-hat": "filters.white_tophat(photo, 15)",
    "A black top-hat": "filters.black_tophat(photo, 15)",
    "A band-pass": "filters.difference_of_gaussians(photo, 1, 4)",
    "A local threshold": "photo > filters.sauvola(photo, 25)",
    "A guided filter": "filters.guided(photo, 9, 900)",
    "A bilateral filter": 'filters.bilateral(photo, 0.15, 3, mode="reflect")',
    "Structural similarity": "filters.ssim(photo, filters.opening(photo, 5), full=True)[1]",
    "Outliers replaced": "filters.hampel(speckled, 5, 1)",
}
PAGES = {"gallery.md": ("Window", WINDOWS), "filter-gallery.md": ("Filter", FILTERS)}


def picture(values):
    """It is stretched to the full range of greys, and enlarged to the input's size."""
    grey = skimage.exposure.rescale_intensity(np.nan_to_num(values.astype(float)), out_range=np.uint8)
    return grey.repeat(256 // len(grey), 0).repeat(256 // len(grey), 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=".", help="the folder for the pages and their pictures")
    folder, names = parser.parse_args().output, {}
    (folder / "gallery").mkdir(parents=True, exist_ok=True)
    exec(SETUP, names)
    for page, (kind, calls) in PAGES.items():
        rows = []
        for title, code in calls.items():
            path = f"gallery/{title.lower().replace(' ', '-')}.png"
            skimage.io.imsave(folder / path, picture(eval(code, names)), check_contrast=False)
            rows.append(f"| {title} | `{code}` | ![{title}]({path}) |\n")
        (folder / page).write_text(
            f"# A gallery of {kind.lower()}s\n\n`make gallery` writes this page. "
            "The photograph is scikit-image's `camera`, by Lav Varshney (CC0).\n\n"
            f"```python\n{SETUP}\n```\n\n| {kind} | Code | Result |\n|---|---|---|\n{''.join(rows)}"
        )
    print(f"wrote {len(WINDOWS) + len(FILTERS)} pictures")


if __name__ == "__main__":
    main()
