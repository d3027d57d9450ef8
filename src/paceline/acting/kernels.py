"""The per-step work of an actor, compiled. All hold the GIL: they are too short to hand it over."""

import math

import numpy as np
from numpy.typing import NDArray

from paceline.engines.base import Floats, Indices
from paceline.engines.scaling import standardize_into
from paceline.jit import inner, kernel

Flags = NDArray[np.bool_]
Doubles = NDArray[np.float64]
RandomStates = NDArray[np.uint64]

NONE = -1


@inner
def _uniform(state: np.uint64) -> tuple[np.uint64, float]:
    """SplitMix64: the next state, and a number strictly between 0 and 1."""
    state += np.uint64(0x9E3779B97F4A7C15)
    bits = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return state, (float(bits >> np.uint64(12)) + 0.5) / 2.0**52


@kernel()
def choose(
    outputs: Floats,
    log_std: Floats,
    masks: Flags,
    branches: Indices,
    acting: Flags,
    deterministic: bool,
    random: RandomStates,
    actions: Floats,
    log_probs: Floats,
) -> None:
    """Sample each row's action, or take its likeliest.

    Every row has its own random stream, which moves only when the row is `acting`. So its
    actions do not depend on which other rows share its actor.
    """
    for row in range(len(outputs)):
        state, log_prob, first = random[row], 0.0, 0
        for branch in range(len(branches)):
            end = first + branches[branch]
            choice, top = first, -math.inf
            for j in range(first, end):
                if masks[row, j] and outputs[row, j] > top:
                    choice, top = j, float(outputs[row, j])
            total = 0.0
            for j in range(first, end):
                if masks[row, j]:
                    total += math.exp(outputs[row, j] - top)
            if not deterministic:
                state, draw = _uniform(state)
                left = draw * total
                for j in range(first, end):
                    if masks[row, j]:
                        left -= math.exp(outputs[row, j] - top)
                        if left <= 0:
                            choice = j
                            break
            actions[row, branch] = choice - first
            log_prob += outputs[row, choice] - top - math.log(total)
            first = end
        for g in range(len(log_std)):
            noise = 0.0
            if not deterministic:
                state, radius = _uniform(state)
                state, angle = _uniform(state)
                noise = math.sqrt(-2 * math.log(radius)) * math.cos(2 * math.pi * angle)
            actions[row, len(branches) + g] = outputs[row, first + g] + noise * math.exp(log_std[g])
            log_prob -= noise * noise / 2 + log_std[g] + math.log(2 * math.pi) / 2
        log_probs[row] = log_prob
        if acting[row]:
            random[row] = state


@kernel()
def find_unusable(
    features: Floats, states: Floats, masks: Flags, branches: Indices, acting: Flags
) -> int:
    """The first acting row with a number that is not finite or a branch with no legal choice."""
    for row in range(len(acting)):
        usable = True
        for column in range(features.shape[1]):
            usable &= math.isfinite(features[row, column])
        for column in range(states.shape[1]):
            usable &= math.isfinite(states[row, column])
        first = 0
        for size in branches:
            possible = False
            for j in range(first, first + size):
                possible |= masks[row, j]
            usable &= possible
            first += size
        if acting[row] and not usable:
            return row
    return NONE


@kernel()
def admit(
    slot: int,
    shown: tuple[Floats, Floats, Flags, Flags],
    rollout: tuple[Floats, Floats, Flags, Flags],
    scaling: tuple[Floats, Floats, Floats],
    branches: Indices,
    standardized: Floats,
) -> int:
    """Record and standardise what the rows are shown. Returns the first that is unusable."""
    features, states, masks, acting = shown
    for row in range(len(acting)):
        for column in range(features.shape[1]):
            rollout[0][slot, row, column] = features[row, column]
        for column in range(states.shape[1]):
            rollout[1][slot, row, column] = states[row, column]
        for column in range(masks.shape[1]):
            rollout[2][slot, row, column] = masks[row, column]
        rollout[3][slot, row] = acting[row]
    standardize_into(features, scaling[0], scaling[1], scaling[2], standardized)
    return find_unusable(features, states, masks, branches, acting)


@kernel()
def credit(
    slot: int,
    outcome: tuple[Doubles, Flags, Flags],
    tallies: tuple[Indices, Doubles, Indices],
    rollout: tuple[Flags, Floats, Flags, Flags, Doubles, Indices],
    ended_at: Indices,
) -> tuple[int, int]:
    """Give each row's reward and ending to its latest action, however long ago that was.

    Clears `outcome`, and fills `ended_at` with the slot of each episode that was truncated.
    Returns how many were, and the first row whose reward is not finite.
    """
    new_rewards, now_terminated, now_truncated = outcome
    latest, returns, lengths = tallies
    valid, rewards, terminated, truncated, episode_returns, episode_lengths = rollout
    truncations = 0
    for row in range(len(latest)):
        if valid[slot, row]:
            latest[row] = slot
            lengths[row] += 1
        if not math.isfinite(np.float32(new_rewards[row])):
            return truncations, row
        at = latest[row]
        returns[row] += new_rewards[row]
        ended_at[row] = NONE
        if at != NONE:
            rewards[at, row] += new_rewards[row]
        if now_terminated[row] or now_truncated[row]:
            if at != NONE:
                episode_returns[at, row], episode_lengths[at, row] = returns[row], lengths[row]
                if now_terminated[row]:
                    terminated[at, row] = True
                else:
                    truncated[at, row], ended_at[row] = True, at
                    truncations += 1
            latest[row], returns[row], lengths[row] = NONE, 0, 0
        new_rewards[row], now_terminated[row], now_truncated[row] = 0, False, False
    return truncations, NONE
