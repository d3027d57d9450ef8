"""What a program sees of its Agent."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gymnasium import spaces
from relay_kit import ACTIONS, OBS, free_port, metric, play, recorded, serve, until

import paceline
from paceline import Agent, PacelineError


def test_rewards_out_of_order_give_the_same_trajectory_as_in_order():
    with serve(record=True) as server:
        for order in ((0, 1, 2, 3), (0, 2, 1, 3)):
            with Agent(server.address, seed=1) as agent:
                episode = agent.episode()
                for step in range(4):
                    episode.act(OBS + step)
                for step in order:
                    episode.reward(10 + step, step=step)
                episode.end()
    rows = [row | {"client": None} for row in recorded(server.path)]
    assert rows[:4] == rows[4:]
    assert [row["reward"] for row in rows[:4]] == [10, 11, 12, 13]
    assert [row["terminated"] for row in rows[:4]] == [False, False, False, True]


def test_rewards_add_up_and_are_taken_only_within_the_window():
    with serve(record=True, reward_window=5) as server, Agent(server.address) as agent:
        episode = agent.episode()
        for step in range(50):
            episode.act(OBS + step)
            episode.reward(1)
            if step >= 4:
                episode.reward(step - 4, step=step - 4)
        with pytest.raises(PacelineError, match=r"latest 5 .* reward_window"):
            episode.reward(1, step=44)
        episode.end()
    rows = recorded(server.path)
    assert [row["features"][0] for row in rows] == list(range(50))
    assert [row["reward"] for row in rows] == [*range(1, 47), 1, 1, 1, 1]


def test_a_recorded_step_leaves_no_mark_on_later_steps_that_reuse_its_slot():
    with serve(record=True, reward_window=2) as server, Agent(server.address) as agent:
        episode = agent.episode()
        for step in range(60):
            episode.record(OBS, 1) if step < 20 else episode.act(OBS)
    marks = [(row["recorded"], row["version"]) for row in recorded(server.path)]
    assert marks == [(True, -2)] * 20 + [(False, 0)] * 40


def test_an_episode_without_an_action_harms_none_of_a_hundred_interleaved_ones():
    with serve(steps=99 * 3) as server, Agent(server.address) as agent:
        episodes = [agent.episode() for _ in range(100)]
        empty = episodes.pop(50)
        for step in range(3):
            for episode in episodes:
                episode.act(OBS)
                episode.reward(step)
        empty.reward(1000)
        for episode in (empty, *episodes):
            episode.end()
        history = server.wait().history
    assert sum(row["Episodes"] for row in history) == 99
    assert {(row["MinEpRet"], row["MaxEpRet"], row["EpLen"]) for row in history} == {(3, 3, 3)}


@pytest.mark.parametrize("algo", ["ppo", "reinforce"])
def test_with_a_critic_an_episode_that_never_ends_trains_in_bounded_memory(algo):
    with serve(algo=algo, steps=9000, max_lag=1000) as server, Agent(server.address) as agent:
        episode, sizes = agent.episode(), []
        for _ in range(4):
            for _ in range(3000):
                episode.act(OBS)
                episode.reward(1)
            sizes.append(episode._buffer._table.bytes.nbytes)
        history = server.wait().history
    assert history[-1]["TotalEnvInteracts"] >= 9000
    assert sum(row["Episodes"] for row in history) == 0
    assert sizes[-1] == sizes[0]


def test_vpg_takes_whole_episodes_up_to_its_limit():
    options = {"algo": "vpg", "steps": 40, "max_episode_steps": 40, "reward_window": 2}
    with serve(**options) as server, Agent(server.address) as agent:
        episode = agent.episode()
        for _ in range(40):
            episode.act(OBS)
        with pytest.raises(PacelineError, match=r"reached 40 steps.*truncate"):
            episode.act(OBS)
        episode.reward(7, step=0)
        episode.truncate(OBS)
        (row,) = server.wait().history
    assert (row["EpLen"], row["AverageEpRet"]) == (40, 7)


def test_a_truncation_without_a_final_observation_is_an_error():
    with serve(record=True) as server, Agent(server.address) as agent:
        episode = agent.episode()
        episode.act(OBS)
        for arguments in ((), (None,)):
            with pytest.raises(PacelineError, match="needs the final observation"):
                episode.truncate(*arguments)
        episode.truncate([3, 4])
    (row,) = recorded(server.path)
    assert (row["truncated"], row["terminated"], row["final_features"]) == (True, False, [3, 4])


def test_a_refused_call_leaves_the_episode_as_it_was():
    with serve(record=True) as server, Agent(server.address) as agent:
        episode = agent.episode()
        episode.act(OBS)
        for call, reason in (
            (lambda: episode.act([1, np.nan]), "Step 1: .* nan at flat index 1"),
            (lambda: episode.act([1e20, 0]), "at most 1e"),
            (lambda: episode.act([1, 2, 3]), "does not fit"),
            (lambda: episode.act(OBS, [0, 0, 0]), "forbids every action"),
            (lambda: episode.act(OBS, [1, 1]), "Give 3 entries"),
            (lambda: episode.reward(np.inf), "must be finite"),
            (lambda: episode.reward("1"), "one number"),
            (lambda: episode.reward(1, step=1), "no step 1"),
            (lambda: episode.reward(1, step=-1), "no step -1"),
            (lambda: episode.truncate([np.inf, 0]), "inf at flat index 0"),
            (lambda: agent.act([episode, episode], [OBS, OBS]), "only once"),
            (lambda: agent.act([episode, agent.episode()], [OBS, [np.nan, 0]]), "nan"),
        ):
            with pytest.raises(PacelineError, match=reason):
                call()
        episode.act(OBS + 1)
        episode.end()
        with pytest.raises(PacelineError, match="has ended"):
            episode.reward(1)
    rows = [(row["features"], row["mask"], row["reward"]) for row in recorded(server.path)]
    assert rows == [([0, 0], [True] * 3, 0), ([1, 1], [True] * 3, 0)]


def test_masks_come_from_the_argument_or_the_observation():
    seen = spaces.Dict({"x": spaces.Discrete(2), "action_mask": spaces.MultiBinary(3)})
    with serve(seen, spaces.Discrete(3, start=-1), steps=60) as server:
        with Agent(server.address) as agent:
            episode = agent.episode()
            for step in range(30):
                obs = {"x": 1, "action_mask": np.arange(3) == step % 3}
                assert episode.act(obs) == step % 3 - 1
                assert episode.act(obs, mask=[0, 0, 1]) == 1
            episode.end()
        assert server.wait().history[0]["Entropy"] == 0


def test_a_batch_acts_and_records_as_single_calls_do():
    actions = spaces.Dict({"gear": spaces.MultiDiscrete([3, 2]), "turn": spaces.Box(0, 5, (2,))})
    observations = np.random.default_rng(0).normal(size=(3, 5, 2)).astype(np.float32)
    masks = [None, [1, 0, 0, 1, 1], None, None, [0, 1, 1, 0, 1]]
    with serve(actions=actions, record=True) as server:
        one, other = Agent(server.address, seed=3), Agent(server.address, seed=3)
        with one, other:
            singly, together = ([agent.episode() for _ in range(5)] for agent in (one, other))
            for batch in observations:
                expected = [e.act(*step) for e, *step in zip(singly, batch, masks, strict=True)]
                np.testing.assert_equal(other.act(together, batch, masks), expected)
                assert all(action in actions for action in expected)
            for episode in singly + together:
                episode.end()
    rows = [row | {"client": None} for row in recorded(server.path)]
    assert len(rows) == 30
    assert rows[:15] == rows[15:]


def test_many_threads_lose_no_step_while_weights_are_swapped():
    def work(thread):
        version = 0
        while version < 3:
            version = agent.policy_version
            play(agent, 10, OBS + thread)
            played.append(thread)
            time.sleep(0.001)

    played = []
    with serve(record=True, max_lag=10**6, queue_steps=10**7) as server:
        with Agent(server.address, buffer_steps=10**7) as agent, ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4)))
            until(lambda: not agent.status.buffered)
        assert (agent.status.sent, agent.status.dropped) == (10 * len(played), 0)
    rows = recorded(server.path)
    assert sorted(row["features"][0] for row in rows[::10]) == sorted(played)
    assert len({(row["episode"], row["features"][0]) for row in rows}) == len(played)
    assert len({row["version"] for row in rows}) > 1


def test_a_frozen_agent_acts_like_the_saved_policy_and_sends_nothing():
    with serve(steps=200, record=True) as server:
        with Agent(server.address) as agent:
            play(agent, 200, OBS + 1)
        policy = server.wait().policy
        frozen = Agent(server.address, frozen=True)
    episode = frozen.episode()
    for obs in np.random.default_rng(0).normal(size=(400, 2)):
        assert episode.act(obs) == policy.act(obs)
    episode.end()
    frozen.close()
    assert (frozen.status.buffered, frozen.status.sent) == (0, 0)
    assert frozen.policy_version == len(server.wait().history)


class SlowUpdate(paceline.Algorithm):
    def __init__(self):
        self.began, self.may_end = threading.Event(), threading.Event()

    def advantages(self, steps, options):
        self.began.set()
        self.may_end.wait(60)
        return super().advantages(steps, options)


def test_acting_and_uploading_go_on_during_an_update():
    algo = SlowUpdate()
    with serve(algo=algo) as server, Agent(server.address) as agent:
        play(agent, 64)
        assert algo.began.wait(120)
        play(agent, 500)
        until(lambda: agent.status.sent == 564, 50)  # less than the update lasts
        assert agent.policy_version == 0
        algo.may_end.set()
        until(lambda: agent.policy_version > 0)


def test_a_stalled_learner_bounds_both_buffers_and_tells_the_agent(caplog):
    algo = SlowUpdate()
    with (
        serve(algo=algo, queue_steps=500) as server,
        Agent(server.address, buffer_steps=300) as agent,
    ):
        played = 0
        while not (algo.began.is_set() and metric(server, "queue_steps") >= 500):
            play(agent, 10)
            played += 10
        queued = metric(server, "queue_steps")
        for _ in range(2000):
            play(agent, 10)
            assert agent.status.buffered <= 2 * 300  # the buffer, and the upload made from it
        assert 500 <= metric(server, "queue_steps") == queued <= 500 + 300
        assert agent.status.dropped >= 20_000 - 2 * 300
        until(lambda: agent.status.overloaded and "full queue" in caplog.text)

        algo.may_end.set()
        until(lambda: not agent.status.buffered)
        assert agent.status.sent + agent.status.dropped == played + 20_000
        assert metric(server, "steps_received_total") == agent.status.sent


def test_closing_sends_the_steps_of_open_episodes():
    with serve(record=True) as server, Agent(server.address) as agent:
        episode = agent.episode()
        for step in range(5):
            episode.act(OBS + step)
    assert [row["step"] for row in recorded(server.path)] == [0, 1, 2, 3, 4]
    assert (agent.status.sent, agent.status.dropped) == (5, 0)
    for call in (agent.episode, lambda: episode.act(OBS)):
        with pytest.raises(PacelineError, match="closed"):
            call()


def test_closing_without_a_server_gives_up_and_says_what_is_lost(caplog):
    with serve() as server:
        agent = Agent(server.address)
    play(agent, 7)
    agent.close(timeout=0.2)
    assert (agent.status.connected, agent.status.dropped) == (False, 7)
    assert "Closed with 7 steps" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"timeout": 0.1}, "No server answered"),
        ({"address": "localhost"}, "HOST:PORT"),
        ({"token": "two words"}, "without spaces"),
        ({"tls": "missing.pem"}, "Cannot read missing.pem"),
        ({"buffer_steps": "many"}, "buffer_steps must be"),
    ],
)
def test_an_agent_that_cannot_connect_says_why(arguments, reason):
    with pytest.raises(PacelineError, match=reason):
        Agent(**{"address": f"127.0.0.1:{free_port()}"} | arguments)


ACT_WITHOUT_TORCH = """
import sys, numpy, paceline
assert not {"grpc", "pyarrow", "prometheus_client", "onnxruntime"} & sys.modules.keys()
with paceline.Agent(sys.argv[1], frozen=True) as agent:
    episode = agent.episode()
    numpy.save("actions.npy", [episode.act(obs)[1] for obs in numpy.load("obs.npy")])
assert "torch" not in sys.modules
"""


def test_a_model_with_images_and_memory_acts_without_pytorch():
    seen, actions = spaces.Box(0, 255, (8, 8, 1), np.uint8), (ACTIONS, spaces.Box(-1, 1, (2,)))
    observations = np.random.default_rng(0).integers(0, 256, (64, 8, 8, 1), np.uint8)
    with serve(seen, spaces.Tuple(actions), model="lstm", steps=64, lr=0.01) as server:
        with Agent(server.address) as agent:
            episode = agent.episode()
            for obs in observations:
                episode.reward(episode.act(obs)[1][0])
            episode.end()
        run = server.wait()
        np.save("obs.npy", observations)
        subprocess.run([sys.executable, "-c", ACT_WITHOUT_TORCH, server.address], check=True)
    expected = [run.policy.act(obs)[1] for obs in observations]
    np.testing.assert_allclose(np.load("actions.npy"), expected, atol=1e-5)
    assert np.std(expected) > 1e-4
