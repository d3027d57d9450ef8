"""Playing against others: fixed opponents, and past selves."""

import re
import tomllib
from pathlib import Path

import numpy as np
import pettingzoo
import pytest
from crowds import Scripted
from gymnasium.spaces import Box, Discrete
from toys import column, saved_arrays, spying, timeless, train

import paceline
from paceline import PacelineError
from paceline.cli import main
from paceline.data.weights import Weights
from paceline.training.snapshot_pool import MOST_SNAPSHOTS, UPDATES_BETWEEN, SnapshotPool

NOUGHTS = "classic/tictactoe-v3"
ROCK, PAPER, SCISSORS = range(3)


class Rounds(Scripted):
    """Rock, paper, scissors, three times over. Each sees the other's last move."""

    def __init__(self):
        super().__init__({"player_0": [(0, 3)], "player_1": [(0, 3)]})

    def observation_space(self, agent):
        return Discrete(4)

    def action_space(self, agent):
        return Discrete(3)

    def observe(self, agents):
        return {a: self.moves[1 - int(a[-1])] if self.t else 3 for a in agents}

    def lead(self):
        return (self.moves[0] - self.moves[1] + 1) % 3 - 1

    def step(self, actions):
        self.moves = [actions[agent] for agent in self.possible_agents]
        observations, _, *rest = super().step(actions)
        return observations, {"player_0": self.lead(), "player_1": -self.lead()}, *rest


class Higher(Rounds):
    """The higher number wins, so each version beats those before it."""

    def action_space(self, agent):
        return Box(-np.inf, np.inf, (1,))

    def observe(self, agents):
        return dict.fromkeys(agents, 3)

    def lead(self):
        return float(self.moves[0][0] - self.moves[1][0])


def always(move):
    return lambda obs: move


def first_legal(obs, mask):
    return int(np.argmax(mask))


def test_a_policy_learns_to_beat_its_opponent_who_is_neither_trained_nor_counted():
    opponents = {"player_1": always(ROCK)}
    run = train(Rounds, opponents=opponents, steps=1500, eval_every=1500, eval_episodes=2)
    assert run.history[-1]["AverageEpRet"] > 2
    assert run.history[-1]["AverageTestEpRet"] == 3
    result = paceline.evaluate(run.policy, Rounds, 10, opponents=opponents)
    assert (result.mean_return, result.agent_returns["player_1"]) == (3, [-3] * 10)
    assert result.outcomes == {"player_0": (10, 0, 0)}


def test_each_episode_draws_one_of_a_list_and_keeps_it():
    players = {"player_0": [always(ROCK), always(PAPER), always(SCISSORS)]}
    result = paceline.evaluate(always(PAPER), Rounds, 150, opponents=players)
    assert set(result.returns) == {-3, 0, 3}
    assert all(30 < count < 70 for count in result.outcomes["player_1"])
    assert result.outcomes["player_1"].wins == result.returns.count(3)


def test_without_an_agents_name_the_player_takes_each_seat_in_turn():
    result = paceline.evaluate(first_legal, NOUGHTS, 7, opponents=first_legal)
    assert result.outcomes == {"player_1": (4, 0, 0), "player_2": (0, 0, 3)}
    assert result.returns == [1] * 4 + [-1] * 3


def test_an_opponent_with_a_state_has_one_for_each_copy():
    class Cycler:
        def reset(self):
            self.move = -1

        def __call__(self, obs):
            self.move += 1
            return self.move

    spy = spying()
    train(Rounds, algo=spy, opponents={"player_1": Cycler()}, steps=48, rollout_len=12)
    assert spy.seen[0].features.argmax(axis=1).tolist() == [3, 0, 1] * 16


@pytest.mark.parametrize("env", [Rounds, NOUGHTS])
@pytest.mark.parametrize("way", ["opponents", "past_selves", "lstm", "a policy each"])
def test_neither_actors_nor_a_resume_change_the_run(env, way):
    options = {"steps": 1600, "rollout_len": 16, "hidden": (8,), "epochs": 1, "max_lag": 1}
    if way == "opponents":
        old = train(env, steps=1, out="old").path
        options["opponents"] = {"player_1": ["random", old, f"{__file__}:first_legal"]}
    else:
        options["past_selves"] = 0.7
        options |= {"lstm": {"model": "lstm"}, "a policy each": {"policies": "agent"}}.get(way, {})
    whole = train(env, **options)
    stopped = train(env, callback=lambda row: row["Epoch"] < 20, **options)
    # Processes are slow to start. These two cases send them opponents, snapshots and states.
    actors = 2 if env == NOUGHTS and way in ("opponents", "lstm") else 0
    resumed = paceline.resume(stopped.path, env=env, actors=actors, quiet=True)
    assert saved_arrays(resumed) == saved_arrays(whole)
    assert timeless(resumed) == timeless(whole)


@pytest.mark.parametrize("algo", ["ippo", "reinforce", "sac"])
def test_the_rating_rises_as_past_selves_are_beaten(algo):
    def make():
        env = Higher()
        env.action_space = lambda agent: Box(-1, 1, (1,))
        return env

    # reinforce takes a shorter step on so small a batch.
    sizes = {"minibatch_size": 32, "hidden": (16,), "lr": 1e-2 if algo == "reinforce" else 1e-3}
    run = train(make, algo=algo, past_selves=0.5, steps=1500, **sizes)
    assert column(run, "Elo")[-1] > 1030
    assert paceline.load(run.path / "best.safetensors").act(3) == run.policy.act(3)


def test_a_snapshots_steps_are_not_learned_from():
    counts = {}
    for share in (0, 0.5, 1):
        train(Rounds, algo=(spy := spying()), past_selves=share, steps=1200, rollout_len=300)
        counts[share] = len(spy.seen[0].rewards)
    assert counts == {0: 2400, 0.5: pytest.approx(1800, abs=100), 1: 1200}


def test_the_pool_is_bounded_and_prefers_and_keeps_those_that_still_win():
    def weights(version):
        return {"player": Weights(version, np.zeros(1), ())}

    pool, strong = SnapshotPool(weights(0), depth=1), UPDATES_BETWEEN
    for version in range(1, 40 * UPDATES_BETWEEN):
        past = pool.added_to(weights(version), 0)["player"].past_selves
        pool.record(
            [(own.version, float(own.version != strong)) for own, _ in past], weights(version)
        )
    chances = {own.version: chance for own, chance in past}
    assert len(chances) == len(pool._weights) == MOST_SNAPSHOTS
    assert max(chances, key=chances.get) == strong
    assert sum(chances.values()) == pytest.approx(1)


@pytest.mark.parametrize(
    ("env", "options", "words"),
    [
        ("CartPole-v1", {"opponents": {"agent": "random"}}, "has one agent"),
        ("CartPole-v1", {"past_selves": 0.5}, "at least two trained agents"),
        (Rounds, {"opponents": {"player1": "random"}}, "Did you mean 'player_1'"),
        (Rounds, {"opponents": {"player_1": []}}, "empty list"),
        (Rounds, {"opponents": {"player_1": 3}}, "not a player"),
        (Rounds, {"opponents": {"player_1": "nowhere"}}, "no policy at"),
        (Rounds, {"opponents": "random"}, "player_1=random"),
        (Rounds, {"opponents": {"player_0": "random", "player_1": "random"}}, "every agent"),
        (NOUGHTS, {"opponents": {"player_2": always(0)}}, "'player_2'.* mask forbids"),
    ],
)
def test_bad_opponents_are_refused(env, options, words):
    with pytest.raises(PacelineError, match=words):
        train(env, **options)


def test_the_commands_take_opponents_and_the_run_remembers_them(capsys):
    Path("bot.py").write_text("def play(obs, mask):\n    return int(mask.argmax())\n")
    flags = ["--opponents", "player_2=random", "player_2=bot.py:play", "--actors", "0"]
    assert main(["train", NOUGHTS, "--steps", "1", "--out", "run", *flags]) == 0
    stored = tomllib.loads(Path("run/config.toml").read_text())["opponents"]
    assert stored == {"player_2": ["random", f"{Path('bot.py').resolve()}:play"]}
    for flags, seats in (([], ["1"]), (["--opponents", "bot.py:play"], ["1", "2"])):
        assert main(["eval", "run", "--episodes", "4", *flags]) == 0
        assert re.findall(r"As player_(\d):", capsys.readouterr().out) == seats


class Told(Rounds):
    """Only player_0's infos have `wins`. Both have `seat`."""

    def step(self, actions):
        *rest, _ = super().step(actions)
        infos = {agent: {"seat": int(agent[-1])} for agent in self.possible_agents}
        infos["player_0"]["wins"] = self.lead() > 0
        return *rest, infos


def test_infos_are_those_of_the_trained_seats_alone(capsys):
    run = train(Told, opponents={"player_1": "random"}, info_sums=["wins"], steps=200)
    assert run.history[-1]["Info/seat"] == 0
    assert "no info has had" not in capsys.readouterr().err
    run = train(Told, past_selves=1, num_envs=1, rollout_len=3, steps=60)
    assert set(column(run, "Info/seat")) == {0, 1}  # and never the mean of both


def test_an_evaluation_names_the_opponent_that_ignores_its_mask():
    with pytest.raises(PacelineError, match=r"'player_2'.*the mask forbids"):
        paceline.evaluate("random", NOUGHTS, 5, opponents={"player_2": lambda obs: 0})


def test_any_player_may_be_named_as_code():
    Path("rule.py").write_text("def paper(obs):\n    return 1\n")
    result = paceline.evaluate("rule.py:paper", Rounds, 2, opponents={"player_1": lambda obs: ROCK})
    assert result.mean_return == 3


def test_eval_takes_a_path_with_an_equals_sign_and_asks_for_opponents_that_were_objects(capsys):
    def game():
        return pettingzoo.make("aec", NOUGHTS)

    train(game, opponents={"player_2": lambda obs, mask: mask.argmax()}, steps=200, out="a=b")
    words = ["eval", "a=b", "--env", NOUGHTS, "--episodes", "2"]
    assert main(words) == 1
    assert "--opponents on the command line" in capsys.readouterr().err
    assert main([*words, "--opponents", "a=b"]) == 0
    assert "As player_2:" in capsys.readouterr().out
