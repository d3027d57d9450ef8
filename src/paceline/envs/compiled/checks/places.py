"""Which of the user's lines compiled code was at when it raised."""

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
    """A whole number of which each thread has its own, at first 0. It needs no GIL."""

    def __init__(self) -> None:
        self._key = _c_function("PyThread_tss_alloc", ctypes.c_void_p)()
        _c_function("PyThread_tss_create", ctypes.c_int, ctypes.c_void_p)(self._key)

    def load(self, site: Site) -> Any:
        return site.call_c("PyThread_tss_get", cgutils.intp_t, cgutils.intp_t(self._key))

    def store(self, site: Site, number: Any) -> None:
        site.call_c("PyThread_tss_set", cgutils.int32_t, cgutils.intp_t(self._key), number)

    def take(self) -> int:
        """From Python: read it, and put it back to 0."""
        word = ctypes.c_ssize_t
        number: int = _c_function("PyThread_tss_get", word, word)(self._key)
        _c_function("PyThread_tss_set", ctypes.c_int, word, word)(self._key, 0)
        return number


_places: list[Place | None] = [None]  # all from which compiled code can raise
_latest = ThreadNumber()  # the index of the one from which it last did


def note_place(site: Site, place: Place) -> None:
    """On a way out by an error."""
    _latest.store(site, cgutils.intp_t(len(_places)))
    _places.append(place)


def describe_fault(error: Exception) -> str:
    """Of an error that compiled code has just raised in this thread."""
    place, text = _places[_latest.take()], f"{type(error).__name__}: {error}".rstrip(": ")
    return f"It raised {text}" + (f"\n{place}" if place else "")


def add_place(interrupt: KeyboardInterrupt) -> None:
    """Say in its traceback which of the user's loops it has stopped, if any."""
    if place := _places[_latest.take()]:
        interrupt.add_note(f"It came in compiled code, at:\n{place}")
