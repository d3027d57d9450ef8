"""Actors and learners on a real Ray cluster of two nodes, on loopback."""

import os
import shutil
import signal
import socket
import sys
import tempfile
import threading
import types
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import TCPServer

import psutil
import pytest
from cluster_tools import (
    OWN_FILE,
    WATCHED,
    eventually,
    here,
    is_alive,
    processes_that,
    start_trainer,
)
from toys import column, saved_arrays, scalar_cartpole, timeless, train

import paceline

# Ray reads these when it is imported. The second keeps it on loopback, on Linux too.
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
ray = pytest.importorskip("ray")
cluster_utils = pytest.importorskip("ray.cluster_utils")

NODE = {"num_cpus": 2, "object_store_memory": 100 * 2**20}
# By default the head takes up to half a minute to count a node as lost.
QUICK = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 300}


@pytest.fixture(scope="module")
def nodes():
    # Ray's sockets live under this folder, and pytest's has too long a path for them.
    with tempfile.TemporaryDirectory() as home, pytest.MonkeyPatch.context() as patch:
        # Without this file, a head node queries the cloud providers' metadata services.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        patch.setenv("HOME", home)
        patch.setenv("RAY_TMPDIR", home)
        patch.setenv("RAY_gcs_server_port_wait_time_s", "120")  # from a cold disk, 30 is too few
        patch.delenv("RAY_ADDRESS", raising=False)
        nodes = cluster_utils.Cluster(shutdown_at_exit=False)
        try:
            nodes.add_node(**NODE, include_dashboard=False, _system_config=QUICK)
            yield nodes
        finally:
            ray.shutdown()
            nodes.shutdown()


@pytest.fixture
def cluster(nodes):
    if not nodes.worker_nodes:
        nodes.add_node(**NODE)
    yield nodes
    ray.shutdown()


def join_at_the_head(cluster):
    """Ray 2.50 attaches a program to any node that has its address, even one about to be lost."""
    (node,) = cluster.worker_nodes
    cluster.remove_node(node)
    cluster.wait_for_nodes()
    ray.init(cluster.address)
    cluster.add_node(**NODE)


def lose_worker_node(cluster):
    """Kill it and all that runs on it at once. Returns the ids of those processes."""
    (node,) = cluster.worker_nodes
    workers = psutil.Process(node.all_processes["raylet"][0].process.pid).children(recursive=True)
    cluster.remove_node(node, allow_graceful=False)
    for worker in workers:
        if is_alive(worker.pid):
            worker.kill()
    return {worker.pid for worker in workers}


def assert_nothing_is_left(cluster, pids):
    assert pids
    assert eventually(lambda: not any(map(is_alive, pids)))
    ray.init(cluster.address, ignore_reinit_error=True)
    assert eventually(lambda: {g["state"] for g in placement_groups()} == {"REMOVED"})
    # After a process has died, Ray 2.50 takes about a minute to free the weights that it shared.
    assert eventually(lambda: ray.available_resources() == ray.cluster_resources(), seconds=180)


def placement_groups():
    return ray.util.placement_group_table().values()


def test_ray_actors_give_the_weights_of_a_local_run_and_leave_nothing_behind(cluster):
    options = {**here(), "max_lag": 1, "max_episode_steps": 12, "num_envs": 5, "steps": 400}
    handler = signal.getsignal(signal.SIGTERM)
    remote = train(WATCHED, ray_address=cluster.address, actors=3, **options)
    assert not ray.is_initialized()
    assert signal.getsignal(signal.SIGTERM) == handler
    local = train(WATCHED, **options)
    assert saved_arrays(remote) == saved_arrays(local)
    assert timeless(remote) == timeless(local)
    assert len(processes_that("stepped")) == 3
    assert processes_that("closed") == processes_that("stepped")
    assert_nothing_is_left(cluster, processes_that("stepped"))


def test_a_game_resumes_on_the_programs_own_connection_as_if_it_had_stayed_local(cluster):
    game, options = "classic/tictactoe-v3", {"rollout_len": 7, "steps": 140}
    stopped = train(game, callback=lambda row: row["Epoch"] < 2, **options)
    ray.init(cluster.address)
    resumed = paceline.resume(stopped.path, ray_address="auto", actors=2, quiet=True)
    assert saved_arrays(resumed) == saved_arrays(train(game, **options))
    assert ray.is_initialized()
    assert eventually(lambda: ray.available_resources() == ray.cluster_resources())


def test_an_actor_that_raises_or_hangs_is_replaced(cluster, capsys):
    def sabotage(row):
        if fault := {1: "raise", 3: "hang"}.get(row["Epoch"]):
            Path(fault).touch()

    options = {"actors": 1, "actor_timeout": 3, "steps": 320, "callback": sabotage}
    run = train(WATCHED, ray_address=cluster.address, **here(), **options)
    warnings = capsys.readouterr().err
    assert "RuntimeError: the pole snapped" in warnings
    assert "Restarting actor 0 (2 of 10). It hung" in warnings
    assert column(run, "Dropped")[:2] == [0, 7 * 4]
    assert run.history[-1]["TotalEnvInteracts"] == 320
    assert_nothing_is_left(cluster, processes_that("stepped"))


def test_a_killed_trainer_leaves_nothing_on_the_cluster(cluster):
    trainer = start_trainer("--ray-address", cluster.address, "--actors", "2")
    trainer.kill()
    trainer.wait()
    assert_nothing_is_left(cluster, processes_that("stepped"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"actors": 7}, "For 7 actors, 7 CPUs are needed .* free of 4, so it lacks"),
        ({"actors": 4, "learners": 2}, "For 4 actors and 2 learners, 6 CPUs are needed"),
        ({"learners": 2, "device": "cuda"}, "2 GPUs are needed .* 0 free of 0, so it lacks 2"),
        ({"actors": 0}, "nothing would run on the Ray cluster"),
    ],
)
def test_a_request_that_the_cluster_cannot_meet_says_what_is_missing(cluster, options, message):
    with pytest.raises(paceline.PacelineError, match=message):
        train("CartPole-v1", ray_address=cluster.address, num_envs=8, out="run", **options)
    assert not Path("run").exists()


def test_a_module_that_the_workers_lack_is_named(cluster, monkeypatch):
    module = types.ModuleType("only_here")
    exec("def make():\n    return build()", vars(module))
    module.build = scalar_cartpole
    monkeypatch.setitem(sys.modules, "only_here", module)
    with pytest.raises(paceline.PacelineError, match=r"module 'only_here'.*file\.py:name"):
        train(module.make, ray_address=cluster.address, actors=1)


def test_the_environments_of_a_lost_node_move_to_the_survivor(cluster, capsys):
    """The cluster is full, and the user's file is gone by the time that its actors restart."""
    file, lost = Path(shutil.copy(OWN_FILE, "mine.py")), set()

    def disaster(row):
        if row["Epoch"] == 2:
            file.unlink()
            lost.update(lose_worker_node(cluster))

    join_at_the_head(cluster)
    options = {"actors": 4, "max_lag": 1, "steps": 640, "callback": disaster}
    run = train("mine.py:Watched", ray_address=cluster.address, **here(), **options)
    ray.shutdown()
    assert len(lost & processes_that("stepped")) == 2
    assert capsys.readouterr().err.count("It was lost") == 2
    assert column(run, "TotalEnvInteracts") == list(range(64, 641, 64))
    assert_nothing_is_left(cluster, processes_that("stepped"))


def test_learners_on_ray_survive_a_lost_node_with_the_weights_of_an_unbroken_run(cluster, capsys):
    def disaster(row):
        if row["Epoch"] == 2:
            lose_worker_node(cluster)

    join_at_the_head(cluster)
    options = {**here(), "epochs": 2, "actors": 2}
    run = train(WATCHED, ray_address=cluster.address, learners=2, callback=disaster, **options)
    ray.shutdown()
    assert "Restarting the learners from step 128" in capsys.readouterr().err
    assert_nothing_is_left(cluster, processes_that("stepped"))
    alone = train(WATCHED, **options | {"actors": 0})
    for ours, reference in zip(timeless(run), timeless(alone), strict=True):
        assert ours == pytest.approx(reference, rel=1e-3, abs=1e-5, nan_ok=True)


def test_a_port_where_something_else_listens_is_refused():
    with TCPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as dashboard:
        threading.Thread(target=dashboard.handle_request, daemon=True).start()
        with pytest.raises(paceline.PacelineError, match="no gRPC server answers there"):
            train("CartPole-v1", ray_address=f"127.0.0.1:{dashboard.server_address[1]}", actors=1)


@pytest.mark.parametrize("address", ["closed", "local", "", "127.0.0.1", "ray://127.0.0.1:1"])
def test_a_wrong_address_is_refused_and_starts_no_cluster(address):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}" if address == "closed" else address
        before = psutil.Process().children()
        with pytest.raises(paceline.PacelineError, match="ray start --head"):
            train("CartPole-v1", ray_address=address, actors=1, out="run")
    assert set(psutil.Process().children()) <= set(before)
    assert not Path("run").exists()
