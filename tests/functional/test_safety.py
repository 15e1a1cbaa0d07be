"""No call reaches memory that was not checked, traps, or passes only because a like call came before."""

import numpy as np
import pytest
import torch
from helpers import assert_same, random_array

import graph_ops

POOLS = {
    "max": lambda x: graph_ops.max_pool2d(x, 2),
    "avg": lambda x: graph_ops.avg_pool2d(x, 2),
    "lp": lambda x: graph_ops.lp_pool2d(x, 2, 2),
    "unpool": lambda x: graph_ops.max_unpool2d(x, torch.arange(16).view(4, 4).expand(x.shape), 2),
}


@pytest.mark.parametrize("name", POOLS)
def test_autograds_zeros_have_no_memory(name):
    x = torch.rand(2, 3, 4, 4, requires_grad=True)
    POOLS[name](x).sgn().sum().backward()
    assert not x.grad.any()
    assert not POOLS[name](torch._efficientzerotensor(x.shape)).any()


@pytest.mark.parametrize("name", ["max", "lp"])
@pytest.mark.parametrize(
    "unpack", [torch.Tensor.half, lambda t: t[:1], lambda t: t.to("meta")], ids=["type", "shape", "device"]
)
def test_hooks_that_hand_back_other_tensors(name, unpack):
    x = torch.rand(2, 3, 4, 4, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, unpack):
        y = POOLS[name](x)
    with pytest.raises((ValueError, RuntimeError)):
        y.sum().backward()


@pytest.mark.parametrize("kept", [0, 16])
def test_storage_that_was_freed(kept):
    freed, whole = torch.rand(2, 3, 4, 4), torch.rand(2, 3, 4, 4)
    freed.untyped_storage().resize_(kept)
    for call in (*POOLS.values(), lambda out: graph_ops.max_pool2d(whole, 1, out=out)):
        try:
            call(freed)
        except graph_ops.GraphOpsError as error:  # not pytest.raises, whose report would print the tensor
            assert "no memory" in str(error)
        else:
            pytest.fail("accepted", pytrace=False)


def test_out_that_maps_the_inputs_file(tmp_path):
    random_array((2, 1, 64)).tofile(tmp_path / "data")
    (tmp_path / "link").hardlink_to(tmp_path / "data")
    x, again = (np.memmap(tmp_path / name, np.float32, shape=(2, 1, 64)) for name in ("data", "link"))
    with pytest.raises(ValueError, match="overlaps"):
        graph_ops.max_pool1d(x[1:], 3, 1, 1, out=again[1:])
    graph_ops.max_pool1d(x[1:], 1, out=again[:1])
    assert_same(np.array(x[0]), np.array(x[1]), looseness=0)


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_out_beside_the_input_in_one_array(convert):
    both = convert(random_array((2, 6, 8)))
    graph_ops.max_pool1d(both[:, :3], 1, out=both[:, 3:])
    assert (both[:, :3] == both[:, 3:]).all()
    with pytest.raises(ValueError, match="overlaps"):
        graph_ops.max_pool1d(both[:, :3], 1, out=both[:, 2:5])


class Quotient(graph_ops.Reducer):
    """The sum, over the number of values above 0."""

    commutative, dtypes = True, ("int8", "int32", "int64", "uint32")

    def identity(self, dtype):
        return 0, 0

    def map(self, x):
        return x, graph_ops.scalar.where(x > 0, 1, 0)

    def combine(self, earlier, later):
        return earlier[0] + later[0], earlier[1] + later[1]

    def finish(self, state, count):
        return state[0] // state[1] + state[0] % state[1]


@pytest.mark.parametrize("dtype", Quotient.dtypes)
def test_integer_division_by_zero_gives_zero(dtype, target):
    x = np.stack([np.full((5, 5), 3), np.zeros((5, 5))]).astype(dtype)
    assert graph_ops.pool(x, Quotient(), (5, 5), target=target).ravel().tolist() == [3, 0]


def test_the_least_integer_over_minus_one_wraps(target):
    x = np.int64([[-(2**63)]])
    assert graph_ops.avg_pool1d(x, 1, divisor_override=-1, target=target) == x


def test_a_volume_that_overflows_int64():
    x = np.full((1, 1, 2, 2, 2), 5, np.int64)
    with pytest.raises(ValueError, match=f"kernel_size has the volume {2**66}"):
        graph_ops.avg_pool3d(x, 2**22, 1, "same")
    assert_same(graph_ops.avg_pool3d(x, 2**22, 1, "same", count_include_pad=False), x)


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("name", ["kernel_size", "stride", "padding", "dilation", "divisor_override"])
def test_a_warm_call_checks_as_a_cold_one_does(name, convert):
    x = convert(random_array((1, 1, 4, 4)))
    for form in (lambda n: n, lambda n: (n, n), lambda n: np.array([n, n]))[: 1 if name[:3] == "div" else 3]:
        graph_ops.avg_pool2d(x, **{"kernel_size": 2, name: form(1)})
        for lookalike in (1.0, True):
            with pytest.raises(TypeError, match=name):
                graph_ops.avg_pool2d(x, **{"kernel_size": 2, name: form(lookalike)})
