"""The kernel cache: one self-checking file per kernel, private to its user and bounded in size."""

from __future__ import annotations

import contextlib
import functools
import glob
import hashlib
import json
import math
import os
import struct
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs
from filelock import FileLock

from graph_ops import _schedules
from graph_ops.compiler import processes
from graph_ops.errors import ArgumentError, ToolError

DEFAULT_LIMIT_MB = 512
_SUFFIX = ".kernel"
_TRAILER = struct.Struct("<Q32s")  # the binary's length, and a digest of the key and the rest of the file
_GENERATOR_SOURCES = (
    *(Path(__file__).parents[1] / name for name in ("compiler", "definitions", "runtime", "shipping")),
    Path(_schedules.__path__[0]),
)
_bytes_since_eviction = math.inf  # so that a process evicts at its first write


@dataclass(frozen=True)
class Entry:
    binary: bytes
    details: dict[str, Any]
    path: Path | None = None  # a file that starts with the binary

    @contextlib.contextmanager
    def as_file(self) -> Iterator[str]:
        if self.path is not None and self.path.exists():
            yield str(self.path)
            return
        with processes.temporary_folder() as temporary:
            (copy := temporary / "kernel.so").write_bytes(self.binary)
            yield str(copy)


def folder() -> Path:
    root = os.environ.get("GRAPH_OPS_CACHE") or platformdirs.user_cache_dir("graph_ops")
    return Path(root).absolute() / f"kernels-{os.getuid()}"


def limit_bytes() -> int:
    text = os.environ.get("GRAPH_OPS_CACHE_MB", str(DEFAULT_LIMIT_MB))
    if not text.isdecimal():
        raise ArgumentError(f"GRAPH_OPS_CACHE_MB is {text!r}; it must be a whole number of megabytes")
    return int(text) << 20


def _check_private(directory: Path) -> None:
    """Entries are loaded as code, so nobody else may be able to write them."""
    status = directory.stat()
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise ToolError(f"the cache {directory} is writable by other users; remove it or set GRAPH_OPS_CACHE")


@functools.cache
def _generator_digest() -> str:
    digest = hashlib.sha256()
    for source in _GENERATOR_SOURCES:
        for path in sorted(source.rglob("*")):
            if path.suffix in (".py", ".h", ".cc", ".cuh"):
                digest.update(path.read_bytes())
    return digest.hexdigest()


def content_key(*parts: object) -> str:
    """The key of an entry that depends on these parts alone, such as the binary of a source text.

    A compiler's version is never a part, since every version gives a kernel the same results.
    """
    return hashlib.sha256(repr((os.confstr("CS_GNU_LIBC_VERSION"), *parts)).encode()).hexdigest()


def key_of(*parts: object) -> str:
    """The key of an entry that also depends on our code generator. hidet's version is pinned, so it is left out."""
    return content_key(_generator_digest(), *parts)


def read(key: str) -> Entry | None:
    path = folder() / (key + _SUFFIX)
    try:
        _check_private(path.parent)
        content = path.read_bytes()
        length, digest = _TRAILER.unpack(content[-_TRAILER.size :])
    except (OSError, struct.error):
        return None
    if hashlib.sha256(key.encode() + content[:-32]).digest() != digest:
        return None
    with contextlib.suppress(OSError):
        path.touch()  # eviction goes by last use
    return Entry(content[:length], json.loads(content[length : -_TRAILER.size]), path)


def _write(key: str, entry: Entry) -> None:
    content = entry.binary + json.dumps(entry.details).encode() + struct.pack("<Q", len(entry.binary))
    partial = folder() / (key + ".partial")  # the lock is held, and a killed writer's file is reused
    try:
        partial.write_bytes(content + hashlib.sha256(key.encode() + content).digest())
        partial.replace(folder() / (key + _SUFFIX))
    finally:
        partial.unlink(missing_ok=True)


class Listed(NamedTuple):
    """Holds no `Path` or `stat_result`, which would take a kilobyte for each of a full cache's many entries."""

    last_used: int
    size: int
    name: str

    @property
    def path(self) -> Path:
        return folder() / self.name


def entries() -> list[Listed]:
    """Every entry, the most recently used first."""
    found = []
    for name in glob.iglob("*" + _SUFFIX, root_dir=(root := folder())):
        with contextlib.suppress(FileNotFoundError):  # another process has evicted it
            status = os.stat(os.path.join(root, name))
            found.append(Listed(status.st_mtime_ns, status.st_size, name))
    return sorted(found, reverse=True)


def _shrink_to(limit: int, added: int) -> None:
    """Listing a large cache takes as long as a build, so it is done only after each 1/64 of the limit is written."""
    global _bytes_since_eviction
    _bytes_since_eviction += added
    if _bytes_since_eviction < limit // 64:
        return
    _bytes_since_eviction = 0
    for entry in entries():
        limit -= entry.size
        if limit < 0:
            entry.path.unlink(missing_ok=True)


def clear() -> None:
    """Removes every entry, and whatever a killed process left half written."""
    for path in [*folder().glob("*" + _SUFFIX), *folder().glob("*.partial"), *folder().glob("*.lock")]:
        path.unlink(missing_ok=True)


def get_or_build(key: str, build: Callable[[], Entry]) -> Entry:
    """If the cache cannot be written, this warns and builds the entry anyway."""
    if entry := read(key):
        return entry
    limit = limit_bytes()
    with contextlib.ExitStack() as held:
        try:
            folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            _check_private(folder())
            held.enter_context(FileLock(lock := folder() / f"{key}.lock"))
            held.callback(lock.unlink, missing_ok=True)  # whoever is waiting will find the entry
        except OSError as error:
            _warn_unwritable(error)
            return build()
        if entry := read(key):
            return entry
        entry = build()
        try:
            _write(key, entry)
            _shrink_to(limit, len(entry.binary))
        except OSError as error:
            _warn_unwritable(error)
        return entry


def _warn_unwritable(error: OSError) -> None:
    warnings.warn(f"graph_ops cannot write its cache {folder()}: {error.strerror}", RuntimeWarning, stacklevel=2)
