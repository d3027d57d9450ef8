"""Acting for one policy's rows, and writing down what happens."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.acting import kernels
from paceline.acting.decider import Decider
from paceline.acting.kernels import NONE, RandomStates
from paceline.engines.base import Floats
from paceline.envs import Envs
from paceline.errors import EnvError
from paceline.rollout import Rollout


class Recorder:
    """With many agents, a row's last action may still await its outcome when a rollout ends.
    That step is held back, and opens the next rollout in slot 0."""

    def __init__(
        self, envs: Envs, policy: str, decider: Decider, random: RandomStates, holds_back: bool
    ) -> None:
        self.decider = decider
        self._envs, self._rows, self._random = envs, envs.rows[policy], random
        count = len(random)
        self._latest = np.full(count, NONE)  # the slot of each row's latest action, while open
        self._returns, self._lengths = np.zeros(count), np.zeros(count, np.int64)
        self._ended_at = np.empty(count, np.int64)
        self._standardized = np.empty_like(self._rows.inputs.features)
        self._held = Rollout.allocate(decider.blueprint, 1, count) if holds_back else None

    def begin(self, rollout: Rollout) -> None:
        for array in (rollout.valid, rollout.rewards, rollout.terminated, rollout.truncated):
            array.fill(0)
        self._latest.fill(NONE)
        self.continue_in(rollout, 0)
        if self._held:
            held = self._held.arrays()
            for name, array in rollout.arrays().items():
                array[0] = held[name][0]
            self._latest[self._held.valid[0]] = 0

    def continue_in(self, rollout: Rollout, slot: int) -> None:
        self.rollout = r = rollout
        r.versions[slot:] = self.decider.weights.version
        # The kernels' arguments, gathered once: they are the same at every step.
        rows = self._rows
        self._admission = (
            (rows.inputs.features, rows.inputs.states, rows.masks, rows.acting),
            (r.inputs.features, r.inputs.states, r.masks, r.valid),
            self.decider.weights.scaling[:],
            self.decider.blueprint.actions.branches,
            self._standardized,
        )
        self._crediting = (
            (rows.rewards, rows.terminated, rows.truncated),
            (self._latest, self._returns, self._lengths),
            (r.valid, r.rewards, r.terminated, r.truncated, r.episode_returns, r.episode_lengths),
            self._ended_at,
        )

    def act(self, slot: int, deterministic: bool) -> Floats:
        rows, rollout = self._rows, self.rollout
        if kernels.admit(slot, *self._admission) != NONE:
            self._refuse_faults()
        inputs = rows.inputs
        if inputs.pixels.size:
            rollout.inputs.pixels[slot] = inputs.pixels
        if inputs.memory.size:
            rollout.inputs.memory[slot] = inputs.memory
        actions: Floats = rollout.actions[slot]
        step = (self._standardized, inputs, rows.masks, rows.acting, self._random)
        self.decider.decide_into(actions, rollout.log_probs[slot], *step, deterministic)
        return actions

    def observe(self, slot: int) -> None:
        rows = self._rows
        ended = rows.terminated | rows.truncated if rows.inputs.memory.size else None
        truncations, faulty = kernels.credit(slot, *self._crediting)
        if faulty != NONE:
            reason = f"The reward is {rows.rewards[faulty]}. Every reward must be finite."
            raise self._error(faulty, self._lengths[faulty], reason)
        if truncations:
            truncated = self._ended_at != NONE
            # No action follows a final observation, so its mask does not matter.
            if fault := self.decider.find_fault(rows.final, np.ones_like(rows.masks), truncated):
                row = fault[0]
                length = self.rollout.episode_lengths[self._ended_at[row], row]
                raise self._error(row, length, fault[1])
            (which,) = truncated.nonzero()
            self.rollout.final.put((self._ended_at[which], which), rows.final.take(which))
        if ended is not None:
            rows.inputs.memory[ended] = 0

    def finish(self) -> Rollout:
        """Give every trajectory that the rollout cuts something to bootstrap from."""
        rows, rollout = self._rows, self.rollout
        self._refuse_faults()
        is_open = self._latest != NONE
        (cut,) = (is_open & rows.acting).nonzero()
        rollout.final.put((self._latest[cut], cut), rows.inputs.take(cut))
        if self._held:
            self._hold_back(self._held, np.flatnonzero(is_open & ~rows.acting))
        return rollout

    def state(self) -> dict[str, NDArray[Any]]:
        """Views of all that lasts from one rollout to the next, as [environment, agent, ...]."""
        arrays: dict[str, NDArray[Any]] = {
            "random": self._random,
            "returns": self._returns,
            "lengths": self._lengths,
            "memory": self._rows.inputs.memory,
        }
        if self._held:
            arrays |= {f"held_{name}": array[0] for name, array in self._held.arrays().items()}
        copies, agents = len(self._envs.copies), len(self.decider.blueprint.agents)
        return {name: a.reshape(copies, agents, *a.shape[1:]) for name, a in arrays.items()}

    def _hold_back(self, held: Rollout, waiting: NDArray[np.intp]) -> None:
        rollout, slots = self.rollout, self._latest[waiting]
        held.valid.fill(False)
        held.rewards.fill(0)
        for source, target in zip(rollout.arrays().values(), held.arrays().values(), strict=True):
            target[0, waiting] = source[slots, waiting]
        rollout.valid[slots, waiting] = False
        for row, slot in zip(waiting, slots, strict=True):
            earlier = np.flatnonzero(rollout.valid[:slot, row])
            if len(earlier) and not rollout.truncated[earlier[-1], row]:
                rollout.final.put((earlier[-1], row), held.inputs.take((0, row)))

    def _refuse_faults(self) -> None:
        rows = self._rows
        if fault := self.decider.find_fault(rows.inputs, rows.masks, rows.acting):
            row, reason = fault
            raise self._error(row, self._lengths[row], reason)

    def _error(self, row: int, step: int, reason: str) -> EnvError:
        agents = self.decider.blueprint.agents
        copy, agent = divmod(row, len(agents))
        place = f"{self._envs.place(copy)}, agent {agents[agent]!r}"
        return EnvError(f"{place}, step {step} of its episode: {reason}")
