"""How long rollouts are under `rollout_len="auto"`: short at first, and then longer.

A new policy is so far from a good one that a few steps show the way, and each update may move it
only a little. So frequent updates get it there in fewer steps. Later the gains are small beside the
noise, and it takes a large batch to find them.
"""

_DOUBLINGS, _UPDATES_TO_DOUBLE = 2, 100
_FEWEST_STEPS = 512  # in a batch; with fewer, the work between updates would take most of the time


def grown_length(full_length: int, num_envs: int, version: int) -> int:
    """The length of a rollout that is gathered with this version of the weights."""
    first = max(full_length / 2**_DOUBLINGS, _FEWEST_STEPS / num_envs)
    doublings = min(version / _UPDATES_TO_DOUBLE, _DOUBLINGS)
    return min(int(first * 2**doublings), full_length)
