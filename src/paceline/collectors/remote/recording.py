"""Received steps as Parquet files."""

import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
from numpy.typing import NDArray

from paceline.blueprint import Blueprint
from paceline.errors import FileError, require
from paceline.spaces.tree import leaves, name_of
from paceline.storage import FORMAT, write_atomically, writing
from paceline.wire.fragments import Ending, Fragments

_FILE_BYTES, _FILE_UPLOADS, _FILE_SECONDS = 16 << 20, 10_000, 60.0


class Recording:
    """Each file is written whole, as a Parquet file that a kill left open cannot be read."""

    def __init__(
        self, folder: Path, blueprints: Mapping[str, Blueprint], warn: Callable[[str], None]
    ) -> None:
        require("pyarrow", "relay", "Recording")
        self._folder, self._blueprints, self._warn = folder, blueprints, warn
        self._waiting: list[tuple[str, str, Fragments]] = []
        self._bytes, self._written_at = 0, time.monotonic()
        self._lock = threading.Lock()  # held while writing, so that a slow disk slows senders

    def add(self, policy: str, client: str, fragments: Fragments) -> None:
        with self._lock:
            self._waiting.append((policy, client, fragments))
            self._bytes += fragments.steps.nbytes + fragments.finals.nbytes
            if (
                self._bytes >= _FILE_BYTES
                or len(self._waiting) >= _FILE_UPLOADS
                or time.monotonic() - self._written_at >= _FILE_SECONDS
            ):
                self._flush()

    def close(self) -> None:
        with self._lock:
            self._flush()

    def _flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        self._bytes, self._written_at = 0, time.monotonic()
        for policy, blueprint in self._blueprints.items():
            if own := [(client, part) for name, client, part in waiting if name == policy]:
                try:
                    self._write(policy, _as_parquet(blueprint, own))
                except FileError as error:
                    self._warn(f"Some steps were not recorded. {error}")

    def _write(self, policy: str, content: bytes) -> None:
        folder = self._folder / f"policy={quote(policy, safe='')}"
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / f"{time.time_ns()}.parquet", content)


def _as_parquet(blueprint: Blueprint, uploads: list[tuple[str, Fragments]]) -> bytes:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def column(values: NDArray[Any]) -> Any:
        flat = pa.array(values.ravel())
        return flat if values.ndim == 1 else pa.FixedSizeListArray.from_arrays(flat, values[0].size)

    fragments = Fragments.join([part for _, part in uploads])
    steps, heads, stops = fragments.steps, fragments.heads, fragments.stops
    lengths, places = heads["lengths"], np.arange(len(fragments))
    endings = np.zeros(len(fragments), np.uint8)
    endings[stops - 1] = heads["endings"]
    senders = np.repeat(np.arange(len(uploads)), [len(part) for _, part in uploads])
    actions = blueprint.actions.decode_batch(steps["actions"])
    arrays = {
        "episode": np.repeat(heads["episodes"], lengths),
        "step": places + np.repeat(heads["first_steps"] - (stops - lengths), lengths),
        "version": steps["versions"],
        "features": steps["features"],
        "pixels": steps["pixels"],
        "mask": steps["masks"],
        **{name_of(("action", *x.path)): x.pick(actions) for x in leaves(blueprint.actions.space)},
        "flat_action": steps["actions"],
        "log_prob": steps["log_probs"],
        "reward": steps["rewards"],
        "terminated": endings == Ending.TERMINATED,
        "truncated": endings == Ending.TRUNCATED,
    }
    columns = {"client": pa.array([client for client, _ in uploads]).take(senders)}
    columns |= {name: column(values) for name, values in arrays.items() if values.size}
    owners = pa.array(np.repeat(np.arange(len(heads)), lengths), mask=~arrays["truncated"])
    for name in ("features", "pixels"):
        if (finals := fragments.finals[name]).size:  # Parquet has no nulls among fixed-size lists
            lists = column(finals).cast(pa.list_(pa.from_numpy_dtype(finals.dtype)))
            columns[f"final_{name}"] = lists.take(owners)
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns, metadata={"format": str(FORMAT)}), sink)
    return bytes(sink.getvalue())
