"""With default options, PPO and its relatives find the best policy where a shortcut would not."""

import itertools
from functools import partial

import numpy as np
import pytest
from bias_tasks import (
    Choice,
    Coupled,
    LateReward,
    Neighbours,
    Team,
    loss_worth_risking,
    rare_gain,
    rare_loss,
)
from gymnasium.spaces import Box
from toys import Toy, column, saved_arrays, spying, train

import paceline
from paceline.algorithms.freaks import FreakRewards

UNSEEN = partial(LateReward, shown=False)
TASKS = {
    "rare loss": (rare_loss, 60_000),
    "rare gain": (rare_gain, 60_000),
    "loss worth risking": (loss_worth_risking, 20_000),
    "late reward": (partial(LateReward, length=40), 30_000),
    "unseen late reward": (UNSEEN, 40_000),
    "neighbours": (Neighbours, 20_000),
}


def by_default(make, steps, **options):
    return paceline.train(make, steps=steps, actors=0, threads=1, quiet=True, **options)


@pytest.mark.parametrize("algo", ["ppo", "reinforce", "vpg"])
@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.parametrize("task", TASKS)
def test_the_best_action_is_found(task, continuous, algo):
    make, steps = TASKS[task]
    assert make(continuous).is_solved_by(by_default(lambda: make(continuous), steps, algo=algo).policy)
