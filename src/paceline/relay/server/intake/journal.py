"""The uploads that a server has taken since its latest checkpoint, on disk."""

import os
import struct
import time
import zlib
from collections.abc import Iterator
from io import FileIO
from pathlib import Path

from paceline.data.storage import reading, writing
from paceline.relay.server.intake.privacy import FILE_MODE, FOLDER_MODE

_HEAD = struct.Struct("<QI")  # before each entry: its length and its CRC-32
# A start reads the whole journal, so past these sizes it is time for a checkpoint.
_MOST_BYTES, _MOST_ENTRIES = 256 << 20, 20_000


class Journal:
    """Entries that outlive the process, numbered from 0. The caller holds a lock to add one.

    Each file is named after the number of its first entry, and is only ever added to.
    """

    def __init__(self, path: Path) -> None:
        self.count = 0  # the number of the next entry
        self._path = path
        self._file: FileIO | None = None
        self._bytes, self._entries, self._began_at = 0, 0, 0.0  # since the latest `mark`
        with writing(path):
            path.mkdir(FOLDER_MODE, exist_ok=True)

    def read(self, least_count: int) -> Iterator[tuple[int, bytes]]:
        """What earlier servers left, with the numbers. New entries are numbered after these, and
        from `least_count` at the least."""
        self.count = least_count
        for path in self._files():
            with reading(path, "journal"):
                number, content = int(path.stem), path.read_bytes()
            for entry in _whole_entries(content):
                yield number, entry
                number += 1
            self.count = max(self.count, number)

    def append(self, entry: bytes) -> int:
        """Returns the entry's number, once the operating system has all of it."""
        rest = memoryview(_HEAD.pack(len(entry), zlib.crc32(entry)) + entry)
        with writing(self._path):
            try:
                if not self._file:
                    path = self._path / f"{self.count:015}.journal"
                    self._file = FileIO(path, "w", opener=lambda p, how: os.open(p, how, FILE_MODE))
                while rest:
                    rest = rest[self._file.write(rest) :]
            except OSError:
                self.close()  # an entry that is cut off must be the last of its file
                raise
        if not self._entries:
            self._began_at = time.monotonic()
        self._bytes += len(entry)
        self._entries += 1
        self.count += 1
        return self.count - 1

    def needs_checkpoint(self, seconds: float) -> bool:
        """Whether the entries since the latest `mark` are many, or began that long ago."""
        old = self._entries > 0 and time.monotonic() - self._began_at >= seconds
        return old or self._bytes >= _MOST_BYTES or self._entries >= _MOST_ENTRIES

    def mark(self) -> int:
        """Begin a new file, so that the entries so far can be deleted. Returns their count."""
        self.close()
        self._bytes = self._entries = 0
        return self.count

    def delete_before(self, mark: int) -> None:
        with writing(self._path):
            for path in self._files():
                if int(path.stem) < mark:
                    path.unlink()

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            file.close()

    def _files(self) -> list[Path]:
        return sorted(path for path in self._path.glob("*.journal") if path.stem.isdecimal())


def _whole_entries(content: bytes) -> Iterator[bytes]:
    """A kill or a full disk may have cut the last one off. That one was never acknowledged."""
    start = _HEAD.size
    while start < len(content):
        length, checksum = _HEAD.unpack_from(content, start - _HEAD.size)
        entry = content[start : start + length]
        if not entry or zlib.crc32(entry) != checksum:
            return
        yield entry
        start += length + _HEAD.size
