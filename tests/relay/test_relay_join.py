"""Decisions by id on a real server: what it records, what it learns, and what survives."""

import shutil
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import duckdb
import grpc
import numpy as np
import pyarrow.parquet as pq
import pytest
from ledger_kit import counts, decision, send
from relay_kit import (
    ACTIONS,
    OBS,
    OBSERVATIONS,
    Client,
    episode_message,
    free_port,
    recorded,
    serve,
    serve_command,
    until,
)

import paceline
from paceline.data.decisions import Side, recorded_log_prob
from paceline.errors import OptionError
from paceline.relay.server.options import ServeOptions
from paceline.wire import relay_pb2 as pb

NEW_COLUMNS = ["id", "time", "side", "probability", "rewarded", "metrics"]

WORKER = """
import itertools, sys, time, paceline
agent = paceline.Agent(sys.argv[1], timeout=120)
for number in itertools.count():
    agent.record(f"doomed {number}", [0, 0], 1)
    agent.reward(f"doomed {number}", 1)
    time.sleep(0.001)
    print(agent.status.rewards_sent, flush=True)
"""


def serve_decisions(**options):
    usual = {"address": "127.0.0.1:0", "hidden": (16,), "quiet": True, "default_reward": 0}
    return paceline.Server(OBSERVATIONS, ACTIONS, **usual | options)


def names(numbers):
    return [str(number) for number in numbers]


def stored_options(server):
    return tomllib.loads((server.path / "config.toml").read_text())


def test_the_recording_describes_each_decision_beside_the_steps_of_episodes():
    by_rule = decision("rule")._replace(side=Side.RULE, version=-1, probability=0.85)
    by_program = decision("own")._replace(side=Side.RECORDED, version=-2, probability=np.nan)
    given = np.array([*map(recorded_log_prob, (0.1, 1, None)), np.log(0.5)], np.float32)
    with serve_decisions(default_reward=-2, reward_wait=0.2) as server:
        client = Client(server.address)
        client.send(episode_message(versions=np.array([-2, -2, -2, 0]), log_probs=given))
        send(client, [by_rule, by_program, "policy"], ["rule", "policy"], error=0.5)
        until(lambda: counts(client).defaulted)
    rows = recorded(server.path)
    columns = ("id", "side", "version", "recorded", "probability", "reward", "rewarded", "metrics")
    assert [tuple(row[name] for name in columns) for row in rows[:3]] == [
        ("rule", "rule", -1, True, 0.85, 1, True, [("error", 0.5)]),
        ("own", "recorded", -2, True, None, -2, False, []),
        ("policy", "released", 0, False, 0.25, 1, True, [("error", 0.5)]),
    ]
    assert by_rule.time - 1e-3 < rows[2]["time"].timestamp() < time.time()
    assert [row["probability"] for row in rows[3:]] == [0.1, 1, None, 0.5]
    assert {row["id"] for row in rows[3:]} == {None}


def test_an_earlier_releases_recording_and_the_new_one_are_one_table():
    with serve(record=True, out="run") as server:
        Client(server.address).send(episode_message(2))
    (file,) = Path("run/episodes").glob("*/*.parquet")
    old = pq.ParquetFile(file).read().drop_columns(NEW_COLUMNS)
    pq.write_table(old, file)
    with serve(out="run", default_reward=0) as server:
        send(Client(server.address, "web"), "a", "a")
    assert pq.ParquetFile(file).read().drop_columns(NEW_COLUMNS).equals(old)
    assert pq.read_table("run/episodes")["id"].to_pylist() == [None, None, "a"]
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as tables:
        query = "SELECT count(*), count(id) FROM 'run/episodes/*/*.parquet'"
        assert tables.sql(query).fetchall() == [(3, 1)]


def test_a_decision_is_found_in_the_recording_until_that_drops_it():
    with serve_decisions(reward_wait=0.1, max_record_mb=0.05, checkpoint_every=0) as server:
        client, ledger = Client(server.address), server._serving.policies["agent"].ledger
        send(client, [decision(str(n), feature=n) for n in range(1500)], ["1400"], error=1)
        until(lambda: not ledger.file.read("SELECT key FROM decisions LIMIT 1"))
        kept = [row["id"] for row in recorded(server.path)]
        assert kept == names(range(1500 - len(kept), 1500))
        for id_ in (*kept[::97], "1499"):
            assert ledger.find(id_).step["features"].tolist() == [int(id_)] * 2
        assert ledger.find("1400")[3:] == (Side.RELEASED, 0, 0.25, 1, "rewarded", {"error": 1})
        assert ledger.find("0") is ledger.find("never") is None


def test_the_ledger_stays_bounded_once_training_has_failed():
    options = {"algo": "bandit", "reward_wait": 0.1, "queue_steps": 200, "out": "run"}
    with serve_decisions(callback=lambda _: 1 / 0, **options) as server:
        client, ledger = Client(server.address), server._serving.policies["agent"].ledger
        send(client, names(range(100)), names(range(100)))
        with pytest.raises(ZeroDivisionError):
            server.wait(120)
        send(client, names(range(100, 1000)), names(range(100, 1000)))
        until(lambda: len(ledger.file.read("SELECT key FROM decisions")) == 200)
    assert len(recorded(server.path)) == 1000
    with serve_decisions(out="run") as server:
        assert Client(server.address).call("Status", pb.StatusRequest()).policies[0].received == 200


@pytest.mark.parametrize("algo", ["bandit", "ppo", "dqn"])
def test_each_settled_decision_is_learned_and_recorded_once_across_a_crash(algo):
    options = {"algo": algo, "num_envs": 4, "rollout_len": 16, "steps": 200}
    with serve_decisions(out="run", **options) as server:
        client = Client(server.address)
        send(client, names(range(200)), names(n for n in range(200) if n != 30))
        until(lambda: counts(client).rewarded == 30)
        with server._serving.policies["agent"].ledger.file.lock:
            partial = shutil.ignore_patterns(".staged*")
            shutil.copytree("run", "crashed", ignore=partial)  # as a kill would leave it
    for folder in ("run", "crashed"):
        with serve_decisions(out=folder) as server:
            client = Client(server.address)
            send(client, clicks=["30"], sequence=2)
            history = server.wait(120).history
            assert send(client, ["after"], ["after"]).intake == pb.FINISHED
        assert (history[-1]["TotalEnvInteracts"], history[-1]["RewardPerStep"]) == (200, 1)
        assert [row["id"] for row in recorded(folder)] == [*names(range(200)), "after"]


def test_what_was_confirmed_before_server_and_worker_were_killed_is_recorded_once():
    address = f"127.0.0.1:{free_port()}"
    flags = f"--obs-dim 2 --act-dim 3 --address {address} --out run --default-reward 0"
    command = [sys.executable, "-c", WORKER, address]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as worker:
        try:
            with serve_command(*flags.split()):
                survivor = paceline.Agent(address)
                survivor.decide("before", OBS)
                until(lambda: not survivor.status.buffered)
                confirmed = next(count for line in worker.stdout if (count := int(line)) > 300)
        finally:
            worker.kill()
    survivor.reward("before", 1)
    survivor.decide("meanwhile", OBS)
    survivor.reward("meanwhile", 1)
    with paceline.Server(out="run", address=address, quiet=True) as server:
        # The worker may have died between a decision and its reward, which holds up later ones.
        client = Client(server.address)
        send(client, clicks=[f"doomed {n}" for n in range(confirmed, counts(client).made)])
        survivor.close(120)
    rows = recorded("run")
    ids = {row["id"] for row in rows if row["reward"] == 1}
    assert len(ids) == len(rows)
    assert ids >= {"before", "meanwhile", *(f"doomed {number}" for number in range(confirmed))}


@pytest.mark.skipif(sys.platform != "linux", reason="limits another process's files")
def test_decisions_that_cannot_be_stored_are_refused_and_count_once_when_sent_again():
    import resource

    flags = "--obs-dim 2 --act-dim 3 --address 127.0.0.1:0 --out run --default-reward 0"
    with serve_command(*flags.split()) as (process, address):
        client = Client(address)
        send(client, "a", "a")
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (100, resource.RLIM_INFINITY))
        with pytest.raises(grpc.RpcError, match="cannot store decisions") as refusal:
            send(client, "b", "b")
        assert refusal.value.code() is grpc.StatusCode.UNAVAILABLE
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        send(client, "b", "b", sequence=2)
    with paceline.Server(out="run", address="127.0.0.1:0", quiet=True) as server:
        assert counts(Client(server.address)).made == 2
    assert [row["id"] for row in recorded("run")] == ["a", "b"]


def test_decisions_need_a_default_reward_and_sound_values():
    with serve() as server, pytest.raises(grpc.RpcError, match="default_reward"):
        send(Client(server.address), "a")
    with serve_decisions() as server:
        client = Client(server.address)
        for bad, cause in (
            (decision("line\nbreak"), "printable"),
            (decision("a", feature=np.inf), "features"),
            (decision("a", action=3), "actions"),
            (decision("a")._replace(side=9), "sides"),
            (decision("a")._replace(probability=-1), "probabilities"),
        ):
            with pytest.raises(grpc.RpcError, match=cause):
                send(client, ["good", bad])
        with pytest.raises(grpc.RpcError, match="'error' must be finite"):
            send(client, ["good"], ["good"], error=np.nan)
        assert counts(client).made == 0


def test_decisions_are_recorded_under_a_cap_and_without_end_unless_the_user_says_otherwise():
    def chosen(**options):
        with serve(**options) as server:
            stored = stored_options(server)
        return stored.get("record"), stored.get("max_record_mb"), stored["steps"]

    assert chosen(out="run") == (None, None, 1_000_000)
    assert chosen(out="run", default_reward=0) == (True, 1024, "none")
    assert chosen(default_reward=0, record=True, steps=500) == (True, None, 500)
    assert chosen(default_reward=0, record=False) == (False, None, "none")


def test_init_from_gives_the_spaces_and_is_protected_until_a_restart_says_otherwise():
    serve(out="first").close()
    for options, expected in (({"init_from": "first"}, (0.2, True)), ({"canary": 1}, (1, False))):
        with paceline.Server(out="run", address="127.0.0.1:0", quiet=True, **options) as server:
            stored = stored_options(server)
        assert (stored["canary"], stored["auto_promote"]) == expected


@pytest.mark.parametrize("given", ["error=0.002,ms=5", '{"error": 0.002, "ms": 5}'])
def test_guardrails_can_be_a_flag_and_bring_the_safe_defaults(given):
    options = ServeOptions.parse({"guardrails": given}).with_service_defaults()
    assert options.guardrails == {"error": 0.002, "ms": 5}
    assert (options.canary, options.auto_promote) == (0.2, True)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"guardrails": "error"}, "needs its margin"),
        ({"guardrails": {"error": -1}}, "greater than 0"),
        ({"guardrails": {"error": 1}, "canary": 1}, "could stop nothing"),
        ({"guardrails": {"error": 1}, "default_reward": None}, "need default_reward"),
        ({"reward_wait": 0}, "reward_wait"),
    ],
)
def test_options_that_cannot_work_are_refused(options, cause):
    with pytest.raises(OptionError, match=cause):
        serve_decisions(**options)
