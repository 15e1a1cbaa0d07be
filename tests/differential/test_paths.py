"""Every path must give a drawn call's one right answer. GRAPH_OPS_TEST_EXAMPLES sets how many calls are drawn."""

import itertools

import containers
import draws
import ml_dtypes
import numpy as np
import paths
import pytest
import reference
import torch
import torchvision
from boxes import drawn_boxes, with_gradient
from helpers import CUDA_TARGET, seeds

import graph_ops
from graph_ops import memo

_ROUNDING = {"float16": 1e-3, "bfloat16": 8e-3, "float32": 2e-5, "float64": 1e-12}


def check_values(call, actual, exact, sizes):
    is_missing, values, fill = np.equal(exact, None), np.ma.getdata(actual), call.options.get("fill", np.nan)
    assert (values.shape, values.dtype.name) == (exact.shape, call.result_dtype)
    if call.container in ("masked", "polars", "arrow") and "fill" not in call.options:
        np.testing.assert_array_equal(np.ma.getmaskarray(actual), is_missing)
        values, exact, sizes = values[~is_missing], exact[~is_missing], sizes[~is_missing]
    if call.result_dtype not in draws.FLOATS:
        is_exact = call.weights is None and call.options.get("method") != "linear"
        for value, wanted, size in zip(values.ravel().tolist(), exact.flat, sizes.flat, strict=True):
            if wanted is None:  # `pool` has no `fill`, and a window that is all padding is checked with the layers
                assert value == fill or call.function == "pool"
            else:
                assert value == round(wanted) if is_exact else abs(value - round(wanted)) <= 1 + size * 2.0**-50
        return
    wanted, limits = reference.as_floats(exact, fill), ml_dtypes.finfo(values.dtype)
    allowed = _ROUNDING[values.dtype.name] * (abs(wanted) + reference.as_floats(sizes)) + float(limits.smallest_normal)
    values = values.astype(np.float64).astype(np.longdouble)
    with np.errstate(all="ignore"):
        overflows = (abs(wanted) + allowed >= float(limits.max)) & (values == wanted * np.inf)
        is_close = (abs(values - wanted) <= allowed) & np.isfinite(wanted)
    is_right = is_close | overflows | (values == wanted) | (np.isnan(values) & np.isnan(wanted))
    is_right |= np.equal(exact, None) & (call.function == "pool")
    assert is_right.all(), f"at {np.argwhere(~is_right)[0]}: {values[~is_right][:4]}, not {wanted[~is_right][:4]}"


def slopes_by_differences(call, exact):
    """A weight for each result, a direction for each input, and each weighted result's slope in that direction."""
    generator, step = np.random.default_rng(call.seed), np.longdouble(2) ** -30
    directions = [generator.standard_normal(array.shape) for array in call.arrays]
    ahead, behind = (
        reference.as_floats(
            reference.expected(call, [x + side * step * v for x, v in zip(call.arrays, directions, strict=True)])[0]
        )
        for side in (1, -1)
    )
    values, slopes = reference.as_floats(exact), (ahead - behind) / (2 * step)
    # A loss leaves out what is undefined, and a deviation or a correlation has a corner where its taps are equal.
    is_used = np.isfinite(slopes) & np.isfinite(values) & ((values != 0) | (call.how != "std"))
    weights = np.where(is_used, generator.standard_normal(exact.shape), 0)
    return weights, directions, np.where(is_used, weights * slopes, 0)


def check_gradient(result, inputs, weights, directions, terms):
    import torch

    gradients = torch.autograd.grad(result, inputs, torch.from_numpy(weights).to(result.dtype))
    products = np.concatenate([(g.numpy() * v).ravel() for g, v in zip(gradients, directions, strict=True)])
    assert abs(products.sum() - terms.sum()) <= 1e-4 * (abs(products).sum() + abs(terms).sum()) + 1e-4


def check_every_path(call, record):
    extreme, usual = draws.at_the_ends_of_the_range(call), reference.expected(call, call.arrays)
    slopes = slopes_by_differences(call, usual[0]) if call.has_gradient else None
    for path in paths.PATHS if call.axis is None else paths.OF_DATA_DEFINED_WINDOWS:
        is_extreme = path is paths.full_range or (path in paths.ON_CUDA and extreme and call.seed % 3 == 0)
        is_extreme = is_extreme or (path is paths.in_a_group and extreme and call.seed % 3 == 1)
        if (is_extreme and not extreme) or (path in paths.FUSED and not containers.can_be_fused(call)):
            continue
        with pytest.MonkeyPatch.context() as patch:
            memo.forget()
            if call.counts_as_large:
                paths.as_if_large(patch)
            taken = path(patch, call.seed)
            try:
                arrays, target = (
                    extreme if is_extreme else call.arrays,
                    CUDA_TARGET if path in paths.ON_CUDA else "cpu",
                )
                result, inputs = containers.made(call, arrays, target, path in paths.FUSED)
                wanted = reference.expected(call, extreme) if is_extreme else usual
                check_values(call, containers.unwrapped(call, result), *wanted)
                if slopes:
                    check_gradient(result, inputs, *slopes)
            except Exception as error:
                error.add_note(f"on the path {path.__name__}, for {' '.join(repr(call).split())}")
                raise
            finally:
                memo.forget()
        if taken:
            record("path", path.__name__)


@pytest.mark.parametrize("first", seeds(40)[::5])
def test_drawn_calls(first, record_property):
    for seed in range(first, first + 5):
        check_every_path(draws.drawn(seed), record_property)


@pytest.mark.parametrize("first", seeds(60)[::5])
def test_drawn_windows_that_the_data_defines(first, record_property):
    for seed in range(first, first + 5):
        check_every_path(draws.drawn(seed, is_ragged=True), record_property)


@pytest.mark.parametrize("seed", seeds(4))
def test_drawn_boxes(seed):
    """Each path gives torchvision's values and gradients. A size that recurs keeps its bits."""
    arguments, found = drawn_boxes(seed), {}
    expected = with_gradient(torchvision.ops.roi_align, *arguments)
    for path in (paths.fixed_size, paths.run_time_size, paths.specialised, paths.simulator):
        with pytest.MonkeyPatch.context() as patch:
            memo.forget()
            path(patch, seed)
            target = "cuda-sim" if path is paths.simulator else "cpu"
            for _ in range(3):
                found[path] = with_gradient(graph_ops.roi_align, *arguments, target=target)
        torch.testing.assert_close(found[path], expected, atol=2e-4, rtol=1e-4)
    torch.testing.assert_close(found[paths.specialised], found[paths.run_time_size], atol=0, rtol=0)
    memo.forget()


def _first(condition, **fixed):
    return next(call for call in (draws.drawn(seed, **fixed) for seed in range(10_000)) if condition(call))


def _has_a_border_that_repeats(call):
    options = call.options
    is_plain = "size" in options and set(options["step"]) == {1} and not any(options["origin"])
    is_plain = is_plain and not {"skipna", "where"} & set(options) and min(call.shape) > 8 and min(options["size"]) > 2
    return is_plain and set(options["mode"]) == {"reflect"} and options["align"] == "center"


def test_an_extreme_whose_border_becomes_padding(record_property):
    """It does so in a kernel for one size, but perhaps not in one that counts its taps."""
    fixed = {"how": "max", "function": "rolling", "container": "numpy"}
    check_every_path(
        _first(lambda c: _has_a_border_that_repeats(c) and c.options.get("min_count") == 2, **fixed), record_property
    )


def test_a_view_whose_unpooled_axes_lie_apart(record_property):
    """Chance decides which axes the pieces cut, so it takes a few calls."""
    fixed = {"how": "mean", "function": "rolling", "container": "numpy", "layout": "reversed"}
    calls = (draws.drawn(seed, **fixed) for seed in range(10_000))
    apart = (c for c in calls if c.options["axes"] == (0,) and len(c.shape) > 2 < min(c.shape) and c.counts_as_large)
    for call in itertools.islice(apart, 4):
        check_every_path(call, record_property)


def test_every_path_is_taken():
    def is_plain(call):
        return (
            "size" in call.options
            and set(call.options["step"]) == {1}
            and max(call.options["size"]) > 2
            and not call.has_out
        )

    taken = []
    fixed = {"how": "std", "function": "rolling", "container": "numpy"}
    call = _first(lambda call: draws.at_the_ends_of_the_range(call) and min(call.shape) > 8 and is_plain(call), **fixed)
    check_every_path(call, lambda _, name: taken.append(name))
    mean = _first(lambda call: min(call.shape) > 8 and is_plain(call), **fixed | {"how": "mean"})
    check_every_path(mean, lambda _, name: taken.append(name))  # a variance joins no group on a GPU
    assert set(taken) == {path.__name__ for path in paths.PATHS}
