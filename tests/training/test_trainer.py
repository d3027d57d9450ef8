"""The loop in the user's hands."""

import math
import subprocess
import sys
from pathlib import Path

import levels
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from toys import Bandit, Drift, Toy, column, saved_arrays, timeless, train

import paceline
from paceline import PacelineError, Trainer
from paceline.evaluation.episode_stats import MOST_INFO_COLUMNS

SMALL = {"steps": 512, "num_envs": 4, "rollout_len": 16, "actors": 0, "quiet": True}
LEVELS = "levels:wrapped"
CURRICULUM = """
import os, sys, paceline
options, dies_at = eval(sys.argv[1]), int(sys.argv[2])
again = os.path.exists(options["out"])
with paceline.Trainer.resume(options["out"]) if again else paceline.Trainer(**options) as trainer:
    for row in trainer:
        if row["Epoch"] % 2:
            trainer.call_envs("raise_level", by=row["Epoch"])
            trainer.set(lr=0.01 / row["Epoch"])
            trainer.log(Stage=row["Epoch"])
        if row["Epoch"] == dies_at:
            os.kill(os.getpid(), 9)
"""


def steer(trainer, until=None):
    with trainer:
        for row in trainer:
            if row["Epoch"] % 2:
                trainer.call_envs("raise_level", by=row["Epoch"])
                trainer.set(lr=0.01 / row["Epoch"])
                trainer.log(Stage=row["Epoch"])
            if row["Epoch"] == until:
                break
    return trainer.run


def test_the_loop_is_what_train_does():
    with Trainer(Drift, **SMALL) as trainer:
        rows = list(trainer)
    assert rows == trainer.run.history
    assert saved_arrays(trainer.run) == saved_arrays(train(Drift, **SMALL))


def test_leaving_the_loop_leaves_a_checkpoint_and_another_loop_goes_on():
    with Trainer(Drift, out="run", **SMALL) as trainer:
        for _ in trainer:
            break
        assert len(paceline.Run("run").history) == 1
        assert [row["Epoch"] for row in trainer] == list(range(2, 9))
    with pytest.raises(PacelineError, match=r"closed.*Trainer.resume"):
        trainer.set(lr=0)


def test_without_with_the_loop_closes_the_trainer():
    for _ in Trainer(Drift, out="run", **SMALL):
        break
    assert len(paceline.resume("run", env=Drift).history) == 8


def test_an_exception_in_the_body_leaves_a_checkpoint():
    with pytest.raises(ZeroDivisionError), Trainer(Drift, out="run", **SMALL) as trainer:
        [1 / (3 - row["Epoch"]) for row in trainer]
    assert len(trainer.run.history) == 3
    assert saved_arrays(paceline.resume("run", env=Drift)) == saved_arrays(train(Drift, **SMALL))


def test_the_policy_is_that_of_the_moment():
    obs = np.array([100, 1], np.float32)
    with Trainer(Drift, **SMALL) as trainer:
        policies = [trainer.policy, *(trainer.policy for _ in trainer)]
    pushes = [policy.act(obs)["push"][0] for policy in policies]
    assert len(set(pushes)) == 9
    assert pushes[-1] == trainer.run.policy.act(obs)["push"][0]


@pytest.mark.parametrize("engine", ["fused", "torch"])
def test_set_is_as_if_the_option_had_been_given(engine):
    changes = {"ent_coef": 0.5, "clip": 0.01, "gamma": 0.5, "max_grad_norm": 1e-6, "epochs": 2}
    with Trainer(Drift, engine=engine, **SMALL) as trainer:
        trainer.set(**changes)
        list(trainer)
    assert saved_arrays(trainer.run) == saved_arrays(train(Drift, engine=engine, **SMALL | changes))


def test_bad_requests_are_refused_and_the_run_goes_on():
    with Trainer(LEVELS, **SMALL) as trainer:
        for request, words in (
            (lambda: trainer.set(hidden=8), "cannot change hidden"),
            (lambda: trainer.set(learning_rate=1), "Did you mean 'lr'"),
            (lambda: trainer.set(lr=-1), "lr cannot be -1"),
            (lambda: trainer.log(KL=1), "logs 'KL' itself"),
            (lambda: trainer.log(Level="high"), "takes numbers"),
            (lambda: trainer.call_envs("rise_level"), "Did you mean 'raise_level'"),
            (lambda: trainer.call_envs("fail"), "ValueError: not now"),
            (lambda: trainer.call_envs("raise_level", object()), "must fit in a checkpoint"),
        ):
            with pytest.raises(PacelineError, match=words):
                request()
        list(trainer)
    assert saved_arrays(trainer.run) == saved_arrays(train(LEVELS, **SMALL))


def test_a_call_reaches_every_copy_before_the_next_rollout():
    with Trainer(LEVELS, **SMALL) as trainer:
        for row in trainer:
            assert row["Info/level"] == row["Epoch"] - 1
            assert trainer.call_envs("raise_level") == [(n, row["Epoch"]) for n in range(4)]
            trainer.log(Seen=row["Epoch"] * 10)
    assert column(trainer.run, "Seen") == list(range(10, 90, 10))


def test_a_log_lands_in_the_latest_row_whenever_it_comes():
    with Trainer(Toy, **SMALL | {"steps": 192}) as trainer:
        for row in trainer:
            assert trainer.run.history[-1]["Epoch"] == row["Epoch"]
            trainer.log(Seen=row["Epoch"])
        trainer.log(Final=9)
    assert column(trainer.run, "Seen") == [1, 2, 3]
    assert column(trainer.run, "Final") == [math.nan, math.nan, 9]


def test_a_sum_has_its_column_before_any_episode_ends():
    with Trainer(Toy, env_kwargs={"length": 99}, info_sums="cost", **SMALL) as trainer:
        assert math.isnan(next(iter(trainer))["Sum/cost"])


def test_a_call_reaches_the_copies_in_a_vector_environment():
    with Trainer(lambda: SyncVectorEnv([lambda: levels.wrapped(7)] * 4), **SMALL) as trainer:
        assert trainer.call_envs("raise_level", 3) == [(7, 3)] * 4
        assert trainer.call_envs("level") == [3] * 4


@pytest.mark.parametrize("lag", [0, 2])
def test_a_steered_run_resumes_exactly_from_any_update(lag):
    unbroken = steer(Trainer(LEVELS, max_lag=lag, **SMALL))
    for until in (1, 4, 5):
        stopped = steer(Trainer(LEVELS, max_lag=lag, **SMALL), until)
        resumed = steer(Trainer.resume(stopped.path, quiet=True))
        assert saved_arrays(resumed) == saved_arrays(unbroken)
        assert timeless(resumed) == timeless(unbroken)


@pytest.mark.parametrize(("actors", "lag"), [(0, 0), (2, 1)])
def test_a_curriculum_that_is_killed_ends_with_the_same_weights(actors, lag, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(levels.__file__).parent), prepend=":")
    options = SMALL | {"env": LEVELS, "max_lag": lag, "checkpoint_every": 0, "out": "killed"}
    for dies_at, status in ((5, -9), (0, 0)):
        words = [sys.executable, "-c", CURRICULUM, repr(options | {"actors": actors}), str(dies_at)]
        assert subprocess.run(words, check=False).returncode == status
    unbroken = steer(Trainer(**options | {"out": "unbroken"}))
    assert saved_arrays("killed") == saved_arrays(unbroken)
    assert timeless(paceline.Run("killed")) == timeless(unbroken)


def test_a_restarted_actor_gets_the_calls_again():
    import psutil

    with Trainer(LEVELS, **SMALL | {"actors": 1}) as trainer:
        for row in trainer:
            if row["Epoch"] == 2:
                trainer.call_envs("raise_level", 5)
                for child in psutil.Process().children():
                    if "resource_tracker" not in " ".join(child.cmdline()):
                        child.kill()
    assert "Restarting actor 0" in (trainer.run.path / "run.log").read_text()
    assert trainer.run.history[-1]["Info/level"] == 5


def test_evaluation_leaves_training_untouched_and_chooses_the_best():
    plain = train(Drift, **SMALL)
    run = train(Drift, eval_every=128, eval_episodes=3, lr=None, **SMALL)
    assert saved_arrays(run) == saved_arrays(plain)
    scores = column(run, "AverageTestEpRet")
    assert [math.isnan(score) for score in scores] == [True, False] * 4
    best = paceline.evaluate(run.path / "best.safetensors", Drift, 3)
    assert best.mean_return == pytest.approx(
        run.history[np.nanargmax(scores)]["TestEpRetLikeliest"]
    )
    assert np.mean(best.lengths) == pytest.approx(run.history[1]["TestEpLen"])


def test_evaluation_may_have_its_own_environment_or_arguments():
    def test_length(**options):
        run = train(Toy, env_kwargs={"length": 3}, eval_every=1, steps=1, **options)
        return run.history[0]["TestEpLen"]

    assert test_length(eval_env_kwargs={"truncates": True}) == 3
    assert test_length(eval_env_kwargs={"length": 8}) == 8
    assert test_length(eval_env=Toy) == 5
    with pytest.raises(PacelineError, match="was trained on"):
        test_length(eval_env=Drift)
    with pytest.raises(PacelineError, match="without eval_every"):
        train(Toy, eval_env=Toy)


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_infos_become_columns(mode):
    def make():
        return SyncVectorEnv([levels.Levels] * 4, autoreset_mode=mode)

    run = train(make if mode else levels.Levels, info_sums="cost", rollout_len=64, steps=1000)
    for row in run.history:
        assert row["Sum/cost"] == pytest.approx(2 * row["EpLen"])
        assert (row["Info/cost"], row["Info/level"]) == (2, 0)
        assert 0 <= row["Info/deep.even"] <= 1
        assert "Info/name" not in row
    assert b"Info/deep.even" in (run.path / "events.out.tfevents.paceline").read_bytes()


def test_a_key_may_come_late_or_only_sometimes_and_their_number_is_limited(capsys):
    class Chatty(Toy):
        count = 0

        def info(self):
            self.count += self.t == self.length
            info = {"late": 7} if self.count > 8 and self.count % 2 else {}
            return info | ({f"z{self.count}-{n}": n for n in range(30)} if self.count > 10 else {})

    run = train(Chatty, steps=512, info_sums=["lat"])
    late = column(run, "Info/late")
    assert math.isnan(late[0])
    assert late[-1] == 7
    assert sum(name.startswith("Info/") for name in run.history[0]) == MOST_INFO_COLUMNS
    warnings = capsys.readouterr().err
    assert warnings.count("Only the first") == warnings.count("info_sums names 'lat'") == 1


class Counted(paceline.Algorithm):
    own_options = {"bonus": 1, "label": "none"}  # noqa: RUF012

    def __init__(self):
        self.counts = {(0, "a"): np.zeros(2)}

    def metrics(self, steps, options):
        self.counts[0, "a"] += options.bonus
        return {"Total": self.counts[0, "a"][0]}

    def save_state(self):
        return self.counts

    def load_state(self, state):
        self.counts = state


def test_an_algorithm_has_options_and_a_state_of_its_own():
    Path("run.toml").write_text("bonus = 0.5\nlabel = '1e3'")
    with Trainer(Toy, algo=Counted, config="run.toml", **SMALL) as trainer:
        for row in trainer:
            if row["Epoch"] == 2:
                trainer.set(bonus=10)
                break
    run = paceline.resume(trainer.run.path, env=Toy, algo=Counted, steps=256)
    assert column(run, "Total") == [0.5, 1, 11, 21]
    assert 'label = "1e3"' in (run.path / "config.toml").read_text()
    with pytest.raises(PacelineError, match="Did you mean 'bonus'"):
        train(Toy, algo=Counted, bonnus=1)
    with pytest.raises(PacelineError, match="Unknown option 'bonus'"):
        train(Toy, bonus=1)


def test_log_std_init_sets_the_first_width():
    from gymnasium.spaces import Box

    run = train(lambda: Bandit(Box(-1, 1, (1,))), log_std_init=-2, steps=1)
    assert run.history[0]["Entropy"] == pytest.approx(-2 + math.log(2 * math.pi * math.e) / 2)


def test_a_group_of_learners_is_steered_like_one():
    options = SMALL | {"max_lag": 1, "algo": Counted, "steps": 320}
    alone, group = (steer(Trainer(LEVELS, learners=count, **options)) for count in (1, 2))
    for name in ("Info/level", "Total", "AverageEpRet", "KL"):
        assert column(group, name) == pytest.approx(column(alone, name), rel=0.02)
