"""A teacher's past steps as SampleBatches: from pairs, or from a Minari dataset."""

import importlib.util
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import numpy as np

from paceline.data.model_spec import ModelSpec
from paceline.data.sample_batch import SampleBatch
from paceline.data.spaces import MASK_KEY
from paceline.data.spaces.tree import assemble, leaves
from paceline.data.steps import ONE_ROW, StepTable
from paceline.errors import EnvError, OptionError
from paceline.runs.recordings import check_size

_MOST_EMPTY_EPISODES = 1_000_000
_CHECK_EVERY = 1 << 24  # bytes


def from_pairs(pairs: Iterable[Any], spec: ModelSpec) -> SampleBatch:
    """Each is (observation, action) or (observation, action, mask). None ends an episode."""
    size = spec.step_type.itemsize
    if isinstance(pairs, list | tuple):
        check_size(size * sum(pair is not None for pair in pairs))
    elif isinstance(pairs, Sized):
        check_size(size * len(pairs))
    step, table, firsts = StepTable(spec, 1), bytearray(), [0]
    for index, pair in enumerate(pairs):
        if pair is None:
            firsts.append(len(table) // size)
            if len(firsts) > firsts[-1] + _MOST_EMPTY_EPISODES:
                raise OptionError("The examples seem to be None without end. Give a finite number.")
            continue
        try:
            if not (isinstance(pair, tuple | list) and len(pair) in (2, 3)):
                raise EnvError(
                    "It should be (observation, action), or (observation, action, mask)."
                )
            step.write(0, pair[0], *pair[2:])
            step.check(ONE_ROW)
            step.actions[0] = spec.actions.encode(pair[1])
            if not spec.actions.legal(step.actions, step.masks)[0]:
                raise EnvError(f"Its mask forbids its action, {pair[1]!r}.")
        except EnvError as error:
            raise EnvError(f"Example {index:,}, counting from 0: {error}") from None
        table += step.bytes.data
        if len(table) % _CHECK_EVERY < size:
            check_size(len(table))
    check_size(len(table))
    if not table:
        raise OptionError("There are no examples to imitate.")
    return SampleBatch.of_episodes(np.frombuffer(table, spec.step_type), np.array(firsts))


def open_minari(name: str) -> Any:
    """The dataset of this id, if Minari has it on this machine. Nothing is downloaded."""
    if importlib.util.find_spec("minari") is None:
        return None
    import minari

    return minari.load_dataset(name) if name in minari.list_local_datasets() else None


def minari_pairs(dataset: Any) -> Iterator[Any]:
    """As `from_pairs` takes them."""
    seen, done = dataset.observation_space, dataset.action_space
    seen_leaves, done_leaves = leaves(seen), leaves(done)
    for episode in dataset.iterate_episodes():
        masks = (episode.infos or {}).get(MASK_KEY)
        for step in range(len(episode.rewards)):
            observation = (leaf.pick(episode.observations)[step] for leaf in seen_leaves)
            action = (leaf.pick(episode.actions)[step] for leaf in done_leaves)
            mask = None if masks is None else masks[step]
            yield assemble(seen, observation), assemble(done, action), mask
        yield None
