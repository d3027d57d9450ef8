"""Steps that wait for their reward, and steps that the program chose itself."""

import time
from collections import deque

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from relay_kit import ACTIONS, OBS, OBSERVATIONS, metric, recorded, serve, until

import paceline
from paceline import Agent, PacelineError
from paceline.data.model_spec import ModelSpec
from paceline.data.sample_batch import HEAD, Ending, SampleBatch
from paceline.data.spaces import ActionLayout, ObservationLayout
from paceline.relay.server.intake.experience_queue import select


def test_bad_news_that_comes_a_thousand_actions_late_is_learned():
    options = {"steps": 6000, "num_envs": 16, "lr": 0.1}
    with serve(actions=spaces.Discrete(2), **options) as server:
        with Agent(server.address, await_rewards=True, seed=0) as agent:
            late = deque([None] * 1000)
            while not agent.status.finished:
                episode = agent.episode()
                slow = episode.act(OBS)
                episode.end()
                late.append(episode if slow else None)
                if not slow:
                    episode.reward(-1)
                if due := late.popleft():
                    due.reward(-10)
                while agent.status.buffered > 200:
                    time.sleep(0.001)
        policy = server.wait().policy
    assert np.mean([policy.act(OBS, deterministic=False) for _ in range(200)]) < 0.2


def test_without_await_rewards_a_late_reward_is_refused_with_that_keyword():
    with serve(reward_window=2) as server, Agent(server.address) as agent:
        episode = agent.episode()
        for _ in range(3):
            episode.act(OBS)
        with pytest.raises(PacelineError, match=r"too far back.*await_rewards=True"):
            episode.reward(1, step=0)
        episode.end()
        with pytest.raises(PacelineError, match=r"has ended.*await_rewards=True"):
            episode.reward(1)


@pytest.mark.parametrize("algo", ["ppo", "vpg"])
def test_steps_wait_for_rewards_in_any_order_beyond_the_window_and_the_ending(algo):
    order = np.random.default_rng(0).permutation(300).tolist()
    with serve(algo=algo, record=True, reward_window=2) as server:
        with Agent(server.address, await_rewards=True) as agent:
            episode = agent.episode()
            for step in range(300):
                episode.act(OBS + step)
            episode.truncate(OBS - 1)
            assert (agent.status.buffered, agent.status.sent) == (0, 0)
            for step in order:
                episode.reward(step, step=step)
            with pytest.raises(PacelineError, match="has had its reward"):
                episode.reward(1, step=3)
            with pytest.raises(PacelineError, match="has ended"):
                episode.act(OBS)
        assert (agent.status.sent, agent.status.expired) == (300, 0)
    rows = recorded(server.path)
    assert [(row["features"][0], row["reward"]) for row in rows] == [(n, n) for n in range(300)]
    assert rows[-1]["final_features"] == [-1, -1]


class KeepSteps(paceline.Algorithm):
    def __init__(self):
        self.seen = []

    def advantages(self, steps, options):
        self.seen += zip(steps.features[:, 0], steps.ends, steps.next_values != 0, strict=True)
        return super().advantages(steps, options)


def test_an_expired_step_cuts_its_trajectory_and_is_counted(caplog):
    algo, unrewarded = KeepSteps(), range(5, 200, 10)
    with serve(algo=algo, steps=230) as server:
        with Agent(server.address, await_rewards=True, await_actions=20) as agent:
            episode = agent.episode()
            for step in range(250):
                episode.act(OBS + step + 1)
                if step not in unrewarded:
                    episode.reward(1)
            episode.reward(1, step=5)  # too late, but no error
            episode.end()
            server.wait()
        assert (agent.status.sent, agent.status.dropped, agent.status.expired) == (230, 20, 20)
        assert metric(server, "rewards_expired_total") == 20
    learned = {int(feature) - 1: (end, goes_on) for feature, end, goes_on in algo.seen}
    assert learned.keys() == set(range(250)) - set(unrewarded)
    assert {learned[step - 1] for step in unrewarded} == {(True, True)}
    assert "expired without a reward" in caplog.text


def test_a_step_waits_for_ten_thousand_actions_by_default_and_for_a_bounded_time():
    with serve(max_lag=10**6) as server:
        with Agent(server.address, await_rewards=True) as agent:
            first, others = agent.episode(), agent.episode()
            first.act(OBS)
            for more, expired in ((10_000, 0), (2, 1)):
                for _ in range(more):
                    others.act(OBS)
                    others.reward(0)
                assert agent.status.expired == expired  # each `act` first expires what is due
        with Agent(server.address, await_rewards=True, await_seconds=0.1) as agent:
            agent.episode().act(OBS)
            until(lambda: agent.status.expired == 1, 10)


def test_recorded_steps_are_saved_and_never_learned_from(capsys):
    algo = KeepSteps()
    with serve(algo=algo, steps=100, record=True) as server, Agent(server.address) as agent:
        episode = agent.episode()
        for step in range(150):
            if step % 3:
                episode.act(OBS + step)
            else:
                episode.record(OBS + step, 2, mask=[0, 1, 1])
            episode.reward(step)
        with pytest.raises(PacelineError, match="mask forbids"):
            episode.record(OBS, 0, mask=[0, 1, 1])
        episode.end()
        server.wait()
    assert sorted(feature for feature, _, _ in algo.seen) == [n for n in range(150) if n % 3]
    rows = [row for row in recorded(server.path) if row["recorded"]]
    assert [(r["reward"], r["action"], r["mask"][0]) for r in rows] == [
        (n, 2, False) for n in range(0, 150, 3)
    ]

    with serve() as server, Agent(server.address) as agent:
        episode = agent.episode()
        episode.record(OBS, 1)
        episode.end()
    assert "record=True" in capsys.readouterr().err


@given(st.lists(st.lists(st.booleans(), min_size=1, max_size=5), min_size=1), st.booleans())
def test_selecting_steps_cuts_trajectories_around_the_others(trajectories, may_cut):
    step = ModelSpec(("agent",), ObservationLayout(OBSERVATIONS), ActionLayout(ACTIONS)).step_type
    kept = np.concatenate(trajectories)
    steps, finals = np.zeros(len(kept), step), np.zeros(len(trajectories), step)
    steps["rewards"], finals["rewards"] = np.arange(len(kept)), -1
    heads = np.array([(len(t), 1, n, 100, 0) for n, t in enumerate(trajectories)], HEAD)

    expected, place = [], 0
    for episode, flags in enumerate(trajectories):
        run = []
        for index, flag in enumerate([*flags, False]):
            if flag:
                run.append(place + index)
                continue
            ending, final = (1, -1) if index == len(flags) else (Ending.OPEN, place + index)
            if run and (may_cut or ending):
                expected.append((run, (len(run), ending, episode, 100 + run[0] - place, 0), final))
            run = []
        place += len(flags)
    chosen = select(SampleBatch(steps, heads, finals), kept, may_cut=may_cut)
    assert chosen.steps["rewards"].tolist() == [n for run, _, _ in expected for n in run]
    assert chosen.heads.tolist() == [head for _, head, _ in expected]
    assert chosen.finals["rewards"].tolist() == [final for _, _, final in expected]
