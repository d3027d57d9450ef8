"""Telling whether the user's program may run in other threads while this one works."""

import sys
import threading
import time
from types import FrameType

# The threads of these packages keep a notebook, a debugger, a progress bar or a run going. They
# run none of the user's Python.
_HOUSEKEEPERS = (
    *("IPython.", "ipykernel.", "debugpy.", "pydevd.", "_pydevd_bundle.", "ray.", "tqdm."),
    *("paceline.runtime.", "paceline.envs.", "paceline.collectors.", "paceline.relay.client."),
)
# Where a thread stands, by module and function, while it waits for another thread to wake it.
_WAITS = {
    *(("threading", name) for name in ("wait", "join", "_wait_for_tstate_lock", "_shutdown")),
    ("concurrent.futures.thread", "_worker"),
}
_WAKING_SECONDS = 0.001
_claimed = threading.Event()


def claim_process() -> None:
    """This process is a worker of Paceline's, so none of its threads is the user's program."""
    _claimed.set()


def others_may_run() -> bool:
    """False if each other thread only keeps house, or waits without a time limit to be woken."""
    if _claimed.is_set():
        return False
    this = threading.current_thread()
    others = [t for t in threading.enumerate() if t is not this and not _keeps_house(t)]
    if not others or not _all_wait(others):
        return bool(others)
    time.sleep(_WAKING_SECONDS)  # one that has just been woken looks the same until it has run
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
