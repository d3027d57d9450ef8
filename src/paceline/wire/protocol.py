"""The constants, addresses and tokens that agents and servers share."""

import os
import re
import reprlib
import secrets
from collections.abc import Iterable, Mapping

from paceline.errors import OptionError, PacelineError, require

PROTOCOL = 1
SERVICE = "paceline.relay.v1.Relay"
TOKEN_VARIABLE, ADMIN_TOKEN_VARIABLE = "PACELINE_TOKEN", "PACELINE_ADMIN_TOKEN"
BLOCK_STEPS = 1000  # by default, a long episode is reassigned to a version every so many steps
# Observations, rewards and samples stay within this, so that float32 can hold their squares.
LARGEST_NUMBER = 1e12
ENVELOPE_BYTES = 2048  # bytes reserved for everything in a request other than its steps
LONGEST_FRAGMENT = 100_000
LONGEST_ID, LONGEST_METRIC, MOST_METRICS = 128, 64, 32
NO_DEFAULT_REWARD = (
    "Decisions by id need the server's option default_reward, which a decision gets if no reward "
    "comes. Start the server with it: 0 for clicks, or a bad value for a cost such as latency."
)
_PROCESS = secrets.token_hex(4)  # processes in different containers often have the same id


class RelayError(PacelineError):
    """A server cannot be reached or started, or a call or a message breaks the relay's rules."""


class CallError(RelayError):
    """A call that has failed or is refused. `status` is the name of its gRPC status code."""

    def __init__(self, message: str, status: str = "UNKNOWN") -> None:
        super().__init__(message)
        self.status = status


def require_relay(purpose: str) -> None:
    require("grpc", "relay", purpose)


def process_tag() -> str:
    """A server's id begins with this, so that an agent can tell a server in its own process."""
    return f"{_PROCESS}{os.getpid():08x}"


def check_id(id_: object) -> None:
    if not (isinstance(id_, str) and 0 < len(id_) <= LONGEST_ID and id_.isprintable()):
        raise RelayError(
            f"id must be text of 1 to {LONGEST_ID} printable characters, not {reprlib.repr(id_)}."
        )


def check_metric_name(name: str) -> None:
    if not (0 < len(name) <= LONGEST_METRIC and name.isprintable()):
        raise RelayError(
            f"The names of metrics must be 1 to {LONGEST_METRIC} printable characters, not "
            f"{reprlib.repr(name)}."
        )


def check_reward(
    value: float, metrics: Mapping[str, float], guardrails: Iterable[str] = ()
) -> None:
    """Check a decision's reward and its metrics, which must include all the `guardrails`."""
    if not abs(value) <= LARGEST_NUMBER:  # NaN fails this too
        raise RelayError(f"reward must be finite and within ±{LARGEST_NUMBER:g}, not {value}.")
    if len(metrics) > MOST_METRICS:
        raise RelayError(f"A reward may have {MOST_METRICS} metrics, not {len(metrics):,}.")
    for name, amount in metrics.items():
        check_metric_name(name)
        if not abs(amount) <= LARGEST_NUMBER:
            raise RelayError(
                f"The metric {name!r} must be finite and within ±{LARGEST_NUMBER:g}, not {amount}."
            )
    for name in guardrails:
        if name not in metrics:
            raise RelayError(
                f"The reward lacks {name!r}. That metric is a guardrail, so every reward must give "
                "it, even where it is 0."
            )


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
