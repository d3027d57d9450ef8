"""Acting on the server, for the clients of one policy that cannot run it themselves."""

import queue
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile

import numpy as np

from paceline.acting.sampler import Sampler
from paceline.data.sample_batch import Ending
from paceline.data.weights import Weights
from paceline.errors import PacelineError
from paceline.relay.canary import IDLE_SECONDS, Assignment, Lineup, Scoreboard, Side
from paceline.relay.episode_buffer import EpisodeBuffer, Fragment, join_fragments
from paceline.relay.samplers import sampler_factory
from paceline.relay.server.intake.collector import RemoteCollector, StoppedError
from paceline.relay.server.intake.sequence_tracker import MOST_CLIENTS
from paceline.relay.server.releases.served_versions import ServedVersions
from paceline.relay.server.transport.turns import Move, encode_action
from paceline.wire import relay_pb2 as pb
from paceline.wire.protocol import RelayError

MOST_TURNS, MOST_REWARDS = 1024, 16_384  # in a request
MOST_EPISODES, MOST_BYTES = 10_000, 2 << 30  # open at once
_LOOK_SECONDS = 1.0  # between looks for idle episodes, while no calls come


class UnknownEpisodeError(RelayError):
    pass


class NoRoomError(RelayError):
    pass


@dataclass
class _Open:
    buffer: EpisodeBuffer
    assignment: Assignment
    frozen: bool
    fragments: list[Fragment]  # what the buffer has given up since the last look
    used_at: float = 0.0


@dataclass
class _Call:
    request: pb.ActRequest
    answer: "Future[pb.ActReply]" = field(default_factory=Future)
    moves: list[tuple[_Open, Move]] = field(default_factory=list)


class InferenceServer:
    """Chooses actions for clients, in one thread that owns all their episodes.

    Calls that arrive while it works form its next batch, so batches grow with the load and a lone
    client never waits for company.
    """

    def __init__(self, collector: RemoteCollector, policy: str, seed: int) -> None:
        self.steps = self.batches = 0
        self._collector, self._policy = collector, policy
        self._endpoint = collector.policies[policy].endpoint
        self._scoreboard = Scoreboard(2 * IDLE_SECONDS)  # an idle episode ends, and scores, first
        self._spec, self._seeds = self._endpoint.spec, np.random.PCG64(seed)
        config = self._endpoint.fragment_config
        held = config.reward_window + config.fragment_len
        largest = self._spec.step_type.itemsize * (
            config.longest_fragment if config.whole_episodes else held
        )
        self._most_episodes = max(1, min(MOST_EPISODES, MOST_BYTES // largest))
        self._served: ServedVersions | None = None
        self._lineup = Lineup((), 0.0, 0, 0)
        # Both with the longest unused first.
        self._episodes: OrderedDict[tuple[str, int], _Open] = OrderedDict()
        self._replies: OrderedDict[str, tuple[int, pb.ActReply]] = OrderedDict()
        self._calls: queue.SimpleQueue[_Call | None] = queue.SimpleQueue()  # one a server thread
        self._closed, self._closing = False, threading.Lock()
        self._thread = threading.Thread(target=self._run, name="paceline-acting", daemon=True)
        self._thread.start()

    def act(self, request: pb.ActRequest) -> pb.ActReply:
        turns = request.turns
        if len(turns) > MOST_TURNS or sum(len(turn.rewards) for turn in turns) > MOST_REWARDS:
            raise RelayError(
                f"A request holds at most {MOST_TURNS:,} turns and {MOST_REWARDS:,} rewards."
            )
        if len({turn.episode for turn in turns if turn.episode >= 0}) != len(turns):
            raise RelayError("Each turn needs an episode number of its own, and not negative.")
        call = _Call(request)
        with self._closing:
            if self._closed:
                raise StoppedError("It is closing. Join it again once it has started.")
            self._calls.put(call)
        return call.answer.result()

    def close(self) -> None:
        """Answer the calls that wait, refuse any more, and hand in the steps of open episodes."""
        with self._closing:
            self._closed = True
            self._calls.put(None)
        self._thread.join()
        with self._closing:
            self._hand_in(list(self._episodes), EpisodeBuffer.interrupt)

    @cached_property
    def _make_sampler(self) -> Callable[[Weights], Sampler]:
        return sampler_factory(self._spec, self._endpoint.graph, self._endpoint.noise_exponent)

    def _run(self) -> None:
        call = self._next_call()
        while call:
            # A client's second call waits for the next batch: it may depend on its first.
            batch: dict[str, _Call] = {}
            while call and call.request.caller.client not in batch:
                batch[call.request.caller.client] = call
                call = None if self._calls.empty() else self._calls.get()
            try:
                self._serve(list(batch.values()))
            except Exception as error:  # the callers raise it; without an answer they would hang
                for waiting in batch.values():
                    if not waiting.answer.done():
                        waiting.answer.set_exception(error)
            call = call or self._next_call()

    def _next_call(self) -> _Call | None:
        """None once it has closed. Episodes fall idle while no calls come, too."""
        while not (self._closed and self._calls.empty()):
            try:
                return self._calls.get(timeout=_LOOK_SECONDS)
            except queue.Empty:
                self._end_idle()
        return None

    def _serve(self, calls: list[_Call]) -> None:
        self._end_idle()
        self._follow_releases()
        calls = [call for call in calls if self._apply(call)]
        actions: dict[EpisodeBuffer, object] = {}
        for frozen in (False, True):
            acting = [own for c in calls for own, m in c.moves if m.acts and own.frozen == frozen]
            if acting:
                buffers = [own.buffer for own in acting]
                lineup = self._lineup_for(frozen)
                samplers = [own.assignment.sampler(lineup, own.buffer.steps) for own in acting]
                chosen = EpisodeBuffer.act_on_staged(buffers, samplers, frozen)
                actions |= dict(zip(buffers, chosen, strict=True))
                self.steps += len(acting)
                self.batches += len(set(samplers))
        layout = self._spec.actions
        for call in calls:
            caller = call.request.caller
            answers = [
                encode_action(layout, actions[move.buffer]) if move.acts else pb.Action()
                for _, move in call.moves
            ]
            for answer, (own, _) in zip(answers, call.moves, strict=True):
                answer.canary = own.assignment.side is not Side.RELEASED
            intake = self._submit(caller.client, [own for own, _ in call.moves])
            version = self._lineup.released.version
            reply = pb.ActReply(actions=answers, version=version, intake=intake)
            self._replies.pop(caller.client, None)
            self._replies[caller.client] = (caller.sequence, reply)
            if len(self._replies) > MOST_CLIENTS:
                self._replies.popitem(last=False)
            call.answer.set_result(reply)
        if trial := self._lineup.trial:
            report = pb.ScoreRequest(trial=trial)  # of the client "", which no other can be
            self._scoreboard.fill(report)
            self._collector.score(self._policy, report)

    def _apply(self, call: _Call) -> bool:
        """Apply all of a call but its acting, or else answer it now."""
        caller, turns = call.request.caller, call.request.turns
        latest, reply = self._replies.get(caller.client, (0, None))
        if reply is not None and caller.sequence == latest:
            call.answer.set_result(reply)
            return False
        try:
            if caller.sequence <= latest:
                raise RelayError(f"sequence must be above {latest}, this client's latest.")
            begun = sum((caller.client, turn.episode) not in self._episodes for turn in turns)
            if len(self._episodes) + begun > self._most_episodes:
                raise NoRoomError(
                    f"The server acts for at most {self._most_episodes:,} open episodes of this "
                    "policy. End some, or try again later."
                )
            call.moves = [self._stage(call.request, turn) for turn in turns]
        except PacelineError as error:
            call.answer.set_exception(error)
            return False
        for turn, (own, move) in zip(turns, call.moves, strict=True):
            for reward in move.rewards:
                own.buffer.credit(*reward)
            self._episodes.pop((caller.client, turn.episode), None)
            if move.ending is Ending.OPEN:
                own.used_at = time.monotonic()
                self._episodes[caller.client, turn.episode] = own
            else:
                own.buffer.finish(move.ending)
        return True

    def _stage(self, request: pb.ActRequest, turn: pb.Turn) -> tuple[_Open, Move]:
        own = self._episodes.get((request.caller.client, turn.episode))
        if own is None and turn.step:
            raise UnknownEpisodeError(
                f"Episode {turn.episode} is not open here: it has ended, was idle for "
                f"{IDLE_SECONDS:g} s, or began before a restart. Begin another, at step 0."
            )
        own = own or self._begin(turn.episode, request.frozen)
        try:
            if turn.step != own.buffer.steps:
                raise RelayError(f"step must be {own.buffer.steps}, its number of actions so far.")
            return own, Move.stage(turn, own.buffer, self._spec)
        except PacelineError as error:
            raise RelayError(f"Episode {turn.episode}: {error}") from None

    def _begin(self, episode: int, frozen: bool) -> _Open:
        config, fragments = self._endpoint.fragment_config, list[Fragment]()
        config = config._replace(whole_episodes=config.whole_episodes and not frozen)
        seed = self._seeds.random_raw()
        assignment = Assignment(self._lineup_for(frozen), self._scoreboard, fragments.append)
        buffer = EpisodeBuffer(self._spec, config, episode, seed, assignment.emit)
        return _Open(buffer, assignment, frozen, fragments)

    def _submit(self, client: str, episodes: list[_Open]) -> pb.Intake:
        fragments = [fragment for own in episodes if not own.frozen for fragment in own.fragments]
        for own in episodes:
            own.fragments.clear()
        if fragments:
            batch = join_fragments(fragments, self._spec)
            return self._collector.submit(self._policy, client, batch, None)[0]
        return pb.FINISHED if self._collector.finished else pb.TAKEN

    def _end_idle(self) -> None:
        """An episode that its client has left can get no more reward, which is a true ending."""
        since = time.monotonic() - IDLE_SECONDS
        idle = takewhile(lambda key: self._episodes[key].used_at < since, self._episodes)
        self._hand_in(list(idle), lambda buffer: buffer.finish(Ending.TERMINATED))

    def _hand_in(self, keys: list[tuple[str, int]], stop: Callable[[EpisodeBuffer], None]) -> None:
        """Stop these open episodes, and submit the steps that they still hold."""
        by_client: dict[str, list[_Open]] = {}
        for client, episode in keys:
            own = self._episodes.pop((client, episode))
            stop(own.buffer)
            by_client.setdefault(client, []).append(own)
        for client, episodes in by_client.items():
            self._submit(client, episodes)

    def _follow_releases(self) -> None:
        served = self._collector.policies[self._policy].releases.served
        if served is not self._served:
            samplers = {sampler.version: sampler for sampler in self._lineup.samplers}
            for weights in served:
                if weights.version not in samplers:
                    samplers[weights.version] = self._make_sampler(weights)
            self._lineup = Lineup.of(served.released.version, served.canary, samplers.values())
            self._served = served

    def _lineup_for(self, frozen: bool) -> Lineup:
        return self._lineup.without_canary() if frozen else self._lineup
