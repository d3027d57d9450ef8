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
    """The file's settings as Paceline options, and a notice that names any ignored keys."""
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
    for name, option in _OPTIONS.items():
        if (*_ALGORITHM, name) in entries:
            values[option] = entries.pop((*_ALGORITHM, name))
    host, port = (entries.pop((*_SERVER, name), None) for name in ("host", "port"))
    if host is not None or port is not None:
        host = "127.0.0.1" if host is None else str(host).strip("[]")
        values["address"] = join_address(
            "0.0.0.0" if host == "*" else host, 50051 if port is None else port
        )
    ignored = ", ".join(".".join(key) for key in entries)
    return ConfigFile(values, []), [f"Ignored in {path}: {ignored}"] if ignored else []


def _load(path: Path) -> Any:
    try:
        with reading_options(path) as content:
            return json.loads(content)  # given bytes, it detects UTF-16 and byte order marks
    except ValueError as error:
        raise FileError(f"{path} is not valid JSON: {error}.") from None


def _flatten(value: Any, key: Key) -> Iterator[tuple[Key, Any]]:
    """Yield each (path of keys, value). A section that Paceline does not read stays one entry, so
    that the notice of ignored keys names it once."""
    if not (isinstance(value, dict) and key in (_ALGORITHM[: len(key)], _SERVER[: len(key)])):
        yield key, value
        return
    for name, part in value.items():
        if not name.startswith("_comment"):
            yield from _flatten(part, (*key, name))
