"""Tracing an error in compiled code to the user's source line. Numba gives no traceback."""

import ctypes
import linecache
from typing import Any, NamedTuple

from numba.core import cgutils

from paceline.envs.compiled.site import Site


class Place(NamedTuple):
    """A line of the user's code."""

    file: str
    line: int
    function: str

    def __str__(self) -> str:
        linecache.checkcache(self.file)
        source = linecache.getline(self.file, self.line).strip()
        where = f'  File "{self.file}", line {self.line}, in {self.function}'
        return f"{where}\n    {source}" if source else where


def _c_function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


class ThreadNumber:
    """A thread-local integer, initially 0, that compiled code can use without the GIL."""

    def __init__(self) -> None:
        self._key = _c_function("PyThread_tss_alloc", ctypes.c_void_p)()
        _c_function("PyThread_tss_create", ctypes.c_int, ctypes.c_void_p)(self._key)

    def load(self, site: Site) -> Any:
        return site.call_c("PyThread_tss_get", cgutils.intp_t, cgutils.intp_t(self._key))

    def store(self, site: Site, number: Any) -> None:
        site.call_c("PyThread_tss_set", cgutils.int32_t, cgutils.intp_t(self._key), number)

    def take(self) -> int:
        """From Python, read this thread's number and reset it to 0."""
        word = ctypes.c_ssize_t
        number: int = _c_function("PyThread_tss_get", word, word)(self._key)
        _c_function("PyThread_tss_set", ctypes.c_int, word, word)(self._key, 0)
        return number


_places: list[Place | None] = [None]  # every line at which compiled code can raise
_latest = ThreadNumber()  # the index in `_places` of this thread's latest error


def note_place(site: Site, place: Place) -> None:
    """Emit code, on an error exit, that records `place` as the line of the latest error."""
    _latest.store(site, cgutils.intp_t(len(_places)))
    _places.append(place)


def describe_fault(error: BaseException) -> str:
    """Describe the error that compiled code has just raised in this thread, with its line.
    A KeyboardInterrupt is instead raised again, with the line as a note."""
    place = _places[_latest.take()]
    if isinstance(error, KeyboardInterrupt):
        if place:
            error.add_note(f"It came in compiled code, at:\n{place}")
        raise error
    text = f"It raised {type(error).__name__}: {error}".rstrip(": ")
    return f"{text}\n{place}" if place else text
