"""The calls of relay.proto."""

import json
import secrets
from collections import Counter
from collections.abc import Callable
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from paceline.algorithms import family_of
from paceline.data.model_spec import DEFAULT_DISTRIBUTION
from paceline.data.seeds import Stream, derive_seed
from paceline.errors import FileError, did_you_mean
from paceline.relay.server.intake.collector import RemoteCollector, StoppedError
from paceline.relay.server.releases.decisions import NoEarlierReleaseError, Releases
from paceline.relay.server.transport.inference import (
    InferenceServer,
    NoRoomError,
    UnknownEpisodeError,
)
from paceline.wire import relay_pb2 as pb
from paceline.wire.codec import check_scores, decode_fragments
from paceline.wire.protocol import PROTOCOL, SERVICE, RelayError

_LONGEST_NAME, _LONGEST_DETAIL = 64, 600  # gRPC fails a call whose error text is too long


class MismatchError(RelayError):
    pass


class RestartedError(RelayError):
    pass


_CODES = {
    MismatchError: grpc.StatusCode.FAILED_PRECONDITION,
    RestartedError: grpc.StatusCode.ABORTED,
    UnknownEpisodeError: grpc.StatusCode.NOT_FOUND,
    NoRoomError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    StoppedError: grpc.StatusCode.UNAVAILABLE,
    NoEarlierReleaseError: grpc.StatusCode.FAILED_PRECONDITION,
    FileError: grpc.StatusCode.INTERNAL,
    RelayError: grpc.StatusCode.INVALID_ARGUMENT,
}


class Service:
    """The handlers of a server's calls."""

    def __init__(self, collector: RemoteCollector, seed: int) -> None:
        self.collector = collector
        self.refusals = Counter({code.name: 0 for code in _CODES.values()})
        self.refusals.update(UNAUTHENTICATED=0, PERMISSION_DENIED=0)
        self.inference = {
            name: InferenceServer(
                collector, name, derive_seed(seed, Stream.ACTIONS, i, queue.version)
            )
            for i, (name, queue) in enumerate(collector.queues.items())
        }
        self._id = secrets.token_hex(8)
        self._new = {name for name, queue in collector.queues.items() if not queue.version}

    def handler(self) -> grpc.GenericRpcHandler:
        methods = {
            "Join": self._method(self._join, pb.JoinRequest),
            "Exchange": self._method(self._exchange, pb.ExchangeRequest),
            "Act": self._method(self._act, pb.ActRequest),
            "Score": self._method(self._score, pb.ScoreRequest),
            "Status": self._method(lambda _: self.collector.status(), pb.StatusRequest),
            "Promote": self._method(self._promote, pb.ReleaseRequest),
            "Rollback": self._method(self._rollback, pb.ReleaseRequest),
        }
        return grpc.method_handlers_generic_handler(SERVICE, methods)

    def releases_of(self, policy: str) -> Releases:
        return self.collector.policies[self._find_policy(policy)].releases

    def refuse(self, context: grpc.ServicerContext, code: grpc.StatusCode, reason: str) -> None:
        self.refusals[code.name] += 1
        context.abort(code, reason[:_LONGEST_DETAIL])

    def close(self) -> None:
        for inference in self.inference.values():
            inference.close()

    def _method(self, answer: Callable[[Any], Any], request_type: Any) -> Any:
        def serve(data: bytes, context: grpc.ServicerContext) -> Any:
            try:
                return answer(request_type.FromString(data)).SerializeToString()
            except DecodeError:
                reason = f"The request is not a {request_type.__name__} of relay.proto."
                self.refuse(context, grpc.StatusCode.INVALID_ARGUMENT, reason)
            except (RelayError, FileError) as error:
                kind = next(kind for kind in _CODES if isinstance(error, kind))
                self.refuse(context, _CODES[kind], str(error))

        return grpc.unary_unary_rpc_method_handler(serve)

    def _join(self, request: pb.JoinRequest) -> pb.JoinReply:
        if request.protocol != PROTOCOL:
            raise MismatchError(
                f"The client speaks protocol {request.protocol}, and this server {PROTOCOL}. "
                "Upgrade the older one."
            )
        name = self._find_policy(request.policy)
        endpoint, releases = (policy := self.collector.policies[name]).endpoint, policy.releases
        known = (DEFAULT_DISTRIBUTION, *request.distributions)
        if request.acts_locally and endpoint.spec.distribution not in known:
            raise MismatchError(
                f"This agent is too old to act with a policy of {family_of(endpoint.spec)}, which "
                "the server trains. Upgrade Paceline in the agent's program."
            )
        ours = json.loads(endpoint.description)
        for key, layout in (
            ("observation_space", endpoint.spec.observations),
            ("action_space", endpoint.spec.actions),
        ):
            if (theirs := getattr(request, key)) and _read_json(key, theirs) != ours[key]:
                raise MismatchError(
                    f"The {key} of the policy {name!r} is {layout.space}, and the client's "
                    "differs. Use the same at both ends."
                )
        if releases.history.from_scratch and request.run not in ("", releases.history.run):
            self._warn_of_fresh_start()
        return pb.JoinReply(
            server=self._id,
            policy=name,
            blueprint=endpoint.description,
            terms=pb.Terms(**endpoint.fragment_config._asdict()),
            graph=endpoint.graph if request.acts_locally else None,
            run=releases.history.run,
            noise_exponent=endpoint.noise_exponent,
            from_scratch=releases.history.from_scratch,
            **releases.served.reply_fields(None, [-1]) if request.acts_locally else {},
        )

    def _exchange(self, request: pb.ExchangeRequest) -> pb.ExchangeReply:
        collector, caller = self.collector, request.caller
        policy = collector.policies[name := self._check_caller(caller)]
        intake, too_old = pb.FINISHED if collector.finished else pb.TAKEN, 0
        if request.HasField("fragments"):
            if not caller.sequence:
                raise RelayError("A request with fragments needs a sequence number, from 1.")
            endpoint = policy.endpoint
            batch = decode_fragments(request.fragments, endpoint.spec, endpoint.fragment_config)
            random = name in self._new and policy.releases.history.from_scratch
            if random and batch.steps["versions"].max() > policy.queue.version:
                self._warn_of_fresh_start()  # all that an agent of an earlier release gives away
            intake, too_old = collector.submit(name, caller.client, batch, caller.sequence)
        news = policy.releases.served.reply_fields(request.version, request.held)
        return pb.ExchangeReply(intake=intake, too_old=too_old, **news)

    def _score(self, request: pb.ScoreRequest) -> pb.ScoreReply:
        name = self._check_caller(request.caller)
        check_scores(request)
        self.collector.score(name, request)
        return pb.ScoreReply()

    def _promote(self, request: pb.ReleaseRequest) -> pb.ReleaseReply:
        return self.releases_of(request.policy).promote()

    def _rollback(self, request: pb.ReleaseRequest) -> pb.ReleaseReply:
        return self.releases_of(request.policy).rollback()

    def _warn_of_fresh_start(self) -> None:
        self.collector.warn(
            "fresh start",
            "Agents have a trained policy from another run, and this run began from scratch. They "
            "keep theirs and stay away, unless they are of an earlier release and have no cache. "
            "To go on from their policy, serve its old folder with `out`, or a new one with an "
            "agent's cache as init_from.",
        )

    def _act(self, request: pb.ActRequest) -> pb.ActReply:
        reply = self.inference[self._check_caller(request.caller)].act(request)
        self.collector.flush_recording()  # here, so that the thread that acts never waits for it
        return reply

    def _check_caller(self, caller: pb.Caller) -> str:
        if caller.server != self._id:
            raise RestartedError("The server has started since this client joined. Join again.")
        if not 0 < len(caller.client) <= _LONGEST_NAME:
            raise RelayError(f"client must be a name of 1 to {_LONGEST_NAME} characters.")
        name = self._find_policy(caller.policy)
        self.collector.sequences.note(caller.client)
        return name

    def _find_policy(self, name: str) -> str:
        endpoints = {name: policy.endpoint for name, policy in self.collector.policies.items()}
        if name in endpoints:
            return name
        for policy, endpoint in endpoints.items():
            if name in endpoint.spec.agents or (not name and len(endpoints) == 1):
                return policy
        name = name[:_LONGEST_NAME]
        raise MismatchError(
            f"policy must be one of {list(endpoints)}, not {name!r}.{did_you_mean(name, endpoints)}"
        )


def _read_json(key: str, text: str) -> object:
    try:
        return json.loads(text)
    except (RecursionError, ValueError):
        raise RelayError(f"{key} is not JSON, or is nested too deeply.") from None
