"""Keeping a part of a log aside, on which a policy that learned from the rest can be judged."""

from paceline.acting.policy_file import PolicyFile
from paceline.data.seen_episodes import is_aside
from paceline.logs import Log

_FEWEST_EPISODES = 8  # with fewer, the part aside could give no interval


def part_to_learn_from(log: Log) -> Log:
    """About three quarters of the episodes; or all, if they are too few or too uneven to split."""
    aside, lengths = is_aside(log.keys), log.batch.heads["lengths"]
    if len(aside) < _FEWEST_EPISODES or 2 * lengths[aside].sum() > len(log):
        return log
    return log.part(~aside)


def unseen_part(policy: PolicyFile, log: Log) -> Log | None:
    """The episodes that the policy has not learned from, or None if there are none."""
    if policy.seen is None:
        return log
    unseen = policy.seen.unseen(log.keys_for(policy.policy_of(None).spec))
    if unseen.all():
        return log
    return log.part(unseen) if unseen.any() else None
