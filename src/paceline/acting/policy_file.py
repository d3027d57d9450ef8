"""The content of a policy file: all that acting needs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from paceline.blueprint import OWN_MODEL, Blueprint
from paceline.engines.mlp import MlpLayout
from paceline.errors import FileError
from paceline.imports import Reference
from paceline.storage import read_tree, reading, write_tree
from paceline.weights import Weights

KIND = "policy"


@dataclass(frozen=True)
class Member:
    """One of a run's policies."""

    blueprint: Blueprint
    weights: Weights
    masked: bool  # whether it was trained with action masks

    def describe(self) -> dict[str, Any]:
        weights = self.weights.describe()
        return {"blueprint": self.blueprint.describe(), "weights": weights, "masked": self.masked}

    @classmethod
    def rebuild(cls, description: dict[str, Any]) -> "Member":
        """The inverse of `describe`. Kernels trust array sizes, so all are checked here."""
        blueprint = Blueprint.rebuild(description["blueprint"])
        weights = Weights.rebuild(description["weights"])
        if any(part.shape != (blueprint.observations.features,) for part in weights.scaling):
            raise ValueError("its normaliser does not fit its observation space")
        if blueprint.model == "mlp" and weights.parameters.shape != (MlpLayout(blueprint).size,):
            raise ValueError("its parameters do not fit its layers")
        if not all(np.isfinite(part).all() for part in (weights.parameters, *weights.scaling[:2])):
            raise ValueError("its weights are not finite")
        return cls(blueprint, weights, bool(description["masked"]))


@dataclass(frozen=True)
class PolicyFile:
    members: dict[str, Member]
    max_episode_steps: int | None

    def write(self, path: Path) -> None:
        members = {name: member.describe() for name, member in self.members.items()}
        write_tree(path, KIND, {"policies": members, "max_episode_steps": self.max_episode_steps})

    @classmethod
    def read(cls, path: Path, model: str | Callable[..., Any] | None = None) -> "PolicyFile":
        tree = read_tree(path, KIND)
        with reading(path, KIND):
            members = {name: Member.rebuild(entry) for name, entry in tree["policies"].items()}
            limit = tree["max_episode_steps"] and int(tree["max_episode_steps"])
        for name, member in members.items():
            if member.blueprint.model != OWN_MODEL:
                continue
            if model is None:
                raise FileError(
                    f"{path} was trained with your own model, and a policy file never decides "
                    "what code is imported. Name the model again: model=... or --model module:name."
                )
            factory = Reference.parse(model) if isinstance(model, str) else model
            members[name] = replace(member, blueprint=replace(member.blueprint, factory=factory))
        return cls(members, limit)
