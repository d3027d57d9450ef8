"""The random numbers that actions are sampled with. A stream's whole state is one uint64."""

import math

import numpy as np

from paceline.runtime.jit import inner

# Passed in place of a noise exponent, this asks for no noise at all: the likeliest action.
MODE = -1.0
_OCTAVES = 8  # the number of terms in correlated noise; the slowest changes every 128 steps
_STEP = 0x9E3779B97F4A7C15
_INCREMENT, _INVERSE = np.uint64(_STEP), np.uint64(pow(_STEP, -1, 2**64))
_ONE = np.uint64(1)


@inner
def uniform(state: np.uint64) -> tuple[np.uint64, float]:
    """SplitMix64 (Steele, Lea and Flood, 2014): the next state, and a number strictly in 0..1."""
    state += _INCREMENT
    return state, (float(_scrambled(state) >> np.uint64(12)) + 0.5) / 2.0**52


@inner
def gaussian(state: np.uint64, exponent: float, draws: int) -> tuple[np.uint64, float]:
    """The next state, and a standard normal number. `draws` is how many uniform numbers the stream
    gives in each environment step, where each normal number counts as two.

    Over the steps, the noise's power falls as 1 / frequency^exponent: 0 is white, and 1 is pink. As
    in the Voss-McCartney algorithm, it is a sum of normal terms, of which the k-th changes every
    2^k steps. Each term is a hash of the step number, which `state` encodes, so none is stored.
    """
    if exponent == MODE:
        return state, 0.0
    if not exponent:
        return _normal(state)
    time, place = divmod(state * _INVERSE, np.uint64(draws))
    total, variance, weight, growth = 0.0, 0.0, 1.0, 2 ** ((exponent - 1) / 2)
    for octave in range(_OCTAVES):
        key = (time * np.uint64(draws) + place) * np.uint64(_OCTAVES) + np.uint64(octave)
        total += weight * _normal(_scrambled(key))[1]
        time, variance, weight = time >> _ONE, variance + weight * weight, weight * growth
    return state + _INCREMENT + _INCREMENT, total / math.sqrt(variance)


@inner
def _normal(state: np.uint64) -> tuple[np.uint64, float]:
    """The next state, and an independent standard normal number, by the Box-Muller transform."""
    state, radius = uniform(state)
    state, angle = uniform(state)
    return state, math.sqrt(-2 * math.log(radius)) * math.cos(2 * math.pi * angle)


@inner
def _scrambled(bits: np.uint64) -> np.uint64:
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
