"""Only a released policy is handed out, and a rollback undoes what came after it."""

import shutil
import threading
from pathlib import Path

import grpc
import numpy as np
import pytest
from relay_kit import ACTIONS, OBS, OBSERVATIONS, Client, episode_message, metric, serve, until

import paceline
from paceline import PacelineError
from paceline.acting.policy import file_of
from paceline.relay.server.releases.outcomes import ScoreOrder
from paceline.wire import relay_pb2 as pb
from paceline.wire.tensors import unpack

RELEASES = Path("run/releases/policy=agent")
STORED = Path(__file__).parents[1] / "release/254ddbc/runs/canary"


def latest(server, policy="agent"):
    return int(metric(server, "policy_version", policy=policy))


def join(server, policy=""):
    request = pb.JoinRequest(protocol=1, acts_locally=True, policy=policy)
    request.distributions.append("EpsilonGreedy")
    return Client(server.address, policy=policy).call("Join", request)


def update(server, policy="agent", **changes):
    """Have the server learn once, and publish that. Returns the new version."""

    def published():
        reply = join(server, policy)
        return max(reply.weights.version, reply.canary.latest)

    before = latest(server, policy)
    Client(server.address, f"{policy} {before}", policy).send(
        episode_message(64, before, **changes)
    )
    until(lambda: published() > before)
    return published()


def versions_in(policy):
    return {name: state.weights.version for name, state in file_of(policy).policies.items()}


def test_every_way_into_a_servers_folder_gives_its_releases():
    def handed_out():
        paths = ("run", "run/policy.safetensors", "run/best.safetensors")
        return [versions_in(paceline.load(path)) for path in paths]

    seen = {"a": OBSERVATIONS, "b": OBSERVATIONS}
    with serve(seen, ACTIONS, out="run", canary=0.5, steps=256) as server:
        update(server, "a")
        server.promote("a")
        assert versions_in(paceline.load("run")) == {"a": 1, "b": 0}
        update(server, "a")
        update(server, "b")
        Client(server.address, policy="b").send(episode_message(64, 1))
        assert versions_in(server.wait(120).policy) == {"a": 1, "b": 0}
        assert handed_out() == [{"a": 1, "b": 0}] * 3
        server.promote("b")
        server.rollback("a")
        assert handed_out() == [{"a": 0, "b": 2}] * 3
    with serve(seen, ACTIONS, init_from="run") as server:
        started_with = unpack(join(server, "a").weights.parameters, "")
    first = paceline.load("run/releases/policy=a/version-0.safetensors")
    np.testing.assert_array_equal(started_with, file_of(first).policies["a"].weights.parameters)


def test_the_folder_of_an_earlier_release_gives_its_release_too():
    shutil.copytree(STORED, "run")
    assert versions_in(paceline.load("run")) == {"agent": 1}
    paceline.Server(out="run", address="127.0.0.1:0", quiet=True).close()
    assert versions_in(paceline.load("run/policy.safetensors")) == {"agent": 1}


def test_a_withdrawn_version_stays_on_disk_but_the_folder_no_longer_gives_it():
    with serve(out="run", steps=None) as server:
        for _ in range(4):
            update(server)
        withdrawn = join(server).weights
        assert server.rollback() == 3
        assert versions_in(paceline.load("run")) == {"agent": 3}
        until(lambda: latest(server) == 6)
        for _ in range(3):
            update(server)
    kept = file_of(paceline.load(RELEASES / "version-4.safetensors")).policies["agent"].weights
    np.testing.assert_array_equal(kept.parameters, unpack(withdrawn.parameters, ""))
    assert len(list(RELEASES.glob("*.learner.safetensors"))) == 3


@pytest.mark.parametrize("missing", [RELEASES / "history.json", RELEASES.parent])
def test_a_server_without_its_history_of_releases_refuses_to_start(missing):
    with serve(out="run", canary=0.5) as server:
        update(server)
        server.promote()
        update(server)
    missing.rename("elsewhere")
    files = sorted(Path("run").rglob("*.safetensors"))
    with pytest.raises(PacelineError, match=r"history\.json is missing.*init_from"):
        serve(out="run")
    assert sorted(Path("run").rglob("*.safetensors")) == files
    Path("elsewhere").rename(missing)
    with serve(out="run") as server:
        assert server.released_version == 1


def test_a_folder_without_its_history_of_releases_is_not_loaded_by_guessing():
    serve(out="run", canary=0.5).close()
    (RELEASES / "history.json").unlink()
    with pytest.raises(PacelineError, match="not known which version the server released"):
        paceline.load("run")


@pytest.mark.parametrize("canary", [1, 0.5])
def test_a_crash_neither_frees_version_numbers_nor_brings_back_the_random_policy(canary):
    rows = []
    with serve(out="run", canary=canary, steps=None, max_lag=1, callback=rows.append) as server:
        for _ in range(3):
            update(server)
        server.promote()
        until(Path("run/checkpoints/update-000000003.safetensors").exists, 10)
        released = join(server).weights
        for _ in range(3):
            update(server)
        until(lambda: len(rows) == 6)
        shutil.copytree("run", "crashed")  # the folder as a kill would leave it
    shutil.rmtree("crashed/journal")  # so that nothing is learned until the test says so
    with serve(out="crashed", steps=None) as server:
        assert join(server).weights == released
        # Agents play version 3, which must not count as too old for the learner's new number.
        assert not Client(server.address).send(episode_message(64, 3)).too_old
        until(lambda: server.promote() != 3)
        assert server.released_version == 8


@pytest.mark.parametrize("restart", [False, True])
def test_a_rollback_forgets_the_false_rewards_wherever_they_wait(restart):
    def hold(row):
        rows.append(row)
        turns.acquire(timeout=60)

    false = {"rewards": np.full(64, -50, np.float32), "features": np.full((64, 2), 9, np.float32)}
    options = {"algo": "dqn", "num_envs": 4, "rollout_len": 16, "hidden": (16,), "canary": 0.5}
    options |= {"address": "127.0.0.1:0", "metrics_address": "127.0.0.1:0", "quiet": True}
    options |= {"obs_dim": 2, "act_dim": 3, "learning_starts": 10_000, "steps": None}
    rows, turns = [], threading.Semaphore(1)
    server = paceline.Server(out="run", callback=hold, **options)
    try:
        update(server)
        server.promote()
        update(server, **false)
        server.promote()
        until(lambda: len(rows) == 2)
        Client(server.address).send(episode_message(64, 1, **false))  # these stay in the queue
        assert server.rollback() == 1
        if restart:
            shutil.copytree("run", "crashed")
        turns.release(10)
        if restart:
            server.close()
            server = paceline.Server(out="crashed", callback=rows.append, **options)
        until(lambda: latest(server) == 4)
        Client(server.address, "late").send(episode_message(64, 2, **false))
        update(server)
        until(lambda: len(rows) == 3)
        assert metric(server, "steps_dropped_total", reason="rollback") >= 128
        shift = unpack(join(server).canary.weights[0].shift, "")
    finally:
        turns.release(10)
        server.close()
    assert (rows[-1]["ReplaySize"], rows[-1]["RewardPerStep"]) == (128, 1)
    np.testing.assert_array_equal(shift, OBS)


def test_a_probability_in_place_of_its_logarithm_is_refused():
    with serve() as server:
        client = Client(server.address)
        with pytest.raises(grpc.RpcError, match=r"log_probs\[0\] is 0.3.*logarithm"):
            client.send(episode_message(log_probs=np.full(4, 0.3, np.float32)))
        assert client.send(episode_message(log_probs=np.full(4, 1e-7, np.float32))).intake == 0


def test_scores_need_a_trial_that_the_server_has_named_and_javascript_can_hold():
    def score(trial, candidates, released):
        scores = [pb.BlockScore(candidate=True, total=candidates), pb.BlockScore(total=released)]
        client.call(
            "Score", pb.ScoreRequest(caller=client.caller, trial=trial, scores=scores * 500)
        )

    with serve(canary=0.5, auto_promote=True) as server:
        client = Client(server.address)
        update(server)
        trial = join(server).canary.trial
        assert 0 < trial < 2**53
        for wrong in (0, trial - 1, trial + 1):
            with pytest.raises(grpc.RpcError, match=f"no trial {wrong} "):
                score(wrong, 1, 0)
        score(int(float(trial)), 1, 0)
        score(trial, 0, 1)  # scores that come too late are no mistake
        assert server.released_version == 1


def test_scores_that_began_in_one_tick_of_the_clock_favour_no_side():
    random, report = np.random.default_rng(0), pb.ScoreRequest()
    for side, total in sorted(
        zip(random.random(600) < 1 / 3, random.normal(size=600), strict=True)
    ):
        report.scores.add(candidate=bool(side), total=total, age=1)
    merged = np.array([score[:2] for score in ScoreOrder().add(report)])
    assert len(merged) == 600
    assert np.abs(np.corrcoef(merged.T, np.arange(600))[-1, :2]).max() < 0.25
