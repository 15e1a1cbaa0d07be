"""Each elementwise function has its library's values and types when it is fused."""

import warnings

import numpy as np
import pytest
import torch
from helpers import assert_same

from graph_ops import fuse
from graph_ops.definitions.terms.elementwise import FUNCTIONS

FLOAT_VALUES = [0, -0.0, 0.3, -0.3, 0.5, 1, -1, 1.5, 2.5, -2.5, 7, -40, 1000, np.inf, -np.inf, np.nan]
TORCH_NAMES = (
    "add sub mul div remainder fmod floor_divide maximum minimum fmax fmin atan2 hypot copysign lt le eq ne "
    "logical_and logical_xor bitwise_and bitwise_or bitwise_xor"
)
TORCH_UNARY = "neg abs sign sqrt rsqrt exp expm1 log log1p log2 sin cos tanh sigmoid erf floor ceil round trunc relu"


def operands(dtype):
    if "float" in dtype:
        values = np.array(FLOAT_VALUES, dtype)
    else:
        ends = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        values = np.append(np.array([0, 1, 2, 3, 7, 100, -1, -2, -7]).astype(dtype), np.array(ends, dtype))
    return [each.ravel() for each in np.meshgrid(values, values)]


def check(functions, arrays, target):
    """All that the library itself accepts are fused together, so that one kernel is built."""
    expected = {}
    with warnings.catch_warnings(action="ignore"):
        for name, function in functions.items():
            try:
                expected[name] = function(*arrays)
            except (TypeError, ValueError, RuntimeError):
                continue
    assert len(expected) > len(functions) / 3
    found = fuse(lambda *given: {name: functions[name](*given) for name in expected}, target)(*arrays)
    for name, wanted in expected.items():
        try:
            assert_same(np.asarray(found[name]), np.asarray(wanted), 2)
        except AssertionError as error:
            error.add_note(name)
            raise


@pytest.mark.by_turns("target")
@pytest.mark.parametrize(
    "dtypes",
    ["float32 float32", "float64 int16", "float16 uint8", "uint8 uint8", "int8 int32", "int64 int64", "bool bool"],
)
def test_numpy(dtypes, target, allow_other_bits_on_arm):
    if dtypes.startswith(("float32", "float64")):
        allow_other_bits_on_arm()
    first, second = dtypes.split()
    x, y = operands(first)[0], operands(second)[1]
    ufuncs = {name: getattr(np, name) for name in FUNCTIONS if isinstance(getattr(np, name, None), np.ufunc)}
    functions = {name: lambda *given, ufunc=ufunc: ufunc(*given[: ufunc.nin]) for name, ufunc in ufuncs.items()}
    functions |= {"power": lambda x, y: x**3, "weak": lambda x, y: x * 3 + 0.5, "clip": lambda x, y: np.clip(x, 1, y)}
    functions |= {"where": lambda x, y: np.where(x, y, 2), "far": lambda x, y: x < 300}
    if "float" not in first:  # NumPy's result for an integer 0 is left to the processor
        del functions["reciprocal"]
    check(functions, [x, np.resize(y, x.shape)], target)


@pytest.mark.parametrize("dtypes", ["float32 float64", "float16 int64", "uint8 int16", "int32 bool"])
def test_pytorch(dtypes):
    x, y = (torch.from_numpy(operands(dtype)[number]) for number, dtype in enumerate(dtypes.split()))
    y = torch.from_numpy(np.resize(y[y != 0].numpy(), x.shape))
    functions = {name: getattr(torch, name) for name in TORCH_NAMES.split()}
    functions |= {name: lambda x, y, name=name: getattr(x, name)() for name in TORCH_UNARY.split()}
    functions |= {"weak": lambda x, y: x * 3 + 0.5, "scalar": lambda x, y: x + torch.tensor(2.0, dtype=torch.float64)}
    check(functions | {"clamp": lambda x, y: x.clamp(1, 5.5), "where": lambda x, y: x.where(x > y, y)}, [x, y], "cpu")
