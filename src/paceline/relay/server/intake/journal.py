"""Keeping uploads across a restart, so that the learner gets each exactly once.

Every upload is appended to the `Journal`. A checkpoint stores the queued steps as a `Backlog`, with
the journal's position at that time, the mark. A restart queues the backlog and the entries after
the mark. The `SequenceTracker` recognises an upload that a client sends again.
"""

import math
import os
import struct
import threading
import time
import zlib
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from io import FileIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline.data.model_spec import ModelSpec
from paceline.data.sample_batch import SampleBatch
from paceline.data.storage import reading, writing
from paceline.runtime.files import delete_file
from paceline.wire import relay_pb2 as pb
from paceline.wire.codec import decode_fragments, encode_fragments
from paceline.wire.protocol import LONGEST_FRAGMENT

FILE_MODE, FOLDER_MODE = 0o600, 0o700  # only the server's user may read what agents have sent
MOST_CLIENTS = 10_000
_PRESENT_SECONDS = 5.0  # an Agent calls at least about once a second
_HEAD = struct.Struct("<QI")  # before each journal entry: its length and its CRC-32
# A restart reads the whole journal, so a checkpoint is written once it reaches either limit.
_MOST_BYTES, _MOST_ENTRIES = 256 << 20, 20_000
# Stored uploads get the loosest limits, since the server's options may have changed meanwhile.
_ANY_FRAGMENTS = pb.Terms(longest_fragment=LONGEST_FRAGMENT)
_PIECE_BYTES = 1 << 20  # a checkpoint joins small uploads into pieces of about this size


class Upload(NamedTuple):
    """One client's steps. They are stored as an ExchangeRequest, whose format never changes."""

    policy: str
    client: str
    sequence: int  # the request's number, or 0 for steps in which the server chose the actions
    batch: SampleBatch

    def encode(self) -> bytes:
        caller = pb.Caller(policy=self.policy, client=self.client, sequence=self.sequence)
        fragments = encode_fragments(self.batch) if len(self.batch) else None
        return pb.ExchangeRequest(caller=caller, fragments=fragments).SerializeToString()

    @classmethod
    def decode(cls, data: bytes, specs: Mapping[str, ModelSpec]) -> "Upload":
        request = pb.ExchangeRequest.FromString(data)
        caller, spec = request.caller, specs[request.caller.policy]
        if request.HasField("fragments"):
            batch = decode_fragments(request.fragments, spec, _ANY_FRAGMENTS)
        else:  # all of the upload's steps had expired
            batch = SampleBatch.of_episodes(np.zeros(0, spec.step_type), np.zeros(0, np.intp))
        return cls(caller.policy, caller.client, caller.sequence, batch)


class Journal:
    """An append-only log on disk, whose entries are numbered from 0. Not thread-safe.

    Each file is named after the number of its first entry.
    """

    def __init__(self, path: Path) -> None:
        self.count = 0  # the number of the next entry
        self._path = path
        self._file: FileIO | None = None
        self._bytes, self._entries, self._began_at = 0, 0, 0.0  # since the latest `mark`
        with writing(path):
            path.mkdir(FOLDER_MODE, exist_ok=True)

    def read(self, least_count: int) -> Iterator[tuple[int, bytes]]:
        """Yield the number and content of each entry on disk. Afterwards, numbering continues
        after the last of them, or from `least_count` if that is higher."""
        self.count = least_count
        for path in self._files():
            with reading(path, "journal"):
                number, content = int(path.stem), path.read_bytes()
            for entry in _whole_entries(content):
                yield number, entry
                number += 1
            self.count = max(self.count, number)

    def append(self, entry: bytes) -> int:
        """Hand the whole entry to the operating system, and return the entry's number."""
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
        """Whether the journal has grown much since the latest `mark`, or its first entry since
        then is `seconds` old."""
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
                    delete_file(path)

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            file.close()

    def _files(self) -> list[Path]:
        return sorted(path for path in self._path.glob("*.journal") if path.stem.isdecimal())


def _whole_entries(content: bytes) -> Iterator[bytes]:
    """A file's entries, without a last one that a kill or a full disk has cut off. No client was
    told that such an entry had been stored."""
    start = _HEAD.size
    while start < len(content):
        length, checksum = _HEAD.unpack_from(content, start - _HEAD.size)
        entry = content[start : start + length]
        if not entry or zlib.crc32(entry) != checksum:
            return
        yield entry
        start += length + _HEAD.size


class Backlog:
    """The part of a checkpoint that holds the queues, as they were at a mark in the journal."""

    def __init__(self) -> None:
        self.mark = 0
        self.pieces: list[NDArray[np.uint8]] = []  # encoded uploads
        self.keys: dict[str, int] = {}  # for each policy, the last decision by id that was queued

    def add(self, policy: str, batches: list[SampleBatch]) -> None:
        start = size = 0
        for stop, batch in enumerate(batches, 1):
            size += batch.steps.nbytes
            if size >= _PIECE_BYTES or stop == len(batches):
                piece = Upload(policy, "", 0, SampleBatch.join(batches[start:stop]))
                self.pieces.append(np.frombuffer(piece.encode(), np.uint8))
                start, size = stop, 0

    def describe(self) -> dict[str, Any]:
        return {"mark": self.mark, "queued": self.pieces, "keys": list(self.keys.items())}

    def restore(self, saved: Mapping[str, Any]) -> None:
        self.mark, self.pieces = int(saved["mark"]), list(saved["queued"])
        self.keys = dict(saved.get("keys", ()))


class SequenceTracker:
    """The number of each client's latest upload that took effect. Checkpoints store these."""

    def __init__(self) -> None:
        # Each client's latest sequence number and the time of its last call, least recent first.
        self._clients: OrderedDict[str, tuple[int, float]] = OrderedDict()
        self._lock = threading.Lock()

    def note(self, client: str, sequence: int = 0, *, present: bool = True) -> int:
        """Note that a client has called, and that its upload `sequence` took effect. Returns the
        client's highest sequence number so far. `present` is False when replaying the journal."""
        with self._lock:
            latest = max(sequence, self._clients.pop(client, (0, 0.0))[0])
            self._clients[client] = (latest, time.monotonic() if present else -math.inf)
            if len(self._clients) > MOST_CLIENTS:
                self._clients.popitem(last=False)
            return latest

    def count_present(self) -> int:
        since = time.monotonic() - _PRESENT_SECONDS
        with self._lock:
            return sum(called > since for _, called in self._clients.values())

    def describe(self) -> list[tuple[str, int]]:
        """Return pairs, not a dict: a client's name could be a key that checkpoints reserve."""
        with self._lock:
            return [(client, latest) for client, (latest, _) in self._clients.items() if latest]

    def restore(self, sequences: Iterable[tuple[str, int]]) -> None:
        self._clients = OrderedDict((c, (int(latest), -math.inf)) for c, latest in sequences)
