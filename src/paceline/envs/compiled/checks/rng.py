"""Checking the arguments of `rng`'s methods. With bad ones Numba draws nonsense or hangs."""

from collections.abc import Mapping

from llvmlite.ir import DoubleType
from numba import types

from paceline.envs.compiled.site import Site, Value

# What NumPy requires. Each rule compares an argument with a number or with another argument.
_RULES = {
    "beta": ("a > 0", "b > 0"),
    "binomial": ("n >= 0", "n < 9.2e18", "p >= 0", "p <= 1"),
    "chisquare": ("df > 0",),
    "exponential": ("scale >= 0",),
    "f": ("dfnum > 0", "dfden > 0"),
    "gamma": ("shape >= 0", "scale >= 0"),
    "geometric": ("p > 0", "p <= 1"),
    "laplace": ("scale >= 0",),
    "logistic": ("scale >= 0",),
    "lognormal": ("sigma >= 0",),
    "logseries": ("p >= 0", "p < 1"),
    "negative_binomial": ("n > 0", "n < 1e18", "p > 1e-18", "p <= 1"),
    "noncentral_chisquare": ("df > 0", "nonc >= 0"),
    "noncentral_f": ("dfnum > 0", "dfden > 0", "nonc >= 0"),
    "normal": ("scale >= 0",),
    "pareto": ("a > 0",),
    "poisson": ("lam >= 0", "lam < 9.2e18"),
    "power": ("a > 0",),
    "rayleigh": ("scale >= 0",),
    "standard_gamma": ("shape >= 0",),
    "standard_t": ("df > 0",),
    "triangular": ("left <= mode", "mode <= right", "left < right"),
    "uniform": ("low > -inf", "high < inf", "low <= high"),
    "wald": ("mean > 0", "scale > 0"),
    "weibull": ("a >= 0",),
    "zipf": ("a > 1",),
}


def check_draw(site: Site, method: str, arguments: Mapping[str, Value]) -> None:
    """Emit the checks of the arguments of `rng.method(...)`. A NaN fails every check."""

    def number(word: str) -> object:
        if word in arguments:
            return site.cast(arguments[word], types.float64)
        return DoubleType()(float(word))

    for rule in _RULES.get(method, ()):
        left, comparison, right = rule.split()
        holds = site.builder.fcmp_ordered(comparison, number(left), number(right))
        site.require(holds, ValueError, f"rng.{method} needs {rule}")
