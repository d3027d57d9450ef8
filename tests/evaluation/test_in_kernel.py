"""A policy plays a compiled environment in the rollout kernel, and scores as it does in Python."""

import gymnasium
import numpy as np
import pytest
from compiled_toys import Corridor, Shelves
from gymnasium.spaces import Discrete
from toys import LINE, train

import paceline
from paceline import PacelineError, evaluate
from paceline.envs.compiled_batch import CompiledEnvs
from paceline.evaluation import contestant


class Rota(paceline.CompiledEnv):
    """Goes through a list of cases, and carries a stock over. Resets and steps both draw, the
    steps as often as the action says. One draw of `integers` leaves half a number to spare."""

    observation_space, action_space = LINE, Discrete(2)
    state = np.dtype([(name, "f8") for name in ("stock", "start", "luck", "cost")] + [("n", "i8")])
    params = {"cases": np.arange(1000.0), "ending": 0.2}  # noqa: RUF012
    info_fields = ("start", "luck", "cost")

    @staticmethod
    def reset_state(s, p, rng):
        s.start, s.luck, s.n = p.cases[s.n] + rng.integers(1000) / 1000, -1.0, s.n + 1

    @staticmethod
    def step_state(s, p, action, rng):
        if s.luck < 0:
            s.luck = rng.integers(1000) + rng.random()
        s.cost = rng.normal() if action else 0.0
        s.stock = 0.9 * s.stock + s.cost + 0.1
        return s.stock, rng.random() < p.ending

    @staticmethod
    def observe(s, p, obs):
        obs[0] = s.stock


def through_python(env):
    return lambda **params: gymnasium.Wrapper(env(**params))


@pytest.fixture
def _no_single_steps(monkeypatch):
    """Compiled copies refuse to be stepped from Python. Rollouts end in mid-episode."""
    step = CompiledEnvs.step
    monkeypatch.setattr(CompiledEnvs, "step", lambda envs: step(envs) and pytest.fail("stepped"))
    monkeypatch.setattr(contestant, "_KERNEL_STEPS", 13)


@pytest.mark.usefixtures("_no_single_steps")
@pytest.mark.parametrize("env", [Rota, Shelves, Corridor])
@pytest.mark.parametrize("deterministic", [True, False])
def test_the_kernel_gives_the_bits_that_python_does(env, deterministic):
    policy = train(env).policy
    arguments = {"deterministic": deterministic, "info_sums": ["cost"] if env is Rota else []}
    result = evaluate(policy, env, 40, 3, **arguments)
    assert result == evaluate(policy, through_python(env), 40, 3, **arguments)
    assert len(result.returns) == 40


def test_kept_steps_a_rule_and_scenarios_meet_the_kernels_episodes():
    policy = train(Rota).policy
    arguments = {"scenarios": [{"ending": 0.5}, {"ending": 0.1}], "deterministic": False}
    alone = evaluate(policy, Rota, 20, **arguments)
    kept = evaluate(policy, Rota, 20, keep_steps=True, **arguments)
    assert kept == alone
    assert np.bincount(kept.steps["episode"], kept.steps["reward"]).tolist() == alone.returns
    paired = evaluate(policy, Rota, 20, baseline=lambda obs: 0, **arguments)
    assert paired.returns == alone.returns
    assert paired.lengths != paired.baseline.lengths
    for luck in ("start", "luck"):
        assert paired.infos[luck] == paired.baseline.infos[luck]
    assert len(set(paired.infos["luck"])) == 40


@pytest.mark.parametrize("env", [Corridor, through_python(Corridor)])
def test_where_only_reset_draws_the_episodes_are_those_of_a_plain_loop(env):
    policy, plain, lengths = train(Corridor, steps=2048).policy, Corridor(), []
    result = evaluate(policy, env, 12)
    seed = contestant.ActorConfig(None, {}, 0, 1, 1, evaluation=True).seed_of_env(0)
    for episode in range(12):
        (obs, _), ended = plain.reset(seed=None if episode else seed), False
        lengths.append(0)
        while not ended:
            obs, _, terminated, truncated, _ = plain.step(policy.act(obs))
            ended, lengths[-1] = terminated or truncated, lengths[-1] + 1
    assert result.lengths == lengths
    assert len(set(lengths)) == 3


def test_no_reset_follows_the_last_episode_and_faults_name_their_line():
    policy, three = train(Rota).policy, {"cases": [0.0, 1.0, 2.0]}
    assert np.floor(evaluate(policy, Rota, 3, env_kwargs=three).infos["start"]).tolist() == [
        0,
        1,
        2,
    ]
    with pytest.raises(PacelineError, match=r"(?s)step 0 of its episode.*p\.cases\[s\.n\]"):
        evaluate(policy, Rota, 4, env_kwargs=three)


def test_an_endless_episode_is_refused_unless_it_has_a_limit():
    policy, endless = train(Rota).policy, {"ending": 0.0}
    with pytest.raises(PacelineError, match="Set max_episode_steps"):
        evaluate(policy, Rota, 1, env_kwargs=endless)
    limit = 150_000
    assert (
        evaluate(policy, Rota, 2, env_kwargs=endless, max_episode_steps=limit).lengths
        == [limit] * 2
    )


@pytest.mark.parametrize(
    "model",
    [
        {"hidden": (64, 64)},
        {"hidden": (130, 17, 3), "activation": "relu"},
        {"hidden": (5, 65)},
        {"hidden": (32,), "layer_norm": True},
    ],
)
def test_a_lone_row_gets_the_bits_that_it_would_in_a_batch(model):
    policy = train("Pendulum-v1", **model).policy
    observations = np.random.default_rng(0).normal(size=(20, 3)).astype(np.float32)
    alone = np.array([policy.act(obs) for obs in observations])
    assert alone.tobytes() == np.array(policy.act_batch(observations)).tobytes()
    assert len(np.unique(alone)) > 10
