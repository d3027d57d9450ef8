"""The commands that call a running server: `status`, `promote` and `rollback`."""

import os
from functools import partial
from typing import TYPE_CHECKING, Any

from paceline.cli.flags import Commands, add_command
from paceline.wire.protocol import ADMIN_TOKEN_VARIABLE, TOKEN_VARIABLE, require_relay

if TYPE_CHECKING:
    from paceline.wire.relay_pb2 import PolicyStatus


def add_commands(commands: Commands) -> None:
    for name, function, summary in (
        ("status", _status, "Show how a running server is doing."),
        ("promote", partial(_release, "Promote"), "Release a running server's candidate."),
        ("rollback", partial(_release, "Rollback"), "Restore a running server's previous release."),
    ):
        parser = add_command(commands, f"{name} ADDRESS", function, summary)
        parser.add_argument("address", metavar="ADDRESS", help="the server's HOST:PORT")
        parser.add_argument("--admin-token", help=f"the server's; or {ADMIN_TOKEN_VARIABLE}")
        if name == "status":
            parser.add_argument("--token", help=f"the agents' will do too; or {TOKEN_VARIABLE}")
        else:
            parser.add_argument("--policy", help="which one, if the server has several")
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
        print("\n".join(_describe(policy)))


def _release(
    method: str, address: str, admin_token: str | None = None, policy: str = "", **security: Any
) -> None:
    require_relay(f"paceline {method.lower()}")
    from paceline.relay.client.connection import Connection
    from paceline.wire import relay_pb2 as pb

    server = Connection(address, _admin_token(admin_token), **security)
    reply = server.call_and_close(method, pb.ReleaseRequest(policy=policy), pb.ReleaseReply)
    if reply.after == reply.before:
        print(f"Version {reply.after} stays released: there is no newer one.")
    else:
        print(f"Version {reply.after} is released, in place of version {reply.before}.")


def _admin_token(flag: str | None) -> str | None:
    return flag or os.environ.get(ADMIN_TOKEN_VARIABLE) or None


def _describe(policy: "PolicyStatus") -> list[str]:
    drops = ", ".join(f"{n:,} {reason}" for reason, n in sorted(policy.dropped.items()) if n)
    lines = [
        f"\nPolicy {policy.policy}: released version {policy.released}, latest {policy.latest}, "
        f"canary {policy.canary:g}",
        f"Steps: {policy.received:,} received, {policy.learned:,} learned, "
        f"{policy.queued:,} queued; dropped: {drops or 'none'}",
        f"Last update: {policy.seconds_since_update:,.0f} s ago, at a lag of {policy.lag:.1f}",
        f"\n{'Side':10}{'Version':>8}{'Return':>12}{'Reward a step':>15}",
    ]
    for side in policy.sides:
        mean_return, reward = (
            f"{getattr(side, name):.5g}" if side.HasField(name) else "-"
            for name in ("mean_return", "reward_per_step")
        )
        version = side.version if side.side != "recorded" else "-"
        lines.append(f"{side.side:10}{version:>8}{mean_return:>12}{reward:>15}")
    return [*lines, "", *(f"{event.time} {event.text}" for event in policy.history)]
