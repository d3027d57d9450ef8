"""How much higher one player's mean is than another's, in a test that may be read at any time.

Each outcome gives a term: its distance from the usual value (usual.py), times the difference of the
two players' importance weights. Sides are drawn at random, so terms average the true difference.

The test is testing by betting (Shafer, 2021). If the difference is at most some value, then a bet
that the terms exceed that value is no better than fair. By Ville's inequality, the wealth of such a
game ever reaches 1 / level with a probability of at most that level, however often one looks. The
wealth is spread over several stakes, since the best one depends on the unknown difference. A lower
bound on its logarithm needs only the sums of the terms' first three powers, so those are all that
is kept (compare Fan, Grama and Liu, 2015).

A stake must not risk all the wealth, and outcomes have no known bounds, so the largest distances
seen so far stand in for them. A player that is better except for a rare disaster may therefore pass
before its first disaster, as it would pass any test.
"""

import math
from typing import NamedTuple

import numpy as np

from paceline.data.steps import Flags
from paceline.relay.server.releases.outcomes import Doubles, Outcomes

_STAKES = np.geomspace(0.9, 0.005, 8)  # the share of the wealth that the worst term would lose
# For a loss y of at most the stake, log(1 - y) >= -y - y**2 / 2 - _CUBIC * y**3.
_CUBIC = (-np.log1p(-_STAKES) - _STAKES - _STAKES**2 / 2) / _STAKES**3
_SUMS = 11  # a Tally's first fields are sums, and the others maxima
# A new window of recent traffic opens whenever the newest has this much exposure.
_WINDOW_STEP, _MOST_WINDOWS = 50, 128


class Tally(NamedTuple):
    """All that is kept of a player's outcomes against a control's.

    Each field has a column for the reward, and then one for each guardrail.
    """

    outcomes: Doubles  # how many either of the two might have played
    # Each outcome weighs as much as the smaller of the two shares, since it says less where one
    # player seldom plays. So this is about the number of outcomes that the rarer one has had.
    exposure: Doubles
    terms: Doubles
    squares: Doubles
    gains_cubed: Doubles
    losses_cubed: Doubles
    squared_distances: Doubles  # of the values from the usual ones
    plays: Doubles  # outcomes that the player itself had, and their sum
    total: Doubles
    control_plays: Doubles
    control_total: Doubles
    weight: Doubles  # the most that a distance can be multiplied by, where the player chose
    control_weight: Doubles
    above: Doubles  # the largest distances from the usual ones
    below: Doubles

    @classmethod
    def empty(cls, *shape: int) -> "Tally":
        return cls._make(np.zeros((len(cls._fields), *shape)))

    @classmethod
    def of(cls, outcomes: Outcomes, distances: Doubles, player: Flags, control: Flags) -> "Tally":
        """`player` and `control` say which sides each of them played on, as [sides, n]."""
        both = np.array([player, control])
        shares = (both * outcomes.shares).sum(axis=1)
        weight = shares.min(axis=0)
        factors = weight / np.maximum(shares, 1e-300)
        own, other = factors * (both * outcomes.credit).sum(axis=1)
        counted = (weight > 0) & ~np.isnan(distances)
        distances, values = np.where(counted, [distances, outcomes.values], 0.0)
        terms = (own - other) * distances
        squares = terms * terms
        cubes = squares * terms
        own_plays, control_plays = np.any(both & outcomes.played, 1, keepdims=True) & counted
        sums = np.array(
            [
                *(counted, weight * counted, terms, squares),
                *(np.maximum(cubes, 0), np.maximum(-cubes, 0), distances * distances),
                *(own_plays, own_plays * values, control_plays, control_plays * values),
            ]
        ).sum(axis=2)
        maxima = np.array([*(factors[:, None] * counted), distances, -distances])
        return cls(*sums, *maxima.max(axis=2, initial=0))

    def merged(self, other: "Tally") -> "Tally":
        sums = map(np.add, self[:_SUMS], other[:_SUMS])
        return Tally(*sums, *map(np.maximum, self[_SUMS:], other[_SUMS:]))

    @property
    def difference(self) -> Doubles:
        """The estimate of the player's mean minus the control's."""
        return self.terms / np.maximum(self.exposure, 1e-300)

    @property
    def standard_error(self) -> Doubles:
        return np.sqrt(self.squares) / np.maximum(self.exposure, 1e-300)

    @property
    def deviation(self) -> Doubles:
        """The standard deviation of single outcomes."""
        return np.sqrt(self.squared_distances / np.maximum(self.outcomes, 1))

    @property
    def mean(self) -> Doubles:
        return self.total / np.maximum(self.plays, 1)

    @property
    def control_mean(self) -> Doubles:
        return self.control_total / np.maximum(self.control_plays, 1)

    def evidence_above(self, value: Doubles | float) -> Doubles:
        """The logarithm of the wealth from betting that the difference is above `value`. If it is
        not, this ever reaches `needed(level)` with a probability of at most that level."""
        start, slope = self._bets()
        return np.asarray(np.logaddexp.reduce(start - slope * np.asarray(value)[..., None], -1))

    def evidence_below(self, value: Doubles | float) -> Doubles:
        return self._mirrored().evidence_above(-value)

    def interval(self, level: float = 0.025) -> tuple[Doubles, Doubles]:
        """The differences that the evidence leaves open. However often one looks, each end is ever
        wrong with a probability of at most `level`."""
        return self._lowest(level), -self._mirrored()._lowest(level)

    def _bets(self) -> tuple[Doubles, Doubles]:
        """For each stake, the logarithm of its wealth is at least `start - slope * value`."""
        worst = np.maximum(self.below * self.weight, self.above * self.control_weight)
        rates = _STAKES / np.maximum(worst, 1e-60)[..., None]
        terms, squares, cubes, exposure = (
            field[..., None]
            for field in (self.terms, self.squares, self.losses_cubed, self.exposure)
        )
        start = rates * terms - rates**2 * squares / 2 - _CUBIC * rates**3 * cubes
        return start - math.log(len(_STAKES)), rates * exposure

    def _lowest(self, level: float) -> Doubles:
        start, slope = self._bets()
        slope = np.maximum(slope, 1e-100)
        lowest = ((start - needed(level)) / slope).max(axis=-1)  # what one stake alone rules out
        for _ in range(3):  # Newton's method adds the other stakes, and never overshoots
            wealth = np.exp((start - slope * lowest[..., None]).clip(-300, 300))
            total = wealth.sum(axis=-1)
            lowest += (np.log(total) - needed(level)) * total / (wealth * slope).sum(axis=-1)
        return np.asarray(lowest)

    def _mirrored(self) -> "Tally":
        """The tally of the negated values, as far as bets read it."""
        return self._replace(
            terms=-self.terms, losses_cubed=self.gains_cubed, above=self.below, below=self.above
        )


def needed(level: float) -> float:
    """The evidence that mere luck reaches with a probability of at most `level`."""
    return -math.log(level)


def extend_windows(windows: Tally, new: Tally) -> Tally:
    """Add outcomes to tallies of recent traffic, which begin at different times and all end now.

    Their fields are [windows, columns], longest first. A change shows soonest in the window that
    began with it, where no earlier outcome weighs against it.
    """
    windows = windows.merged(new)
    if windows.exposure[-1].max() < _WINDOW_STEP:
        return windows
    kept = np.array(windows)[:, 1 - _MOST_WINDOWS :]
    return Tally._make(np.concatenate([kept, np.zeros_like(kept[:, :1])], axis=1))
