"""A run keeps what it read from elsewhere, and shares nothing by accident."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from crowds import Scripted
from gymnasium.spaces import Box
from toys import Drift, Toy, column, saved_arrays, train

import paceline
from paceline import Trainer

SMALL = {"steps": 256, "num_envs": 4, "rollout_len": 16, "actors": 0, "quiet": True}
RECORDING_SERVER = Path(__file__).parents[1] / "release/254ddbc/runs/canary"


def test_a_repeat_starts_from_the_runs_own_copy_of_its_first_policy():
    train(Drift, out="source")
    first = train(Drift, init_from="source", out="first")
    paceline.resume("source", env=Drift, steps=512)
    paceline.resume("first", env=Drift)  # which writes config.toml again
    assert saved_arrays(train(Drift, config="first/config.toml")) == saved_arrays(first)

    edited = Path("first/config.toml").read_text().replace('/source"', '/first"')
    Path("first/edited.toml").write_text(edited)
    again = train(Drift, config="first/edited.toml")
    assert saved_arrays(again) == saved_arrays(train(Drift, init_from="first"))


def test_a_run_that_was_killed_before_its_first_checkpoint_does_not_need_the_source():
    unbroken = saved_arrays(train(Drift, init_from=train(Drift, out="source").path, out="run"))
    shutil.rmtree("source")
    shutil.rmtree("run/checkpoints")
    Path("run/policy.safetensors").unlink()
    assert saved_arrays(paceline.resume("run", env=Drift)) == unbroken


def test_a_relative_source_is_found_before_the_environment_changes_directory(tmp_path):
    def wandering():
        os.chdir(tmp_path / "source")
        return Toy()

    train(Toy, out="source")
    assert (train(wandering, init_from="source").path / "init.safetensors").exists()


class Bids(Scripted):
    """Each is paid by how far its number is above the other's."""

    def __init__(self):
        super().__init__({"player_0": [(0, 2)], "player_1": [(0, 2)]})

    def action_space(self, agent):
        return Box(-9, 9, (1,))

    def step(self, actions):
        lead = float(actions["player_0"][0] - actions["player_1"][0])
        observations, _, *rest = super().step(actions)
        return observations, {"player_0": lead, "player_1": -lead}, *rest


def test_an_opponent_stays_as_it_was_when_its_own_run_goes_on(capsys):
    options = {"opponents": {"player_1": "rival"}, "eval_every": 64, "eval_episodes": 1}
    train(Bids, out="rival")
    unbroken = train(Bids, out="unbroken", **options)

    def rival_trains_on(row):
        paceline.resume("rival", env=Bids, steps=256 + 128 * row["Epoch"], quiet=True)
        return row["Epoch"] < 2

    train(Bids, out="stopped", callback=rival_trains_on, **options)
    for run in (paceline.resume("stopped", env=Bids), train(Bids, config="unbroken/config.toml")):
        assert saved_arrays(run) == saved_arrays(unbroken)
        assert column(run, "AverageTestEpRet") == column(unbroken, "AverageTestEpRet")
    assert "changed" not in capsys.readouterr().err

    paceline.resume("stopped", env=Bids, opponents=options["opponents"], steps=320)
    assert "opponents' weights changed" in capsys.readouterr().err


def test_a_repeat_has_the_recorded_steps_after_the_server_has_dropped_them():
    from toys import Bandit

    shutil.copytree(RECORDING_SERVER, "server")
    log = paceline.read_log("server")

    def env():
        return Bandit(log.action_space, observation_space=log.observation_space)

    first = train(env, algo="dqn", replay_from="server", hidden=(16,), out="first")
    assert first.history[0]["ReplaySize"] > 64
    shutil.rmtree("server")
    assert saved_arrays(train(env, config="first/config.toml")) == saved_arrays(first)


class Stock(Toy):
    """Uses up what it is given."""

    def __init__(self, shelf, counts):
        super().__init__()
        self.shelf, self.counts = shelf, counts

    def pay(self, action):
        self.shelf["sold"].append(action)
        self.counts += 1
        return len(self.shelf["sold"]) + self.counts[0]


def test_each_copy_has_arguments_of_its_own_as_they_were_at_the_start():
    arguments = {"shelf": {"sold": []}, "counts": np.zeros(1)}
    with Trainer(Stock, env_kwargs=arguments, **SMALL) as trainer:
        arguments["shelf"]["sold"].append("later")
        row = next(iter(trainer))
    assert (row["MinEpRet"], row["MaxEpRet"]) == (2 * sum(range(1, 6)), 2 * sum(range(11, 16)))
    assert (arguments["shelf"], arguments["counts"][0]) == ({"sold": ["later"]}, 0)


def with_new_rate(trainer, **changes):
    with trainer:
        trainer.set(**changes)
        list(trainer)
    return saved_arrays(trainer.run)


@pytest.mark.parametrize("given", [{}, {"vf_lr": 1e-3}, {"algo": "reinforce"}], ids=str)
def test_a_new_rate_reaches_the_critic_just_when_it_would_in_train(given):
    changed = with_new_rate(Trainer(Drift, **SMALL | given), lr=0.02)
    assert changed == saved_arrays(train(Drift, lr=0.02, **given))


def test_a_critic_follows_the_rate_after_a_resume_and_in_a_repeat():
    Trainer(Drift, out="run", **SMALL).close()
    expected = saved_arrays(train(Drift, lr=0.02))
    assert with_new_rate(Trainer.resume("run", env=Drift), lr=0.02) == expected
    assert with_new_rate(Trainer(Drift, config="run/config.toml"), lr=0.02) == expected
    assert saved_arrays(train(Drift, config="run/config.toml", lr=0.02)) == expected

    trainer = Trainer(Drift, **SMALL)
    trainer.set(vf_lr=0.005)
    assert with_new_rate(trainer, lr=0.02) == saved_arrays(train(Drift, lr=0.02, vf_lr=0.005))
