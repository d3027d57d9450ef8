"""How much higher one player's mean is than another's, in a test that may be read at any time.

Each outcome gives a term: its distance from the running mean, times the difference between the two
players' importance weights. Sides are drawn at random, so the terms' mean is the true difference.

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
from typing import Any, NamedTuple

import numpy as np

from paceline.data.steps import Flags
from paceline.relay.server.releases.outcomes import Doubles, Outcomes

_STAKES = np.geomspace(0.9, 0.005, 8)  # the share of the wealth that the worst term would lose
# For a loss y of at most the stake, log(1 - y) >= -y - y**2 / 2 - _CUBIC * y**3.
_CUBIC = (-np.log1p(-_STAKES) - _STAKES - _STAKES**2 / 2) / _STAKES**3
_MEAN_HORIZON = 200  # outcomes in the running mean: few enough to follow drifting traffic
_RANGE_DECAY = 0.9  # applied at each new candidate, so that an extreme value is slowly forgotten
_SUMS = 11  # a Tally's first fields are sums, and the others maxima
# A new window of recent traffic opens whenever the newest has this much exposure.
_WINDOW_STEP, _MOST_WINDOWS = 50, 128


class Tally(NamedTuple):
    """All that is kept of a player's outcomes against a control's.

    Each field has a column for the reward, and then one for each guardrail.
    """

    count: Doubles  # outcomes that either of the two might have played
    # Each outcome weighs as much as the smaller of the two shares, since it says less where one
    # player seldom plays. So this is about the number of outcomes that the rarer one has had.
    exposure: Doubles
    terms: Doubles
    squares: Doubles
    gains_cubed: Doubles
    losses_cubed: Doubles
    squared_distances: Doubles  # of the values from the running mean
    plays: Doubles  # outcomes that the player itself had, and their sum
    total: Doubles
    control_plays: Doubles
    control_total: Doubles
    weight: Doubles  # the most that a distance can be multiplied by, where the player chose
    control_weight: Doubles
    above: Doubles  # the largest distances from the running mean
    below: Doubles

    @classmethod
    def empty(cls, *shape: int) -> "Tally":
        return cls._make(np.zeros((len(cls._fields), *shape)))

    @classmethod
    def of(cls, outcomes: Outcomes, distances: Doubles, player: Flags, control: Flags) -> "Tally":
        """`player` and `control` say which sides each of them played on, as [rows, sides]."""
        both = np.array([player, control])
        shares = (both * outcomes.shares).sum(axis=2)
        weight = shares.min(axis=0)
        factors = weight / np.maximum(shares, 1e-300)
        own, other = factors * (both * outcomes.credit).sum(axis=2)
        counted = (weight > 0)[:, None] & ~np.isnan(distances)
        distances = np.where(counted, distances, 0.0)
        terms = (own - other)[:, None] * distances
        squares = terms * terms
        played = (both & outcomes.played).any(axis=2).astype(float)
        plays, totals = played @ counted, played @ np.where(counted, outcomes.values, 0.0)
        return cls(
            counted.sum(axis=0, dtype=float),
            weight @ counted,
            terms.sum(axis=0),
            squares.sum(axis=0),
            (squares * terms.clip(min=0)).sum(axis=0),
            -(squares * terms.clip(max=0)).sum(axis=0),
            (distances * distances).sum(axis=0),
            *(plays[0], totals[0], plays[1], totals[1]),
            *np.outer(factors.max(axis=1, initial=0), np.ones(distances.shape[1])),
            distances.max(axis=0, initial=0),
            -distances.min(axis=0, initial=0),
        )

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
        return np.sqrt(self.squared_distances / np.maximum(self.count, 1))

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

    def interval(self) -> tuple[Doubles, Doubles]:
        """The differences that the evidence leaves open, at 95% however often one looks."""
        return self._lowest(0.025), -self._mirrored()._lowest(0.025)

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


class Usual:
    """The running mean of each column of values, and how far values have been from it.

    A term is as unbiased around this mean as around 0, and varies far less.
    """

    def __init__(self, columns: int) -> None:
        self._count, self._mean, self._above, self._below = np.zeros((4, columns))
        self._only_flags = np.ones(columns, bool)  # whether every value so far was 0 or 1

    def distances(self, values: Doubles) -> Doubles:
        """Each value minus the mean of those before it. The first of all has the distance 0."""
        known = ~np.isnan(values)
        shifted = np.where(known, values - self._mean, 0.0)
        counts, sums = self._count + known.cumsum(axis=0), shifted.cumsum(axis=0)
        earlier = (sums - shifted) / np.maximum(counts - known, 1)
        distances = np.where(counts > 1, shifted - earlier, 0.0) * known
        self._mean = self._mean + sums[-1] / np.maximum(counts[-1], 1)
        self._count = np.minimum(counts[-1], _MEAN_HORIZON)
        self._above = np.maximum(self._above, distances.max(axis=0))
        self._below = np.maximum(self._below, -distances.min(axis=0))
        self._only_flags &= ((values == 0) | (values == 1) | ~known).all(axis=0)
        return np.where(known, distances, np.nan)

    def widened(self, tally: Tally) -> Tally:
        """The tally, allowing for extremes from before it began. A flag can always be 0 or 1, so
        an error that has never happened does not pass for one that cannot."""
        above = np.where(self._only_flags, 1 - self._mean, self._above)
        below = np.where(self._only_flags, self._mean, self._below)
        return tally._replace(
            above=np.maximum(tally.above, above), below=np.maximum(tally.below, below)
        )

    def forget_a_little(self) -> None:
        self._above, self._below = _RANGE_DECAY * self._above, _RANGE_DECAY * self._below

    def state(self) -> dict[str, Any]:
        return dict(vars(self))

    def restore(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
