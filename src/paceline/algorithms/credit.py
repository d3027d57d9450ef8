"""How far ahead an action gets credit: gamma and lambda for one agent, from what its critic shows.

A decay factor x has a horizon of 1 / (1 - x) steps. An advantage sums the temporal-difference (TD)
errors within lambda's horizon h, and leaves the rest to the critic. The sum's noise grows as
h * noise. The part that is left to the critic is wrong by about error * persistence / h, where
persistence is how many steps a state's value lasts. The total is least at

    h = sqrt(persistence * error / noise).

That is 3 to 8 steps in a shop or a queue, where chance drives the rewards and the critic soon knows
all there is to know. It is 20 to 30 for a robot, whose critic is always behind.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from paceline.algorithms.advantages import Trajectories
from paceline.engines.base import Floats, Indices

SHORTEST_LAM_STEPS, LONGEST_LAM_STEPS = 3.0, 33.0
SHORTEST_GAMMA_STEPS, LONGEST_GAMMA_STEPS = 100.0, 333.0
# Continuous actions are all noisy at every step, and over a longer horizon that noise hides the
# small costs of jerky control.
LONGEST_FOR_CONTROLS = {"gamma": 0.995, "lam": 0.95}
_LAM_FACTOR = 0.7  # scales the formula above, whose terms are known only up to a factor
_FITTED_NOISE = 0.4  # about this much of the measured error is only the critic's fit to a batch
_GAMMA_PERSISTENCES = 2.0  # gamma's horizon in a task without an end, in units of persistence
# Until a critic has seen many rewards, it cannot pass one back. So lambda's horizon is at least
# this share of the steps between two rewards.
_LEAST_SPACING_SHARE = 0.1
# In a task without endings, a value often lasts because of a season or a time of day, which no
# action changes. So with discrete actions, lambda's formula takes at most this persistence. If
# actions do have later effects, LateEffects finds them.
_ENDLESS_PERSISTENCE = 20.0
_NEWEST_SHARE = 0.15  # the weight of the latest update in the running means
_PERSISTENCE_LAG = 5  # steps between the two values that are compared
# A task counts as fully noisy where lambda's horizon is the first of these, and not at the second.
_NOISY_STEPS, _QUIET_STEPS = 6.0, 20.0


def decay_for(steps: float) -> float:
    return 1 - 1 / steps


@dataclass
class Credit:
    """Running estimates of a task and its critic. They start at values that give long horizons."""

    persistence: float = 200.0  # steps
    error_over_noise: float = 8.0  # the critic's squared error, over the variance of a TD error
    terminates: bool = False  # whether any episode has come to an end of its own
    has_controls: bool = False  # whether any action is continuous

    @property
    def gamma_steps(self) -> float:
        """An ending may be a failure, and a short horizon scores delaying one like avoiding it."""
        steps = math.inf if self.terminates else _GAMMA_PERSISTENCES * self.persistence
        return min(max(steps, SHORTEST_GAMMA_STEPS), LONGEST_GAMMA_STEPS)

    def lam_steps(self, reward_spacing: float) -> float:
        error_over_noise = max(self.error_over_noise - _FITTED_NOISE, 0.0)
        longest = math.inf if self.terminates or self.has_controls else _ENDLESS_PERSISTENCE
        steps = _LAM_FACTOR * math.sqrt(min(self.persistence, longest) * error_over_noise)
        least = max(SHORTEST_LAM_STEPS, _LEAST_SPACING_SHARE * reward_spacing)
        return min(max(steps, least), LONGEST_LAM_STEPS)

    def noisiness(self, reward_spacing: float) -> float:
        """From 0, if the critic's error is what limits learning, to 1, if chance is."""
        shortening = math.log(_QUIET_STEPS / self.lam_steps(reward_spacing))
        return min(max(shortening / math.log(_QUIET_STEPS / _NOISY_STEPS), 0.0), 1.0)

    def follow(self, steps: Trajectories, gamma: float, corrections: Floats, weight: float) -> None:
        """Take in an update, in which the critic's value of each step moved by `corrections`.

        The critic's error is measured by what it had left to learn: the covariance of its
        corrections with the surprises that followed. `weight` is from 0 to 1.
        """
        noise = float(steps.deltas(gamma).var(dtype=float))
        if not noise:
            return
        surprises, _ = steps.gae(gamma, decay_for(LONGEST_LAM_STEPS))
        error = float(np.mean((corrections - corrections.mean()) * surprises.astype(float)))
        share = _NEWEST_SHARE * weight
        # The means are geometric, because both figures vary over orders of magnitude.
        ratio = min(max(error / noise, 0.01), 100.0)
        self.error_over_noise *= (ratio / self.error_over_noise) ** share
        self.persistence *= (_persistence(steps) / self.persistence) ** share


def _persistence(steps: Trajectories) -> float:
    """The steps it would take two values of one trajectory to be as far apart as any two are."""
    lag, values = _PERSISTENCE_LAG, steps.values.astype(float)
    trajectories: Indices = np.cumsum(steps.ends) - steps.ends
    changes = (values[lag:] - values[:-lag])[trajectories[lag:] == trajectories[:-lag]]
    if not len(changes):
        return lag
    spread, change = 2 * float(values.var()), float(np.square(changes).mean())
    return min(max(lag * spread / change, 1.0), 1000.0) if change else 1000.0


# The test below looks at the TD errors beyond lambda's horizon, while that is shorter than this.
TESTED_BELOW_STEPS = 15.0
_KEPT_SHARE = 0.95  # its running sums decay by this factor at each update
# Between these two numbers of standard errors, the horizon grows to _RESTORED_STEPS.
_DOUBTFUL, _CONVINCING, _RESTORED_STEPS = 2.0, 3.0, 25.0


@dataclass
class LateEffects:
    """A test of whether actions have effects that the critic misses and a short horizon drops.

    A critic cannot predict an effect that the observations do not show, and it then looks like
    noise. But the TD errors beyond the horizon give a policy gradient of their own. If they are
    only noise, it points a new way at each update. If it keeps pointing one way, the horizon is too
    short.
    """

    direction: Floats = field(default_factory=lambda: np.zeros(1, np.float32))  # the running sum
    agreement: float = 0.0  # the running sum of each gradient times the direction before it
    variance: float = 0.0  # of that sum, if the gradients are only noise

    def follow(self, gradient: Floats) -> None:
        product = float(np.sum(gradient * self.direction, dtype=float))
        self.direction = np.float32(_KEPT_SHARE) * self.direction + gradient
        self.agreement = _KEPT_SHARE * self.agreement + product
        self.variance = _KEPT_SHARE**2 * self.variance + product**2

    def lengthen(self, lam_steps: float) -> float:
        standard_errors = self.agreement / math.sqrt(self.variance) if self.variance else 0.0
        evidence = min(max((standard_errors - _DOUBTFUL) / (_CONVINCING - _DOUBTFUL), 0.0), 1.0)
        return float(lam_steps * max(_RESTORED_STEPS / lam_steps, 1.0) ** evidence)


def late_advantages(steps: Trajectories, gamma: float, lam_steps: float) -> Floats:
    """The part of each step's advantage that lies beyond a horizon of `lam_steps`, standardised."""
    longest, _ = steps.gae(gamma, decay_for(LONGEST_LAM_STEPS))
    late = longest - steps.gae(gamma, decay_for(lam_steps))[0]
    standardized: Floats = (late - late.mean()) / np.float32(late.std(dtype=float) + 1e-30)
    return standardized * steps.weights
