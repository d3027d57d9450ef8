"""A trained policy, for use in other programs."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from paceline.acting.decider import Decider
from paceline.acting.policy_file import Member, PolicyFile
from paceline.engines import make_network
from paceline.engines.base import Floats
from paceline.errors import EnvError, OptionError, did_you_mean, require
from paceline.seeds import random_states
from paceline.spaces import MASK_KEY


def decider_for(member: Member) -> Decider:
    """The MLP acts on the fused engine, whichever trained it."""
    engine = "fused" if member.blueprint.model == "mlp" else "torch"
    decider = Decider(member.blueprint, make_network(member.blueprint, engine))
    decider.load(member.weights)
    return decider


class Policy:
    """Comes from `load` or from a run. With many agents, it holds every agent's policy."""

    def __init__(self, file: PolicyFile) -> None:
        self._file = file
        self._deciders = {name: decider_for(member) for name, member in file.members.items()}
        self._names = {a: name for name, m in file.members.items() for a in m.blueprint.agents}
        self._memories: dict[str | None, Floats] = {}
        self._random = random_states(None)

    def act(
        self,
        obs: Any,
        mask: Any = None,
        deterministic: bool = True,
        agent: str | None = None,
    ) -> Any:
        """The action for one raw observation, in the environment's own action space.

        `mask` marks the legal choices, and wins over an `action_mask` key of `obs`. The action
        is the likeliest, or a sample if not `deterministic`. `agent` says who is acting.
        """
        decider = self._deciders[self._name_for(agent)]
        blueprint = decider.blueprint
        inputs, acting = blueprint.new_inputs(1), np.ones(1, bool)
        masks = np.ones((1, blueprint.actions.logits), bool)
        blueprint.observations.write(obs, inputs, 0)
        if mask is None and blueprint.observations.has_mask:
            mask = obs.get(MASK_KEY)
        if mask is not None and masks.size:
            blueprint.actions.write_mask(mask, masks[0])
        if fault := decider.find_fault(inputs, masks, acting):
            raise EnvError(fault[1])
        if blueprint.memory_size:
            inputs = inputs._replace(memory=self._memories.setdefault(agent, inputs.memory))
        actions, _ = decider.decide(
            inputs, masks, acting, self._random, deterministic=bool(deterministic)
        )
        return blueprint.actions.decode_each(actions)[0]

    def reset(self, seed: int | None = None) -> None:
        """Begin a new episode: forget every agent's memory. `seed` fixes the samples to come."""
        self._memories.clear()
        if seed is not None:
            self._random = random_states(seed)

    def export_onnx(self, path: str | os.PathLike[str], agent: str | None = None) -> None:
        """Write one self-contained file that maps raw observations to what `act` gives."""
        require("onnx", "onnx", "Exporting")
        from paceline.acting.export import export_onnx

        export_onnx(self._file.members[self._name_for(agent)], Path(path))

    def _name_for(self, agent: str | None) -> str:
        if agent in self._names:
            return self._names[agent]
        if agent in self._deciders:
            return agent
        if len(self._deciders) == 1:
            return next(iter(self._deciders))
        hint = did_you_mean(str(agent), self._names) if agent else ""
        raise OptionError(
            f"This policy plays several agents, so agent= must be one of {list(self._names)}, "
            f"not {agent!r}.{hint}"
        )
