"""Scores, notices and the best policy mean what they say."""

import math
import re

import gymnasium
import numpy as np
import pytest
from crowds import Scripted
from gymnasium.spaces import Discrete
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import TimeLimit
from toys import TOYS, Bandit, Toy, column, train

import paceline
from paceline import PacelineError
from paceline.cli import main


class Variety(Toy):
    """Pays for a change of action, but does not show the last one. A coin earns half."""

    def __init__(self):
        super().__init__(length=20)
        self.last = None

    def observe(self):
        return np.zeros(1, np.float32)

    def pay(self, action):
        changed, self.last = self.t > 0 and action != self.last, action
        return float(changed)


class Duel(Scripted):
    """Each names a number. With rivals the higher wins; otherwise both earn the sum."""

    def __init__(self, rivals=True):
        super().__init__({"player_0": [(0, 1)], "player_1": [(0, 1)]})
        self.rivals = rivals

    def action_space(self, agent):
        return Discrete(3)

    def step(self, actions):
        observations, _, *rest = super().step(actions)
        first, second = (float(actions[agent]) for agent in self.possible_agents)
        rewards = (first - second, second - first) if self.rivals else (first + second,) * 2
        return observations, dict(zip(self.possible_agents, rewards, strict=True)), *rest


def version(path):
    return next(iter(paceline.load(path)._file.policies.values())).weights.version


def test_a_policy_that_must_be_random_is_scored_and_chosen_by_sampling(capsys):
    run = train(Variety, steps=1280, eval_every=256)
    scores = [score for score in column(run, "AverageTestEpRet") if not math.isnan(score)]
    assert min(scores) > 7
    assert run.history[-1]["TestEpRetLikeliest"] == 0
    best = paceline.evaluate(run.path / "best.safetensors", Variety, 10, deterministic=False)
    assert best.mean_return == pytest.approx(max(scores))
    assert capsys.readouterr().err.count("deterministic=False") == 1


@pytest.mark.parametrize(("rivals", "expected"), [(True, 1), (False, 4)])
def test_rivals_are_scored_against_random_play_and_partners_together(rivals, expected):
    options = {"steps": 1024, "lr": 0.01, "eval_every": 1024, "eval_episodes": 60}
    run = train(Duel, env_kwargs={"rivals": rivals}, **options)
    assert run.history[-1]["AverageTestEpRet"] == pytest.approx(expected, abs=0.3)


def test_without_evaluation_the_best_of_zero_sum_self_play_is_the_latest():
    run = train(Duel, steps=600, num_envs=3, rollout_len=2, policies="agent", lr=1e-5)
    assert version(run.path / "best.safetensors") == version(run.path) - 1


def test_the_seats_of_an_evaluation_share_no_luck():
    class Lottery(Duel):
        def reset(self, seed=None, options=None):
            if seed is not None:
                self.random = np.random.default_rng(seed)
            return super().reset()

        def step(self, actions):
            observations, rewards, *rest = super().step(actions)
            return observations, dict.fromkeys(rewards, self.random.normal()), *rest

    assert len(set(paceline.evaluate("random", Lottery, 10, opponents="random").returns)) == 10


def test_scores_of_other_evaluation_episodes_do_not_decide_the_best(capsys):
    run = train(Toy, steps=64, eval_every=64, eval_episodes=1)
    paceline.resume(run.path, env=Toy, steps=128, eval_episodes=3, quiet=True)
    assert "eval_episodes changed" in capsys.readouterr().err


class Adapter(Toy):
    def __init__(self, simulator):
        super().__init__()
        self.simulator = simulator


SHARING = {
    "one factory": lambda rig: {"env": lambda: rig},
    "new wrappers": lambda rig: {"env": lambda: TimeLimit(rig, 9)},
    "new adapters": lambda rig: {"env": lambda: Adapter(rig)},
    "a vector": lambda rig: {"env": lambda: SyncVectorEnv([lambda: rig])},
    "eval_env": lambda rig: {"env": lambda: rig, "eval_env": rig},
    "a wrapped eval_env": lambda rig: {"env": rig, "eval_env": gymnasium.Wrapper(rig)},
}


@pytest.mark.parametrize("way", SHARING)
def test_evaluation_is_refused_the_simulator_that_training_steps(way):
    rig = Toy()
    with pytest.raises(PacelineError, match="eval_every needs an environment that training"):
        train(**SHARING[way](rig), num_envs=1, eval_every=16)
    assert paceline.evaluate("random", rig, 1).returns == [5]


def test_a_trainers_simulator_cannot_be_evaluated_until_the_trainer_is_closed():
    rig = Toy(length=7)
    with paceline.Trainer(rig, steps=32, rollout_len=16, quiet=True) as trainer:
        for row in trainer:
            with pytest.raises(PacelineError, match="in use"):
                paceline.evaluate(trainer.policy, rig, 1)
            assert row["MaxEpRet"] == row["MinEpRet"] == 7
    assert paceline.evaluate(trainer.policy, rig, 1).returns == [7]


def test_a_rollout_of_forced_moves_is_no_collapse_of_entropy(capsys):
    class Corridor(Toy):
        """There is a choice only in the first half of an episode, which lasts two rollouts."""

        def info(self):
            return {"action_mask": np.array([True, self.t < 16])}

        def pay(self, action):
            return self.np_random.normal(-self.played / 1000)

        def step(self, action):
            self.played = getattr(self, "played", 0) + 1
            return super().step(action)

    run = train(lambda: Corridor(32), steps=3200, lr=1e-5)
    assert min(column(run, "Entropy")) == pytest.approx(0, abs=1e-6)
    assert "collapsed" not in capsys.readouterr().err


def test_a_gain_that_is_small_beside_the_noise_still_counts_as_learning(capsys):
    random = np.random.default_rng(0)

    def clicks():
        return Bandit(Discrete(2), lambda action: float(random.random() < 0.1 + 0.3 * action))

    run = train(clicks, steps=6000, rollout_len=64, lr=0.02, ent_coef=0)
    assert run.history[-1]["Entropy"] < 0.01
    assert run.history[-1]["AverageEpRet"] > 0.3
    assert "collapsed" not in capsys.readouterr().err


def test_small_returns_are_not_printed_as_zero(tmp_path, capsys):
    (tmp_path / "small.py").write_text(f"{TOYS.read_text()}\nToy.pay = lambda self, action: 4e-4\n")
    run = train("small.py:Toy", quiet=False)
    assert main(["eval", str(run.path), "--episodes", "2"]) == 0
    assert set(re.findall(r"return (\S+)", capsys.readouterr().out)) == {"0.0020"}


def test_a_lucky_spell_without_the_rare_loss_is_neither_the_best_nor_a_height_to_fall_from(capsys):
    class Reformed(Toy):
        """As a policy that gives up a gamble: first 1, less 2,000 every 300 steps. Later 0."""

        played = 0

        def pay(self, action):
            self.played += 1
            if self.played > 1000:
                return 0.0
            return -2000.0 if self.played % 300 == 0 else 1.0

    run = train(lambda: Reformed(1), steps=4000, num_envs=1, rollout_len=100)
    assert version(run.path / "best.safetensors") == version(run.path) - 1
    assert "fallen" not in capsys.readouterr().err
