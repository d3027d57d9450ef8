"""Reading the episodes and decisions that a server has recorded."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline.data.model_spec import OWN_MODEL, ModelSpec, observation_layout
from paceline.data.sample_batch import HEAD, Ending, SampleBatch, take
from paceline.data.sources import Source, decode_versions
from paceline.data.spaces import ActionLayout
from paceline.data.spaces.description import rebuild
from paceline.data.steps import Records
from paceline.data.storage import reading
from paceline.envs.policy_mapping import PolicySpaces
from paceline.errors import FileError, OptionError, require
from paceline.logs.conversion import converted
from paceline.logs.keys import mixed, text_key
from paceline.logs.log import Log, log_spec
from paceline.logs.memory import check_room
from paceline.options import SHAPE_OPTIONS
from paceline.runs.config_file import ConfigFile
from paceline.runs.folder import RunFolder, policy_folder
from paceline.runtime.files import despite_readers

# The recording's column for each field of a step.
_INPUTS = {"features": "features", "pixels": "pixels", "masks": "mask"}
_OUTCOMES = {"actions": "flat_action", "rewards": "reward", "versions": "version"}
_RULE_VERSION = -1
# What else is known of a step. `episodes` is a key, which is unique among all clients' episodes.
_PLACE = np.dtype(
    [("episodes", np.uint64), ("steps", np.int64), ("endings", np.uint8), ("chances", np.float64)]
)


class _Rows(NamedTuple):
    steps: Records
    places: Records  # a _PLACE for each step
    finals: Records  # the observation that followed each truncated step


class Recordings:
    """The episodes/ folder of a server's run."""

    def __init__(self, path: Path) -> None:
        require("pyarrow", "relay", "Reading recorded episodes")
        self._folder = RunFolder.existing(path)
        values = ConfigFile.read(self._folder.config).values
        if "spaces" not in values or not self._folder.has_recordings():
            raise FileError(f"{path} has no recorded episodes. Serve with record=True.")
        self.env: str | None = values.get("env")
        names = ("model", *SHAPE_OPTIONS)
        self.model: dict[str, Any] = {name: values[name] for name in names if name in values}
        with reading(self._folder.config, "server's config"):
            self.policies = {
                name: PolicySpaces(
                    tuple(table["agents"]),
                    rebuild(json.loads(table["observation_space"])),
                    rebuild(json.loads(table["action_space"])),
                )
                for name, table in values["spaces"].items()
            }

    def log(self, policy: str | None = None, most: int | None = None) -> Log:
        """The steps of one policy. With `most`, only the newest files that hold so many."""
        if policy is None and len(self.policies) == 1:
            (policy,) = self.policies
        if policy is None or policy not in self.policies:
            raise OptionError(
                f"{self._folder.path} has the policies {list(self.policies)}, "
                + (f"and not {policy!r}." if policy else "so name one: read_log(..., policy=...).")
            )
        agents, observations, actions = self.policies[policy]
        model = self.model.get("model", OWN_MODEL)
        layout = observation_layout(observations, actions, model)
        served = ModelSpec(agents, layout, ActionLayout(actions), model)
        spec = log_spec(observations, actions)
        parts = [_read(file, served, spec) for file in self._files(policy, spec, most)]
        rows = _Rows(*(np.concatenate(x, dtype=x[0].dtype) for x in zip(*parts, strict=True)))
        return _as_log(rows, spec, str(self._folder.path))

    def _files(self, policy: str, spec: ModelSpec, most: int | None) -> list[Path]:
        import pyarrow.parquet as pq

        folder, count = policy_folder(self._folder.episodes, policy), 0
        files: list[Path] = []
        for file in sorted(folder.glob("*.parquet"), reverse=True):
            with reading(file, "recording"):
                count += despite_readers(pq.read_metadata, file).num_rows
            check_room(str(folder), count, spec.step_type.itemsize + _PLACE.itemsize)
            files.append(file)
            if most is not None and count >= most:
                break
        if not files:
            raise FileError(f"{folder} has no recorded episodes of the policy {policy!r}.")
        return files[::-1]


def _read(file: Path, served: ModelSpec, spec: ModelSpec) -> _Rows:
    import pyarrow.parquet as pq

    with reading(file, "recording"):
        table = despite_readers(pq.ParquetFile, file).read()
        places, cut = np.zeros(len(table), _PLACE), np.asarray(table["truncated"])
        places["episodes"], places["steps"] = _episode_keys(table), table["step"]
        places["endings"] = np.where(cut, Ending.TRUNCATED, table["terminated"])
        places["chances"] = table["probability"] if "probability" in table.column_names else np.nan
        steps = _records(table, served, _INPUTS | _OUTCOMES)
        codes = np.where(
            steps["versions"] == _RULE_VERSION, Source.RECORDED.code, steps["versions"]
        )
        steps["versions"], steps["sources"] = decode_versions(codes)
        finals = _records(table.filter(cut), served, {f: f"final_{c}" for f, c in _INPUTS.items()})
    return _Rows(converted(steps, served, spec), places, converted(finals, served, spec))


def _episode_keys(table: Any) -> NDArray[np.uint64]:
    """A client's episodes differ by their numbers. Decisions have no client, and every server
    numbers them alike, so their times count too."""
    clients = table["client"].combine_chunks().dictionary_encode()
    keys = np.array(list(map(text_key, clients.dictionary.to_pylist())), np.uint64)[clients.indices]
    if "time" in table.column_names:
        keys += np.asarray(table["time"].cast("int64").fill_null(0), np.uint64)
    return mixed(mixed(keys) + np.asarray(table["episode"]).astype(np.uint64))


def _as_log(rows: _Rows, spec: ModelSpec, name: str) -> Log:
    """Sort steps into trajectories. A gap in an episode ends one, and begins the next."""
    _, firsts, episodes = np.unique(rows.places["episodes"], return_index=True, return_inverse=True)
    order = np.argsort(firsts[episodes], kind="stable")
    final_rows = (np.cumsum(rows.places["endings"] == Ending.TRUNCATED) - 1)[order]
    places = rows.places[order]
    goes_on = (np.diff(places["episodes"]) == 0) & (np.diff(places["steps"]) == 1)
    lasts = np.flatnonzero(np.append(~goes_on, True) | (places["endings"] != Ending.OPEN))
    heads, finals = np.zeros(len(lasts), HEAD), np.zeros(len(lasts), spec.step_type)
    heads["endings"], heads["returns"] = places["endings"][lasts], np.nan
    heads["lengths"] = np.diff(lasts, prepend=-1)
    heads["first_steps"] = places["steps"][lasts] + 1 - heads["lengths"]
    cut = heads["endings"] == Ending.TRUNCATED
    finals[cut] = rows.finals[final_rows[lasts[cut]]]
    batch, chances = SampleBatch(take(rows.steps, order), heads, finals), places["chances"].copy()
    probabilities = chances if np.isfinite(chances).any() else None
    return Log(spec, batch, probabilities, name, ids=places["episodes"][lasts])


def _records(table: Any, spec: ModelSpec, columns: Mapping[str, str]) -> Records:
    import pyarrow.compute as pc

    records = np.zeros(len(table), spec.step_type)
    records["masks"] = True  # older recordings have no final_mask column
    for field, column in columns.items():
        target = records[field]
        if target.size and (column != "final_mask" or column in table.column_names):
            values = pc.list_flatten(table[column]) if target.ndim > 1 else table[column]
            target[...] = np.asarray(values).reshape(target.shape)
    numbers = (records[field] for field in ("features", "actions", "rewards"))
    if not (
        spec.actions.exist(records["actions"]).all() and all(np.isfinite(n).all() for n in numbers)
    ):
        raise ValueError("it has steps outside the spaces")
    return records
