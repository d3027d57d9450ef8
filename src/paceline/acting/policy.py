"""A trained policy, for use in other programs."""

import copy
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from paceline.acting.policy_file import PolicyFile, PolicyState
from paceline.acting.sampler import Sampler
from paceline.data.model_spec import EPSILON_GREEDY, SQUASHED_GAUSSIAN, ModelSpec
from paceline.data.seeds import random_states
from paceline.data.spaces.tree import Space
from paceline.data.steps import ONE_ROW, StepTable
from paceline.engines import make_network
from paceline.engines.base import Floats
from paceline.engines.epsilon_greedy import value_tables
from paceline.errors import EnvError, OptionError, did_you_mean, require
from paceline.runtime.paths import user_path


def sampler_for(policy: PolicyState) -> Sampler:
    """A model acts on the fused engine if it can, whichever trained it."""
    engine = "fused" if policy.spec.fusable else "torch"
    return Sampler(policy.spec, make_network(policy.spec, engine), policy.weights)


class Policy:
    """A trained policy, from `load` or from a run. With many agents, it holds every agent's."""

    def __init__(self, file: PolicyFile) -> None:
        self._file = file
        self._samplers = {name: sampler_for(own) for name, own in file.policies.items()}
        self._specs = {name: own.spec for name, own in file.policies.items()}
        self._rnn_states: dict[str | None, Floats] = {}
        self._batch_states: dict[str | None, Floats] = {}
        self._random, self._batch_seeds = random_states(None), np.random.default_rng()
        self._expect_masks = {name for name, own in file.policies.items() if own.masked}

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
        sampler, step = self._step(obs, mask, agent)
        if not step.masked and self._expect_masks:
            self._note_no_mask(self._name_for(agent))
        rnn_state = sampler.sample(step, ONE_ROW, self._random, bool(deterministic))
        if rnn_state is not None:
            self._rnn_states[agent] = rnn_state
        return sampler.spec.actions.decode_row(step.actions, 0)

    def act_batch(
        self,
        observations: Sequence[Any],
        masks: Sequence[Any] | None = None,
        deterministic: bool = True,
        agent: str | None = None,
    ) -> list[Any]:
        """`act` for each of a sequence of observations, in one pass of the network.

        A recurrent policy keeps a state for each place in the sequence, until `reset`.
        """
        if isinstance(observations, Mapping) or (
            masks is not None and len(masks) != len(observations)
        ):
            raise OptionError(
                "act_batch takes a sequence of observations, and as many masks if any."
            )
        name, count = self._name_for(agent), len(observations)
        sampler = self._samplers[name]
        if not count:
            return []
        steps = StepTable(sampler.spec, count)
        earlier = self._batch_states.get(agent, steps.inputs.rnn_state)
        if len(earlier) != count:
            raise OptionError(
                f"This recurrent policy has the states of {len(earlier)} episodes, and was given "
                f"{count} observations. Call reset() before a batch of another size."
            )
        steps.inputs.rnn_state[:] = earlier
        random = self._batch_seeds.integers(0, 2**64, count, np.uint64)
        try:
            for row, obs in enumerate(observations):
                steps.write(row, obs, None if masks is None else masks[row])
            rnn_state = sampler.sample(steps, np.ones(count, bool), random, bool(deterministic))
        except EnvError as error:
            raise EnvError(f"At index {getattr(error, 'row', row)} of the batch: {error}") from None
        if not steps.masked:
            self._note_no_mask(name)
        if rnn_state is not None:
            self._batch_states[agent] = rnn_state
        return sampler.spec.actions.decode_each(steps.actions)

    def probabilities(self, obs: Any, mask: Any = None, agent: str | None = None) -> Floats:
        """Of each choice, laid out like a flat mask. A recurrent state does not move on."""
        sampler, step = self._step(obs, mask, agent)
        if not sampler.spec.actions.logits:
            raise OptionError(
                f"{sampler.spec.actions.space} has no choices to give the probabilities of. "
                "act(obs, deterministic=False) samples it."
            )
        return sampler.probabilities(step)

    def value(self, obs: Any, agent: str | None = None) -> float:
        """The critic's estimate of the discounted return, in the environment's reward units.

        For sac and dqn it is the Q-value of the action that `act` gives. A recurrent state does
        not move on, so ask before `act`.
        """
        policy = self._file.policies[self._name_for(agent)]
        if policy.spec.state_size:
            raise OptionError(
                "This policy's critic reads the global state (mappo), so it has no value for one "
                "agent's observation. Train with ippo for one."
            )
        if policy.weights.value_scale is None:
            raise OptionError(
                "This policy has no critic in the rewards' units: it comes from vpg, from imitate, "
                "or from a release that did not store the critic's scale. To fit one, train with "
                "init_from and an algo that has a critic."
            )
        sampler, step = self._step(obs, None, agent)
        step.masks[:] = policy.spec.actions.fill_empty_masks(step.masks)
        mean, spread = policy.weights.value_scale
        return mean + spread * _critic_output(sampler, step)

    def reset(self, seed: int | None = None) -> None:
        """Begin a new episode: forget recurrent states. `seed` fixes the samples to come."""
        self._rnn_states.clear()
        self._batch_states.clear()
        if seed is not None:
            self._random, self._batch_seeds = random_states(seed), np.random.default_rng(seed)

    def export_onnx(self, path: str | os.PathLike[str], agent: str | None = None) -> None:
        """Write one self-contained file that maps raw observations to what `act` gives."""
        require("onnx", "onnx", "Exporting")
        from paceline.acting.export import export_onnx

        export_onnx(self._file.policies[self._name_for(agent)], user_path(path))

    def _step(self, obs: Any, mask: Any, agent: str | None) -> tuple[Sampler, StepTable]:
        sampler = self._samplers[self._name_for(agent)]
        step = StepTable(sampler.spec, 1)
        step.write(0, obs, mask)
        if agent in self._rnn_states:
            step.inputs.rnn_state[:] = self._rnn_states[agent]
        return sampler, step

    def _note_no_mask(self, name: str) -> None:
        if name not in self._expect_masks:
            return
        self._expect_masks.discard(name)
        warnings.warn(
            "This policy was trained with action masks and has been given none, so it may choose "
            'an illegal action. Pass mask=info["action_mask"], or the like.',
            stacklevel=3,
        )

    def _with_own_state(self) -> "Policy":
        """A copy that has the same networks, for an episode that runs beside others."""
        own = copy.copy(self)
        own._rnn_states, own._batch_states = {}, {}
        return own

    def _fitted(
        self, agent: str | None, observations: Space, actions: Space, of: str
    ) -> PolicyState:
        """The agent's policy, for spaces that must mean the same as those it was trained on."""
        policy = self._file.policies[self._name_for(agent)]
        return replace(policy, spec=policy.spec.fitted(observations, actions, of))

    def _name_for(self, agent: str | None) -> str:
        return policy_for(self._specs, agent)


def _critic_output(sampler: Sampler, step: StepTable) -> float:
    spec, inputs = sampler.spec, sampler.inputs(step, ONE_ROW)
    network: Any = sampler.network
    if spec.family == EPSILON_GREEDY:
        tables = value_tables(network.forward(inputs)[0], step.masks, spec.actions.branches)
        return float(sum(table.max() for table in tables))
    if spec.distribution == SQUASHED_GAUSSIAN:
        sampler.sample(step, ONE_ROW, random_states(0), True)
        inputs = inputs._replace(states=spec.actions.executed(step.actions))
    return float(network.value(inputs)[0])


def policy_for(specs: Mapping[str, ModelSpec], agent: str | None) -> str:
    """The name of the policy that plays an agent."""
    names = {own: name for name, spec in specs.items() for own in spec.agents}
    if agent in names:
        return names[agent]
    if agent is not None and agent in specs:
        return agent
    if len(specs) == 1:
        return next(iter(specs))
    hint = did_you_mean(str(agent), names) if agent else ""
    raise OptionError(
        f"This policy plays several agents, so agent= must be one of {list(names)}, "
        f"not {agent!r}.{hint}"
    )
