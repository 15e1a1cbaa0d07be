"""The cost model may choose any candidate, so each kind is run, whatever it would choose for inputs this small."""

import dataclasses
import re

import hidet  # noqa: F401  (so that the compiler runs here, where its choice can be forced)
import hypothesis
import numpy as np
import pytest
import torch
from cuda_layers import Layer
from graph_ops._schedules.cuda.search import variants
from helpers import assert_same, awkward_array, random_array, run_kernel

from graph_ops import compiler
from graph_ops.definitions.dtypes import numpy_dtype
from graph_ops.runtime.cuda.grids import grids_of


def expectations(layer):
    """Each of the layer's problems with its inputs, and PyTorch's results in float64."""
    x = (random_array if layer.kind == "avg" else awkward_array)(layer.shape, layer.dtype)
    wide = torch.from_numpy(np.nan_to_num(x.astype(np.float64), neginf=-99) if layer.trains else x.astype(np.float64))
    indexed = dataclasses.replace(layer, kind="argmax") if layer.kind == "max" and layer.trains else layer
    results = indexed.call(torch.nn.functional)(wide.requires_grad_())
    results = results if isinstance(results, tuple) else (results,)
    gradient = torch.from_numpy(np.round(4 * random_array(results[0].shape, "float64")))

    def stored(tensors, dtypes):
        arrays = (t.detach().movedim(1, -1 if layer.channels_last else 1).numpy() for t in tensors)
        return [
            np.ascontiguousarray(array).astype(numpy_dtype(dtype)) for array, dtype in zip(arrays, dtypes, strict=True)
        ]

    forms = [([wide], results), ([gradient, *results[1:]], torch.autograd.grad(results[0], wide, gradient))]
    return [
        (problem, stored(inputs, problem.input_dtypes), stored(outputs, problem.output_dtypes))
        for problem, (inputs, outputs) in zip(layer.problems(), forms, strict=False)
    ]


@pytest.fixture
def force(monkeypatch):
    """Makes the compiler take a seeded choice among the candidates whose labels match."""

    def choose(pattern, seed, conservative=False):
        def only(self, alternative=0):
            options = [candidate for candidate in self.offered if re.search(pattern, candidate.label)]
            chosen = options[np.random.default_rng(seed).integers(len(options))]
            chosen.build(kernel := variants.LaunchSequence(conservative))
            return [variants.Variant(chosen, kernel, True)]

        monkeypatch.setattr(
            variants.VariantChoice,
            "__init__",
            lambda self, offer, card: vars(self).update(order=offer.order, offered=offer.candidates, alternatives=[]),
        )
        monkeypatch.setattr(variants.VariantChoice, "variants", only)

    return choose


HALVES = {"dtype": "float16", "channels_last": True}
KINDS = {
    "direct patches": (Layer("", "avg", (2, 3, 21, 40), (3, 3), 2, 1, trains=True), "^patch"),
    "packed channels": (Layer("", "max", (2, 24, 11, 9), (3, 3), 1, 1, **HALVES), "^patch.*[48]\\)"),
    "packed rows": (Layer("", "max", (1, 3, 30, 48), (5, 5), 1, 1, dtype="bfloat16"), "then"),
    "max's gradient": (Layer("", "max", (2, 8, 13, 14), (3, 3), 2, 1, trains=True, **HALVES), "^tile"),
    "staged planes": (Layer("", "max", (3, 11, 7, 7), (3, 3), 1, 1, trains=True), "staged"),
    "three passes": (Layer("", "avg", (1, 2, 40, 45), (11, 11), 1, 5, count_padding=False), "then.*then"),
    "a volume": (Layer("", "argmax", (1, 2, 9, 20, 24), (3, 5, 5), 1, 1), "then"),
    "colours in rows": (Layer("", "avg", (1, 3, 20, 32), (5, 5), 1, 2, count_padding=False, channels_last=True), ""),
    "bins of many planes": (Layer("", "avg", (3, 3, 23, 17), (4, 5), trains=True), "^[48] planes"),
    "parts of many channels": (Layer("", "avg", (3, 16, 30, 20), (1, 1), trains=True, **HALVES), "2 planes and 8"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS)
def test_each_kind_of_candidate_gives_the_same_bits(name, force):
    layer, pattern = KINDS[name]
    for problem, inputs, expected in expectations(layer):
        force(pattern, seed=0)
        chosen = run_kernel(problem, inputs, "cuda-sim")[0]
        assert_same(chosen, expected, layer.kind == "avg")
        force("", seed=1, conservative=True)
        assert [a.tobytes() for a in run_kernel(problem, inputs, "cuda-sim")[0]] == [a.tobytes() for a in chosen]


def random_layer(random):
    rank, kind = int(random.choice([1, 2, 2, 3])), str(random.choice(["max", "argmax", "avg"]))
    kernel = random.choice([1, 2, 3, 3, 4, 5, 7, 9, 12, 17][: 10 if rank < 3 else 6], rank)
    dilation = random.choice([1, 1, 1, 2, 3], rank) if kind != "avg" else np.ones(rank, int)
    extra = random.integers(0, (300, 50, 14)[rank - 1], rank)
    sizes = -(-((kernel - 1) * dilation + 1 + extra) // (unit := random.choice([1, 2, 4, 8]))) * unit
    window = [
        tuple(v.tolist())
        for v in (kernel, random.choice([1, 1, 1, 2, 2, 3, 6], rank), random.integers(0, kernel // 2 + 1), dilation)
    ]
    return Layer(
        "",
        kind,
        (int(random.integers(1, 4)), int(random.choice([1, 3, 4, 6, 8, 16])), *sizes.tolist()),
        *(window if random.random() < 0.8 else [window[0] if random.random() < 0.7 else (1,) * rank]),
        ceil_mode=bool(random.integers(2)),
        count_padding=bool(random.integers(2)),
        dtype=str(random.choice(["float32", "float32", "float16", "bfloat16", "float64"])),
        channels_last=random.random() < 0.4,
        trains=kind != "argmax" and random.random() < 0.5,
    )


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(hypothesis.settings().max_examples))
def test_any_candidate_for_any_layer(seed, force):
    layer = random_layer(np.random.default_rng(seed))
    for problem, inputs, expected in expectations(layer):
        found = {}
        for any_size in (False, True):
            force("", seed, conservative=seed % 5 == 4)
            results, kernel = run_kernel(problem, inputs, "cuda-sim", any_size=any_size)
            assert_same(results, expected, layer.kind == "avg")
            bits = [result.tobytes() for result in results]
            assert found.setdefault(tuple(kernel.order), bits) == bits


def test_one_variant_serves_each_batch_and_fills_the_card():
    layer = Layer("", "max", (1, 1, 60, 80), (9, 9), 1, 4)
    details, used = compiler.generate(layer.problems()[0].spec, "cuda", "sm_90")[1], set()
    for planes in [*range(1, 600), 10**6]:
        for is_aligned in (False, True):
            ((number, blocks, *_),) = grids_of(details, [planes], is_aligned)[0]
            assert ("conservative" in details["labels"][number]) != is_aligned
        assert blocks >= 132 or planes * 60 * 80 < 100_000
        used.add(number)
    assert len(used) > 1


def test_the_architecture_changes_the_choice():
    spec = Layer("", "max", (1, 1, 480, 640), (9, 9), 1, 4).problems()[0].spec
    small, large = (
        grids_of(compiler.generate(spec, "cuda", card)[1], [1])[0][0].blocks for card in ("sm_75", "sm_120")
    )
    assert 40 <= small < large >= 170
