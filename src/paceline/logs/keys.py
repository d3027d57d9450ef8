"""An identity for each episode of a log, by which a policy remembers what it was trained on."""

import hashlib
from collections.abc import Iterator

import numpy as np

from paceline.data.model_spec import ModelSpec
from paceline.data.sample_batch import SampleBatch, take
from paceline.data.seen_episodes import Keys
from paceline.data.spaces.columns import Categories, Columns
from paceline.data.spaces.observations import Part
from paceline.data.spaces.tree import name_of


def episode_keys(batch: SampleBatch, stored: ModelSpec, reader: ModelSpec) -> Keys:
    """Hash each episode's first observation, and how many earlier episodes began the same way.

    Only the columns that `reader` has count. Later rows do not, since an episode may grow. Nor do
    actions and rewards: a part that was chosen by those would be a biased sample of them.
    """
    firsts = take(batch.steps, batch.stops - batch.heads["lengths"])
    wanted = {name for part in reader.observations.parts for name in _names(part)}
    hashes = np.zeros(len(firsts), np.uint64)
    for part in stored.observations.parts:
        for name, values in zip(_names(part), firsts[part.field][:, part.columns].T, strict=True):
            if name in wanted:
                # A zero adds nothing, so a category that turns up later changes no earlier key.
                bits = values.astype(np.float32).view(np.uint32)
                hashes += mixed(bits ^ text_key(name)) * (values != 0)
    order = np.argsort(hashes, kind="stable")
    repeats, in_order = np.empty_like(hashes), hashes[order]
    repeats[order] = np.arange(len(order)) - np.searchsorted(in_order, in_order)
    return mixed(mixed(hashes) + repeats)


def text_key(text: str) -> np.uint64:
    return np.uint64(int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()))


def mixed(numbers: Keys) -> Keys:
    """SplitMix64's output function. Policy files store keys, so it must never change."""
    numbers = numbers + np.uint64(0x9E3779B97F4A7C15)
    numbers = (numbers ^ numbers >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    numbers = (numbers ^ numbers >> 27) * np.uint64(0x94D049BB133111EB)
    return np.asarray(numbers ^ numbers >> 31, np.uint64)


def _names(part: Part) -> Iterator[str]:
    """A name for each flat column of a part, which does not depend on the other columns."""
    space, place = part.leaf.space, name_of(part.leaf.path)
    if isinstance(space, Columns):
        return iter(space.names)
    if isinstance(space, Categories):
        return (f"{place}={label}" for label in space.labels)
    if part.leaf.path and not space.shape and part.codes is None:
        return iter([place])
    return (f"{place}[{index}]" for index in range(part.columns.stop - part.columns.start))
