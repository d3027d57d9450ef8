"""Telling a `call_envs` that changes an environment from one that only reads it."""

import zlib
from pickle import PickleBuffer
from typing import Any, NamedTuple

import cloudpickle

from paceline.envs.calls import EnvCall

_SAMPLED_BYTES = 1 << 20  # of each array, so that a data set does not make every call slow


class Answer(NamedTuple):
    """One copy's part in a call."""

    value: Any
    changed: bool | None  # None if no change shows, but some of the environment is out of sight


class WatchedCall(EnvCall):
    """A call that compares the environment's attributes before and after, and gives an Answer."""

    def make(self, env: Any) -> Answer:
        before = _checksums(env)
        value = super().make(env)
        if _checksums(env) != before:
            return Answer(value, True)
        return Answer(value, None if None in before.values() else False)


def _checksums(env: Any) -> dict[tuple[int, str], int | None]:
    """Of each attribute of each layer. An environment's own pickle may hold only its arguments."""
    layers = [env]
    for layer in layers:
        inner = [getattr(layer, "__dict__", {}).get("env"), getattr(layer, "unwrapped", None)]
        for candidate in inner:
            if candidate is not None and all(candidate is not known for known in layers):
                layers.append(candidate)
    found = {}
    for number, layer in enumerate(layers):
        of_class = {
            name: value
            for name, value in vars(type(layer)).items()
            if not (name.startswith("_") or hasattr(value, "__get__"))
        }
        for name, value in (of_class | getattr(layer, "__dict__", {})).items():
            if all(value is not other for other in layers):
                found[number, name] = _checksum(value)
    return found


def _checksum(value: Any) -> int | None:
    buffers: list[PickleBuffer] = []
    try:
        checksum = zlib.crc32(cloudpickle.dumps(value, 5, buffers.append))
    except Exception:  # such as a connection to a simulator
        return None
    for content in (buffer.raw() for buffer in buffers):
        stride = len(content) // _SAMPLED_BYTES | 1  # odd, to meet every byte of a number
        checksum = zlib.crc32(content[::stride].tobytes(), checksum)
    return checksum
