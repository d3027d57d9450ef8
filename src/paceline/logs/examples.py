"""Logs from values in memory: a teacher's (observation, action) pairs, or a Minari dataset."""

import importlib.util
from collections.abc import Iterable, Sized
from typing import Any

import numpy as np

from paceline.data.model_spec import ModelSpec
from paceline.data.sample_batch import HEAD, Ending, SampleBatch
from paceline.data.sources import Source
from paceline.data.spaces import MASK_KEY
from paceline.data.spaces.tree import assemble, leaves
from paceline.data.steps import ONE_ROW, StepTable
from paceline.errors import EnvError, FileError, OptionError
from paceline.logs.log import Log, log_spec
from paceline.logs.memory import check_room

_MOST_EMPTY_EPISODES = 1_000_000
_MOST_BYTES = 4 << 30  # of pairs, which may come from an endless generator
_CHECK_EVERY = 1 << 24  # bytes of pairs between two checks of the free memory


def from_pairs(pairs: Iterable[Any], spec: ModelSpec) -> Log:
    """Read (observation, action) or (observation, action, mask) tuples. None ends an episode."""
    size = spec.step_type.itemsize
    if isinstance(pairs, list | tuple):
        _check_count(sum(pair is not None for pair in pairs), size)
    elif isinstance(pairs, Sized):
        _check_count(len(pairs), size)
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
            _check_count(len(table) // size, size)
    _check_count(len(table) // size, size)
    if not table:
        raise OptionError("There are no examples to imitate.")
    batch = SampleBatch.of_episodes(np.frombuffer(table, spec.step_type), np.array(firsts))
    return Log(spec, batch, name="the examples", has_rewards=False)


def is_minari(source: object) -> bool:
    return hasattr(source, "iterate_episodes")


def open_minari(name: str) -> Any | None:
    """The Minari dataset of this id, if it is on this machine. Nothing is downloaded."""
    if importlib.util.find_spec("minari"):
        import minari

        if name in minari.list_local_datasets():
            return minari.load_dataset(name)
    return None


def from_minari(dataset: Any) -> Log:
    name = str(getattr(dataset, "id", "the Minari dataset"))
    spec = log_spec(dataset.observation_space, dataset.action_space)
    check_room(name, getattr(dataset, "total_steps", 0), spec.step_type.itemsize)
    episodes = []
    for number, episode in enumerate(dataset.iterate_episodes()):
        try:
            episodes += [_minari_episode(episode, spec)] if len(episode.rewards) else []
        except EnvError as error:
            raise EnvError(f"In {name}, episode {number:,} (counting from 0): {error}") from None
    if not episodes:
        raise FileError(f"There are no steps in {name}.")
    return Log(spec, SampleBatch.join(episodes), name=name)


def _minari_episode(episode: Any, spec: ModelSpec) -> SampleBatch:
    """Minari holds each leaf as one array, and one more observation than there are actions."""
    length, space = len(episode.rewards), spec.observations.space
    table, masks = StepTable(spec, length + 1), (episode.infos or {}).get(MASK_KEY)
    if masks is None and not (spec.observations.has_mask or spec.observations.candidates):
        spec.observations.write(episode.observations, table.inputs, slice(None))
    else:
        arrays = [leaf.pick(episode.observations) for leaf in leaves(space)]
        for row in range(length + 1):
            mask = None if masks is None or row == len(masks) else masks[row]
            write = table.write if row < length else table.write_final
            write(row, assemble(space, (array[row] for array in arrays)), mask)
    table.check(np.arange(length + 1) < length)
    steps = table.records[:length]
    steps["actions"] = spec.actions.encode(episode.actions, (length,))
    steps["rewards"], steps["sources"] = episode.rewards, Source.RECORDED
    if not (legal := spec.actions.legal(steps["actions"], steps["masks"])).all():
        raise EnvError(f"The mask of step {legal.argmin()} forbids its action.")
    if not (finite := np.isfinite(steps["rewards"])).all():
        raise EnvError(f"The reward of step {finite.argmin()} is not a finite number.")
    head = np.zeros(1, HEAD)
    head["endings"] = Ending.TERMINATED if episode.terminations[-1] else Ending.TRUNCATED
    head["lengths"], head["returns"] = length, np.nan
    return SampleBatch(steps, head, table.records[length:])


def _check_count(count: int, size: int) -> None:
    if count * size > _MOST_BYTES:
        raise OptionError(f"The examples take more than {_MOST_BYTES >> 30} GiB. Give fewer.")
    check_room("the examples", count, size, copies=2)
