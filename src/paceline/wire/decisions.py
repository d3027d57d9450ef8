"""Decisions and rewards by id as messages, and the checks that they must pass.

A message carries ages and not times, so the clocks of agents and server need not agree.
"""

import time
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from paceline.data.decisions import CHOICE, RULE_VERSION, Decision, Reward, Side, choices_of
from paceline.data.model_spec import ModelSpec
from paceline.data.sources import Source
from paceline.wire import relay_pb2 as pb
from paceline.wire.codec import (
    INPUTS,
    LARGEST_COUNT,
    check_actions,
    check_range,
    join_columns,
    pack_columns,
    unpack_columns,
)
from paceline.wire.protocol import LARGEST_NUMBER, RelayError, check_id, check_reward
from paceline.wire.tensors import expect, pack

_OUTCOMES = ("masks", "actions", "log_probs")
# For each field of a CHOICE but its time: its name in the message, and its range.
_FIELDS = {
    "side": ("sides", 0, max(Side)),
    "version": ("versions", Source.RECORDED.code, LARGEST_COUNT),
    "probability": ("probabilities", 0, LARGEST_NUMBER),  # a density may exceed 1
    "chances": ("chances", 0, LARGEST_NUMBER),
    "shares": ("shares", 0, 1),
    "versions": ("side_versions", RULE_VERSION, LARGEST_COUNT),
}
_MAY_BE_UNKNOWN = ("probability", "chances")


def encode_decisions(decisions: Sequence[Decision], spec: ModelSpec) -> pb.Decisions:
    """The message holds the decisions' ages now, so encode them anew for every attempt to send."""
    steps = np.frombuffer(b"".join([decision.step for decision in decisions]), spec.step_type)
    choices = choices_of(decisions)
    return pb.Decisions(
        ids=[decision.id for decision in decisions],
        ages=pack(np.maximum(time.time() - choices["time"], 0)),
        inputs=pb.Inputs(**pack_columns(steps, INPUTS)),
        **pack_columns(steps, _OUTCOMES),
        **{name: pack(choices[field]) for field, (name, _, _) in _FIELDS.items()},
    )


def decode_decisions(message: pb.Decisions, spec: ModelSpec) -> list[Decision]:
    """Check and decode an upload's decisions. Their times are by this process's clock."""
    ids, step, count = list(message.ids), spec.step_type, len(message.ids)
    if not count:
        raise RelayError("ids is empty. To send no decisions, leave them out.")
    for id_ in ids:
        check_id(id_)
    columns = unpack_columns(message.inputs, "inputs.", INPUTS, step, count)
    columns |= unpack_columns(message, "", _OUTCOMES, step, count)
    check_actions(spec.actions, columns["actions"], columns["masks"])
    ages = expect(message.ages, "ages", np.dtype(float), (count,))
    check_range("ages", ages, 0, LARGEST_NUMBER)
    choices = [(time.time() - ages).tolist()]
    for field, (name, low, high) in _FIELDS.items():
        shape = (count, *CHOICE[field].shape)
        values = expect(getattr(message, name), name, CHOICE[field].base, shape)
        known = np.where(np.isnan(values), 0, values) if field in _MAY_BE_UNKNOWN else values
        check_range(name, known, low, high)
        choices.append(values.tolist())
    steps = join_columns(columns, step, count).view(f"V{step.itemsize}").tolist()
    return list(map(Decision._make, zip(ids, steps, *choices, strict=True)))


def encode_rewards(rewards: Iterable[Reward]) -> list[pb.DecisionReward]:
    """As with decisions, encode them anew for every attempt to send."""
    now = time.time()
    return [
        pb.DecisionReward(id=id_, value=value, metrics=metrics, age=max(now - given, 0))
        for id_, value, metrics, given in rewards
    ]


def decode_rewards(messages: Collection[pb.DecisionReward]) -> list[Reward]:
    now = time.time()
    check_range("the ages of rewards", np.array([one.age for one in messages]), 0, LARGEST_NUMBER)
    rewards = [Reward(one.id, one.value, dict(one.metrics), now - one.age) for one in messages]
    for reward in rewards:
        check_id(reward.id)
        check_reward(reward.value, reward.metrics)
    return rewards
