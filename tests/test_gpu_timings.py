"""The GPU figures in the manual are the recorded ones, and still describe today's kernels."""

import re

import gpu_timings
import pytest
from helpers import ROOT

from graph_ops.runtime.cuda import devices

LAYERS = {row["layer"]: row for row in gpu_timings.rows_of("h100-layers")}
QUOTED = [name for name in LAYERS if name.startswith("kernelbench") and name != "kernelbench_46, CL f16"]


@pytest.mark.parametrize("page", ["README.md", "docs/gpu-performance.md"])
def test_the_manual_quotes_the_recorded_times(page):
    rows = re.findall(r"(?m)^\| (4\d)(, half)?\b[^|]*\|.*?((?: [\d,]+ \|){4})$", (ROOT / page).read_text())
    assert len(rows) >= 6
    for number, half, cells in rows:
        row = LAYERS[f"kernelbench_{number}{', CL f16' * bool(half)}"]
        recorded = [f"{float(row[engine]):,.0f}" for engine in ("graph_ops", "eager", "torch.compile", "copy")]
        assert cells.replace("|", "").split() == recorded


@pytest.mark.slow
@pytest.mark.parametrize("name", [*QUOTED, "stem, training", "resnet_global_avg"])
def test_a_quoted_layer_keeps_the_machine_code_that_was_timed(name):
    """If this fails, time the layer again on a card, or say in the manual that its figure is of an older kernel."""
    if devices.nvrtc_version() != gpu_timings.NVRTC_VERSION:
        pytest.skip("the digests are of another NVRTC's machine code")
    assert gpu_timings.todays_digest(LAYERS[name]) == LAYERS[name]["digest"]


def test_another_kernel_has_another_digest():
    row = LAYERS["resnet_global_avg"]
    assert gpu_timings.todays_digest(row | {"input": "8x2048x7x8"}) != gpu_timings.todays_digest(row)
