import pytest
import torch
from helpers import random_array
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional
from torch.testing import assert_close

import graph_ops
from graph_ops.testing import strategies


def tensor(*shape, dtype="float64"):
    return torch.from_numpy(random_array(shape, dtype)).requires_grad_()


def check_with_gradient(name, x, *arguments, target="cpu"):
    ours = getattr(graph_ops, name)(x.to("cuda" if target == "cuda" else "cpu"), *arguments, target=target).cpu()
    theirs = (
        -getattr(functional, name.replace("min", "max"))(-x, *arguments)
        if "min" in name
        else getattr(functional, name)(x, *arguments)
    )
    assert_close(ours, theirs)
    gradient = torch.from_numpy(random_array(ours.shape, seed=1)).to(x.dtype)
    assert_close(*(torch.autograd.grad(y, x, gradient)[0] for y in (ours, theirs)))


@pytest.mark.parametrize("kind", ["max", "min", "avg", "lp", "adaptive_avg", "adaptive_max"])
@pytest.mark.parametrize("rank", [1, 2, 3])
@settings(max_examples=max(settings().max_examples // 3, 2))
@given(flags=st.tuples(st.booleans(), st.booleans()), data=st.data())
def test_values_and_gradients_match_pytorch(target, kind, rank, flags, data):
    window = data.draw(strategies.windows(rank, (9, 6, 3)[rank - 1], max_dilation=2))
    shape = data.draw(strategies.shapes(window | {"pads": [0] * 2 * rank}, 12 // rank))
    kernel, stride, padding = window["kernel_shape"], window["strides"], [pad // 2 for pad in window["pads"][:rank]]
    x = torch.from_numpy(data.draw(strategies.tensors(shape)))  # with many ties
    arguments = {
        "avg": (kernel, stride, padding, *flags),
        "lp": (2 + flags[1], kernel if rank > 1 else kernel[0], stride, flags[0]),
        **dict.fromkeys(["max", "min"], (kernel, stride, padding, window["dilations"], flags[0])),
    }.get(kind, ([size + 1 for size in kernel],))
    x = x.abs() + 0.5 if kind == "lp" else x
    check_with_gradient(f"{kind}_pool{rank}d", x.requires_grad_(), *arguments, target=target)


def test_lp_gradient_where_a_window_is_zero(target):
    check_with_gradient("lp_pool1d", torch.tensor([[0.0, 0.0, 0.0, -2.0]], requires_grad=True), 2, 2, target=target)
    x = tensor(1, 6)  # older versions of PyTorch have no infinite norm
    torch.testing.assert_close(
        *(
            (y, *torch.autograd.grad(y, x, y))
            for y in (graph_ops.lp_pool1d(x, torch.inf, 2, target=target), functional.max_pool1d(x.abs(), 2))
        )
    )


FUNCTIONS = {
    "max": lambda x, **t: graph_ops.max_pool2d(x, 3, 2, [(2, 0), (1, 2)], **t),
    "average": lambda x, **t: graph_ops.avg_pool2d(x, 3, 2, "same", count_include_pad=False, dilation=(2, 3), **t),
    "adaptive": lambda x, **t: graph_ops.adaptive_avg_pool2d(x, (3, 7), **t),
    "lp": lambda x, **t: graph_ops.lp_pool2d(x, 2, 2, ceil_mode=True, **t),
    "unpool": lambda x, **t: graph_ops.max_unpool2d(
        *graph_ops.max_pool2d(x, 2, return_indices=True, **t), 2, output_size=(4, 5), **t
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradcheck_and_second_derivatives(name, target):
    def function(x):
        return FUNCTIONS[name](x, target=target) ** 2

    x = tensor(1, 2, 4, 5)
    checks = {"fast_mode": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(function, x, check_forward_ad=True, **checks)
    assert torch.autograd.gradgradcheck(function, x, check_fwd_over_rev=True, **checks)


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "dynamic"), [("inductor", False), ("aot_eager", True)])
def test_torch_compile_with_one_graph(backend, dynamic):
    def network(x):
        return torch.stack([function(x).sum() for function in FUNCTIONS.values()]).sum()

    x = tensor(2, 2, 4, 5)
    compiled, eager = torch.compile(network, fullgraph=True, backend=backend, dynamic=dynamic)(x), network(x)
    assert_close(compiled, eager)
    assert_close(*(torch.autograd.grad(y, x) for y in (compiled, eager)))


def test_channels_last_goes_in_and_out_with_no_copy(fresh_kernels, monkeypatch):
    from graph_ops.frontends.pytorch.tensors import TorchMemory
    from graph_ops.runtime.cpu import CpuKernel

    def noting(kernel, *given):
        launch = prepare(kernel, *given)
        return lambda addresses, threads: launches.append(([*addresses], threads)) or launch(launches[-1][0], threads)

    launches, prepare = [], CpuKernel.prepare
    monkeypatch.setattr(CpuKernel, "prepare", noting)
    monkeypatch.setattr(TorchMemory, "openmp_threads", lambda self: 7)
    x = tensor(2, 5, 160, 160, dtype="float32").detach().contiguous(memory_format=torch.channels_last)
    ours, theirs = (library.max_pool2d(x, 2, return_indices=True) for library in (graph_ops, functional))
    assert_close(ours, theirs, check_stride=True)
    assert launches == [([x.data_ptr(), ours[0].data_ptr(), ours[1].data_ptr()], 7)]
    check_with_gradient("avg_pool2d", x.requires_grad_(), 3, 2)
    check_with_gradient("max_pool2d", x, 3, 2)


def test_views_unbatched_input_halves_and_out():
    x = tensor(3, 12, 8, dtype="float32")
    check_with_gradient("max_pool2d", x[:, ::2].transpose(1, 2), 2)
    check_with_gradient("max_pool2d", x.to(torch.bfloat16), 2)
    out = torch.empty(4, 6, 3).permute(2, 1, 0)
    assert graph_ops.max_pool2d(x.detach(), 2, out=out) is out
    assert_close(out, functional.max_pool2d(x.detach(), 2))
    with pytest.raises(ValueError, match="requires grad"):
        graph_ops.max_pool2d(x, 2, out=out)
    with pytest.raises(ValueError, match="overlaps"):
        graph_ops.max_pool2d(out, 1, out=out)
    assert graph_ops.avg_pool2d(torch.empty(1, 2, 9, 9, device="meta"), 2).shape == (1, 2, 4, 4)


@pytest.mark.parametrize(
    "name", ["max_pool2d", "max_pool3d", "avg_pool2d", "avg_pool3d", "adaptive_avg_pool3d", "adaptive_max_pool3d"]
)
def test_autocast_gives_pytorchs_types(name):
    x = torch.ones(1, 2, 2, 2, dtype=torch.bfloat16)
    with torch.autocast("cpu"):
        assert_close(getattr(graph_ops, name)(x, 2), getattr(functional, name)(x, 2))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_data_loader_workers():
    def pooled(batch):
        torch.set_num_threads(2)
        return graph_ops.max_pool2d(batch[0], 2)

    x = tensor(16, 128, 128, dtype="float32").detach()
    expected = graph_ops.max_pool2d(x, 2)
    loader = torch.utils.data.DataLoader(
        [x] * 4, collate_fn=pooled, num_workers=2, multiprocessing_context="fork", timeout=120
    )
    assert_close(list(loader), [expected] * 4)


@pytest.mark.slow
def test_the_eager_short_cut_and_the_operators_agree(monkeypatch):
    def results():
        x = tensor(2, 3, 4, 5).detach().contiguous(memory_format=torch.channels_last).requires_grad_()
        outputs = [function(x) for function in FUNCTIONS.values()]
        return outputs, [torch.autograd.grad(y.square().sum(), x) for y in outputs]

    eager = results()
    for module in ("autograd", "functions"):
        monkeypatch.setattr(f"graph_ops.frontends.pytorch.{module}.are_ordinary", lambda x: False)
    assert_close(results(), eager, rtol=0, atol=0, check_stride=True)


def test_second_derivatives_of_channels_last_tensors():
    x = tensor(1, 2, 4, 5).detach().contiguous(memory_format=torch.channels_last).requires_grad_()
    assert torch.autograd.gradgradcheck(lambda x: FUNCTIONS["max"](x) ** 2, x, fast_mode=True)


@pytest.mark.parametrize("arguments", [(3, 2, 1, True, False), (13, 2, 6), (2, 5)])
def test_strided_average_gradients_on_a_large_plane(target, arguments):
    check_with_gradient("avg_pool2d", tensor(1, 2, 230, 301), *arguments, target=target)


@pytest.mark.parametrize(("length", "saved_as"), [(65535, torch.uint16), (65536, torch.int32)])
def test_a_maximum_saves_narrow_offsets_up_to_the_last_that_they_hold(length, saved_as):
    """The last window holds only padding."""
    x = torch.arange(length, dtype=torch.float64)[None].requires_grad_()
    y = graph_ops.max_pool1d(x, 2, 1, [(0, 2)])
    assert [tensor.dtype for tensor in y.grad_fn.saved_tensors] == [saved_as]
    for twice in (False, True):
        (gradient,) = torch.autograd.grad(y, x, torch.ones_like(y), retain_graph=True, create_graph=twice)
        assert gradient[0].tolist() == [0, *[1] * (length - 2), 2]
