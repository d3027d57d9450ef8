"""One PettingZoo environment, parallel or turn-based."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from paceline.data.seeds import Stream, derive_seed
from paceline.data.spaces import Inputs, ObservationLayout
from paceline.envs.api import call_reset, read_reset, read_step, summary
from paceline.envs.driver import AgentSlot, Driver, Origin
from paceline.errors import EnvError


class GlobalState:
    """What a central critic reads: `env.state()`, or else all agents' observations joined,
    followed by a one-hot of the agent that it is valuing."""

    def __init__(self, env: Any) -> None:
        self._agents = {agent: index for index, agent in enumerate(env.possible_agents)}
        call_reset(env, seed=0)
        self._own: ObservationLayout | None = None
        try:
            state = env.state()
        except (NotImplementedError, TypeError):  # in some games, `state` is not the method
            state = None
        if state is None:
            self._observations = [ObservationLayout(env.observation_space(a)) for a in self._agents]
        else:
            space = getattr(env, "state_space", None)
            if space is None or (isinstance(space, spaces.Box) and space.shape != np.shape(state)):
                space = spaces.Box(-np.inf, np.inf, np.shape(state))
            self._own = ObservationLayout(space)
        layouts = [self._own] if self._own else self._observations
        self._starts = np.cumsum([0] + [layout.features for layout in layouts]).tolist()
        self.size: int = self._starts[-1] + len(self._agents)

    def read(self, env: Any, observe: Callable[[Any], Any]) -> np.typing.NDArray[np.float32]:
        """The state, with no agent marked. `observe` gives None for an absent agent."""
        state = np.zeros((1, self.size), np.float32)
        if self._own:
            parts = [(self._own, env.state())]
        else:
            parts = list(zip(self._observations, map(observe, self._agents), strict=True))
        for start, (layout, value) in zip(self._starts, parts, strict=False):
            if value is not None:
                columns: Any = state[:, start : start + layout.features]
                layout.write(value, Inputs(*[columns] * 4), 0)
        return state.ravel()

    def mark_of(self, agent: Any) -> int:
        return int(self._starts[-1] + self._agents[agent])


class _ManyAgents(Driver):
    """Seeds every episode, each from the last: PettingZoo has no standard generator to save."""

    def __init__(
        self, env: Any, slots: dict[str, AgentSlot], limit: int | None, state: Any
    ) -> None:
        super().__init__(env, slots, limit, state)
        self._slot_of = {agent: slots[str(agent)] for agent in env.possible_agents}
        self._alive: dict[Any, AgentSlot] = {}

    def begin(self, origin: Origin) -> None:
        self._enter(origin)
        self._alive = {}
        self._clear_acting()
        # Games in C take 31 bits. An origin with no "episode" was begun with 32.
        if not self._reset(origin["seed"] % 2 ** (31 if "episode" in origin else 32)):
            raise EnvError("No agent can act after reset().")

    def begin_next(self) -> None:
        self.begin(self.origin | {"seed": derive_seed(self.origin["seed"], Stream.ENVIRONMENT)})

    @abstractmethod
    def _reset(self, seed: int) -> bool:
        """Returns whether some agent can act."""

    def _clear_acting(self) -> None:
        for slot in self._slot_of.values():
            slot.rows.acting[slot.row] = False

    def _join(self, agents: Iterable[Any]) -> None:
        for agent in agents:
            if agent not in self._slot_of:
                raise EnvError(f"The agent {agent!r} is not among the possible_agents.")
            self._alive[agent] = self._slot_of[agent]

    def _share_state(
        self, observe: Callable[[Any], Any], acting: Iterable[Any], truncated: Iterable[Any]
    ) -> None:
        if self._state is None:
            return
        targets = [(agent, self._slot_of[agent].rows.steps.inputs) for agent in acting]
        targets += [(agent, self._slot_of[agent].rows.finals.inputs) for agent in truncated]
        state = self._state.read(self.env, observe) if targets else None
        for agent, inputs in targets:
            row = self._slot_of[agent].row
            inputs.states[row] = state
            inputs.states[row, self._state.mark_of(agent)] = 1


def _by_agent(parts: Any) -> list[Mapping[Any, Any]]:
    for part in parts:
        if not (part is None or isinstance(part, Mapping)):
            raise EnvError(
                f"reset() or step() returned {summary(part)}, where a ParallelEnv returns a dict "
                "from each agent's name."
            )
    return [part or {} for part in parts]


class ParallelDriver(_ManyAgents):
    """A Driver whose step is one action of every agent that can act."""

    def _reset(self, seed: int) -> bool:
        observations, infos = read_reset(call_reset(self.env, seed=seed))
        self._join(self.env.agents)
        observations, infos = _by_agent((observations, infos))
        return self._show(observations, infos, [])

    def act(self, actions: dict[str, list[Any]]) -> Any:
        return self.env.step(
            {a: actions[slot.policy][slot.row] for a, slot in self._acting.items()}
        )

    def read(self, outcome: Any) -> bool:
        observations, rewards, terminated, truncated, infos = _by_agent(read_step(outcome))
        self.steps += 1
        for agent, slot in self._alive.items():
            slot.pay(rewards.get(agent, 0))
        self._clear_acting()
        out_of_time, present = self.steps == self._limit, self.env.agents
        cut_short = []
        for agent, slot in list(self._alive.items()):
            if not terminated.get(agent) and (truncated.get(agent) or out_of_time):
                if agent not in observations:
                    raise EnvError(f"{agent!r} was truncated without a final observation.")
                self._alive.pop(agent).truncate(observations[agent], infos.get(agent))
                cut_short.append(agent)
            elif terminated.get(agent) or agent not in present:
                slot.terminate(infos.get(agent))
                del self._alive[agent]
        if not out_of_time:
            self._join(a for a in present if not (terminated.get(a) or truncated.get(a)))
        return not self._show(observations, infos, cut_short)

    def _show(self, observations: Any, infos: Any, cut_short: list[Any]) -> bool:
        self._acting = {agent: slot for agent, slot in self._alive.items() if agent in observations}
        if self._alive and not self._acting:
            raise EnvError(f"None of the live agents {list(self._alive)} has an observation.")
        for agent, slot in self._acting.items():
            slot.show(observations[agent], infos.get(agent), first=not self.steps)
        self._share_state(observations.get, self._acting, cut_short)
        return bool(self._acting)


class TurnDriver(_ManyAgents):
    """One step is one move. An agent's reward is what `last` gives at its next turn."""

    def _reset(self, seed: int) -> bool:
        call_reset(self.env, seed=seed)
        return self._find_next_turn()

    def act(self, actions: dict[str, list[Any]]) -> None:
        slot = self._slot_of[self.env.agent_selection]
        slot.rows.acting[slot.row] = False
        self.env.step(actions[slot.policy][slot.row])

    def read(self, outcome: None) -> bool:
        self.steps += 1
        if self.steps == self._limit:
            for agent in list(self._alive):
                self._end_agent(agent)
            return True
        return not self._find_next_turn()

    def _find_next_turn(self) -> bool:
        env = self.env
        while env.agents:
            agent = env.agent_selection
            if not (env.terminations[agent] or env.truncations[agent]):
                break
            if agent in self._alive:
                self._end_agent(agent)
            env.step(None)
        for gone in [agent for agent in self._alive if agent not in env.agents]:
            self._end_agent(gone)
        if not env.agents:
            return False
        self._join(a for a in env.agents if not (env.terminations[a] or env.truncations[a]))
        observation, reward, _, _, info = env.last()
        if self.steps:  # else the row may still hold the last episode's final reward
            self._alive[agent].pay(reward)
        self._alive[agent].show(observation, info, first=not self.steps)
        self._share_state(self._observe, [agent], [])
        return True

    def _end_agent(self, agent: Any) -> None:
        slot = self._alive.pop(agent)
        slot.pay(self.env._cumulative_rewards.get(agent, self.env.rewards.get(agent, 0)))
        if self.env.terminations.get(agent, True):
            slot.terminate(self.env.infos.get(agent))
        else:
            slot.truncate(self.env.observe(agent), self.env.infos.get(agent))
            self._share_state(self._observe, [], [agent])

    def _observe(self, agent: Any) -> Any:
        return self.env.observe(agent) if agent in self.env.agents else None
