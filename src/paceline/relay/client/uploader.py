"""The thread that sends an agent's experience and brings back new weights."""

import logging
import random
import secrets
import threading
import time
from contextlib import suppress

from paceline.data.sources import Source
from paceline.errors import PacelineError
from paceline.relay.client.connection import PASSING, Connection
from paceline.relay.client.episode import Shared
from paceline.relay.episode_buffer import join_fragments
from paceline.relay.throttle import Throttle
from paceline.wire import relay_pb2 as pb
from paceline.wire.codec import encode_fragments
from paceline.wire.decisions import encode_decisions, encode_rewards
from paceline.wire.protocol import ENVELOPE_BYTES, NO_DEFAULT_REWARD, CallError, process_tag

log = logging.getLogger("paceline.agent")

_GATHER_SECONDS = 0.01  # the pause between uploads, so that short episodes share an upload
_POLL_SECONDS = 1.0  # an idle agent asks for new weights at least this often
_SHORTEST_WAIT, _LONGEST_WAIT = 0.05, 2.0
_UPLOAD_BYTES, _SCORE_BYTES = 1 << 20, 24


class Uploader:
    """An agent's side of the exchange with its server.

    Only the uploader's thread sets its attributes, so other threads read them without a lock.
    """

    def __init__(self, connection: Connection, shared: Shared) -> None:
        self.connected = self.overloaded = self.finished = False
        self.sent = self.in_flight = 0
        self._connection, self._address, self._shared = connection, connection.address, shared
        self._source, self._send_buffer = shared.source, shared.send_buffer
        self._outbox, self._dropped_by_id = shared.outbox, 0
        self._caller = pb.Caller(client=secrets.token_hex(16))
        self._upload: pb.Fragments | None = None  # kept for resending until the server takes it
        self._expired_in_flight, self._scored_at = 0, 0.0
        self._closing, self._stopped = threading.Event(), threading.Event()
        self._throttle = Throttle(log.warning)
        self._thread = threading.Thread(target=self._run, name="paceline-agent", daemon=True)

    def start(self, seconds: float) -> None:
        """Wait up to `seconds` for the server, then start the thread that talks to it."""
        can_play_alone = self._source.ready or self._shared.fallback is not None
        can_play_alone |= self._connection.greeting.rewards_only  # it has nothing to play
        if seconds or not can_play_alone:
            try:
                reply = self._connection.join_within(seconds, self._source.trained_run)
                self._enter(reply, in_use=False)
            except PacelineError as error:
                # A wrong token is the program's mistake. Other errors may be fixed at the server,
                # so the thread keeps trying to join.
                if not can_play_alone or _status_of(error) == "UNAUTHENTICATED":
                    raise
                self._note_outage(error)
        if self._shared.frozen and self.connected:
            self.close(0)
        else:
            self._thread.start()

    def close(self, seconds: float) -> None:
        """Send what is buffered, for at most `seconds`."""
        self._closing.set()
        self._send_buffer.has_news.set()
        if self._thread.is_alive() and (self.connected or self.unsent()):
            self._thread.join(seconds)
        self._stopped.set()
        self._connection.close()
        if self._thread.is_alive():
            self._thread.join()
        self.connected = False
        self._source.save(at_once=True)
        if lost := self._discard():
            log.warning("Closed with %d steps that %s has not taken.", lost, self._address)
        if lost := self._outbox.discard():
            log.warning(
                "Closed with %d decisions and rewards that %s has not taken.", lost, self._address
            )

    def unsent(self) -> int:
        return self.in_flight + self._send_buffer.steps + self._outbox.unconfirmed

    def _run(self) -> None:
        wait = pause = _SHORTEST_WAIT
        while not self._stopped.is_set():
            self._shared.end_orphans()
            if self._shared.waits:
                self._shared.waits.expire_overdue()
            self._source.save()
            self._send_buffer.has_news.clear()
            self._warn_of_drops()
            if self.finished:
                self._discard()
            if self._closing.is_set() and not self.unsent():
                with suppress(CallError, ValueError):  # a closed channel raises ValueError
                    self._say_goodbye()
                return
            sequence = self._caller.sequence
            if self._try_exchange():
                wait = _SHORTEST_WAIT
                # New weights are likeliest soon after an upload.
                idle = sequence == self._caller.sequence
                pause = min(4 * pause, _POLL_SECONDS) if idle else _SHORTEST_WAIT
                self._closing.wait(_GATHER_SECONDS)
                if not (self.unsent() or self._closing.is_set()):
                    self._send_buffer.has_news.wait(pause)
            else:
                # Wait for a random time, so that a server's agents do not all come back at once.
                self._stopped.wait(wait * random.uniform(0.5, 1))
                wait = min(2 * wait, _POLL_SECONDS if self.connected else _LONGEST_WAIT)

    def _try_exchange(self) -> bool:
        """Join if need be, and make one exchange. Returns whether the server is ready for more."""
        try:
            if not self.connected:
                self._enter(self._connection.join(self._source.trained_run), in_use=True)
                log.info("Connected to %s.", self._address)
            if self._shared.frozen:  # a frozen agent needs only its first policy
                self._stopped.set()
                self.connected = False
                return False
            self._send_scores()
            return self._exchange()
        except Exception as error:  # log it and retry, since nobody would see this thread die
            if self.connected and _status_of(error) == "INVALID_ARGUMENT":
                decisions, rewards = self._outbox.parcel or ([], [])
                steps = self.in_flight + len(decisions) + len(rewards)
                self._warn("refusal", f"refused {steps} steps: {error}")
                self._drop_upload()
            else:
                self._note_outage(error)
            return False

    def _note_outage(self, error: Exception) -> None:
        self.connected = False
        self._source.stop_canary()
        self._shared.brake.release()
        kind = "lost" if _status_of(error) in PASSING else "unusable"
        if not (self._stopped.is_set() or (self.finished and kind == "lost")):
            source, player = self._source, "rule" if self._shared.rule_is_fallback else "fallback"
            if source.ready and not source.misfit:
                player = "rule" if source.lineup.rule_is_release else "last policy"
            reason = str(error) if isinstance(error, PacelineError) else repr(error)
            self._warn(kind, f"cannot be used, so the {player} acts meanwhile: {reason}")

    def _enter(self, reply: pb.JoinReply, *, in_use: bool) -> None:
        self._source.join(reply, in_use=in_use)
        self._caller.server, self._caller.policy = reply.server, reply.policy
        self.connected, self.finished = True, False
        self._pace(0)
        # From now on the agent sees for itself when the rule is the release. If it has none, it
        # must still be able to join again, to deliver what it holds.
        self._connection.greeting.rewards_only |= not self._connection.greeting.has_rule

    def _exchange(self) -> bool:
        if self._outbox.unconfirmed and not self._source.takes_decisions:
            self._outbox.discard()
            self._warn("terms", f"takes no decisions, so they are dropped. {NO_DEFAULT_REWARD}")
        if self._upload is None and self._outbox.parcel is None:
            self._begin_upload()
        request = self._request()
        if self._source.takes_decisions:
            request.unsent_age = self._outbox.age()
        if request.ByteSize() > self._source.terms.max_message_bytes:
            self._drop_upload()  # the server has restarted with a lower limit
            return True
        reply = self._connection.call("Exchange", request, pb.ExchangeReply)
        self._outbox.settle(taken=True)  # the reply's `intake` is only about fragments
        self._pace(reply.unlearned)
        self._source.update(reply)
        self.finished = reply.intake == pb.FINISHED
        if self._upload is None or self.finished:
            return not self.finished or self._source.takes_decisions

        self.overloaded = reply.intake != pb.TAKEN
        if reply.intake == pb.FULL:
            self._warn(
                "full", "has a full queue, so steps wait here, and the oldest may be dropped."
            )
            return False
        if reply.intake == pb.CROWDED:
            self._warn("full", "gets more steps than it can learn from, and drops the oldest.")
        if reply.too_old:
            self._warn("old", f"dropped {reply.too_old} steps that were older than its max_lag.")
        self._settle(lost=reply.too_old + self._expired_in_flight)
        return True

    def _pace(self, unlearned: int) -> None:
        same_process = self._caller.server.startswith(process_tag())
        self._shared.brake.hear(unlearned, same_process=same_process)

    def _begin_upload(self) -> None:
        """Take what waits to be sent. It keeps its sequence number, however often it is resent."""
        spec = self._source.lineup.released.spec
        if self._send_buffer.steps:
            fragments = self._send_buffer.take(self._room)
            self.in_flight = sum(fragment.length for fragment in fragments)
            batch = join_fragments(fragments, spec)
            self._upload = encode_fragments(batch)
            self._expired_in_flight = int((batch.steps["sources"] == Source.EXPIRED.value).sum())
        left = self._room - (0 if self._upload is None else self._upload.ByteSize())
        self._outbox.pack(spec, left, at_least_one=self._upload is None)
        if self._upload is not None or self._outbox.parcel is not None:
            self._caller.sequence += 1

    def _request(self) -> pb.ExchangeRequest:
        lineup, (decisions, rewards) = self._source.lineup, self._outbox.parcel or ([], [])
        return pb.ExchangeRequest(
            caller=self._caller,
            version=lineup.released.version,
            held=[sampler.version for sampler in lineup.samplers],
            fragments=self._upload,
            decisions=encode_decisions(decisions, lineup.released.spec) if decisions else None,
            rewards=encode_rewards(rewards),
            knows_rules=True,
        )

    def _say_goodbye(self) -> None:
        """Tell the server to wait for no more scores or rewards from this agent."""
        self._send_scores(closing=True)
        if self.connected and self._source.takes_decisions:
            self._connection.call("Exchange", self._request(), pb.ExchangeReply)

    def _send_scores(self, *, closing: bool = False) -> None:
        due = closing or time.monotonic() - self._scored_at >= _SHORTEST_WAIT
        if self.connected and due and self._source.lineup.trial:
            request = pb.ScoreRequest(caller=self._caller, trial=self._source.lineup.trial)
            request.plays_rule = self._shared.rule is not None
            self._shared.scoreboard.fill(request, self._room // _SCORE_BYTES)
            if closing:
                request.ClearField("open_age")
            self._scored_at = time.monotonic()
            self._connection.call("Score", request, pb.ScoreReply)

    @property
    def _room(self) -> int:
        return min(_UPLOAD_BYTES, self._source.terms.max_message_bytes - ENVELOPE_BYTES)

    def _drop_upload(self) -> None:
        self._settle(lost=self.in_flight)
        self._outbox.settle(taken=False)

    def _settle(self, lost: int) -> None:
        """Forget the upload in flight. Count `lost` of its steps as dropped, and the rest sent."""
        self._send_buffer.count_lost(lost)
        self.sent += self.in_flight - lost
        self._upload, self.in_flight = None, 0

    def _discard(self) -> int:
        """Drop all unsent steps, and return their number."""
        self.in_flight += sum(fragment.length for fragment in self._send_buffer.take(1 << 62))
        lost = self.in_flight
        self._settle(lost)
        return lost

    def _warn_of_drops(self) -> None:
        decisions, rewards = self._outbox.decisions_dropped, self._outbox.rewards_dropped
        if decisions + rewards > self._dropped_by_id:
            self._dropped_by_id = decisions + rewards
            news = f"{decisions:,} decisions and {rewards:,} rewards so far, which are dropped."
            self._warn("dropped", f"has not taken {news} Raising buffer_steps keeps more of them.")

    def _warn(self, kind: str, news: str) -> None:
        self._throttle(kind, f"The server at {self._address} {news}")


def _status_of(error: Exception) -> str | None:
    return error.status if isinstance(error, CallError) else None
