"""The data of a trained policy: as stored in a policy file and passed around internally."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from paceline.acting.sampler import Sampler
from paceline.data.model_spec import OWN_MODEL, ModelSpec
from paceline.data.seen_episodes import SeenEpisodes
from paceline.data.spaces import ActionLayout
from paceline.data.spaces.candidates import has_sequence
from paceline.data.spaces.fit import spaces_to_keep, warn_of_guessed_order
from paceline.data.spaces.tree import Space
from paceline.data.storage import read_tree, reading, write_tree
from paceline.data.weights import Weights
from paceline.engines import make_network
from paceline.engines.models import read_spec
from paceline.errors import FileError, OptionError, did_you_mean
from paceline.runtime.imports import Reference

KIND = "policy"


@dataclass(frozen=True)
class PolicyState:
    """One of a run's policies: the description of its model, and one version of its weights."""

    spec: ModelSpec
    weights: Weights
    masked: bool  # whether it was trained with action masks

    def make_sampler(self) -> Sampler:
        """The sampler uses the fused engine if the model allows, whichever engine trained it."""
        engine = "fused" if self.spec.fusable else "torch"
        return Sampler(self.spec, make_network(self.spec, engine), self.weights)

    def describe(self) -> dict[str, Any]:
        weights = self.weights.describe()
        return {"blueprint": self.spec.describe(), "weights": weights, "masked": self.masked}

    @classmethod
    def rebuild(cls, description: dict[str, Any]) -> "PolicyState":
        """The inverse of `describe`."""
        spec = read_spec(description["blueprint"])
        policy = cls(spec, Weights.rebuild(description["weights"]), bool(description["masked"]))
        policy.check()
        return policy

    def check(self) -> None:
        """Raise ValueError unless the weights fit the spec. Kernels do not check array sizes."""
        spec, weights = self.spec, self.weights
        if any(part.shape != (spec.scaled_features,) for part in weights.scaling):
            raise ValueError("its normaliser does not fit its observation space")
        if spec.fusable:
            # A server sends its agents the parameters without the critic's.
            if weights.parameters.shape not in ((spec.layers.size,), (spec.layers.actor.stop,)):
                raise ValueError("its parameters do not fit its layers")
        elif max(spec.layers.size, spec.rnn_size) > weights.parameters.size:
            # Check now: PyTorch would allocate oversized layers before it noticed the mismatch.
            raise ValueError("its layers are larger than its parameters")
        if not all(np.isfinite(part).all() for part in (weights.parameters, *weights.scaling[:2])):
            raise ValueError("its weights are not finite")


@dataclass(frozen=True)
class PolicyFile:
    """All of a run's policies, as one file holds them."""

    policies: dict[str, PolicyState]
    max_episode_steps: int | None  # the limit in training, which `evaluate` takes as its default
    seen: SeenEpisodes | None = None  # the episodes of a log that `improve` learned from

    @cached_property
    def specs(self) -> dict[str, ModelSpec]:
        return {name: policy.spec for name, policy in self.policies.items()}

    def name_for(self, agent: str | None) -> str:
        return policy_for(self.specs, agent)

    def policy_of(self, agent: str | None) -> PolicyState:
        return self.policies[self.name_for(agent)]

    def fitted(
        self, agent: str | None, observations: Space, actions: Space, owner: str
    ) -> PolicyState:
        """The agent's policy, adapted to these spaces. If they do not mean the same as the spaces
        that it was trained on, this raises an EnvError that names their `owner`."""
        policy = self.policy_of(agent)
        # The mask of a Box of candidates marks its padding, which a Sequence does not have.
        unpadded = has_sequence(observations) and not has_sequence(policy.spec.observations.space)
        spec = policy.spec.fitted(observations, actions, owner)
        trained = policy.spec.observations.space, policy.spec.actions.space
        for own, offered in zip(trained, (observations, actions), strict=True):
            warn_of_guessed_order(own, offered, owner)
        _, kept = spaces_to_keep(trained, (observations, actions))
        spec = replace(spec, actions=ActionLayout(kept))
        return replace(policy, spec=spec, masked=policy.masked and not unpadded)

    def write(self, path: Path) -> None:
        policies = {name: policy.describe() for name, policy in self.policies.items()}
        tree = {"policies": policies, "max_episode_steps": self.max_episode_steps}
        write_tree(path, KIND, tree | ({"seen": self.seen.describe()} if self.seen else {}))

    @classmethod
    def read(cls, path: Path, model: str | Callable[..., Any] | None = None) -> "PolicyFile":
        return cls.rebuild(read_tree(path, KIND), path, model)

    @classmethod
    def rebuild(
        cls, tree: dict[str, Any], path: Path, model: str | Callable[..., Any] | None
    ) -> "PolicyFile":
        with reading(path, KIND):
            policies = {
                name: PolicyState.rebuild(entry) for name, entry in tree["policies"].items()
            }
            limit = tree["max_episode_steps"] and int(tree["max_episode_steps"])
            seen = SeenEpisodes.rebuild(tree.get("seen"))
        for name, policy in policies.items():
            if policy.spec.model != OWN_MODEL:
                continue
            if model is None:
                raise FileError(
                    f"{path} was trained with your own model, and a policy file never decides "
                    "what code is imported. Name the model again: model=... or --model module:name."
                )
            factory = Reference.parse(model) if isinstance(model, str) else model
            policies[name] = replace(policy, spec=replace(policy.spec, factory=factory))
        return cls(policies, limit, seen)


def policy_for(specs: Mapping[str, ModelSpec], agent: str | None) -> str:
    """The name of the policy that plays an agent. A policy's name may stand in for the agent's."""
    by_agent = {member: name for name, spec in specs.items() for member in spec.agents}
    if agent in by_agent:
        return by_agent[agent]
    if agent is not None and agent in specs:
        return agent
    if len(specs) == 1:
        return next(iter(specs))
    hint = did_you_mean(str(agent), by_agent) if agent else ""
    raise OptionError(
        f"This policy plays several agents, so agent= must be one of {list(by_agent)}, "
        f"not {agent!r}.{hint}"
    )
