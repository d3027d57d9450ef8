"""What the tests of actors on Ray and of several learners share."""

import json
import subprocess
import sys
import time
from pathlib import Path

import psutil
from safetensors.numpy import load_file

OWN_FILE = Path(__file__).with_name("cluster_toys.py")
WATCHED = f"{OWN_FILE}:Watched"


def here():
    """The options that make `Watched` report to the test's folder."""
    return {"env_kwargs": {"folder": str(Path.cwd())}}


def processes_that(verb):
    """The other processes in which a `Watched` has "stepped" or "closed"."""
    ids = {int(path.name.split("-")[1]) for path in Path().glob(f"{verb}-*")}
    return ids - {psutil.Process().pid}


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


def weights_of(run):
    return load_file(run.path / "policy.safetensors")


def start_trainer(*flags):
    """The command, on `Watched`, once it has made an update."""
    kwargs = json.dumps(here()["env_kwargs"])
    words = ["train", WATCHED, "--env-kwargs", kwargs, "--num-envs", "4", "--out", "live", *flags]
    trainer = psutil.Popen([sys.executable, "-m", "paceline", *words], stdout=subprocess.DEVNULL)
    progress = Path("live/progress.txt")

    def has_updated():
        assert trainer.poll() is None
        return progress.exists() and progress.read_text().count("\n") > 1

    assert eventually(has_updated, 120)
    return trainer
