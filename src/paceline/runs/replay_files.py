"""Replay buffers in a run's folder, so that a checkpoint writes only the slots that are new."""

import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from paceline.data.replay_buffer import Bytes, ReplayBuffer
from paceline.data.storage import DamagedFileError, read_tree, reading, write_tree, writing
from paceline.errors import FileError
from paceline.runs.folder import CHECKPOINT, RunFolder
from paceline.runtime.files import delete_file

_KEY, _KIND = "replay", "segment of replay"
_SEGMENTS, _LEAST_BYTES = 256, 1 << 17  # segments in a full buffer; a segment's smallest size


class ReplayFiles:
    """The files that hold a run's replay buffers.

    A buffer is cut into segments. Each full segment is a file that never changes, and is on disk
    before a checkpoint names it. The slots after the last full segment go in the checkpoint."""

    def __init__(
        self, folder: RunFolder, buffers: Mapping[str, ReplayBuffer], warn: Callable[[str], None]
    ) -> None:
        self._folder, self._path, self._buffers = folder, folder.root / "replay", buffers
        self._warn = warn
        self._files: dict[str, dict[int, str]] = {name: {} for name in buffers}  # by segment number
        # Each buffer's last seen `rewinds`. A rewind reuses slot numbers, so files are rewritten.
        self._rewinds = dict.fromkeys(buffers, 0)
        self._named_by: dict[Path, set[str]] = {}  # the segment files that each checkpoint needs

    def write(self) -> dict[str, Any]:
        """Write the segments that have filled. Returns the entries to add to the checkpoint."""
        entries = {name: self._write(index, name) for index, name in enumerate(self._buffers)}
        return {_KEY: entries} if entries else {}

    def prune(self) -> None:
        """Delete the segment files that no checkpoint names. Call it after each checkpoint."""
        if not self._path.exists():
            return
        *earlier, latest = self._folder.checkpoints()
        self._named_by = {
            path: self._named_by[path] if path in self._named_by else _named_by(path)
            for path in earlier
        }
        self._named_by[latest] = {f for files in self._files.values() for f in files.values()}
        kept = set[str]().union(*self._named_by.values())
        with writing(self._path):
            for path in self._path.glob("segment-*"):
                if path.name not in kept:
                    delete_file(path)

    def restore(self, checkpoint: dict[str, Any]) -> None:
        for name, buffer in self._buffers.items():
            entry = checkpoint[_KEY][name]
            files = {int(segment): Path(file).name for segment, file in entry["files"].items()}
            tail, faults = _checked(entry["tail"], buffer), list[str]()
            buffer.keep_latest(0)
            for file in files.values():
                try:
                    buffer.append(self._read(file, buffer))
                except DamagedFileError as error:
                    faults.append(str(error))
                    buffer.break_off()
            buffer.append(tail)
            buffer.renumber(int(entry["added"]))
            # The first file may begin with slots that the buffer had already overwritten.
            buffer.keep_latest(int(entry.get("held", buffer.capacity)))
            intact = entry["capacity"] == buffer.capacity and not faults
            self._files[name], self._rewinds[name] = files if intact else {}, buffer.rewinds
            if faults:
                self._warn(
                    f"The replay buffer has lost {len(faults)} of its {len(files)} files. The run "
                    "goes on without their steps, so it will differ from an unbroken one. "
                    + faults[0]
                )

    def _write(self, index: int, name: str) -> dict[str, Any]:
        buffer, earlier = self._buffers[name], self._files[name]
        if self._rewinds[name] != buffer.rewinds:
            earlier, self._rewinds[name] = {}, buffer.rewinds
        size = max(1, buffer.capacity // _SEGMENTS, _LEAST_BYTES // buffer.bytes.shape[1])
        oldest, full = buffer.added - len(buffer), buffer.added // size
        files = {}
        for segment in range(oldest // size, full):
            if segment not in earlier:
                slots = buffer.copy_out(max(segment * size, oldest), (segment + 1) * size)
                file = f"segment-{index}-{segment:09}-{zlib.crc32(slots.data):08x}.safetensors"
                with writing(self._path):
                    self._path.mkdir(exist_ok=True)
                write_tree(self._path / file, _KIND, {"slots": slots})
                earlier[segment] = file
            files[segment] = earlier[segment]
        self._files[name] = files
        tail = buffer.copy_out(max(full * size, oldest), buffer.added)
        counts = {"capacity": buffer.capacity, "added": buffer.added, "held": len(buffer)}
        return counts | {"files": files, "tail": tail}

    def _read(self, file: str, buffer: ReplayBuffer) -> Bytes:
        path = self._path / file
        if not path.exists():
            raise DamagedFileError(f"{path} is missing.")
        tree = read_tree(path, _KIND)
        with reading(path, _KIND):
            return _checked(tree["slots"], buffer)


def _checked(slots: Bytes, buffer: ReplayBuffer) -> Bytes:
    if slots.dtype != buffer.bytes.dtype or slots.shape[1:] != buffer.bytes.shape[1:]:
        raise ValueError("its replayed steps do not fit the spaces")
    return slots


def _named_by(checkpoint: Path) -> set[str]:
    with suppress(FileError), reading(checkpoint, CHECKPOINT):  # a damaged one needs no files
        entries = read_tree(checkpoint, CHECKPOINT)[_KEY].values()
        return {file for entry in entries for file in entry["files"].values()}
    return set()
