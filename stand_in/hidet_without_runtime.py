"""Takes the place of `hidet.ffi.ffi`. The .pth file imports this at start-up, since users may import hidet first."""

import sys
from collections.abc import Callable

_LIB = None
library_paths = dict.fromkeys(("hidet", "hidet_runtime", "hidet_torch"), "")


class BackendException(Exception):
    pass


def refuse(*_: object) -> None:
    raise BackendException("hidet's runtime exists only for x86-64; run this task with graph_ops.compile_task")


def get_func(func_name: str, *_: object, **__: object) -> Callable[..., None]:
    """hidet registers callbacks and the paths of libraries as it is imported, so those calls must succeed."""
    return (lambda *_: None) if func_name.endswith(("register_callback", "set_library_path")) else refuse


sys.modules["hidet.ffi.ffi"] = sys.modules[__name__]
