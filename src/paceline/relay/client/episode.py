"""One episode of the user's program."""

import threading
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from paceline.acting.players import Choice
from paceline.data.decisions import Side
from paceline.data.sample_batch import Ending
from paceline.relay.canary import NEEDS_RULE, Assignment, Lineup, Scoreboard
from paceline.relay.choosing import read_probability
from paceline.relay.client.awaiting import AwaitingBuffer, RewardWaits
from paceline.relay.client.brake import Brake
from paceline.relay.client.fallback import Fallback
from paceline.relay.client.outbox import Outbox
from paceline.relay.client.send_buffer import SendBuffer
from paceline.relay.episode_buffer import EpisodeBuffer, read_reward
from paceline.wire.protocol import RelayError

if TYPE_CHECKING:  # this import needs the relay extra, and `import paceline` must work without it
    from paceline.relay.client.policy_source import PolicySource

FORKED = (
    "This Agent was made before the process forked, and neither its thread nor its connection "
    "survives that. Make the Agent after the fork, one in each process: under Gunicorn, in the "
    "post_fork hook, or without --preload."
)
CLOSED = "This agent is closed. Make a new Agent."
_NO_POLICY = "This agent is for rewards only, and has no policy. To act, make it with rule=."
_ENDED = (
    "This episode has ended. Begin another with agent.episode(). Rewards may follow an ending "
    "only where the Agent is made with await_rewards=True."
)


@dataclass(frozen=True)
class Shared:
    """What the episodes and the decisions of one agent have in common."""

    source: "PolicySource"
    rule: Choice | None
    fallback: Fallback | None
    rule_is_fallback: bool
    frozen: bool
    waits: RewardWaits | None
    scoreboard: Scoreboard
    send_buffer: SendBuffer
    outbox: Outbox
    brake: Brake
    # The buffers and locks of episodes that were garbage-collected without an ending. They are sent
    # later, since `__del__` may run in a thread that holds the send buffer's lock, and deadlock.
    orphans: deque[tuple[EpisodeBuffer, threading.Lock]] = field(default_factory=deque)

    def can_play(self, lineup: Lineup) -> bool:
        """False for an agent without a rule, once the rule has become the release."""
        return self.rule is not None or not lineup.rule_is_release

    def open_fallback(self) -> Choice:
        if self.fallback is None:
            raise RelayError(NEEDS_RULE if self.source.ready else _NO_POLICY)
        return self.fallback()

    def end_orphans(self) -> None:
        """End the orphans as terminated, since no reward can reach them any more."""
        while self.orphans:
            with suppress(IndexError):  # another thread has just taken the last
                buffer, lock = self.orphans.popleft()
                with lock:
                    buffer.finish(Ending.TERMINATED)


class Episode:
    """One episode, from `Agent.episode`. A call that raises an error leaves it as it was."""

    def __init__(self, shared: Shared, number: int, seed: int) -> None:
        self._shared, self._number, self._seed = shared, number, seed
        self._lock = threading.Lock()
        self._refusal = ""  # the error message for any further step, once the episode is over
        # The buffer is None until the agent has a policy, and again once all steps are sent.
        self._buffer: EpisodeBuffer | None = None
        self._assignment: Assignment | None = None  # which policy plays; it outlasts the buffer
        self._steps = 0  # the count of steps while there is no buffer
        self._open()

    def __del__(self) -> None:
        if self._buffer and not (self._refusal or self._shared.frozen):
            self._shared.orphans.append((self._buffer, self._lock))

    @property
    def steps(self) -> int:
        """The number of actions so far, which is also the `step` of the next action."""
        buffer = self._buffer
        return buffer.steps if buffer else self._steps

    @property
    def released(self) -> bool:
        """Whether the release plays this episode, and not a canary or the fallback."""
        shared, side = self._shared, self._assignment.side if self._assignment else None
        plays = side is Side.RELEASED and not shared.source.misfit
        return plays and shared.can_play(shared.source.lineup)

    def act(self, obs: Any, mask: Any = None) -> Any:
        """Choose an action for an observation, and record the step.

        Args:
            obs: A raw value of the observation space.
            mask: 1 for each legal choice and 0 for each illegal one, flat or nested like the
                action space. It overrides an `action_mask` key of `obs`.

        Returns:
            A value of the action space: a sample, or the likeliest action if the agent is frozen.
        """
        shared = self._shared
        if shared.waits:
            shared.waits.expire_overdue()
        with self._lock:
            source, buffer = shared.source, self._buffer
            if self._refusal or not buffer:  # a call shows in so short a path, so usually skip it
                buffer = self._open()
            if buffer and (source.trusted or source.fits(obs, mask)):
                lineup = source.lineup
                if shared.can_play(lineup):
                    return buffer.act(lineup, obs, mask)
            action = self._fallback(obs, mask)
            self._skip()
            return action

    def record(
        self, obs: Any, action: Any, mask: Any = None, *, probability: float | None = None
    ) -> None:
        """Record a step whose action the program chose itself, in place of calling `act`.

        sac, dqn and bandit learn from such steps. Other algorithms can only store them.

        Args:
            obs: A raw value of the observation space.
            action: The value of the action space that the program chose.
            mask: The legal choices, as for `act`.
            probability: The chance that the program had of choosing this action, if it is known.
                It goes into the recording, where `estimate` uses it.
        """
        known = read_probability(probability)
        if self._shared.waits:
            self._shared.waits.expire_overdue()
        with self._lock:
            buffer = self._open()
            if buffer and self._shared.source.fits(obs, mask):
                buffer.record(self._shared.source.lineup, obs, action, mask, known)
            else:
                self._skip()

    def reward(self, reward: float, step: int | None = None) -> None:
        """Add to the reward of an action. With `await_rewards`, call this once for each action.

        Args:
            reward: A finite number.
            step: The number of the action that earned it, counting from 0. The default is the
                latest. Without `await_rewards`, it must be within the server's `reward_window`.
        """
        with self._lock:
            if self._refusal and not (self._shared.waits and self._refusal is _ENDED):
                raise RelayError(self._refusal)
            if buffer := self._buffer:
                buffer.credit(*buffer.weigh(reward, step))
            else:
                read_reward(reward)

    def end(self) -> None:
        """End the episode as terminated: no more reward could have followed."""
        with self._lock:
            self._open()
            self._finish(Ending.TERMINATED)

    def truncate(self, final_obs: Any = None, mask: Any = None) -> None:
        """End the episode at a time limit. The learner estimates the return that was cut off.

        Args:
            final_obs: The observation that followed the last action. It is required.
            mask: The legal choices at `final_obs`. If the episode has masks, dqn and the
                candidates model need it.
        """
        with self._lock:
            buffer = self._open()
            if buffer and not self._shared.source.misfit:
                buffer.stage_final(final_obs, mask)
            self._finish(Ending.TRUNCATED)

    @cached_property
    def _fallback(self) -> Choice:
        return self._shared.open_fallback()

    def _open(self) -> EpisodeBuffer | None:
        """The episode's buffer, which is made as soon as the agent has a policy."""
        if self._refusal:
            raise RelayError(self._refusal)
        if not self._buffer and self._shared.source.ready:
            shared, source, waits = self._shared, self._shared.source, self._shared.waits
            make = partial(AwaitingBuffer, waits, self._lock) if waits else EpisodeBuffer
            self._buffer = make(
                source.lineup,
                source.terms,
                shared.scoreboard,
                self._number,
                self._seed,
                shared.send_buffer.put,
                shared.frozen,
                self._steps,
                shared.rule,
            )
            self._assignment = self._buffer.assignment
        return self._buffer

    def _skip(self) -> None:
        """Count a step as dropped, because the agent has nothing from the server to play it with.
        Any earlier steps are sent first, since the episode cannot go on from them."""
        buffer, self._steps, self._buffer = self._buffer, self.steps + 1, None
        if buffer:
            buffer.interrupt()
        if not self._shared.frozen:
            self._shared.send_buffer.count_lost(1)

    def _finish(self, ending: Ending) -> None:
        self._refusal = _ENDED
        if buffer := self._buffer:
            buffer.finish(ending)
            if not self._shared.waits:
                self._steps, self._buffer = buffer.steps, None


def interrupt(episode: Episode) -> None:
    """Send the steps that an episode still holds, because its agent is closing."""
    with episode._lock:
        buffer, episode._steps = episode._buffer, episode.steps
        episode._buffer, episode._refusal = None, CLOSED
        if buffer:
            buffer.interrupt()


def disown(episode: Episode) -> None:
    """In a forked child: make any use of the episode raise. Its lock may be held, so replace it."""
    episode._lock, episode._refusal = threading.Lock(), FORKED


def act_together(
    shared: Shared, episodes: Sequence[Episode], observations: Sequence[Any], masks: Sequence[Any]
) -> list[Any]:
    if not len(episodes) == len(observations) == len(masks):
        raise RelayError(
            f"{len(episodes)} episodes need as many observations, and as many masks if any. "
            f"There are {len(observations)} and {len(masks)}."
        )
    distinct = {e for e in episodes if isinstance(e, Episode) and e._shared is shared}
    if len(distinct) != len(episodes):
        raise RelayError("A batch takes episodes of this agent, and each only once.")
    if shared.waits:
        shared.waits.expire_overdue()
    with ExitStack() as locks:
        for episode in sorted(distinct, key=id):  # one order of locking rules out a deadlock
            locks.enter_context(episode._lock)
        buffers = list(filter(None, map(Episode._open, episodes)))
        fit = len(buffers) == len(episodes) and all(map(shared.source.fits, observations, masks))
        if not (buffers and fit and shared.can_play(lineup := shared.source.lineup)):
            actions = [
                episode._fallback(obs, mask)
                for episode, obs, mask in zip(episodes, observations, masks, strict=True)
            ]
            for episode in episodes:
                episode._skip()
            return actions
        for buffer, obs, mask in zip(buffers, observations, masks, strict=True):
            buffer.stage_turn(lineup, obs, mask)
        return EpisodeBuffer.act_on_staged(buffers, lineup)[0]
