"""A user's reducer computes what its own methods compute on Python's numbers."""

import dataclasses
import functools
import math
import operator

import dask
import dask.array as da
import numpy as np
import pytest
import torch
from helpers import assert_same, random_array, seeds
from user_reducers import GeM, Range, Sums

import graph_ops
from graph_ops import scalar
from graph_ops.definitions.dtypes import ALL, INTEGERS


def reducer(base=Sums, **members):
    """An instance of a new subclass. Functions among the `members` become methods that take no `self`."""
    members = {name: staticmethod(value) if callable(value) else value for name, value in members.items()}
    return type("Custom", (base,), {"dtypes": ALL} | members)()


@pytest.mark.parametrize(
    ("how", "x", "dtype", "expected"),
    [
        (reducer(finish=operator.truediv), np.uint8([200, 200]), None, 200),
        (reducer(), np.uint8([200, 200]), "int64", 400),
        (reducer(Range), np.int8([-100, 100]), "int16", 200),
        (reducer(map=lambda x: x / 255), np.uint8([200, 200]), "float32", 400 / 255),
        (reducer(map=lambda x: x * x), np.int16([-30_000, 30_000]), "int64", 1_800_000_000),
        (reducer(map=lambda x: -x), np.uint8([200, 1]), "int16", -201),
        (reducer(map=lambda x: x // 2 + x % 3), np.int8([-7, -1]), None, -1),
        (reducer(map=lambda x: x // 2 + x % 3), np.float32([-7.5, -1]), None, -1.5),
        (reducer(), np.array([True, True]), "uint8", 2),
    ],
)
@pytest.mark.by_turns("target")
def test_integers_do_not_wrap_and_division_is_pythons(how, x, dtype, expected, target):
    result = graph_ops.coarsen(x, how, 2, dtype=dtype, target=target)
    assert (result.item(), result.dtype) == (pytest.approx(expected, 1e-6), dtype or x.dtype)


def test_a_result_that_does_not_fit_is_an_error(target):
    with pytest.raises(ValueError, match="does not fit dtype uint8"):
        graph_ops.pool(np.uint8([[200, 200]]), reducer(), [2], target=target)
    with pytest.raises(ValueError, match="more than 64 bits"):
        graph_ops.coarsen(np.int64([2**62] * 4), reducer(finish=operator.floordiv), 4, target=target)


def random_expression(random, depth):
    if not depth:
        return "x" if random.random() < 0.7 else str(random.integers(-9, 300))
    a, b = (random_expression(random, depth - 1) for _ in range(2))
    divisor = random.choice([-7, 3, 100])
    forms = "({} + {})", "({} - {})", "({} * {})", "({} ^ {})", "abs({} - {})", f"(({{}} - {{}}) // {divisor})"
    return random.choice([*forms, f"(({{}} + {{}}) % {divisor})", "(({} - {}) >> 2)"]).format(a, b)


@pytest.mark.parametrize("seed", seeds(6))
@pytest.mark.by_turns("target")
def test_random_integer_arithmetic_against_python(seed, target):
    random = np.random.default_rng(seed)
    element, dtype = eval(f"lambda x: x - {random_expression(random, 2)}"), INTEGERS[(0, 4, 1, 5, 2, 6)[seed % 6]]
    x = random.integers(max(np.iinfo(dtype).min, -20_000), min(np.iinfo(dtype).max, 20_000), 120, dtype, endpoint=True)
    expected = [sum(map(element, block)) for block in x.reshape(-1, 3).tolist()]
    assert graph_ops.coarsen(x, reducer(map=element), 3, dtype="int64", target=target).tolist() == expected


def hypotenuse(a, b):
    return scalar.sqrt(a * a + b * b)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"combine": operator.mul}, r"identity is not one: the elements \[1.0, 1.0\] give 1.0, and .* 0.0"),
        ({"combine": hypotenuse, "idempotent": True}, r"declared idempotent, but \[1.0, 2.0\] gives 2.23"),
        ({"combine": lambda a, b: scalar.where(b == 0, a, b), "commutative": True}, "declared commutative, but"),
        ({"combine": lambda a, b: a + b + a * a * b * b}, "not associative"),
    ],
)
def test_a_false_law_is_refused_with_a_counterexample(members, message):
    with pytest.raises(ValueError, match=f"reducer Custom: .*{message}"):
        graph_ops.rolling(np.float32([1, 2, 3, 4]), reducer(**members), 3)


def test_a_hypotenuse_that_declares_nothing_false():
    result = graph_ops.rolling(np.ones((41, 41), "f4"), reducer(combine=hypotenuse, commutative=True), 21)
    assert result[20, 20] == pytest.approx(21, 1e-5)


@dataclasses.dataclass
class Mode:
    level: int


def test_nothing_that_a_reducer_reads_goes_stale():
    def function():
        pass

    function.gain, polynomial, mode, holder = 0.0, np.poly1d([1.0, 0.0]), Mode(0), Mode(0)
    level_of, items = operator.attrgetter("level"), {"last": [0]}

    def element(x):
        flags = hasattr(function, "flag") + (mode == Mode(1)) + level_of(holder) + max(items["last"])
        return x * function.gain + float(polynomial(0)) + flags

    changes = (
        lambda: None,
        lambda: setattr(function, "gain", 1.0),
        lambda: polynomial.coeffs.fill(1),
        lambda: setattr(function, "flag", None),
        lambda: setattr(mode, "level", 1),
        lambda: setattr(holder, "level", 1),
        lambda: items["last"].append(1),
    )
    how, x = reducer(map=element), np.ones((1, 1), "f4")
    for expected, change in enumerate(changes):
        change()
        for given in (x, x, torch.from_numpy(x)):
            assert graph_ops.pool(given, how, [1]).item() == expected


class Shifted(Sums):
    def __init__(self, shift):
        self.shift = shift

    def finish(self, state, count):
        return state + self.shift


def test_dask_results_that_differ_in_a_parameters_last_digit():
    x, shifts = da.zeros(4), (1e9 + 1, 1e9 + 3)
    lazy = [graph_ops.coarsen(x, Shifted(torch.tensor(shift, dtype=torch.float64)), 4) for shift in shifts]
    assert [result.item() for result in dask.compute(*lazy)] == list(shifts)


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_a_parameter_must_lie_along_the_channels(convert):
    x, shift = convert(np.zeros((1, 3, 3, 3), "f4")), torch.arange(3.0)
    for shape in ((3,), (3, 1, 1), (1, 3, 1, 1)):
        assert graph_ops.pool(x, Shifted(shift.view(shape)), 3).ravel().tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match=r"has shape \(1, 1, 1, 3\)"):
        graph_ops.pool(x, Shifted(shift.view(1, 1, 1, 3)), 1)
    last = graph_ops.pool(x, Shifted(shift.view(1, 1, 1, 3)), 3, channels_last=True)
    assert last.ravel().tolist() == [0, 1, 2]


def test_a_state_that_is_a_tuple_of_one():
    members = {"identity": lambda dtype: (0,), "map": lambda x: (x,), "finish": lambda state, count: state[0]}
    how = reducer(combine=lambda a, b: (a[0] + b[0],), **members)
    assert graph_ops.pool(np.float32([[1, 2]]), how, [2]).item() == 3


class RawExponent(GeM):
    def __init__(self, raw):
        self.raw, self.eps = raw, 1e-6

    p = property(lambda self: self.raw.exp())


@pytest.mark.slow
def test_torch_calls_on_a_parameter_under_torch_compile():
    raw, x = torch.ones(1, requires_grad=True), torch.rand(2, 3, 4, 4)
    compiled = torch.compile(
        functools.partial(graph_ops.pool, reducer=RawExponent(raw), kernel_size=4), backend="aot_eager"
    )
    for value in (1.0, 0.5):
        raw.data.fill_(value)
        ours, theirs = compiled(x), (x ** raw.exp()).mean((2, 3), keepdim=True) ** (1 / raw.exp())
        torch.testing.assert_close(ours, theirs)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), raw) for y in (ours, theirs)), atol=1e-4, rtol=1e-4)


def test_multiplying_by_zero_keeps_nan():
    x = np.float32([math.nan, 1, 2, 3])
    assert_same(graph_ops.coarsen(x, reducer(map=lambda x: x * 0), 2), np.float32([math.nan, 0]))


def test_messages_say_what_to_do():
    with pytest.raises(ValueError, match=r"numpy.log cannot see a traced value; use the functions of graph_ops.scalar"):
        graph_ops.pool(random_array((1, 2)), reducer(map=lambda x: np.log(x)), [2])
    with pytest.raises(TypeError, match="add 'uint8' to the class's `dtypes`"):
        graph_ops.pool(np.uint8([[1, 2]]), Sums(), [2])
