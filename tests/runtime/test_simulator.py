"""Plants each fault that the simulator must catch."""

import numpy as np
import pytest
from helpers import ROOT

from graph_ops import GraphOpsError
from graph_ops.runtime.cache import Entry
from graph_ops.runtime.simulator import SimulatedKernel

SIZE = 64


def kernel_of(*statements):
    headers = "".join(
        (ROOT / "schedules" / name).read_text() for name in ("shared/include/scalars.h", "cuda/include/helpers.cuh")
    )
    body = "\n".join(["const int t = thread_index();", "SHARED_ARRAY(float, s, 128);", *statements])
    details = {
        "checks": [],
        "rules": ["planted"],
        "order": "",
        "integers": [[]],
        "threads": [SIZE],
        "blocks": [1],
        "shared_bytes": [64 << 10],
        "carried_words": 0,
        "workspace_bytes": [],
    }
    source = f'{headers}extern "C" KERNEL(64) pool_0(float* x, float* y) {{\n{body}\n}}'
    return SimulatedKernel(Entry(source.encode(), details))


def run(*statements):
    x, y = np.arange(SIZE, dtype=np.float32), np.zeros(SIZE, np.float32)
    kernel_of(*statements).run_on_host_arrays([x], [y], [])
    return y


def test_barriers_and_shuffles_exchange_values():
    y = run("store(s + t, load<1>(x + t));", "barrier();", "store(y + t, shuffle_xor(load<1>(s + 63 - t), 1));")
    np.testing.assert_array_equal(y, 63 - (np.arange(SIZE) ^ 1))


def test_votes_gather_every_threads_condition():
    y = run("store(y + t, lanes_where(t % 32 == 3 || t == 37) + 100 * any_in_block(t == 50) + any_in_block(t == 64));")
    assert y.tolist() == [108] * 32 + [140] * 32


@pytest.mark.parametrize(
    ("statements", "message"),
    [
        ("store(y + t, load<1>(x + t + 1));", "out-of-bounds read"),
        ("store(y + t - 1, 0.f);", "out-of-bounds write"),
        ("store(s + t + 65, 0.f);", "out-of-bounds write"),
        ("SHARED_ARRAY(float, large, 12200);", "too much shared memory"),
        ("SHARED_PART(float, part, 16384, 16);", "too much shared memory"),
        ("store(y + t, 0.f); if (t % 2) lanes_where(true);", "shuffle that only some lanes reach"),
        ("store(x + t, 0.f);", "write to an input"),
        ("store(y + t, element<0>(load_run(x + t / 2, true, Run<float, 4>())));", "misaligned"),
        ("if (t != 17) store(y + t, 0.f);", "byte 68 of an output unwritten"),
        ("store(y + t, 0.f); if (t < 40) barrier();", "barrier that only some threads reach"),
        ("store(y + t, 0.f); if (t < 32) barrier();\nelse barrier();", "barrier that only some threads reach"),
        ("store(y + t, t % 2 ? shuffle_xor(1.f, 1) : 0.f);", "shuffle that only some lanes reach"),
        ("store(s + t, 1.f); store(y + t, load<1>(s + 63 - t));", "not yet written"),
        ("store(s, (float)t); barrier(); store(y + t, load<1>(s));", "changes with the order"),
    ],
)
def test_planted_faults_are_caught(statements, message):
    with pytest.raises(GraphOpsError, match=message):
        run(statements)


def test_traffic_counts_sectors_and_bank_conflicts():
    kernel = kernel_of("store(s + 2 * t, load<1>(x + t / 4));", "if (t % 2) store(y + t, 0.f);")
    counts = kernel.traffic([np.zeros(SIZE, np.float32)], [np.zeros(SIZE, np.float32)], [])
    assert (counts.sectors_read, counts.sectors_stored, counts.bytes_stored) == (2, 8, 128)
    assert (counts.shared_cost, counts.shared_ideal) == (4, 2)
