"""Student's 95% interval, and the number of decimals that it takes to show a result."""

import math


def margin(standard_error: float, degrees: float) -> float:
    """Half the width of Student's 95% interval, with `degrees` degrees of freedom."""
    from scipy.special import stdtrit  # slow to import

    return float(stdtrit(degrees, 0.975)) * standard_error


def decimals(value: float, uncertainty: float = 0.0, fewest: int = 2) -> int:
    """The decimals needed to show two digits of `uncertainty`, or without one, of `value`."""
    scale = uncertainty if 1e-7 * abs(value) < uncertainty < math.inf else abs(value)
    if not 1e-12 < scale < math.inf:
        return fewest
    return max(fewest, 1 - math.floor(math.log10(scale)))
