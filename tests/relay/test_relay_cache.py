"""An agent that always answers: its cache, its fallback, and a server that starts afresh."""

import socket
import time
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from relay_kit import (
    ACTIONS,
    OBS,
    OBSERVATIONS,
    free_port,
    play,
    recorded,
    serve,
    until,
)

import paceline
from paceline import Agent, PacelineError


def teach(server, agent):
    """One update."""
    version = agent.policy_version
    play(agent, 64)
    until(lambda: agent.policy_version > version)
    assert agent.policy_version == server.released_version


def test_the_fallback_plays_until_there_is_a_policy_even_within_one_episode():
    address = f"127.0.0.1:{free_port()}"
    with Agent(address, fallback=lambda obs, mask: ("rule", mask), timeout=0) as agent:
        episode = agent.episode()
        assert episode.act(OBS, [1, 0, 1]) == ("rule", [1, 0, 1])
        assert agent.act([episode], [OBS]) == [("rule", None)]
        episode.reward(1)
        assert (agent.policy_version, episode.released, episode.steps) == (-1, False, 2)
        with serve(address=address, record=True) as server:
            until(lambda: agent.status.connected)
            assert episode.act(OBS) in ACTIONS
            episode.reward(5, step=0)
            episode.reward(7, step=2)
            episode.end()
            assert episode.released
            agent.close()
    assert [(row["step"], row["reward"]) for row in recorded(server.path)] == [(2, 7)]
    assert (agent.status.sent, agent.status.dropped) == (1, 2)


def test_with_a_fallback_a_timeout_of_zero_does_not_wait_for_a_silent_server():
    def seconds_to_make_an_agent():
        began = time.monotonic()
        with Agent(f"127.0.0.1:{silent.getsockname()[1]}", fallback=lambda obs: 0, timeout=0):
            return time.monotonic() - began

    with socket.create_server(("127.0.0.1", 0)) as silent:
        # Any attempt to join would take a second. One quick try is proof, on a busy machine too.
        assert any(seconds_to_make_an_agent() < 0.9 for _ in range(5))


def test_a_cache_plays_the_last_release_without_a_server_and_its_steps_arrive_later():
    with serve(out="run") as server, Agent(server.address, cache="state/policy") as agent:
        teach(server, agent)
    learned = paceline.load("run")
    assert paceline.load("state/policy").act(OBS + 3) == learned.act(OBS + 3)
    with Agent(server.address, cache="state/policy", timeout=0.1, frozen=True) as agent:
        episode = agent.episode()
        assert [episode.act(OBS + x) for x in range(-9, 9)] == [
            learned.act(OBS + x) for x in range(-9, 9)
        ]
    with Agent(server.address, cache="state/policy", fallback=lambda obs: 9, timeout=0) as agent:
        assert (agent.policy_version, agent.status.connected) == (1, False)
        play(agent, 64)
        with serve(out="run", address=server.address):
            until(lambda: agent.policy_version == 2)


def test_an_unusable_cache_is_named_and_set_aside(caplog):
    Path("cache").write_text("somebody's notes")
    with pytest.raises(PacelineError, match="No server answered"):
        Agent(f"127.0.0.1:{free_port()}", cache="cache", timeout=0)
    assert "is not used" in caplog.text
    with serve() as server:
        Agent(server.address, cache="cache").close()
        with pytest.raises(PacelineError, match="is a folder"):
            Agent(server.address, cache=".")
    assert Path("cache.unusable").read_text() == "somebody's notes"
    other = {"action_space": spaces.Discrete(4), "fallback": lambda obs: 3, "timeout": 0}
    with Agent(server.address, cache="cache", **other) as agent:
        assert agent.episode().act(OBS) == 3
    assert "another action_space" in caplog.text


def test_a_wrong_token_is_an_error_even_with_a_fallback():
    with serve(token="right") as server, pytest.raises(PacelineError, match="token"):
        Agent(server.address, token="wrong", fallback=lambda obs: 0)


def test_a_server_on_an_empty_folder_warns_and_deleting_a_cache_accepts_it(caplog, capsys):
    with serve() as first:
        careful = Agent(first.address, cache="cache")
        teach(first, careful)
    with careful, serve(address=first.address):
        until(lambda: "init_from=" in caplog.text)
        assert f"init_from={str(Path('cache').absolute())!r}" in caplog.text
        assert "this run began from scratch" in capsys.readouterr().err
        with Agent(first.address, cache="cache") as restarted:
            assert restarted.policy_version == careful.policy_version == 1
        Path("cache").unlink()
        until(lambda: careful.policy_version == 0)
        assert "Its policy replaces version 1" in caplog.text


def test_a_cached_policy_that_has_learned_nothing_gives_way(caplog):
    with serve() as server:
        Agent(server.address, cache="cache").close()
    with serve(hidden=(8,)) as server, Agent(server.address, cache="cache") as agent:
        teach(server, agent)
    assert not caplog.text


def test_the_way_back_from_an_empty_folder_is_to_start_from_the_cache(capsys):
    with serve() as first:
        agent = Agent(first.address, cache="cache")
        teach(first, agent)
    kept = paceline.load("cache")
    with agent, serve(address=first.address, init_from="cache") as second:
        until(lambda: agent.policy_version == 0)
    restored = paceline.load(second.path)
    assert (restored.probabilities(OBS + 1) == kept.probabilities(OBS + 1)).all()
    serve(init_from="cache", out=first.path).close()
    assert "init_from is ignored" in capsys.readouterr().err


def test_a_fallback_may_be_a_stored_policy_or_random_within_the_mask():
    serve(out="run").close()
    away = {"address": f"127.0.0.1:{free_port()}", "timeout": 0}
    with pytest.raises(PacelineError, match="needs the Agent's observation_space"):
        Agent(fallback="random", **away)
    known = {"observation_space": OBSERVATIONS, "action_space": ACTIONS}
    for fallback in ({"fallback": "run"}, {"fallback": "random", **known}):
        with Agent(**fallback, **away) as agent:
            assert {agent.episode().act(OBS, [0, 1, 0]) for _ in range(20)} == {1}


def test_a_stored_fallback_must_fit_and_has_a_state_for_each_episode():
    serve(out="run", model="lstm", hidden=(8,)).close()
    away = {"address": f"127.0.0.1:{free_port()}", "timeout": 0, "fallback": "run"}
    with pytest.raises(PacelineError, match="this program has"):
        Agent(observation_space=OBSERVATIONS, action_space=spaces.Discrete(9), **away)
    alone, walk = paceline.load("run"), np.random.default_rng(0).normal(size=(40, *OBS.shape))
    expected = [alone.act(obs) for obs in walk]
    with Agent(**away) as agent:
        one, other, played = agent.episode(), agent.episode(), []
        for obs in walk:
            played.append(one.act(obs))
            other.act(-9 * obs)
    assert played == expected
