"""Decisions by id for the spaces of `relay_kit`, made without an Agent."""

import time

import numpy as np
from relay_kit import ACTIONS, OBSERVATIONS

from paceline.data.decisions import Decision, Reward, Side
from paceline.data.model_spec import ModelSpec, observation_layout
from paceline.data.spaces import ActionLayout
from paceline.wire import relay_pb2 as pb
from paceline.wire.decisions import encode_decisions, encode_rewards

SPEC = ModelSpec(
    ("agent",), observation_layout(OBSERVATIONS, ACTIONS, "mlp"), ActionLayout(ACTIONS)
)


def decision(id_, made=None, feature=0.0, action=1):
    step = np.zeros(1, SPEC.step_type)
    step["features"], step["masks"], step["actions"] = feature, True, action
    step["log_probs"] = np.log(0.25)
    how = (Side.RELEASED, 0, 0.25, (0.25, *[np.nan] * 3), (1, 0, 0, 0), (0, 0, 0, -1))
    return Decision(id_, step.tobytes(), made or time.time(), *how)


def send(client, decisions=(), clicks=(), sequence=None, **metrics):
    """Send decisions, or ids to make them from, and a reward of 1 for each id in `clicks`."""
    decisions = [decision(one) if isinstance(one, str) else one for one in decisions]
    given = decisions[0].time if decisions else time.time()
    client.caller.sequence = sequence or client.caller.sequence + 1
    request = pb.ExchangeRequest(
        caller=client.caller,
        decisions=encode_decisions(decisions, SPEC) if decisions else None,
        rewards=encode_rewards(Reward(id_, 1.0, metrics, given) for id_ in clicks),
    )
    return client.call("Exchange", request)


def counts(client):
    return client.call("Status", pb.StatusRequest()).policies[0].decisions
