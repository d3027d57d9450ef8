"""Adapting PPO's settings during a run, to what the run has seen of its task.

The horizon comes from credit.py or, with many agents, horizon.py. The learning rates and the
entropy bonus come from pace.py. PPO's shortcuts include a bounded horizon, independent noise, and
standardising each batch's advantages. Each is kept for as long as the data shows it to be harmless,
by the tests in late_rewards.py, exploration.py and rare_events.py.
"""

import math
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import numpy as np

from paceline.algorithms.advantages import Trajectories
from paceline.algorithms.credit import (
    LONGEST_FOR_CONTROLS,
    LONGEST_GAMMA_STEPS,
    LONGEST_LAM_STEPS,
    SHORTEST_GAMMA_STEPS,
    TESTED_BELOW_STEPS,
    Credit,
    LateEffects,
    decay_for,
    late_advantages,
)
from paceline.algorithms.exploration import Search
from paceline.algorithms.freaks import FreakRewards
from paceline.algorithms.horizon import Horizon
from paceline.algorithms.late_rewards import WHOLE_RETURNS, PaybackTest, wait_for_endings
from paceline.algorithms.pace import USUAL_BONUS, USUAL_CRITIC_RATE, Pace, critic_rate
from paceline.algorithms.ppo_options import PpoOptions
from paceline.algorithms.rare_events import AdvantageScale, RewardSpacing, options_for_rare_events
from paceline.data.growing_rollouts import grown_length
from paceline.data.model_spec import SOLE_AGENT, ModelSpec
from paceline.data.sample_batch import HEAD, SampleBatch
from paceline.engines.base import Floats, Metrics

_COLUMNS = {"gamma": "Gamma", "lam": "Lam", "lr": "Lr", "ent_coef": "EntCoef"}
_USUAL_EFFORT = USUAL_CRITIC_RATE * PpoOptions.model_fields["epochs"].default


class Adaptation:
    """What one policy's learner has seen of its task, and the settings that follow from that.

    Each update calls `admit`, `choose_settings`, `look_beyond_horizon`, `choose_step_limits` and
    `follow_critic`, in that order.
    """

    _waiting: SampleBatch  # if rewards come late: steps held back until their episode ends

    def __init__(self, spec: ModelSpec, options: PpoOptions, *, whole_episodes: bool) -> None:
        self._spec, self._options, self._whole_episodes = spec, options, whole_episodes
        # A server's agents may have nothing to do with each other, so each counts as being alone.
        self._many_agents = spec.agents != (SOLE_AGENT,) and not options.remote
        self._adaptive = options.adaptive()
        # Steps can be held back until their episode ends only if a single learner has them all. A
        # server holds none back, since its agents send short episodes whole anyway.
        self._may_wait = options.learners == 1 and not options.remote
        self.restore({})

    def admit(self, batch: SampleBatch) -> tuple[SampleBatch, Floats]:
        """Return the steps to learn from now (maybe none), and their rewards, outliers capped."""
        if self._is_first_short_batch() and _shows_nothing(batch):
            self.full_rollouts = True  # the run begins with the next batch, which is a whole one
            batch = batch.select(np.zeros(0, np.int64))
        elif self._payback.detected and self._may_wait:
            batch, self._waiting = wait_for_endings(self._waiting, batch)
        elif len(self._waiting):  # the detection has lapsed
            batch = SampleBatch.join([self._waiting, batch])
            self._waiting = self._waiting.select(np.zeros(0, np.int64))
        return batch, self._freaks.tame(batch.column("rewards"))

    def _is_first_short_batch(self) -> bool:
        full_length, num_envs = self._options.rollout_len, self._options.num_envs
        grows = "rollout_len" in self._adaptive and not self.full_rollouts
        is_short = grown_length(full_length, num_envs, version=0) < full_length
        return grows and is_short and not self._spacing.updates

    def choose_settings(
        self, batch: SampleBatch, rewards: Floats, annealing: float
    ) -> dict[str, float]:
        """Take in a batch's rewards and episodes. Return its horizon, rates and entropy bonus."""
        if "noise_exponent" in self._adaptive and self._spec.actions.gaussians:
            self.search.follow(batch, rewards, self._spec.actions)
        self._horizon.follow(batch.heads)
        self._spacing.follow(rewards)
        self._credit.terminates |= not batch.bootstrapped.all()
        noisiness = self._credit.noisiness(self._spacing.steps)
        rare_events = self._spacing.has_rare_events
        # Rare events set the advantages' unit, and in that unit the usual bonus is large already.
        bonus = USUAL_BONUS if rare_events else self.pace.entropy_bonus(noisiness, annealing)
        vf_lr = critic_rate(self._spec, noisiness, rare_events=rare_events)
        pace = {"lr": self.pace.rate, "vf_lr": vf_lr, "ent_coef": bonus}
        return self._choose_horizon() | self._unless_given(pace)

    def _choose_horizon(self) -> dict[str, float]:
        if self._many_agents:
            horizon = self._horizon.for_many_agents(self._spacing.steps)
        else:
            lam_steps = self._late_effects.lengthen(self._credit.lam_steps(self._spacing.steps))
            horizon = {"gamma": decay_for(self._credit.gamma_steps), "lam": decay_for(lam_steps)}
            if self._spec.actions.gaussians:
                horizon = {
                    name: min(horizon[name], most) for name, most in LONGEST_FOR_CONTROLS.items()
                }
        horizon = self._unless_given(horizon)
        if self._options.stretch_horizon:
            horizon["gamma"] = max(horizon["gamma"], self._horizon.least_gamma(self._spacing.steps))
        if self._payback.detected:
            return {name: max(value, WHOLE_RETURNS[name]) for name, value in horizon.items()}
        return horizon

    def look_beyond_horizon(
        self,
        batch: SampleBatch,
        steps: Trajectories,
        options: PpoOptions,
        policy_gradient: Callable[[Floats], Floats],
    ) -> None:
        """Test the TD errors for effects that the horizon misses. If there are any, it grows.

        `policy_gradient` takes an advantage for each step.
        """
        gamma, lam = options.gamma, options.lam
        if "lam" in self._adaptive and not self._many_agents:
            lam_steps = self._credit.lam_steps(self._spacing.steps)
            if lam_steps < TESTED_BELOW_STEPS:
                late = late_advantages(steps, gamma, lam_steps)
                if late.any():
                    self._late_effects.follow(policy_gradient(late))
            # Under a short horizon the critic is slow to see ahead, and its errors would pass the
            # next test. A real late effect first lengthens the horizon, by the test above, unless
            # rewards lie too far apart for that test to reach.
            if lam < decay_for(TESTED_BELOW_STEPS) and not self._spacing.has_rare_events:
                return
            lam = decay_for(LONGEST_LAM_STEPS)
        # This test is skipped while all rewards are equal, and while the exploration noise is
        # correlated over time, which by itself correlates the TD errors.
        if options.stretch_horizon and self._spacing.steps and not self.search.noise_exponent:
            self._payback.follow(batch.heads, steps.deltas(gamma), steps.rewards, gamma * lam)

    def choose_step_limits(self, batch: SampleBatch) -> dict[str, float]:
        """Return `kl_coef` and `max_grad_norm` for a batch, and set how advantages are scaled."""
        # A batch of a few whole episodes is so small that it misses even common events.
        self.advantage_scale.whole_run = self._whole_episodes or self._spacing.has_rare_events
        limits = options_for_rare_events(len(batch))
        if self.advantage_scale.whole_run:
            return self._unless_given(limits)
        return {name: getattr(self._options, name) for name in limits}

    def follow_critic(
        self,
        steps: Trajectories,
        options: PpoOptions,
        annealing: float,
        new_values: Callable[[], Floats],
    ) -> None:
        """Take in what the critic has learned. `new_values` gives its values of the steps now."""
        # A critic that is trained less than usual corrects less of its error.
        effort = min(options.vf_lr * options.epochs / _USUAL_EFFORT, 1.0)
        if effort and not self._many_agents and self._adaptive & {"gamma", "lam", "ent_coef"}:
            corrections = (new_values() - steps.values) / np.float32(math.sqrt(effort))
            self._credit.follow(steps, options.gamma, corrections, weight=annealing)

    def usual_gammas(self, gamma: float) -> list[float]:
        """The discounts that an earlier run with these options may have ended with."""
        if self._many_agents or "gamma" not in self._adaptive:
            return [gamma]
        return [gamma, decay_for(SHORTEST_GAMMA_STEPS), decay_for(LONGEST_GAMMA_STEPS)]

    def columns(self, options: PpoOptions) -> Metrics:
        """The history's columns for the settings that follow the run, at their present values."""
        shown = set(self._adaptive)
        stretched = (options.gamma, options.lam) != (self._options.gamma, self._options.lam)
        if shown & {"gamma", "lam"} or (options.stretch_horizon and stretched):
            shown |= {"gamma", "lam"}
        return {
            column: getattr(options, name) for name, column in _COLUMNS.items() if name in shown
        }

    def state(self) -> dict[str, Any]:
        return {
            "freaks": self._freaks.largest.tolist(),
            "full_rollouts": self.full_rollouts,
            "payback": self._payback.state(),
            "waiting": self._waiting.to_stored(),
            "horizon": asdict(self._horizon),
            "rewards": asdict(self._spacing),
            "credit": asdict(self._credit),
            "late_effects": asdict(self._late_effects),
            "pace": asdict(self.pace),
            "search": asdict(self.search),
            "advantage_scale": asdict(self.advantage_scale),
        }

    def restore(self, state: dict[str, Any]) -> None:
        """Go back to a saved `state`. An empty one forgets all that has been seen of the task."""
        self.full_rollouts = bool(state.get("full_rollouts"))
        self._horizon = Horizon(**state.get("horizon", {}))
        self._spacing = RewardSpacing(**state.get("rewards", {}))
        has_controls = bool(self._spec.actions.gaussians)
        self._credit = Credit(**state.get("credit", {}) | {"has_controls": has_controls})
        self._late_effects = LateEffects(**state.get("late_effects", {}))
        self.pace = Pace(**state.get("pace", {}))
        self.search = Search(**state.get("search", {}))
        self.advantage_scale = AdvantageScale(**state.get("advantage_scale", {}))
        self._freaks = FreakRewards(len(self._spec.agents), state.get("freaks"))
        self._payback = PaybackTest(may_lapse=not (self._many_agents or self._whole_episodes))
        no_steps = np.zeros(0, self._spec.step_type)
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


def _shows_nothing(batch: SampleBatch) -> bool:
    """Whether no action in the batch earned more than another, not even by ending an episode.

    Updates then follow only noise. With many small ones, the policy would stop exploring before it
    had found a reward.
    """
    rewards = batch.column("rewards")
    if not len(rewards) or np.ptp(rewards):
        return False
    return bool(batch.bootstrapped.all() or not rewards.any())
