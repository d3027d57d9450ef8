"""What is learned does not depend on the units of observations, rewards and pixels."""

import itertools

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box
from gymnasium.wrappers import TransformReward
from toys import Toy, column, train

import paceline

CUE = {"steps": 8000, "num_envs": 8, "rollout_len": 32, "minibatch_size": 64}


class Cue(Toy):
    """Pays for answering a two-way cue, 8 times. It shows or pays `freak` when `clock` gives 0."""

    observation_space = Box(-np.inf, np.inf, (1,), float)

    def __init__(self, unit=1.0, offset=0.0, prize=1.0, base=0.0, freak=None, clock=None):
        super().__init__(length=8)
        self.unit, self.offset, self.prize, self.base = unit, offset, prize, base
        self.freak, self.clock = freak, clock or itertools.repeat(1)

    def observe(self):
        self.cue, self.left = self.np_random.integers(2), next(self.clock)
        odd = self.left == 0 and self.freak == "observation"
        return np.array([1e6 if odd else self.offset + self.unit * self.cue])

    def pay(self, action):
        if self.left == 0 and self.freak == "reward":
            return 1e6
        return self.base + self.prize * (action == self.cue)


def share_right(run, **settings):
    settings = {key: settings[key] for key in ("unit", "offset") if key in settings}
    return paceline.evaluate(run.policy, Cue, 20, env_kwargs=settings).mean_return / 8


@pytest.mark.parametrize(
    "settings",
    [
        {"unit": 1e-9},
        {"unit": 1e9},
        {"offset": 1e5},
        {"prize": 1e-9},
        {"prize": 1e9},
        {"freak": "observation", "at": 40},
        {"freak": "observation", "at": 560},
        {"freak": "reward", "at": 40},
        {"freak": "reward", "at": 560},
    ],
    ids=str,
)
def test_a_cue_is_learned_in_any_units_and_despite_one_freak_value(settings):
    settings = dict(settings)
    clock = itertools.count(settings.pop("at", 0), -1)  # of all copies together
    run = train(lambda: Cue(**settings, clock=clock), **CUE)
    assert next(clock) < 0
    assert share_right(run, **settings) == 1
    assert run.history[-1]["Entropy"] < 0.2


@pytest.mark.parametrize("algo", ["ppo", "reinforce", "vpg"])
def test_rewards_in_other_units_give_the_very_same_run(algo):
    def lengths(factor):
        def make():
            return TransformReward(gymnasium.make("CartPole-v1"), lambda reward: reward * factor)

        return column(train(make, algo=algo, steps=3000, rollout_len=64), "EpLen")

    assert lengths(2.0**-20) == lengths(1.0) == lengths(2.0**20)


def test_a_run_says_once_that_the_rewards_have_a_large_offset(capsys):
    train(Cue, env_kwargs={"base": 1e3})
    assert capsys.readouterr().err.count("offset can drown") == 1
    train(Cue)
    assert "offset can drown" not in capsys.readouterr().err


class CompiledCue(paceline.CompiledEnv):
    observation_space, action_space = Cue.observation_space, Cue.action_space
    state, max_episode_steps = np.dtype([("cue", "i8")]), 8
    params = {"offset": 0.0, "unit": 1.0}  # noqa: RUF012

    @staticmethod
    def reset_state(s, p, rng):
        s.cue = rng.integers(0, 2)

    @staticmethod
    def step_state(s, p, action, rng):
        return 1.0 * (action == s.cue), False

    @staticmethod
    def observe(s, p, obs):
        obs[0] = p.offset + p.unit * s.cue


@pytest.mark.parametrize(("env", "algo"), [(Cue, "ppo"), (Cue, "dqn"), (CompiledCue, "ppo")])
@pytest.mark.parametrize(("offset", "unit"), [(1.7e9, 1.0), (-5e4, 1e-3)])
def test_a_feature_whose_changes_float32_would_lose_is_refused(env, algo, offset, unit):
    with pytest.raises(paceline.PacelineError, match="Subtract the offset"):
        train(env, algo=algo, steps=3000, env_kwargs={"offset": offset, "unit": unit})


def test_a_large_feature_that_is_constant_is_taken():
    assert len(train(Cue, steps=1024, env_kwargs={"offset": 1.7e9 + 1, "unit": 0}).history) == 16


class Picture(Toy):
    """Pays for saying which half is `bright`. The rest is `dark`."""

    def __init__(self, space, dark, bright):
        super().__init__(length=1)
        self.observation_space, self.dark, self.bright = space, dark, bright

    def observe(self):
        self.side = self.np_random.integers(2)
        image = np.full(self.observation_space.shape, self.dark, self.observation_space.dtype)
        np.array_split(image, 2, axis=1)[self.side][...] = self.bright
        return image

    def pay(self, action):
        return float(action == self.side)


@pytest.mark.parametrize(
    ("space", "dark", "bright"),
    [
        (Box(0, 255, (7, 7, 3), np.uint8), 0, 1),
        (Box(0, 255, (7, 7, 3), np.uint8), 200, 202),
        (Box(0, 1, (3, 8, 8), np.float32), 0, 1),
        (Box(0, 9, (8, 8), np.int64), 2, 3),
    ],
    ids=str,
)
def test_a_cnn_learns_from_the_values_that_really_arrive(space, dark, bright):
    def make():
        return Picture(space, dark, bright)

    run = train(make, model="cnn", hidden=32, steps=1024, minibatch_size=32)
    assert run.history[-1]["AverageEpRet"] > 0.9
    assert paceline.evaluate(paceline.load(run.path), make, 20).mean_return == 1


def test_an_exported_cnn_scales_its_images_as_the_policy_does():
    import onnxruntime

    env = Picture(Box(0, 255, (6, 6), np.float32), 3, 9)
    env.action_space, env.pay = Box(-1, 1, (1,)), lambda action: float(action[0])
    policy = train(env, model="cnn", hidden=8, num_envs=1, steps=64).policy
    policy.export_onnx("policy.onnx")
    obs, _ = env.reset()
    (exported,) = onnxruntime.InferenceSession("policy.onnx").run(["action"], {"obs": obs[None]})
    assert exported[0] == pytest.approx(policy.act(obs), abs=1e-5)


def test_values_outside_their_space_are_named(capsys):
    train(lambda: Picture(Box(0, 1, (6, 6), np.uint8), 0, 255), model="mlp")
    assert capsys.readouterr().err.count("holds 255, which is outside its space") == 1


def test_a_model_that_divides_by_the_bound_is_told_of_dim_images(capsys):
    options = {"model": "cnn", "hidden": 4, "normalize_images": False}
    train(lambda: Picture(Box(0, 255, (6, 6), np.uint8), 0, 9), **options)
    assert "from 0 to 9 only" in capsys.readouterr().err


def test_with_one_minibatch_the_epoch_that_passes_the_kl_limit_is_the_last():
    options = {"minibatch_size": None, "lr": 0.05, "steps": 1}
    first = train(Cue, epochs=1, **options).history[0]
    assert train(Cue, epochs=9, target_kl=first["KL"] / 2, **options).history[0]["StopIter"] == 1
    assert train(Cue, epochs=2, target_kl=first["KL"] * 2, **options).history[0]["StopIter"] == 2
