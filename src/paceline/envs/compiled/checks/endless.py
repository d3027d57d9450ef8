"""Stopping compiled code that never ends: loops respond to signals, and recursion has a limit."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakSet

from numba.core import cgutils

from paceline.envs.compiled.checks.places import ThreadNumber
from paceline.envs.compiled.site import Site

_TURNS_BETWEEN_LOOKS_AT_THE_CLOCK = 128
_NANOSECONDS_BETWEEN_VISITS = 100_000_000  # a call into Python may wait 5 ms for the GIL
_DEEPEST_RECURSION = 5000  # more than Python's default, and far less than a thread's stack holds

_word = cgutils.intp_t
_last_visit, _depth = ThreadNumber(), ThreadNumber()
_abandoned = WeakSet[threading.Thread]()


def abandon(thread: threading.Thread) -> None:
    """Make long compiled loops in that thread raise, since only the main thread gets signals."""
    _abandoned.add(thread)


def count_turn(site: Site) -> None:
    """Emit code, at the top of a loop, that now and then lets Python handle signals."""
    builder = site.builder
    counter = cgutils.alloca_once(builder, _word)
    turns = builder.add(builder.load(counter), _word(1))
    builder.store(turns, counter)
    remainder = builder.urem(turns, _word(_TURNS_BETWEEN_LOOKS_AT_THE_CLOCK))
    with cgutils.if_unlikely(builder, cgutils.is_null(builder, remainder)):
        _visit_python_when_due(site)


@contextmanager
def one_level_deeper(site: Site) -> Iterator[None]:
    """Emit code around a recursive call that counts the depth, and raises if it is too great."""
    builder = site.builder
    _visit_python_when_due(site)  # a recursion that branches can take for ever without a loop
    depth = _depth.load(site)
    site.require(
        builder.icmp_signed("<", depth, _word(_DEEPEST_RECURSION)),
        RecursionError,
        f"more than {_DEEPEST_RECURSION} levels of recursion",
    )
    _depth.store(site, builder.add(depth, _word(1)))
    with site.on_errors(lambda: _depth.store(site, depth)):
        yield
    _depth.store(site, depth)


def _visit() -> None:
    """Raise if this thread is abandoned. The call also lets Python run signal handlers."""
    if threading.current_thread() in _abandoned:
        raise RuntimeError("the run was closed in the middle of this step")


def _visit_python_when_due(site: Site) -> None:
    """Emit a call of `_visit`, made ten times a second at most. Its errors pass to the caller."""
    builder, now = site.builder, _nanoseconds(site)
    waited = builder.sub(now, _last_visit.load(site))
    with cgutils.if_unlikely(
        builder, builder.icmp_signed(">", waited, _word(_NANOSECONDS_BETWEEN_VISITS))
    ):
        python = site.context.get_python_api(builder)
        gil = python.gil_ensure()
        # If the user's `except` caught an error from `_visit`, Python still has that error set.
        with builder.if_then(cgutils.is_null(builder, python.err_occurred())):
            visit = builder.inttoptr(_word(id(_visit)), python.pyobj)
            python.decref(python.call_function_objargs(visit, ()))
        has_raised = cgutils.is_not_null(builder, python.err_occurred())
        python.gil_release(gil)
        with builder.if_then(has_raised):
            site.context.call_conv.return_exc(builder)
        _last_visit.store(site, now)


def _nanoseconds(site: Site) -> object:
    """Emit a read of Python's monotonic clock, through a C function that needs no GIL."""
    if sys.version_info < (3, 13):
        return site.call_c("_PyTime_GetMonotonicClock", _word)
    result = cgutils.alloca_once(site.builder, _word)
    site.call_c("PyTime_MonotonicRaw", cgutils.int32_t, result)
    return site.builder.load(result)
