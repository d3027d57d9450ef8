"""Reading the config.json of RelayRL."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from paceline.errors import FileError
from paceline.runs.config_file import ConfigFile, reading_options
from paceline.wire.protocol import join_address

Key = tuple[str, ...]

_ALGORITHM: Key = ("algorithms", "REINFORCE")
_SERVER: Key = ("server", "training_server")
_OPTIONS = {
    "discrete": "discrete",
    "seed": "seed",
    "traj_per_epoch": "episodes_per_update",
    "gamma": "gamma",
    "lam": "lam",
    "pi_lr": "lr",
    "vf_lr": "vf_lr",
    "train_vf_iters": "vf_iters",
}
_HIDDEN = (128, 128)  # RelayRL's network is fixed


def read_relayrl(path: Path) -> tuple[ConfigFile, list[str]]:
    """Our options for what it sets, and a notice that names the keys that have no effect."""
    entries = dict(_flatten(_load(path), ()))
    if not any(key[:2] in (_ALGORITHM, _SERVER) for key in entries):
        raise FileError(
            f"{path} has neither {'.'.join(_ALGORITHM)} nor {'.'.join(_SERVER)}, so it is not a "
            "RelayRL config.json. Paceline's own files of options are TOML."
        )
    values: dict[str, Any] = {}
    if any(key[:2] == _ALGORITHM for key in entries):
        baseline = entries.pop((*_ALGORITHM, "with_vf_baseline"), True)
        if not isinstance(baseline, bool):
            raise FileError(f"In {path}, with_vf_baseline must be true or false, not {baseline!r}.")
        values = {"algo": "reinforce" if baseline else "vpg", "hidden": _HIDDEN}
    for theirs, ours in _OPTIONS.items():
        if (*_ALGORITHM, theirs) in entries:
            values[ours] = entries.pop((*_ALGORITHM, theirs))
    host, port = (entries.pop((*_SERVER, name), None) for name in ("host", "port"))
    if host is not None or port is not None:
        host = {None: "127.0.0.1", "*": "0.0.0.0"}.get(host and str(host), str(host))
        values["address"] = join_address(host.strip("[]"), 50051 if port is None else port)
    ignored = ", ".join(".".join(key) for key in entries)
    return ConfigFile(values, []), [f"Ignored in {path}: {ignored}"] * bool(ignored)


def _load(path: Path) -> Any:
    try:
        with reading_options(path) as content:
            return json.loads(content)  # which knows UTF-8 and UTF-16, and their marks
    except ValueError as error:
        raise FileError(f"{path} is not valid JSON: {error}.") from None


def _flatten(value: Any, key: Key) -> Iterator[tuple[Key, Any]]:
    """Goes only into the sections that we read, so that any other is named once."""
    if not (isinstance(value, dict) and key in (_ALGORITHM[: len(key)], _SERVER[: len(key)])):
        yield key, value
        return
    for name, part in value.items():
        if not name.startswith("_comment"):
            yield from _flatten(part, (*key, name))
