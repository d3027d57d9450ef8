"""PPO's horizon, rate and entropy bonus follow what a run observes."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from toys import column

import paceline
from paceline.algorithms.advantages import Trajectories
from paceline.algorithms.credit import Credit, LateEffects
from paceline.algorithms.pace import HIGHEST_RATE, LOWEST_RATE, USUAL_KL, Pace


def by_default(env, steps, **options):
    return paceline.train(env, steps=steps, actors=0, quiet=True, **options)


class Adverts(gymnasium.Env):
    """An advert costs 1. In a good season it earns 3, `lag` steps later, and nothing shows that."""

    observation_space, action_space = Box(-1, 1, (1,)), Discrete(2)

    def __init__(self, lag):
        self.lag = lag

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.due = 0, [0.0] * self.lag
        self.seasons = self.np_random.uniform(-1, 1, (201, 1)).astype(np.float32)
        self.luck = self.np_random.normal(size=200)
        return self.seasons[0], {}

    def step(self, action):
        self.due.append(3.0 * action * (self.seasons[self.t, 0] > 0))
        reward = self.due.pop(0) - action + self.luck[self.t]
        self.t += 1
        return self.seasons[self.t], reward, False, self.t == 200, {}


def test_where_chance_drives_the_rewards_the_horizon_is_short_and_exploring_fades():
    run = by_default(lambda: Adverts(lag=0), 60_000)
    bonuses = column(run, "EntCoef")
    assert min(column(run, "Lam")) < 0.75
    assert run.history[-1]["Gamma"] == pytest.approx(0.99)
    assert max(bonuses) > 2 * bonuses[-1]
    assert [run.policy.act([season]) for season in (-0.7, 0.7)] == [0, 1]


def test_a_short_horizon_does_not_hide_an_effect_that_the_critic_cannot_see():
    run = by_default(lambda: Adverts(lag=8), 150_000, stretch_horizon=False)
    assert run.history[-1]["Lam"] > 0.9
    assert [run.policy.act([season]) for season in (-0.7, 0.7)] == [0, 1]


def test_where_the_critic_lags_the_horizon_stays_long():
    run = by_default("CartPole-v1", 20_000)
    assert min(column(run, "Lam")) > 0.85
    assert np.median(column(run, "Lam")) > 0.9
    assert column(run, "Gamma") == pytest.approx([0.997] * len(run.history), abs=1e-4)


def test_a_setting_that_is_given_does_not_follow_the_run():
    run = by_default(lambda: Adverts(lag=0), 6_000, lam=0.9, lr=1e-3)
    assert set(column(run, "Lam")) == {0.9}
    assert "Lr" not in run.history[-1]
    assert 'ent_coef = "auto"' in (run.path / "config.toml").read_text()


@pytest.mark.parametrize("lasts", [20, 100])
def test_the_estimates_reach_the_known_persistence_and_error(lasts):
    random, count = np.random.default_rng(0), 200_000
    values, shocks = np.zeros(count + 1, np.float32), random.normal(size=count)
    for step in range(count):
        values[step + 1] = (1 - 1 / lasts) * values[step] + shocks[step]
    # Each TD error is 2 times a standard normal, of which the critic then learns a quarter.
    errors = 2 * random.normal(size=count).astype(np.float32)
    rewards, ones = errors + values[:-1] - 0.99 * values[1:], np.ones(count, np.float32)
    ends = np.arange(count) % 1000 == 999
    steps = Trajectories(ones, ones, rewards, values[:-1], values[1:], ends, ones)
    credit = Credit()
    for _ in range(30):
        credit.follow(steps, 0.99, errors / 4, weight=1.0)
    assert credit.persistence == pytest.approx(lasts, rel=0.2)
    assert credit.error_over_noise == pytest.approx(1 / 4, rel=0.1)


def test_a_slow_season_does_not_lengthen_the_horizon_of_choices_in_a_task_without_endings():
    slow = {"persistence": 400.0, "error_over_noise": 2.4}
    assert Credit(**slow).lam_steps(reward_spacing=1) < 5
    assert Credit(**slow, terminates=True).lam_steps(reward_spacing=1) > 15
    assert Credit(**slow, has_controls=True).lam_steps(reward_spacing=1) > 15


@pytest.mark.parametrize(("drift", "least", "most"), [(0.0, 0.0, 0.03), (0.5, 0.9, 1.0)])
def test_late_gradients_lengthen_the_horizon_only_if_they_agree(drift, least, most):
    random, effects, lengthened = np.random.default_rng(0), LateEffects(), []
    for _ in range(2000):
        effects.follow(random.normal(drift, 1, 20).astype(np.float32))
        lengthened.append(effects.lengthen(2.0) > 10)
    assert least <= np.mean(lengthened) <= most


@pytest.mark.parametrize(
    ("usual_kl_at", "settled"), [(1e-3, 1e-3), (1e-5, LOWEST_RATE), (1.0, HIGHEST_RATE)]
)
def test_the_rate_settles_where_an_update_moves_the_policy_as_far_as_usual(usual_kl_at, settled):
    pace = Pace()
    for _ in range(100):
        pace.follow(
            USUAL_KL * (0.5 * pace.rate / usual_kl_at) ** 0.5,
            entropy=1.0,
            annealing=0.5,
            steps=2048,
        )
    assert pace.rate == pytest.approx(settled, rel=1e-3)


def test_a_long_run_slows_down_without_a_jump():
    pace, rates = Pace(), []
    for _ in range(600):
        pace.follow(kl=1.0, entropy=1.0, annealing=1.0, steps=10_000)
        rates.append(pace.rate)
    assert (rates[99], rates[199], rates[-1]) == pytest.approx([4e-4, 2e-4, 1e-4])
    assert min(np.divide(rates[1:], rates[:-1])) > 0.98


def test_the_copy_of_a_rule_begins_to_explore_and_keeps_its_choices():
    def push(obs):
        return 2 if obs[1] >= 0 else 0

    copy = paceline.imitate(push, "MountainCar-v0", steps=20_000, quiet=True)
    run = by_default(
        "MountainCar-v0", 10**6, init_from=copy.path, callback=lambda r: r["Epoch"] < 3
    )
    entropies = column(run, "Entropy")
    assert entropies[0] < 0.025 < entropies[-1] < 0.15
    states = [[position, speed] for position in (-0.8, -0.5, 0) for speed in (-0.02, 0.02)]
    assert run.policy.act_batch(states) == copy.policy.act_batch(states)
