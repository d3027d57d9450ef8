"""A program's connection to a training server."""

import atexit
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NoReturn, Self
from uuid import UUID

import numpy as np

from paceline.data.decisions import RULE_VERSION
from paceline.data.spaces.tree import Space
from paceline.data.storage import PathLike
from paceline.errors import OptionError
from paceline.relay.canary import IDLE_SECONDS, Scoreboard
from paceline.relay.client.awaiting import RewardWaits
from paceline.relay.client.brake import Brake
from paceline.relay.client.deciding import Decider, read_id
from paceline.relay.client.episode import (
    CLOSED,
    FORKED,
    Episode,
    Shared,
    act_together,
    disown,
    interrupt,
)
from paceline.relay.client.fallback import open_fallback, open_rule
from paceline.relay.client.outbox import Outbox
from paceline.relay.client.send_buffer import SendBuffer
from paceline.wire.protocol import RelayError, require_relay

Id = str | int | UUID


@dataclass(frozen=True)
class AgentStatus:
    """What an Agent knows of its server and its steps. A decision by id counts as a step."""

    connected: bool
    overloaded: bool  # the server's queue was full at the last upload
    finished: bool  # the server has learned from all its steps, and takes no more
    buffered: int  # steps and rewards that wait to be confirmed, but for those in open episodes
    sent: int
    dropped: int
    expired: int = 0  # steps whose reward never came; these count as dropped too
    rewards_sent: int = 0  # these two count the calls of `Agent.reward`
    rewards_dropped: int = 0


class Agent:
    """Acts in this process with a server's released policy, and sends the server the experience.

    An agent is thread-safe. Only the constructor and `close` wait for the network.
    """

    def __init__(
        self,
        address: str,
        *,
        rule: Callable[..., Any] | None = None,
        rewards_only: bool = False,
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
            rule: What decides today: a function of `obs` (and `mask`, if it has that parameter).
                It is the first release, and plays until a policy has beaten it in a trial. It is
                also the fallback.
            rewards_only: The agent is only for `reward`, so it may join without the rule.
            policy: The name of the policy to play, if the server trains several.
            observation_space: If given, a server with another observation space is refused.
            action_space: If given, a server with another action space is refused.
            token: The server's token. The default is the environment variable PACELINE_TOKEN.
            tls: A PEM file of certificates to trust, or True for the public authorities.
            allow_no_tls: Allow a server beyond loopback without TLS, on a trusted network.
            frozen: Keep the first policy, take its likeliest actions, and send nothing.
            seed: The seed for sampling actions. By default they are unpredictable.
            buffer_steps: The most steps, decisions and rewards by id that wait to be sent, of each
                kind. Past that, the oldest are dropped.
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
        spaces, rule = (observation_space, action_space), None if rule is None else open_rule(rule)
        fallback = rule if fallback is None else fallback
        connection = Connection(address, token, tls, policy, spaces, allow_no_tls=allow_no_tls)
        # A frozen agent sends nothing, so its rule must not become the server's release.
        connection.greeting.has_rule = rule is not None and not frozen
        connection.greeting.rewards_only = bool(rewards_only or (rule is not None and frozen))
        # The server checks any spaces that are given. If they are not, and a fallback could play
        # instead, the policy must first show that it fits the program's observations.
        trusted = fallback is None or all(space is not None for space in spaces)
        send_buffer = SendBuffer(buffer_steps)
        outbox = Outbox(buffer_steps, send_buffer.has_news)
        try:
            self._shared = Shared(
                source=PolicySource(cache, connection.greeting, trusted=trusted),
                rule=rule,
                fallback=None if fallback is None else open_fallback(fallback, policy, *spaces),
                rule_is_fallback=rule is not None and fallback is rule,
                frozen=bool(frozen),
                waits=RewardWaits(await_actions, await_seconds) if await_rewards else None,
                scoreboard=Scoreboard(IDLE_SECONDS + (await_seconds if await_rewards else 0)),
                send_buffer=send_buffer,
                outbox=outbox,
                brake=Brake(outbox),
            )
            self._decider = Decider(self._shared, seed)
            self._uploader = Uploader(connection, self._shared)
            self._uploader.start(float(timeout))
        except BaseException:
            connection.close()
            raise
        if fallback is rule and self._shared.source.has_joined:
            # With the server there from the start, a step that does not fit is the program's
            # mistake, and should be an error that its author sees.
            self._shared.source.trusted = True
        if not frozen:
            _sending.add(self)

    @property
    def policy_version(self) -> int:
        """The version of the released policy that the agent has, or -1 while the rule is the
        release or the fallback plays."""
        source = self._shared.source
        if not source.ready or source.misfit or source.lineup.rule_is_release:
            return RULE_VERSION
        return source.lineup.released.version

    @property
    def status(self) -> AgentStatus:
        """Whether the server is `connected`, `overloaded` or `finished`, and how many steps are
        `buffered`, `sent`, `dropped` and `expired`; also `rewards_sent` and `rewards_dropped`."""
        uploader, shared, outbox = self._uploader, self._shared, self._shared.outbox
        return AgentStatus(
            uploader.connected,
            uploader.overloaded,
            uploader.finished,
            buffered=uploader.unsent(),
            sent=uploader.sent + outbox.decisions_sent,
            dropped=shared.send_buffer.dropped + outbox.decisions_dropped,
            expired=shared.waits.expired if shared.waits else 0,
            rewards_sent=outbox.rewards_sent,
            rewards_dropped=outbox.rewards_dropped,
        )

    def decide(self, id: Id, obs: Any, mask: Any = None) -> Any:
        """Make a decision of one step. Its reward comes later, by `reward` from any agent.

        Args:
            id: Names the decision, and no other: a whole number, a UUID, or text of up to 128
                characters.
            obs: A raw value of the observation space, in which lists will do for arrays.
            mask: The legal choices, as for `Episode.act`.

        Returns:
            A value of the action space.
        """
        if self._sends():
            return self._decider.decide(id, obs, mask)
        read_id(id)
        return self.episode().act(obs, mask)

    def reward(self, id: Id, reward: float, **metrics: float) -> None:
        """Give a decision its reward. Only the first reward of a decision counts.

        In a loop that outruns the server, such as a simulation, this sleeps for up to 10 ms.

        Args:
            id: The id that `decide` or `record` was given, in this process or in any other.
            reward: A finite number.
            **metrics: Other numbers about the outcome. Each of the server's guardrails is required.
        """
        if self._sends():
            self._decider.reward(id, reward, metrics)

    def record(
        self, id: Id, obs: Any, action: Any, mask: Any = None, *, probability: float | None = None
    ) -> None:
        """Report a decision that the program made itself, in place of calling `decide`.

        Args:
            id: Names the decision, as for `decide`.
            obs: A raw value of the observation space.
            action: The value of the action space that the program chose.
            mask: The legal choices, as for `Episode.act`.
            probability: The chance that the program had of choosing this action, if it is known.
                It goes into the recording, where `estimate` uses it.
        """
        if self._sends():
            self._decider.record(id, obs, action, mask, probability)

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
        """Send all remaining steps and rewards, those of open episodes too, and disconnect.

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

    def _sends(self) -> bool:
        """False for a frozen agent. Raises an error for one that cannot be used any more."""
        if self._refusal:
            raise RelayError(self._refusal)
        return not self._shared.frozen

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
