"""Actor processes: reproducibility, lag and supervision."""

import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest
from hosts import ON_WINDOWS
from toys import Drift, Toy, column, saved_arrays, train

import paceline
from paceline.collectors import process
from paceline.collectors.process import ProcessWorker
from paceline.collectors.worker import make_opener, stop_all


@pytest.mark.parametrize(
    ("actors", "options"),
    [(2, {"max_lag": 0}), (3, {"max_lag": 1}), (2, {"max_lag": 1, "algo": "reinforce"})],
    ids=str,
)
def test_the_number_of_actors_does_not_change_one_bit(actors, options):
    inline, pooled = (
        train(Drift, actors=n, num_envs=7, steps=1500, **options) for n in (0, actors)
    )
    assert saved_arrays(inline) == saved_arrays(pooled)
    other_seed = train(Drift, num_envs=7, steps=1500, seed=1, **options)
    assert saved_arrays(inline) != saved_arrays(other_seed)
    assert column(pooled, "PolicyLag")[:4] == [0] + [options["max_lag"]] * 3
    assert not [c for c in psutil.Process().children() if "collectors.child" in str(c.cmdline())]


def test_an_actor_may_have_no_episode_to_play():
    run = train(Toy, algo="vpg", episodes_per_update=1, actors=2, steps=10)
    assert column(run, "Episodes") == [1, 1]


class Reporting(Toy):
    """Leaves a file named after each seed that it is given."""

    def __init__(self, folder):
        super().__init__()
        self.folder = Path(folder)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.folder.mkdir(exist_ok=True)
            (self.folder / str(seed)).touch()
        return super().reset(seed=seed)


def test_environments_get_different_seeds_and_the_same_ones_again():
    def seeds(folder, **options):
        train(Reporting, env_kwargs={"folder": folder}, num_envs=6, **options)
        return set(os.listdir(folder))

    first = seeds("a", actors=2)
    assert len(first) == 6
    assert first == seeds("b", actors=0)
    assert not first & seeds("c", seed=1)


class Faulty(Toy):
    """Fails in the given way: each time, or only in the first process to get there."""

    def __init__(self, how, where="step", once=True):
        super().__init__()
        self.how, self.where, self.once, self.calls = how, where, once, 0

    def fail_in(self, where):
        self.calls += where == self.where
        if where != self.where or self.calls != (20 if self.once else 1):
            return
        if self.once:
            try:
                Path("failed").touch(exist_ok=False)
            except FileExistsError:
                return
        if self.how == "raise":
            raise RuntimeError("the motor burnt out")
        os._exit(7) if self.how == "exit" else time.sleep(600)

    def reset(self, *, seed=None, options=None):
        self.fail_in("reset")
        return super().reset(seed=seed)

    def pay(self, action):
        self.fail_in("step")
        return 1.0


CAUSES = {
    "raise": "RuntimeError: the motor burnt out",
    "exit": "exited with code 7",
    "hang": "hung",
}


@pytest.mark.parametrize(("how", "where"), [("raise", "step"), ("exit", "step"), ("hang", "reset")])
def test_a_failed_actor_is_restarted_and_the_cause_is_logged(how, where):
    timeout = 3 if how == "hang" else 60
    run = train(lambda: Faulty(how, where), actors=2, max_lag=1, actor_timeout=timeout, steps=640)
    log = (run.path / "run.log").read_text()
    assert log.count("Restarting actor") == 1
    assert CAUSES[how] in log
    assert ("in fail_in" in log) == (how == "raise")
    assert column(run, "TotalEnvInteracts") == list(range(64, 641, 64))
    assert max(column(run, "PolicyLag")) == 1
    # Two copies share the actor, and the failing call comes 3 steps into a rollout, or 15.
    assert sum(column(run, "Dropped")) == (6 if where == "step" else 30)


@pytest.mark.parametrize(("how", "where"), [("raise", "step"), ("exit", "reset")])
def test_an_environment_that_always_fails_ends_the_run_with_the_cause(how, where):
    with pytest.raises(paceline.PacelineError, match=f"(?s)3 times in a row.*{CAUSES[how]}"):
        train(lambda: Faulty(how, where, once=False), actors=1, out="run")
    assert Path("run/run.log").read_text().count("Restarting actor") == 2


class Closes(Toy):
    """Takes its time to close, and then leaves a file. Its steps can be made endless."""

    def work(self, pause):
        Path("working").touch()
        while True:
            time.sleep(pause)

    def close(self):
        time.sleep(0.1)
        Path("closed").touch()


@pytest.mark.parametrize("pause", [None, 0.01, 600], ids=["idle", "busy", "in a system call"])
def test_a_dismissed_worker_closes_its_environment(pause):
    if pause == 600 and ON_WINDOWS:
        pytest.skip("only a real signal ends such a wait")
    worker = ProcessWorker(make_opener(lambda heartbeat: Closes()))
    worker.submit("pay", 0)
    assert worker.reply(120) == 1.0
    if pause:
        worker.submit("work", pause)
        while not Path("working").exists():
            time.sleep(0.01)
    stop_all([worker])
    assert Path("closed").exists()


def test_a_worker_that_dies_before_it_has_its_socket_is_reported_and_stops(monkeypatch):
    monkeypatch.setattr(process, "_PROGRAM", "raise SystemExit(3)")
    worker = ProcessWorker(bytes(20_000_000))  # more than a socket's buffer takes
    worker.submit("pay", bytes(20_000_000))
    while (reply := worker.reply(0.05)) is None:
        pass
    assert str(reply) == "exited with code 3"
    stop_all([worker])


def test_restarts_are_bounded_over_the_whole_run():
    class WearsOut(Toy):
        steps = 0

        def pay(self, action):
            self.steps += 1
            return 1 / (self.steps - 20)

    with pytest.raises(paceline.PacelineError, match=r"(?s)past max_restarts.*ZeroDivisionError"):
        train(WearsOut, actors=1, max_restarts=1, steps=10_000)


def test_bad_data_in_an_actor_is_refused_without_a_restart():
    class Unpaid(Toy):
        def pay(self, action):
            return np.nan

    with pytest.raises(paceline.PacelineError, match=r"^Unpaid \(copy 0\).*reward is nan"):
        train(Unpaid, actors=1)


def test_a_slow_actor_delays_data_but_never_ages_it():
    class OneIsSlow(Toy):
        def reset(self, *, seed=None, options=None):
            if seed is not None:
                self.slow = seed % 4 == 0
            return super().reset(seed=seed)

        def pay(self, action):
            time.sleep(0.004 * self.slow)
            return 1.0

    run = train(OneIsSlow, actors=2, max_lag=2, steps=640)
    assert column(run, "PolicyLag") == [0, 1] + [2] * 8
    assert column(run, "Dropped") == [0] * 10


def test_a_script_needs_no_main_guard_and_may_define_its_environment():
    Path("script.py").write_text(
        """
import gymnasium, paceline
from gymnasium.envs.classic_control import CartPoleEnv
print("script ran")
class Mine(CartPoleEnv): pass
gymnasium.register("Mine-v0", "__main__:Mine")
for env in ("Mine-v0", lambda: Mine()):
    print(len(paceline.train(env, steps=1, actors=1, quiet=True).history))
"""
    )
    result = subprocess.run([sys.executable, "script.py"], capture_output=True, check=False)
    assert result.returncode == 0, result.stderr.decode()
    assert result.stdout.split() == [b"script", b"ran", b"1", b"1"]


def test_a_vector_environment_may_have_processes_of_its_own():
    def make():
        return gymnasium.make_vec("CartPole-v1", 2, "async")

    assert train(make, actors=2).history[-1]["TotalEnvInteracts"] >= 256


def test_a_factory_that_cannot_travel_is_explained_or_kept_here():
    lock = threading.Lock()
    with pytest.raises(paceline.PacelineError, match=r"cannot be sent.*actors=0"):
        train(lambda: lock and Toy(), actors=1)
    assert train(lambda: lock and Toy(), actors=None, steps=10**9, callback=lambda _: False).history


@pytest.mark.skipif(sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="cores")
def test_the_default_follows_the_environment_and_the_usable_cores():
    class Slow(Toy):
        def pay(self, action):
            time.sleep(0.002)
            return 1.0

    def headline(env):
        run = train(env, actors=None, num_envs=2, steps=5000, callback=lambda _: False)
        return (run.path / "run.log").read_text().splitlines()[0]

    assert headline(Toy).endswith("in this process")
    assert headline(Slow).endswith("in 2 actor processes")
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    try:
        assert headline(Slow).endswith("in this process")
    finally:
        os.sched_setaffinity(0, cores)
