"""Experience: as actors record it (Rollout), and as a learner reads it (Steps)."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from paceline.blueprint import Blueprint
from paceline.spaces import Inputs

Schema = dict[str, tuple[tuple[int, ...], DTypeLike]]


def schema(blueprint: Blueprint) -> Schema:
    """The shape and type that each array of a Rollout has for one step of one row."""
    template = blueprint.new_inputs(0)._asdict()
    inputs: Schema = {name: (part.shape[1:], part.dtype) for name, part in template.items()}
    return {
        **inputs,
        **{f"final_{name}": entry for name, entry in inputs.items()},
        "masks": ((blueprint.actions.logits,), np.bool_),
        "actions": ((blueprint.actions.width,), np.float32),
        "log_probs": ((), np.float32),
        "rewards": ((), np.float32),
        "terminated": ((), np.bool_),
        "truncated": ((), np.bool_),
        "valid": ((), np.bool_),
        "versions": ((), np.int64),
        "episode_returns": ((), np.float64),
        "episode_lengths": ((), np.int64),
    }


def carve(entries: Schema, buffer: Any, offset: int = 0) -> tuple[dict[str, NDArray[Any]], int]:
    """Lay arrays out in `buffer`, and say where they end. Without a buffer, only measure."""
    arrays = {}
    for name, (shape, dtype) in entries.items():
        if buffer is not None:
            arrays[name] = np.ndarray(shape, dtype, buffer, offset)
        offset += -(-math.prod(shape) * np.dtype(dtype).itemsize // 64) * 64
    return arrays, offset


@dataclass(frozen=True)
class Rollout:
    """Arrays of [time, row, ...], where a row is one agent in one environment.

    Only `valid` slots hold a step. A row's trajectory runs through its valid slots until one
    is terminated or truncated, or there are no more. Unless that last step is terminated,
    `final` holds at its slot what the agent saw next, to bootstrap from.
    """

    inputs: Inputs  # raw: the learner standardises them as the actor did
    final: Inputs
    masks: NDArray[np.bool_]
    actions: NDArray[np.float32]
    log_probs: NDArray[np.float32]  # under the policy that acted
    rewards: NDArray[np.float32]
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]
    valid: NDArray[np.bool_]
    versions: NDArray[np.int64]
    # Totals of the whole episode, at the step that ends it.
    episode_returns: NDArray[np.float64]
    episode_lengths: NDArray[np.int64]

    @staticmethod
    def layout(blueprint: Blueprint, length: int, rows: int) -> Schema:
        entries = schema(blueprint).items()
        return {name: ((length, rows, *shape), dtype) for name, (shape, dtype) in entries}

    @classmethod
    def allocate(cls, blueprint: Blueprint, length: int, rows: int) -> "Rollout":
        layout = cls.layout(blueprint, length, rows)
        return cls.from_arrays({name: np.zeros(*entry) for name, entry in layout.items()})

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]]) -> "Rollout":
        return cls(
            Inputs._make(arrays[name] for name in Inputs._fields),
            Inputs._make(arrays[f"final_{name}"] for name in Inputs._fields),
            *(arrays[field.name] for field in fields(cls)[2:]),
        )

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {
            **self.inputs._asdict(),
            **{f"final_{name}": part for name, part in self.final._asdict().items()},
            **{field.name: getattr(self, field.name) for field in fields(self)[2:]},
        }

    def doubled(self) -> "Rollout":
        """A copy with as many empty slots again."""
        arrays = self.arrays().items()
        return self.from_arrays({name: np.concatenate([a, np.zeros_like(a)]) for name, a in arrays})


@dataclass(frozen=True)
class Steps:
    """The valid steps of some rollouts, one trajectory after another: arrays of [step, ...].

    Trajectories come row by row, so the order does not depend on how actors shared the rows.
    """

    inputs: Inputs  # for every step, then one more for each step that is `bootstrapped`
    masks: NDArray[np.bool_]
    actions: NDArray[np.float32]
    log_probs: NDArray[np.float32]
    rewards: NDArray[np.float32]
    terminated: NDArray[np.bool_]
    ends: NDArray[np.bool_]  # the last step of its trajectory here, whatever the reason
    versions: NDArray[np.int64]
    # One entry for each episode that finished.
    episode_returns: NDArray[np.float64]
    episode_lengths: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.rewards)

    @property
    def bootstrapped(self) -> NDArray[np.bool_]:
        return self.ends & ~self.terminated

    @classmethod
    def gather(cls, rollouts: Sequence[Rollout]) -> "Steps":
        steps, ends, finals, episodes = zip(*map(_locate, rollouts), strict=True)

        def pick(name: str, slots: Sequence[NDArray[np.intp]]) -> Iterator[NDArray[Any]]:
            for source, index in zip(sources, slots, strict=True):
                length, rows, *shape = source[name].shape
                yield source[name].reshape(length * rows, *shape).take(index, axis=0)

        def join(name: str, slots: Sequence[NDArray[np.intp]] = steps) -> NDArray[Any]:
            return np.concatenate(list(pick(name, slots)))

        sources = [rollout.arrays() for rollout in rollouts]
        return cls(
            inputs=Inputs._make(
                np.concatenate([*pick(name, steps), *pick(f"final_{name}", finals)])
                for name in Inputs._fields
            ),
            masks=join("masks"),
            actions=join("actions"),
            log_probs=join("log_probs"),
            rewards=join("rewards"),
            terminated=join("terminated"),
            ends=np.concatenate(ends),
            versions=join("versions"),
            episode_returns=join("episode_returns", episodes),
            episode_lengths=join("episode_lengths", episodes),
        )


def _locate(rollout: Rollout) -> tuple[NDArray[Any], ...]:
    """The flat slots of all steps, which of them end a trajectory, and the flat slots of those
    that are bootstrapped and of those that finish an episode."""
    rows, times = np.nonzero(rollout.valid.T)
    slots = times * rollout.valid.shape[1] + rows
    terminated = rollout.terminated.take(slots)
    finished = terminated | rollout.truncated.take(slots)
    ends = finished | (np.diff(rows, append=-1) != 0)
    return slots, ends, slots[ends & ~terminated], slots[finished]
