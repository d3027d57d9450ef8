"""What an agent does with a decision or a reward by id."""

import pickle
import time
from collections.abc import Mapping
from functools import cached_property
from typing import Any
from uuid import UUID

import numpy as np

from paceline.data.decisions import Reward, Side
from paceline.errors import EnvError
from paceline.relay.choosing import Chooser, read_probability
from paceline.relay.client.episode import Shared
from paceline.relay.client.outbox import Unread
from paceline.relay.episode_buffer import read_reward
from paceline.wire.protocol import NO_DEFAULT_REWARD, RelayError, check_id, check_reward


class Decider:
    """Makes an agent's decisions, and puts them and their rewards into its outbox."""

    def __init__(self, shared: Shared, seed: int | None) -> None:
        self._shared, self._source, self._outbox = shared, shared.source, shared.outbox
        self._seed = seed

    def decide(self, id_: Any, obs: Any, mask: Any) -> Any:
        shared, source, id_ = self._shared, self._source, self._check_call(id_)
        if source.ready and source.fits(obs, mask) and shared.can_play(lineup := source.lineup):
            action, made = self._chooser.choose(lineup, id_, obs, mask, shared.rule)
            self._outbox.add_decision(made)
            return action
        action = shared.open_fallback()(obs, mask)
        if shared.rule_is_fallback and not source.misfit:
            self._keep_unread(id_, Side.RULE, obs, action, mask, 1.0)
        else:
            shared.send_buffer.count_lost(1)
        return action

    def record(self, id_: Any, obs: Any, action: Any, mask: Any, probability: Any) -> None:
        source, id_ = self._source, self._check_call(id_)
        read_probability(probability)
        if not source.ready:
            self._keep_unread(id_, Side.RECORDED, obs, action, mask, probability)
        elif source.fits(obs, mask):
            self._outbox.add_decision(self._chooser.record(id_, obs, action, mask, probability))
        else:
            self._shared.send_buffer.count_lost(1)

    def reward(self, id_: Any, reward: Any, metrics: Mapping[str, Any]) -> None:
        source, id_, value = self._source, self._check_call(id_), read_reward(reward)
        amounts = {name: read_reward(metrics[name], f"The metric {name!r}") for name in metrics}
        check_reward(value, amounts, source.terms.guardrails if source.has_joined else ())
        self._outbox.add_reward(Reward(id_, value, amounts, time.time()))
        self._shared.brake.apply()

    def _check_call(self, id_: Any) -> str:
        """Return the id as text. Terms from a cache may be out of date, so they refuse nothing."""
        if self._source.has_joined and not self._source.takes_decisions:
            raise RelayError(NO_DEFAULT_REWARD)
        return read_id(id_)

    @cached_property
    def _chooser(self) -> Chooser:
        """It needs the spaces, which come with the agent's first policy."""
        return Chooser(self._source.lineup.released.spec, self._seed)

    def _keep_unread(self, id_: str, side: Side, *step: Any) -> None:
        try:
            copied = pickle.dumps(step)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise EnvError(f"An observation must be made of numbers. {error}.") from None
        self._outbox.add_decision(Unread(id_, copied, time.time(), side))


def read_id(id_: Any) -> str:
    """A whole number or a UUID stands for its text."""
    if not isinstance(id_, str | bool) and isinstance(id_, int | np.integer | UUID):
        id_ = str(id_)
    check_id(id_)
    return str(id_)
