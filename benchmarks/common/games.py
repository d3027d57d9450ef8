"""A scripted opponent for connect four, and a many-agent task whose reward comes late."""

import itertools
from functools import partial
from typing import Any, ClassVar

import numpy as np
import paceline
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv

CONNECT_FOUR, ROWS, COLUMNS = "classic/connect_four-v3", 6, 7
# The flat places of every four in a row.
LINES = np.array(
    [
        [(row + k * down) * COLUMNS + column + k * across for k in range(4)]
        for row, column in itertools.product(range(ROWS), range(COLUMNS))
        for down, across in ((0, 1), (1, 0), (1, 1), (1, -1))
        if row + 3 * down < ROWS and 0 <= column + 3 * across < COLUMNS
    ]
)


def win_or_block(obs: dict[str, Any], random: np.random.Generator) -> int:
    """Takes a win, or else blocks one, or else plays any legal column."""
    board, legal = obs["observation"], np.flatnonzero(obs["action_mask"])
    landings = (ROWS - 1 - board.sum(axis=(0, 2))[legal]) * COLUMNS + legal
    for side in (0, 1):
        nearly = LINES[board[:, :, side].ravel()[LINES].sum(axis=1) == 3]
        if len(completing := legal[np.isin(landings, nearly)]):
            return int(random.choice(completing))
    return int(random.choice(legal))


def connect_four_scores(policy: paceline.Policy, env: Any) -> dict[str, float]:
    """500 games from each seat."""
    script = partial(win_or_block, random=np.random.default_rng(0))
    seats = paceline.evaluate(policy, env, 1000, opponents=script).outcomes
    wins, _, losses = np.sum(list(seats.values()), axis=0) / 10
    by_seat = {f"as {agent}": outcomes.wins / 5 for agent, outcomes in seats.items()}
    return {"won %": wins, "lost %": losses} | by_seat


class LateReward(ParallelEnv):
    """Each of two agents sees one of four signs at every step, and should name it. Only the last
    step pays: the share of right answers that the team gave. Random play gets 0.25."""

    metadata: ClassVar[dict[str, Any]] = {"render_modes": []}
    possible_agents = ("agent_0", "agent_1")

    def __init__(self, length: int = 100) -> None:
        self.length, self.render_mode = length, None

    def observation_space(self, agent: str) -> Box:
        return Box(0, 1, (4,))

    def action_space(self, agent: str) -> Discrete:
        return Discrete(4)

    def reset(self, seed: int | None = None, options: None = None) -> tuple[dict, dict]:
        self.signs = np.random.default_rng(seed).integers(4, size=(self.length + 1, 2)).tolist()
        self.agents, self.time, self.right = list(self.possible_agents), 0, 0
        return self._observe(), {}

    def step(self, actions: dict[str, int]) -> tuple[dict, ...]:
        signs = zip(self.agents, self.signs[self.time], strict=True)
        self.right += sum(actions[agent] == sign for agent, sign in signs)
        self.time += 1
        over = self.time == self.length
        if over:
            self.agents = []
        outcomes = (over * self.right / (2 * self.length), over, False, {})
        return self._observe(), *(dict.fromkeys(self.possible_agents, part) for part in outcomes)

    def _observe(self) -> dict[str, np.ndarray]:
        one_hots = np.eye(4, dtype=np.float32)[self.signs[self.time]]
        return dict(zip(self.possible_agents, one_hots, strict=True))


def late_scores(policy: paceline.Policy, env: Any) -> dict[str, float]:
    """How far the policy has come from random play to the optimum."""
    shares = {}
    for name, likeliest in (("% of the way", True), ("when sampling", False)):
        score = paceline.evaluate(policy, env, deterministic=likeliest).mean_return
        shares[name] = 100 * (score - 0.25) / 0.75
    return shares
