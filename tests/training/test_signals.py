"""A trainer that is interrupted or killed."""

import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from hosts import OWN_TERMINAL, STOP, signal_terminal
from toys import TOYS, saved_arrays, timeless, train

import paceline

ON_LINUX = sys.platform == "linux"
KILL = None  # no signal: the process is killed, in the way that its system has
SMALL = ["--num-envs", "4", "--rollout-len", "16", "--out", "a run"]
KILLS = 10


def start(*words):
    words = [sys.executable, "-m", "paceline", *words]
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    return psutil.Popen(words, **OWN_TERMINAL, **pipes)


def rows_written():
    progress = Path("a run/progress.txt")
    return progress.read_text().count("\n") - 1 if progress.exists() else 0


def wait_until(condition, trainer):
    deadline = time.monotonic() + 120
    while not condition():
        assert trainer.poll() is None, trainer.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.002)


def survivors(processes):
    deadline = time.monotonic() + 30  # far less than a frozen actor's sleep

    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    while any(map(alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return list(filter(alive, processes))


@pytest.mark.parametrize("number", [*sorted({signal.SIGINT, STOP}), KILL])
def test_a_signal_leaves_no_process_no_shared_memory_and_a_run_that_resumes(number):
    trainer = start("train", f"{TOYS}:Drift", "--actors", "2", "--max-lag", "1", *SMALL)
    wait_until(lambda: rows_written() >= 3, trainer)
    children = trainer.children(recursive=True)
    mapped = trainer.memory_maps() if ON_LINUX else []
    shared = [m.path for m in mapped if "paceline-heartbeat" in m.path]
    assert len(children) >= 2
    assert shared or not ON_LINUX
    # A terminal and a service manager signal the whole group; nothing does so for a kill.
    if number is KILL:
        trainer.kill()
    else:
        signal_terminal(trainer, number)
    errors = trainer.communicate(timeout=30)[1]
    assert not survivors(children)
    assert not any(Path(path.removesuffix(" (deleted)")).exists() for path in shared)

    updates = rows_written() + 2
    if number is not KILL:
        assert trainer.returncode == 128 + number
        assert "paceline resume 'a run'" in errors
        assert "Traceback" not in errors
        assert Path(f"a run/checkpoints/update-{updates - 2:09}.safetensors").exists()
    settings = {"quiet": True, "callback": lambda row: row["Epoch"] < updates}
    unbroken = train(f"{TOYS}:Drift", steps=1_000_000, max_lag=1, **settings)
    settings["actors"] = 2 if number is KILL else 0
    assert saved_arrays(paceline.resume("a run", **settings)) == saved_arrays(unbroken)


@pytest.mark.parametrize("ending", ["terminate", "kill"])
def test_even_a_frozen_actor_ends_with_the_trainer(ending):
    trainer = start("train", f"{TOYS}:Freezes", "--actors", "1", *SMALL)
    wait_until(rows_written, trainer)
    Path("freeze").touch()
    wait_until(Path("frozen").exists, trainer)
    children = trainer.children(recursive=True)
    getattr(trainer, ending)()
    assert not survivors([trainer, *children])
    trainer.communicate()


def test_kills_at_random_moments_each_leave_a_run_that_resumes():
    moments = random.Random(0)
    first = ["train", f"{TOYS}:Drift", "--actors", "0", "--checkpoint-every", "0", *SMALL]
    for kill in range(KILLS):
        if kill == 0:  # before any checkpoint
            trainer = start(*first)
            wait_until(Path("a run/config.toml").exists, trainer)
        else:  # while one is being written, as often as not
            before = rows_written()
            trainer = start("resume", "a run")
            wait_until(lambda before=before: rows_written() > before, trainer)
            time.sleep(moments.uniform(0, 0.05))
        trainer.kill()
        trainer.communicate()

    updates = rows_written() + 2
    settings = {"quiet": True, "callback": lambda row: row["Epoch"] < updates}
    resumed = paceline.resume("a run", **settings)
    unbroken = train(f"{TOYS}:Drift", steps=1_000_000, **settings)
    assert updates > KILLS
    assert saved_arrays(resumed) == saved_arrays(unbroken)
    assert timeless(resumed) == timeless(unbroken)
