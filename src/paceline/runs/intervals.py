"""Student's 95% interval, and how a result with such an interval is put into words."""

import math
from collections.abc import Sequence

import numpy as np


def margin(standard_error: float, degrees: float) -> float:
    """Half the width of Student's 95% interval, with `degrees` degrees of freedom."""
    from scipy.special import stdtrit  # slow to import

    return float(stdtrit(degrees, 0.975)) * standard_error


def mean_interval(values: Sequence[float]) -> tuple[float, float]:
    """Student's 95% interval for the mean. For a single value it is infinite."""
    if len(values) < 2:
        return -math.inf, math.inf
    mean = float(np.mean(values))
    reach = margin(float(np.std(values, ddof=1)) / math.sqrt(len(values)), len(values) - 1)
    return mean - reach, mean + reach


def decimals(value: float, uncertainty: float = 0.0, fewest: int = 2) -> int:
    """The decimals needed to show two digits of `uncertainty`, or without one, of `value`."""
    scale = uncertainty if 1e-7 * abs(value) < uncertainty < math.inf else abs(value)
    if not 1e-12 < scale < math.inf:
        return fewest
    return max(fewest, 1 - math.floor(math.log10(scale)))


def verdict(
    gain: float, interval: tuple[float, float], rule_mean: float, rule: str = "the rule"
) -> str:
    """How a policy's mean return compares with the rule's, in words that follow "The policy is"."""
    low, high = interval
    if gain == low == high == 0:
        return f"the same as {rule} in every episode"
    places = decimals(gain, (high - low) / 2, fewest=1 if abs(gain) >= 10 else 2)
    if not math.isfinite(high - low):
        return (
            f"not clearly different from {rule}: the difference is {gain:+,.{places}f}, and one "
            "episode gives no interval"
        )
    # A percentage of a return near 0 would be huge, and say nothing.
    share = f" ({abs(gain / rule_mean):.1%})" if abs(gain) < 10 * abs(rule_mean) else ""
    if low <= 0 <= high:
        return (
            f"not clearly better or worse than {rule}: the difference is {gain:+,.{places}f}, "
            f"with a 95% interval of {low:+,.{places}f} to {high:+,.{places}f}"
        )
    least, most = sorted((abs(low), abs(high)))
    return (
        f"{'better' if gain > 0 else 'worse'} than {rule} by {abs(gain):,.{places}f}{share}, "
        f"with a 95% interval of {least:,.{places}f} to {most:,.{places}f}"
    )
