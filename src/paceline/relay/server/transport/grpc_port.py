"""The gRPC port, which checks each call's token, and turns the service's errors into statuses."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn

import grpc
from google.protobuf.message import DecodeError, Message
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from paceline.errors import FileError
from paceline.relay.server.transport.access import MOST_CALLS, Access, port_in_use
from paceline.relay.server.transport.service import Service
from paceline.wire import relay_pb2 as pb
from paceline.wire.protocol import (
    ADMIN_TOKEN_VARIABLE,
    SERVICE,
    TOKEN_VARIABLE,
    CallError,
    RelayError,
    join_address,
)

# No call waits for the learner, so a few threads serve any number of agents.
_THREADS = 32
KEEPALIVE_MS = 60_000
_GRACE_SECONDS = 2.0
_LONGEST_REASON = 600  # gRPC fails a call whose error text is too long
_STATUS = f"/{SERVICE}/Status"
_ADMIN_ONLY = [f"/{SERVICE}/{name}" for name in ("Promote", "Rollback", "Pause", "Unpause")]


class GrpcPort(grpc.ServerInterceptor):
    """The constructor binds the port, so that a port in use is found before the run writes
    anything. Calls are answered only after `start`."""

    def __init__(self, access: Access, max_message_bytes: int) -> None:
        # How many calls have been refused with each status.
        self.refusals = {code.name: 0 for code in grpc.StatusCode if code.name != "OK"}
        self._access = access
        self._threads = ThreadPoolExecutor(_THREADS, "paceline-server")
        self._health = health.HealthServicer()
        settings = (
            ("grpc.so_reuseport", 0),  # or a second server would share the port unnoticed
            ("grpc.max_receive_message_length", max_message_bytes),
            ("grpc.keepalive_time_ms", KEEPALIVE_MS),  # pings find agents that have vanished
            ("grpc.keepalive_permit_without_calls", 1),  # a vanished agent has no call under way
            ("grpc.http2.min_ping_interval_without_data_ms", 1000),  # agents ping the server too
        )
        self._server = grpc.server(self._threads, [], [self], settings, MOST_CALLS)
        self._started = False
        target = join_address(*access.address)
        try:
            if access.tls:
                chain, key = (path.read_bytes() for path in access.tls)
                credentials = grpc.ssl_server_credentials([(key, chain)])
                port = self._server.add_secure_port(target, credentials)
            else:
                port = self._server.add_insecure_port(target)
        except RuntimeError:
            raise port_in_use(target) from None
        self.address = join_address(access.address[0], port)

    def start(self, service: Service) -> None:
        methods = {
            "Join": self._handler(service.join, pb.JoinRequest),
            "Exchange": self._handler(service.exchange, pb.ExchangeRequest),
            "Act": self._handler(service.act, pb.ActRequest),
            "Score": self._handler(service.score, pb.ScoreRequest),
            "Status": self._handler(lambda _: service.collector.status(), pb.StatusRequest),
            "Promote": self._handler(service.promote, pb.ReleaseRequest),
            "Rollback": self._handler(service.rollback, pb.ReleaseRequest),
            "Pause": self._handler(service.pause, pb.ReleaseRequest),
            "Unpause": self._handler(service.unpause, pb.ReleaseRequest),
        }
        handler = grpc.method_handlers_generic_handler(SERVICE, methods)
        self._server.add_generic_rpc_handlers([handler])
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        self._health.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
        self._server.start()
        self._started = True

    def report_stopped(self) -> None:
        """Make health checks answer NOT_SERVING from now on."""
        self._health.enter_graceful_shutdown()

    def close(self) -> None:
        self.report_stopped()
        if not self._started:
            self._server.start()  # gRPC frees the port only if the server has been started
        self._server.stop(_GRACE_SECONDS).wait()
        self._threads.shutdown()

    def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        """Refuse a wrong token before the request is read. Health checks need no token."""
        access, method = self._access, handler_call_details.method
        header = dict(handler_call_details.invocation_metadata).get("authorization")
        operator = method in (_STATUS, *_ADMIN_ONLY) and access.admits_operator(header)
        if method in _ADMIN_ONLY and not operator:
            code = "PERMISSION_DENIED"
            reason = "This takes the admin token, which is not the agents' token."
            if access.admin_header is None:
                reason = f"It was started without an admin token ({ADMIN_TOKEN_VARIABLE})."
        elif operator or access.admits(header) or method.startswith(f"/{health.SERVICE_NAME}/"):
            return continuation(handler_call_details)
        else:
            code = "UNAUTHENTICATED"
            reason = (
                f"The token is missing or wrong. Give the server's, as token= or {TOKEN_VARIABLE}."
            )
        return grpc.stream_unary_rpc_method_handler(
            lambda _, context: self._refuse(context, code, reason)
        )

    def _handler(
        self, answer: Callable[[Any], Message], request_type: type[Message]
    ) -> "grpc.RpcMethodHandler[bytes, bytes]":
        def serve(data: bytes, context: grpc.ServicerContext) -> bytes:
            try:
                return answer(request_type.FromString(data)).SerializeToString()
            except DecodeError:
                reason = f"The request is not a {request_type.__name__} of relay.proto."
                self._refuse(context, "INVALID_ARGUMENT", reason)
            except CallError as error:
                self._refuse(context, error.status, str(error))
            except RelayError as error:
                self._refuse(context, "INVALID_ARGUMENT", str(error))
            except FileError as error:
                self._refuse(context, "INTERNAL", str(error))

        return grpc.unary_unary_rpc_method_handler(serve)

    def _refuse(self, context: grpc.ServicerContext, code: str, why: str) -> NoReturn:
        self.refusals[code] += 1
        context.abort(grpc.StatusCode[code], why[:_LONGEST_REASON])
