"""`call_envs`: calling a method of the user's environment, and telling whether that changed it."""

import zlib
from pickle import PickleBuffer
from typing import Any, NamedTuple

import cloudpickle

from paceline.data.values import decode
from paceline.envs.api import layers_of, unwrapped
from paceline.errors import EnvError, did_you_mean

_SAMPLED_BYTES = 1 << 20  # a larger array is only sampled, so that it does not slow every call


class EnvCall(NamedTuple):
    """One `Trainer.call_envs`, as a checkpoint stores it."""

    rollout: int  # the number of the first rollout that the call affects
    name: str
    arguments: Any  # the pair (positional arguments, keywords), encoded for storage

    def make(self, env: Any) -> Any:
        """Call the method on the outermost wrapper that has it. A plain attribute is just read."""
        positional, keywords = decode(self.arguments)
        for layer in layers_of(env):
            if hasattr(layer, self.name):
                member = getattr(layer, self.name)
                is_call = callable(member) or positional or keywords
                return member(*positional, **keywords) if is_call else member
        base = unwrapped(env)
        hint = did_you_mean(self.name, (name for name in dir(base) if not name.startswith("_")))
        raise EnvError(f"Neither {type(base).__name__} nor its wrappers have {self.name!r}.{hint}")


class Answer(NamedTuple):
    """What one copy returned from a call, and whether the call changed that copy."""

    value: Any
    changed: bool | None  # None if unknown, as when some attributes could not be compared


class WatchedCall(EnvCall):
    """A call that compares the environment's attributes before and after, and gives an Answer."""

    def make(self, env: Any) -> Answer:
        before = _checksums(env)
        value = super().make(env)
        if _checksums(env) != before:
            return Answer(value, True)
        return Answer(value, None if None in before.values() else False)


def _checksums(env: Any) -> dict[tuple[int, str], int | None]:
    """A checksum of each attribute of each wrapper, and of any `env` that an adapter holds.
    Pickling the whole environment would not do: some pickle only their constructor's arguments."""
    layers = [env]
    for layer in layers:
        for inner in (getattr(layer, "__dict__", {}).get("env"), unwrapped(layer)):
            if inner is not None and all(inner is not known for known in layers):
                layers.append(inner)
    checksums = {}
    for number, layer in enumerate(layers):
        class_attributes = {
            name: value
            for name, value in vars(type(layer)).items()
            if not (name.startswith("_") or hasattr(value, "__get__"))
        }
        for name, value in (class_attributes | getattr(layer, "__dict__", {})).items():
            if all(value is not known for known in layers):
                checksums[number, name] = _checksum(value)
    return checksums


def _checksum(value: object) -> int | None:
    buffers: list[PickleBuffer] = []
    try:
        checksum = zlib.crc32(cloudpickle.dumps(value, 5, buffers.append))
    except Exception:  # the value cannot be pickled: a connection to a simulator, for example
        return None
    for content in (buffer.raw() for buffer in buffers):
        # The stride is odd so that it does not always land on the same byte of each number.
        stride = len(content) // _SAMPLED_BYTES | 1
        checksum = zlib.crc32(content[::stride].tobytes(), checksum)
    return checksum
