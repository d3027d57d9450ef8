"""Simulated logs of single decisions, each with a player whose true mean reward is known."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import gymnasium
import numpy as np
import paceline
from scipy.special import expit, logit, softmax

FEATURES, TRUE_ROWS = 4, 20_000


class Trial(NamedTuple):
    log: "paceline.Log"
    player: Callable | str
    truth: float
    weighted_rewards: np.ndarray  # whose mean is the estimate of plain importance weights


@dataclass(frozen=True)
class Kind:
    """A family of problems. Each seed draws another problem, and a log of it."""

    rows: int
    actions: int
    rate: float  # the typical chance of a click
    sharpness: float  # of the logger's softmax: higher gives heavier weights
    exploration: float  # the share of the logger's choices that are uniform
    insight: float  # how much the logger favours good actions; if negative, it avoids them
    reward: str = "click"  # or "money", a click times a skewed price, or "normal"
    uniform_player: bool = False  # otherwise it takes the action that a linear guess favours

    def trial(self, seed: int) -> Trial:
        rng, shape = np.random.default_rng(seed), (FEATURES, self.actions)
        slopes, bends, whims = rng.normal(0, 0.3, (3, *shape))
        levels = rng.normal(0, 0.4, self.actions)

        def world(count: int) -> tuple[np.ndarray, ...]:
            users = rng.normal(size=(count, FEATURES)).astype(np.float32)
            guess = users @ slopes + levels
            means = guess + np.cos(2 * users) @ bends
            if self.reward != "normal":
                means = expit(means + logit(self.rate))
            best = np.eye(self.actions)[guess.argmax(axis=1)]
            return users, guess, means, best * 0 + 1 / self.actions if self.uniform_player else best

        _, _, means, player = world(TRUE_ROWS)
        truth = float((means * player).sum(axis=1).mean())
        users, guess, means, player = world(self.rows)
        logger = softmax(1.5 * self.sharpness * (self.insight * guess + users @ whims), axis=1)
        logger = (1 - self.exploration) * logger + self.exploration / self.actions
        actions = (np.log(logger) + rng.gumbel(size=logger.shape)).argmax(axis=1)
        taken = np.arange(self.rows), actions
        rewards = {
            "click": rng.random(self.rows) < means[taken],
            "money": (rng.random(self.rows) < means[taken]) * rng.lognormal(-0.5, 1, self.rows),
            "normal": rng.normal(means[taken]),
        }[self.reward].astype(float)

        names = [f"x{column}" for column in range(FEATURES)]
        columns = {"action": actions, "reward": rewards, "probability": logger[taken]}
        log = paceline.read_log(
            dict(zip(names, users.T, strict=True)) | columns,
            observation=names,
            action_space=gymnasium.spaces.Discrete(self.actions),
            **{name: name for name in columns},
        )

        def rule(obs: np.ndarray) -> int:
            return (np.asarray(obs) @ slopes + levels).argmax()

        weighted = player[taken] / logger[taken] * rewards
        return Trial(log, "random" if self.uniform_player else rule, truth, weighted)


KINDS = {
    "even weights": Kind(3000, 5, 0.2, 1, 0.2, 0.5),
    "heavy weights": Kind(4000, 10, 0.2, 3, 0.02, 0),
    "heavy weights, normal rewards": Kind(2000, 8, 0, 3, 0.02, 0, "normal"),
    "rare clicks": Kind(8000, 8, 0.005, 1, 0.2, 0.5),
    "rare clicks, heavy weights": Kind(8000, 20, 0.005, 2, 0.02, 0.5, uniform_player=True),
    "a logger that avoids the best": Kind(4000, 8, 0.02, 2, 0.05, -0.7),
    "rare purchases of skewed size": Kind(4000, 8, 0.03, 2, 0.1, 0.3, "money"),
}
