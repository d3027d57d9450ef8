"""Writing the steps that a server receives to Parquet files, for the option `record`."""

import bisect
import math
import threading
import time
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from paceline.data.decisions import Settled
from paceline.data.model_spec import ModelSpec
from paceline.data.storage import FORMAT, PARTIAL_SUFFIX, reading, write_atomically, writing
from paceline.errors import FileError, require
from paceline.relay.server.intake.journal import FILE_MODE, FOLDER_MODE, Upload
from paceline.relay.server.intake.recording_columns import (
    table_of_decisions,
    table_of_uploads,
    with_decision_columns,
)
from paceline.runs.folder import policy_folder
from paceline.runtime.files import delete_file, despite_readers

# A file grows until it has this many bytes of steps, or has been written this often. Larger files
# would make each upload wait longer.
_FILE_BYTES, _FILE_WRITES = 1 << 19, 1000
# Only these columns are dictionary-encoded. Trying it on the others would dominate a write's time.
_REPETITIVE = ["client", "episode", "step", "version", "side"]
_STAGED = ".staged"  # readers of Parquet skip names that begin with a dot


class Marks(NamedTuple):
    """How far a policy's recording has come. Each file's metadata holds these, as of its end."""

    uploads: int = 0  # the journal number of the last upload + 1
    decisions: int = 0  # the ledger's key of the last decision by id
    decisions_before: int = 0  # the same, as of the file's beginning


class _Growing(NamedTuple):
    """A policy's newest file, while steps are still added to it."""

    path: Path
    table: Any
    writes: int


class Recording:
    """A folder of Parquet files. At every moment, it holds each flushed step exactly once.

    Parquet cannot be appended to, and several files cannot be merged in one atomic step. So a
    flush replaces the newest file with a copy that has the new steps too.
    """

    def __init__(self, folder: Path, specs: Mapping[str, ModelSpec], most_mb: float | None) -> None:
        require("pyarrow", "relay", "Recording")
        self.failing = False  # whether the latest flush left steps unwritten
        self._folder, self._specs = folder, specs
        self._most_bytes = (most_mb or math.inf) * 2**20
        self._file_bytes = min(_FILE_BYTES, self._most_bytes / 4)
        self._waiting: dict[str, list[tuple[int, Upload]]] = {name: [] for name in specs}
        self._growing: dict[str, _Growing] = {}
        self._lock = threading.Lock()  # held while writing
        with writing(folder):
            for leftover in list(folder.glob(f"*/*{PARTIAL_SUFFIX}")):
                delete_file(leftover)
            files = sorted(folder.glob("*/*.parquet"), key=lambda file: file.name)
            _add_missing_columns(files)
            self._sizes = OrderedDict((file, file.stat().st_size) for file in files)
        self._bytes = sum(self._sizes.values())
        self._last_name = max((int(f.stem) for f in files if f.stem.isdecimal()), default=0)
        self._files = {
            name: [file for file in files if file.parent == policy_folder(folder, name)]
            for name in specs
        }
        self.marks = {name: _first_marks(self._files[name][::-1]) for name in specs}

    def add(self, number: int, upload: Upload) -> None:
        """Keep an upload for the next `flush`. `number` is its journal number, which must rise."""
        if len(upload.batch):
            self._waiting[upload.policy].append((number, upload))

    def flush(self) -> None:
        """Write every added upload. If several threads call this, one write may serve them all."""
        if not any(self._waiting.values()):
            return
        with self._lock:
            try:
                for policy, waiting in self._waiting.items():
                    if count := len(waiting):
                        uploads = [upload for _, upload in waiting[:count]]
                        marks = self.marks[policy]._replace(uploads=waiting[count - 1][0] + 1)
                        self._write(policy, table_of_uploads(self._specs[policy], uploads), marks)
                        del waiting[:count]  # other threads may have added uploads meanwhile
                self._delete_oldest()
            except FileError:
                self.failing = any(self._waiting.values())
                raise
            self.failing = False

    def decisions_per_file(self, policy: str) -> int:
        return int(self._file_bytes) // self._specs[policy].step_type.itemsize + 1

    def write_decisions(self, policy: str, settled: Settled) -> None:
        table = table_of_decisions(self._specs[policy], settled)
        with self._lock:
            self._write(policy, table, self.marks[policy]._replace(decisions=int(settled.keys[-1])))
            self._delete_oldest()

    def dropped_decisions(self, policy: str) -> int:
        """The key up to which this policy's decisions have made way for newer ones."""
        files = self._files[policy][:1]
        return _first_marks(files).decisions_before if files else self.marks[policy].decisions

    def find_decision(self, policy: str, key: int) -> dict[str, Any] | None:
        """The row of the decision with this key in the ledger."""
        import pyarrow.parquet as pq

        files = list(self._files[policy])
        # A file that cannot be read counts as early, since it is the oldest that get deleted.
        at = bisect.bisect_left(files, key, key=lambda file: _first_marks([file]).decisions)
        for file in files[at : at + 1]:
            with suppress(FileError), reading(file, "recording"):
                table = despite_readers(pq.ParquetFile, file).read()
                place = table["episode"].index(key).as_py()
                return dict(table.slice(place, 1).to_pylist()[0]) if place >= 0 else None
        return None

    def _write(self, policy: str, added: Any, marks: Marks) -> None:
        import pyarrow as pa

        folder, growing = policy_folder(self._folder, policy), self._growing.get(policy)
        if growing and growing.path.exists():  # a file that the user removed must not come back
            table = pa.concat_tables([growing.table, added]).combine_chunks()
            path, writes = growing.path, growing.writes + 1
        else:
            self._last_name = max(time.time_ns(), self._last_name + 1)  # clocks can go back
            path, table, writes = folder / f"{self._last_name}.parquet", added, 1
            marks = marks._replace(decisions_before=self.marks[policy].decisions)
        metadata = {name: str(n) for name, n in {"format": FORMAT, **marks._asdict()}.items()}
        with writing(folder):
            self._folder.mkdir(FOLDER_MODE, exist_ok=True)
            folder.mkdir(FOLDER_MODE, exist_ok=True)
            staged, size = _stage(path, table.replace_schema_metadata(metadata))
            if writes == 1:
                despite_readers(staged.replace, path)
            else:
                try:
                    staged.replace(path)
                except PermissionError:  # Windows keeps a file for its reader, so begin another
                    del self._growing[policy]
                    return self._write(policy, added, marks)
        if writes == 1:
            self._files[policy].append(path)
        self._bytes += size - self._sizes.pop(path, 0)
        self._sizes[path], self.marks[policy] = size, marks
        self._growing[policy] = _Growing(path, table, writes)
        if table.drop_columns("client").nbytes >= self._file_bytes or writes >= _FILE_WRITES:
            del self._growing[policy]

    def _delete_oldest(self) -> None:
        while self._bytes > self._most_bytes:
            oldest = next(iter(self._sizes))
            with writing(oldest):
                delete_file(oldest)
            self._bytes -= self._sizes.pop(oldest)
            for files in self._files.values():
                if files[:1] == [oldest]:
                    del files[0]


def _stage(path: Path, table: Any) -> tuple[Path, int]:
    """Write a file that can then take the place of `path` in one step. Returns it and its size."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    sink, staged = pa.BufferOutputStream(), path.with_name(_STAGED)
    pq.write_table(table, sink, use_dictionary=_REPETITIVE)
    content = bytes(sink.getvalue())
    write_atomically(staged, content)
    with suppress(OSError):  # the server warns elsewhere if permissions cannot be set
        staged.chmod(FILE_MODE)
    return staged, len(content)


def _first_marks(files: list[Path]) -> Marks:
    """The marks of the first of these files that can be read."""
    import pyarrow.parquet as pq

    for file in files:
        with suppress(FileError), reading(file, "recording"):
            metadata = despite_readers(pq.read_metadata, file).metadata or {}
            return Marks(*(int(metadata.get(name.encode(), 0)) for name in Marks._fields))
    return Marks()


def _add_missing_columns(files: list[Path]) -> None:
    """Give an earlier release's files the columns of decisions, as nulls.

    Readers take a folder's columns from its first file, and would leave the new ones out. That
    file is changed last, so the folder can be read meanwhile, and a later start can finish the job.
    """
    import pyarrow.parquet as pq

    def read_if_old(file: Path) -> Any:
        with suppress(FileError), reading(file, "recording"), pq.ParquetFile(file) as content:
            return None if "id" in content.schema_arrow.names else content.read()
        return None

    if files and read_if_old(files[0]) is not None:
        for file in reversed(files):
            if (table := read_if_old(file)) is not None:
                staged, _ = _stage(file, with_decision_columns(table))
                despite_readers(staged.replace, file)
