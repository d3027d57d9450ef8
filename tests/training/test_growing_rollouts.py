import tomllib

import numpy as np
import pytest

import paceline
from paceline.data.growing_rollouts import grown_length

ENV = "paceline/Pendulum-v1"


def batches(run):
    return np.diff([0, *(row["TotalEnvInteracts"] for row in run.history)]).tolist()


@pytest.mark.parametrize(
    ("num_envs", "lengths"),
    [
        (16, [32, 45, 64, 128, 128]),
        (64, [32, 45, 64, 128, 128]),
        (8, [64, 90, 128, 128, 128]),
        (1, [128] * 5),
    ],
)
def test_a_rollout_doubles_every_hundred_updates_and_is_never_tiny(num_envs, lengths):
    assert [grown_length(128, num_envs, version) for version in (0, 50, 100, 200, 10**9)] == lengths


def test_rollouts_grow_alike_in_a_run_in_its_repeat_and_across_a_resume():
    whole = paceline.train(ENV, steps=7000, quiet=True)
    assert batches(whole) == [512] * 5 + [528] * 4 + [544] * 4 + [560]
    config = whole.path / "config.toml"
    assert tomllib.loads(config.read_text(encoding="utf-8"))["rollout_len"] == "auto"

    stopped = paceline.train(config=config, callback=lambda row: row["Epoch"] < 7, quiet=True)
    resumed = paceline.resume(stopped.path, quiet=True)
    assert batches(resumed) == batches(whole)
    assert [row["KL"] for row in resumed.history] == [row["KL"] for row in whole.history]


def test_rollouts_keep_one_length_if_it_is_given_or_the_policy_is_trained_already():
    given = paceline.train(ENV, steps=3000, rollout_len=128, quiet=True)
    warm = paceline.train(ENV, steps=3000, init_from=given.path, quiet=True)
    assert batches(given) == batches(warm) == [2048, 2048]


def test_a_robot_with_many_joints_has_whole_rollouts_from_the_start():
    run = paceline.train("BipedalWalker-v3", steps=1, quiet=True)
    assert batches(run) == [2048]


def test_a_run_that_finds_nothing_to_learn_from_has_whole_rollouts_also_after_a_resume():
    stopped = paceline.train("MountainCar-v0", steps=4000, callback=lambda row: False, quiet=True)
    assert batches(paceline.resume(stopped.path, quiet=True)) == [512, 2048, 2048]
