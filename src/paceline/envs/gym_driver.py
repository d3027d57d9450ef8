"""Stepping one Gymnasium environment."""

from typing import Any

from paceline.envs.api import call_reset, read_flag, read_reset, read_step
from paceline.envs.driver import AgentSlot, Driver, Origin
from paceline.envs.episode_seeds import Generator, ResetStream, generators_of, restart_generators
from paceline.envs.global_random import seeded_entropy


class GymDriver(Driver):
    """Seeds only the first episode, as Gymnasium expects: some environments are slow to seed.

    To begin a later episode again, it restores the state that `np_random` had before that reset.
    """

    def __init__(self, env: Any, slots: dict[str, AgentSlot], time_limit: int | None) -> None:
        super().__init__(env, slots, time_limit)
        (self._slot,) = slots.values()
        if env.has_wrapper_attr("action_masks"):
            self._slot.ask_for_mask = env.get_wrapper_attr("action_masks")
        self._generators: list[Generator] = []  # with `seeds_episodes`, those that the seed made

    def begin(self, origin: Origin) -> None:
        earlier = generators_of(self.env) if self.seeds_episodes else []
        self._reset(origin, seed=origin.seed)
        if self.seeds_episodes:
            self._generators = [new for new in generators_of(self.env) if new not in earlier]
            self._resets = ResetStream(self.env)
        if origin.random:
            self.env.unwrapped.np_random.bit_generator.state = origin.random
            self._reset(origin)

    def act(self, actions: dict[str, list[Any]]) -> Any:
        return self.env.step(actions[self._slot.policy][self._slot.row])

    def read(self, outcome: Any) -> bool:
        slot = self._slot
        try:
            observation, reward, terminated, truncated, info = outcome
        except (TypeError, ValueError):
            observation, reward, terminated, truncated, info = read_step(outcome)
        slot.pay(reward)
        self.steps += 1
        out_of_time = self.steps == self._time_limit
        # Testing for False first saves two calls in nearly every step.
        if terminated is not False and read_flag(terminated, "terminated"):
            slot.terminate(info)
        elif (truncated is not False and read_flag(truncated, "truncated")) or out_of_time:
            slot.truncate(observation, info)
        else:
            slot.show(observation, info)
            return False
        return True

    def _begin_next(self) -> None:
        if self.seeds_episodes:
            origin = Origin(self.origin.seed, self.origin.episode + 1)
            restart_generators(self.env, self._generators, origin.seed + origin.episode)
            with seeded_entropy(origin.seed + origin.episode), self._resets.resumed():
                return self._reset(origin)
        bit_generator = getattr(self.env.unwrapped.np_random, "bit_generator", None)
        random = getattr(bit_generator, "state", None)
        self._reset(Origin(self.origin.seed, self.origin.episode + 1, random))

    def _reset(self, origin: Origin, **arguments: int) -> None:
        self._prepare_reset(origin)
        self._slot.show(*read_reset(call_reset(self.env, **arguments)), after_reset=True)
