import tomllib

import pytest
from crowds import Scripted
from toys import column, spying, train

import paceline


class Paying(Scripted):
    def __init__(self, length, pay):
        super().__init__({"agent_0": [(0, length)], "agent_1": [(0, length)]})
        self.pay = pay

    def step(self, actions):
        observations, rewards, *rest = super().step(actions)
        return observations, {a: self.pay(self.t, actions[a]) for a in rewards}, *rest


def horizons(length, pay, **options):
    row = train(lambda: Paying(length, pay), rollout_len=100, steps=1200, **options).history[-1]
    return [1 / (1 - row[name]) for name in ("Gamma", "Lam")]


def test_the_horizon_is_short_where_every_step_pays():
    assert horizons(20, lambda t, action: action + t / 20) == pytest.approx([10, 3], rel=0.01)


@pytest.mark.parametrize("cost", [0, 0.1])
def test_it_spans_the_episode_where_only_the_end_pays_whatever_a_step_costs(cost):
    gamma, lam = horizons(80, lambda t, action: (t == 80) * (1 + action) - cost)
    assert gamma >= 200
    assert lam == pytest.approx(80, rel=0.01)


def test_a_given_value_stands_and_a_resume_goes_on_following_the_other():
    def make():
        return Paying(50, lambda t, action: float(t == 50))

    run = train(make, gamma=0.5, rollout_len=20, steps=80)
    config = tomllib.loads((run.path / "config.toml").read_text())
    assert (config["gamma"], config["lam"]) == (0.5, "auto")
    with paceline.Trainer.resume(run.path, env=make, steps=320, quiet=True) as trainer:
        for row in trainer:
            if row["Epoch"] == 3:
                trainer.set(lam=0.1)
    assert column(trainer.run, "Gamma") == [0.5] * 4
    lams = column(trainer.run, "Lam")
    assert (lams[0], lams[3]) == (0.95, 0.1)
    assert lams[1] > 0.97


def test_your_own_estimator_is_given_those_values():
    class Noting(type(spying())):
        def metrics(self, steps, options):
            return {"Seen": options.lam}

    run = train(lambda: Paying(16, lambda t, action: float(t == 16)), algo=Noting)
    assert column(run, "Seen") == column(run, "Lam") == [1 - 1 / 16] * 4
