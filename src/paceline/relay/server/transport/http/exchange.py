"""HTTP for clients that run the policy themselves: policies go out, and experience comes in.

An upload becomes the messages of gRPC's Exchange and Score, so both ports store it in one way.
"""

import threading
import time
from typing import Any

from paceline.acting.c.packing import obstacle, pack
from paceline.data.decisions import RULE_VERSION, Reward, Side
from paceline.data.weights import Weights
from paceline.relay.server.intake.journal import SequenceTracker
from paceline.relay.server.intake.served_policy import ServedPolicy
from paceline.relay.server.releases.served_versions import ServedVersions
from paceline.relay.server.transport.http.exchange_bodies import SIDES, exchange_request
from paceline.relay.server.transport.http.guard import RefusalError
from paceline.relay.server.transport.http.uploads import read_decisions, read_episodes
from paceline.relay.server.transport.service import Service
from paceline.wire import relay_pb2 as pb
from paceline.wire.codec import encode_fragments
from paceline.wire.decisions import encode_decisions, encode_rewards
from paceline.wire.protocol import BLOCK_STEPS, CallError, RelayError, check_id, check_reward

_RULE_IS_RELEASE = "The rule is this server's release, since no policy has beaten it yet."


class Exchange:
    """Answers /v1/policy and /v1/exchange for one policy. Any thread may call it."""

    def __init__(self, policy: ServedPolicy, service: Service) -> None:
        self.request_type = exchange_request(policy.spec)
        self._policy, self._service = policy, service
        self._packed: dict[str, tuple[Weights, bytes, str]] = {}  # the latest answer for each side
        self._scored, self._scoring = SequenceTracker(), threading.Lock()
        # A few bytes of JSON can stand for a large record, such as one with room for many rows.
        self._most_records = policy.terms.max_message_bytes // policy.spec.step_type.itemsize

    def policy_bytes(self, side: str) -> tuple[bytes, str]:
        """The policy that a side plays now, for paceline_load, and an ETag for it."""
        policy = self._policy
        if side not in SIDES:
            raise RefusalError(422, f"side: It must be one of {', '.join(SIDES)}.")
        if reason := obstacle(policy.spec):
            raise RefusalError(409, f"{reason}. Join over gRPC, which gives it as ONNX.")
        weights = _playing(policy.releases.served)[SIDES.index(side)]
        if weights is None:
            reason = "" if side == "rule" else f" {_RULE_IS_RELEASE}"
            raise RefusalError(409, f"side: No policy plays the side {side!r}.{reason}")
        known = self._packed.get(side)
        if not (known and known[0] is weights):
            packed = pack(policy.spec, weights, max(policy.noise_exponent, weights.noise_exponent))
            tag = f'"{weights.version}-{int(packed.head["checksum"]):08x}"'
            known = self._packed[side] = (weights, packed.to_bytes(), tag)
        return known[1:]

    def exchange(self, body: bytearray) -> dict[str, Any]:
        request: Any = self.request_type.model_validate_json(body)
        releases, message = self._policy.releases, self._as_message(request)
        if releases.served.canary.rule_is_release and not request.has_rule:
            raise RefusalError(409, f"has_rule: {_RULE_IS_RELEASE} So a client must play the rule.")
        try:
            intake = self._service.exchange(message).intake
        except CallError as error:
            raise RefusalError(503 if error.status == "UNAVAILABLE" else 409, str(error)) from None
        if request.has_rule:  # only now, so that a request that is refused changes nothing
            releases.adopt_rule()
        if intake != pb.FULL:  # or else the same scores will come again
            self._score(request, message.caller)
        return self._reply(intake, request.has_rule)

    def _as_message(self, request: Any) -> pb.ExchangeRequest:
        policy, episodes, decisions = self._policy, request.episodes, request.decisions
        if not request.sequence and (episodes or decisions or request.rewards or request.scores):
            raise RefusalError(422, "sequence: Number each request that has experience, from 1.")
        lengths = [len(episode["steps"]) for episode in episodes]
        if sum(lengths) + len(episodes) + len(decisions) > self._most_records:
            reason = f"max_message_mb allows {self._most_records:,} observations in a request"
            raise RefusalError(413, f"body: {reason}. Split it.")
        if max(lengths, default=0) > (most := policy.terms.longest_fragment):
            raise RefusalError(422, f"episodes: Send a long one in pieces of up to {most:,} steps.")
        rewards = []
        for index, item in enumerate(request.rewards):
            try:
                check_id(item.id)
                check_reward(item.reward, item.metrics or {}, policy.terms.guardrails)
            except RelayError as error:
                raise RefusalError(422, f"rewards[{index}]: {error}") from None
            rewards.append(Reward(item.id, item.reward, item.metrics or {}, time.time() - item.age))
        spec = policy.spec
        return pb.ExchangeRequest(
            caller=self._service.caller(policy, request.client, request.sequence),
            version=policy.releases.served.released.version,  # so that no weights are encoded
            fragments=encode_fragments(read_episodes(spec, episodes)) if episodes else None,
            decisions=encode_decisions(read_decisions(spec, decisions), spec)
            if decisions
            else None,
            rewards=encode_rewards(rewards),
            unsent_age=request.unsent_age,
            knows_rules=True,
        )

    def _score(self, request: Any, caller: pb.Caller) -> None:
        """Count the scores, unless they came before or are of a trial that has ended."""
        if not (trial := self._policy.releases.served.canary.trial):
            return
        with self._scoring:
            is_new = caller.sequence > self._scored.note(caller.client)
            self._scored.note(caller.client, caller.sequence)
        is_current = request.trial == trial
        report = pb.ScoreRequest(
            caller=caller,
            trial=trial,
            open_age=request.open_age if is_current or request.open_age is None else 0,
            plays_rule=request.has_rule,
        )
        counted = (
            {"released", "candidate", "rule"} if request.has_rule else {"released", "candidate"}
        )
        for score in request.scores if is_new and is_current else ():
            if score.side in counted:
                sides = {"candidate": score.side == "candidate", "rule": score.side == "rule"}
                report.scores.add(total=score.total, age=score.age, **sides)
        self._service.collector.score(self._policy, report)

    def _reply(self, intake: pb.Intake, has_rule: bool) -> dict[str, Any]:
        releases, terms = self._policy.releases, self._policy.terms
        served, history = releases.served, releases.history
        playing = _playing(served)
        return {
            "intake": pb.Intake.Name(intake).lower(),
            "run": history.run,
            "from_scratch": history.from_scratch,
            "versions": [weights.version if weights else RULE_VERSION for weights in playing],
            "shares": served.shares(has_rule),
            "decision_shares": served.shares(has_rule or playing[Side.RULE] is not None),
            "trial": served.canary.trial,
            "block_steps": served.canary.block_steps or BLOCK_STEPS,
            "most_steps": terms.longest_fragment,
            "whole_episodes": terms.whole_episodes,
        }


def _playing(served: ServedVersions) -> list[Weights | None]:
    """The policy of each Side, or None for the rule. Without a canary, as during a pause, every
    side is the release, so that weights which nobody may play never leave the server."""
    released = None if served.canary.rule_is_release else served.released
    canary = (served.candidate, served.latest) if served.canary.share else (released, released)
    return [released, *canary, served.reference]
