"""Getting a server's threads their turns at Python's GIL."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_SWITCH_SECONDS = 20e-6

_lock = threading.Lock()
_holders: list[float] = []  # for each open server, the interval that the program had chosen


@contextmanager
def quick_turns() -> Iterator[None]:
    """Shorten Python's switch interval until the last server of this process has closed.

    A thread gives up the GIL at each kernel, system call and large NumPy operation. If the program
    is busy in Python, the thread then waits for the whole interval, 5 ms by default, and an update
    does so hundreds of times. The interval has no effect while no thread is waiting.
    """
    with _lock:
        _holders.append(_holders[0] if _holders else sys.getswitchinterval())
        sys.setswitchinterval(min(sys.getswitchinterval(), _SWITCH_SECONDS))
    try:
        yield
    finally:
        with _lock:
            original = _holders.pop()
            # An interval that the program has chosen in the meantime stays.
            if not _holders and _microseconds(sys.getswitchinterval()) == _microseconds(
                _SWITCH_SECONDS
            ):
                # Python keeps whole microseconds and rounds down, so aim at the middle of one.
                sys.setswitchinterval((_microseconds(original) + 0.5) / 1e6)


def _microseconds(seconds: float) -> int:
    return round(seconds * 1e6)
