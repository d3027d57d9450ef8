"""`imitate` learns from every example that it is given."""

import numpy as np
import pytest
from gymnasium.spaces import Discrete
from toys import column

import paceline


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_the_copy_of_a_table_knows_every_row(algo):
    actions = np.random.default_rng(0).integers(6, size=120).tolist()
    spaces = {"observation_space": Discrete(120), "action_space": Discrete(6)}
    run = paceline.imitate(enumerate(actions), algo=algo, steps=50_000, quiet=True, **spaces)
    assert run.policy.act_batch(range(120)) == actions
    # Nothing about one row tells of another, and the column must not suggest that it does.
    assert min(column(run, "HeldOutLoss")) > 1
