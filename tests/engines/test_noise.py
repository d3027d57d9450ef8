import numpy as np
import pytest
from gymnasium.spaces import Box
from relay_kit import OBS, serve
from toys import Toy, saved_arrays, spying, train

import paceline

FREE = Box(-np.inf, np.inf, (2,))


class FreeActions(Toy):
    action_space = FREE


def slope_of_spectrum(noise):
    """Between periods of 8 and 128 steps."""
    power = np.square(np.abs(np.fft.rfft(noise.reshape(-1, 512)))).mean(axis=0)
    return -np.polyfit(np.log(np.arange(4, 64)), np.log(power[4:64]), 1)[0]


@pytest.mark.parametrize("exponent", [0, 0.5, 1, 2])
def test_noise_has_its_spectrum_and_is_still_a_unit_gaussian_at_each_step(exponent):
    options = {"noise_exponent": exponent, "log_std_init": 0, "rollout_len": 1024, "num_envs": 16}
    train(lambda: FreeActions(length=100), algo=(spy := spying()), epochs=1, **options)
    first, second = spy.seen[0].actions.T
    assert slope_of_spectrum(first) == pytest.approx(exponent, abs=0.3)
    assert (first.mean(), first.std()) == pytest.approx((0, 1), abs=0.15)
    assert np.mean(np.abs(first) < 1) == pytest.approx(0.683, abs=0.05)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.2
    assert abs(np.corrcoef(*first.reshape(2, -1))[0, 1]) < 0.2  # of other copies


@pytest.mark.parametrize("env", ["Pendulum-v1", "paceline/Pendulum-v1"])
def test_neither_actors_nor_a_resume_change_a_run_with_pink_noise(env):
    stopped = train(env, noise_exponent=1, callback=lambda row: row["Epoch"] < 2)
    resumed = paceline.resume(stopped.path, actors=2, quiet=True)
    assert saved_arrays(resumed) == saved_arrays(train(env, noise_exponent=1))
    assert saved_arrays(resumed) != saved_arrays(train(env, noise_exponent=0))


def test_an_agent_explores_with_its_servers_noise_and_a_policy_samples_independently():
    def persistence(act):
        actions = np.array([act(OBS)[0] for _ in range(2000)])
        return np.corrcoef(actions[1:], actions[:-1])[0, 1]

    with (
        serve(actions=FREE, noise_exponent=1, lr=0) as server,
        paceline.Agent(server.address) as agent,
    ):
        assert persistence(agent.episode().act) > 0.5
    policy = server.wait().policy
    assert abs(persistence(lambda obs: policy.act(obs, deterministic=False))) < 0.15
