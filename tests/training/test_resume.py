"""Checkpoints, and carrying on from them."""

import itertools
import shutil
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toys import TOYS, Drift, Toy, column, saved_arrays, timeless, train

import paceline

TAXI = max(name for name in gymnasium.registry if name.startswith("Taxi-"))


def stop_after(updates):
    return lambda row: row["Epoch"] < updates


@pytest.mark.parametrize(
    ("options", "actors_before", "actors_after"),
    [
        ({"max_lag": 0}, 0, 0),
        ({"max_lag": 1}, 0, 0),
        ({"max_lag": 0}, 1, 0),
        # Actors that had other statistics for even one step would act in another way.
        ({"max_lag": 1}, 2, 3),
        ({"max_lag": 1, "algo": "reinforce"}, 0, 0),
        ({"max_lag": 1, "model": "lstm", "hidden": 8, "epochs": 2}, 0, 0),
    ],
    ids=str,
)
def test_a_resumed_run_ends_just_as_an_unbroken_one(options, actors_before, actors_after, capsys):
    unbroken = train(Drift, steps=900, **options)
    stopped = train(Drift, steps=900, actors=actors_before, callback=stop_after(3), **options)
    assert len(stopped.history) == 3
    resumed = paceline.resume(stopped.path, env=Drift, actors=actors_after, quiet=True)
    assert saved_arrays(resumed) == saved_arrays(unbroken)
    assert timeless(resumed) == timeless(unbroken)
    assert "could not be replayed" not in capsys.readouterr().err


@pytest.mark.parametrize("env", ["LunarLander-v3", TAXI, f"{TOYS}:scalar_cartpole"])
def test_real_environments_resume_exactly(env):
    settings = {"steps": 2000, "rollout_len": 70, "epochs": 2}
    stopped = train(env, callback=stop_after(4), **settings)
    assert saved_arrays(paceline.resume(stopped.path)) == saved_arrays(train(env, **settings))


def test_after_a_resume_every_actor_has_the_saved_statistics_from_its_first_step():
    stopped = train(Drift, lr=0, callback=stop_after(2))
    # With a frozen policy, the KL is that between what the actors did and what the learner expects.
    resumed = paceline.resume(stopped.path, env=Drift, actors=2, quiet=True)
    assert column(resumed, "KL") == pytest.approx([0] * 4, abs=1e-12)


class Unrepeatable(Toy):
    ticks = itertools.count()

    def observe(self):
        return np.array([next(self.ticks)], np.float32)


@pytest.mark.parametrize("env", ["CartPole-v1", Unrepeatable])
def test_episodes_that_cannot_be_replayed_start_anew_and_the_user_is_told(env, capsys):
    stopped = train(env, callback=stop_after(2))
    resumed = paceline.resume(stopped.path, env=env, quiet=True)
    assert "4 of 4 environments could not be replayed" in capsys.readouterr().err
    assert resumed.history[-1]["TotalEnvInteracts"] >= 256
    assert env == "CartPole-v1" or set(column(resumed, "EpLen")) == {5}


def test_rows_after_the_last_checkpoint_are_not_repeated():
    run = train(Drift, steps=512, checkpoint_every=0, keep_checkpoints=4)
    checkpoints = sorted((run.path / "checkpoints").iterdir())
    assert [int(path.stem[-3:]) for path in checkpoints] == [5, 6, 7, 8]
    for later in checkpoints[1:]:
        later.unlink()
    with (run.path / "progress.txt").open("a") as file:
        file.write("9\t57")  # as a kill leaves it

    resumed = paceline.resume(run.path, env=Drift, quiet=True)
    assert timeless(resumed) == timeless(run)
    assert column(resumed, "Time") == sorted(column(resumed, "Time"))
    events = EventAccumulator(str(run.path), purge_orphaned_data=False).Reload().Scalars("KL")
    assert [event.step for event in events] == column(run, "TotalEnvInteracts")


def test_a_finished_run_goes_on_only_with_more_steps_and_on_either_engine():
    run = train(f"{TOYS}:Drift")
    assert paceline.resume(run.path).history == run.history
    longer = paceline.resume(run.path, steps=512, engine="torch", callback=stop_after(6))
    assert len(longer.history) == 6
    assert column(paceline.resume(run.path, engine="fused"), "Epoch") == list(range(1, 9))


def test_a_run_folder_may_move():
    stopped = train(f"{TOYS}:Drift", callback=stop_after(1))
    assert len(paceline.resume(shutil.move(stopped.path, "elsewhere")).history) == 4
    assert not stopped.path.exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, r"Pass again: env=\.\.\."),
        ({"env": Toy}, "spaces.*differ"),
        ({"env": Drift, "gamma": 0.5}, "cannot change gamma"),
        ({"env": Drift, "stesp": 5}, "Did you mean 'steps'"),
    ],
)
def test_a_resume_that_does_not_fit_is_refused(arguments, message):
    stopped = train(Drift, callback=stop_after(1))
    with pytest.raises(paceline.PacelineError, match=message):
        paceline.resume(stopped.path, quiet=True, **arguments)
    assert len(paceline.resume(stopped.path, env=Drift, quiet=True).history) == 4


def test_a_run_whose_checkpoints_are_gone_is_not_started_over():
    run = train(Drift)
    shutil.rmtree(run.path / "checkpoints")
    with pytest.raises(paceline.PacelineError, match="no checkpoint"):
        paceline.resume(run.path, env=Drift, quiet=True)


def test_two_trainers_cannot_share_a_folder():
    def intrude(row):
        with pytest.raises(paceline.PacelineError, match="Another trainer"):
            paceline.resume("run", env=Drift)
        with pytest.raises(paceline.PacelineError, match="already exists"):
            train(Drift, out="run")

    assert len(train(Drift, out="run", callback=intrude).history) == 4


@pytest.mark.skipif(sys.platform != "linux", reason="needs a device that is always full")
def test_a_full_disk_is_explained_and_the_last_checkpoint_stays_good():
    def fill_the_disk(row):
        if row["Epoch"] == 2:
            Path("run/checkpoints/update-000000003.safetensors.partial").symlink_to("/dev/full")

    with pytest.raises(paceline.PacelineError, match=r"No space left on device.*make room"):
        train(Drift, out="run", checkpoint_every=0, keep_checkpoints=1, callback=fill_the_disk)
    assert [p.name for p in Path("run/checkpoints").iterdir()] == ["update-000000002.safetensors"]
    assert saved_arrays(paceline.resume("run", env=Drift)) == saved_arrays(train(Drift))


def test_an_exception_in_the_users_code_keeps_its_type_and_leaves_a_checkpoint():
    with pytest.raises(ZeroDivisionError):
        train(Drift, out="run", callback=lambda row: 1 / (row["Epoch"] - 2))
    assert saved_arrays(paceline.resume("run", env=Drift)) == saved_arrays(train(Drift))


@pytest.mark.parametrize("more", [{}, {"nothing": None}])
def test_tuples_among_the_environments_arguments_come_back_as_tuples(more, capsys):
    arguments, given = {"goal": (3, 3), "walls": [(0, (1, [2]))], "path": [1]} | more, []

    def make(**kwargs):
        given.append(kwargs)
        return Toy()

    run = train(make, env_kwargs=arguments, steps=100)
    paceline.resume(run.path, env=make, steps=300, quiet=True)
    assert given[-1] == arguments
    assert "env_kwargs" not in capsys.readouterr().err


def test_the_env_kwargs_of_a_resume_replace_the_stored_ones_whole():
    run = train(Toy, env_kwargs={"length": 3, "truncates": True}, steps=64)
    resumed = paceline.resume(run.path, env=Toy, env_kwargs={"truncates": False}, steps=128)
    assert column(resumed, "EpLen") == [3, 5]
