"""The rule as the first release, and the operator's controls, on a real server."""

from pathlib import Path

import grpc
import pytest
from relay_kit import (
    ACTIONS,
    OBS,
    OBSERVATIONS,
    Client,
    channel_to,
    episode_message,
    metric,
    serve,
    until,
)

import paceline
from paceline import Agent, PacelineError
from paceline.engines.distributions import DISTRIBUTIONS
from paceline.wire import relay_pb2 as pb
from paceline.wire.protocol import SERVICE


def rule(obs):
    return 2


def canary_of(server):
    request = pb.JoinRequest(protocol=1, acts_locally=True, rewards_only=True)
    request.distributions.extend(DISTRIBUTIONS)
    with channel_to(server.address) as channel:
        call = channel.unary_unary(f"/{SERVICE}/Join")
        return pb.JoinReply.FromString(call(request.SerializeToString(), 60)).canary


def status_of(client):
    return client.call("Status", pb.StatusRequest()).policies[0]


def learn(server, client):
    """Have the server learn once. Returns the new version."""
    before = int(metric(server, "policy_version"))
    client.caller.sequence += 1
    fragments = episode_message(64, before)
    client.call(
        "Exchange", pb.ExchangeRequest(caller=client.caller, fragments=fragments, knows_rules=True)
    )
    until(lambda: before + 1 in [server.released_version, *status_of(client).promotable])
    return before + 1


def test_the_rule_is_the_release_until_a_policy_is_promoted_and_after_the_first_rollback():
    def refused():
        for path in ("run", "run/policy.safetensors", "run/best.safetensors"):
            with pytest.raises(PacelineError, match="its release is the agents' rule"):
                paceline.load(path)
        with pytest.raises(grpc.RpcError, match="The rule is this server's release"):
            Client(server.address)

    with serve(out="run") as server:
        early = Client(server.address)
        Agent(server.address, rule=rule).close()
        canary = canary_of(server)
        assert (server.released_version, canary.share, bool(canary.trial)) == (-1, 0.2, True)
        with pytest.raises(grpc.RpcError, match="The rule is this server's release"):
            early.send(episode_message())
        version = learn(server, early)
        refused()
        with pytest.raises(PacelineError, match="The rule is the earliest release"):
            server.rollback()
        assert server.promote(version=version) == version
        assert paceline.load("run").act(OBS) in range(3)
        assert canary_of(server).rule_share == 0.03
        assert server.rollback() == -1
        refused()
    with pytest.raises(PacelineError, match="its release is the agents' rule"):
        serve(init_from="run")
    with serve(out="run", steps=64) as server:
        assert (server.released_version, canary_of(server).share) == (-1, 0.2)
        assert metric(server, "paused") == 1
        run = server.wait(60)
        assert len(run.history) == 1
        with pytest.raises(PacelineError, match="its release is the agents' rule"):
            _ = run.policy
        assert server.promote(version=version) == version


def test_a_policy_that_has_been_released_stays_and_is_tried_against_the_rule():
    with serve() as server:
        version = learn(server, Client(server.address))
        Agent(server.address, rule=rule).close()
        canary = canary_of(server)
        assert (server.released_version, canary.share, canary.rule_share) == (version, 0.2, 0.03)


def test_a_canary_of_1_that_the_user_gave_wins_over_the_rule():
    with serve(canary=1) as server:
        client = Client(server.address)
        Agent(server.address, rule=rule).close()
        server.pause()
        learn(server, client)
        assert (server.released_version, canary_of(server).share) == (-1, 0)
        server.unpause()
        assert [learn(server, client) for _ in range(2)] == [2, server.released_version]
        assert canary_of(server).rule_share == 0
        assert server.rollback() == -1
        learn(server, client)
        assert (server.released_version, canary_of(server).share) == (-1, 0)


def test_episodes_beat_the_rule_but_not_while_paused_or_after_a_rollback():
    def play_some():
        for _ in range(200):
            episode = agent.episode()
            episode.act(OBS)
            episode.reward(0 if episode.released else 1)
            episode.end()

    def progress():
        return play_some() or metric(server, "trial_progress")

    with serve(canary=0.5) as server, Agent(server.address, rule=rule) as agent:
        until(lambda: play_some() or server.released_version >= 0)
        while server.rollback() >= 0:
            pass
        until(lambda: progress() == 1)
        assert server.released_version == -1
        server.pause()
        until(lambda: all(agent.episode().act(OBS) == 2 for _ in range(100)))
        server.unpause()
        until(lambda: play_some() or server.released_version >= 0)


def test_any_kept_version_can_be_promoted_and_others_are_refused():
    with serve(out="run", canary=0.5) as server:
        client = Client(server.address)
        for _ in range(3):
            learn(server, client)
        assert [server.promote(version=version) for version in (3, 2, 0)] == [3, 2, 0]
        assert server.rollback() == 2
        for wrong, reason in ((9, "Name one of these: 0, 3"), (-1, "not kept"), ("3", "whole")):
            with pytest.raises(PacelineError, match=reason):
                server.promote(version=wrong)
        with pytest.raises(PacelineError, match="write version="):
            server.promote(3)
        server.pause()
    with serve(out="run") as server:
        assert (server.released_version, canary_of(server).share) == (2, 0)
        assert server.promote(version=3) == 3
    assert Path("run/releases/policy=agent/version-0.safetensors").exists()


def test_versions_that_only_watched_recorded_decisions_give_way_to_the_rule():
    options = {"algo": "bandit", "default_reward": 0.0, "address": "127.0.0.1:0", "quiet": True}
    with paceline.Server(OBSERVATIONS, ACTIONS, **options) as server:
        with Agent(server.address) as recorder:
            for number in range(200):
                recorder.record(number, OBS, number % 3)
                recorder.reward(number, 1.0)
        until(lambda: server.released_version > 0)
        Agent(server.address, rule=rule).close()
        assert (server.released_version, canary_of(server).share) == (-1, 0.2)
