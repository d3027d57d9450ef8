"""Reading the episodes that a server has recorded, to imitate them or to replay them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.data.model_spec import ModelSpec
from paceline.data.sample_batch import HEAD, Ending, SampleBatch
from paceline.data.spaces.description import rebuild
from paceline.data.spaces.fit import actions_differ, observations_differ
from paceline.data.steps import Records
from paceline.data.storage import reading
from paceline.envs.policy_mapping import PolicySpaces
from paceline.errors import FileError, OptionError, require
from paceline.runs.config_file import ConfigFile
from paceline.runs.demonstrations import check_size
from paceline.runs.folder import RunFolder, policy_folder

_INPUTS = {"features": "features", "pixels": "pixels", "masks": "mask"}  # fields, and their columns
_OUTCOMES = {"actions": "flat_action", "rewards": "reward", "versions": "version"}
_CLIENT, _EPISODE, _STEP, _ENDING = range(4)  # in a step's place


class RecordedEpisodes:
    """The episodes/ folder of a server's run."""

    def __init__(self, path: Path) -> None:
        require("pyarrow", "relay", "Reading recorded episodes")
        self._folder = RunFolder.existing(path)
        values = ConfigFile.read(self._folder.config).values
        if "spaces" not in values or not self._folder.has_recordings():
            raise FileError(f"{path} has no recorded episodes. Serve with record=True.")
        self.env: str | None = values.get("env")
        self.model: dict[str, Any] = {
            key: values[key] for key in ("model", "hidden", "activation") if key in values
        }
        with reading(self._folder.config, "server's config"):
            self.policies = {
                name: PolicySpaces(
                    tuple(table["agents"]),
                    rebuild(json.loads(table["observation_space"])),
                    rebuild(json.loads(table["action_space"])),
                )
                for name, table in values["spaces"].items()
            }

    def examples(self, specs: Mapping[str, ModelSpec]) -> dict[str, SampleBatch]:
        """Where the program recorded its own actions, only those. Else all that agents took."""
        batches = {}
        for name, spec in specs.items():
            steps, places, _ = self._read(name, spec)
            by_rule = steps["versions"] < 0
            chosen = np.flatnonzero(by_rule == by_rule.max())
            places, order = np.unique(places[chosen, :_ENDING], axis=0, return_index=True)
            firsts = np.flatnonzero(np.append(True, ~_follows(places)))
            batches[name] = SampleBatch.of_episodes(steps[chosen[order]], firsts)
        return batches

    def transitions(self, specs: Mapping[str, ModelSpec], most: int) -> dict[str, SampleBatch]:
        """The steps whose outcome is known, from the newest files that hold so many."""
        for name, spec in specs.items():
            if name not in self.policies:
                raise OptionError(
                    f"{self._folder.path} has the policies {list(self.policies)}, and not {name!r}."
                )
            _, seen, chosen = self.policies[name]
            how = observations_differ(seen, spec.observations.space)
            if how := how or actions_differ(chosen, spec.actions.space):
                raise OptionError(
                    f"The episodes in {self._folder.path} have {seen} and {chosen}, which do not "
                    f"fit this run: {how}."
                )
        return {name: _trajectories(*self._read(name, spec, most)) for name, spec in specs.items()}

    def _read(
        self, name: str, spec: ModelSpec, most: int | None = None
    ) -> tuple[Records, NDArray[np.int64], Records]:
        """The steps as they arrived, their places, and what followed those that were truncated."""
        import pyarrow.parquet as pq

        folder = policy_folder(self._folder.episodes, name)
        parts: list[tuple[Records, NDArray[np.int64], Records]] = []
        clients: dict[str, int] = {}
        count = 0
        for file in sorted(folder.glob("*.parquet"), reverse=True):
            with reading(file, "recording"):
                table = pq.ParquetFile(file).read()
                senders = [clients.setdefault(c, len(clients)) for c in table["client"].to_pylist()]
                cut = np.asarray(table["truncated"])
                endings = np.where(cut, Ending.TRUNCATED, table["terminated"])
                places = np.array([senders, table["episode"], table["step"], endings], np.int64).T
                steps = _records(table, spec, _INPUTS | _OUTCOMES)
                finals = _records(
                    table.filter(cut), spec, {f: f"final_{c}" for f, c in _INPUTS.items()}
                )
            parts.insert(0, (steps, places, finals))
            count += len(steps)
            if most is None:
                check_size(count * steps.itemsize)
            elif count >= most:
                break
        if not parts:
            raise FileError(f"{folder} has no recorded episodes of the policy {name!r}.")
        steps, places, finals = (
            np.concatenate(own, dtype=own[0].dtype) for own in zip(*parts, strict=True)
        )
        return steps, places, finals


def _follows(places: NDArray[np.int64]) -> NDArray[np.bool_]:
    """For each place but the first: whether it is the next step of the one before."""
    return np.asarray((np.diff(places[:, :_ENDING], axis=0) == (0, 0, 1)).all(axis=1))


def _trajectories(steps: Records, places: NDArray[np.int64], finals: Records) -> SampleBatch:
    """Where the next step is missing, the last one serves only as a final observation."""
    order = np.lexsort((places[:, _EPISODE], places[:, _CLIENT]))
    own_final = (np.cumsum(places[:, _ENDING] == Ending.TRUNCATED) - 1)[order]
    steps, places = steps[order], places[order]
    lasts = np.flatnonzero(np.append(~_follows(places), True) | (places[:, _ENDING] != Ending.OPEN))
    heads, following = np.zeros(len(lasts), HEAD), steps[lasts]
    heads["endings"], heads["returns"] = places[lasts, _ENDING], np.nan
    is_open, cut = heads["endings"] == Ending.OPEN, heads["endings"] == Ending.TRUNCATED
    heads["lengths"] = np.diff(lasts, prepend=-1) - is_open
    following[cut] = finals[own_final[lasts[cut]]]
    left = heads["lengths"] > 0
    return SampleBatch(np.delete(steps, lasts[is_open]), heads[left], following[left])


def _records(table: Any, spec: ModelSpec, columns: Mapping[str, str]) -> Records:
    import pyarrow.compute as pc

    records = np.zeros(len(table), spec.step_type)
    records["masks"] = True  # earlier recordings have no final masks
    for field, column in columns.items():
        there, target = column in table.column_names, records[field]
        if not target.size or (column == "final_mask" and not there):
            continue
        values = table[column] if there else ()
        values = np.asarray(pc.list_flatten(values) if there and target.ndim > 1 else values)
        if values.size != target.size:
            raise OptionError(
                "The episodes were recorded for a model that reads images in another way. Use the "
                "server's own model."
            )
        target[...] = values.reshape(target.shape)
    numbers = (records[field] for field in ("features", "actions", "rewards"))
    if not (
        spec.actions.exist(records["actions"]).all() and all(np.isfinite(n).all() for n in numbers)
    ):
        raise ValueError("it has steps outside the spaces")
    return records
