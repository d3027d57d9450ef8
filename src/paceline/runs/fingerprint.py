"""Fingerprints and labels, which tell apart Python objects that config.toml cannot hold."""

import hashlib
import json
from collections.abc import Mapping
from functools import partial
from types import FunctionType, MethodType

DIGITS = 12
# Pairs of an object's labels before and after a run in this process used the object.
_USED: set[tuple[str, str]] = set()


def fingerprint(value: object) -> str:
    """A digest of content and code, which is the same in any process and at any path."""
    from paceline.runs.hasher import ContentHasher  # imports joblib, which most runs never need

    return str(ContentHasher().hash(value))[:DIGITS]


def label(value: object) -> str:
    """An object's name followed by its fingerprint: `Maze #1c291ca3b0f4`."""
    return f"{_name(value)} #{fingerprint(value)}"


def plain_label(value: object, name: str = "value") -> str:
    """A name and a digest of a JSON value. No upgrade of Python or a library changes it."""
    text = json.dumps(value, sort_keys=True, default=str)
    return f"{name} #{hashlib.sha256(text.encode()).hexdigest()[:DIGITS]}"


def changed_options(now: Mapping[str, str], *earlier: Mapping[str, str]) -> list[str]:
    """The options whose label in `now` differs from their label in `earlier`.

    Each option is compared with the first mapping in `earlier` that has a label for it. Checkpoints
    of release 0.2 hold digests without a name, which are skipped.
    """
    changed = []
    for option, present in now.items():
        known = [labels[option] for labels in earlier if " #" in labels.get(option, "")]
        if known and _differ(known[0], present):
            changed.append(option)
    return changed


def note_use(before: Mapping[str, str], after: Mapping[str, str]) -> None:
    """Record objects' labels before and after a run, since using an object can change its label."""
    _USED.update((before[option], after[option]) for option in before.keys() & after.keys())


def as_before_use(labels: Mapping[str, str], stored: Mapping[str, str]) -> dict[str, str]:
    """Give each object its `stored` label back if only the run's own use has changed it."""
    return {
        option: stored[option] if (stored.get(option), present) in _USED else present
        for option, present in labels.items()
    }


def _differ(first: str, second: str) -> bool:
    """Compare two labels by their digests, or by name if one has release 0.2's shorter digest."""
    first_name, _, first_digest = first.rpartition(" #")
    second_name, _, second_digest = second.rpartition(" #")
    if len(first_digest) != len(second_digest):
        return first_name != second_name
    return first_digest != second_digest


def _name(value: object) -> str:
    if isinstance(value, partial):
        return f"{_name(value.func)}(...)"
    if isinstance(value, type | FunctionType | MethodType):
        return value.__qualname__
    return f"{type(value).__qualname__}(...)"
