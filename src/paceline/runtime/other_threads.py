"""Telling whether the user's program may run in other threads while this one works."""

import sys
import threading
import time
from collections.abc import MutableMapping
from types import FrameType
from weakref import WeakKeyDictionary

# The threads of these packages keep a notebook, a debugger, a progress bar or a run going. They
# run none of the user's Python.
_HOUSEKEEPERS = (
    *("IPython.", "ipykernel.", "debugpy.", "pydevd.", "_pydevd_bundle.", "ray.", "tqdm."),
    *("paceline.runtime.", "paceline.envs.", "paceline.collectors.", "paceline.relay.client."),
    "multiprocessing.resource_sharer.",  # on Windows, it hands sockets to the actors
)
# The module and function at the top of a thread's stack while it waits for another to wake it.
_WAITS = {
    *(("threading", name) for name in ("wait", "join", "_wait_for_tstate_lock", "_shutdown")),
    ("concurrent.futures.thread", "_worker"),
}
_POLL_SECONDS, _SETTLING_SECONDS = 0.001, 0.25
_claimed = threading.Event()
# For each thread that has asked: until when each other thread may take to begin waiting.
_settling_deadlines = WeakKeyDictionary[threading.Thread, MutableMapping[threading.Thread, float]]()


def claim_process() -> None:
    """Declare that Paceline started this process, so that no thread in it is the user's."""
    _claimed.set()


def others_may_run() -> bool:
    """False if every other thread either runs no user code, or waits with no time limit."""
    if _claimed.is_set():
        return False
    this = threading.current_thread()
    others = [t for t in threading.enumerate() if t is not this and not _keeps_house(t)]
    if not others:
        return False
    # A thread that has just started this one may be about to join it. The answer must not depend
    # on which of the two is quicker, so a thread that is new here gets a moment to begin waiting.
    deadlines = _settling_deadlines.setdefault(this, WeakKeyDictionary())
    for thread in others:
        deadlines.setdefault(thread, time.monotonic() + _SETTLING_SECONDS)
    all_waited = False
    while True:
        running = _not_waiting(others)
        if any(deadlines[thread] <= time.monotonic() for thread in running):
            return True
        # A thread that has just been woken seems to wait until it has run, so look twice.
        if all_waited and not running:
            return False
        all_waited = not running
        time.sleep(_POLL_SECONDS)


def _keeps_house(thread: threading.Thread) -> bool:
    code = getattr(thread, "_target", None) or type(thread)
    return f"{getattr(code, '__module__', '')}.".startswith(_HOUSEKEEPERS)


def _not_waiting(threads: list[threading.Thread]) -> list[threading.Thread]:
    frames = sys._current_frames()
    return [t for t in threads if t.ident in frames and not _waits(frames[t.ident])]


def _waits(frame: FrameType) -> bool:
    place = (frame.f_globals.get("__name__"), frame.f_code.co_name)
    return place in _WAITS and frame.f_locals.get("timeout") in (None, -1)
