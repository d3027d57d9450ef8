"""Rewards that come long after the action that earned them, with no sign in the observations.

A critic cannot carry such a reward back, so only whole returns credit the right action. Those are
noisy, and wait for the episode's end, so a run turns to them only once it has seen the need.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.data.sample_batch import HEAD, Ending, SampleBatch
from paceline.data.steps import Records
from paceline.engines.base import Floats, Indices
from paceline.runtime.jit import kernel

WHOLE_RETURNS = {"gamma": 0.999, "lam": 1.0}
LONGEST_WAIT = 1000  # steps; a longer trajectory is learned from without its end
_NEW = -1
_LONGEST_PATTERN = 4096  # steps, after which the time within an episode wraps around
_KEPT_SHARE = 0.95  # of the evidence, from one update to the next
_LEAST_PAYBACK = 0.1  # as a share of the surprises
_LEAST_REWARD_SHARE = 0.65  # of the surprises, where they count as coming from the rewards


class PaybackTest:
    """Finds out whether what looks like a gain is paid back beyond the advantages' horizon.

    A surprise is a step's temporal-difference error. If observations show all that matters, one
    surprise says nothing of later ones. If an action takes a small reward now and forgoes a larger
    one later, unseen, then a good surprise is followed by a bad one. A critic's own errors can look
    the same, so the rewards must bear it out: either they are what the surprises consist of, or
    they too are lower after a good surprise.
    """

    def __init__(self) -> None:
        self.found, self._updates = False, 0
        # Three running sums, each for later surprises and for later rewards: see `products`.
        self._sums = np.zeros((3, 2))
        self._open, self._earlier = np.zeros(0, HEAD), np.zeros((0, 2))

    def follow(self, heads: Records, surprises: Floats, rewards: Floats, decay: float) -> None:
        """An advantage holds `decay` times less of a surprise for each step between the two."""
        if self.found:
            return
        outcomes = _centred_by_time(heads, surprises, rewards)
        # The added row of zeros is the one that _NEW picks.
        earlier = np.vstack([self._earlier, np.zeros(2)])[_continued(self._open, heads)]
        decays = (WHOLE_RETURNS["gamma"], float(decay))
        echoes = _echoes(outcomes, np.array(heads["lengths"]), earlier, *decays)
        still_open = heads["endings"] == Ending.OPEN
        self._open, self._earlier = heads[still_open], earlier[still_open]
        self._updates += 1
        products = (echoes.sum(axis=0), np.square(echoes).sum(axis=0), outcomes[:, 0] @ outcomes)
        self._sums = _KEPT_SHARE * self._sums + products
        outlast_horizon = (heads["first_steps"] + heads["lengths"]).mean() * (1 - decay) > 1
        self.found = bool(outlast_horizon and self._is_convincing())

    def state(self) -> dict[str, Any]:
        arrays = {"sums": self._sums, "open": self._open.view(np.uint8), "earlier": self._earlier}
        return {"found": self.found, "updates": self._updates, **arrays}

    def restore(self, state: dict[str, Any]) -> None:
        self.found, self._updates, self._sums = state["found"], state["updates"], state["sums"]
        self._open, self._earlier = np.array(state["open"]).view(HEAD), state["earlier"]

    def _is_convincing(self) -> bool:
        echoes, variances, (squares, from_rewards) = self._sums
        # The test is repeated at every update, so it asks for more the longer a run has lasted.
        standard_errors = 3 + 0.4 * math.log(max(1, self._updates / 8))
        in_surprises, in_rewards = -echoes > standard_errors * np.sqrt(variances)
        borne_out = in_rewards or from_rewards > _LEAST_REWARD_SHARE * squares
        return bool(in_surprises and borne_out and -echoes[0] > _LEAST_PAYBACK * squares)


class WaitingSteps:
    """The steps of open episodes, which wait here until the rest of their episode has come."""

    def __init__(self, step_type: np.dtype[Any]) -> None:
        self._waiting = SampleBatch(*(np.zeros(0, kind) for kind in (step_type, HEAD, step_type)))

    def exchange(self, batch: SampleBatch) -> SampleBatch:
        """Take a rollout, and give back the trajectories that are ready to be learned from."""
        waiting = self._waiting
        both, before = SampleBatch.join([waiting, batch]), _continued(waiting.heads, batch.heads)
        joins = before != _NEW
        # Each new trajectory goes behind the one that it continues, and the two become one.
        new_places = np.arange(len(waiting.heads), len(both.heads))
        order = np.argsort(
            np.append(np.arange(len(waiting.heads)), np.where(joins, before, new_places)),
            kind="stable",
        )
        heads = both.heads.copy()
        heads["lengths"][new_places[joins]] += waiting.heads["lengths"][before[joins]]
        heads["first_steps"][new_places[joins]] = waiting.heads["first_steps"][before[joins]]
        kept = order[~np.isin(order, before)]
        joined = SampleBatch(both.select(order).steps, heads[kept], both.finals[kept])

        goes_on = (kept >= len(waiting.heads)) & (joined.heads["endings"] == Ending.OPEN)
        waits = goes_on & (joined.heads["lengths"] < LONGEST_WAIT)
        self._waiting = joined.select(np.flatnonzero(waits))
        return joined.select(np.flatnonzero(~waits))

    def state(self) -> dict[str, Any]:
        return {name: records.view(np.uint8) for name, records in vars(self._waiting).items()}

    def restore(self, state: dict[str, Any]) -> None:
        parts = vars(self._waiting).items()
        self._waiting = SampleBatch(*(np.array(state[name]).view(own.dtype) for name, own in parts))


def _centred_by_time(heads: Records, *columns: Floats) -> NDArray[np.float64]:
    """Each value, less the mean at the same step of the other episodes, as [step, column].

    What happens at some step of every episode is no action's doing.
    """
    lengths = heads["lengths"]
    starts = np.cumsum(lengths) - lengths
    times = np.arange(lengths.sum()) + np.repeat(heads["first_steps"] - starts, lengths)
    times %= _LONGEST_PATTERN
    counts = np.bincount(times)[times]
    centred = []
    for values in columns:
        means = np.bincount(times, values)[times] / counts
        centred.append(values - np.where(counts > 3, means, values.mean()))
    return np.column_stack(centred)


def _continued(earlier: Records, heads: Records) -> Indices:
    """For each of `heads`, the number of the `earlier` trajectory that it continues, or _NEW."""
    stops = earlier["first_steps"] + earlier["lengths"]
    keys = zip(earlier["episodes"].tolist(), stops.tolist(), strict=True)
    numbers = {key: number for number, key in enumerate(keys)}
    found, places = np.full(len(heads), _NEW), np.flatnonzero(heads["first_steps"])
    starts = heads[["episodes", "first_steps"]][places].tolist()
    found[places] = [numbers.pop(key, _NEW) for key in starts]
    return found


@kernel()
def _echoes(
    outcomes: NDArray[np.float64],
    lengths: Indices,
    earlier: NDArray[np.float64],
    far_decay: float,
    near_decay: float,
) -> NDArray[np.float64]:
    """For each trajectory: the sum of its surprises, and of its rewards, each times the surprises
    that came more than the near horizon before. Those are the two columns of `outcomes`.

    `earlier` has each trajectory's far and near sums of surprises, and is brought up to date.
    """
    echoes, first = np.zeros((len(lengths), 2)), 0
    for n in range(len(lengths)):
        far, near = earlier[n, 0], earlier[n, 1]
        for step in range(first, first + lengths[n]):
            surprise, reward = outcomes[step, 0], outcomes[step, 1]
            echoes[n, 0] += surprise * (far - near)
            echoes[n, 1] += reward * (far - near)
            far, near = far_decay * (far + surprise), near_decay * (near + surprise)
        earlier[n, 0], earlier[n, 1] = far, near
        first += lengths[n]
    return echoes
