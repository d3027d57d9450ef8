"""Keeping a learner's weights and version numbers in step with the history of releases."""

from copy import deepcopy
from dataclasses import replace

import numpy as np

from paceline.algorithms.base import Learner
from paceline.algorithms.off_policy import ReplayLearner
from paceline.relay.server.releases.folder import History, Snapshot


def starting_history(
    learner: Learner, stored: History | None, used: int, *, warm_start: bool
) -> History:
    """The history to start from. After a crash, the learner skips the version numbers up to `used`,
    because agents and recordings know those numbers as other weights."""
    weights = learner.weights()
    from_scratch = not (warm_start or weights.version)
    if stored is None:
        first = _renumber(learner, used + 1 if used > weights.version else weights.version)
        history = History([first], first.version, from_scratch)
        return history.with_event(f"Began at version {first.version}")
    released, untrained = stored.released, not (stored.learner_version or weights.version)
    if (
        released
        and untrained
        and not np.array_equal(weights.parameters, released.weights.parameters)
    ):
        # The server was killed before its first checkpoint, and has a new init_from or seed.
        first = _renumber(learner, used + 1)
        changes = {"releases": [first], "learner_version": first.version, "first": None}
        return replace(stored, from_scratch=from_scratch, **changes)
    if not released:
        if max(used, stored.learner_version) > weights.version:
            _renumber(learner, max(used, stored.learner_version) + 1)
    elif used > max(weights.version, stored.learner_version):
        if weights.version <= stored.learner_version:  # `rewind` will renumber it
            return replace(stored, learner_version=used + 1)
        _renumber(learner, used + 1)
    return stored


def rewind(learner: Learner, history: History) -> None:
    """Put the learner back to the released policy, under the number that the history gives it."""
    if not history.released:  # a rule has no weights to go back to
        _renumber(learner, history.learner_version)
        return
    state = deepcopy(history.released.learner)
    learner.restore(state | {"version": history.learner_version})
    if isinstance(learner, ReplayLearner):
        learner.forget_steps_after(state)


def _renumber(learner: Learner, version: int) -> Snapshot:
    state = deepcopy(learner.state()) | {"version": version}
    if version != learner.weights().version:
        learner.restore(deepcopy(state))
    return Snapshot(learner.weights(), state)
