"""An agent whose server comes back with a random policy, or with other spaces."""

from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from relay_kit import ACTIONS, OBS, OBSERVATIONS, free_port, play, serve, until

from paceline import Agent, PacelineError

WIDER = spaces.Box(-1, 1, (5,))
KNOWN = {"observation_space": OBSERVATIONS, "action_space": ACTIONS}


@pytest.mark.parametrize("cache", [None, "damaged"])
def test_an_agent_keeps_its_trained_policy_until_the_old_folder_is_served_again(cache, caplog):
    with serve() as first:
        agent = Agent(first.address, cache=cache)
        play(agent, 64)
        until(lambda: agent.policy_version == 1)
    with agent:
        if cache:
            until(lambda: not agent._shared.source._unsaved)
            Path(cache).write_text("no policy")
        with serve(address=first.address):
            until(lambda: "started from scratch" in caplog.text)
            assert (agent.policy_version, agent.status.connected) == (1, False)
            play(agent, 64)
        with serve(address=first.address, out=first.path):
            until(lambda: agent.policy_version == 2)


@pytest.mark.parametrize(
    "changed", [{"observations": WIDER}, {"actions": spaces.Discrete(7)}], ids=["seen", "done"]
)
def test_the_fallback_plays_while_the_server_has_other_spaces(changed, caplog):
    with serve(**changed) as server:
        agent = Agent(server.address, fallback=lambda obs: "rule", **KNOWN)
        assert (agent.episode().act(OBS), agent.policy_version) == ("rule", -1)
        assert "so the fallback acts" in caplog.text
        assert "_space of the policy" in caplog.text
    with serve(address=server.address), agent:
        until(lambda: agent.status.connected)
        assert agent.episode().act(OBS) in ACTIONS


def test_other_spaces_are_reported_even_just_after_an_outage(caplog):
    address = f"127.0.0.1:{free_port()}"
    with Agent(address, fallback=lambda obs: 0, timeout=0, **KNOWN):
        until(lambda: "cannot be used" in caplog.text)
        with serve(WIDER, address=address):
            until(lambda: "observation_space of the policy" in caplog.text, 10)


def test_the_cache_plays_while_the_server_has_other_spaces():
    with serve() as server:
        Agent(server.address, cache="cache").close()
    with serve(WIDER) as server, Agent(server.address, cache="cache", **KNOWN) as agent:
        assert agent.episode().act(OBS) in ACTIONS
        assert not agent.status.connected
        agent.close(timeout=0)


def test_an_agent_that_was_given_no_spaces_falls_back_when_its_steps_do_not_fit(caplog):
    with serve(WIDER) as server, Agent(server.address, fallback=lambda obs: "rule") as agent:
        episode = agent.episode()
        assert episode.act(OBS) == "rule"
        assert agent.act([episode], [OBS]) == ["rule"]
        episode.record(OBS, 1)
        episode.reward(1, step=0)
        episode.truncate(OBS)
        assert (episode.steps, episode.released, agent.policy_version) == (3, False, -1)
    assert (agent.status.sent, agent.status.dropped) == (0, 3)
    assert "does not fit its space" in caplog.text


def test_a_fallback_hides_no_bad_observation_once_the_policy_has_fitted():
    with serve() as server, Agent(server.address, fallback=lambda obs: "rule") as agent:
        assert agent.episode().act(OBS) in ACTIONS
        with pytest.raises(PacelineError, match="does not fit"):
            agent.episode().act(np.zeros(5))
