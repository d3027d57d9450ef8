"""Policies and checkpoints on disk: safetensors for the arrays, JSON for the rest, no pickle."""

import errno
import json
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from paceline.errors import MALFORMED, FileError
from paceline.runtime.files import despite_readers

PathLike = str | os.PathLike[str]

FORMAT = 1
PARTIAL_SUFFIX = ".partial"
DAMAGED_SUFFIX = ".damaged"
_ARRAY = "$array"
# safetensors refuses a header of 100 MB, so long JSON is stored as a tensor of bytes instead.
_LONGEST_TREE, _LONG_TREE = 10_000_000, "$tree"
_UNREADABLE = (safetensors.SafetensorError, *MALFORMED)


class DamagedFileError(FileError):
    """A file's content is corrupt. The caller may fall back on an earlier copy."""


@contextmanager
def writing(target: Path | str) -> Iterator[None]:
    """Turn an OSError in the block, such as a full disk, into a FileError that names `target`."""
    try:
        yield
    except OSError as error:
        fix = "make room" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "put that right"
        raise FileError(
            f"Cannot write {target}: {error.strerror or error}. Choose another place or {fix}, "
            "then try again."
        ) from None


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Open a temporary file for writing, and atomically move it to `path` if the block succeeds."""
    partial = path.with_name(path.name + PARTIAL_SUFFIX)
    with writing(path):
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            despite_readers(partial.replace, path)
        finally:
            partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


def write_tree(path: Path, kind: str, tree: dict[str, Any]) -> None:
    """Store nested dicts and lists whose leaves are JSON values or arrays."""
    arrays: dict[str, NDArray[Any]] = {}

    def set_aside(value: Any, name: str) -> Any:
        if isinstance(value, np.ndarray):
            if name in arrays:  # keys may contain a slash, so two paths can be spelled alike
                name += f"#{len(arrays)}"
            arrays[name] = np.ascontiguousarray(value, value.dtype.newbyteorder("="))
            return {_ARRAY: name}
        if isinstance(value, dict):
            return {key: set_aside(part, f"{name}/{key}") for key, part in value.items()}
        if isinstance(value, list | tuple):
            return [set_aside(part, f"{name}/{index}") for index, part in enumerate(value)]
        return value

    text = json.dumps(set_aside(tree, kind))
    if len(text) > _LONGEST_TREE:
        arrays[_LONG_TREE], text = np.frombuffer(text.encode(), np.uint8), ""
    metadata = {"kind": kind, "format": str(FORMAT), "tree": text}
    metadata["checksum"] = _checksum(text, arrays)
    write_atomically(path, safetensors.numpy.save(arrays, metadata))


@contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    """Turn a failure to read or parse `path` in the block into a FileError that names the file."""
    try:
        yield
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error.strerror or error}.") from None
    except _UNREADABLE as error:
        raise DamagedFileError(
            f"{path} is not a whole Paceline {kind}: it is cut off, damaged or of another kind "
            f"({error}). Paceline reads safetensors files only, and never a pickle."
        ) from None


def read_tree(path: Path, kind: str, *other_kinds: str) -> dict[str, Any]:
    with reading(path, kind), safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata() or {}
        if metadata.get("kind") not in (kind, *other_kinds):
            raise ValueError(f"it is marked as {metadata.get('kind', 'nothing')}")
        check_format(path, int(metadata["format"]))
        arrays = {name: np.array(file.get_tensor(name)) for name in file.keys()}  # noqa: SIM118
        text = metadata["tree"]
        if "checksum" in metadata and metadata["checksum"] != _checksum(text, arrays):
            raise DamagedFileError(f"{path} is damaged: its content does not match its checksum.")

        def bring_back(entry: dict[str, Any]) -> Any:
            return arrays[entry[_ARRAY]] if _ARRAY in entry else entry

        return dict(json.loads(text or arrays[_LONG_TREE].tobytes(), object_hook=bring_back))


def check_format(path: Path, version: object) -> None:
    if not isinstance(version, int) or version < 1:
        raise DamagedFileError(f"{path} is damaged: no release writes format {version!r}.")
    if version > FORMAT:
        raise FileError(
            f"{path} has format {version}, and this Paceline reads format {FORMAT}. "
            "It comes from a newer release: upgrade Paceline to open it."
        )


def _checksum(tree: str, arrays: dict[str, NDArray[Any]]) -> str:
    """CRC-32 of the JSON, then of each tensor's name, type, shape and bytes, in order of name."""
    checksum = zlib.crc32(tree.encode())
    for name, array in sorted(arrays.items()):
        checksum = zlib.crc32(f"{name} {array.dtype.name} {array.shape}".encode(), checksum)
        checksum = zlib.crc32(array.data, checksum)
    return f"{checksum:08x}"
