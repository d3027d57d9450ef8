"""Writing the steps that a server receives to Parquet files, for the option `record`."""

import math
import threading
import time
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline.data.model_spec import ModelSpec
from paceline.data.sample_batch import Ending, SampleBatch
from paceline.data.sources import Source, encode_versions
from paceline.data.spaces.tree import leaves, name_of
from paceline.data.storage import FORMAT, PARTIAL_SUFFIX, reading, write_atomically, writing
from paceline.errors import FileError, require
from paceline.relay.server.intake.journal import FILE_MODE, FOLDER_MODE, Upload
from paceline.runs.folder import policy_folder
from paceline.runtime.files import despite_readers

# A file grows until it has this many bytes of steps, or has been written this often. Larger files
# would make each upload wait longer.
_FILE_BYTES, _FILE_WRITES = 1 << 19, 1000
# Only these columns are dictionary-encoded. Trying it on the others would dominate a write's time.
_REPETITIVE = ["client", "episode", "step", "version"]
_STAGED = ".staged"  # readers of Parquet skip names that begin with a dot
_UPLOADS = b"uploads"  # metadata key; its value is the journal number of a file's last upload + 1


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
                leftover.unlink()
            files = sorted(folder.glob("*/*.parquet"), key=lambda file: file.name)
            self._sizes = OrderedDict((file, file.stat().st_size) for file in files)
        self._bytes = sum(self._sizes.values())
        self._last_name = max((int(f.stem) for f in files if f.stem.isdecimal()), default=0)

    def first_unrecorded(self, policy: str) -> int:
        """The journal number from which this policy's uploads are missing from the recording."""
        import pyarrow.parquet as pq

        folder = policy_folder(self._folder, policy)
        for file in reversed(self._sizes):
            if file.parent == folder:
                with suppress(FileError), reading(file, "recording"):
                    return int((pq.read_metadata(file).metadata or {}).get(_UPLOADS, 0))
        return 0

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
                        self._write(policy, waiting[:count])
                        del waiting[:count]  # other threads may have added uploads meanwhile
                self._delete_oldest()
            except FileError:
                self.failing = any(self._waiting.values())
                raise
            self.failing = False

    def _write(self, policy: str, uploads: list[tuple[int, Upload]]) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        folder, growing = policy_folder(self._folder, policy), self._growing.get(policy)
        table = _as_table(self._specs[policy], [upload for _, upload in uploads])
        if growing and growing.path.exists():  # a file that the user removed must not come back
            table = pa.concat_tables([growing.table, table]).combine_chunks()
            path, writes = growing.path, growing.writes + 1
        else:
            self._last_name = max(time.time_ns(), self._last_name + 1)  # clocks can go back
            path, writes = folder / f"{self._last_name}.parquet", 1
        metadata = {"format": str(FORMAT), _UPLOADS: str(uploads[-1][0] + 1)}
        sink = pa.BufferOutputStream()
        pq.write_table(table.replace_schema_metadata(metadata), sink, use_dictionary=_REPETITIVE)
        content = bytes(sink.getvalue())
        with writing(folder):
            self._folder.mkdir(FOLDER_MODE, exist_ok=True)
            folder.mkdir(FOLDER_MODE, exist_ok=True)
            write_atomically(folder / _STAGED, content)
            with suppress(OSError):  # the server warns elsewhere if permissions cannot be set
                (folder / _STAGED).chmod(FILE_MODE)
            despite_readers((folder / _STAGED).replace, path)
        self._bytes += len(content) - self._sizes.pop(path, 0)
        self._sizes[path] = len(content)
        self._growing[policy] = _Growing(path, table, writes)
        if table.drop_columns("client").nbytes >= self._file_bytes or writes >= _FILE_WRITES:
            del self._growing[policy]

    def _delete_oldest(self) -> None:
        while self._bytes > self._most_bytes:
            oldest = next(iter(self._sizes))
            with writing(oldest):
                oldest.unlink(missing_ok=True)
            self._bytes -= self._sizes.pop(oldest)


def _as_table(spec: ModelSpec, uploads: list[Upload]) -> Any:
    import pyarrow as pa

    def column(values: NDArray[Any]) -> Any:
        flat = pa.array(values.ravel())
        return flat if values.ndim == 1 else pa.FixedSizeListArray.from_arrays(flat, values[0].size)

    batch = SampleBatch.join([upload.batch for upload in uploads])
    steps, heads, stops = batch.steps, batch.heads, batch.stops
    lengths, places = heads["lengths"], np.arange(len(batch))
    endings = np.zeros(len(batch), np.uint8)
    endings[stops - 1] = heads["endings"]
    senders = np.repeat(np.arange(len(uploads)), [len(upload.batch) for upload in uploads])
    actions = spec.actions.decode_batch(steps["actions"])
    arrays = {
        "episode": np.repeat(heads["episodes"], lengths),
        "step": places + np.repeat(heads["first_steps"] - (stops - lengths), lengths),
        "version": encode_versions(steps),
        "recorded": steps["sources"] == Source.RECORDED.value,
        "features": steps["features"],
        "pixels": steps["pixels"],
        "mask": steps["masks"],
        **{name_of(("action", *x.path)): x.pick(actions) for x in leaves(spec.actions.space)},
        "flat_action": steps["actions"],
        "log_prob": steps["log_probs"],
        "reward": steps["rewards"],
        "terminated": endings == Ending.TERMINATED,
        "truncated": endings == Ending.TRUNCATED,
    }
    columns = {"client": pa.array([upload.client for upload in uploads]).take(senders)}
    columns |= {name: column(values) for name, values in arrays.items() if values.size}
    # For each truncated step, the index of its final observation; null for every other step.
    final_rows = pa.array(np.repeat(np.arange(len(heads)), lengths), mask=~arrays["truncated"])
    for field, name in (("features", "features"), ("pixels", "pixels"), ("masks", "mask")):
        if (finals := batch.finals[field]).size:  # Parquet has no nulls among fixed-size lists
            lists = column(finals).cast(pa.list_(pa.from_numpy_dtype(finals.dtype)))
            columns[f"final_{name}"] = lists.take(final_rows)
    return pa.table(columns)
