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
    buffered: int  # steps that wait to be sent, not counting those that open episodes still hold
    sent: int
    dropped: int
    expired: int = 0  # steps whose reward never came; these count as dropped too


class Agent:
    """Acts in this process with a server's released policy, and sends the server the experience.

    An agent is thread-safe. Only the constructor and `close` wait for the network.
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
        """Connect to a server, and fetch its policy.

        Args:
            address: The server's HOST:PORT.
            policy: The name of the policy to play, if the server trains several.
            observation_space: If given, a server with another observation space is refused.
            action_space: If given, a server with another action space is refused.
            token: The server's token. The default is the environment variable PACELINE_TOKEN.
            tls: A PEM file of certificates to trust, or True for the public authorities.
            allow_no_tls: Allow a server beyond loopback without TLS, on a trusted network.
            frozen: Keep the first policy, take its likeliest actions, and send nothing.
            seed: The seed for sampling actions. By default they are unpredictable.
            buffer_steps: The most steps that wait to be sent. Past that, the oldest are dropped.
            timeout: Seconds to wait for the server. After that the cache or the fallback plays,
                or an error is raised if there is neither.
            cache: A file that keeps the last released policy, to play while no server answers.
            fallback: What plays while there is no policy: a function of `obs` (and `mask`, if it
                has that parameter), a `Policy` or its path, or "random". Its steps are dropped.
            await_rewards: Hold each step back until `Episode.reward` has been called for it.
            await_actions: A held step expires after so many further actions of this agent.
            await_seconds: A held step expires after so many seconds.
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
        self._refusal = ""  # the error message for any further use, once closed or forked
        self._numbers, self._seeds = itertools.count(), np.random.PCG64(seed)
        self._episodes: weakref.WeakSet[Episode] = weakref.WeakSet()
        self._lock = threading.Lock()
        spaces = (observation_space, action_space)
        connection = Connection(address, token, tls, policy, spaces, allow_no_tls=allow_no_tls)
        # The server checks any spaces that are given. If they are not, and a fallback could play
        # instead, the policy must first show that it fits the program's observations.
        trusted = fallback is None or all(space is not None for space in spaces)
        try:
            self._shared = Shared(
                PolicySource(cache, connection.greeting, trusted=trusted),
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
        """The version of the released policy that the agent has, or -1 while the fallback plays."""
        source = self._shared.source
        return source.lineup.released.version if source.ready and not source.misfit else -1

    @property
    def status(self) -> AgentStatus:
        """Whether the server is `connected`, `overloaded` or `finished`, and how many steps are
        `buffered`, `sent`, `dropped` and `expired`."""
        uploader, send_buffer, waits = self._uploader, self._shared.send_buffer, self._shared.waits
        steps = (send_buffer.steps + uploader.in_flight, uploader.sent, send_buffer.dropped)
        flags = (uploader.connected, uploader.overloaded, uploader.finished)
        return AgentStatus(*flags, *steps, waits.expired if waits else 0)

    def episode(self) -> Episode:
        """Begin an episode. Any number may be open at once. An episode that is garbage-collected
        without an ending counts as terminated."""
        with self._lock:
            if self._refusal:
                raise RelayError(self._refusal)
            self._shared.end_orphans()
            episode = Episode(self._shared, next(self._numbers), self._seeds.random_raw())
            self._episodes.add(episode)
        return episode

    def act(
        self,
        episodes: Sequence[Episode],
        observations: Sequence[Any],
        masks: Sequence[Any] | None = None,
    ) -> list[Any]:
        """Act in several episodes, with one pass of the network. After an error, none has acted.

        Args:
            episodes: Open episodes of this agent, each at most once.
            observations: One raw observation for each episode.
            masks: One action mask, or None, for each episode. See `Episode.act`.

        Returns:
            One action for each episode, as a value of the action space.
        """
        masks = [None] * len(observations) if masks is None else masks
        return act_together(self._shared, episodes, observations, masks)

    def close(self, timeout: float = 5.0) -> None:
        """Send all remaining steps, those of open episodes too, and disconnect.

        Args:
            timeout: Seconds to keep trying. Steps that are unsent by then are dropped and logged.
        """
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
        shared.end_orphans()
        self._uploader.close(float(timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise RelayError("An Agent cannot be copied or pickled. Make one in each process.")

    def _disown(self) -> None:
        """Make this agent refuse all use in a forked child, where its gRPC channel is unsafe."""
        self._lock, self._refusal, self._uploader.connected = threading.Lock(), FORKED, False
        if self._shared.waits:
            self._shared.waits.disown()
        for episode in self._episodes:
            disown(episode)


_sending: set[Agent] = set()  # the agents that are open and not frozen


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
