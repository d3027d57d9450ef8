"""`Policy`: the user's view of a trained policy. Internal code uses the PolicyFile inside it."""

import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from paceline.acting.c.header import export_c
from paceline.acting.policy_file import PolicyFile
from paceline.acting.sampler import Sampler
from paceline.data.seeds import random_states
from paceline.data.spaces.candidates import count_rows, has_sequence
from paceline.data.steps import ONE_ROW, StepTable
from paceline.engines.base import Floats
from paceline.engines.epsilon_greedy import value_tables
from paceline.errors import EnvError, OptionError, require
from paceline.runtime.paths import user_path

MISSING_MASK = (
    "This policy was trained with action masks and has been given none, so it may choose an "
    'illegal action. Pass mask=info["action_mask"], or the like.'
)


class Policy:
    """A trained policy, from `load` or from a run. With many agents, it holds every agent's."""

    def __init__(self, file: PolicyFile) -> None:
        self._file = file
        self._samplers = {name: policy.make_sampler() for name, policy in file.policies.items()}
        # The recurrent states of `act` and of `act_batch`, by agent.
        self._rnn_states: dict[str | None, Floats] = {}
        self._batch_states: dict[str | None, Floats] = {}
        self._random, self._batch_seeds = random_states(None), np.random.default_rng()
        self._expect_masks = {name for name, policy in file.policies.items() if policy.masked}

    def __copy__(self) -> "Policy":
        """A copy shares the networks but not the recurrent states, so it can play another game."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _rnn_states={}, _batch_states={})
        return twin

    def act(
        self,
        obs: Any,
        mask: Any = None,
        deterministic: bool = True,
        agent: str | None = None,
    ) -> Any:
        """Choose the action for one observation. A recurrent policy's state moves on by one step.

        Args:
            obs: A raw observation, as the environment gives it. It may have any number of
                candidates.
            mask: Marks the legal choices with 1. It wins over an `action_mask` key of `obs`.
            deterministic: Whether to take the likeliest action. Otherwise one is sampled.
            agent: Who is acting. It is needed where agents have separate policies, or each has a
                recurrent state.

        Returns:
            An action in the environment's own action space.
        """
        sampler, step = self._step(obs, mask, agent)
        if not step.masked and self._expect_masks:
            self._warn_if_mask_expected(agent, obs)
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

        Args:
            observations: Raw observations. A recurrent policy keeps a state for each place in the
                sequence, so it needs equally many in every call until `reset`.
            masks: One mask for each observation, as in `act`.
            deterministic: Whether to take the likeliest actions. Otherwise they are sampled.
            agent: Who is acting, as in `act`.

        Returns:
            One action for each observation.
        """
        if isinstance(observations, Mapping) or (
            masks is not None and len(masks) != len(observations)
        ):
            raise OptionError(
                "act_batch takes a sequence of observations, and as many masks if any."
            )
        sampler, count = self._samplers[self._file.name_for(agent)], len(observations)
        if not count:
            return []
        sampler = sampler.for_spec(sampler.spec.with_room_for(observations))
        steps = StepTable(sampler.spec, count)
        kept_states = self._batch_states.get(agent, steps.inputs.rnn_state)
        if len(kept_states) != count:
            raise OptionError(
                f"This recurrent policy has the states of {len(kept_states)} episodes, and was "
                f"given {count} observations. Call reset() before a batch of another size."
            )
        steps.inputs.rnn_state[:] = kept_states
        random = self._batch_seeds.integers(0, 2**64, count, np.uint64)
        try:
            for row, obs in enumerate(observations):
                steps.write(row, obs, None if masks is None else masks[row])
            rnn_state = sampler.sample(steps, np.ones(count, bool), random, bool(deterministic))
        except EnvError as error:
            raise EnvError(f"At index {getattr(error, 'row', row)} of the batch: {error}") from None
        if not steps.masked:
            self._warn_if_mask_expected(agent, observations[0])
        if rnn_state is not None:
            self._batch_states[agent] = rnn_state
        return sampler.spec.actions.decode_each(steps.actions)

    def probabilities(self, obs: Any, mask: Any = None, agent: str | None = None) -> Floats:
        """The probability of each discrete choice. A recurrent state does not move on.

        Args:
            obs: A raw observation, as the environment gives it.
            mask: Marks the legal choices, as in `act`. All others get probability 0.
            agent: Who is acting, as in `act`.

        Returns:
            An array of shape [choices], laid out like a flat mask: the choices of the action's
            first branch, then those of the next. Each branch sums to 1. With candidates, it has an
            entry for each row of `obs`.
        """
        sampler, step = self._step(obs, mask, agent)
        if not sampler.spec.actions.logits:
            raise OptionError(
                f"{sampler.spec.actions.space} has no choices to give the probabilities of. "
                "act(obs, deterministic=False) samples it."
            )
        probabilities = sampler.probabilities(step)
        if sampler.spec.observations.candidates:
            return probabilities[: count_rows(obs)]
        return probabilities

    def value(self, obs: Any, agent: str | None = None, *, mask: Any = None) -> float:
        """The critic's estimate of the discounted return, in the environment's reward units.

        For sac and dqn it is the Q-value of the action that `act` gives. A recurrent state does
        not move on, so ask before `act`.

        Args:
            obs: A raw observation, as the environment gives it.
            agent: Whose return to estimate, as in `act`.
            mask: Marks the legal choices, as in `act`. It matters for dqn and for candidates.
        """
        policy = self._file.policy_of(agent)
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
        sampler, step = self._step(obs, mask, agent)
        if policy.spec.scores_rows and not step.masked:
            self._warn_if_mask_expected(agent, obs)
        mean, spread = policy.weights.value_scale
        return mean + spread * _critic_output(sampler, step)

    def reset(self, seed: int | None = None) -> None:
        """Begin a new episode, by forgetting all recurrent states.

        Args:
            seed: If given, it fixes the actions that are sampled from now on.
        """
        self._rnn_states.clear()
        self._batch_states.clear()
        if seed is not None:
            self._random, self._batch_seeds = random_states(seed), np.random.default_rng(seed)

    def export_onnx(self, path: str | os.PathLike[str], agent: str | None = None) -> None:
        """Write one self-contained ONNX file that maps raw observations to what `act` gives.

        It also has the outputs `probabilities` and `value`, where those methods give any.

        Args:
            path: The file to write.
            agent: Whose policy to export, where agents have separate policies.
        """
        require("onnx", "onnx", "Exporting")
        from paceline.acting.export import export_onnx

        export_onnx(self._file.policy_of(agent), user_path(path))

    def export_c(self, path: str | os.PathLike[str], agent: str | None = None) -> None:
        """Write one self-contained C99 header that gives what `act` gives, and test vectors.

        Args:
            path: The header to write. Its names take the file's stem, so `policy.h` has
                `policy_act`. The vectors go beside it, in `policy.vectors.json`.
            agent: Whose policy to export, where agents have separate policies.
        """
        export_c(self._file.policy_of(agent), user_path(path))

    def _step(self, obs: Any, mask: Any, agent: str | None) -> tuple[Sampler, StepTable]:
        """The agent's sampler, and a table of one row with the observation and recurrent state."""
        sampler = self._samplers[self._file.name_for(agent)]
        if sampler.spec.observations.candidates:
            sampler = sampler.for_spec(sampler.spec.with_room_for([obs]))
        step = StepTable(sampler.spec, 1)
        step.write(0, obs, mask)
        if agent in self._rnn_states:
            step.inputs.rnn_state[:] = self._rnn_states[agent]
        return sampler, step

    def _warn_if_mask_expected(self, agent: str | None, obs: Any) -> None:
        """Warn, once for each policy, if the agent's policy was trained with action masks."""
        name = self._file.name_for(agent)
        spec = self._file.specs[name]
        # A Box of candidates has a mask for its padding, and another number of rows has no padding.
        is_box = spec.scores_rows and not has_sequence(spec.observations.space)
        if name in self._expect_masks and not (is_box and count_rows(obs) != spec.actions.logits):
            self._expect_masks.discard(name)
            warnings.warn(MISSING_MASK, stacklevel=3)


def file_of(policy: Policy) -> PolicyFile:
    """The data behind a Policy that the user has handed to Paceline."""
    return policy._file


def _critic_output(sampler: Sampler, step: StepTable) -> float:
    """The value of one step, in the critic's standardised units."""
    step.check(ONE_ROW, final=True)  # no action is due, so none needs to be legal
    spec, inputs = sampler.spec, sampler.inputs(step, ~ONE_ROW)
    step.masks[:] = spec.actions.fill_empty_masks(step.masks)
    network: Any = sampler.network
    if spec.outputs_values:
        tables = value_tables(network.forward(inputs)[0], step.masks, spec.actions.branches)
        return float(sum(table.max() for table in tables))
    if spec.critics.reads_action:
        sampler.sample(step, ONE_ROW, random_states(0), True)
        inputs = inputs._replace(states=spec.actions.executed(step.actions))
    return float(network.value(inputs)[0])
