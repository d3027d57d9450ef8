"""Episodes that never get an ending: let go of, left idle, or open when an end closes."""

import gc

import numpy as np
import pytest
from relay_kit import OBS, Client, metric, recorded, serve, until

from paceline import Agent
from paceline.relay.server.transport import inference
from paceline.wire import relay_pb2 as pb
from paceline.wire.tensors import pack


@pytest.mark.parametrize("algo", ["ppo", "vpg"])
def test_a_click_rate_is_learned_right_where_only_clicked_episodes_are_ended(algo):
    with serve(algo=algo, steps=240, max_lag=1000) as server, Agent(server.address) as agent:
        for number in range(240):
            episode = agent.episode()
            episode.act(OBS)
            if number % 4 == 0:
                episode.reward(1)
                episode.end()
        del episode
        until(lambda: agent.status.sent == 240, 10)
        history = server.wait().history
    assert sum(row["Episodes"] for row in history) == 240
    assert sum(row["Episodes"] * row["AverageEpRet"] for row in history) == pytest.approx(60)


@pytest.mark.parametrize("await_rewards", [False, True])
def test_an_episode_that_the_garbage_collector_frees_ends_with_its_rewards(await_rewards):
    with serve(record=True) as server, Agent(server.address, await_rewards=await_rewards) as agent:
        session = [agent.episode()]
        session.append(session)
        for step in range(3):
            session[0].act(OBS)
            session[0].reward(step + 1)
        del session
        gc.collect()
        until(lambda: agent.status.sent == 3, 10)
    rows = [(row["reward"], row["terminated"]) for row in recorded(server.path)]
    assert rows == [(1, False), (2, False), (3, True)]


@pytest.mark.parametrize("await_rewards", [False, True])
@pytest.mark.parametrize("algo", ["ppo", "vpg"])
def test_closing_an_agent_sends_every_step_and_invents_no_ending_for_a_long_episode(
    algo, await_rewards
):
    with serve(algo=algo, record=True) as server:
        with Agent(server.address, await_rewards=await_rewards) as agent:
            decision, long = agent.episode(), agent.episode()
            for episode in (decision, long, long, long):
                episode.act(OBS)
                episode.reward(2)
        assert (agent.status.sent, agent.status.dropped) == (4, 0)
    rows = [(row["reward"], row["terminated"]) for row in recorded(server.path)]
    assert rows == [(2, True), (2, False), (2, False), (2, False)]


def test_a_let_go_step_that_awaits_its_reward_expires_and_is_counted():
    with serve() as server, Agent(server.address, await_rewards=True) as agent:
        agent.episode().act(OBS)
    assert (agent.status.sent, agent.status.dropped, agent.status.expired) == (0, 1, 1)


def turn(episode, step, reward=None, *, acts=True):
    rewards = [] if reward is None else [pb.Reward(value=reward)]
    observation = [pack(np.zeros(2, np.float32))] if acts else []
    return pb.Turn(episode=episode, step=step, rewards=rewards, observation=observation)


@pytest.mark.parametrize("algo", ["ppo", "vpg"])
def test_a_server_ends_the_episodes_that_a_client_has_left_without_another_call(algo, monkeypatch):
    with serve(algo=algo, record=True) as server:
        client = Client(server.address)
        client.act(turn(0, 0), turn(1, 0))
        client.act(turn(1, 1, reward=5, acts=False))
        monkeypatch.setattr(inference, "IDLE_SECONDS", 0.0)
        until(lambda: metric(server, "steps_received_total") == 2, 10)
    rows = [(row["reward"], row["terminated"]) for row in recorded(server.path)]
    assert rows == [(0, True), (5, True)]


def test_a_closing_server_keeps_the_steps_of_the_episodes_that_it_acts_for():
    with serve(record=True) as server:
        client = Client(server.address)
        client.act(turn(0, 0))
        client.act(turn(0, 1, reward=3))
        client.act(turn(0, 2, reward=4, acts=False))
    assert [row["reward"] for row in recorded(server.path)] == [3, 4]
