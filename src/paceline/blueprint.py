"""What one policy is made of: its agents, their spaces, and the shape of its networks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from paceline.imports import Reference
from paceline.spaces import ActionLayout, Inputs, ObservationLayout
from paceline.spaces.description import describe, rebuild

# The name of the policy, and of its agent, where an environment has only one.
SOLE_AGENT = "agent"
BUILT_IN_MODELS = ("mlp", "cnn", "lstm")
OWN_MODEL = "own"


@dataclass(frozen=True)
class Blueprint:
    """A run has one for each policy. A row of its arrays is one agent in one environment."""

    agents: tuple[str, ...]
    observations: ObservationLayout
    actions: ActionLayout
    model: str = "mlp"  # one of BUILT_IN_MODELS, or OWN_MODEL
    hidden: tuple[int, ...] = (64, 64)
    activation: str = "tanh"
    state_size: int = 0  # what the critic reads beyond the agent's own observation
    memory_size: int = 0
    # Builds the user's own model. Never stored: a file does not decide what is imported.
    factory: Callable[..., Any] | Reference | None = None

    def new_inputs(self, rows: int) -> Inputs:
        return Inputs(
            np.zeros((rows, self.observations.features), np.float32),
            np.zeros((rows, self.observations.pixels), np.uint8),
            np.zeros((rows, self.state_size), np.float32),
            np.zeros((rows, self.memory_size), np.float32),
        )

    def describe(self) -> dict[str, Any]:
        return {
            "agents": list(self.agents),
            "observation_space": describe(self.observations.space),
            "action_space": describe(self.actions.space),
            "model": self.model,
            "hidden": list(self.hidden),
            "activation": self.activation,
            "state_size": self.state_size,
            "memory_size": self.memory_size,
        }

    @classmethod
    def rebuild(cls, description: dict[str, Any]) -> "Blueprint":
        """The inverse of `describe`. A malformed description raises ValueError or the like."""
        model, activation = description["model"], description["activation"]
        hidden = tuple(int(width) for width in description["hidden"])
        state_size, memory_size = int(description["state_size"]), int(description["memory_size"])
        if model not in (*BUILT_IN_MODELS, OWN_MODEL) or activation not in ("tanh", "relu"):
            raise ValueError(f"the model {model!r} with activation {activation!r} is unknown")
        if min(hidden, default=1) < 1 or min(state_size, memory_size) < 0:
            raise ValueError("a layer has no width")
        observation_space = rebuild(description["observation_space"])
        return cls(
            tuple(description["agents"]),
            ObservationLayout(observation_space, keep_images=model != "mlp"),
            ActionLayout(rebuild(description["action_space"])),
            model,
            hidden,
            activation,
            state_size,
            memory_size,
        )
