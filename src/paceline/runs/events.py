"""The rows of progress.txt as TensorBoard events."""

import math
import struct
import time
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tensorboard.compat.proto.event_pb2 import Event

from paceline.data.storage import writing
from paceline.runs.progress import Row, open_table
from paceline.runtime.jit import kernel

_BLOCK_BYTES = 1 << 20


class EventLog:
    """An events file, with the size and checksum by which a resume knows it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.size = self.checksum = 0

    def carry_on(self, size: int, checksum: int | None) -> bool:
        """Go on from where a checkpoint saw the file end, if it is as it was up to there."""
        with writing(self._path), self._path.open("a+b") as file:
            file.truncate(min(size, file.tell()))
            file.seek(0)
            while block := file.read(_BLOCK_BYTES):
                self._count(block)
        return 0 < size == self.size and checksum in (None, self.checksum)

    def rewrite(self, progress: Path) -> None:
        """Begin again with the rows so far. TensorBoard reads nothing beyond a damaged event."""
        with writing(self._path):
            self._path.write_bytes(b"")
        self.size = self.checksum = 0
        self._write(Event(wall_time=time.time(), file_version="brain.Event:2"))
        with open_table(progress) as table:
            for row in table.rows():
                self.append(row)

    def append(self, row: Row) -> None:
        event = Event(wall_time=time.time(), step=int(row["TotalEnvInteracts"]))
        for name, value in row.items():
            if not math.isnan(value):
                event.summary.value.add(tag=name, simple_value=value)
        self._write(event)

    def _write(self, event: Event) -> None:
        data = event.SerializeToString()
        record = b"".join(
            part + struct.pack("<I", _masked_crc(np.frombuffer(part, np.uint8)))
            for part in (struct.pack("<Q", len(data)), data)
        )
        with writing(self._path), self._path.open("ab") as file:
            file.write(record)
        self._count(record)

    def _count(self, written: bytes) -> None:
        self.size += len(written)
        self.checksum = zlib.crc32(written, self.checksum)


@kernel()
def _masked_crc(data: NDArray[np.uint8]) -> int:
    """A TFRecord's CRC-32C. TensorBoard's own is in Python, and would slow a fast run by 3%."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = (crc >> 1) ^ (0x82F63B78 * (crc & 1))
    crc ^= 0xFFFFFFFF
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
