"""The answer to each call of relay.proto. Nothing here knows how a call arrived."""

import json
import secrets
import time
from contextlib import suppress

from paceline.algorithms import family_of
from paceline.data.layers import CONVOLUTION, DENSE, LSTM
from paceline.data.model_spec import DEFAULT_DISTRIBUTION, ModelSpec
from paceline.data.seeds import Stream, derive_seed
from paceline.errors import FileError, did_you_mean
from paceline.relay.canary import NEEDS_RULE
from paceline.relay.server.intake.collector import RemoteCollector
from paceline.relay.server.intake.journal import Upload
from paceline.relay.server.intake.served_policy import ServedPolicy
from paceline.relay.server.policy_spaces import SPACE_KEYS
from paceline.relay.server.transport.inference import InferenceServer
from paceline.wire import relay_pb2 as pb
from paceline.wire.codec import check_scores, decode_fragments
from paceline.wire.decisions import decode_decisions, decode_rewards
from paceline.wire.protocol import (
    LARGEST_NUMBER,
    NO_DEFAULT_REWARD,
    PROTOCOL,
    CallError,
    RelayError,
    process_tag,
)

_LONGEST_NAME = 64
_BASIC_LAYERS = (DENSE, LSTM, CONVOLUTION)  # assumed of a client that names no kinds of layer


class Service:
    """Takes each request as a message, and returns the reply or raises a RelayError."""

    def __init__(self, collector: RemoteCollector, seed: int) -> None:
        self.collector, self._id = collector, process_tag() + secrets.token_hex(8)
        self.inference = {
            name: InferenceServer(
                collector, policy, derive_seed(seed, Stream.ACTIONS, i, policy.queue.version)
            )
            for i, (name, policy) in enumerate(collector.policies.items())
        }

    def join(self, request: pb.JoinRequest) -> pb.JoinReply:
        if request.protocol != PROTOCOL:
            raise _mismatch(
                f"The client speaks protocol {request.protocol}, and this server {PROTOCOL}. "
                "Upgrade the older one."
            )
        policy = self.find_policy(request.policy)
        spec, history, for_acting = policy.spec, policy.releases.history, {}
        if request.acts_locally:
            _check_can_act(request, spec)
        blueprint = json.dumps(spec.describe())
        spaces = (spec.observations.space, spec.actions.space)
        for key, space in zip(SPACE_KEYS, spaces, strict=True):
            expected = getattr(request, key)
            if expected and _read_json(key, expected) != json.loads(blueprint)[key]:
                raise _mismatch(
                    f"The {key} of the policy {policy.name!r} is {space}, and the client's "
                    "differs. Use the same at both ends."
                )
        if request.has_rule:  # only now, so that a client that is refused changes nothing
            policy.releases.adopt_rule()
        served = policy.releases.served
        if served.canary.rule_is_release and not (request.has_rule or request.rewards_only):
            raise _mismatch(NEEDS_RULE)
        if request.acts_locally:
            for_acting = {"graph": policy.graph, **served.reply_fields(None, ())}
        if history.from_scratch and request.run not in ("", history.run):
            self.collector.warn(
                "fresh start",
                "Agents have a trained policy from another run, and this run began from scratch. "
                "They keep theirs and stay away, unless they are of an earlier release and have no "
                "cache. To go on from their policy, serve its old folder with `out`, or a new one "
                "with an agent's cache as init_from.",
            )
        return pb.JoinReply(
            server=self._id,
            policy=policy.name,
            blueprint=blueprint,
            terms=policy.terms,
            run=history.run,
            noise_exponent=policy.noise_exponent,
            from_scratch=history.from_scratch,
            **for_acting,
        )

    def exchange(self, request: pb.ExchangeRequest) -> pb.ExchangeReply:
        caller, policy = request.caller, self._policy_of(request.caller)
        if policy.releases.served.canary.rule_is_release and not request.knows_rules:
            raise _mismatch(NEEDS_RULE)
        intake, too_old = pb.FINISHED if self.collector.finished else pb.TAKEN, 0
        batch = None
        if request.HasField("fragments"):
            if not caller.sequence:
                raise RelayError("A request with fragments needs a sequence number, from 1.")
            batch = decode_fragments(request.fragments, policy.spec, policy.terms)
        self._take_by_id(policy, request)
        if batch is not None:
            upload = Upload(policy.name, caller.client, caller.sequence, batch)
            intake, too_old = self.collector.submit(upload)
        news = policy.releases.served.reply_fields(request.version, request.held or None)
        learns_all = policy.replays and not self.collector.finished
        waiting = max(policy.queue.steps - policy.queue.size, 0) if learns_all else 0
        return pb.ExchangeReply(intake=intake, too_old=too_old, unlearned=waiting, **news)

    def act(self, request: pb.ActRequest) -> pb.ActReply:
        reply = self.inference[self._policy_of(request.caller).name].act(request)
        self.collector.flush_recording()  # in this thread, so that acting never waits for the disk
        return reply

    def score(self, request: pb.ScoreRequest) -> pb.ScoreReply:
        policy = self._policy_of(request.caller)
        check_scores(request)
        self.collector.score(policy, request)
        return pb.ScoreReply()

    def promote(self, request: pb.ReleaseRequest) -> pb.ReleaseReply:
        version = request.version if request.HasField("version") else None
        return self.find_policy(request.policy).releases.promote(version)

    def rollback(self, request: pb.ReleaseRequest) -> pb.ReleaseReply:
        return self.find_policy(request.policy).releases.rollback()

    def pause(self, request: pb.ReleaseRequest) -> pb.ReleaseReply:
        return self.find_policy(request.policy).releases.pause()

    def unpause(self, request: pb.ReleaseRequest) -> pb.ReleaseReply:
        return self.find_policy(request.policy).releases.unpause()

    def close(self) -> None:
        for inference in self.inference.values():
            inference.close()

    def find_policy(self, name: str) -> ServedPolicy:
        """Find a policy by its name or by one of its agents. If there is only one, "" finds it."""
        policies = self.collector.policies
        if name in policies:
            return policies[name]
        for policy in policies.values():
            if name in policy.spec.agents or (not name and len(policies) == 1):
                return policy
        name = name[:_LONGEST_NAME]
        raise _mismatch(
            f"policy must be one of {list(policies)}, not {name!r}.{did_you_mean(name, policies)}"
        )

    def caller(self, policy: ServedPolicy, client: str, sequence: int) -> pb.Caller:
        """The caller for a client over HTTP, which does not join."""
        return pb.Caller(server=self._id, policy=policy.name, client=client, sequence=sequence)

    def _take_by_id(self, policy: ServedPolicy, request: pb.ExchangeRequest) -> None:
        """Put a request's decisions and rewards in the ledger, and note what the client holds."""
        now, caller, ledger = time.time(), request.caller, policy.ledger
        unsent_age = request.unsent_age if request.HasField("unsent_age") else None
        if not 0 <= request.unsent_age <= LARGEST_NUMBER:
            raise RelayError(f"unsent_age must be a number of seconds, not {unsent_age}.")
        decisions, rewards = [], decode_rewards(request.rewards) if request.rewards else []
        if request.HasField("decisions"):
            decisions = decode_decisions(request.decisions, policy.spec)
        if (decisions or rewards) and not ledger:
            raise _mismatch(NO_DEFAULT_REWARD)
        if (decisions or rewards) and not caller.sequence:
            raise RelayError("A request with decisions or rewards needs a sequence number, from 1.")
        if not ledger:
            return
        try:
            if decisions or rewards:
                ledger.add(decisions, rewards, caller)
            ledger.hear(caller.client, unsent_age, now)
        except FileError as error:
            with suppress(FileError):  # the client still holds all of this request
                ledger.hear(caller.client, LARGEST_NUMBER, now)
            self.collector.warn("disk", f"Decisions are refused, as they cannot be stored. {error}")
            message = f"It cannot store decisions, so keep them. {error}"
            raise CallError(message, "UNAVAILABLE") from None

    def _policy_of(self, caller: pb.Caller) -> ServedPolicy:
        """Check the caller, count it as present, and return the policy that it names."""
        if caller.server != self._id:
            raise CallError(
                "The server has started since this client joined. Join again.", "ABORTED"
            )
        if not 0 < len(caller.client) <= _LONGEST_NAME:
            raise RelayError(f"client must be a name of 1 to {_LONGEST_NAME} characters.")
        policy = self.find_policy(caller.policy)
        self.collector.sequences.note(caller.client)
        return policy


def _mismatch(message: str) -> CallError:
    """The error for a client that disagrees with the server about the protocol or the policy."""
    return CallError(message, "FAILED_PRECONDITION")


def _check_can_act(request: pb.JoinRequest, spec: ModelSpec) -> None:
    """Refuse a client that wants to run the policy itself, but lacks a layer or distribution."""
    if spec.distribution not in (DEFAULT_DISTRIBUTION, *request.distributions):
        raise _mismatch(
            f"This agent is too old to act with a policy of {family_of(spec)}, which the server "
            "trains. Upgrade Paceline in the agent's program."
        )
    if unknown := sorted(spec.layers.kinds.difference(request.layer_kinds or _BASIC_LAYERS)):
        raise _mismatch(
            f"The policy has a kind of layer that this client cannot run: {', '.join(unknown)}. "
            "Upgrade Paceline in the agent's program, or serve a model without that layer. A "
            "client in another language can name the kind in layer_kinds, or call Act."
        )


def _read_json(key: str, text: str) -> object:
    try:
        return json.loads(text)
    except (RecursionError, ValueError):
        raise RelayError(f"{key} is not JSON, or is nested too deeply.") from None
