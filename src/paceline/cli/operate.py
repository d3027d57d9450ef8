"""The commands that call a server: `status`, `promote`, `rollback`, `pause` and `unpause`."""

import os
from functools import partial
from typing import TYPE_CHECKING, Any

from paceline.cli.flags import Commands, add_command
from paceline.errors import OptionError
from paceline.wire.protocol import ADMIN_TOKEN_VARIABLE, TOKEN_VARIABLE, require_relay

if TYPE_CHECKING:
    from paceline.wire.relay_pb2 import PolicyStatus


def add_commands(commands: Commands) -> None:
    for name, function, summary in (
        ("status", _status, "Show how a running server is doing."),
        ("promote", partial(_release, "Promote"), "Release a running server's candidate."),
        ("rollback", partial(_release, "Rollback"), "Restore a running server's previous release."),
        ("pause", partial(_release, "Pause"), "Give all of a server's traffic to its release."),
        ("unpause", partial(_release, "Unpause"), "Let a server try and promote versions again."),
    ):
        parser = add_command(commands, f"{name} ADDRESS", function, summary)
        parser.add_argument("address", metavar="ADDRESS", help="the server's HOST:PORT")
        parser.add_argument("--admin-token", help=f"the server's; or {ADMIN_TOKEN_VARIABLE}")
        if name == "status":
            parser.add_argument("--token", help=f"the agents' will do too; or {TOKEN_VARIABLE}")
        else:
            parser.add_argument("--policy", help="which one, if the server has several")
        if name == "promote":
            parser.add_argument("--version", type=int, help="one that `paceline status` lists")
        parser.add_argument(
            "--tls",
            nargs="?",
            const=True,
            default=False,
            metavar="FILE",
            help="use TLS, and trust this PEM file, or else the public authorities",
        )
        parser.add_argument(
            "--allow-no-tls",
            action="store_true",
            help="call beyond loopback without TLS, on a network that you trust",
        )


def _status(
    address: str, token: str | None = None, admin_token: str | None = None, **security: Any
) -> None:
    require_relay("paceline status")
    from paceline.relay.client.connection import Connection
    from paceline.wire import relay_pb2 as pb

    server = Connection(address, token or _admin_token(admin_token), **security)
    status = server.call_and_close("Status", pb.StatusRequest(), pb.StatusReply)
    print(f"{address}: {status.state}. Agents: {status.agents:,}")
    for policy in status.policies:
        if len(status.policies) > 1:
            print(f"\n== Policy {policy.policy} ==")
        print("\n".join(_describe(policy)))


def _release(
    method: str,
    address: str,
    admin_token: str | None = None,
    policy: str = "",
    version: int | None = None,
    **security: Any,
) -> None:
    require_relay(f"paceline {method.lower()}")
    from paceline.relay.client.connection import Connection
    from paceline.wire import relay_pb2 as pb

    if version is not None and abs(version) >= 2**63:
        raise OptionError(f"There is no version {version}.")
    server = Connection(address, _admin_token(admin_token), **security)
    request = pb.ReleaseRequest(policy=policy, version=version)
    reply = server.call_and_close(method, request, pb.ReleaseReply)
    before, after = (f"version {v}" if v >= 0 else "the rule" for v in (reply.before, reply.after))
    if method == "Pause":
        print(f"Paused: {after} has all the traffic, until `paceline unpause`.")
    elif method == "Unpause":
        print(f"Unpaused: new versions may be tried against {after}.")
    elif after != before:
        print(f"{after.capitalize()} is released, in place of {before}.")
    else:
        reason = ": there is no newer one" if version is None else ""
        print(f"{after.capitalize()} stays released{reason}.")


def _admin_token(flag: str | None) -> str | None:
    return flag or os.environ.get(ADMIN_TOKEN_VARIABLE) or None


def _describe(policy: "PolicyStatus") -> list[str]:
    from paceline.relay.server.transport import overview

    lines = ["", overview.answer(policy), *overview.warnings(policy)]
    for section in (overview.trial(policy), *overview.details(policy)):
        lines += ["", section.title, *(f"  {sentence}" for sentence in section.sentences)]
        if section.rows:
            header, rows = overview.tabulated(section.rows)
            widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
            lines += ["  " + "   ".join(map(str.ljust, row, widths)) for row in (header, *rows)]
    return [line.rstrip() for line in lines]
