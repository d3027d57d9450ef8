"""A program's connection to a training server."""

import atexit
import itertools
import os
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NoReturn, Self

import numpy as np

from paceline.data.spaces.tree import Space
from paceline.data.storage import PathLike
from paceline.errors import OptionError
from paceline.relay.canary import IDLE_SECONDS, Scoreboard
from paceline.relay.client.awaiting import RewardWaits
from paceline.relay.client.episode import (
    CLOSED,
    FORKED,
    Episode,
    Shared,
    act_together,
    disown,
    interrupt,
)
from paceline.relay.client.fallback import open_fallback
from paceline.relay.client.send_buffer import SendBuffer
from paceline.wire.protocol import RelayError, require_relay


@dataclass(frozen=True)
class AgentStatus:
    """What an Agent knows of its server and its steps."""

    connected: bool
    overloaded: bool  # the server's queue was full at the last upload
    finished: bool  # the server has learned from all its steps, and takes no more
    # Steps, apart from those that open episodes still hold.
    buffered: int
    sent: int
    dropped: int
    expired: int = 0  # steps whose reward never came; they are dropped too


class Agent:
    """Acts in this process with the server's released policy, and sends it the experience.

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
        allow_no_tls: bool = False,
        frozen: bool = False,
        seed: int | None = None,
        buffer_steps: int = 100_000,
        timeout: float = 15.0,
        cache: PathLike | None = None,
        fallback: Any = None,
        await_rewards: bool = False,
        await_actions: int = 10_000,
        await_seconds: float = 3600.0,
    ) -> None:
        """Wait up to `timeout` seconds for the server at HOST:PORT, and fetch a policy.

        `policy` names one of the server's, if it has several. Spaces, if given, must be the
        server's. `tls` is a file of certificates to trust, or True for the public authorities.
        A server beyond loopback needs it, unless `allow_no_tls` says that the network is trusted.
        A `frozen` agent keeps that first policy, takes its likeliest actions and sends nothing.

        Until a server answers with a policy that fits, the released policy that was last kept in
        the file `cache` plays, or else the player `fallback`. With `await_rewards`, a step waits
        for one call of `reward`, for up to `await_actions` more actions of this agent and
        `await_seconds`.
        """
        require_relay("An Agent")
        from paceline.relay.client.connection import Connection
        from paceline.relay.client.policy_source import PolicySource
        from paceline.relay.client.uploader import Uploader

        _check_number("buffer_steps", buffer_steps, Integral)
        _check_number("seed", 0 if seed is None else seed, Integral)
        _check_number("timeout", timeout, Real)
        _check_number("await_actions", await_actions, Integral)
        _check_number("await_seconds", await_seconds, Real)
        self._refusal = ""  # why it can no longer be used
        self._numbers, self._seeds = itertools.count(), np.random.PCG64(seed)
        self._episodes: weakref.WeakSet[Episode] = weakref.WeakSet()
        self._lock = threading.Lock()
        spaces = (observation_space, action_space)
        connection = Connection(address, token, tls, policy, spaces, allow_no_tls=allow_no_tls)
        # Without a fallback there is nothing else to play, and the server checks given spaces.
        trusted = fallback is None or all(space is not None for space in spaces)
        try:
            self._shared = Shared(
                PolicySource(cache, connection.greeting, frozen=bool(frozen), trusted=trusted),
                None if fallback is None else open_fallback(fallback, policy, *spaces),
                bool(frozen),
                RewardWaits(await_actions, await_seconds) if await_rewards else None,
                Scoreboard(IDLE_SECONDS + (await_seconds if await_rewards else 0)),
                SendBuffer(buffer_steps),
            )
            self._uploader = Uploader(connection, self._shared)
            self._uploader.start(float(timeout))
        except BaseException:
            connection.close()
            raise
        if not frozen:
            _sending.add(self)

    @property
    def policy_version(self) -> int:
        """The version of the released policy that it has; -1 while the fallback plays."""
        source = self._shared.source
        return source.lineup.released.version if source.ready and not source.misfit else -1

    @property
    def status(self) -> AgentStatus:
        """Whether its server is `connected`, `overloaded` or `finished`, and how many steps are
        `buffered`, `sent`, `dropped` and `expired`."""
        uploader, send_buffer, waits = self._uploader, self._shared.send_buffer, self._shared.waits
        steps = (send_buffer.steps + uploader.in_flight, uploader.sent, send_buffer.dropped)
        flags = (uploader.connected, uploader.overloaded, uploader.finished)
        return AgentStatus(*flags, *steps, waits.expired if waits else 0)

    def episode(self) -> Episode:
        """Begin an episode. Any number may be open at once, and one that the program lets go of
        ends there."""
        with self._lock:
            if self._refusal:
                raise RelayError(self._refusal)
            self._shared.orphans.end_all()
            episode = Episode(self._shared, next(self._numbers), self._seeds.random_raw())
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
        return act_together(self._shared, episodes, observations, masks)

    def close(self, timeout: float = 5.0) -> None:
        """Send what is buffered, and the steps of open episodes, for up to `timeout` seconds."""
        _check_number("timeout", timeout, Real)
        with self._lock:
            if self._refusal:
                return
            self._refusal = CLOSED
        _sending.discard(self)
        shared = self._shared
        if shared.waits:
            shared.waits.expire_all()
        for episode in list(self._episodes):
            interrupt(episode)
        shared.orphans.end_all()
        self._uploader.close(float(timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise RelayError("An Agent cannot be copied or pickled. Make one in each process.")

    def _disown(self) -> None:
        """gRPC promises nothing of a child that was forked during a call, as ours may be."""
        self._lock, self._refusal, self._uploader.connected = threading.Lock(), FORKED, False
        if self._shared.waits:
            self._shared.waits.disown()
        for episode in self._episodes:
            disown(episode)


_sending: set[Agent] = set()  # those that are open, and not frozen


@atexit.register
def _close_all() -> None:
    for agent in list(_sending):
        agent.close()


def _disown_all() -> None:
    for agent in _sending:
        agent._disown()


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=_disown_all)


def _check_number(name: str, value: Any, kind: type) -> None:
    most = 2**63 if kind is Integral else 10**6
    if not (isinstance(value, kind) and 0 <= value <= most):  # type: ignore[operator]
        noun = "whole number" if kind is Integral else "number of seconds"
        raise OptionError(f"{name} must be a {noun} from 0 to {most:,}, not {value!r}.")
