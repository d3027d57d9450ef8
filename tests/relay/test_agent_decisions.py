"""`Agent.decide`, `reward` and `record`, and the rule, against real servers."""

import threading
import uuid
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Sequence
from relay_kit import ACTIONS, OBS, OBSERVATIONS, Client, free_port, recorded, serve, until

from paceline import Agent, PacelineError, Server
from paceline.relay.client.connection import Connection
from paceline.wire import relay_pb2 as pb
from paceline.wire.protocol import CallError
from paceline.wire.tensors import pack

ROWS = Dict({"user": Box(-9, 9, (1,)), "candidates": Sequence(Box(-9, 9, (2,)), stack=True)})
OFFERED = {"user": [1], "candidates": [[0, 1], [2, 3], [4, 5]]}


def serve_bandit(observations=OBSERVATIONS, actions=ACTIONS, **options):
    usual = {"algo": "bandit", "default_reward": 0.0, "address": "127.0.0.1:0", "quiet": True}
    return Server(observations, actions, **usual | options)


def two(obs):
    return 2


def status_of(server):
    connection = Connection(server.address, None, False)
    return connection.call_and_close("Status", pb.StatusRequest(), pb.StatusReply).policies[0]


def decisions_in(server, count):
    """The recorded decisions by id, once `count` of them are settled."""
    until(lambda: status_of(server).decisions.rewarded == count)
    server.close()
    rows = pq.read_table(server.path / "episodes").to_pylist()
    assert len(rows) == count
    return {row["id"]: row for row in rows}


def test_another_agent_rewards_decisions_made_in_many_threads():
    actions, special = {}, uuid.uuid4()
    with serve_bandit(ROWS, Discrete(4)) as server:
        with Agent(server.address) as agent, Agent(server.address) as clicks:

            def work(first):
                for number in range(first, first + 100):
                    obs = OFFERED | {"user": [number]}
                    actions[number] = agent.decide(number, obs, mask=[1, 0, 1])
                    clicks.reward(str(number), number, latency=np.float32(2))

            threads = [threading.Thread(target=work, args=(first,)) for first in (0, 100, 200)]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
            agent.record(special, OFFERED, 1, probability=0.25)
            agent.record("unknown", OFFERED, 1)
            clicks.reward(str(special), 1)
            clicks.reward("unknown", 1)
        assert (agent.status.sent, clicks.status.rewards_sent) == (302, 302)
        rows = decisions_in(server, 302)
    assert set(actions.values()) == {0, 2}
    for number, action in actions.items():
        row = rows[str(number)]
        assert (row["action"], row["reward"], row["features"][0]) == (action, number, number)
        assert 0 < row["probability"] <= 1
    assert (rows[str(special)]["probability"], rows["unknown"]["probability"]) == (0.25, None)


def test_bad_calls_name_their_fault_and_send_nothing():
    def rule(obs, mask):
        assert mask.tolist() in ([True, True, True], [True, False, True])
        return {1: 1, 2: 3, 3: "left"}[obs["user"][0]]

    with serve_bandit(ROWS, Discrete(4), guardrails={"error": 0.1}) as server:
        agent = Agent(server.address, rule=rule)
        for call, message in [
            (lambda: agent.decide("a", {"user": [1]}), "observation at 'candidates'"),
            (lambda: agent.decide("a", OFFERED | {"user": [np.nan]}), "must be finite"),
            (lambda: agent.decide("a", OFFERED, [0, 0, 0]), "forbids them all"),
            (lambda: agent.decide("a", OFFERED, [1, 0, 1]), "rule chose.*forbids the action 1"),
            (lambda: agent.decide("a", OFFERED | {"user": [2]}), "rule.*no such candidate"),
            (lambda: agent.decide("a", OFFERED | {"user": [3]}), "rule.*'left' does not fit"),
            (lambda: agent.decide("a", OFFERED | {"user": [4]}), r"rule raised KeyError\(4\)"),
            *[(lambda id_=id_: agent.decide(id_, OFFERED), "id must") for id_ in ("", None, 0.5)],
            (lambda: agent.reward("x" * 129, 1, error=0), "id must"),
            (lambda: agent.reward("a", 1), "lacks 'error'"),
            (lambda: agent.reward("a", 1, error="no"), "metric 'error' must be one number"),
            (lambda: agent.reward("a", np.inf, error=0), "must be finite"),
            (lambda: agent.record("a", OFFERED, 0, probability=0), "probability must"),
            (lambda: agent.record("a", OFFERED, 3), "no such candidate"),
            (lambda: agent.episode().record(OFFERED, 0, probability=2), "probability must"),
            (lambda: Agent(server.address, rule="best"), "rule must be a function"),
        ]:
            with pytest.raises(PacelineError, match=message):
                call()
        agent.close()
        assert (agent.status.sent, agent.status.rewards_sent, agent.status.dropped) == (0, 0, 0)
        with pytest.raises(PacelineError, match="closed"):
            agent.decide("a", OFFERED)
    with serve() as server, Agent(server.address) as agent:  # noqa: SIM117
        with pytest.raises(PacelineError, match="default_reward"):
            agent.decide("a", OBS)


def test_what_is_decided_before_a_server_exists_or_while_it_is_away_counts_once():
    address, obs = f"127.0.0.1:{free_port()}", [0, 0]

    def decide(first, agent):
        for number in range(first, first + 20):
            obs[0] = number  # the agent must have copied the earlier ones
            agent.decide(number, obs)
            agent.reward(number, number)

    with Agent(address, rule=two, timeout=0) as agent:
        decide(0, agent)
        assert agent.status.buffered == 40
        with serve_bandit(address=address, out="run"):
            until(lambda: not agent.status.buffered)
            decide(20, agent)
        decide(40, agent)
        with serve_bandit(address=address, out="run") as server:
            rows = decisions_in(server, 60)
    assert all(row["features"][0] == row["reward"] == int(id_) for id_, row in rows.items())
    assert [rows["0"][key] for key in ("side", "version", "probability")] == ["rule", -1, 1]
    assert agent.status.dropped == 0


def test_an_upload_whose_reply_is_lost_counts_once(monkeypatch):
    call, lost = Connection.call, []

    def lose_first_reply(self, method, request, *rest):
        reply = call(self, method, request, *rest)
        if method == "Exchange" and request.rewards and not lost:
            lost.append(request)
            raise CallError("The connection broke.", "UNAVAILABLE")
        return reply

    monkeypatch.setattr(Connection, "call", lose_first_reply)
    with serve_bandit() as server:
        with Agent(server.address) as agent:
            agent.decide("a", OBS)
            agent.reward("a", 1)
            until(lambda: not agent.status.buffered)
        until(lambda: status_of(server).decisions.rewarded)
        assert lost
        assert status_of(server).decisions == pb.DecisionCounts(made=1, rewarded=1)


def test_a_full_buffer_drops_the_oldest_decisions_and_keeps_the_rewards():
    address = f"127.0.0.1:{free_port()}"
    with Agent(address, rule=two, timeout=0, buffer_steps=5) as agent:
        agent.reward(19, 1)
        for number in range(20):
            agent.decide(number, OBS)
        assert (agent.status.buffered, agent.status.dropped) == (6, 15)
        clicks = Agent(address, rewards_only=True, timeout=0)
        for number in range(15, 19):
            clicks.reward(number, 0)
        with pytest.raises(PacelineError, match="rewards only"):
            clicks.decide("a", OBS)
        with serve_bandit(address=address) as server, clicks:
            rows = decisions_in(server, 5)
    assert [rows[str(number)]["reward"] for number in range(15, 20)] == [0, 0, 0, 0, 1]


def test_rewards_wait_for_a_learner_that_is_behind_but_not_for_a_server_that_is_away(monkeypatch):
    naps, may_learn = [], threading.Event()
    clock = SimpleNamespace(monotonic=lambda: 0.0, sleep=naps.append)
    monkeypatch.setattr("paceline.relay.client.brake.time", clock)

    def naps_in(count):
        naps.clear()
        for _ in range(count):
            agent.decide(id_ := uuid.uuid4(), OBS)
            agent.reward(id_, 1)
        return len(naps)

    server = serve_bandit(callback=lambda row: may_learn.wait(60))
    with server, Agent(server.address) as agent:
        assert naps_in(200) == 0
        until(lambda: naps_in(100) == 100 and status_of(server).queued > 1000)
        until(lambda: not agent.status.buffered)
        assert naps_in(20) == 20
        assert max(naps) <= 0.01
        may_learn.set()
        server.close()
        until(lambda: not agent.status.connected)
        assert naps_in(600) == 0
        agent.close(timeout=0)


def test_while_the_rule_is_the_release_only_clients_with_one_may_act():
    with serve_bandit(canary=0) as server:
        early = Agent(server.address, cache="policy")
        backed = Agent(server.address, fallback=lambda obs: 1)
        client = Client(server.address)
        assert Path("policy").exists()
        with early, backed, Agent(server.address, rule=two) as agent:
            assert {agent.decide(number, OBS) for number in range(30)} == {2}
            until(lambda: early.policy_version == backed.policy_version == -1)
            for call in (
                lambda: Agent(server.address),
                lambda: early.decide("a", OBS),
                lambda: early.episode().act(OBS),
            ):
                with pytest.raises(PacelineError, match="rule"):
                    call()
            with pytest.raises(Exception, match="rule is this server's release"):
                client.act(pb.Turn(observation=[pack(OBS)]))
            assert backed.decide("b", OBS) == backed.episode().act(OBS) == 1
            until(lambda: not Path("policy").exists())
            with Agent(server.address, rule=two, frozen=True) as frozen:
                assert frozen.decide("c", OBS) == 2
            with Agent(server.address, rewards_only=True) as clicks:
                for number in range(30):
                    (clicks if number % 2 else early).reward(number, 1)
            rows = decisions_in(server, 30)
    assert {(row["side"], row["probability"]) for row in rows.values()} == {("rule", 1)}


def test_an_open_episode_follows_the_release_from_the_rule_to_a_policy_and_back():
    def actions_of(episode):
        return {episode.act(OBS) for _ in range(40)}

    with serve(canary=0, record=True) as server:
        with Agent(server.address, rule=two) as agent:
            episode, other = agent.episode(), agent.episode()
            assert episode.released
            assert actions_of(episode) == {2}
            assert agent.act([episode, other], [OBS, OBS]) == [2, 2]
            other.record(OBS, 0, probability=0.5)
            other.record(OBS, 1, probability=1)
            other.record(OBS, 1)
            server.promote()
            until(lambda: agent.policy_version >= 0)
            assert len(actions_of(episode)) == 3
            server.rollback()
            until(lambda: agent.policy_version == -1)
            assert actions_of(episode) == {2}
        steps = recorded(server.path)
    assert [step["probability"] for step in steps[-3:]] == [pytest.approx(0.5), 1, None]
