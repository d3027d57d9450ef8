"""The rows of progress.txt as TensorBoard events."""

import math
import struct
import time
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tensorboard.compat.proto.event_pb2 import Event, SessionLog

from paceline.data.storage import writing
from paceline.runs.progress import Row, open_table
from paceline.runtime.jit import kernel

# An emptied file is deleted only after this many seconds. TensorBoard gets stuck if the file that
# it is reading is deleted, and it moves on to a newer file within five seconds by default.
_EMPTY_SECONDS = 3600


class EventLog:
    """The writer of a run's event files. A checkpoint stores its `size` and `checksum`.

    A running TensorBoard never rereads a file, and moves on to the next file in name order. So
    a file is only appended to. Any other change starts a new file, and empties the old one.
    """

    def __init__(self, first: Path) -> None:
        self._first = first
        self.path = max(self._files(), default=first)
        self.size = self.checksum = 0

    def carry_on(self, size: int, checksum: int | None) -> bool:
        """Continue after the file's first `size` bytes. False if those are missing or damaged."""
        old = self.path
        if not (old.exists() and 0 < size <= old.stat().st_size):
            return False
        with writing(old):
            kept = np.memmap(old, mode="r", shape=size).data
        self.size, self.checksum = size, zlib.crc32(kept)
        if checksum not in (None, self.checksum):
            return False
        if old.stat().st_size > size:
            self._begin_file()
            self._add(kept)
            del kept  # Windows cannot empty a file that is still mapped
            self._empty_older_files()
        return True

    def rewrite(self, progress: Path) -> None:
        """Write all the rows of the file `progress` as events, in a new file."""
        self._begin_file()
        self._write(Event(wall_time=time.time(), file_version="brain.Event:2"))
        # A START event at step 0 tells TensorBoard to drop what it has read from earlier files.
        self._write(Event(wall_time=time.time(), session_log=SessionLog(status=SessionLog.START)))
        with open_table(progress) as table:
            for row in table.rows():
                self.append(row)
        self._empty_older_files()

    def append(self, row: Row) -> None:
        event = Event(wall_time=time.time(), step=int(row["TotalEnvInteracts"]))
        for name, value in row.items():
            if not math.isnan(value):
                # A column may be named after a file, and so hold bytes that are not UTF-8.
                tag = name.encode(errors="backslashreplace").decode()
                event.summary.value.add(tag=tag, simple_value=value)
        self._write(event)

    def _write(self, event: Event) -> None:
        data = event.SerializeToString()
        record = b"".join(
            part + struct.pack("<I", _masked_crc(np.frombuffer(part, np.uint8)))
            for part in (struct.pack("<Q", len(data)), data)
        )
        self._add(record)

    def _add(self, content: bytes | memoryview) -> None:
        with writing(self.path), self.path.open("ab") as file:
            file.write(content)
        self.size += len(content)
        self.checksum = zlib.crc32(content, self.checksum)

    def _files(self) -> list[Path]:
        folder, name = self._first.parent, self._first.name
        return [*folder.glob(name), *folder.glob(f"{name}.{'[0-9]' * 9}")]

    def _begin_file(self) -> None:
        if self.path.exists():
            number = 0 if self.path == self._first else int(self.path.suffix[1:])
            self.path = self._first.with_name(f"{self._first.name}.{number + 1:09}")
        self.size = self.checksum = 0

    def _empty_older_files(self) -> None:
        for path in set(self._files()) - {self.path}:
            with writing(path):
                if (status := path.stat()).st_size:
                    path.write_bytes(b"")
                elif time.time() - status.st_mtime > _EMPTY_SECONDS:
                    with suppress(PermissionError):  # on Windows, a reader may still have it open
                        path.unlink()


@kernel()
def _masked_crc(data: NDArray[np.uint8]) -> int:
    """A TFRecord's CRC-32C. TensorBoard's version is in Python, and slows a fast run by 3%."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = (crc >> 1) ^ (0x82F63B78 * (crc & 1))
    crc ^= 0xFFFFFFFF
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
