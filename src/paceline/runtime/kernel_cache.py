"""A cache of compiled kernels that never gives stale code, and never stops a run.

Numba's own cache notices edits to a function's own file only. It also keeps an index of numbered
files, and after a failed save or a race between processes that index can name the wrong code.
"""

import gc
import hashlib
import logging
import pickle
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core.caching import FunctionCache, IndexDataCacheFile, NullCache
from numba.core.runtime import rtsys
from numba.core.types.containers import BaseNamedTuple, BaseTuple

from paceline.runtime import sources

log = logging.getLogger(__name__)

# The longest wait for another process that is compiling the same kernel. It may have been stopped.
_PATIENCE_SECONDS = 60
_listeners: list[Callable[[], None]] = []
_announced = False


def open_cache(function: Any) -> "_KernelCache | _NoCache":
    """Our disk cache for a Numba function. `cache=True` would always use Numba's own."""
    try:
        return _KernelCache(function)
    except RuntimeError:  # Numba has found no folder that it can write to
        return _NoCache()


@contextmanager
def on_miss(listener: Callable[[], None]) -> Iterator[None]:
    """Within this context, call `listener` whenever a kernel is missing from the cache."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def _announce(later: str) -> None:
    global _announced
    if not _announced:
        _announced = True
        log.warning(f"Compiling kernels for this processor (about 10 s; {later})")


class _NoCache(NullCache):
    turn = nullcontext()

    def load_overload(self, sig: Any, target_context: Any) -> None:
        _announce("to keep them, set NUMBA_CACHE_DIR to a folder that can be written")


class _KernelCache(FunctionCache):
    """Numba's cache with our files, where a failed write gives a warning and not an error."""

    warned = False

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        stamp = numba.__version__, np.__version__, self._impl.locator.get_source_stamp()
        self._cache_file = _Entries(self.cache_path, self._impl.filename_base, stamp)
        self._cache_file.module = function.__module__
        # After a miss this holds the entry's lock. The kernel closes it once it has compiled.
        self.turn = ExitStack()

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Load a kernel. If another process is compiling it, wait for that and share the work."""
        # Numba's method first imports all that it needs to compile, which takes half a second.
        rtsys.initialize(target_context)
        if (compiled := self._load_overload(sig, target_context)) is not None:
            return compiled
        from filelock import FileLock

        _announce("cached for later runs")
        for listener in list(_listeners):
            listener()
        if gc.isenabled():  # collecting garbage would take an eighth of the time to compile
            gc.disable()
            self.turn.callback(gc.enable)
        path = self._cache_file.path_of(self._index_key(sig, target_context.codegen()))
        with suppress(OSError, NotImplementedError):  # a timeout, or a folder that has no locks
            self.turn.enter_context(FileLock(path.with_suffix(".lock"), _PATIENCE_SECONDS))
        return super().load_overload(sig, target_context)

    def save_overload(self, sig: Any, data: Any) -> None:
        try:
            super().save_overload(sig, data)
        except Exception as error:  # whatever the cause, the kernel itself is ready
            if not _KernelCache.warned:
                _KernelCache.warned = True
                log.warning(
                    f"Cannot cache kernels in {self.cache_path} ({error}), so later runs will "
                    "compile them again. Make room, or set NUMBA_CACHE_DIR to another folder."
                )


class _Entries(IndexDataCacheFile):
    """A kernel's cache files: one for each signature, with a digest of the source behind it."""

    module: str  # the name of the module that defines the kernel

    def save(self, key: Any, data: Any) -> None:
        files = sources.files_behind([self.module, *_modules_of(key[0])])
        entry = self._dump((key, self._source_stamp, files, sources.digest(files), data))
        with self._open_for_write(self.path_of(key)) as file:  # Numba replaces the file atomically
            file.write(zlib.compress(entry, level=0))  # zlib is used only for its checksum

    def load(self, key: Any) -> Any:
        try:
            entry = zlib.decompress(self.path_of(key).read_bytes())
            saved_key, stamp, files, digest, data = pickle.loads(entry)
        except Exception:  # the file is missing or damaged, or names a class that has changed
            return None
        is_fresh = (saved_key, stamp, digest) == (key, self._source_stamp, sources.digest(files))
        return data if is_fresh else None

    def path_of(self, key: Any) -> Path:
        name = hashlib.sha256(repr(key).encode()).hexdigest()[:16]
        return Path(self._index_path).with_suffix(f".{name}.nbc")


def _modules_of(arguments: Any) -> Iterator[str]:
    """The modules of a kernel's NamedTuple arguments, as their methods are compiled into it."""
    for argument in arguments:
        if isinstance(argument, BaseNamedTuple):
            yield argument.instance_class.__module__
        if isinstance(argument, BaseTuple):
            yield from _modules_of(argument)
