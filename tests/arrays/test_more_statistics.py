"""Ends, products, shapes, ranks and spreads beside pandas; lists of statistics; whole windows; and `center`."""

import numpy as np
import pandas
import pytest
import torch
import xarray
from helpers import assert_same, random_array
from numpy.testing import assert_allclose
from scipy import ndimage

import graph_ops
from graph_ops import rolling, scalar

SERIES = pandas.Series(np.random.default_rng(0).random(300).round(1)).mask(lambda s: s.index.isin([5, 50, 51]))
BY_PANDAS = {
    **{name: lambda windows, name=name: getattr(windows, name)() for name in ("first", "last", "skew", "kurt", "rank")},
    "prod": lambda windows: windows.apply(np.nanprod, raw=True),
    "mad": lambda windows: windows.apply(lambda taps: np.nanmedian(abs(taps - np.nanmedian(taps))), raw=True),
}


@pytest.mark.parametrize("how", BY_PANDAS)
def test_statistics(how, target):
    offset = 1e6 * (how in ("skew", "kurt"))  # pandas itself would lose most digits there
    result = rolling(SERIES + offset, how, 7, align="trailing", skipna=True, target=target)
    pandas.testing.assert_series_equal(result, BY_PANDAS[how](SERIES.rolling(7, 1)), atol=1e-7)


def test_a_product_is_right_if_it_fits_and_an_integer_one_never_wraps():
    assert_allclose(graph_ops.coarsen(np.array([1e300, 1e300, 1e-300, 1e-299]), "prod", 4), [10])
    with pytest.raises(ValueError, match="does not fit"):
        graph_ops.coarsen(np.full(4, 2**20), "prod", 4)


def test_a_list_of_statistics_and_of_quantiles():
    results = rolling(SERIES, ["mean", "std", "quantile"], 5, q=[0.1, 0.9], ddof=1, align="trailing", min_count=5)
    windows = SERIES.rolling(5)
    for pair in zip(results, [windows.mean(), windows.std(), *map(windows.quantile, (0.1, 0.9))], strict=True):
        pandas.testing.assert_series_equal(*pair, atol=1e-7)
    masked = np.ma.masked_invalid(SERIES.to_numpy())
    assert_same(graph_ops.coarsen(masked, ["min", "max"], 3)[1].data, masked.reshape(-1, 3).max(1).data)


@pytest.mark.parametrize("chunks", [None, 7])
def test_whole_windows_keep_their_labels(chunks):
    series = xarray.DataArray(random_array(40), {"t": np.arange(40) * 10})
    result = rolling(series.chunk(chunks) if chunks else series, "max", 5, mode="valid", step=2)
    xarray.testing.assert_equal(result, series.rolling(t=5, center=True).max()[2:-2:2])


class Census(graph_ops.Reducer):
    """A bit for each tap, which is set if the tap is darker than the centre."""

    dtypes, result_dtype = ("uint8",), "int32"

    def identity(self, dtype):
        return 0

    def map(self, x, center, weight):
        return scalar.where(x < center, weight, 0)

    def combine(self, earlier, later):
        return earlier + later


class Bilateral(graph_ops.Reducer):
    def identity(self, dtype):
        return 0, 0

    def map(self, x, center, weight):
        weight = weight * scalar.sigmoid(-3 * (x - center) ** 2)
        return weight * scalar.tanh(x), weight

    def combine(self, earlier, later):
        return earlier[0] + later[0], earlier[1] + later[1]

    def finish(self, state, count):
        return state[0] / state[1]


def test_reducers_that_read_the_centre(target):
    def one_window(taps):
        shares = weights.ravel() / (1 + np.exp(3 * (taps - taps[7]) ** 2))
        return shares @ np.tanh(taps) / shares.sum()

    x, weights, bits = random_array((40, 70), "float64"), abs(random_array((3, 5), "float64")), 2 ** np.arange(9)
    assert_allclose(
        rolling(x, Bilateral(), weights=weights, mode="reflect", target=target),
        ndimage.generic_filter(x, one_window, (3, 5)),
    )
    grey = (x * 9).astype(int).astype(np.uint8)
    expected = ndimage.generic_filter(grey, lambda taps: (taps < taps[4]) @ bits, 3, output="int32")
    assert_same(rolling(grey, Census(), weights=bits.reshape(3, 3), mode="reflect", target=target), expected, 0)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("options", [{"mode": "reflect"}, {"step": 2}, {"mode": "valid"}])
def test_the_centre_gets_its_gradient(options):
    inputs = [torch.tensor(abs(random_array(shape, "float64")), requires_grad=True) for shape in ((5, 7), (3, 5))]
    assert torch.autograd.gradcheck(
        lambda x, w: rolling(x, Bilateral(), weights=w, **options), inputs, check_forward_ad=True, fast_mode=True
    )


def test_only_rolling_has_a_centre():
    with pytest.raises(ValueError, match="only rolling has one"):
        graph_ops.coarsen(np.ones(4), "rank", 2)
