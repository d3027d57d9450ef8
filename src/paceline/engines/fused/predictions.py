"""FusedLosses with no gradient, through which a pass gives out what the networks predict."""

from typing import NamedTuple

from paceline.data.steps import Flags
from paceline.engines.base import Floats, Indices
from paceline.engines.distributions import Distribution
from paceline.engines.kernels.layers import ZERO, Net
from paceline.engines.kernels.vectors import Pointer


class LogProbs(NamedTuple):
    """A FusedLoss that only fills in the `log_probs` of the `actions`."""

    distribution: Distribution
    masks: Flags
    actions: Floats
    log_probs: Floats

    @staticmethod
    def metrics() -> tuple[str, ...]:
        return ()

    def differentiate(
        self,
        net: Net,
        rows: Indices,
        outputs: Pointer,
        share: float,
        gradient: Floats,
        totals: Floats,
    ) -> None:
        log_prob, _ = self.distribution.evaluate(net, self.masks, self.actions, rows, outputs, ZERO)
        for r in range(len(rows)):
            self.log_probs[rows[r]] = log_prob[r]


class Values(NamedTuple):
    """A FusedLoss that only fills in a critic's `values`."""

    values: Floats

    @staticmethod
    def metrics() -> tuple[str, ...]:
        return ()

    def differentiate(
        self,
        net: Net,
        rows: Indices,
        outputs: Pointer,
        share: float,
        gradient: Floats,
        totals: Floats,
    ) -> None:
        for r in range(len(rows)):
            self.values[rows[r]] = outputs[r]
