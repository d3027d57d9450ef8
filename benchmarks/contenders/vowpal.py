"""Vowpal Wabbit's contextual bandit, which learns from each decision before it makes the next."""

import numpy as np
from vowpalwabbit import Workspace

from benchmarks.common.streams import Stream

SETTINGS = (
    "--epsilon 0.02",
    "--epsilon 0.1",
    "--squarecb --gamma_scale 10",
    "--squarecb --gamma_scale 1000",
)


def play(stream: Stream, setting: str, seed: int) -> np.ndarray:
    """Return its actions. It is given standardised features, and rewards between 0 and 1."""
    model = Workspace(f"--cb_explore_adf -q UA --quiet {setting}")
    random, actions = np.random.default_rng(seed), np.zeros(len(stream), int)
    context = (stream.context - stream.context.mean(axis=0)) / (stream.context.std(axis=0) + 1e-9)
    costs = (stream.rewards.min() - stream.rewards) / np.ptp(stream.rewards)
    for index in range(len(stream)):
        lines = [f"shared |U constant {_named(context[index])}"]
        for action in np.flatnonzero(stream.mask[index]):
            row = f"a{action}" if stream.rows is None else _named(stream.rows[index, action])
            lines.append(f"|A {row}")
        chances = np.array(model.predict(lines))
        actions[index] = action = random.choice(len(chances), p=chances / chances.sum())
        lines[1 + action] = f"0:{costs[index, action]:.5f}:{chances[action]} {lines[1 + action]}"
        model.learn(lines)
    model.finish()
    return actions


def _named(features: np.ndarray) -> str:
    return " ".join(f"f{column}:{value:.4f}" for column, value in enumerate(features.tolist()))
