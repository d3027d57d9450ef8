"""Which of the steps that a server receives it learns from."""

import numpy as np

from paceline.data.sample_batch import Ending, SampleBatch
from paceline.data.steps import Flags
from paceline.relay.server.releases.served_versions import ServedVersions


def learnable(
    batch: SampleBatch, served: ServedVersions, oldest: int, *, critic: bool
) -> SampleBatch:
    """The steps that a policy sampled. A release or a candidate that the learner has left behind,
    being from before version `oldest`, still plays, but has nothing more to teach."""
    if served.released.version == served.learner_version and not served.canary.block_steps:
        return select(batch, batch.steps["versions"] >= 0, may_cut=critic)
    batch = SampleBatch(batch.steps.copy(), batch.heads, batch.finals)
    versions = batch.steps["versions"]
    left_behind = np.isin(versions, served.frozen if served.canary.block_steps else ())
    versions[versions == served.released.version] = served.learner_version
    left_behind &= versions < oldest
    return select(batch, (versions >= 0) & ~left_behind, may_cut=critic)


def select(batch: SampleBatch, kept: Flags, *, may_cut: bool = True) -> SampleBatch:
    """The `kept` steps. A trajectory is cut before each other one, and goes on from its inputs,
    as an OPEN one does. Unless it `may_cut`, only each trajectory's last stretch is left."""
    if kept.all():
        return batch
    ends, stops = batch.ends(), batch.stops
    starts = np.flatnonzero(kept & (np.roll(ends, 1) | ~np.roll(kept, 1)))
    lasts = np.flatnonzero(kept & (ends | ~np.roll(kept, -1)))
    if not may_cut:
        starts, lasts = starts[ends[lasts]], lasts[ends[lasts]]
    owners, cut = np.searchsorted(stops, starts, side="right"), ~ends[lasts]
    heads, finals = batch.heads[owners], batch.finals[owners]
    heads["first_steps"] += starts - (stops[owners] - heads["lengths"])
    heads["lengths"] = lengths = lasts + 1 - starts
    heads["endings"][cut], finals[cut] = Ending.OPEN, batch.steps[lasts[cut] + 1]
    places = np.arange(lengths.sum()) + np.repeat(starts - (lengths.cumsum() - lengths), lengths)
    return SampleBatch(batch.steps[places], heads, finals)
