"""`paceline train --seeds N` trains the seeds side by side."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from toys import TOYS, saved_arrays, train

from paceline.acting.config import ActorConfig
from paceline.cli import main
from paceline.training import side_by_side

SMALL = ["--num-envs", "4", "--rollout-len", "16", "--actors", "0"]
# The file `broken` names a seed of the environment. The run that uses it fails.
FRAGILE = """
from pathlib import Path
from toys import Drift

class Fragile(Drift):
    def reset(self, *, seed=None, options=None):
        if str(seed) == Path("broken").read_text():
            raise RuntimeError("the valve is stuck")
        return super().reset(seed=seed)
"""


def test_seeds_learn_what_they_would_alone_and_a_failure_spares_the_others(capfd):
    Path("fragile.py").write_text(FRAGILE)
    config = ActorConfig(None, {}, 1, 4, 16)
    Path("broken").write_text(str(config.seed_of_env(0)))
    words = ["train", "fragile.py:Fragile", *SMALL, "--steps", "256", "--out", "all"]
    assert main([*words, "--seeds", "3", "--workers", "2"]) == 1
    output, errors = capfd.readouterr()
    for seed in (0, 2):
        alone = train("fragile.py:Fragile", seed=seed)
        assert saved_arrays(f"all/seed-{seed}") == saved_arrays(alone)
        assert f"seed {seed}: Saved in {Path('all', f'seed-{seed}')}\n" in output
    *lines, last = output.splitlines()
    assert all(line.startswith("seed ") for line in lines)
    assert last == "To compare them: paceline report all/seed-0 all/seed-2"
    assert "seed 1 failed: Its process raised" in errors
    assert "the valve is stuck" in errors
    assert errors.endswith("paceline: 1 of 3 seeds failed: 1.\n")


@pytest.mark.skipif(sys.platform == "win32", reason="it signals a group of processes")
def test_one_ctrl_c_leaves_a_checkpoint_of_every_running_seed():
    words = ["train", f"{TOYS}:Drift", *SMALL, "--steps", "100000000", "--out", "all"]
    command = [sys.executable, "-m", "paceline", *words, "--seeds", "3", "--workers", "2"]
    settings = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, start_new_session=True, **settings) as process:
        try:
            learning = set()
            while len(learning) < 2 and (line := process.stdout.readline()):
                if "steps/s" in line:
                    learning.add(line.partition(":")[0])
            os.killpg(process.pid, signal.SIGINT)  # as a terminal does
            errors = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == 128 + signal.SIGINT
    assert "Traceback" not in errors
    assert sorted(os.listdir("all")) == ["seed-0", "seed-1"]
    for seed in (0, 1):
        assert f"with a checkpoint. To carry on: paceline resume all/seed-{seed}\n" in errors


@pytest.mark.parametrize(
    ("options", "workers"),
    [
        ({}, 8),
        ({"threads": 3}, 2),
        ({"actors": 4, "num_envs": 4}, 2),
        ({"algo": "dqn", "buffer_size": 100_000_000}, 2),
        ({"engine": "torch"}, 1),
    ],
)
def test_runs_share_the_cores_and_the_memory(options, workers, monkeypatch):
    monkeypatch.setattr(side_by_side, "usable_cores", lambda: 8)
    monkeypatch.setattr(side_by_side, "usable_memory", lambda: 8 << 30)
    assert side_by_side.count_workers({"env": f"{TOYS}:Toy", **options}) == workers


def test_a_workers_share_is_all_that_it_sees(monkeypatch):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")
    assert side_by_side.usable_cores() == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--workers", "2"], "--workers needs --seeds"),
        (["--seeds", "2", "--workers", "0"], "--workers must be from 1"),
        (["--seeds", "2", "--lr", "-1"], "lr"),
    ],
)
def test_mistakes_are_named_once_before_any_run(flags, message, capfd):
    assert main(["train", f"{TOYS}:Toy", *flags]) == 1
    (line,) = capfd.readouterr().err.splitlines()
    assert message in line
    assert not Path("runs").exists()
