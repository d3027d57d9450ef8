"""Reading the turns of a client that has the server act for it, and writing the answers."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from paceline.data.model_spec import ModelSpec
from paceline.data.sample_batch import Ending
from paceline.data.spaces import ActionLayout
from paceline.data.spaces.tree import assemble, leaves, name_of
from paceline.relay.episode_buffer import EpisodeBuffer
from paceline.wire import relay_pb2 as pb
from paceline.wire.protocol import RelayError
from paceline.wire.tensors import pack, unpack


@dataclass(frozen=True)
class Move:
    """A turn that has been checked, and can no longer fail."""

    buffer: EpisodeBuffer
    rewards: list[tuple[int, float]]
    ending: Ending
    acts: bool

    @classmethod
    def stage(cls, turn: pb.Turn, buffer: EpisodeBuffer, spec: ModelSpec) -> "Move":
        if turn.ending not in pb.Ending.values():
            raise RelayError(f"There is no ending {turn.ending}.")
        rewards, pending = [], defaultdict[int, float](float)
        for reward in turn.rewards:
            step = reward.step if reward.HasField("step") else None
            slot, _ = buffer.weigh(reward.value, step)
            rewards.append(buffer.weigh(reward.value, step, pending[slot]))
            pending[slot] += reward.value
        ending, obs = Ending(turn.ending), _read_observation(turn, spec)
        acts = ending is Ending.OPEN and obs is not None
        with np.errstate(over="ignore", invalid="ignore"):  # what overflows is refused as infinite
            if acts:
                buffer.stage(obs, _read_mask(turn))
            elif ending is Ending.TRUNCATED:
                buffer.stage_final(obs, _read_mask(turn))
        return cls(buffer, rewards, ending, acts)


def encode_action(layout: ActionLayout, action: Any) -> pb.Action:
    tensors = []
    for part in layout.parts:
        space = part.leaf.space
        if space.dtype.kind == "f":
            dtype: Any = np.promote_types(space.dtype, np.float32)
        else:  # the narrower where it will do: JavaScript reads 64-bit integers only as BigInt
            dtype = np.int32 if np.abs(part.mapping[2:]).max() < 2**31 else np.int64
        tensors.append(pack(np.asarray(part.leaf.pick(action), dtype)))
    return pb.Action(leaves=tensors)


def _read_mask(turn: pb.Turn) -> Any:
    return unpack(turn.mask, "mask") if turn.mask.data else None


def _read_observation(turn: pb.Turn, spec: ModelSpec) -> Any:
    if not turn.observation:
        return None
    space = spec.observations.space
    expected = leaves(space)
    if len(turn.observation) != len(expected):
        raise RelayError(
            f"observation has {len(turn.observation)} tensors, and needs one for each of the "
            f"{len(expected)} leaves of {space}."
        )
    values = []
    for leaf, tensor in zip(expected, turn.observation, strict=True):
        name = name_of(("observation", *leaf.path))
        values.append(value := unpack(tensor, name))
        if value.shape != leaf.space.shape:
            raise RelayError(
                f"{name} must have the shape {list(leaf.space.shape)}, not {list(value.shape)}."
            )
        if leaf.space.dtype == np.uint8 and not ((value >= 0) & (value <= 255)).all():
            raise RelayError(f"{name} holds bytes, so its numbers must be from 0 to 255.")
    return assemble(space, iter(values))
