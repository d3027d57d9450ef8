"""A run's copies of what it read from other folders, which may have changed when it is resumed."""

import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from paceline.acting.players import RANDOM
from paceline.acting.policy import Policy
from paceline.data.model_spec import ModelSpec
from paceline.data.sample_batch import HEAD, SampleBatch
from paceline.data.storage import read_tree, reading, write_tree, writing
from paceline.runs.config_file import ConfigFile
from paceline.runs.fingerprint import label
from paceline.runs.folder import RunFolder
from paceline.runs.policies import load, names_code

_RECORDED = "copy of recorded episodes"


@dataclass(frozen=True)
class Earlier:
    """The run that is being resumed or repeated, if there is one."""

    folder: RunFolder | None = None
    unchanged: Collection[str] = ()  # the options that are as its config.toml has them
    following: list[str] = field(default_factory=list)  # as in ConfigFile

    @classmethod
    def of(cls, folder: RunFolder, config: ConfigFile, given: Collection[str]) -> "Earlier":
        """An option that was a Python object has to be given again, which does not change it."""
        unchanged = {*config.unsaved, *(name for name in config.values if name not in given)}
        return cls(folder, unchanged, [name for name in config.following if name not in given])

    def opponents(self, players: Mapping[str, list[Any]]) -> dict[str, Policy]:
        """The policy of each player that is a path, from the run's own copy where it has one."""
        policies = {}
        for player in (player for own in players.values() for player in own):
            if isinstance(player, str) and player != RANDOM and not names_code(player):
                kept = self.folder and _opponent_file(self.folder, player)
                use_kept = kept and "opponents" in self.unchanged and kept.exists()
                policies[player] = load(kept if kept and use_kept else player)
        return policies

    def recorded(self, specs: Mapping[str, ModelSpec]) -> dict[str, SampleBatch]:
        """The steps that `replay_from` gave it. Empty if they have to be read from the source."""
        folder = self.folder
        if not (folder and "replay_from" in self.unchanged and folder.recorded.exists()):
            return {}
        tree = read_tree(folder.recorded, _RECORDED)
        if tree["layouts"] != {name: str(spec.step_type) for name, spec in specs.items()}:
            return {}
        with reading(folder.recorded, _RECORDED):
            return {
                name: SampleBatch(
                    steps.view(specs[name].step_type),
                    heads.view(HEAD),
                    finals.view(specs[name].step_type),
                )
                for name, (steps, heads, finals) in tree["batches"].items()
            }


def label_opponents(policies: Mapping[str, Policy]) -> dict[str, str]:
    """A part of the task, since the same path may hold another policy at a resume."""
    files = (policy._file for policy in policies.values())
    parameters = [own.weights.parameters for file in files for own in file.policies.values()]
    return {"opponents' weights": label(parameters)} if parameters else {}


def keep_opponents(folder: RunFolder, policies: Mapping[str, Policy]) -> None:
    for path, policy in policies.items():
        with writing(folder.opponents):
            folder.opponents.mkdir(exist_ok=True)
        policy._file.write(_opponent_file(folder, path))


def keep_recorded(folder: RunFolder, batches: Mapping[str, SampleBatch]) -> None:
    if batches:
        layouts = {name: str(batch.steps.dtype) for name, batch in batches.items()}
        contents = {
            name: [part.view(np.uint8) for part in (batch.steps, batch.heads, batch.finals)]
            for name, batch in batches.items()
        }
        write_tree(folder.recorded, _RECORDED, {"layouts": layouts, "batches": contents})


def _opponent_file(folder: RunFolder, source: str) -> Path:
    name = f"{zlib.crc32(source.encode(errors='backslashreplace')):08x}.safetensors"
    return folder.opponents / name
