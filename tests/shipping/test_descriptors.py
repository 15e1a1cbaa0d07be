"""One kernel serves every size, and a kernel for one size gives the same bits."""

import hypothesis
import numpy as np
import pytest
from helpers import assert_same, parse, random_array

import graph_ops
from graph_ops.compiler import background
from graph_ops.runtime import kernels
from graph_ops.testing.interpreter import Interpreter


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(hypothesis.settings().max_examples))
def test_any_window_at_any_size(seed, target, monkeypatch):
    monkeypatch.setattr(kernels, "CALLS_BEFORE_SPECIALISING", 2)
    random, rank = np.random.default_rng(seed), 1 + seed % 3
    kernel = random.choice([1, 2, 3, 5, 9, 40, 150][: 9 - 2 * rank], rank)
    pads = np.tile(kernel // 2, 2) * random.integers(0, 2, 2 * rank)
    window = f"kernel_shape = {kernel.tolist()}, strides = {random.choice([1, 1, 2, 3, 7], rank).tolist()}, "
    window += 'auto_pad = "SAME_LOWER"' if seed % 4 == 3 else f"pads = {pads.tolist()}, ceil_mode = {seed // 4 % 2}"
    added = [0, 0, *random.integers(0, 3, rank).tolist()] * 2
    op = random.choice(["AveragePool", "MaxPool", "LpPool"])
    before = "a = Pad(x, p)" if seed % 5 == 0 else "a = Sin(x)"
    model = parse(f"""g (float[N, 2, {", ".join("DHW"[:rank])}] x) => (y)
        <int64[{len(added)}] p = {{{str(added)[1:-1]}}}> {{ {before}  y = {op}<{window}>(a) }}""")
    compiled, reference = graph_ops.compile_onnx(model, target), Interpreter(model)
    for number, sizes in enumerate([kernel + random.integers(0, 40, rank), kernel, *random.integers(0, 6, (6, rank))]):
        inputs = {"x": random_array((2, 2, *sizes))}
        try:
            result = compiled.run(inputs)
        except ValueError as error:
            assert "no window fits" in str(error)
            assert any((sizes < kernel) | (sizes == 0))
            continue
        assert_same(result, reference.run(inputs), 3)
        if number < 2:
            compiled.run(inputs)
            background.finish()
            assert compiled.run(inputs)[0].tobytes() == result[0].tobytes()
