"""Makes a drawn call: lays its arrays out, wraps them in its container, and unwraps the result."""

import numpy as np
from draws import Range, Ruggedness, numpy_type

import graph_ops


def laid_out(array, layout):
    """The same values, in memory of another layout."""
    if layout == "fortran":
        return np.asfortranarray(array)
    if layout == "swapped" and array.dtype.name != "bfloat16":
        return array.astype(array.dtype.newbyteorder())
    if layout == "reversed":
        return array[..., ::-1].copy()[..., ::-1]
    if layout not in ("crop", "strided"):
        return array
    step = 1 + (layout == "strided")
    view = np.ones([size * step + 3 for size in array.shape], array.dtype)
    view = view[tuple(slice(1, 1 + size * step, step) for size in array.shape)]
    view[...] = array
    return view


def as_tensor(array):
    import torch

    is_bfloat16 = array.dtype.name == "bfloat16"
    return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16) if is_bfloat16 else torch.from_numpy(array)


def from_tensor(tensor):
    import torch

    is_bfloat16 = tensor.dtype == torch.bfloat16
    return tensor.view(torch.int16).numpy().view(numpy_type("bfloat16")) if is_bfloat16 else tensor.detach().numpy()


def _as_table(call, array, mask):
    import pandas
    import polars
    import pyarrow

    if call.container == "pandas":
        return pandas.Series(array) if array.ndim == 1 else pandas.DataFrame(array)
    values, mask = (np.broadcast_to(each, array.shape).reshape(len(array), -1).T.copy() for each in (array, mask))
    columns = [pyarrow.array(column, mask=gaps) for column, gaps in zip(values, mask, strict=True)]
    table = columns[0] if array.ndim == 1 else pyarrow.table(columns, [*map(str, range(len(columns)))])
    return polars.from_arrow(table) if call.container == "polars" else table


def _from_table(call, table):
    if call.container == "pandas":
        return table.to_numpy()
    table = table.to_arrow() if call.container == "polars" else table
    columns = [
        np.ma.array(
            [value or 0 for value in column.to_pylist()], column.type.to_pandas_dtype(), mask=np.array(column.is_null())
        )
        for column in (table.columns if len(call.shape) > 1 else [table])
    ]
    return np.ma.stack(columns, 1) if len(call.shape) > 1 else columns[0]


def wrapped(call, array, mask=False):
    is_foreign = call.container not in ("numpy", "masked", "xarray", "dask")
    array = laid_out(array, "dense" if is_foreign and call.layout in ("swapped", "reversed") else call.layout)
    if call.container == "masked":
        return np.ma.array(array, mask=np.ma.nomask if mask is False else laid_out(mask, call.layout))
    if call.container == "xarray":
        import xarray

        whole = xarray.DataArray(array, dims=list("abcde"[: array.ndim]))
        return whole.squeeze(
            [name for name, n, size in zip(whole.dims, array.shape, call.shape, strict=True) if n < size]
        )
    if call.container == "dask":
        import dask.array

        return dask.array.from_array(
            array, [size // (1 + (call.seed + n) % 3) + 1 for n, size in enumerate(array.shape)]
        )
    if call.container == "torch":
        return as_tensor(array).requires_grad_(call.has_gradient)
    return array if call.container == "numpy" else _as_table(call, array, mask)


def unwrapped(call, result):
    if call.container == "dask":
        return result.compute(scheduler="synchronous")
    if call.container in ("numpy", "masked", "xarray"):
        return result.values if call.container == "xarray" else result
    return from_tensor(result) if call.container == "torch" else _from_table(call, result)


def _fused(function, target):
    """The call between two windows that change nothing, so that its input and its result are intermediates."""

    def chain(x, how, target=None, **options):
        before = [
            graph_ops.rolling(each, "first", 2, axes=-1, origin=-1) if each.ndim else each
            for each in (x if type(x) is tuple else [x])
        ]
        result = function(tuple(before) if before[1:] else before[0], how, **options)
        return graph_ops.rolling(result, "last", 2, axes=0)

    return graph_ops.fuse(chain, target)


def can_be_fused(call):
    return call.container in ("numpy", "torch", "xarray", "dask") and not call.has_out


def made(call, arrays, target, fuses=False):
    """The call's result and its inputs, each in the container."""
    inputs = [wrapped(call, arrays[0], call.mask), *(wrapped(call, array) for array in arrays[1:])]
    options, function = dict(call.options), getattr(graph_ops, call.function)
    if call.has_out:
        out = np.zeros([*map(len, call.taps)], numpy_type(call.result_dtype))
        options["out"] = wrapped(call, out) if call.layout != "swapped" else wrapped(call, out).astype(out.dtype)
    how = {"range": Range(), "ruggedness": Ruggedness()}.get(call.how, call.how)
    function = _fused(function, target) if fuses else function
    return function(inputs[0] if len(inputs) == 1 else tuple(inputs), how, target=target, **options), inputs
