"""What a server has acknowledged is kept: in its recording, and for its learner."""

import itertools
import os
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import grpc
import numpy as np
import pyarrow.parquet as pq
import pytest
from hosts import ON_WINDOWS
from relay_kit import OBS, Client, episode_message, metric, recorded, serve, serve_command, until

import paceline
from paceline.wire import relay_pb2 as pb
from paceline.wire.protocol import SERVICE
from paceline.wire.tensors import pack

FLAGS = "--obs-dim 2 --act-dim 3 --address 127.0.0.1:0 --out run --steps none --record"
FLAGS += " --hidden 16 --num-envs 4 --rollout-len 16 --queue-steps 10000000"
DQN = {"algo": "dqn", "minibatch_size": 8, "learning_starts": 10_000}


class ImpatientClient(Client):
    """Does not wait for a server that is gone."""

    def call(self, method, request):
        reply = self.channel.unary_unary(f"/{SERVICE}/{method}")(request.SerializeToString(), 60)
        return getattr(pb, f"{method}Reply").FromString(reply)


def numbered(episode, steps=8):
    return episode_message(steps, episodes=np.array([episode]))


def places(run):
    return [(row["client"], row["episode"], row["step"]) for row in recorded(run)]


def serve_any(**options):
    """`serve`, for algorithms that have no epochs too."""
    small = {"obs_dim": 2, "act_dim": 3, "num_envs": 4, "rollout_len": 16, "hidden": (16,)}
    addresses = {"address": "127.0.0.1:0", "metrics_address": "127.0.0.1:0"}
    return paceline.Server(**small | addresses | options, quiet=True)


def test_after_a_kill_under_load_each_acknowledged_step_is_recorded_once():
    def upload(client, episode):
        return client.send(numbered(episode), sequence=episode + 1).intake

    def have_acted(client, episode):
        client.act(pb.Turn(episode=episode, observation=[pack(OBS)]))
        return client.act(pb.Turn(episode=episode, step=1, ending=pb.TERMINATED)).intake

    def keep_sending(name, send, steps):
        client = ImpatientClient(address, name)
        for episode in itertools.count():
            try:
                assert send(client, episode) == pb.TAKEN
            except grpc.RpcError:
                return episode
            acknowledged.update((name, episode, step) for step in range(steps))

    acknowledged = set()
    with ThreadPoolExecutor(3) as pool:
        with serve_command(*FLAGS.split()) as (_, address):
            have_acted(Client(address, "first"), 0)  # which may have to compile
            senders = {name: pool.submit(keep_sending, name, upload, 8) for name in "ab"}
            acting = pool.submit(keep_sending, "c", have_acted, 1)
            until(lambda: {("a", 60, 0), ("b", 60, 0), ("c", 20, 0)} <= acknowledged)
        unanswered = {name: sender.result() for name, sender in senders.items()}
        acting.result()
    found = places("run")
    assert len(found) == len(set(found))
    assert acknowledged <= set(found)

    with serve_any(out="run") as server:
        for name, episode in unanswered.items():
            for again in (episode - 1, episode):  # as if the last answer had been lost too
                assert upload(Client(server.address, name), again) == pb.TAKEN
            acknowledged.update((name, episode, step) for step in range(8))
    found = places("run")
    assert len(found) == len(set(found))
    assert acknowledged <= set(found)
    assert len(list(Path("run/episodes").glob("*/*.parquet"))) <= 2


@pytest.mark.skipif(sys.platform != "linux", reason="limits another process's files")
def test_steps_that_cannot_be_stored_are_refused_and_count_once_when_sent_again():
    import resource

    def limit_files(size):
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    with serve_command(*FLAGS.split()) as (process, address):
        client = Client(address)
        client.send(numbered(0))
        # The first cuts the journal's entry off. The second has room for that, not for Parquet.
        for episode, room in ((1, 700), (2, 3000)):
            limit_files(room)
            with pytest.raises(grpc.RpcError, match="cannot store steps") as refusal:
                client.send(numbered(episode), sequence=episode + 1)
            assert refusal.value.code() is grpc.StatusCode.UNAVAILABLE
            if episode == 1:
                limit_files(resource.RLIM_INFINITY)
                client.send(numbered(episode), sequence=episode + 1)
    with serve_any(out="run") as server:
        assert Client(server.address).send(numbered(2), sequence=3).intake == pb.TAKEN
        assert metric(server, "queue_steps") == 24
    assert places("run") == [("tester", n, step) for n in range(3) for step in range(8)]


@pytest.mark.parametrize("options", [{}, {"algo": "vpg", "episodes_per_update": 3}, DQN])
def test_queued_steps_outlast_clean_stops(options):
    for stop in range(2):
        with serve_any(out="run", steps=64, **options) as server:
            Client(server.address).send(numbered(stop, 20), sequence=stop + 1)
    assert not list(Path("run/journal").iterdir())
    with serve_any(out="run") as server:
        assert metric(server, "queue_steps") == 40
        Client(server.address).send(numbered(2, 24), sequence=3)
        (row,) = server.wait(120).history
    assert (row["TotalEnvInteracts"], row["Episodes"], row["Dropped"]) == (64, 3, 0)


@pytest.mark.parametrize("options", [{"max_lag": 4}, DQN])
def test_what_the_checkpoint_had_not_learned_is_learned_after_a_crash(options):
    rows = []
    with serve_any(out="run", canary=0.5, callback=rows.append, steps=266, **options) as server:
        client = Client(server.address)
        for version in range(4):
            client.send(episode_message(64, version))
            until(lambda: len(rows) > version)  # noqa: B023
        client.send(episode_message(6, 4))
        shutil.copytree("run", "crashed")  # the folder as a kill would leave it
    with serve_any(out="crashed") as server:
        Client(server.address).send(episode_message(4, 5), sequence=6)
        history = server.wait(120).history
    assert (history[-1]["TotalEnvInteracts"], sum(row["Dropped"] for row in history)) == (266, 0)


def test_a_full_queue_drops_no_step_of_a_replay_learner_and_still_records_acted_ones():
    turns, rows = threading.Semaphore(0), []

    def hold(row):
        rows.append(row)
        turns.acquire(timeout=60)

    with serve_any(queue_steps=64, callback=hold, record=True, **DQN) as server:
        client = Client(server.address)
        client.send(episode_message(64))
        until(lambda: rows)
        three = {"lengths": np.full(3, 64), "endings": np.full(3, pb.TERMINATED, np.uint8)}
        three |= {"episodes": np.arange(3), "first_steps": np.zeros(3, int), "returns": np.ones(3)}
        client.send(episode_message(192, **three))
        turns.release()
        until(lambda: len(rows) == 2)
        refused = client.send(episode_message(64)).intake
        actor = Client(server.address, "actor")
        actor.act(pb.Turn(observation=[pack(OBS)]))
        acted = actor.act(pb.Turn(step=1, ending=pb.TERMINATED)).intake
        dropped = metric(server, "steps_dropped_total")
        turns.release(10)
    assert (refused, acted, dropped) == (pb.FULL, pb.FULL, 1)
    assert ("actor", 0, 0) in places(server.path)


def test_a_recording_can_be_read_while_it_grows_and_has_the_versions_that_were_sent():
    with serve(record=True, steps=None) as server, ThreadPoolExecutor(1) as pool:
        client = Client(server.address)
        client.send(episode_message(1, version=7))
        sending = pool.submit(lambda: [client.send(numbered(n, 1)) for n in range(1, 50)])
        counts = []
        while not sending.done():
            # Windows refuses to open a file in the moment in which it is replaced.
            with suppress(PermissionError if ON_WINDOWS else ()):
                counts.append(pq.read_table(server.path / "episodes/policy=agent").num_rows)
        assert counts
        assert counts == sorted(counts)
        assert [row["version"] for row in recorded(server.path)] == [7] + [0] * 49


def test_a_reader_that_holds_the_newest_file_of_a_recording_holds_up_no_upload():
    with serve(record=True, out="run") as server:
        client = Client(server.address)
        client.send(numbered(0))
        with next(Path("run/episodes").glob("*/*.parquet")).open("rb"):
            client.send(numbered(1))
            assert len(recorded("run")) == 16
        client.send(numbered(2))
    assert len(recorded("run")) == 24


def test_a_file_that_a_kill_cut_off_does_not_spoil_the_recording():
    with serve(record=True, out="run") as server:
        Client(server.address).send(numbered(0))
    Path("run/episodes/policy=agent/1.parquet.partial").write_bytes(b"PAR1")
    serve(out="run").close()
    assert len(recorded("run")) == 8


@pytest.mark.skipif(os.name != "posix", reason="Windows has no such permissions")
def test_only_the_owner_can_read_what_agents_have_sent():
    def open_to_others():
        folders = [Path("run", name) for name in ("episodes", "journal", "checkpoints", "replay")]
        paths = [path for folder in folders for path in (folder, *folder.rglob("*"))]
        return [path for path in paths if path.stat().st_mode & 0o077]

    with serve_any(out="run", record=True, steps=10_000, buffer_size=20_000, **DQN) as server:
        Client(server.address).send(episode_message(10_000))
        server.wait(120)
    assert list(Path("run/replay").iterdir())
    assert open_to_others() == []
    for path in Path("run/episodes").rglob("*"):  # as earlier releases left them
        path.chmod(0o755)
    with serve_any(out="run", steps=20_000) as server:
        Client(server.address, "another").send(episode_message(5))
        assert list(Path("run/journal").iterdir())
        assert open_to_others() == []
