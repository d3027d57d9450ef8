"""SAC and DQN behind a server."""

import grpc
import numpy as np
import pytest
from gymnasium.spaces import Box
from relay_kit import (
    ACTIONS,
    OBS,
    OBSERVATIONS,
    Client,
    episode_message,
    metric,
    play,
    recorded,
    until,
)

import paceline
from paceline.acting.policy import file_of
from paceline.wire import relay_pb2 as pb
from paceline.wire.tensors import pack

SMALL = {"num_envs": 4, "rollout_len": 16, "hidden": (24,), "minibatch_size": 32, "quiet": True}
LEARNING = {"algo": "dqn", "learning_starts": 0, "lr": 3e-3, "tau": 0.1, "gamma": 1}
START, GOAL = np.eye(2, dtype=np.float32)


def serve(actions=ACTIONS, usual=LEARNING, **options):
    addresses = {"address": "127.0.0.1:0", "metrics_address": "127.0.0.1:0"}
    return paceline.Server(OBSERVATIONS, actions, **SMALL | usual | addresses | options)


def record_trap(agent, count):
    """At GOAL action 2 pays 10, and the others 1. But coming from START, it is forbidden there."""
    for number in range(count):
        episode = agent.episode()
        episode.record(GOAL if number % 2 else START, action := number % 3)
        if number % 2:
            episode.reward(10 if action == 2 else 1)
            episode.end()
        else:
            episode.truncate(GOAL, mask=[1, 1, 0])


def test_a_server_learns_from_a_rules_steps_and_their_final_masks(capsys):
    with serve(steps=2000) as server, paceline.Agent(server.address) as agent:
        record_trap(agent, 2000)
        run = server.wait(120)
    assert run.policy.act(GOAL) == 2
    assert [run.policy.value(GOAL), run.policy.value(START)] == pytest.approx([10, 1], abs=0.5)
    assert np.isnan(run.history[-1]["AverageEpRet"])  # which is the policy's, not the rule's
    assert "thrown away" not in capsys.readouterr().err


@pytest.mark.parametrize("again", [False, True])
def test_a_buffer_is_filled_from_an_earlier_runs_recording(again):
    with serve(usual={}, record=True, out="old") as server, paceline.Agent(server.address) as agent:
        record_trap(agent, 2000)
    assert recorded("old")[0]["final_mask"] == [True, True, False]
    if again:  # a restart finds them in its checkpoint, and does not add them twice
        serve(replay_from="old", steps=1000, out="new").close()
    with serve(replay_from="old", steps=1000, out="new") as server:
        with paceline.Agent(server.address) as agent:
            for _ in range(1000):
                play(agent, 1)
        run = server.wait(120)
    assert run.history[-1]["ReplaySize"] == 3000 + 1000
    # Near a log, the values are a little cautious.
    assert [run.policy.value(GOAL), run.policy.value(START)] == pytest.approx([10, 1], abs=1.5)
    with pytest.raises(paceline.PacelineError, match="do not fit this run"):
        paceline.train("CartPole-v1", algo="dqn", replay_from="old")


def test_fragments_of_a_recording_join_up_and_a_gap_is_not_bridged():
    with serve(usual={}, record=True, out="old") as server:
        client = Client(server.address)
        for first, ending in ((0, pb.OPEN), (3, pb.OPEN), (9, pb.TERMINATED), (0, pb.TERMINATED)):
            seen = np.repeat(np.arange(first, first + 3, dtype=np.float32)[:, None], 2, axis=1)
            heads = {"first_steps": np.array([first]), "endings": np.array([ending], np.uint8)}
            message = episode_message(3, features=seen, **heads)
            if ending == pb.OPEN:
                message.finals.features.CopyFrom(pack(seen[-1:] + 1))
            client.send(message)
    batch = paceline.read_log(server.path).transitions()
    assert batch.steps["features"][:, 0].tolist() == [0, 1, 2, 3, 4, 9, 10, 11, 0, 1, 2]
    assert batch.heads["lengths"].tolist() == [5, 3, 3]
    assert batch.finals["features"][batch.bootstrapped].tolist() == [[5, 5]]


def test_a_copy_of_a_recorded_rule_has_the_servers_layers():
    with serve(usual={}, record=True, layer_norm=True) as server:
        Client(server.address).send(episode_message(32, version=-2))
    copy = paceline.imitate(server.path, steps=32, quiet=True).policy
    assert "layer_norm" in file_of(copy).policies["agent"].spec.layers.kinds


def test_no_step_is_too_old_and_a_burst_gets_all_its_gradient_steps():
    with serve(steps=None, updates_per_step=0.5) as server:
        client = Client(server.address)
        for update in range(1, 71):
            assert not client.send(episode_message(64, version=0)).too_old
            until(lambda update=update: server.released_version == update)
        for _ in range(50):
            client.send(episode_message(100, version=0))
        until(lambda: metric(server, "steps_learned_total") == 70 * 64 + 5000)
    history = server.wait().history
    assert history[-1]["GradSteps"] == (70 * 64 + 5000) / 2
    assert np.diff([row["TotalEnvInteracts"] for row in history]).max() <= 1000


def test_a_learner_that_cannot_keep_up_takes_fewer_gradient_steps_and_drops_nothing():
    with serve(steps=60_000, minibatch_size=512, hidden=(64, 64)) as server:
        client = Client(server.address)
        for _ in range(12):
            assert client.send(episode_message(5000)).intake == pb.TAKEN
        last = server.wait(120).history[-1]
    assert last["ReplaySize"] == 60_000
    assert 1000 <= last["GradSteps"] < 30_000


def test_a_rollback_restores_the_release_and_its_buffer():
    options = {"actions": Box(-1, 1, (1,)), "usual": {"algo": "sac", "learning_starts": 0}}
    with (
        serve(canary=0.5, steps=None, **options) as server,
        paceline.Agent(server.address) as agent,
    ):
        releases = []
        for update in (1, 2):
            play(agent, 64)
            until(lambda update=update: metric(server, "policy_version") == update)
            releases.append(server.promote())
        assert server.rollback() == releases[0]
        until(lambda: metric(server, "policy_version") == 4)
        play(agent, 64)
        until(lambda: metric(server, "policy_version") == 5)
    history = server.wait().history
    assert [(row["GradSteps"], row["ReplaySize"]) for row in history] == [
        (64, 64),
        (128, 128),
        (128, 128),
    ]


def test_an_agent_that_lacks_the_distribution_is_told_so_but_the_server_can_act_for_it():
    with serve() as server:
        client = Client(server.address)
        with pytest.raises(grpc.RpcError, match=r"too old to act with a policy of dqn.*Upgrade"):
            client.call("Join", pb.JoinRequest(protocol=1, acts_locally=True))
        turn = pb.Turn(observation=[pack(OBS)], mask=pack(np.array([0, 0, 1], np.uint8)))
        assert np.frombuffer(client.act(turn).actions[0].leaves[0].data, np.int32) == 2
        empty = pack(np.zeros(3, np.uint8))
        client.act(pb.Turn(step=1, ending=pb.TRUNCATED, observation=[pack(OBS)], mask=empty))
        assert metric(server, "steps_received_total") == 1


def test_dqn_warns_of_a_truncation_that_lacks_its_mask():
    with serve() as server, paceline.Agent(server.address) as agent:
        episode = agent.episode()
        episode.act(OBS, [1, 1, 0])
        with pytest.warns(UserWarning, match="final observation's mask"):
            episode.truncate(OBS)
