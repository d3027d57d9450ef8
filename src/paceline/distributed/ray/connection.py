"""Connecting to a running Ray cluster. Paceline never starts one."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import grpc
import ray
from ray._private.gcs_utils import create_gcs_channel
from ray._private.services import canonicalize_bootstrap_address

from paceline.errors import OptionError

_PROBE_SECONDS = 5.0
# Ray reads this as its number of attempts to reach the head. The default of 20 takes minutes.
_ATTEMPTS = "RAY_gcs_server_port_wait_time_s"
_HOW = (
    "Start a cluster with `ray start --head`, run Paceline on one of its nodes, and give the "
    "head's host:port (port 6379 by default) or auto."
)


@contextmanager
def connected(address: str) -> Iterator[None]:
    """Connect for the block. If the user's program is already connected, use that connection."""
    if ray.is_initialized():
        current = ray.get_runtime_context().gcs_address
        if address != "auto" and _resolved(_find_head(address)).isdisjoint(_resolved(current)):
            raise OptionError(
                f"This program is already connected to the Ray cluster at {current}, and "
                f"ray_address is {address}. Set it to auto, or call ray.shutdown() first."
            )
        yield
        return
    _connect(_find_head(address))
    try:
        yield
    finally:
        ray.shutdown()


def _find_head(address: str) -> str:
    """The host:port that `address` stands for, where a gRPC server is listening."""
    if "://" in address:
        raise OptionError(f"ray_address cannot be a URL or use Ray Client, as {address} is. {_HOW}")
    try:
        head: str | None = canonicalize_bootstrap_address(address)
        if head is None:  # the address was "local", which would make ray.init start a cluster
            raise ValueError("Paceline does not start one")
        _probe(head)
    except (OSError, ValueError) as error:
        reason = str(error).split(". ")[0]
        raise OptionError(f"There is no Ray cluster at {address!r}: {reason}. {_HOW}") from None
    return head


def _probe(head: str) -> None:
    """Fail at once unless a gRPC server answers. `ray.init` takes most of a minute to give up."""
    with create_gcs_channel(head) as channel:
        try:
            channel.unary_unary("/grpc.health.v1.Health/Check")(b"", _PROBE_SECONDS)
        except grpc.RpcError as error:
            if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
                raise ValueError(f"no gRPC server answers there ({error.details()})") from None


def _resolved(head: str) -> set[object]:
    """The socket addresses that a host:port may mean."""
    host, _, port = head.rpartition(":")
    return {address for *_, address in socket.getaddrinfo(host.strip("[]"), int(port))}


def _connect(head: str) -> None:
    """Call `ray.init`, and leave the program's SIGTERM handler and environment as they were."""
    with ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            handler = signal.getsignal(signal.SIGTERM) or signal.SIG_DFL
            undo.callback(signal.signal, signal.SIGTERM, handler)
        if _ATTEMPTS not in os.environ:
            os.environ[_ATTEMPTS] = "1"
            undo.callback(os.environ.pop, _ATTEMPTS)
        try:
            ray.init(head, logging_level=logging.WARNING)
        except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
            ray.shutdown()
            reason = str(error.__cause__ or error).strip().rstrip(".")
            raise OptionError(f"Cannot join a Ray cluster at {head}: {reason}. {_HOW}") from None
