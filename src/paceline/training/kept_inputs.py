"""A run keeps copies of its opponents and of `replay_from`, since the originals may change."""

import os
import zlib
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from paceline.acting.players import RANDOM
from paceline.acting.policy_file import PolicyFile
from paceline.data.model_spec import ModelSpec
from paceline.data.sample_batch import SampleBatch, stored_step_type
from paceline.data.storage import read_tree, reading, write_tree, writing
from paceline.errors import FileError
from paceline.logs import Log
from paceline.runs.config_file import ConfigFile
from paceline.runs.fingerprint import label
from paceline.runs.folder import RunFolder
from paceline.runs.policies import names_code, read_policy
from paceline.runtime.paths import user_path

_RECORDED = "copy of recorded episodes"


@dataclass(frozen=True)
class EarlierRun:
    """The run that is being resumed, or repeated from its config.toml. By default there is none."""

    folder: RunFolder | None = None
    unchanged: Collection[str] = ()  # the options that still have the value in its config.toml
    lr_followers: list[str] = field(default_factory=list)  # learning rates that defaulted to `lr`

    @classmethod
    def of(cls, folder: RunFolder, config: ConfigFile, overrides: Collection[str]) -> "EarlierRun":
        # A Python object has to be passed again, so passing it does not count as a change.
        unchanged = {*config.unsaved, *(name for name in config.values if name not in overrides)}
        return cls(folder, unchanged, [name for name in config.following if name not in overrides])

    def opponents(self, opponents: Mapping[str, list[Any]]) -> dict[str, PolicyFile]:
        """Read the opponents that are paths, from the earlier run's copies where it has them."""
        policies = {}
        for player in chain.from_iterable(opponents.values()):
            if isinstance(player, str) and player != RANDOM and not names_code(player):
                copy = self.folder and _opponent_file(self.folder, player)
                use_copy = copy and "opponents" in self.unchanged and copy.exists()
                policies[player] = read_policy(copy if copy and use_copy else player)
        return policies

    def initial(self, model: Any) -> PolicyFile | None:
        """The policy that the run began with, if it has a copy that can be read."""
        if self.folder and "init_from" in self.unchanged:
            with suppress(FileError):
                return PolicyFile.read(self.folder.initial, model)
        return None

    def recorded(self, specs: Mapping[str, ModelSpec]) -> dict[str, SampleBatch]:
        """The earlier run's copy of the steps of `replay_from`, or {} if it has no usable one."""
        folder = self.folder
        if not (folder and "replay_from" in self.unchanged and folder.recorded.exists()):
            return {}
        tree = read_tree(folder.recorded, _RECORDED)
        types = {name: spec.step_type for name, spec in specs.items()}
        if tree["layouts"] != {name: str(stored_step_type(types[name])) for name in types}:
            return {}
        with reading(folder.recorded, _RECORDED):
            stored = tree["batches"]
            return {name: SampleBatch.from_stored(types[name], *stored[name]) for name in stored}


def with_files(
    opponents: Mapping[str, list[Any]], files: Mapping[str, PolicyFile]
) -> dict[str, list[Any]]:
    """The opponents, with each path replaced by the policy that was read from it."""
    return {
        agent: [files.get(p, p) if isinstance(p, str) else p for p in players]
        for agent, players in opponents.items()
    }


def label_opponents(policies: Mapping[str, PolicyFile]) -> dict[str, str]:
    """Fingerprint the opponents' weights, so that a resume notices if they have changed."""
    parameters = [
        policy.weights.parameters for file in policies.values() for policy in file.policies.values()
    ]
    return {"opponents' weights": label(parameters)} if parameters else {}


def keep_opponents(folder: RunFolder, policies: Mapping[str, PolicyFile]) -> None:
    for path, policy in policies.items():
        with writing(folder.opponents):
            folder.opponents.mkdir(exist_ok=True)
        policy.write(_opponent_file(folder, path))


def name_of_log(source: object) -> str:
    """What config.toml says for `replay_from`: an absolute path, a Minari id, or a description."""
    if not isinstance(source, str | os.PathLike):
        return f"the steps of {source.name if isinstance(source, Log) else 'a table'}"
    path = user_path(source)
    return str(path.absolute() if path.exists() else source)


def keep_recorded(folder: RunFolder, batches: Mapping[str, SampleBatch]) -> None:
    if batches:
        layouts = {name: str(stored_step_type(b.steps.dtype)) for name, b in batches.items()}
        contents = {name: list(batch.to_stored().values()) for name, batch in batches.items()}
        write_tree(folder.recorded, _RECORDED, {"layouts": layouts, "batches": contents})


def _opponent_file(folder: RunFolder, source: str) -> Path:
    name = f"{zlib.crc32(source.encode(errors='backslashreplace')):08x}.safetensors"
    return folder.opponents / name
