"""A server's ports: who may reach them, and how they open and close."""

import hmac
import ipaddress
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from paceline.errors import FileError, OptionError
from paceline.relay.server.options import ListenOptions
from paceline.relay.server.transport.service import Service
from paceline.runtime.paths import user_path
from paceline.wire.protocol import (
    ADMIN_TOKEN_VARIABLE,
    SERVICE,
    TOKEN_VARIABLE,
    RelayError,
    authorization,
    join_address,
    split_address,
)

# No call waits for the learner, so a few threads serve any number of agents.
THREADS, MOST_CALLS = 32, 2048
KEEPALIVE_MS = 60_000
_GRACE_SECONDS = 2.0
_STATUS, *_ADMIN_ONLY = (f"/{SERVICE}/{name}" for name in ("Status", "Promote", "Rollback"))


@dataclass(frozen=True)
class Access:
    """The listening options, checked."""

    address: tuple[str, int]
    metrics_address: tuple[str, int] | None
    header: str | None = field(repr=False)  # what a caller's `authorization` must be
    admin_header: str | None = field(repr=False)  # and an operator's; without it, nobody is one
    tls: tuple[Path, Path] | None  # certificate chain and key

    @classmethod
    def of(cls, options: ListenOptions, token: object, admin_token: object = None) -> "Access":
        header = authorization(token)
        admin_header = authorization(admin_token, ADMIN_TOKEN_VARIABLE)
        if header and header == admin_header:
            raise OptionError(
                "admin_token is the same as token, so every agent could promote and roll back. "
                "Make another."
            )
        access = cls(
            _resolve(options.address),
            _resolve(options.metrics_address) if options.metrics_address else None,
            header,
            admin_header,
            _check_tls(options.tls_cert, options.tls_key),
        )
        for address in filter(None, (access.address, access.metrics_address)):
            if not ipaddress.ip_address(address[0]).is_loopback:
                access._check_exposed(join_address(*address), options)
        return access

    @property
    def protections(self) -> list[str]:
        """The options that protect this server. A run stores their names, and never a secret."""
        given = {"token": self.header, "admin_token": self.admin_header, "tls_cert": self.tls}
        return [name for name, value in given.items() if value]

    def _check_exposed(self, address: str, options: ListenOptions) -> None:
        if not (self.header or options.allow_no_token):
            raise OptionError(
                f"Other machines can reach {address}, and could read the policy or train it to "
                f"their liking. Set a token (token=, --token or {TOKEN_VARIABLE}), or on a network "
                "that you trust, allow_no_token."
            )
        if not (self.tls or options.allow_no_tls):
            raise OptionError(
                f"Other machines can reach {address}, and without TLS the token and all data would "
                "cross the network in the clear. Give tls_cert and tls_key. On a network that you "
                "trust, or behind a proxy that does the TLS, set allow_no_tls."
            )

    def admits(self, header: str | bytes | None) -> bool:
        return self.header is None or _matches(header, self.header)

    def admits_operator(self, header: str | bytes | None) -> bool:
        return self.admin_header is not None and _matches(header, self.admin_header)


def _matches(header: str | bytes | None, expected: str) -> bool:
    given = header.encode() if isinstance(header, str) else header or b""
    return hmac.compare_digest(given, expected.encode())


class Listener(grpc.ServerInterceptor):
    """The gRPC server. It binds at once, so a port in use is found before anything is written."""

    def __init__(self, access: Access, max_message_bytes: int) -> None:
        self._access = access
        self._threads = ThreadPoolExecutor(THREADS, "paceline-server")
        self._health = health.HealthServicer()
        settings = (
            ("grpc.so_reuseport", 0),  # or a second server would share the port unnoticed
            ("grpc.max_receive_message_length", max_message_bytes),
            ("grpc.keepalive_time_ms", KEEPALIVE_MS),  # to let go of agents that have vanished
            ("grpc.keepalive_permit_without_calls", 1),  # and those have no call under way
            ("grpc.http2.min_ping_interval_without_data_ms", 1000),  # agents ask after us too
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
        self._service = service
        self._server.add_generic_rpc_handlers((service.handler(),))
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        self._health.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
        self._server.start()
        self._started = True

    def report_stopped(self) -> None:
        """Health checks answer NOT_SERVING from now on."""
        self._health.enter_graceful_shutdown()

    def close(self) -> None:
        self.report_stopped()
        if not self._started:
            self._server.start()  # gRPC keeps the port of a server that never started
        self._server.stop(_GRACE_SECONDS).wait()
        self._threads.shutdown()

    def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        """Refuses a wrong token before the request is read. Health checks need none."""
        access, method = self._access, handler_call_details.method
        header = dict(handler_call_details.invocation_metadata).get("authorization")
        operator = method in (_STATUS, *_ADMIN_ONLY) and access.admits_operator(header)
        if method in _ADMIN_ONLY and not operator:
            reason = "This takes the admin token, which is not the agents' token."
            if access.admin_header is None:
                reason = f"It was started without an admin token ({ADMIN_TOKEN_VARIABLE})."
            return self._refusal(grpc.StatusCode.PERMISSION_DENIED, reason)
        if operator or access.admits(header) or method.startswith(f"/{health.SERVICE_NAME}/"):
            return continuation(handler_call_details)
        reason = f"The token is missing or wrong. Give the server's, as token= or {TOKEN_VARIABLE}."
        return self._refusal(grpc.StatusCode.UNAUTHENTICATED, reason)

    def _refusal(self, code: grpc.StatusCode, reason: str) -> Any:
        return grpc.stream_unary_rpc_method_handler(
            lambda _, context: self._service.refuse(context, code, reason)
        )


def port_in_use(address: str) -> RelayError:
    return RelayError(
        f"Cannot listen on {address}: the port is in use, or the address is not this machine's. "
        "Stop what uses it, or choose another; port 0 takes a free one."
    )


def _resolve(address: str) -> tuple[str, int]:
    """One numeric address. Given a name, gRPC is content to bind any of those it stands for."""
    host, port = split_address(address)
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise OptionError(f"There is no host {host!r} to listen on. Try 127.0.0.1.") from None
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0]), port


def _check_tls(chain: Path | None, key: Path | None) -> tuple[Path, Path] | None:
    if chain is None and key is None:
        return None
    if chain is None or key is None:
        raise OptionError("TLS needs both tls_cert and tls_key.")
    chain, key = user_path(chain), user_path(key)
    for file in (chain, key):
        if file.exists() and not file.is_file():  # reading a pipe or a device may never end
            raise FileError(f"TLS needs PEM files, and {file} is a folder, pipe or device.")
    try:  # gRPC would report a bad pair as a port that cannot be bound
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(chain, key, password="")
    except OSError as error:
        raise FileError(
            f"Cannot use {chain} and {key} for TLS: {error.strerror}. They must be a PEM "
            "certificate and its own key, without a password."
        ) from None
    return chain, key
