"""Players: a Policy, the path of one, "random", or a function from an observation to an action."""

import copy
import os
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.acting.policy import Policy
from paceline.acting.policy_file import PolicyFile
from paceline.acting.sampler import Sampler
from paceline.data.model_spec import SOLE_AGENT, ModelSpec
from paceline.data.seeds import Stream, derive_seed, next_generator
from paceline.data.spaces import ActionLayout, ObservationLayout
from paceline.data.spaces.tree import Space
from paceline.data.steps import Flags, StepTable
from paceline.engines.base import Floats
from paceline.engines.distributions import RandomStates
from paceline.envs import Envs
from paceline.errors import EnvError
from paceline.runtime.imports import Reference, has_parameter

Player = Policy | PolicyFile | str | os.PathLike[str] | Callable[..., Any]
OpenPlayer = PolicyFile | str | Callable[..., Any]  # in which the only text is RANDOM
Choice = Callable[[Any, Any], Any]  # an action, from an observation and its mask or None

Opponents = dict[str, list[OpenPlayer | Reference]]  # by agent

RANDOM = "random"


def as_choice(player: str | Callable[..., Any], spec: ModelSpec) -> Choice:
    """RANDOM or a function, as a Choice. A parameter `mask` gets the legal choices, flat."""
    random = np.random.default_rng()
    takes_mask = callable(player) and has_parameter(player, "mask")

    def choose(obs: Any, mask: Any = None) -> Any:
        if callable(player) and not takes_mask:
            return player(obs)
        step = StepTable(spec, 1)
        step.write(0, obs, mask)
        if callable(player):
            return player(obs, mask=step.masks[0])
        return spec.actions.decode_row(spec.actions.sample_uniformly(step.masks, random), 0)

    return choose


class UniformSampler(Sampler):
    """Chooses uniformly among the legal actions. Without `random`, it keeps idle rows legal."""

    def __init__(self, spec: ModelSpec, random: np.random.Generator | None) -> None:
        self.spec, self._random = spec, random

    def sample(
        self, steps: StepTable, acting: Flags, random: RandomStates, mode: bool, first: int = 0
    ) -> None:
        steps.check(acting)
        if self._random:
            steps.actions[:] = self.spec.actions.sample_uniformly(steps.masks, self._random)
        elif steps.masked and not acting.all():
            steps.actions[:] = self.spec.actions.argmax(steps.masks)


class PlayerRows:
    """Has players choose for all of one policy's rows, from the environment's own observations.

    Each episode of a row draws one of them. Their actions are recorded always, and executed in a
    `share` of the steps.
    """

    def __init__(
        self,
        players: Sequence[OpenPlayer | Reference],
        spec: ModelSpec,
        copies: range,
        seed: int = 0,
        *,
        agents: int = 1,
        must_be_legal: bool = False,
        deterministic: bool = True,
        copy_objects: bool = False,
    ) -> None:
        """`agents` is how many rows of each copy a player has, under any policy. An object can keep
        a state for only one row, so with more it is never `reset`, unless each row gets a copy."""
        self._copy_objects = copy_objects
        self.share, self._must_be_legal = 1.0, must_be_legal
        self._spec, self._deterministic, self._mixing = (
            spec,
            deterministic,
            np.random.default_rng(seed),
        )
        places = [(number, agent) for number in copies for agent in spec.agents]
        keys = [(number, zlib.crc32(agent.encode())) for number, agent in places]
        self._random = np.array(
            [derive_seed(seed, Stream.PLAYERS, *key) for key in keys], np.uint64
        )
        self._drawn = np.zeros(len(places), np.int64)
        alone = agents * len(copies) == 1
        loaded = [own.load() if isinstance(own, Reference) else own for own in players]
        loaded = [Policy(one) if isinstance(one, PolicyFile) else one for one in loaded]
        self._choices = [
            [self._open(player, row, agent, alone) for player in loaded]
            for row, (_, agent) in enumerate(places)
        ]

    def state(self) -> dict[str, NDArray[Any]]:
        """Views by row, for checkpoints."""
        return {"player/random": self._random, "player": self._drawn}

    def label(self, envs: Envs, policy: str, lengths: NDArray[np.int64]) -> Floats:
        """Put the players' actions in place of the sampled ones, and return those to execute."""
        rows, layout = envs.rows[policy], self._spec.actions
        steps, executed = rows.steps, rows.steps.actions.copy()
        for row in rows.acting.nonzero()[0].tolist():
            choices = self._choices[row]
            if not lengths[row] and len(choices) > 1:
                self._drawn[row] = next_generator(self._random, row).integers(len(choices))
            choose, reset = choices[self._drawn[row] % len(choices)]  # a resume may have fewer
            if reset and not lengths[row]:
                reset()
            action = choose(
                envs.raw_observation(policy, row), steps.masks[row] if steps.masked else None
            )
            try:
                steps.actions[row] = layout.encode(action)
                own = slice(row, row + 1)
                checked = self._must_be_legal and steps.masked
                if checked and not layout.legal(steps.actions[own], steps.masks[own])[0]:
                    raise EnvError(f"It chose {action!r}, which the mask forbids.")
            except EnvError as error:
                agent = self._spec.agents[row % len(self._spec.agents)]
                who = "The player" + f" of {agent!r}" * (agent != SOLE_AGENT)
                raise EnvError(f"{who}, at step {lengths[row]} of its episode: {error}") from None
            if self._mixing.random() < self.share:
                executed[row] = steps.actions[row]
        return executed

    def _open(
        self, player: Policy | str | Callable[..., Any], row: int, agent: str, alone: bool
    ) -> tuple[Choice, Callable[[], object] | None]:
        """How a player chooses for one row, and how it begins an episode."""
        spec = self._spec
        if isinstance(player, Policy):
            own = copy.copy(player)

            def reset() -> None:
                own.reset(
                    None
                    if self._deterministic
                    else int(next_generator(self._random, row).integers(2**63))
                )

            return partial(own.act, deterministic=self._deterministic, agent=agent), reset
        if callable(player):
            reset_object = getattr(player, "reset", None)
            if reset_object and self._copy_objects and not alone:
                player = copy.deepcopy(player)
                reset_object, alone = getattr(player, "reset", None), True
            choose = as_choice(
                player, spec_for_players(agent, spec.observations.space, spec.actions.space)
            )
            return choose, reset_object if alone else None

        def at_random(obs: Any, mask: Any) -> Any:
            masks = np.ones((1, spec.actions.logits), bool) if mask is None else mask[None]
            actions = spec.actions.sample_uniformly(masks, next_generator(self._random, row))
            return spec.actions.decode_row(actions, 0)

        return at_random, None


def spec_for_players(agent: str, observations: Space, actions: Space) -> ModelSpec:
    """The spec of an agent that no network plays."""
    return ModelSpec(
        (agent,), ObservationLayout(observations, keep_images=True), ActionLayout(actions)
    )
