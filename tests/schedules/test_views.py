"""Borders run on the fast rules, at any size, and read nothing outside their tensor."""

import numpy as np
import pytest
from helpers import run_kernel
from sanitiser import run_sanitised
from windows_by_numpy import assert_matches, rolled, values

from graph_ops.definitions.problems import problem_of
from graph_ops.frontends.arrays.arguments import ArrayArguments

CASES = [
    ((20, 72), "uint8", (3, 3), "mirror"),
    ((12, 40, 3), "float32", (4, 5, 1), "wrap"),
    ((6, 9, 16), "float16", (2, 3, 3), "constant"),
    ((3, 50), "float32", (1, 1200), "reflect"),
    ((40, 36), "int16", (17, 17), "nearest"),
]


def make(shape, dtype, sizes, mode):
    x = values(np.random.default_rng(0), shape, dtype)
    request = ArrayArguments(False, "mean", sizes, None, mode, cval=2).request([x])
    return problem_of(request, [shape], [dtype]), x, rolled(x, "mean", sizes, mode, 2)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_specialised_and_run_time_sizes_agree_on_the_fast_rules(case, target):
    problem, x, expected = make(*case)
    ((fixed,), kernel), ((free,), other) = (run_kernel(problem, [x], target, any_size=flag) for flag in (False, True))
    assert_matches(fixed, expected)
    assert "general" not in (*kernel.rules, *other.rules)
    assert fixed.tobytes() == free.tobytes()


@pytest.mark.parametrize("case", CASES[1:3])
def test_the_general_rule(case):
    problem, x, expected = make(*case)
    assert_matches(run_kernel(problem, [x], "cpu", "general")[0][0], expected)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES[:3])
def test_under_address_sanitizer(case, tmp_path):
    problem, x, _ = make(*case)
    result = run_sanitised(problem, [x, x], case[1] == "float32", tmp_path)
    assert result.returncode == 0, result.stderr
