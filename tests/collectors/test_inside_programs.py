"""Actor processes of a run inside someone else's program or container."""

import multiprocessing
import os
import pickle
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pettingzoo
import pytest
from hosts import PRELUDE, program, run
from toys import Toy, train

import paceline
from paceline.collectors import worker
from paceline.collectors.process import ProcessBackend

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's processes")


def test_a_factory_may_make_an_id_that_the_script_registered_or_imported():
    Path("plugin.py").write_text(
        "import gymnasium\ngymnasium.register('Plugged-v0', 'toys:Toy', kwargs={'length': 2})"
    )
    code = """
import threading, plugin
class Mine(Toy): pass
class Doubled(gymnasium.Wrapper):
    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, 2 * reward, *rest
doubled = gymnasium.envs.registration.WrapperSpec("Doubled", "__main__:Doubled", {})
gymnasium.register("Named-v0", "__main__:Mine", additional_wrappers=(doubled,))
gymnasium.register("Made-v0", lambda: Mine(3))
gymnasium.register("Unused-v0", lambda lock=threading.Lock(): Mine())
gymnasium.registry["CartPole-v1"].max_episode_steps = 7
def make():
    gymnasium.make("Plugged-v0"), gymnasium.make("Made-v0")
    assert gymnasium.spec("CartPole-v1").max_episode_steps == 7
    return gymnasium.make("Named-v0")
print(train(make, actors=1).history[-1]["AverageEpRet"])
"""
    result = run([sys.executable, "-"], input=PRELUDE + code)  # as in a notebook, there is no file
    assert result.stdout == "10\n"
    assert "Overriding" not in result.stderr


def test_a_factory_may_make_a_pettingzoo_id_that_the_program_registered():
    pettingzoo.register(
        "parallel", "ours/spread-v0", "mpe2.simple_spread.simple_spread:parallel_env"
    )
    try:
        assert train(lambda: pettingzoo.make("parallel", "ours/spread-v0"), actors=1).history
    finally:
        del pettingzoo.parallel_registry["ours/spread-v0"]


def test_a_factory_in_a_file_may_spawn_processes_of_its_own():
    Path("mine.py").write_text(
        """
import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv
class Mine(CartPoleEnv): pass
def make(): return gymnasium.vector.AsyncVectorEnv([Mine], context="spawn")
"""
    )
    assert train("mine.py:make", actors=1, num_envs=None, steps=32).history


def test_the_daemonic_workers_of_a_pool_may_have_actors():
    code = """
    import multiprocessing, time
    class Slow(Toy):
        def pay(self, action):
            time.sleep(0.002)
            return 1.0
    def trial(actors):
        options = {"num_envs": 2, "steps": 5000, "callback": lambda row: False}
        return saved_arrays(train(Slow, actors=actors, **options))
    if __name__ == "__main__":
        with multiprocessing.Pool(1) as pool:
            by_default, with_one, with_none = pool.map(trial, [None, 1, 0])
        assert by_default == with_one == with_none
    """
    run(program(code))


def test_runs_in_threads_outlast_the_main_thread_and_change_nothing_of_the_programs():
    code = """
    import atexit, threading
    def state():
        return sys.modules["__main__"], dict(os.environ), sys.stdout
    before, changes, results = state(), [], []
    def spy(*_):  # at every call that any of the runs makes
        if sys.modules["__main__"] is not before[0]:
            changes.append(1)
    def trial():
        threading.main_thread().join()
        sys.setprofile(spy)
        results.append(saved_arrays(train(Toy, actors=1)))
    train(Toy)
    for _ in range(2):
        threading.Thread(target=trial).start()
    atexit.register(lambda: print(results[0] == results[1], changes, state() == before))
    """
    assert run(program(code)).stdout == "True [] True\n"


@on_linux
def test_actors_outlive_the_thread_that_started_them():
    workers, replies = [], []

    def start():
        workers.append(ProcessBackend().launch(worker.make_opener(lambda heartbeat: Toy()), 0))
        ask()

    def ask():
        workers[0].submit("pay", 0)
        replies.append(workers[0].reply(60))

    thread = threading.Thread(target=start)
    thread.start()
    thread.join()
    # Linux signals a thread's children before the thread leaves /proc, which is after the join.
    while Path(f"/proc/self/task/{thread.native_id}").exists():
        time.sleep(0.001)
    ask()
    worker.stop_all(workers)
    assert replies == [1.0, 1.0]


def test_actors_keep_the_programs_arguments_and_managers_but_not_its_socket_timeout(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["program.py", "--pay", "3"])
    with multiprocessing.get_context("spawn").Manager() as manager:
        factors = manager.list([2])
        shared = pickle.dumps(factors)

        class Asks(Toy):
            def __init__(self):
                super().__init__()
                socket.setdefaulttimeout(None)  # which a proxy cannot bear
                self.factor = pickle.loads(shared)[0]
                socket.setdefaulttimeout(0.01)

            def pay(self, action):
                return self.factor * int(sys.argv[2])

        try:
            history = train(Asks, actors=1, max_restarts=0).history
        finally:
            socket.setdefaulttimeout(None)
    assert history[-1]["AverageEpRet"] == 30


@on_linux
def test_a_run_needs_no_working_folder(tmp_path):
    Path("gone").mkdir()
    os.chdir("gone")
    (tmp_path / "gone").rmdir()
    try:
        assert train("toys:Toy", actors=1, out=tmp_path / "run").history
        with pytest.raises(paceline.PacelineError, match=r"Cannot read mine\.py"):
            train("mine.py:make", out=tmp_path / "other")
    finally:
        os.chdir(tmp_path)


@on_linux
def test_actors_need_neither_shared_memory_nor_a_temporary_folder():
    if subprocess.run(["sh", "-c", "unshare -rm true"], capture_output=True).returncode:
        pytest.skip("cannot make a mount namespace")
    code = """
    import tempfile
    from toys import Spot
    tempfile.tempdir = "/dev/shm"
    assert train(lambda: Spot((32, 32, 3)), model="mlp", actors=1).history
    """
    fill = "mount -t tmpfs -o size=4k,nr_inodes=2 none /dev/shm; head -c 4k /dev/zero >/dev/shm/all"
    run(["unshare", "-rm", "sh", "-ec", f'{fill}; exec "$@"', "sh", *program(code)])


def test_time_asleep_does_not_count_towards_the_timeout_of_an_actor(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(worker, "time", SimpleNamespace(monotonic=lambda: clock.now))
    silent = SimpleNamespace(reply=lambda timeout: None, progress=lambda: worker.Progress(1, 1))
    watch = worker.Watch(silent, 2.0, "step")

    def poll_after(*gaps):
        for seconds in gaps:
            clock.now += seconds
            assert watch.poll(0) is None

    poll_after(0, 3600, *[worker.POLL_SECONDS] * 4)
    with pytest.raises(worker.WorkerFailedError, match="hung"):
        poll_after(*[worker.POLL_SECONDS] * 8)


def test_a_frozen_program_is_never_started_again_as_an_actor(monkeypatch):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    with pytest.raises(paceline.PacelineError, match=r"frozen.*actors=0"):
        train(Toy, actors=1)
    log = train("CartPole-v1", actors=None, max_lag=1).path / "run.log"
    assert "in this process" in log.read_text()
