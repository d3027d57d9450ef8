"""Refusing a log that memory cannot hold, before the time and the memory have been spent."""

from paceline.errors import OptionError
from paceline.runtime.machine import can_allocate, usable_memory

# A log is held once by itself, and about twice more by whatever learns from it.
_COPIES = 3


def check_room(name: str, rows: float, row_bytes: int) -> None:
    """Raise OptionError unless this process can hold that many rows, and learn from them."""
    size = int(rows * row_bytes)
    if _COPIES * size > usable_memory() or not can_allocate(_COPIES * size):
        raise OptionError(
            f"There is no room in memory for {name}: about {rows:,.0f} rows would take "
            f"{_COPIES * size / 2**30:,.1f} GiB. Give fewer rows, such as the newest, or fewer "
            "columns."
        )
