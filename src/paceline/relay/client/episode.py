"""One episode of the user's program."""

import threading
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from paceline.acting.players import Choice
from paceline.acting.sampler import Sampler
from paceline.data.sample_batch import Ending
from paceline.relay.canary import Assignment, Scoreboard, Side
from paceline.relay.client.awaiting import AwaitingBuffer, RewardWaits
from paceline.relay.client.fallback import Fallback
from paceline.relay.client.send_buffer import SendBuffer
from paceline.relay.episode_buffer import EpisodeBuffer, read_reward
from paceline.wire.protocol import RelayError

if TYPE_CHECKING:  # it needs the relay extra, which `import paceline` does not
    from paceline.relay.client.policy_source import PolicySource

FORKED = (
    "This Agent was made before the process forked, and neither its thread nor its connection "
    "survives that. Make the Agent after the fork, one in each process: under Gunicorn, in the "
    "post_fork hook, or without --preload."
)
CLOSED = "This agent is closed. Make a new Agent."
_ENDED = (
    "This episode has ended. Begin another with agent.episode(). Rewards may follow an ending "
    "only where the Agent is made with await_rewards=True."
)


class Orphans:
    """The episodes that the program has let go of without an ending.

    Python may free an episode in any thread, even in one that holds the send buffer's lock. So an
    episode only leaves its steps here, and they are sent from a place that holds no such lock.
    """

    def __init__(self) -> None:
        self._episodes: deque[tuple[EpisodeBuffer, threading.Lock]] = deque()
        self._ending = threading.Lock()

    def add(self, buffer: EpisodeBuffer, lock: threading.Lock) -> None:
        self._episodes.append((buffer, lock))

    def end_all(self) -> None:
        """Nobody can reward them any more, which makes this a true ending."""
        while self._episodes:
            with self._ending:
                if self._episodes:  # unless another thread has just taken the last
                    buffer, lock = self._episodes.popleft()
                    with lock:
                        buffer.finish(Ending.TERMINATED)


@dataclass(frozen=True)
class Shared:
    """What the episodes of one agent have in common."""

    source: "PolicySource"
    fallback: Fallback | None
    frozen: bool
    waits: RewardWaits | None
    scoreboard: Scoreboard
    send_buffer: SendBuffer
    orphans: Orphans = field(default_factory=Orphans)


class Episode:
    """One episode, from `Agent.episode`. A call that raises an error leaves it as it was."""

    def __init__(self, shared: Shared, number: int, seed: int) -> None:
        self._shared, self._number, self._seed = shared, number, seed
        self._lock = threading.Lock()
        self._refusal = ""  # why it takes no more steps
        # There is no buffer until there is a policy, nor once nothing is left to send.
        self._buffer: EpisodeBuffer | None = None
        self._assignment: Assignment  # once there has been a buffer
        self._steps = 0  # while there is no buffer
        self._open()

    def __del__(self) -> None:
        if self._buffer and not (self._refusal or self._shared.frozen):
            self._shared.orphans.add(self._buffer, self._lock)

    @property
    def steps(self) -> int:
        """How many actions it has had, which is also the `step` of the next one."""
        buffer = self._buffer
        return buffer.steps if buffer else self._steps

    @property
    def released(self) -> bool:
        """Whether the released policy plays it, and not a canary or the fallback."""
        has_policy = hasattr(self, "_assignment") and not self._shared.source.misfit
        return has_policy and self._assignment.side is Side.RELEASED

    def act(self, obs: Any, mask: Any = None) -> Any:
        """The action for one raw observation, in the action space: a sample, or the likeliest
        if the agent is frozen. `mask` wins over an `action_mask` key of `obs`."""
        shared = self._shared
        if shared.waits:
            shared.waits.expire_overdue()
        with self._lock:
            # `_open` and `_sampler` are written out, as every call shows in so short a path.
            source, buffer = shared.source, (not self._refusal and self._buffer) or self._open()
            if buffer and (source.trusted or source.fits(obs, mask)):
                sampler = self._assignment.sampler(source.lineup, buffer.sent + buffer.held)
                return buffer.act(sampler, obs, mask, shared.frozen)
            action = self._fallback(obs, mask)
            self._skip()
            return action

    def record(self, obs: Any, action: Any, mask: Any = None) -> None:
        """In place of `act`, for an action that the program chose itself. sac and dqn learn from
        the step. With other algorithms a server can only record it, for `imitate`."""
        if self._shared.waits:
            self._shared.waits.expire_overdue()
        with self._lock:
            if (buffer := self._open()) and self._shared.source.fits(obs, mask):
                buffer.record(self._sampler(buffer), obs, action, mask)
            else:
                self._skip()

    def reward(self, reward: float, step: int | None = None) -> None:
        """Add to the reward of the last action, or of action number `step`, counting from 0."""
        with self._lock:
            if self._refusal and not (self._shared.waits and self._refusal is _ENDED):
                raise RelayError(self._refusal)
            if buffer := self._buffer:
                buffer.credit(*buffer.weigh(reward, step))
            else:
                read_reward(reward)

    def end(self) -> None:
        """A true ending: no more reward could have followed."""
        with self._lock:
            self._open()
            self._finish(Ending.TERMINATED)

    def truncate(self, final_obs: Any = None, mask: Any = None) -> None:
        """A time limit. It needs `final_obs`, the observation that followed the last action, and
        for dqn the `mask` that went with it, if there are masks."""
        with self._lock:
            if (buffer := self._open()) and not self._shared.source.misfit:
                buffer.stage_final(final_obs, mask)
            self._finish(Ending.TRUNCATED)

    @cached_property
    def _fallback(self) -> Choice:
        assert self._shared.fallback
        return self._shared.fallback()

    def _open(self) -> EpisodeBuffer | None:
        if self._refusal:
            raise RelayError(self._refusal)
        return self._buffer or self._make_buffer()

    def _make_buffer(self) -> EpisodeBuffer | None:
        shared = self._shared
        if not shared.source.ready:
            return None
        lineup, config, emit = shared.source.lineup, shared.source.config, shared.send_buffer.put
        if shared.frozen:
            config, emit = config._replace(whole_episodes=False), lambda fragment: None
        self._assignment = Assignment(lineup, shared.scoreboard, emit)
        spec, emit = lineup.released.spec, self._assignment.emit
        arguments = (spec, config, self._number, self._seed, emit, self._steps)
        if shared.waits:
            self._buffer = AwaitingBuffer(shared.waits, self._lock, *arguments)
        else:
            self._buffer = EpisodeBuffer(*arguments)
        return self._buffer

    def _sampler(self, buffer: EpisodeBuffer) -> Sampler:
        return self._assignment.sampler(self._shared.source.lineup, buffer.sent + buffer.held)

    def _skip(self) -> None:
        """Count a step that came before there was a policy that fits."""
        self._steps, self._buffer = self._steps + 1, None
        self._shared.send_buffer.count_lost(not self._shared.frozen)

    def _finish(self, ending: Ending) -> None:
        self._refusal = _ENDED
        if buffer := self._buffer:
            buffer.finish(ending)
            if not self._shared.waits:
                self._steps, self._buffer = buffer.steps, None


def interrupt(episode: Episode) -> None:
    """Its agent is closing, so send the steps that it still holds."""
    with episode._lock:
        buffer, episode._steps = episode._buffer, episode.steps
        episode._buffer, episode._refusal = None, CLOSED
        if buffer:
            buffer.interrupt()


def disown(episode: Episode) -> None:
    """In the child of a fork, where its lock may be held by a thread that is no more."""
    episode._lock, episode._refusal = threading.Lock(), FORKED


def act_together(
    shared: Shared, episodes: Sequence[Episode], observations: Sequence[Any], masks: Sequence[Any]
) -> list[Any]:
    if not len(episodes) == len(observations) == len(masks):
        raise RelayError(
            f"{len(episodes)} episodes need as many observations, and as many masks if any. "
            f"There are {len(observations)} and {len(masks)}."
        )
    ours = {e for e in episodes if isinstance(e, Episode) and e._shared is shared}
    if len(ours) != len(episodes):
        raise RelayError("A batch takes episodes of this agent, and each only once.")
    if shared.waits:
        shared.waits.expire_overdue()
    with ExitStack() as locks:
        for episode in sorted(ours, key=id):  # one order for all threads, so none waits forever
            locks.enter_context(episode._lock)
        source = shared.source
        if not (source.ready and all(map(source.fits, observations, masks))):
            for episode in episodes:
                if episode._refusal:
                    raise RelayError(episode._refusal)
            actions = [
                episode._fallback(obs, mask)
                for episode, obs, mask in zip(episodes, observations, masks, strict=True)
            ]
            for episode in episodes:
                episode._skip()
            return actions
        buffers = [buffer for episode in episodes if (buffer := episode._open())]
        for buffer, obs, mask in zip(buffers, observations, masks, strict=True):
            buffer.stage(obs, mask)
        samplers = list(map(Episode._sampler, episodes, buffers))
        return EpisodeBuffer.act_on_staged(buffers, samplers, shared.frozen)
