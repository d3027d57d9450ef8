"""The limit on the examples that are held in memory."""

from paceline.errors import OptionError
from paceline.runtime.machine import can_allocate, usable_memory

MOST_BYTES = 4 << 30  # of steps, which are all held in memory
_CHECK_EVERY = 1 << 24  # bytes


def check_size(size: int) -> None:
    """Refuse examples of so many bytes. Learning from them takes at least one more copy."""
    if size > MOST_BYTES:
        raise OptionError(f"The examples take more than {MOST_BYTES >> 30} GiB. Give fewer.")
    if 2 * size > usable_memory() or not can_allocate(size + _CHECK_EVERY):
        raise OptionError(
            f"The examples take {size / 2**30:.1f} GiB or more, and this process has no room to "
            "learn from them. Give fewer."
        )
