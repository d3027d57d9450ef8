"""Data-parallel learners, as processes on this machine."""

import multiprocessing
import re
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from cluster_shards import CASES, gradients_of, gradients_of_a_peer
from cluster_tools import (
    OWN_FILE,
    WATCHED,
    eventually,
    here,
    is_alive,
    processes_that,
    start_trainer,
    weights_of,
)
from hosts import ON_WINDOWS
from torch import nn
from toys import column, timeless, train

import paceline

LOCK = threading.Lock()  # which cannot be pickled
KILLED = "exited with code 15" if ON_WINDOWS else "was killed by SIGKILL"


def assert_same_to_rounding(run, reference):
    for ours, theirs in zip(timeless(run), timeless(reference), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-5, nan_ok=True)
    for name, array in weights_of(reference).items():
        assert weights_of(run)[name] == pytest.approx(array, rel=1e-4, abs=1e-5)


@pytest.fixture(scope="module")
def gradients_of_two(tmp_path_factory):
    rendezvous = str(tmp_path_factory.mktemp("peers") / "rendezvous")
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        return list(pool.map(gradients_of_a_peer, [0, 1], [rendezvous, rendezvous]))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_two_learners_give_the_gradient_of_one_on_the_joined_batch(gradients_of_two, case):
    first, second = (gradients[case] for gradients in gradients_of_two)
    for ours, its_peers, reference in zip(first, second, gradients_of(case), strict=True):
        assert ours.tobytes() == its_peers.tobytes()
        assert np.linalg.norm(ours - reference) < 1e-5 * np.linalg.norm(reference)


def test_unequal_shards_give_the_run_of_one_learner_kl_stop_and_normalisers_included():
    options = {**here(), "num_envs": 5, "minibatch_size": 32, "steps": 400, "max_lag": 1}
    options |= {"lr": 3e-3, "epochs": 6, "target_kl": 0.004, "max_episode_steps": 20}
    run = train(WATCHED, learners=2, actors=3, **options)
    assert_same_to_rounding(run, train(WATCHED, **options))
    assert min(column(run, "StopIter")) < 6
    assert "identical weights after 5 of 5 updates" in (run.path / "run.log").read_text()
    assert len(processes_that("closed")) == 3
    assert not any(map(is_alive, processes_that("stepped")))


def test_a_learner_with_an_empty_shard_keeps_step_in_a_game_of_several_policies():
    options = {"algo": "reinforce", "episodes_per_update": 2, "vf_iters": 2, "policies": "agent"}
    run = train("classic/tictactoe-v3", learners=2, steps=50, **options)
    assert_same_to_rounding(run, train("classic/tictactoe-v3", steps=50, **options))


def test_an_own_algorithm_sees_the_whole_batch_and_every_row_after_a_resume_too():
    options = {**here(), "algo": f"{OWN_FILE}:Curious"}
    stopped = train(WATCHED, callback=lambda row: False, **options)
    run = paceline.resume(stopped.path, learners=2, quiet=True)
    assert column(run, "Told") == [0, 0, 2, 3]
    stopped = train(WATCHED, callback=lambda row: False, **options)
    assert_same_to_rounding(run, paceline.resume(stopped.path, quiet=True))


def test_a_killed_or_frozen_learner_restarts_the_group_and_changes_nothing(capsys):
    def sabotage(row):
        if harm := {1: psutil.Process.kill, 3: psutil.Process.suspend}.get(row["Epoch"]):
            learners = map(psutil.Process, filter(is_alive, processes_that("stepped")))
            harm(max(learners, key=lambda learner: (learner.create_time(), learner.pid)))

    options = {**here(), "epochs": 2}
    run = train(WATCHED, learners=2, actor_timeout=1, callback=sabotage, **options)
    warnings = capsys.readouterr().err
    assert f"from step 64 (1 of 10). Learner 1 {KILLED}" in warnings
    assert "from step 192 (2 of 10). Learner 1 hung" in warnings
    assert not any(map(is_alive, processes_that("stepped")))
    assert_same_to_rounding(run, train(WATCHED, **options))


def test_a_learner_killed_between_two_policies_updates_leaves_them_at_one_version(capsys):
    """It dies in the second update, when the first policy has had it and the second has not."""
    Path("die").touch()
    game, options = "classic/tictactoe-v3", {"policies": "agent", "epochs": 2}
    run = train(game, algo=f"{OWN_FILE}:DiesOnce", learners=2, **options)
    assert re.search(rf"from step 64 \(1 of 10\). Learner . {KILLED}", capsys.readouterr().err)
    assert column(run, "Dropped") == [0, 64, 0, 0]
    versions = {name: own.weights.version for name, own in run.policy._file.policies.items()}
    assert versions == {"player_1": 4, "player_2": 4}
    for name, array in weights_of(train(game, **options)).items():
        assert weights_of(run)[name] == pytest.approx(array, rel=1e-4, abs=1e-5)


def test_a_group_that_cannot_restart_names_the_cause_and_leaves_a_checkpoint():
    options = {"learners": 2, "max_restarts": 0, "out": "run", "epochs": 1}
    with pytest.raises(paceline.PacelineError, match=r"(?s)past max_restarts.*the pole snapped"):
        train(WATCHED, callback=lambda row: Path("raise").touch(), **here(), **options)
    assert column(paceline.resume("run", learners=1, quiet=True), "Epoch") == [1, 2, 3, 4]


def test_the_checksum_notices_learners_that_drift_apart(capsys):
    def model(shape):
        module, inputs = nn.Module(), shape.features
        module.actor = nn.Sequential(nn.BatchNorm1d(inputs), nn.Linear(inputs, shape.outputs))
        module.critic = nn.Linear(inputs, 1)
        return module

    run = train("CartPole-v1", model=model, learners=2, epochs=1, steps=128)
    assert capsys.readouterr().err.count("all take those of learner 0") == 1
    assert "identical weights after 0 of" in (run.path / "run.log").read_text()


def test_no_learner_or_actor_outlives_a_killed_trainer():
    trainer = start_trainer("--learners", "2", "--actors", "2", "--epochs", "1")
    family = [child.pid for child in trainer.children(recursive=True)]
    parents = {psutil.Process(actor).ppid() for actor in processes_that("stepped")}
    trainer.kill()
    trainer.wait()
    assert len(parents) == 2
    assert trainer.pid not in parents  # so the shards cannot have passed through the trainer
    assert eventually(lambda: not any(map(is_alive, family)), 5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"learners": 5}, "5 learners cannot share 4 environments"),
        ({"learners": 3, "actors": 2}, "Each of 3 learners needs an actor of its own"),
        ({"learners": 2, "policies": lambda agent, lock=LOCK: "all"}, "cannot be sent"),
    ],
)
def test_a_group_that_cannot_work_is_refused(options, message):
    with pytest.raises(paceline.PacelineError, match=message):
        train("CartPole-v1", out="run", **options)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("module", "option"), [("ray", "ray_address='auto'"), ("torch", "learners=2")]
)
def test_a_missing_extra_gives_the_install_command(module, option):
    script = (
        f"import sys; sys.modules[{module!r}] = None\n"
        f"import paceline; paceline.train('CartPole-v1', {option})"
    )
    errors = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert f"pip install '.[{module}]'" in errors


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs a GPU for each learner")
def test_learners_on_gpus_follow_one_learner_on_a_gpu():
    options = {**here(), "device": "cuda", "epochs": 2}
    assert_same_to_rounding(train(WATCHED, learners=2, **options), train(WATCHED, **options))
