"""Adapting PPO's settings during a run, so that no shortcut changes which policy is best.

PPO's shortcuts include a short horizon, independent noise, and standardising each batch's
advantages. Each is kept for as long as the data shows it to be harmless. The tests for that are in
exploration.py, horizon.py, late_rewards.py and rare_events.py.
"""

from dataclasses import asdict
from typing import Any

import numpy as np

from paceline.algorithms.advantages import Trajectories
from paceline.algorithms.exploration import Search
from paceline.algorithms.freaks import FreakRewards
from paceline.algorithms.horizon import Horizon
from paceline.algorithms.late_rewards import WHOLE_RETURNS, PaybackTest, wait_for_endings
from paceline.algorithms.ppo_options import PpoOptions
from paceline.algorithms.rare_events import AdvantageScale, RewardSpacing, options_for_rare_events
from paceline.data.model_spec import ModelSpec
from paceline.data.sample_batch import HEAD, SampleBatch
from paceline.engines.base import Floats, Metrics


class Adaptation:
    """What one policy's learner has seen of its task, and the settings that follow from that.

    Each update calls `admit`, `choose_horizon`, `look_for_late_rewards` and `choose_step_limits`,
    in that order.
    """

    _waiting: SampleBatch  # if rewards come late: steps held back until their episode ends

    def __init__(self, spec: ModelSpec, options: PpoOptions, *, whole_episodes: bool) -> None:
        self._spec, self._options, self._whole_episodes = spec, options, whole_episodes
        self._adaptive = options.adaptive()
        # Steps can be held back until their episode ends only if a single learner has them all. A
        # server holds none back, since its agents send short episodes whole anyway.
        self._may_wait = options.learners == 1 and not options.remote
        self.restore({})

    def admit(self, batch: SampleBatch) -> tuple[SampleBatch, Floats]:
        """Return the steps to learn from now (maybe none), and their rewards, outliers capped."""
        if self._payback.detected and self._may_wait:
            batch, self._waiting = wait_for_endings(self._waiting, batch)
        return batch, self._freaks.tame(batch.column("rewards"))

    def choose_horizon(self, batch: SampleBatch, rewards: Floats) -> dict[str, float]:
        """Take in a batch's rewards and episode lengths, and return `gamma` and `lam` for it."""
        if "noise_exponent" in self._adaptive and self._spec.actions.gaussians:
            self.search.follow(batch, rewards, self._spec.actions)
        self._horizon.follow(batch.heads)
        self._spacing.follow(rewards)
        horizon = self._unless_given(self._horizon.for_many_agents(self._spacing.steps))
        if self._options.stretch_horizon:
            horizon["gamma"] = max(horizon["gamma"], self._horizon.least_gamma(self._spacing.steps))
        if self._payback.detected:
            return {name: max(value, WHOLE_RETURNS[name]) for name, value in horizon.items()}
        return horizon

    def look_for_late_rewards(
        self, batch: SampleBatch, steps: Trajectories, gamma: float, lam: float
    ) -> None:
        """Test the batch's TD errors for late rewards. If there are any, later horizons grow.

        The test is skipped while all rewards are equal, and while the exploration noise is
        correlated over time, which by itself correlates the TD errors.
        """
        if self._options.stretch_horizon and self._spacing.steps and not self.search.noise_exponent:
            self._payback.follow(batch.heads, steps.deltas(gamma), steps.rewards, gamma * lam)

    def choose_step_limits(self, batch: SampleBatch) -> dict[str, float]:
        """Return `kl_coef` and `max_grad_norm` for a batch, and set how advantages are scaled."""
        # A batch of a few whole episodes is so small that it misses even common events.
        self.advantage_scale.whole_run = self._whole_episodes or self._spacing.has_rare_events
        limits = options_for_rare_events(len(batch))
        if self.advantage_scale.whole_run:
            return self._unless_given(limits)
        return {name: getattr(self._options, name) for name in limits}

    def columns(self, gamma: float, lam: float) -> Metrics:
        """The history's Gamma and Lam columns, or {} while both options keep a fixed value."""
        options = self._options
        stretched = options.stretch_horizon and (gamma, lam) != (options.gamma, options.lam)
        if not (stretched or self._adaptive & {"gamma", "lam"}):
            return {}
        return {"Gamma": gamma, "Lam": lam}

    def state(self) -> dict[str, Any]:
        return {
            "freaks": self._freaks.largest.tolist(),
            "payback": self._payback.state(),
            "waiting": self._waiting.to_stored(),
            "horizon": asdict(self._horizon),
            "rewards": asdict(self._spacing),
            "search": asdict(self.search),
            "advantage_scale": asdict(self.advantage_scale),
        }

    def restore(self, state: dict[str, Any]) -> None:
        """Go back to a saved `state`. An empty one forgets all that has been seen of the task."""
        self._horizon = Horizon(**state.get("horizon", {}))
        self._spacing = RewardSpacing(**state.get("rewards", {}))
        self.search = Search(**state.get("search", {}))
        self.advantage_scale = AdvantageScale(**state.get("advantage_scale", {}))
        self._freaks = FreakRewards(len(self._spec.agents), state.get("freaks"))
        self._payback, no_steps = PaybackTest(), np.zeros(0, self._spec.step_type)
        self._waiting = SampleBatch(no_steps, np.zeros(0, HEAD), no_steps)
        if state:
            self._payback.restore(state["payback"])
            self._waiting = SampleBatch.from_stored(self._spec.step_type, **state["waiting"])

    def _unless_given(self, proposed: dict[str, float]) -> dict[str, float]:
        """Return the `proposed` value of each adaptive option, and the fixed value of any other."""
        return {
            name: value if name in self._adaptive else getattr(self._options, name)
            for name, value in proposed.items()
        }
