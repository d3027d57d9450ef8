"""The part of an actor that belongs to one policy."""

from itertools import product
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from paceline.acting.config import ActorConfig
from paceline.acting.past_selves import PastSelves
from paceline.acting.players import PlayerRows
from paceline.acting.rollout import roll_out
from paceline.acting.rounding import RoundingCheck
from paceline.acting.sampler import Sampler
from paceline.data.rollout_buffer import RolloutBuffer
from paceline.data.sample_batch import SampleBatch
from paceline.data.seeds import Stream, derive_seed
from paceline.data.steps import NONE, UnusableStepError
from paceline.engines.noise import MODE
from paceline.envs import Envs
from paceline.envs.compiled_batch import CompiledEnvs
from paceline.errors import EnvError


class PolicyActor:
    """Samples actions for one policy's rows, and records the steps in a RolloutBuffer.

    A row is one agent in one copy of the environment.
    """

    def __init__(
        self,
        config: ActorConfig,
        envs: Envs,
        name: str,
        sampler: Sampler,
        player: PlayerRows | None,
        past_selves: PastSelves | None,
    ) -> None:
        self._name, self._player = name, player
        self._past_selves = past_selves if name in config.specs else None  # not for an opponent
        self.sampler, self._envs, self._rows = sampler, envs, envs.rows[name]
        rows, spec = self._rows, sampler.spec
        self.buffer = RolloutBuffer(spec, config.rollout_len, len(rows.acting))
        # This only loads a kernel, so that a first run compiles it while the learner's compile.
        self.buffer.add_finals(rows.finals)
        index, places = list(envs.rows).index(name), product(envs.copies, range(len(spec.agents)))
        seeds = [derive_seed(config.seed, Stream.ACTIONS, index, *place) for place in places]
        self._random = np.array(seeds, np.uint64)
        # With many agents, a step whose reward is still to come is held for the next rollout.
        self._holds_back = config.task.kind.many_agents
        self._outcomes = (rows.rewards, rows.terminated, rows.truncated)
        self._rnn_state = rows.steps.inputs.rnn_state
        self._rounding = RoundingCheck(spec.observations)
        if config.evaluation or name in config.opponent_specs:
            self._rounding.looks_left = 0

    def act(self, deterministic: bool) -> None:
        """Before a step of the environments: choose and record the actions."""
        steps, acting = self._rows.steps, self._rows.acting
        try:
            rnn_state = self.sampler.sample(steps, acting, self._random, deterministic)
        except UnusableStepError as error:
            raise self._error_at(error.row, error) from None
        if self._rounding.looks_left:
            self._look_for_rounding(1)
        if self._past_selves:
            self._past_selves.act(self._name, self._random, rnn_state)
        if self._player:
            executed = self._player.label(self._envs, self._name, self.buffer.lengths)
            self.buffer.add(steps, acting)
            steps.actions[:] = executed
        else:
            self.buffer.add(steps, acting)
        if rnn_state is not None:
            self._rnn_state[acting] = rnn_state[acting]

    def observe(self) -> None:
        """After a step of the environments: record the rewards and endings."""
        rows, buffer = self._rows, self.buffer
        if self._rnn_state.size:
            rows.finals.inputs.rnn_state[:] = self._rnn_state
            self._rnn_state[rows.terminated | rows.truncated] = 0
        self._settle(*buffer.add_outcomes(self._outcomes))

    def roll_out(self, rounds: int, deterministic: bool) -> int:
        """Act, step and observe for `rounds` rounds in one kernel. Returns the number of steps."""
        envs, sampler = cast(CompiledEnvs, self._envs), self.sampler
        noise = MODE if deterministic else sampler.noise_exponent
        settings = (self._random, noise, sampler.version, self._rows.steps.largest)
        slot, *last_outcome = envs.run(
            roll_out, rounds, self.buffer.tables, *settings, *sampler.for_kernel(), rounds=rounds
        )
        self.buffer.skip_to(slot)
        if rounds and self._rounding.looks_left:  # only the last observations are still there
            self._look_for_rounding(self._rounding.looks_left)
        # If the kernel stopped early at a fault, either this call or `finish` raises the error.
        self._settle(*last_outcome)
        return envs.count(slot * len(envs.copies))

    def _look_for_rounding(self, count: int) -> None:
        """Show the RoundingCheck up to `count` observations. The acting rows take turns."""
        rows = np.roll(np.flatnonzero(self._rows.acting), self._rounding.looks_left)
        for row in rows[:count].tolist():
            observation = self._envs.raw_observation(self._name, row)
            self._rounding.look(observation, self._rows.steps.masks[row])

    def _settle(self, truncations: int, faulty: int) -> None:
        """Raise if `faulty` is a row with a bad reward. Store truncated episodes' final inputs."""
        rows, buffer = self._rows, self.buffer
        if faulty != NONE:
            reason = f"The reward is {rows.rewards[faulty]}. Every reward must be finite."
            raise self._error_at(faulty, reason)
        if truncations:
            try:
                buffer.add_finals(rows.finals)
            except UnusableStepError as error:
                raise self._error_at(error.row, error, buffer.last_length(error.row)) from None

    def finish(self) -> SampleBatch:
        steps, acting = self._rows.steps, self._rows.acting
        try:
            steps.check(acting)  # unfinished trajectories bootstrap from these observations
        except UnusableStepError as error:
            raise self._error_at(error.row, error) from None
        batch = self.buffer.finish(steps, acting)
        # Rows are numbered across all actors, so that a learner can follow an episode.
        batch.heads["episodes"] += self._envs.copies.start * len(self.sampler.spec.agents)
        if self._past_selves:  # keep only the trajectories that the policy itself played
            return batch.select(np.flatnonzero(batch.sampled[batch.stops - 1]))
        return batch

    def state(self) -> dict[str, NDArray[Any]]:
        """Writable views, each [row, ...], of the arrays that a checkpoint must hold."""
        arrays: dict[str, NDArray[Any]] = {
            "random": self._random,
            "returns": self.buffer.returns,
            "lengths": self.buffer.lengths,
            "memory": self._rnn_state,
        }
        if self._player:
            arrays |= self._player.state()
        held = self.buffer.held() if self._holds_back else {}
        return arrays | {f"held_{n.replace('rnn_state', 'memory')}": a for n, a in held.items()}

    def _error_at(self, row: int, reason: object, step: int | None = None) -> EnvError:
        """An error naming the row's environment, agent and `step` (by default the current one)."""
        step = self.buffer.lengths[row] if step is None else step
        agents = self.sampler.spec.agents
        copy, agent = divmod(row, len(agents))
        place = f"{self._envs.place(copy)}, agent {agents[agent]!r}"
        return EnvError(f"{place}, step {step} of its episode: {reason}")
