"""The test that decides on candidates, against simulated scores."""

import numpy as np
import pytest

from paceline.relay.server.releases.trial import SequentialTest, Verdict

SHARE = 1 / 3


def trial(number, scores, random):
    """`scores` draws them for an array of sides."""
    test = SequentialTest(SHARE, number)
    while True:
        sides = random.random(200) < SHARE
        for side, score in zip(sides.tolist(), scores(sides, random).tolist(), strict=True):
            if verdict := test.add(side, score) or (test.futile and Verdict.UNDECIDED):
                return verdict


@pytest.mark.parametrize(
    "scores",
    [
        lambda sides, random: random.normal(size=len(sides)) * (1 + 4 * sides),
        lambda sides, random: -random.pareto(1.5, len(sides)),
        lambda sides, random: np.cumsum(random.random(len(sides))),
    ],
    ids=["a noisier candidate", "heavy tails", "a trend"],
)
def test_few_servers_ever_promote_a_candidate_that_is_no_better(scores):
    random = np.random.default_rng(0)
    fooled = [
        any(trial(number, scores, random) is Verdict.BETTER for number in range(1, 4))
        for _ in range(60)
    ]
    assert sum(fooled) <= 4


@pytest.mark.parametrize(("gain", "verdict"), [(1, Verdict.BETTER), (-1, Verdict.WORSE)])
def test_a_real_difference_is_found_in_any_units(gain, verdict):
    def scores(sides, random):
        return 1e6 + 1e-3 * (random.normal(size=len(sides)) + gain * sides)

    random = np.random.default_rng(0)
    assert [trial(5, scores, random) for _ in range(20)] == [verdict] * 20
