"""The chances that a decision records, against the frequencies of what is chosen."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Sequence

import paceline
from paceline.data.decisions import Side
from paceline.data.steps import StepTable
from paceline.relay.canary import Lineup
from paceline.relay.choosing import Chooser, weigh
from paceline.relay.samplers import sampler_factory

ROWS = Dict({"user": Box(-9, 9, (2,)), "candidates": Sequence(Box(-9, 9, (2,)), stack=True)})
OFFERED = {"user": [1, 2], "candidates": [[0, 1], [2, -1], [1, 1], [-2, 0]]}


def lineup_of(observations, actions, algo, **shares):
    """Three versions with unrelated weights."""
    server = paceline.Server(observations, actions, algo=algo, address="127.0.0.1:0")
    with server, paceline.Agent(server.address) as agent:
        first = agent._shared.source.lineup.released
    make, weights = sampler_factory(first.spec, b"", 0), first._weights
    random, samplers = np.random.default_rng(0), []
    for version in range(3):
        parameters = random.normal(0, 0.2, len(weights.parameters)).astype(np.float32)
        parameters[first.spec.layers.distribution] = (0.2, 5) if algo == "bandit" else 0.5
        samplers.append(make(replace(weights, version=version, parameters=parameters)))
    return Lineup(tuple(samplers), **shares)


@pytest.mark.parametrize(
    ("observations", "actions", "algo", "obs", "mask", "ruled"),
    [
        (ROWS, Discrete(6), "bandit", OFFERED, [1, 0, 1, 1], 2),
        (Box(-9, 9, (2,)), MultiDiscrete([2, 3]), "ppo", [1, 2], None, [1, 0]),
        (Box(-9, 9, (2,)), Discrete(3, start=5), "dqn", [1, 2], None, 6),
    ],
)
def test_a_decisions_probability_is_how_often_its_action_is_chosen(
    observations, actions, algo, obs, mask, ruled
):
    shares = {"share": 0.5, "candidate_share": 0.3, "rule_share": 0.1}
    lineup, count = lineup_of(observations, actions, algo, **shares), 5000
    chooser = Chooser(lineup.released.spec, 0)
    made = [chooser.choose(lineup, "id", obs, mask, lambda *_: ruled) for _ in range(count)]
    chosen, decisions = [str(np.ravel(a)) for a, _ in made], weigh([d for _, d in made])

    stated = {action: one.probability for action, one in zip(chosen, decisions, strict=True)}
    assert sum(stated.values()) == pytest.approx(1, abs=0.005)
    for action, times in Counter(chosen).items():
        assert times / count == pytest.approx(stated[action], abs=0.04)
    sides = np.bincount([decision.side for decision in decisions]) / count
    assert sides == pytest.approx([0.4, 0.3, 0.2, 0.1], abs=0.04)

    step = StepTable(chooser.spec, 1)
    for action, decision in list(zip(chosen, decisions, strict=True))[:50]:
        step.bytes[0] = np.frombuffer(decision.step, np.uint8)
        branches = chooser.spec.actions.branches
        taken = branches.cumsum() - branches + step.actions[0].astype(int)
        exact = [sampler.probabilities(step)[taken].prod() for sampler in lineup.samplers]
        agrees = float(action == str(np.ravel(ruled)))
        assert decision.chances == pytest.approx([*exact, agrees], rel=1e-4)
        assert decision.version == (0, 1, 2, -1)[decision.side]


def test_a_continuous_action_has_no_probability():
    lineup = lineup_of(Box(-9, 9, (2,)), Box(-4, 4, (1,)), "ppo", rule_is_release=True)
    action, made = Chooser(lineup.released.spec).choose(lineup, "id", [0, 0], None, lambda *_: [3])
    assert (action, made.side) == ([3], Side.RULE)
    assert math.isnan(weigh([made])[0].probability)
