"""The settings of PPO that follow a run, so that no shortcut changes which policy is best.

Each shortcut is kept for as long as the data shows it to be harmless. The tests for that are in
freaks.py, exploration.py, horizon.py, late_rewards.py and rare_events.py.
"""

from dataclasses import asdict
from typing import Any

from paceline.algorithms.advantages import Trajectories
from paceline.algorithms.exploration import Search
from paceline.algorithms.freaks import FreakRewards
from paceline.algorithms.horizon import Horizon
from paceline.algorithms.late_rewards import WHOLE_RETURNS, PaybackTest, WaitingSteps
from paceline.algorithms.rare_events import (
    AdvantageScale,
    Spacing,
    options_for_rare_events,
)
from paceline.data.model_spec import ModelSpec
from paceline.data.sample_batch import SampleBatch
from paceline.engines.base import Floats, Metrics

# The options that follow the run unless they are given.
ADAPTIVE = {"gamma", "lam", "noise_exponent", "kl_coef", "max_grad_norm"}


class Adaptation:
    """What one policy's learner has seen of its task. An update calls `admit`, then
    `follow_rewards`, and once the steps have their values, `follow_surprises`."""

    def __init__(self, spec: ModelSpec, options: Any, *, whole_episodes: bool) -> None:
        self._spec, self._options, self._whole_episodes = spec, options, whole_episodes
        self._adaptive = options.adaptive()
        # Steps can wait for their episode's end only where one learner holds them all. A server
        # has less need to, since agents send short episodes whole.
        self._may_wait = options.learners == 1 and not options.remote
        self.restore(None)

    def admit(self, batch: SampleBatch) -> tuple[SampleBatch, Floats]:
        """The steps to learn from now, which may be none, and their rewards."""
        if self._payback.found and self._may_wait:
            batch = self._waiting.exchange(batch)
        return batch, self._freaks.tame(batch.column("rewards"))

    def follow_rewards(self, batch: SampleBatch, rewards: Floats) -> dict[str, float]:
        """`gamma` and `lam` for this batch."""
        if "noise_exponent" in self._adaptive and self._spec.actions.gaussians:
            self.search.follow(batch, rewards, self._spec.actions)
        self._horizon.follow(batch.heads)
        self._rewards.follow(rewards)
        horizon = {
            name: value if name in self._adaptive else getattr(self._options, name)
            for name, value in self._horizon.for_many_agents(self._rewards.steps).items()
        }
        if self._options.stretch_horizon:
            horizon["gamma"] = max(horizon["gamma"], self._horizon.least_gamma(self._rewards.steps))
        if self._payback.found:
            return {name: max(value, WHOLE_RETURNS[name]) for name, value in horizon.items()}
        return horizon

    def follow_surprises(
        self, batch: SampleBatch, steps: Trajectories, gamma: float, lam: float
    ) -> dict[str, float]:
        """`kl_coef` and `max_grad_norm` for this batch."""
        # Rewards that never vary hide nothing, and noise that persists links surprises by itself.
        if self._options.stretch_horizon and self._rewards.steps and not self.search.noise_exponent:
            self._payback.follow(batch.heads, steps.deltas(gamma), steps.rewards, gamma * lam)
        # A batch of a few whole episodes is so small that it misses even common events.
        is_rare = self._whole_episodes or self._rewards.has_rare_events
        self.advantage_scale.whole_run = is_rare
        return {
            name: value if is_rare and name in self._adaptive else getattr(self._options, name)
            for name, value in options_for_rare_events(len(batch)).items()
        }

    def columns(self, gamma: float, lam: float) -> Metrics:
        """The history's Gamma and Lam. They are left out while both are as the options say."""
        options = self._options
        stretched = options.stretch_horizon and (gamma, lam) != (options.gamma, options.lam)
        if not (stretched or self._adaptive & {"gamma", "lam"}):
            return {}
        return {"Gamma": gamma, "Lam": lam}

    def state(self) -> dict[str, Any]:
        return {
            "freaks": self._freaks.state(),
            "payback": self._payback.state(),
            "waiting": self._waiting.state(),
            "horizon": asdict(self._horizon),
            "rewards": asdict(self._rewards),
            "search": asdict(self.search),
            "advantage_scale": asdict(self.advantage_scale),
        }

    def restore(self, state: dict[str, Any] | None) -> None:
        """Without a state, it knows nothing of the task."""
        self._freaks = FreakRewards(len(self._spec.agents))
        self._payback, self._waiting = PaybackTest(), WaitingSteps(self._spec.step_type)
        self._horizon, self._rewards = Horizon(), Spacing()
        self.search, self.advantage_scale = Search(), AdvantageScale()
        if state is None:
            return
        self._freaks.restore(state["freaks"])
        self._payback.restore(state["payback"])
        self._waiting.restore(state["waiting"])
        self._horizon, self.search = Horizon(**state["horizon"]), Search(**state["search"])
        self._rewards = Spacing(**state["rewards"])
        self.advantage_scale = AdvantageScale(**state["advantage_scale"])
