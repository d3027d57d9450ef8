"""The wire, as a client in another language meets it."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from gymnasium import spaces
from relay_kit import OBS, Client, episode_message, metric, play, recorded, serve

from paceline import Agent
from paceline.wire import relay_pb2 as pb
from paceline.wire.tensors import pack, unpack


def refusal(call, *arguments, **keywords):
    with pytest.raises(grpc.RpcError) as caught:
        call(*arguments, **keywords)
    return caught.value.code().name, caught.value.details()


def test_a_bad_message_costs_only_its_sender_an_error():
    ones = np.ones((4, 1), np.float32)
    with serve(steps=64) as server:
        client = Client(server.address)
        for change, reason in (
            ({"rewards": np.array([0, 0, np.nan, 0], np.float32)}, "rewards[2] is nan"),
            ({"features": np.full((4, 2), 1e30, np.float32)}, "inputs.features[0, 0] is 1"),
            ({"features": np.zeros((4, 3), np.float32)}, "must be float32 [4, 2]"),
            ({"features": np.zeros((4, 2))}, "not float64"),
            ({"log_probs": None}, "log_probs is missing"),
            ({"actions": 3 * ones}, "chooses [3.0]"),
            ({"actions": ones / 2}, "whole number"),
            ({"masks": np.tile([False, True, True], (4, 1))}, "forbidden by its own mask"),
            ({"lengths": np.array([2**40])}, "lengths[0]"),
            ({"versions": np.full(4, -1)}, "versions[0] is -1"),
            ({"endings": np.array([pb.TRUNCATED], np.uint8)}, "needs its final observation"),
        ):
            code, details = refusal(client.send, episode_message(**change))
            assert (code, reason in details) == ("INVALID_ARGUMENT", True), details
        assert refusal(client.call, "Exchange", b"\x80\x04\x95")[0] == "INVALID_ARGUMENT"
        assert metric(server, "steps_received_total") == 0
        with Agent(server.address) as agent:
            play(agent, 64)
        assert server.wait().history[0]["AverageEpRet"] == 64


@pytest.mark.parametrize("activation", ["tanh", "relu"])
def test_the_most_extreme_numbers_allowed_do_not_end_the_run(activation):
    signs = np.random.default_rng(0).choice(np.float32([-1e12, 0, 1e12]), (64, 5))
    extremes = {"features": signs[:, :2], "actions": signs[:, 2:3], "masks": None}
    extremes |= {"log_probs": signs[:, 3], "rewards": signs[:, 4]}
    options = {"activation": activation, "steps": 192, "epochs": 4}
    with serve(actions=spaces.Box(-1, 1, (1,)), **options) as server:
        client = Client(server.address)
        for _ in range(3):
            client.send(episode_message(64, **extremes))
        assert np.isfinite(server.wait().policy.act(OBS)).all()


def test_an_oversized_message_is_refused_and_an_agent_never_makes_one():
    with serve(max_message_mb=0.01, steps=2000, rollout_len=1000, reward_window=2000) as server:
        assert (
            refusal(Client(server.address).send, episode_message(2000))[0] == "RESOURCE_EXHAUSTED"
        )
        with Agent(server.address) as agent:
            play(agent, 2000)
        assert server.wait().history[0]["EpLen"] == 2000


def turn(episode, step, obs=OBS, rewards=(), mask=None, ending=pb.OPEN):
    return pb.Turn(
        episode=episode,
        step=step,
        observation=[] if obs is None else [pack(np.asarray(obs))],
        rewards=[pb.Reward(value=value, step=earned_at) for value, earned_at in rewards],
        mask=mask and pack(np.array(mask)),
        ending=ending,
    )


def actions_in(reply):
    return [unpack(a.leaves[0], "action").item() if a.leaves else None for a in reply.actions]


def test_the_server_acts_with_masks_and_late_rewards_and_answers_a_resend_alike():
    with serve(record=True) as server:
        client = Client(server.address)
        begun = client.act(turn(0, 0, mask=[0, 0, 1]), turn(1, 0, mask=[0, 1, 0]))
        assert actions_in(begun) == [2, 1]
        second = turn(0, 1, [1, 2], rewards=[(1, None)])
        assert client.act(second, sequence=2) == client.act(second, sequence=2)
        last = turn(0, 2, [3.0, 4.0], rewards=[(5, None), (2, 0)], ending=pb.TRUNCATED)
        assert actions_in(client.act(last, turn(1, 1, None, [(9, None)]))) == [None, None]
        client.act(turn(1, 1, None, ending=pb.TERMINATED), turn(2, 0), frozen=True)
        client.act(turn(2, 1, None, ending=pb.TERMINATED))
    rows = [(r["episode"], r["reward"], r["final_features"]) for r in recorded(server.path)]
    assert rows == [(0, 3, None), (0, 5, [3, 4]), (1, 9, None)]


def test_a_request_with_one_bad_turn_changes_no_episode():
    with serve(record=True) as server:
        client = Client(server.address)
        client.act(turn(0, 0), turn(1, 0))
        good = turn(0, 1, rewards=[(1, None)], ending=pb.TERMINATED)
        for bad, expected, reason in (
            (turn(1, 1, None, ending=pb.TRUNCATED), "INVALID_ARGUMENT", "final observation"),
            (turn(1, 1, [1e300, 0]), "INVALID_ARGUMENT", "must be finite"),
            (turn(1, 1, [0, 0, 0]), "INVALID_ARGUMENT", "the shape [2]"),
            (turn(1, 1, mask=[0, 0, 0]), "INVALID_ARGUMENT", "forbids every action"),
            (turn(1, 1, rewards=[(1, 5)]), "INVALID_ARGUMENT", "no step 5"),
            (turn(1, 1, rewards=[(9e11, 0)] * 2), "INVALID_ARGUMENT", "add up to"),
            (turn(1, 1, ending=7), "INVALID_ARGUMENT", "no ending 7"),
            (turn(1, 4), "INVALID_ARGUMENT", "step must be 1"),
            (turn(0, 1), "INVALID_ARGUMENT", "of its own"),
            (turn(9, 1), "NOT_FOUND", "Begin another"),
        ):
            code, details = refusal(client.act, good, bad)
            assert (code, reason in details) == (expected, True), details
        client.act(good)
    assert [row["reward"] for row in recorded(server.path)] == [1, 0]  # closing ends the other


def test_open_episodes_and_turns_are_limited():
    with serve() as server:
        client = Client(server.address)
        assert "at most 1,024 turns" in refusal(client.act, *(turn(n, 0) for n in range(1025)))[1]
        for first in range(0, 10_000, 1000):
            client.act(*(turn(n, 0, None) for n in range(first, first + 1000)))
        assert refusal(client.act, turn(10_000, 0))[0] == "RESOURCE_EXHAUSTED"
        client.act(turn(0, 0, None, ending=pb.TERMINATED))
        assert actions_in(client.act(turn(10_000, 0, mask=[0, 1, 0]))) == [1]


def test_clients_share_batches_and_each_gets_its_own_actions():
    def walk(number):
        client, mask = (
            Client(server.address, f"client {number}"),
            [n == number % 3 for n in range(3)],
        )
        return {actions_in(client.act(turn(0, step, mask=mask)))[0] for step in range(50)}

    with serve() as server, ThreadPoolExecutor(12) as pool:
        assert list(pool.map(walk, range(12))) == [{number % 3} for number in range(12)]
        assert metric(server, "acting_batches_total") < metric(server, "steps_acted_total") == 600


def test_nested_spaces_travel_as_one_tensor_for_each_leaf_and_are_recorded_by_name():
    seen = spaces.Dict({"door": spaces.Discrete(2), "heat": spaces.Box(-9, 9, (2,))})
    actions = spaces.Dict({"gear": spaces.MultiDiscrete([3, 2]), "turn": spaces.Box(0, 5, (2,))})
    with serve(seen, actions, record=True, steps=1) as server:
        client = Client(server.address)
        leaves = [pack(np.array(1)), pack(np.array([3.0, 4.0]))]
        reply = client.act(pb.Turn(episode=0, step=0, observation=leaves))
        client.act(turn(0, 1, None, [(4.5, None)], ending=pb.TERMINATED))
        assert server.wait().history[0]["AverageEpRet"] == 4.5
    gear, angle = (unpack(leaf, "action") for leaf in reply.actions[0].leaves)
    assert (gear.dtype, gear.shape, angle.dtype, angle.shape) == (np.int32, (2,), np.float32, (2,))
    (row,) = recorded(server.path)
    assert row["features"] == [0, 1, 3, 4]
    assert (row["action.gear"], row["action.turn"]) == (gear.tolist(), angle.tolist())


def join_to_act_locally(server):
    """The reply to a client that runs the policy itself, and the arrays of its weights."""
    joined = Client(server.address).call("Join", pb.JoinRequest(protocol=1, acts_locally=True))
    names = ("parameters", "shift", "scale", "limit")
    return joined, *(unpack(getattr(joined.weights, name), name) for name in names)


def log_softmax(logits):
    return logits - np.log(np.exp(logits).sum())


def test_the_table_of_layers_gives_the_log_probabilities_of_an_agent():
    """Follows "Acting in the client" in docs/grpc.md."""
    with serve(record=True, hidden=(5, 4)) as server, Agent(server.address) as agent:
        joined, parameters, shift, scale, limit = join_to_act_locally(server)
        play(agent, 1, OBS + 3)
    values = np.clip((OBS + 3 - shift) * scale, -limit, limit)
    for layer in json.loads(joined.blueprint)["layers"]:
        if layer["network"] == "actor":
            (outputs, inputs), stored = layer["shape"], parameters[layer["offset"] :]
            weights, biases = stored[: outputs * inputs], stored[outputs * inputs :][:outputs]
            values = weights.reshape(outputs, inputs) @ values + biases
            values = {"relu": values.clip(0), "linear": values}[layer["activation"]]
    (row,) = recorded(server.path)
    assert log_softmax(values)[row["action"]] == pytest.approx(row["log_prob"], abs=1e-6)


def test_the_graph_gives_the_log_probabilities_of_an_agent():
    """Follows "Acting in the client" in docs/grpc.md, for a model with images and memory."""
    import onnxruntime  # after conftest.py has turned its telemetry off

    seen = spaces.Dict(camera=spaces.Box(0, 255, (5, 5, 1), np.uint8), clock=spaces.Discrete(8))
    seen.seed(0)
    with serve(seen, model="lstm", record=True) as server, Agent(server.address) as agent:
        joined, parameters, shift, scale, limit = join_to_act_locally(server)
        episode = agent.episode()
        for _ in range(4):
            episode.act(seen.sample())
    session = onnxruntime.InferenceSession(joined.graph)
    feed = {"memory": np.zeros((1, json.loads(joined.blueprint)["memory_size"]), np.float32)}
    for value in session.get_inputs():
        if value.name.startswith("parameters_"):
            start = int(value.name.removeprefix("parameters_"))
            feed[value.name] = parameters[start:][: math.prod(value.shape)].reshape(value.shape)
    rows = recorded(server.path)
    assert len(rows) == 4
    for row in rows:
        feed["features"] = np.clip((np.float32([row["features"]]) - shift) * scale, -limit, limit)
        feed["pixels"] = np.uint8([row["pixels"]])
        (logits,), feed["memory"] = session.run(["outputs", "next_memory"], feed)
        assert log_softmax(logits)[row["action"]] == pytest.approx(row["log_prob"], abs=1e-6)
