"""`Log`, the one form of stored experience that imitate, improve, estimate and replay_from take."""

import textwrap
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike, NDArray

from paceline.acting.players import spec_for_players
from paceline.data.model_spec import SOLE_AGENT, ModelSpec
from paceline.data.sample_batch import Ending, SampleBatch, take
from paceline.data.seen_episodes import Keys
from paceline.data.spaces.tree import Space
from paceline.data.steps import Records
from paceline.errors import OptionError
from paceline.logs.conversion import converted, misfit, raw_observations
from paceline.logs.keys import episode_keys


@dataclass(frozen=True, eq=False, repr=False)
class Log:
    """What was seen, done and earned, from `read_log`. Print it to see what was read."""

    spec: ModelSpec  # how the rows are stored; it has no network
    # Every row, with a trajectory for each episode or single decision. An OPEN one was cut off, and
    # the observation after its last action is unknown.
    batch: SampleBatch
    probabilities: NDArray[np.float64] | None = None  # of each row's action; nan where unknown
    name: str = "the log"
    has_rewards: bool = True
    # An identity for each episode, where the source has one of its own.
    ids: Keys | None = None

    def __len__(self) -> int:
        return len(self.batch)

    @property
    def observation_space(self) -> Space:
        """The space of the observations, as it was inferred or given."""
        return self.spec.observations.space

    @property
    def action_space(self) -> Space:
        """The space of the actions, as it was inferred or given."""
        return self.spec.actions.space

    @cached_property
    def episodic(self) -> bool:
        """Whether actions affect later rows. If not, each row is a decision of its own."""
        heads = self.batch.heads
        is_single = (heads["endings"] == Ending.TERMINATED) & (heads["first_steps"] == 0)
        return len(heads) < len(self) or not is_single.all()

    @cached_property
    def masked(self) -> bool:
        """Whether some rows had choices that were not legal."""
        return self.spec.was_masked(self.batch.steps)

    @cached_property
    def keys(self) -> Keys:
        """An identity for each episode. It stays the same if the log is read again, or grows."""
        return self.keys_for(self.spec)

    def require_rewards(self, user: str) -> None:
        """Raise an OptionError if the log has no rewards, which the function `user` needs."""
        if not self.has_rewards:
            raise OptionError(
                f"{user} needs rewards, and {self.name} has none. Name their column: "
                "read_log(..., reward=...)."
            )

    def keys_for(self, spec: ModelSpec) -> Keys:
        """The `keys` that this log would have with only those columns that `spec` reads."""
        return episode_keys(self.batch, self.spec, spec) if self.ids is None else self.ids

    def part(self, episodes: ArrayLike) -> "Log":
        """A log of some whole episodes, which are given by a flag for each or by their indices."""
        chosen = np.arange(len(self.batch.heads))[np.asarray(episodes)]
        probabilities = self.probabilities
        if probabilities is not None:
            probabilities = probabilities[self.batch.places_of(chosen)]
        batch, ids = self.batch.select(chosen), self.keys[chosen]
        return replace(self, batch=batch, probabilities=probabilities, ids=ids)

    def batch_for(self, spec: ModelSpec) -> SampleBatch:
        """The rows as steps of another model, which may be the log's own arrays and not a copy."""
        if how := misfit(self.spec, spec):
            raise OptionError(
                f"The spaces of {self.name}, {self.observation_space} and {self.action_space}, do "
                f"not fit this run's, {spec.observations.space} and {spec.actions.space}: {how}."
            )
        batch, truncated = self.batch, self.batch.heads["endings"] == Ending.TRUNCATED
        finals = np.zeros(len(truncated), spec.step_type)
        finals[truncated] = converted(batch.finals[truncated], self.spec, spec)
        return SampleBatch(converted(batch.steps, self.spec, spec), batch.heads, finals)

    def transitions(self, spec: ModelSpec | None = None) -> SampleBatch:
        """The steps whose outcome is known, for a replay buffer. The last row of an episode that
        was cut off has none, so it serves only as the observation that follows the row before."""
        batch = self.batch_for(spec or self.spec)
        is_open = batch.heads["endings"] == Ending.OPEN
        if not is_open.any():
            return batch
        lasts, heads, known = batch.stops[is_open] - 1, batch.heads.copy(), np.ones(len(self), bool)
        batch.finals[is_open], known[lasts] = take(batch.steps, lasts), False
        heads["lengths"] -= is_open
        heads["endings"][is_open] = Ending.TRUNCATED
        left = np.flatnonzero(heads["lengths"])
        steps = take(batch.steps, np.flatnonzero(known))
        return SampleBatch(steps, heads[left], take(batch.finals, left))

    def observations(self, steps: Records | None = None) -> list[Any]:
        """The observations as a function or a Policy takes them: of every row, or of some records
        from `batch`."""
        return raw_observations(self.batch.steps if steps is None else steps, self.spec)

    def actions(self, steps: Records | None = None) -> list[Any]:
        """The actions in the log's own terms: of every row, or of some records from `batch`."""
        flat = (self.batch.steps if steps is None else steps)["actions"]
        return self.spec.actions.decode_each(np.ascontiguousarray(flat))

    def __repr__(self) -> str:
        heads, rewards = self.batch.heads, self.batch.steps["rewards"]
        size, reward = f"{len(self):,} single decisions", "none"
        if self.episodic:
            terminated = np.count_nonzero(heads["endings"] == Ending.TERMINATED)
            size = f"{len(self):,} rows in {len(heads):,} episodes, {terminated:,} terminated"
        if self.has_rewards and len(self):
            total = rewards.sum(dtype=float)
            reward = (
                f"{total / len(self):.4g} a row, from {rewards.min():.4g} to {rewards.max():.4g}"
            )
            if self.episodic:
                reward += f"; {total / len(heads):.4g} an episode"
        known = 0 if self.probabilities is None else np.isfinite(self.probabilities).sum()
        lines = {
            "observation": _shown(self.observation_space),
            "action": _shown(self.action_space) + (", with masks" if self.masked else ""),
            "reward": reward,
            "probability": f"known for {known:,} rows" if known else "unknown",
        }
        shown = (f"  {label:<12} {text}" for label, text in lines.items())
        return "\n".join([f"Log of {self.name}: {size}", *shown])


def log_spec(observations: Space, actions: Space) -> ModelSpec:
    """How a log of these spaces stores its rows."""
    return spec_for_players(SOLE_AGENT, observations, actions)


def _shown(space: Space) -> str:
    """A space as text, with a line for each key."""
    if not isinstance(space, spaces.Dict):
        return textwrap.shorten(str(space), 300, placeholder=" ...")
    return ("\n" + " " * 15).join(f"{key}: {part}" for key, part in space.spaces.items())
