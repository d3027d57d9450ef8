"""Received steps as Parquet files."""

import math
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.data.model_spec import ModelSpec
from paceline.data.sample_batch import Ending, SampleBatch
from paceline.data.spaces.tree import leaves, name_of
from paceline.data.storage import FORMAT, write_atomically, writing
from paceline.errors import FileError, require
from paceline.relay.server.options import ServeOptions
from paceline.runs.folder import policy_folder
from paceline.wire.protocol import RECORDED

_FILE_BYTES, _FILE_UPLOADS = 16 << 20, 10_000


class Recording:
    """A folder of Parquet files. Each is written whole, as one that a kill left open is lost."""

    def __init__(
        self,
        folder: Path,
        specs: Mapping[str, ModelSpec],
        options: ServeOptions,
        warn: Callable[[str], None],
    ) -> None:
        require("pyarrow", "relay", "Recording")
        self._folder, self._specs, self._warn = folder, specs, warn
        self._seconds = max(options.checkpoint_every, 1.0)
        self._most_bytes = (options.max_record_mb or math.inf) * 2**20
        self._file_bytes = min(_FILE_BYTES, self._most_bytes / 4)
        self._waiting: list[tuple[str, str, SampleBatch]] = []
        self._bytes, self._written_at = 0, time.monotonic()
        self._lock = threading.Lock()  # held while writing, so that a slow disk slows senders

    def add(self, policy: str, client: str, batch: SampleBatch) -> None:
        with self._lock:
            self._waiting.append((policy, client, batch))
            self._bytes += batch.steps.nbytes + batch.finals.nbytes
            if self._bytes >= self._file_bytes or len(self._waiting) >= _FILE_UPLOADS:
                self._flush()

    def flush_if_due(self) -> None:
        if self._waiting and time.monotonic() - self._written_at >= self._seconds:
            with self._lock:
                self._flush()

    def close(self) -> None:
        with self._lock:
            self._flush()

    def _flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        self._bytes, self._written_at = 0, time.monotonic()
        for policy, spec in self._specs.items():
            if own := [(client, part) for name, client, part in waiting if name == policy]:
                try:
                    self._write(policy, _as_parquet(spec, own))
                except FileError as error:
                    self._warn(f"Some steps were not recorded. {error}")

    def _write(self, policy: str, content: bytes) -> None:
        folder = policy_folder(self._folder, policy)
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / f"{time.time_ns()}.parquet", content)
        if self._most_bytes < math.inf:
            with writing(folder):
                self._delete_oldest()

    def _delete_oldest(self) -> None:
        room = self._most_bytes
        for file in sorted(self._folder.glob("*/*.parquet"), key=lambda f: f.name, reverse=True):
            if (room := room - file.stat().st_size) < 0:
                file.unlink()


def _as_parquet(spec: ModelSpec, uploads: list[tuple[str, SampleBatch]]) -> bytes:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def column(values: NDArray[Any]) -> Any:
        flat = pa.array(values.ravel())
        return flat if values.ndim == 1 else pa.FixedSizeListArray.from_arrays(flat, values[0].size)

    batch = SampleBatch.join([part for _, part in uploads])
    steps, heads, stops = batch.steps, batch.heads, batch.stops
    lengths, places = heads["lengths"], np.arange(len(batch))
    endings = np.zeros(len(batch), np.uint8)
    endings[stops - 1] = heads["endings"]
    senders = np.repeat(np.arange(len(uploads)), [len(part) for _, part in uploads])
    actions = spec.actions.decode_batch(steps["actions"])
    arrays = {
        "episode": np.repeat(heads["episodes"], lengths),
        "step": places + np.repeat(heads["first_steps"] - (stops - lengths), lengths),
        "version": steps["versions"],
        "recorded": steps["versions"] == RECORDED,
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
    columns = {"client": pa.array([client for client, _ in uploads]).take(senders)}
    columns |= {name: column(values) for name, values in arrays.items() if values.size}
    owners = pa.array(np.repeat(np.arange(len(heads)), lengths), mask=~arrays["truncated"])
    for field, name in (("features", "features"), ("pixels", "pixels"), ("masks", "mask")):
        if (finals := batch.finals[field]).size:  # Parquet has no nulls among fixed-size lists
            lists = column(finals).cast(pa.list_(pa.from_numpy_dtype(finals.dtype)))
            columns[f"final_{name}"] = lists.take(owners)
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns, metadata={"format": str(FORMAT)}), sink)
    return bytes(sink.getvalue())
