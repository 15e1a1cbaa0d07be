"""The errors that graph_ops raises."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

_PACKAGES = {
    "cuda": "cuda-core cuda-bindings nvidia-cuda-nvrtc",
    "dask": "'dask[array]'",
    "hip": "hip-python-fork",
    "skimage": "scikit-image",
}


class GraphOpsError(RuntimeError):
    """The base of every error raised for bad input or a missing tool. PyTorch's are RuntimeErrors too."""


class ArgumentError(GraphOpsError, ValueError):
    """An argument, attribute or file holds a value that cannot be used."""


class ArgumentTypeError(GraphOpsError, TypeError):
    """An argument, or an array's elements, have the wrong type."""


class UntraceableError(ArgumentTypeError, AttributeError):
    """A fused function does something that cannot be recorded. It is an AttributeError, so that `hasattr` works."""


class ToolError(GraphOpsError):
    """A compiler, the GPU or the cache is missing or has failed."""


class MissingPackageError(ToolError, ModuleNotFoundError):
    """A feature needs a package that the light install, or an install without extras, leaves out."""


class KernelFaultError(GraphOpsError):
    """The simulator caught a kernel misbehaving."""


@contextmanager
def naming(subject: str) -> Iterator[None]:
    """Puts `subject` in front of any argument error raised inside."""
    try:
        yield
    except (ArgumentError, ArgumentTypeError) as error:
        raise type(error)(f"{subject}: {error}") from None


@contextmanager
def importing_for(feature: str) -> Iterator[None]:
    """Wraps the imports of a feature, so that a missing one says what to install."""
    try:
        yield
    except MissingPackageError:
        raise
    except ModuleNotFoundError as error:
        module = (error.name or "").partition(".")[0]
        package = _PACKAGES.get(module, module)
        raise MissingPackageError(f"{feature} needs {module}, which is not installed: pip install {package}") from error


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split()) or type(error).__name__


def type_name(value: object) -> str:
    """The type's name with its library, since many have an `Array` class: "zarr.Array", but just "list"."""
    library = type(value).__module__.partition(".")[0]
    return type(value).__name__ if library == "builtins" else f"{library}.{type(value).__name__}"
