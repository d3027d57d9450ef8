"""Keeping a learner's weights and version numbers in step with the history of releases."""

from copy import deepcopy
from dataclasses import replace

import numpy as np

from paceline.algorithms.base import Learner
from paceline.algorithms.off_policy import ReplayLearner
from paceline.relay.server.options import ServeOptions
from paceline.relay.server.releases.folder import ReleaseFolder
from paceline.relay.server.releases.history import History, Snapshot


def open_history(
    learner: Learner, folder: ReleaseFolder, options: ServeOptions, had_canary: bool
) -> History:
    """The history that a server starts from. Its learner may get a higher version number."""
    version = learner.weights().version
    stored = folder.read(version, needed=had_canary and options.canary < 1 and version > 0)
    history = _catch_up(learner, stored, folder.latest_version(), options.init_from is not None)
    if history.has_rule or not options.guardrails:
        return replace(history, first=None)
    return replace(history, first=history.first or history.releases[-1])


def _catch_up(learner: Learner, stored: History | None, used: int, warm_start: bool) -> History:
    """After a crash, the learner skips the version numbers up to `used`, because agents and
    recordings know those numbers as other weights."""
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
        renewed = replace(stored, releases=[first], first=None, from_scratch=from_scratch)
        return replace(renewed, learner_version=first.version)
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
