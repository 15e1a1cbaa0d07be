"""As much of CuPy as we use, on the mock driver's device 1. Whatever would cross to or from the host is logged."""

import contextlib
import types

import numpy as np

from graph_ops.runtime.cuda import gpu
from graph_ops.runtime.cuda.devices import driver_call

_ATTRIBUTES = ("shape", "strides", "dtype", "itemsize", "ndim", "size", "flags")
_ON_THE_DEVICE = ("reshape", "transpose", "astype", "sum", "max", "any")


def module_for(driver):
    class Device(contextlib.nullcontext):
        id = 1

    def unwrapped(value):
        if isinstance(value, np.ndarray):
            driver.log.append("copy")
        return tuple(map(unwrapped, value)) if isinstance(value, tuple) else getattr(value, "array", value)

    def wrapped(value):
        return tuple(map(wrapped, value)) if isinstance(value, tuple) else DeviceArray(np.asarray(value))

    class DeviceArray(np.lib.mixins.NDArrayOperatorsMixin):
        device = Device()

        def __init__(self, array):
            self.array, self.data = array, types.SimpleNamespace(ptr=array.ctypes.data)
            driver.lend(array if array.base is None else array.base)

        def __getattr__(self, name):
            if name not in (*_ATTRIBUTES, *_ON_THE_DEVICE):
                raise AttributeError(name)
            found = getattr(self.array, name)
            return found if name in _ATTRIBUTES else lambda *given, **options: wrapped(found(*given, **options))

        def __array_ufunc__(self, ufunc, method, *given, **options):
            return wrapped(ufunc(*unwrapped(given), **{name: unwrapped(each) for name, each in options.items()}))

        def __array_function__(self, function, types, given, options):
            return wrapped(function(*unwrapped(given), **options))

        def __getitem__(self, index):
            return wrapped(self.array[unwrapped(index)])

        def __setitem__(self, index, value):
            self.array[unwrapped(index)] = unwrapped(value)

        def __bool__(self):
            return bool(self.get())

        def get(self):
            driver.log += ["copy", "wait"]
            return self.array.copy()

    with gpu.queue(1):
        stream = types.SimpleNamespace(ptr=int(driver_call("cuStreamCreate", 0)))
    return types.SimpleNamespace(
        ndarray=DeviceArray,
        stream=stream.ptr,
        empty=lambda *arguments: DeviceArray(np.empty(*arguments)),
        asarray=lambda array: DeviceArray(np.array(unwrapped(array))),
        ascontiguousarray=lambda array: DeviceArray(np.ascontiguousarray(array.array)),
        cuda=types.SimpleNamespace(get_current_stream=lambda: stream),
    )
