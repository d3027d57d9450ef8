"""An operator's calls to a running server."""

from contextlib import closing
from typing import Any

import grpc
from google.protobuf.message import Message

from paceline.relay.client.connection import Connection, Reply
from paceline.wire import relay_pb2 as pb
from paceline.wire.protocol import RelayError


def fetch_status(
    address: str, token: str | None, tls: Any, *, allow_no_tls: bool = False
) -> pb.StatusReply:
    connection = Connection(address, token, tls, allow_no_tls=allow_no_tls)
    return _ask(connection, "Status", pb.StatusRequest(), pb.StatusReply)


def change_release(
    method: str,
    address: str,
    token: str | None,
    tls: Any,
    policy: str,
    *,
    allow_no_tls: bool = False,
) -> pb.ReleaseReply:
    connection = Connection(address, token, tls, allow_no_tls=allow_no_tls)
    return _ask(connection, method, pb.ReleaseRequest(policy=policy), pb.ReleaseReply)


def _ask(connection: Connection, method: str, request: Message, reply: type[Reply]) -> Reply:
    """One call, which is never repeated: a second rollback would go back further."""
    address = connection.address
    with closing(connection):
        try:
            return connection.call(method, request, reply)
        except grpc.RpcError as error:
            if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
                raise RelayError(
                    f"No server answered at {address}. Check the address, and that both ends or "
                    f"neither use TLS. ({error.details()})"
                ) from None
            raise RelayError(f"The server at {address} refused: {error.details()}") from None
