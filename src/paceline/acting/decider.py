"""From inputs to flat actions, for one policy. Everything that acts goes through here."""

import numpy as np

from paceline.acting import kernels
from paceline.acting.kernels import Flags, RandomStates
from paceline.blueprint import Blueprint
from paceline.engines.base import Floats, Network
from paceline.engines.scaling import standardize
from paceline.spaces import Inputs
from paceline.weights import Weights


class Decider:
    def __init__(self, blueprint: Blueprint, network: Network) -> None:
        self.blueprint = blueprint
        self.network = network
        self._branches = blueprint.actions.branches

    def load(self, weights: Weights) -> None:
        self.weights = weights
        self.network.load(weights.parameters)

    def decide(
        self,
        inputs: Inputs,
        masks: Flags,
        acting: Flags,
        random: RandomStates,
        *,
        deterministic: bool = False,
    ) -> tuple[Floats, Floats]:
        """Every row's action and its log-probability. The memory and random state of the
        `acting` rows move on, in place."""
        actions = np.empty((len(acting), self.blueprint.actions.width), np.float32)
        log_probs = np.empty(len(acting), np.float32)
        features = standardize(inputs.features, self.weights.scaling)
        self.decide_into(actions, log_probs, features, inputs, masks, acting, random, deterministic)
        return actions, log_probs

    def decide_into(
        self,
        actions: Floats,
        log_probs: Floats,
        standardized: Floats,
        inputs: Inputs,
        masks: Flags,
        acting: Flags,
        random: RandomStates,
        deterministic: bool,
    ) -> None:
        outputs, log_std, memory = self.network.forward(standardized, inputs)
        kernels.choose(
            outputs,
            log_std,
            masks,
            self._branches,
            acting,
            deterministic,
            random,
            actions,
            log_probs,
        )
        if memory.size:
            inputs.memory[acting] = memory[acting]

    def find_fault(self, inputs: Inputs, masks: Flags, acting: Flags) -> tuple[int, str] | None:
        """The first acting row that no action can be chosen for, and why."""
        row = kernels.find_unusable(inputs.features, inputs.states, masks, self._branches, acting)
        if row == kernels.NONE:
            return None
        for name, values in (("observation", inputs.features), ("global state", inputs.states)):
            if len(bad := np.flatnonzero(~np.isfinite(values[row]))):
                return row, (
                    f"The {name} holds {values[row, bad[0]]} at flat index {bad[0]}. "
                    "Every number must be finite, and within the range of float32."
                )
        return row, (
            "The action mask forbids every action. Leave at least one legal, or end the episode."
        )
