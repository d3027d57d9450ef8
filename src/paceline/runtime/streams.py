"""Writing to standard output and error without failing when their reader has gone."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO, cast

# The errors of a closed pipe (EINVAL on Windows), a terminal that hung up, and a closed descriptor.
_NO_READER = (errno.EPIPE, errno.EINVAL, errno.EIO, errno.EBADF)


def forgiving(stream: TextIO | None) -> TextIO:
    """Wrap a stream so that writing never raises. None stands for a stream that is closed."""
    return cast(TextIO, _Forgiving(stream))


@contextmanager
def writing_to(stream: Any) -> Iterator[None]:
    """Ignore errors from writing to `stream` in the block."""
    try:
        yield
    except (AttributeError, ValueError):  # the stream is None, or the program has closed it
        pass
    except OSError as error:
        if error.errno in _NO_READER:
            # Point the stream at the null device, or flushing its buffer would fail again at exit.
            with suppress(OSError, ValueError), open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())


def fill_standard_descriptors() -> None:
    """Open the null device on any closed descriptor from 0 to 2, so that no socket takes it."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


class _Forgiving:
    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with writing_to(self._stream):
            try:
                self._stream.write(text)
            except UnicodeEncodeError:
                self._stream.write(text.encode("ascii", "backslashreplace").decode())
        return len(text)

    def flush(self) -> None:
        with writing_to(self._stream):
            self._stream.flush()

    def isatty(self) -> bool:
        with writing_to(self._stream):
            return bool(self._stream.isatty())
        return False
