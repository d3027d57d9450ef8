"""A program's connection to a training server."""

import itertools
import os
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Self

import numpy as np

from paceline.acting.agent.episode import Episode, abandon, act_together
from paceline.acting.agent.outbox import Outbox
from paceline.acting.agent.tape import Tape
from paceline.errors import OptionError
from paceline.spaces.tree import Space
from paceline.wire.terms import RelayError, require_relay


@dataclass(frozen=True)
class AgentStatus:
    connected: bool
    overloaded: bool  # the server's queue was full at the last upload
    finished: bool  # the server has learned from all its steps, and takes no more
    # Steps, apart from those that open episodes still hold.
    buffered: int
    sent: int
    dropped: int


class Agent:
    """Acts in this process with the server's latest policy, and sends it the experience.

    Safe from many threads. No call waits for the network, except the first and `close`.
    """

    def __init__(
        self,
        address: str,
        *,
        policy: str | None = None,
        observation_space: Space | None = None,
        action_space: Space | None = None,
        token: str | None = None,
        tls: bool | str | os.PathLike[str] = False,
        frozen: bool = False,
        seed: int | None = None,
        buffer_steps: int = 100_000,
        timeout: float = 15.0,
    ) -> None:
        """Wait up to `timeout` seconds for the server at HOST:PORT, and fetch a policy.

        `policy` names one of the server's, if it has several. Spaces, if given, must be the
        server's. `tls` is a file of certificates to trust, or True for the public authorities.
        A `frozen` agent keeps that first policy, takes its likeliest actions and sends nothing.
        """
        require_relay("An Agent")
        from paceline.acting.agent.connection import Connection
        from paceline.acting.agent.link import Link

        _check_number("buffer_steps", buffer_steps, Integral)
        _check_number("seed", 0 if seed is None else seed, Integral)
        _check_number("timeout", timeout, Real)
        self._frozen, self._closed = bool(frozen), False
        self._numbers, self._seeds = itertools.count(), np.random.PCG64(seed)
        self._episodes: weakref.WeakSet[Episode] = weakref.WeakSet()
        self._lock = threading.Lock()
        self._outbox = Outbox(buffer_steps)
        connection = Connection(address, token, tls, policy, (observation_space, action_space))
        try:
            self._link = Link(connection, self._outbox, float(timeout))
        except BaseException:
            connection.close()
            raise
        if frozen:
            self._link.close(0)
        else:
            self._link.start()

    @property
    def policy_version(self) -> int:
        """How many updates the policy that now acts has had."""
        return self._link.chooser.version

    @property
    def status(self) -> AgentStatus:
        link, outbox = self._link, self._outbox
        steps = (outbox.steps + link.in_flight, link.sent, outbox.dropped)
        return AgentStatus(link.connected, link.overloaded, link.finished, *steps)

    def episode(self) -> Episode:
        """Begin an episode. Any number may be open at once."""
        chooser, terms, emit = self._link.chooser, self._link.terms, self._outbox.put
        if self._frozen:
            terms, emit = terms._replace(whole_episodes=False), lambda piece: None
        with self._lock:
            if self._closed:
                raise RelayError("This agent is closed. Make a new Agent.")
            number, seed = next(self._numbers), self._seeds.random_raw()
            tape = Tape(chooser.blueprint, chooser.step, terms, number, seed, emit)
            episode = Episode(self._link, tape, self._frozen)
            self._episodes.add(episode)
        return episode

    def act(
        self,
        episodes: Sequence[Episode],
        observations: Sequence[Any],
        masks: Sequence[Any] | None = None,
    ) -> list[Any]:
        """`Episode.act` for several episodes, in one pass of the network. All act, or none."""
        masks = [None] * len(observations) if masks is None else masks
        return act_together(self._link, episodes, observations, masks)

    def close(self, timeout: float = 5.0) -> None:
        """Send what is buffered, and what can be of open episodes, for up to `timeout` seconds."""
        _check_number("timeout", timeout, Real)
        with self._lock:
            if self._closed:
                return
            self._closed = True
        unfinished = sum(map(abandon, list(self._episodes)))
        if not self._frozen:
            self._outbox.count_lost(unfinished)
            self._link.close(float(timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _check_number(name: str, value: Any, kind: type) -> None:
    most = 2**63 if kind is Integral else 10**6
    if not (isinstance(value, kind) and 0 <= value <= most):  # type: ignore[operator]
        noun = "whole number" if kind is Integral else "number of seconds"
        raise OptionError(f"{name} must be a {noun} from 0 to {most:,}, not {value!r}.")
