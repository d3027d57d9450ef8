"""State in Gymnasium's wrappers and vector environments that would make a run wrong."""

from contextlib import closing

import numpy as np
import pytest
from gymnasium import Wrapper, wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from toys import Toy, train

import paceline


def frozen(env):
    env.update_running_mean = False
    return env


@pytest.mark.parametrize("name", ["NormalizeObservation", "NormalizeReward"])
@pytest.mark.parametrize(
    "make",
    [
        lambda scalar, vector: Wrapper(scalar(Toy())),
        lambda scalar, vector: frozen(wrappers.NormalizeReward(scalar(Toy()))),
        lambda scalar, vector: SyncVectorEnv([lambda: scalar(Toy())] * 4),
        lambda scalar, vector: AsyncVectorEnv([lambda: Wrapper(scalar(Toy()))]),
        lambda scalar, vector: wrappers.vector.RecordEpisodeStatistics(
            vector(SyncVectorEnv([Toy]))
        ),
    ],
    ids=["scalar", "under a frozen one", "in copies", "in processes", "vector"],
)
def test_running_statistics_are_refused_wherever_they_are(make, name):
    with pytest.raises(paceline.PacelineError, match=f"has Gymnasium's {name},"):
        paceline.train(
            lambda: make(getattr(wrappers, name), getattr(wrappers.vector, name)), steps=1
        )


def test_frozen_statistics_are_accepted():
    run = train(
        lambda: frozen(wrappers.NormalizeReward(frozen(wrappers.NormalizeObservation(Toy()))))
    )
    assert run.history[-1]["AverageEpRet"] == pytest.approx(5)


class Uneven(Toy):
    """Its generator decides how long each episode is."""

    def reset(self, *, seed=None, options=None):
        outcome = super().reset(seed=seed)
        self.length = int(self.np_random.integers(1, 4))
        return outcome


def test_a_reset_cancels_the_autoresets_of_workers_without_shared_memory():
    def played(shared):
        result = paceline.evaluate(
            "random", lambda: AsyncVectorEnv([Uneven] * 3, shared_memory=shared), 24
        )
        return result.returns, result.lengths

    returns, lengths = played(shared=False)
    assert returns == lengths
    assert (returns, lengths) == played(shared=True)


def test_so_does_the_first_reset_of_an_environment_that_has_been_used():
    with closing(AsyncVectorEnv([lambda: Toy(1), lambda: Toy(2)], shared_memory=False)) as env:
        env.reset()
        for _ in range(2):
            env.step(np.zeros(2, int))
        assert paceline.evaluate("random", env, 2).lengths == [1, 2]
