"""With default options, SAC and DQN find the policy with the best expected return."""

import bias_tasks
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from toys import Bandit, Toy

import paceline

NOISE = Box(-1, 1, (1,))  # an observation that tells nothing


def learn(env, algo, steps, **options):
    return paceline.train(env, algo=algo, steps=steps, actors=0, threads=1, quiet=True, **options)


# These learners take a gradient step for every step or two, so their tasks are smaller than PPO's.
TASKS = {
    "rare loss": lambda box: bias_tasks.Gamble(1, -200, 0.02, box),
    "rare gain": lambda box: bias_tasks.Gamble(-1, 200, 0.02, box),
    "loss worth risking": lambda box: bias_tasks.Gamble(1, -15, 0.02, box),
    "late reward": lambda box: bias_tasks.LateReward(box, length=10),
    "neighbours": bias_tasks.Neighbours,
}


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(("algo", "steps"), [("dqn", 6000), ("sac", 5000)])
def test_it_finds_the_best_policy(algo, steps, task):
    def make():
        return TASKS[task](algo == "sac")

    assert make().is_solved_by(learn(make, algo, steps).policy)


def test_dqn_finds_the_best_of_coupled_choices():
    assert bias_tasks.Coupled().is_solved_by(learn(bias_tasks.Coupled, "dqn", 2000).policy)


class Cliff(Toy):
    """The first step chooses a road. The safe one pays 1. The other pays 2, unless the next step
    strays from it."""

    action_space = Discrete(4)

    def __init__(self):
        super().__init__(length=2)

    def observe(self):
        return np.array([self.t and self.road], np.float32)

    def pay(self, action):
        if not self.t:
            self.road = 1 if action == 3 else -1
            return 0.0
        if self.road == -1:
            return 1.0
        return 2.0 if action == 0 else -20.0


def test_dqn_does_not_blame_a_path_for_its_own_exploration():
    policy = learn(Cliff, "dqn", 4000).policy
    assert paceline.evaluate(policy, Cliff, 1).mean_return == 2
    assert policy.value([0]) == pytest.approx(2, abs=0.2)


class Exit(Toy):
    """Leaving pays 1, at any time. Staying pays nothing."""

    observation_space, action_space = NOISE, Box(-1, 1, (3,))

    def observe(self):
        return np.zeros(1, np.float32)

    def step(self, action):
        self.t, leaves = self.t + 1, bool(action[0] > 0)
        return self.observe(), float(leaves), leaves, self.t == 50, {}


def test_sac_does_not_drag_an_episode_out_for_its_entropy():
    policy = learn(Exit, "sac", 3000).policy
    assert paceline.evaluate(policy, Exit, 1).mean_return == 1
    assert policy.value([0]) == pytest.approx(1, abs=0.05)


def test_sac_ends_at_the_best_action_and_not_the_best_under_noise():
    def make():
        """It pays most at 0.5, and falls ten times as steeply beyond that as before."""
        return Bandit(Box(-1, 1, (1,)), lambda a: min(a[0] - 0.5, 10 * (0.5 - a[0])), NOISE)

    assert learn(make, "sac", 5000).policy.act([0])[0] == pytest.approx(0.5, abs=0.06)


class Glitch(Toy):
    """Pays for an action of the observation's sign. One `freak` is a million times too large."""

    def __init__(self, box, freak, clock):
        super().__init__(length=1)
        self.action_space = Box(-1, 1, (1,)) if box else Discrete(2)
        self.freak, self.clock = freak, clock

    def observe(self):
        if not self.t:
            self.sign, self.strikes = self.np_random.choice([-1, 1]), next(self.clock) == 700
        size = 1e6 if self.strikes and self.freak == "observation" else 1
        return np.array([self.sign * size], np.float32)

    def pay(self, action):
        if self.strikes and self.freak == "reward":
            return 1e6
        return float(self.sign * (np.sum(action) - 0.5))


@pytest.mark.parametrize("freak", ["reward", "observation"])
@pytest.mark.parametrize("algo", ["dqn", "sac"])
def test_one_freak_does_not_ruin_a_run(algo, freak):
    clock = iter(range(10**6))
    policy = learn(lambda: Glitch(algo == "sac", freak, clock), algo, 2000).policy
    low, high = (np.sum(policy.act([sign])) for sign in (-1, 1))
    assert low <= 0 < 0.5 < high
    assert policy.value([1]) == pytest.approx(0.5, abs=0.2)


def test_a_huge_reward_that_recurs_counts_in_full_from_its_first_time():
    clock = iter(range(10**6))

    def make():
        return Bandit(
            Discrete(1), lambda _: 1e6 if next(clock) in (500, 900) else 1, Box(0, 0, (1,))
        )

    # Its mean is 2e6 / 6000. With the first one cut down, it would be half of that.
    assert learn(make, "dqn", 6000).policy.value([0]) == pytest.approx(333, rel=0.25)
