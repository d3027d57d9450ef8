"""Telling whether the user's program may run in other threads while this one works."""

import sys
import threading
import time
from types import FrameType
from weakref import WeakKeyDictionary, WeakSet

# The threads of these packages keep a notebook, a debugger, a progress bar or a run going. They
# run none of the user's Python.
_HOUSEKEEPERS = (
    *("IPython.", "ipykernel.", "debugpy.", "pydevd.", "_pydevd_bundle.", "ray.", "tqdm."),
    *("paceline.runtime.", "paceline.envs.", "paceline.collectors.", "paceline.relay.client."),
)
# The module and function at the top of a thread's stack while it waits for another to wake it.
_WAITS = {
    *(("threading", name) for name in ("wait", "join", "_wait_for_tstate_lock", "_shutdown")),
    ("concurrent.futures.thread", "_worker"),
}
_POLL_SECONDS, _SETTLING_SECONDS = 0.001, 0.25
_claimed = threading.Event()
# For each thread that has called `others_may_run`: the other threads that it has waited for once.
_acquainted = WeakKeyDictionary[threading.Thread, WeakSet[threading.Thread]]()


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
    known = _acquainted.setdefault(this, WeakSet())
    if not _all_wait([thread for thread in others if thread in known]):
        return True
    # A thread that has just started this one may be about to join it. The answer must not depend
    # on which of the two is quicker, so each new thread gets a moment, once, to begin waiting.
    deadline = time.monotonic() + _SETTLING_SECONDS
    newcomers = [thread for thread in others if thread not in known]
    known.update(newcomers)
    while not _all_wait(newcomers) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    time.sleep(_POLL_SECONDS)  # a thread that was just woken looks idle until it gets to run
    return not _all_wait(others)


def _keeps_house(thread: threading.Thread) -> bool:
    code = getattr(thread, "_target", None) or type(thread)
    return f"{getattr(code, '__module__', '')}.".startswith(_HOUSEKEEPERS)


def _all_wait(threads: list[threading.Thread]) -> bool:
    frames = sys._current_frames()
    return all(_waits(frames[thread.ident]) for thread in threads if thread.ident in frames)


def _waits(frame: FrameType) -> bool:
    place = (frame.f_globals.get("__name__"), frame.f_code.co_name)
    return place in _WAITS and frame.f_locals.get("timeout") in (None, -1)
