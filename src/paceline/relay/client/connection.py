"""An agent's calls to its server."""

import ipaddress
import json
import os
import ssl
import time
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from paceline.data.layers import KINDS
from paceline.data.spaces.candidates import observation_leaves
from paceline.data.spaces.description import describe
from paceline.data.spaces.tree import Space
from paceline.engines.distributions import DISTRIBUTIONS
from paceline.errors import FileError, OptionError
from paceline.runtime.paths import user_path
from paceline.wire import relay_pb2 as pb
from paceline.wire.protocol import (
    PROTOCOL,
    SERVICE,
    CallError,
    RelayError,
    authorization,
    join_address,
    split_address,
)

Reply = TypeVar("Reply", bound=Message)

CALL_SECONDS = 30.0
# The statuses of a server that is down, overloaded or restarted. A later call may succeed.
PASSING = ("UNAVAILABLE", "DEADLINE_EXCEEDED", "CANCELLED", "RESOURCE_EXHAUSTED", "ABORTED")
_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", 1 << 30),  # replies carry weights
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 2000),  # gRPC's default grows to two minutes
    ("grpc.use_local_subchannel_pool", 1),  # so that agents do not share their back-off
    ("grpc.enable_http_proxy", 0),
    # Without pings, a connection that a NAT has dropped is used until TCP gives up, 15 minutes on.
    ("grpc.keepalive_time_ms", 5000),
    ("grpc.keepalive_timeout_ms", 15_000),
    ("grpc.http2.ping_timeout_ms", 15_000),  # some releases of gRPC read the timeout from here
)


class Connection:
    """A gRPC channel to one server, with its credentials."""

    def __init__(
        self,
        address: str,
        token: str | None,
        tls: bool | str | os.PathLike[str],
        policy: str | None = None,
        spaces: tuple[Space | None, Space | None] = (None, None),
        *,
        allow_no_tls: bool = False,
    ) -> None:
        host, port = split_address(address)
        self.address = join_address(host, port)
        if not (tls or allow_no_tls is True or is_this_machine(host)):
            raise OptionError(
                f"Without TLS, the token and all data would cross the network to {self.address} "
                "in the clear. Give tls (--tls) the server's certificate, or True for the public "
                "authorities. On a network that you trust, set allow_no_tls (--allow-no-tls)."
            )
        header = authorization(token)
        self._metadata = (("authorization", header),) if header else ()
        self.greeting = pb.JoinRequest(
            protocol=PROTOCOL,
            policy=None if policy is None else str(policy),
            observation_space=_as_json(spaces[0]),
            action_space=_as_json(spaces[1]),
            acts_locally=True,
            distributions=DISTRIBUTIONS,
            layer_kinds=KINDS,
        )
        target = f"dns:///{self.address}"  # without dns:///, the host "unix" would mean a socket
        if tls:
            credentials = grpc.ssl_channel_credentials(None if tls is True else _read_roots(tls))
            self._channel = grpc.secure_channel(target, credentials, _CHANNEL_OPTIONS)
        else:
            self._channel = grpc.insecure_channel(target, _CHANNEL_OPTIONS)

    def call(
        self, method: str, request: Message, reply: type[Reply], seconds: float = CALL_SECONDS
    ) -> Reply:
        stub: Any = self._channel.unary_unary(f"/{SERVICE}/{method}")
        try:
            return reply.FromString(stub(request.SerializeToString(), seconds, self._metadata))
        except grpc.RpcError as error:
            raise CallError(error.details() or "", error.code().name) from None

    def call_and_close(self, method: str, request: Message, reply: type[Reply]) -> Reply:
        """Make one call and close. It is never retried: a second rollback would go back further."""
        try:
            with self._channel:
                return self.call(method, request, reply)
        except CallError as error:
            if error.status in ("UNAVAILABLE", "DEADLINE_EXCEEDED"):
                raise RelayError(
                    f"No server answered at {self.address}. Check the address, that the server "
                    f"has finished starting, and that both ends or neither use TLS. ({error})"
                ) from None
            raise RelayError(f"The server at {self.address} refused: {error}") from None

    def join(self, run: str = "", seconds: float = CALL_SECONDS) -> pb.JoinReply:
        self.greeting.run = run
        reply = self.call("Join", self.greeting, pb.JoinReply, seconds)
        self.greeting.policy = reply.policy
        return reply

    def join_within(self, seconds: float, run: str) -> pb.JoinReply:
        """Join for the first time, retrying for `seconds` in case the server is still starting."""
        deadline = time.monotonic() + seconds
        while True:
            try:
                return self.join(run, max(deadline - time.monotonic(), 1.0))
            except CallError as error:
                if error.status not in PASSING:
                    message = f"The server at {self.address} refused this agent: {error}"
                    raise CallError(message, error.status) from None
                if time.monotonic() >= deadline:
                    raise CallError(
                        f"No server answered at {self.address} within {seconds:g} s. Start one "
                        "with `paceline serve`, and check the address, and that both ends or "
                        f"neither use TLS. ({error})",
                        error.status,
                    ) from None
            time.sleep(0.05)

    def close(self) -> None:
        """Close the channel, which cancels any call that is under way."""
        self._channel.close()


def is_this_machine(host: str) -> bool:
    """Whether `host` is a loopback address or localhost. DNS is not used: answers can change."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return address.is_loopback or address.is_unspecified  # dialling 0.0.0.0 stays on this machine


def _as_json(space: Space | None) -> str | None:
    if space is None:
        return None
    observation_leaves(space)  # raises if this kind of space is not supported
    return json.dumps(describe(space))


def _read_roots(path: str | os.PathLike[str]) -> bytes:
    file = user_path(path)
    if file.exists() and not file.is_file():  # reading a pipe or a device may never end
        raise FileError(f"tls must name a PEM file, and {file} is a folder, pipe or device.")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(file)
        return file.read_bytes()
    except OSError as error:
        raise FileError(
            f"Cannot read {file} as a PEM certificate: {error.strerror}. Pass the server's "
            "certificate, or its authority's, or tls=True for the public authorities."
        ) from None
