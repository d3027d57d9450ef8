"""The constants, addresses and tokens that agents and servers share."""

import os
import re

from paceline.errors import OptionError, PacelineError, require

PROTOCOL = 1
SERVICE = "paceline.relay.v1.Relay"
TOKEN_VARIABLE, ADMIN_TOKEN_VARIABLE = "PACELINE_TOKEN", "PACELINE_ADMIN_TOKEN"
BLOCK_STEPS = 1000  # by default, a long episode is reassigned to a version every so many steps
# Observations, rewards and samples stay within this, so that float32 can hold their squares.
LARGEST_NUMBER = 1e12
ENVELOPE_BYTES = 2048  # bytes reserved for everything in a request other than its steps


class RelayError(PacelineError):
    """A server cannot be reached or started, or a call or a message breaks the relay's rules."""


class CallError(RelayError):
    """A call that has failed or is refused. `status` is the name of its gRPC status code."""

    def __init__(self, message: str, status: str = "UNKNOWN") -> None:
        super().__init__(message)
        self.status = status


def require_relay(purpose: str) -> None:
    require("grpc", "relay", purpose)


def split_address(address: object) -> tuple[str, int]:
    match = re.fullmatch(r"(?:([\w.-]+)|\[([\w:.%]+)\]):([0-9]{1,5})", str(address))
    if not match or int(match[3]) > 65535:
        raise OptionError(
            f"{address!r} is not an address. Write HOST:PORT, such as 127.0.0.1:50051 or "
            "[::1]:50051."
        )
    return match[1] or match[2], int(match[3])


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def authorization(token: object, variable: str = TOKEN_VARIABLE) -> str | None:
    """The authorization header for `token`, or else for the one in the environment `variable`."""
    if token is None and not (token := os.environ.get(variable)):
        return None
    if not isinstance(token, str) or not re.fullmatch(r"[!-~]{1,1024}", token):
        raise OptionError(
            "A token is text of 1 to 1,024 printable ASCII characters, without spaces. "
            "Make one with: python -c 'import secrets; print(secrets.token_hex())'"
        )
    return f"Bearer {token}"
