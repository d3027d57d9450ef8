"""The Act call: choosing actions on the server, for clients that cannot run the policy."""

import threading
import time
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from paceline.acting.sampler import Sampler
from paceline.data.decisions import Side
from paceline.data.sample_batch import Ending
from paceline.data.spaces import ActionLayout, ObservationLayout
from paceline.data.spaces.candidates import observation_leaves
from paceline.data.spaces.tree import CANDIDATES_KEY, assemble, name_of
from paceline.data.weights import Weights
from paceline.errors import PacelineError
from paceline.relay.canary import IDLE_SECONDS, NEEDS_RULE, Lineup, Scoreboard
from paceline.relay.episode_buffer import EpisodeBuffer, Fragment, join_fragments
from paceline.relay.samplers import sampler_factory
from paceline.relay.server.intake.collector import RemoteCollector
from paceline.relay.server.intake.journal import MOST_CLIENTS, Upload
from paceline.relay.server.intake.served_policy import ServedPolicy
from paceline.relay.server.releases.served_versions import ServedVersions
from paceline.wire import relay_pb2 as pb
from paceline.wire.protocol import CallError, RelayError
from paceline.wire.tensors import pack, unpack

_MOST_TURNS, _MOST_REWARDS = 1024, 16_384  # in one request
_MOST_EPISODES, _MOST_BYTES = 10_000, 2 << 30  # for all of a policy's open episodes together
_IDLE_CHECK_SECONDS = 1.0  # how often idle episodes are looked for while no calls come


class _Move(NamedTuple):
    """One episode's turn in a request, checked so that applying it cannot fail."""

    buffer: EpisodeBuffer
    rewards: list[tuple[int, float]]  # (slot in the episode's buffer, value) of each reward
    ending: Ending
    acts: bool  # whether the turn asks for an action


@dataclass
class _Call:
    request: pb.ActRequest
    answer: "Future[pb.ActReply]" = field(default_factory=Future)
    moves: list[_Move] = field(default_factory=list)


class InferenceServer:
    """Chooses one policy's actions for clients, in one thread that owns all their episodes.

    Calls that arrive while the thread works form its next batch, so batches grow with the load and
    a lone client never waits for others.
    """

    def __init__(self, collector: RemoteCollector, policy: ServedPolicy, seed: int) -> None:
        self.steps = self.batches = 0
        self._collector, self._policy, self._seeds = collector, policy, np.random.PCG64(seed)
        # Twice the idle limit, so that an idle episode is ended and scored before it is given up.
        self._scoreboard = Scoreboard(2 * IDLE_SECONDS)
        terms = policy.terms
        held = terms.reward_window + terms.fragment_len
        most_held = terms.longest_fragment if terms.whole_episodes else held
        largest = most_held * policy.spec.step_type.itemsize
        self._most_episodes = max(1, min(_MOST_EPISODES, _MOST_BYTES // largest))
        self._lineup = Lineup(())  # the one that the batch at hand plays
        self._followed: tuple[ServedVersions | None, Lineup] = (None, self._lineup)
        # The open episodes with the time of their latest turn, and each client's latest reply with
        # its sequence number. In both, the least recently used entry comes first.
        self._episodes: OrderedDict[tuple[str, int], tuple[EpisodeBuffer, float]] = OrderedDict()
        self._replies: OrderedDict[str, tuple[int, pb.ActReply]] = OrderedDict()
        self._unsubmitted: dict[str, list[Fragment]] = defaultdict(list)  # by client
        self._calls, self._closed, self._changed = deque[_Call](), False, threading.Condition()
        self._thread = threading.Thread(target=self._run, name="paceline-acting", daemon=True)
        self._thread.start()

    def act(self, request: pb.ActRequest) -> pb.ActReply:
        turns = request.turns
        if len(turns) > _MOST_TURNS or sum(len(turn.rewards) for turn in turns) > _MOST_REWARDS:
            raise RelayError(
                f"A request holds at most {_MOST_TURNS:,} turns and {_MOST_REWARDS:,} rewards."
            )
        if len({turn.episode for turn in turns if turn.episode >= 0}) != len(turns):
            raise RelayError("Each turn needs an episode number of its own, and not negative.")
        call = _Call(request)
        with self._changed:
            if self._closed:
                raise CallError("It is closing. Join it again once it has started.", "UNAVAILABLE")
            self._calls.append(call)
            self._changed.notify()
        return call.answer.result()

    def current_lineup(self) -> Lineup:
        """The versions that play now, ready to act. Any thread may call this."""
        served, (followed, lineup) = self._policy.releases.served, self._followed
        if served is not followed:
            samplers = {sampler.version: sampler for sampler in lineup.samplers}
            for weights in served:
                if weights.version not in samplers:
                    samplers[weights.version] = self._make_sampler(weights)
            lineup = Lineup.of(served.released.version, served.canary, samplers.values())
            self._followed = (served, lineup)
        return lineup

    def close(self) -> None:
        """Answer the calls that wait, refuse any more, and submit the steps of open episodes."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    @cached_property
    def _make_sampler(self) -> Callable[[Weights], Sampler]:
        return sampler_factory(self._policy.spec, self._policy.graph, self._policy.noise_exponent)

    def _run(self) -> None:
        while not self._closed or self._calls:
            batch: dict[str, _Call] = {}
            with self._changed:
                self._changed.wait_for(lambda: self._calls or self._closed, _IDLE_CHECK_SECONDS)
                # A client's second call waits for the next batch: it may depend on its first.
                while self._calls and (client := self._calls[0].request.caller.client) not in batch:
                    batch[client] = self._calls.popleft()
            try:
                self._end_idle_episodes()
                if batch:
                    self._serve(list(batch.values()))
            except Exception as error:  # pass it to the waiting callers, which would otherwise hang
                for call in batch.values():
                    if not call.answer.done():
                        call.answer.set_exception(error)
        for buffer, _ in self._episodes.values():
            buffer.interrupt()
        self._submit_all()

    def _serve(self, calls: list[_Call]) -> None:
        self._lineup = self.current_lineup()
        calls = [call for call in calls if self._apply(call)]
        acting = [move.buffer for call in calls for move in call.moves if move.acts]
        chosen, passes = EpisodeBuffer.act_on_staged(acting, self._lineup)
        actions = dict(zip(acting, chosen, strict=True))
        self.steps += len(acting)
        self.batches += passes
        for call in calls:
            caller = call.request.caller
            intake = self._submit(caller.client)
            reply = pb.ActReply(version=self._lineup.released.version, intake=intake)
            for move in call.moves:
                action = reply.actions.add(canary=move.buffer.assignment.side is not Side.RELEASED)
                if move.acts:
                    action.leaves.extend(_pack(self._policy.spec.actions, actions[move.buffer]))
            self._replies.pop(caller.client, None)
            self._replies[caller.client] = (caller.sequence, reply)
            if len(self._replies) > MOST_CLIENTS:
                self._replies.popitem(last=False)
            call.answer.set_result(reply)
        if self._lineup.trial:
            report = pb.ScoreRequest(trial=self._lineup.trial)  # under the unused client name ""
            self._scoreboard.fill(report)
            self._collector.score(self._policy, report)

    def _apply(self, call: _Call) -> bool:
        """Apply a call's rewards and endings, and stage its observations. Returns False if the
        call has been answered instead, because it was sent before or is refused."""
        caller, turns = call.request.caller, call.request.turns
        latest, reply = self._replies.get(caller.client, (0, None))
        if reply is not None and caller.sequence == latest:
            call.answer.set_result(reply)
            return False
        try:
            if caller.sequence <= latest:
                raise RelayError(f"sequence must be above {latest}, this client's latest.")
            asks = any(turn.observation and turn.ending == pb.OPEN for turn in turns)
            if asks and self._lineup.rule_is_release:
                raise CallError(NEEDS_RULE, "FAILED_PRECONDITION")
            begun = sum((caller.client, turn.episode) not in self._episodes for turn in turns)
            if len(self._episodes) + begun > self._most_episodes:
                raise CallError(
                    f"The server acts for at most {self._most_episodes:,} open episodes of this "
                    "policy. End some, or try again later.",
                    "RESOURCE_EXHAUSTED",
                )
            call.moves = [self._check_turn(call.request, turn) for turn in turns]
        except PacelineError as error:
            call.answer.set_exception(error)
            return False
        for turn, (buffer, rewards, ending, _) in zip(turns, call.moves, strict=True):
            for reward in rewards:
                buffer.credit(*reward)
            self._episodes.pop((caller.client, turn.episode), None)
            if ending is Ending.OPEN:
                self._episodes[caller.client, turn.episode] = (buffer, time.monotonic())
            else:
                buffer.finish(ending)
        return True

    def _check_turn(self, request: pb.ActRequest, turn: pb.Turn) -> _Move:
        client = request.caller.client
        if (client, turn.episode) in self._episodes:
            buffer, _ = self._episodes[client, turn.episode]
        elif turn.step:
            raise CallError(
                f"Episode {turn.episode} is not open here: it has ended, was idle for "
                f"{IDLE_SECONDS:g} s, or began before a restart. Begin another, at step 0.",
                "NOT_FOUND",
            )
        else:
            buffer = EpisodeBuffer(
                self._lineup,
                self._policy.terms,
                self._scoreboard,
                turn.episode,
                self._seeds.random_raw(),
                lambda fragment: self._unsubmitted[client].append(fragment),
                request.frozen,
            )
        try:
            return _stage(turn, buffer, self._policy.spec.observations)
        except PacelineError as error:
            raise RelayError(f"Episode {turn.episode}: {error}") from None

    def _submit(self, client: str) -> pb.Intake:
        if fragments := self._unsubmitted.pop(client, None):
            batch = join_fragments(fragments, self._policy.spec)
            return self._collector.submit(Upload(self._policy.name, client, 0, batch))[0]
        return pb.FINISHED if self._collector.finished else pb.TAKEN

    def _submit_all(self) -> None:
        for client in list(self._unsubmitted):
            self._submit(client)

    def _end_idle_episodes(self) -> None:
        """End abandoned episodes as terminated, since they can get no more reward."""
        since = time.monotonic() - IDLE_SECONDS
        for key in list(takewhile(lambda key: self._episodes[key][1] < since, self._episodes)):
            buffer, _ = self._episodes.pop(key)
            buffer.finish(Ending.TERMINATED)
        self._submit_all()


def _stage(turn: pb.Turn, buffer: EpisodeBuffer, layout: ObservationLayout) -> _Move:
    """Check a turn, and write its observation to the free slot of the episode's buffer."""
    if turn.step != buffer.steps:
        raise RelayError(f"step must be {buffer.steps}, its number of actions so far.")
    if turn.ending not in pb.Ending.values():
        raise RelayError(f"There is no ending {turn.ending}.")
    rewards, pending = [], defaultdict[int, float](float)
    for reward in turn.rewards:
        step = reward.step if reward.HasField("step") else None
        slot, _ = buffer.weigh(reward.value, step)
        rewards.append(buffer.weigh(reward.value, step, pending[slot]))
        pending[slot] += reward.value
    ending = Ending(turn.ending)
    obs = _unpack_observation(turn, layout) if turn.observation else None
    acts = ending is Ending.OPEN and obs is not None
    if acts or ending is Ending.TRUNCATED:
        stage = buffer.stage if acts else buffer.stage_final
        with np.errstate(over="ignore", invalid="ignore"):  # overflow gives inf, which is refused
            stage(obs, unpack(turn.mask, "mask") if turn.mask.data else None)
    return _Move(buffer, rewards, ending, acts)


def _unpack_observation(turn: pb.Turn, layout: ObservationLayout) -> Any:
    space, expected = layout.space, observation_leaves(layout.space)
    if len(turn.observation) != len(expected):
        raise RelayError(
            f"observation has {len(turn.observation)} tensors, and needs one for each of the "
            f"{len(expected)} leaves of {space}."
        )
    values = []
    for leaf, tensor in zip(expected, turn.observation, strict=True):
        name = name_of(("observation", *leaf.path))
        value = unpack(tensor, name)
        # The number of candidates varies, and their width is checked when they are read.
        has_rows = layout.candidates and leaf.path == (CANDIDATES_KEY,)
        if not has_rows and value.shape != leaf.space.shape:
            raise RelayError(
                f"{name} must have the shape {list(leaf.space.shape)}, not {list(value.shape)}."
            )
        if leaf.space.dtype == np.uint8 and not ((value >= 0) & (value <= 255)).all():
            raise RelayError(f"{name} holds bytes, so its numbers must be from 0 to 255.")
        values.append(value)
    return assemble(space, iter(values))


def _pack(layout: ActionLayout, action: Any) -> list[pb.Tensor]:
    """An action as one tensor for each leaf of its space."""
    tensors = []
    for part in layout.parts:
        space = part.leaf.space
        if space.dtype.kind == "f":
            dtype: Any = np.promote_types(space.dtype, np.float32)
        else:  # int32 where the values fit, since JavaScript reads 64-bit integers only as BigInt
            dtype = np.int32 if np.abs(part.mapping[2:]).max() < 2**31 else np.int64
        tensors.append(pack(part.leaf.read(action).astype(dtype).reshape(space.shape)))
    return tensors
