"""Candidates through the relay: agents, the server's own acting, and recordings."""

from pathlib import Path

import grpc
import numpy as np
import pytest
from gymnasium.spaces import Discrete
from offers import AS_SEQUENCE, Offers, as_box, dearest, observation, some_rows
from relay_kit import SMALL, Client, free_port, recorded, serve, until

import paceline
from paceline import PacelineError
from paceline.acting.policy import file_of
from paceline.wire import relay_pb2 as pb
from paceline.wire.tensors import pack, unpack


def play(agent, env, gives_final_mask):
    (obs, info), episode, truncated = env.reset(), agent.episode(), False
    while not truncated:
        obs, reward, _, truncated, info = env.step(episode.act(obs, info.get("action_mask")))
        episode.reward(reward)
    episode.truncate(obs, info.get("action_mask") if gives_final_mask else None)


@pytest.mark.parametrize("form", ["list", "box"])
def test_a_server_learns_from_rows_and_a_frozen_agent_takes_any_number(form):
    env, many = Offers(form), observation(some_rows(30))
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    with serve(*spaces.values(), steps=64, out="run") as server:
        with paceline.Agent(server.address, **spaces) as agent:
            with pytest.raises(PacelineError, match=r"30 candidates.*allows only 4"):
                agent.episode().act(many)
            with pytest.raises(PacelineError, match="has no candidates"):
                agent.episode().act(observation([]))
            for number in range(22):
                play(agent, env, gives_final_mask=number % 2)
        policy = server.wait().policy
        with paceline.Agent(server.address, frozen=True) as agent:
            episodes, few = [agent.episode(), agent.episode()], observation(some_rows(3))
            expected = policy.act_batch([many, few])
            assert agent.act(episodes, [many, few]) == expected
            assert [episodes[0].act(obs) for obs in (many, few)] == expected
            episodes[0].truncate(many)
            assert episodes[0].steps == 3


def test_the_server_acts_on_rows_for_other_clients():
    Path("server.toml").write_text(
        'action_space = {type = "Discrete", n = 4}\n[observation_space]\ntype = "Dict"\n'
        'items = {candidates = {type = "Sequence", item = {type = "Box", shape = [2]}}}'
    )
    with paceline.Server(config="server.toml", address="127.0.0.1:0", **SMALL) as server:
        client = Client(server.address)

        def act(rows, frozen=False):
            turn = pb.Turn(episode=client.caller.sequence, observation=[pack(rows)])
            return unpack(client.act(turn, frozen=frozen).actions[0].leaves[0], "action")

        assert act(some_rows(1)) == 0
        assert act(some_rows(30), frozen=True) in range(30)
        for rows, words in [(some_rows(5), "allows only 4"), (np.ones((2, 3)), "wrong width")]:
            with pytest.raises(grpc.RpcError, match=words):
                act(rows)


def test_an_mlps_recording_is_read_as_rows_with_more_room():
    rows, mask = some_rows(4), np.array([True, False, True, True])
    with serve(as_box(4), Discrete(4), model="mlp", record=True, out="run") as server:
        with paceline.Agent(server.address) as agent:
            episode = agent.episode()
            episode.record(observation(rows), 2, mask)
            episode.end()
        until(lambda: recorded("run"))
    policy = paceline.imitate("run", model="candidates", steps=64, quiet=True).policy
    specs = {name: spec.with_rows(6) for name, spec in file_of(policy).specs.items()}
    (step,) = paceline.read_log("run").transitions(specs["agent"]).steps
    assert specs["agent"].candidate_rows.of(step["features"])[:4].tolist() == rows.tolist()
    assert step["masks"].tolist() == [*mask, False, False]


def test_a_fallback_rule_gets_the_rows_and_a_mask_for_them():
    spaces = {"observation_space": AS_SEQUENCE, "action_space": Discrete(4)}
    with paceline.Agent(f"127.0.0.1:{free_port()}", **spaces, fallback=dearest, timeout=0) as agent:
        for rows in (some_rows(2), some_rows(30)):
            assert agent.episode().act(observation(rows)) == rows[:, 0].argmax()
