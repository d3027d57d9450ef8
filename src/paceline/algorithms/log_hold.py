"""Keeping SAC or DQN near a log: steps that a rule chose, which the learner cannot add to.

The values of actions that the log lacks are guesses, and a free learner seeks out the guesses that
are too high. So the loss gets a term, the hold, that counts an action as worse the less likely the
logger was to take it. For SAC that is a pull towards the logged action, in units of the logger's
own noise (as in Wu, Tucker and Nachum, 2019). For DQN it is the penalty of conservative Q-learning
(Kumar et al., 2020). Its weight follows the error of the values, so it has no unit to be tuned.

At first the hold is so strong that the policy only copies the logger. What that copy fails to
predict is the logger's noise. If there is none, nothing can show a better action, and the policy
stays a copy.
"""

import math
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from numpy.random import Generator

from paceline.algorithms.hold import Hold
from paceline.algorithms.policy_copy import PolicyCopy
from paceline.data.replay_buffer import ReplayBuffer, Slots
from paceline.data.weights import Weights
from paceline.engines.base import Floats

_ERROR_STEPS = 100  # the values' error is averaged over about this many gradient steps
_STEPS_BETWEEN_COMPARISONS = 100
_SAMPLE = 2048  # how many logged steps the copy is compared with
# A logged action differs from the copy's only if the copy does not take it for any of _NEIGHBOURS
# observations, each _NEARBY standard deviations away. No copy gets a rule's thresholds quite right.
_NEIGHBOURS, _NEARBY = 8, 0.1
_TOLERANCE = 0.05  # and it must differ by this many standard deviations of all logged actions
_LEAST_VARIATION = 0.005  # the actions vary if this share of them differs
# A server's new steps move the normaliser, which upsets the copy for a while. So once a logger has
# been found not to vary, it takes this many comparisons in a row to overturn that.
_COMPARISONS_TO_OVERTURN = 3
_LEAST_NOISE = 1e-3  # for actions from -1 to 1


@dataclass
class LogHold:
    """What a learner has measured of a log and of its own values, and the Hold that follows."""

    gradient_steps: int = 0
    next_comparison: int = 0  # in gradient steps
    copying: bool = True
    variation: float = 0.0  # the share of logged actions that differ from the copy's
    comparisons_left: int = 1  # how many more must find that share too large, to end the copying
    noise: list[float] = field(default_factory=list)  # the logger's, for each number of an action
    squared_error: float = 0.0  # of the values, in the networks' units

    def hold(self, buffer: ReplayBuffer, slots: Slots) -> Hold:
        strength = math.inf if self.copying else math.sqrt(self.squared_error)
        return Hold(buffer.records["actions"][slots], strength, np.array(self.noise, np.float32))

    def follow_error(self, squared_error: float, gradient_steps: int) -> None:
        self.gradient_steps += gradient_steps
        share = min(gradient_steps / _ERROR_STEPS, 1)
        self.squared_error += share * (squared_error - self.squared_error)

    def compare(
        self,
        copy: PolicyCopy,
        weights: Weights,
        buffer: ReplayBuffer,
        random: Generator,
        *,
        judge: bool,
    ) -> None:
        """Measure the logger's noise against the copy in `weights`. With `judge`, stop copying if
        the logged actions vary."""
        if self.gradient_steps < self.next_comparison:
            return
        self.next_comparison = self.gradient_steps + _STEPS_BETWEEN_COMPARISONS
        slots = buffer.draw(_SAMPLE, 1, 0.0, random).slots
        logged, copied = buffer.records["actions"][slots], copy.executed(weights, buffer, slots)
        noise = np.sqrt(np.square(logged - copied).mean(axis=0))
        self.noise = np.maximum(noise, _LEAST_NOISE).tolist()
        if judge:
            blur = partial(random.normal, 0, _NEARBY)
            nearby = [copy.executed(weights, buffer, slots, blur) for _ in range(_NEIGHBOURS)]
            self.variation = _share_outside(logged, np.array([copied, *nearby]))
            self.comparisons_left -= 1
            if self.variation < _LEAST_VARIATION:
                self.comparisons_left = _COMPARISONS_TO_OVERTURN
            self.copying = self.comparisons_left > 0


def _share_outside(logged: Floats, copied: Floats) -> float:
    """The share of `logged` actions outside the range of `copied`: [neighbour, step, number]."""
    slack = np.maximum(_TOLERANCE * logged.std(axis=0), _LEAST_NOISE)
    outside = (logged < copied.min(axis=0) - slack) | (logged > copied.max(axis=0) + slack)
    return float(outside.any(axis=1).mean())
