"""Attributes of Python objects that the manual shows, and that no test of one part reads.

These tests share the environments and the stored runs of this folder.
"""

import http.client
import logging
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from relay_kit import until
from release_own import Model
from release_shared import FIRST, config_of, start_server
from release_tasks import Chase, Corridor, Drift, Screen

import paceline

TINY = {"steps": 32, "num_envs": 2, "rollout_len": 16, "hidden": [4], "actors": 0, "quiet": True}
SPACES = {"observation_space": Box(-9, 9, (3,)), "action_space": Discrete(3)}
OBS = np.zeros(3, np.float32)
COLUMNS = """
Epoch TotalEnvInteracts AverageEpRet StdEpRet MaxEpRet MinEpRet EpLen Episodes LossPi DeltaLossPi
LossV DeltaLossV AverageVVals StdVVals MaxVVals MinVVals ExplainedVar KL Entropy ClipFrac StopIter
GradNorm PolicyLag Dropped StepsPerSec Time
"""


def test_a_run_has_its_attributes_columns_and_files():
    rows = []
    run = paceline.train("CartPole-v1", callback=rows.append, **TINY)
    assert isinstance(run, paceline.Run)
    assert isinstance(run.policy, paceline.Policy)
    assert run.path == Path("runs/CartPole-v1-1")
    assert len(rows) == len(run.history) >= 1
    assert rows[0].keys() >= run.history[0].keys() >= set(COLUMNS.split())
    assert (run.path / "progress.txt").read_text().startswith("\t".join(COLUMNS.split()))
    assert {path.name for path in run.path.iterdir()} >= {
        *("config.toml", "policy.safetensors", "best.safetensors", "checkpoints", "progress.txt"),
        *("events.out.tfevents.paceline", "run.log"),
    }


def test_a_callback_stops_a_run_whose_objects_are_given_again():
    class Mine(paceline.Algorithm):
        pass

    objects = {"env": lambda: Corridor(), "model": Model, "algo": Mine()}
    run = paceline.train(callback=lambda row: False, **objects, **TINY | {"steps": 64})
    assert len(run.history) == 1
    rows = []
    assert len(paceline.resume(run.path, callback=rows.append, **objects).history) == 2
    assert [row["Epoch"] for row in rows] == [2]
    assert paceline.load(run.path, model=Model).act(OBS, mask=[0, 0, 1]) == 2


@pytest.mark.parametrize(
    ("policies", "names"),
    [
        ("role", ["hunter", "runner"]),
        ("agent", ["hunter_0", "hunter_1", "runner_0"]),
        ({"hunter_0": "a", "hunter_1": "b", "runner_0": "c"}, ["a", "b", "c"]),
        (lambda agent: agent[0], ["h", "r"]),
    ],
)
def test_policies_says_which_agents_share_a_policy(policies, names):
    run = paceline.train(Chase, algo="ippo", policies=policies, **TINY)
    assert run.history[0].keys() >= {f"AverageEpRet/{name}" for name in names}


def test_an_evaluation_has_its_attributes():
    result = paceline.evaluate(
        policy=paceline.load(str(FIRST / "runs/mappo")),
        env=Chase,
        episodes=4,
        seed=1,
        deterministic=False,
        max_episode_steps=5,
        random_agents=["runner_0"],
    )
    hunters = np.mean([result.agent_returns["hunter_0"], result.agent_returns["hunter_1"]], axis=0)
    assert isinstance(result, paceline.Evaluation)
    assert result.lengths == [5] * 4
    assert result.returns == hunters.tolist()
    assert result.agent_returns["runner_0"] == (-2 * hunters).tolist()
    assert (result.mean_return, result.std_return) == (hunters.mean(), hunters.std())


def test_an_algorithm_is_given_steps_batches_and_options():
    seen = {}

    class Mine(paceline.Algorithm):
        defaults = {"epochs": 3, "minibatch_size": 8}  # noqa: RUF012 - as the manual writes it

        def advantages(self, steps, options):
            seen["steps"], seen["options"] = steps, options
            return super().advantages(steps, options)

        def policy_loss(self, batch, options):
            if torch.is_grad_enabled():
                seen["batch"] = batch
            return super().policy_loss(batch, options)

        def value_loss(self, batch, options):
            seen["value_loss"] = super().value_loss(batch, options)
            return seen["value_loss"]

        def metrics(self, steps, options):
            return {"Count": len(steps.rewards)}

        def after_update(self, row):
            seen["row"] = row

    assert (Mine.critic, Mine.central_critic, Mine.whole_episodes) == (True, False, False)
    assert paceline.Algorithm.defaults == {}
    paceline.train(Corridor, algo=Mine, gamma=0.5, **TINY)
    steps, batch, options = seen["steps"], seen["batch"], seen["options"]
    assert (seen["row"]["Count"], seen["value_loss"].shape) == (32, ())

    assert (options.epochs, options.gamma, options.clip, options.hidden) == (3, 0.5, 0.2, (4,))

    assert (steps.features.shape, steps.actions.shape) == ((32, 3), (32, 1))
    for name in ("rewards", "values", "next_values", "ends", "weights"):
        assert isinstance(getattr(steps, name), np.ndarray)
        assert getattr(steps, name).shape == (32,)
    advantages, returns = steps.gae(gamma=0.5, lam=0)
    np.testing.assert_allclose(returns, steps.rewards + 0.5 * steps.next_values, atol=1e-5)
    np.testing.assert_allclose(advantages, returns - steps.values, atol=1e-5)
    np.testing.assert_allclose(steps.returns_to_go(gamma=0), steps.rewards)

    for name in ("log_probs", "entropy", "values", "old_log_probs", "advantages", "returns"):
        assert getattr(batch, name).shape == (8,)
    assert all(getattr(batch, name).requires_grad for name in ("log_probs", "entropy", "outputs"))
    assert batch.outputs.shape == batch.features.shape == (8, 3)
    assert batch.actions.shape == (8, 1)
    assert torch.equal(batch.log_ratios(), batch.log_probs - batch.old_log_probs)


def test_an_algorithms_switches_take_effect():
    class Bare(paceline.Algorithm):
        critic, whole_episodes = False, True

    class Central(paceline.Algorithm):
        central_critic = True

    def model(shape):
        states.add(shape.state)
        return Model(shape)

    states = set()
    row = paceline.train(Corridor, algo=Bare, episodes_per_update=6, **TINY).history[0]
    assert row["Episodes"] == 6
    assert np.isnan(row["AverageVVals"])
    paceline.train(Chase, algo=Central, model=model, **TINY)
    assert min(states) >= 3


def test_a_model_is_given_its_shape_and_inputs():
    seen = {}

    class Encoder(torch.nn.Module):
        def forward(self, features, images):
            seen["inputs"] = features.shape[1:], [image.shape[1:] for image in images]
            return features

    def model(shape):
        seen["shape"] = shape
        parts = {"actor": torch.nn.Linear(2, shape.outputs), "critic": torch.nn.Linear(2, 1)}
        return torch.nn.ModuleDict(parts | {"encoder": Encoder(), "lstm": torch.nn.LSTM(8, 2)})

    paceline.train(Screen, model=model, activation="relu", **TINY)
    names = ("features", "images", "outputs", "state", "hidden", "activation")
    assert attrgetter(*names)(seen["shape"]) == (8, [(1, 5, 5)], 5, 0, (4,), torch.nn.ReLU)
    assert seen["inputs"] == ((8,), [(1, 5, 5)])


def test_an_agent_and_its_episodes_have_their_members():
    with (
        start_server(**SPACES, steps=3, hidden=[4], out="live") as server,
        paceline.Agent(server.address, **SPACES, seed=1, buffer_steps=99, timeout=30) as agent,
    ):
        assert (server.path, server.metrics_address) == (Path("live"), None)
        with pytest.raises(TimeoutError):
            server.wait(timeout=0.01)
        status = attrgetter("connected", "overloaded", "finished", "buffered", "sent", "dropped")
        assert status(agent.status) == (True, False, False, 0, 0, 0)
        assert agent.policy_version == 0

        first, second = agent.episode(), agent.episode()
        assert first.act(OBS, [0, 1, 0]) == 1
        assert agent.act([first, second], [OBS, OBS], [[1, 0, 0], [0, 0, 1]]) == [0, 2]
        assert (first.steps, second.steps) == (2, 1)
        first.reward(3.0, step=0)
        second.reward(1.0)
        first.end()
        second.truncate(OBS)
        with pytest.raises(paceline.PacelineError):
            first.act(OBS)

        run = server.wait(60)
        assert isinstance(run, paceline.Run)
        assert run.history[-1]["AverageEpRet"] == 2
        until(lambda: agent.status.finished and agent.policy_version == 1)
        assert agent.status.sent == 3


def test_an_agent_warns_through_its_logger(caplog):
    with start_server(**SPACES) as server:
        agent = paceline.Agent(server.address)
    with agent:
        warning = ("paceline.agent", logging.WARNING)
        until(lambda: warning in [record[:2] for record in caplog.record_tuples])
        assert not agent.status.connected


def test_a_server_shows_its_metrics(monkeypatch):
    monkeypatch.setenv("PACELINE_TOKEN", "sesame")
    with start_server(**SPACES, metrics_address="127.0.0.1:0") as server:
        with pytest.raises(paceline.PacelineError):
            paceline.Agent(server.address, token="wrong")
        with paceline.Agent(server.address, frozen=True) as agent:
            assert agent.episode().act(OBS) in range(3)
        connection = http.client.HTTPConnection(server.metrics_address, timeout=30)
        connection.request("GET", "/metrics", headers={"Authorization": "Bearer sesame"})
        lines = connection.getresponse().read().decode().splitlines()
        connection.close()
    assert {line.split()[0] for line in lines} >= {
        "paceline_agents",
        'paceline_steps_received_total{policy="agent"}',
        'paceline_steps_learned_total{policy="agent"}',
        'paceline_queue_steps{policy="agent"}',
        'paceline_steps_dropped_total{policy="agent",reason="too_old"}',
        'paceline_steps_dropped_total{policy="agent",reason="no_room"}',
        'paceline_policy_version{policy="agent"}',
        'paceline_policy_lag{policy="agent"}',
        'paceline_steps_acted_total{policy="agent"}',
        'paceline_acting_batches_total{policy="agent"}',
        'paceline_refusals_total{code="UNAUTHENTICATED"}',
    }


def test_an_environment_may_be_named_by_its_file_or_module():
    Path("maze.py").write_text("from release_tasks import Drift as make")
    for env in ("maze.py:make", "gymnasium:Pendulum-v1", Drift):
        run = paceline.train(env, max_episode_steps=4, **TINY)
        assert run.history[0]["EpLen"] == config_of(run.path)["max_episode_steps"] == 4
