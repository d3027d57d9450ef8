"""Refusing a log that memory cannot hold, before the time and the memory have been spent."""

from paceline.errors import OptionError
from paceline.runtime.machine import can_allocate, usable_memory


def check_room(name: str, rows: float, row_bytes: int, copies: int = 3) -> None:
    """Raise OptionError unless this process can hold that many rows, and learn from them.

    By default there must be room for the log, for the part that is learned from, and for the
    learner's copy of that.
    """
    size = int(copies * rows * row_bytes)
    if size > usable_memory() or not can_allocate(size):
        raise OptionError(
            f"There is no room in memory for {name}: about {rows:,.0f} rows would take "
            f"{size / 2**30:,.1f} GiB. Give fewer rows, such as the newest, or fewer columns."
        )
