"""Releases: the canary, promotion, rollback, and what the operator sees."""

import itertools
import time
from contextlib import ExitStack
from pathlib import Path

import grpc
import numpy as np
import pytest
from gymnasium import spaces
from relay_kit import (
    ACTIONS,
    OBS,
    OBSERVATIONS,
    Client,
    episode_message,
    metric,
    play,
    recorded,
    serve,
    serve_command,
    until,
)

import paceline
from paceline import Agent, PacelineError
from paceline.cli import main
from paceline.relay.server.releases.control import Releases
from paceline.wire import relay_pb2 as pb
from paceline.wire.tensors import pack, unpack


def latest_of(address):
    """The weights that the canary plays."""
    joined = Client(address).call("Join", pb.JoinRequest(protocol=1, acts_locally=True))
    wanted = joined.canary.latest
    return next((w for w in joined.canary.weights if w.version == wanted), joined.weights)


def update(address):
    """Have the server learn once. Returns the new version."""
    before = latest_of(address).version
    Client(address, name=str(time.time_ns())).send(episode_message(64, before))
    until(lambda: latest_of(address).version > before)
    return latest_of(address).version


def versions_by_episode(path):
    episodes = {}
    for row in recorded(path):
        if len(row["client"]) == 32 or row["client"] == "tester":
            episodes.setdefault(row["episode"], []).append(row["version"])
    return episodes


def test_a_share_of_episodes_plays_the_canary_and_each_keeps_its_side():
    with serve(canary=0.25, record=True) as server:
        update(server.address)
        with Agent(server.address) as agent:
            episodes = [agent.episode() for _ in range(600)]
            sides = [episode.released for episode in episodes]
            for episode in episodes:
                episode.act(OBS)
            agent.act(episodes, [OBS] * 600)
            for episode in episodes:
                episode.end()
            assert sides == [episode.released for episode in episodes]
            assert agent.policy_version == server.released_version == 0
    assert np.mean(sides) == pytest.approx(0.75, abs=0.09)
    assert versions_by_episode(server.path) == {n: [1 - s] * 2 for n, s in enumerate(sides)}


def test_an_endless_episode_is_assigned_in_blocks():
    with serve(canary=0.5, block_steps=5) as server, Agent(server.address) as agent:
        episode, sides = agent.episode(), []
        for _ in range(1000):
            episode.act(OBS)
            sides.append(episode.released)
    blocks = np.reshape(sides, (-1, 5))
    assert (blocks == blocks[:, :1]).all()
    assert blocks.mean() == pytest.approx(0.5, abs=0.18)


def test_the_server_acts_by_side_too_and_frozen_clients_get_the_release():
    def begin(first, **flags):
        turns = [pb.Turn(episode=first + n, observation=[pack(OBS)]) for n in range(600)]
        return [action.canary for action in client.act(*turns, **flags).actions]

    with serve(canary=0.25, record=True) as server:
        update(server.address)
        client = Client(server.address)
        sides = begin(0)
        client.act(*(pb.Turn(episode=n, step=1, ending=pb.TERMINATED) for n in range(600)))
        assert not any(begin(600, frozen=True))
        with Agent(server.address, frozen=True) as agent:
            assert all(agent.episode().released for _ in range(100))
        # A client that ignores the canary lists no versions in `held`.
        reply = client.call("Exchange", pb.ExchangeRequest(caller=client.caller, version=1))
        assert (reply.HasField("weights"), reply.weights.version) == (True, 0)
        assert not reply.HasField("canary")
    assert np.mean(sides) == pytest.approx(0.25, abs=0.09)
    assert versions_by_episode(server.path) == {n: [int(s)] for n, s in enumerate(sides)}


def test_no_canary_plays_while_the_server_is_away():
    def all_released():
        return all(agent.episode().released for _ in range(100))

    with serve(canary=0.9) as server:
        agent = Agent(server.address)
        assert not all_released()
    with agent:
        until(all_released, 30)
        assert not agent.status.connected


def test_a_rollback_restores_the_previous_release_for_all_and_learning_restarts_from_it():
    with serve(canary=0.25, lr=0.01) as server, ExitStack() as stack:
        with pytest.raises(PacelineError, match="none to go back to"):
            server.rollback()
        assert server.promote() == 0
        assert update(server.address) == server.promote() == 1
        good = unpack(latest_of(server.address).parameters, "")
        update(server.address)
        second = unpack(latest_of(server.address).parameters, "")
        for _ in range(3):
            update(server.address)
        assert server.promote() == server.released_version == 5
        agents = [stack.enter_context(Agent(server.address)) for _ in range(5)]
        assert server.rollback() == server.released_version == 1
        until(lambda: {agent.policy_version for agent in agents} == {1}, 10)
        assert latest_of(server.address).version == 1
        until(lambda: metric(server, "policy_version") == 7)
        assert update(server.address) == 8
        again = unpack(latest_of(server.address).parameters, "")
        assert not np.allclose(again, good, atol=1e-3)
        np.testing.assert_allclose(again, second, atol=1e-4)
        assert server.rollback() == 0
    with pytest.raises(PacelineError, match="closed"):
        server.promote()


def test_by_default_every_update_is_a_release_and_the_last_can_be_undone():
    with serve(out="run", steps=128) as server, Agent(server.address) as agent:
        assert [update(server.address), update(server.address)] == [1, server.released_version]
        assert agent.episode().released
        server.wait()
        assert server.rollback() == 1
        until(lambda: agent.policy_version == 1)
    with serve(out="run", steps=256) as server:
        assert server.released_version == 1


def test_releases_survive_a_kill_and_the_commands_need_the_admin_token(capsys, monkeypatch):
    def command(*words, code=0):
        assert main(words) == code
        return "".join(capsys.readouterr())

    flags = "--obs-dim 2 --act-dim 3 --num-envs 4 --rollout-len 16 --address 127.0.0.1:0 --out run"
    with serve_command(*flags.split(), "--canary", 0.1, "--admin-token", "boss") as (process, at):
        for version in (1, 2):
            update(at)
            assert "admin token" in command("promote", at, "--admin-token", "agent", code=1)
            assert f"Version {version} is released" in command("promote", at, "--admin-token=boss")
        released = latest_of(at)
        update(at)
        process.kill()

    again = {"out": "run", "address": "127.0.0.1:0"}
    with paceline.Server(**again, allow_no_token=True) as server:
        joined = Client(server.address).call("Join", pb.JoinRequest(protocol=1, acts_locally=True))
        assert (server.released_version, joined.weights) == (2, released)
        assert "without an admin token" in command("rollback", server.address, code=1)
        assert update(server.address) > 3
    monkeypatch.setenv("PACELINE_ADMIN_TOKEN", "boss")
    with paceline.Server(**again, token="agent") as server:
        assert "Version 1 is released, in place of version 2" in command("rollback", server.address)
        status = command("status", server.address)
        assert "released version 1" in status
        assert all(text in status for text in ("Released version 2", "Rolled back from version 2"))
    silence = command("status", server.address, code=1)
    assert "No server answered" in silence
    assert "finished starting" in silence
    assert paceline.load("run/releases/policy=agent/version-1.safetensors").act(OBS) in ACTIONS
    assert "boss" not in Path("run/config.toml").read_text()


def test_each_named_policy_has_its_own_releases():
    with serve({"a": OBSERVATIONS, "b": OBSERVATIONS}, ACTIONS, canary=0.5) as server:
        with Agent(server.address, policy="b") as agent:
            play(agent, 64)
        with pytest.raises(PacelineError, match=r"one of \['a', 'b'\]"):
            server.promote()
        until(lambda: server.promote("b") == 1)
        assert server.released_version == {"a": 0, "b": 1}


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"auto_promote": True, "canary": 1}, "canary cannot be 1"),
        ({"canary": 1.5}, "canary cannot be 1.5"),
        ({"token": "same", "admin_token": "same"}, "the same as token"),
    ],
)
def test_releases_that_could_not_work_are_refused(options, reason):
    with pytest.raises(PacelineError, match=reason):
        serve(**options)


def play_sides(agent, reward, count=100):
    for _ in range(count):
        episode = agent.episode()
        episode.reward(reward(episode.released, episode.act(OBS)))
        episode.end()


def test_a_better_candidate_is_promoted_by_itself():
    options = {"canary": 0.5, "auto_promote": True, "lr": 0.01}
    with serve(actions=spaces.Discrete(2), **options) as server, Agent(server.address) as agent:
        until(lambda: play_sides(agent, lambda _, action: action) or agent.policy_version)
        released = paceline.load(
            server.path / "releases/policy=agent" / f"version-{agent.policy_version}.safetensors"
        )
    assert released.act(OBS) == 1
    assert "as better: it scored" in (server.path / "run.log").read_text()


def test_episodes_that_the_server_acts_for_decide_a_trial_too():
    def play_some():
        numbers = [next(counter) for _ in range(200)]
        reply = client.act(*(pb.Turn(episode=n, observation=[pack(OBS)]) for n in numbers))
        rewards = [[pb.Reward(value=action.canary)] for action in reply.actions]
        ends = zip(numbers, rewards, strict=True)
        client.act(*(pb.Turn(episode=n, step=1, rewards=r, ending=pb.TERMINATED) for n, r in ends))

    with serve(canary=0.5, auto_promote=True) as server:
        client, counter = Client(server.address), itertools.count()
        until(lambda: play_some() or server.released_version, 60)
    assert "scored 1 in" in (server.path / "run.log").read_text()


def test_a_clearly_worse_candidate_takes_learning_back_and_the_metrics_show_why():
    with serve(canary=0.5, auto_promote=True) as server, Agent(server.address) as agent:
        log = server.path / "run.log"
        until(lambda: play_sides(agent, lambda released, _: released) or "Took" in log.read_text())
        assert server.released_version == 0
        assert metric(server, "mean_return", side="released") > 0.3
        assert metric(server, "reward_per_step", side="released") > 0.3


def test_a_release_that_learning_has_left_behind_plays_on_without_counting_as_dropped():
    with serve(canary=0.5, max_lag=1) as server:
        for _ in range(2):
            update(server.address)
        client = Client(server.address)
        assert client.send(episode_message(64, 0)).too_old == 0
        assert (metric(server, "steps_dropped_total"), metric(server, "queue_steps")) == (0, 0)
        update(server.address)
        assert client.send(episode_message(64, 1)).too_old == 64


@pytest.fixture
def score_reports(monkeypatch):
    """The Score requests that the server has dealt with. It merges scores at each of them."""

    def score(releases, report):
        original(releases, report)
        reports.append(report)

    reports, original = [], Releases.score
    monkeypatch.setattr(Releases, "score", score)
    monkeypatch.setattr("paceline.relay.server.releases.outcomes._SECONDS_BETWEEN_MERGES", 0)
    return reports


@pytest.mark.usefixtures("score_reports")
def test_scores_count_in_the_order_in_which_their_episodes_began():
    def report(client, candidates, released, age, **open_block):
        scores = [(True, candidates), (False, released), (False, released)] * 100
        scores = [pb.BlockScore(candidate=side, total=total, age=age) for side, total in scores]
        request = pb.ScoreRequest(caller=client.caller, trial=trial, scores=scores, **open_block)
        client.call("Score", request)

    with serve(canary=0.5, auto_promote=True) as server:
        update(server.address)
        slow, quick = Client(server.address, "slow"), Client(server.address, "quick")
        trial = slow.call("Join", pb.JoinRequest(protocol=1, acts_locally=True)).canary.trial
        slow.call("Score", pb.ScoreRequest(caller=slow.caller, trial=trial, open_age=60))
        report(quick, 1, 0, age=1, open_age=0)
        assert server.released_version == 0
        with pytest.raises(grpc.RpcError, match="totals of scores"):
            report(slow, np.nan, 0, age=60)
        report(slow, 0, 1, age=60)
        assert server.released_version == 0
        assert "clearly worse" in (server.path / "run.log").read_text()


def test_an_agent_holds_scores_back_behind_an_earlier_open_episode(score_reports):
    with serve(canary=0.5, auto_promote=True, steps=64) as server:
        Client(server.address).send(episode_message(64))
        server.wait()
        with Agent(server.address) as agent:
            slow = next(episode for episode in iter(agent.episode, None) if episode.released)
            slow.act(OBS)
            play_sides(agent, lambda released, _: not released, 600)
            # The next report may have been filled too early, but the one after it cannot.
            enough = len(score_reports) + 2
            until(lambda: len(score_reports) >= enough)
            assert not any(report.scores for report in score_reports)
            assert server.released_version == 0
            slow.end()
            until(lambda: server.released_version == 1, 10)
