"""What `estimate` returns."""

import math
from dataclasses import dataclass

from paceline.evaluation.display import counted, estimate, number, summary_html
from paceline.runs.intervals import verdict

_UNKNOWN = (math.nan, math.nan)


@dataclass(frozen=True, repr=False, kw_only=True)
class Estimate:
    """The result of `estimate`. Where the log cannot tell, the player's figures are nan.

    Attributes:
        value: The player's mean reward for single decisions. For episodes it is the discounted
            return from the log's first observations, as if no episode were ever cut off.
        interval: The 95% interval of `value`.
        logged: The logger's own value, on the same rows and the same scale.
        gain_interval: The 95% interval of `gain`. Luck that both sides share cancels out of it.
        reason: Why the log cannot tell, and what to log. It is empty if the log can.
        rows: How many of the log's rows were used.
        effective_rows: How many rows of the player's own would have told as much.
        gamma: The discount, or None for single decisions.
    """

    value: float = math.nan
    interval: tuple[float, float] = _UNKNOWN
    logged: float
    gain_interval: tuple[float, float] = _UNKNOWN
    reason: str = ""
    rows: int
    effective_rows: float = math.nan
    gamma: float | None = None

    @property
    def supported(self) -> bool:
        """Whether the log can tell what the player would earn."""
        return not self.reason

    @property
    def gain(self) -> float:
        """`value` minus `logged`, which is positive if the player seems better than the logger."""
        return self.value - self.logged

    def __str__(self) -> str:
        figures = (f"  {name:<8} {text}" for name, text in self._figures())
        return "\n".join([f"{self._answer()}.", *figures])

    def __repr__(self) -> str:
        return f"<Estimate: {self}>"

    def _repr_html_(self) -> str:
        return summary_html(self._answer(), ["", ""], self._figures(), [])

    def _answer(self) -> str:
        if not self.supported:
            return f"Cannot tell. {self.reason.removesuffix('.')}"
        return f"The player is {verdict(self.gain, self.gain_interval, self.logged, 'the logger')}"

    def _figures(self) -> list[tuple[str, str]]:
        scale = "mean reward" if self.gamma is None else f"return discounted by {self.gamma:g}"
        rows = counted(self.rows, "row")
        if not self.supported:
            return [("logger", number(self.logged)), ("measure", scale), ("from", rows)]
        low, high = self.interval
        return [
            ("player", estimate(self.value, self.interval)),
            ("logger", number(self.logged, (high - low) / 2)),
            ("measure", scale),
            ("from", f"{rows}, worth {self.effective_rows:,.0f} of the player's own"),
        ]
