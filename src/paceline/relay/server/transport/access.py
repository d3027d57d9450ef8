"""Where a server listens, and who may call it: addresses, tokens and TLS."""

import hmac
import ipaddress
import re
import socket
import ssl
from pathlib import Path

from paceline.errors import FileError, OptionError
from paceline.relay.server.options import ListenOptions
from paceline.runtime.paths import user_path
from paceline.wire.protocol import (
    ADMIN_TOKEN_VARIABLE,
    TOKEN_VARIABLE,
    RelayError,
    authorization,
    join_address,
    split_address,
)

MOST_CALLS = 2048  # under way at once, on one port


class Access:
    """The checked addresses, tokens and TLS files that all of a server's ports share."""

    def __init__(self, options: ListenOptions, token: object, admin_token: object = None) -> None:
        # The `authorization` headers that agents and operators must send, or None without a token.
        self.header = authorization(token)
        self.admin_header = authorization(admin_token, ADMIN_TOKEN_VARIABLE)
        if self.header and self.header == self.admin_header:
            raise OptionError(
                "admin_token is the same as token, so every agent could promote and roll back. "
                "Make another."
            )
        self.address = _resolve(options.address)
        http, metrics = options.http_address, options.metrics_address
        self.http_address = _resolve(http) if http else None
        self.metrics_address = _resolve(metrics) if metrics else None
        # The names that HTTP answers to. It also answers to any IP address.
        own = [split_address(address)[0].lower() for address in (http, metrics) if address]
        self.host_names = {"localhost", *own, *_check_hosts(options.http_hosts)}
        self.tls = _check_tls(options.tls_cert, options.tls_key)
        for host, port in filter(None, (self.address, self.http_address, self.metrics_address)):
            if not ipaddress.ip_address(host).is_loopback:
                self._check_exposed(join_address(host, port), options)
        # The names of the protections in use. The run stores these names, but never the secrets.
        secrets = {"token": self.header, "admin_token": self.admin_header, "tls_cert": self.tls}
        self.protections = [name for name, value in secrets.items() if value]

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
    sent = header.encode() if isinstance(header, str) else header or b""
    return hmac.compare_digest(sent, expected.encode())


def port_in_use(address: str) -> RelayError:
    return RelayError(
        f"Cannot listen on {address}: the port is in use, or the address is not this machine's. "
        "Stop what uses it, or choose another; port 0 takes a free one."
    )


def _resolve(address: str) -> tuple[str, int]:
    """Resolve to one IP address, IPv4 if possible. Given a name with several addresses, gRPC
    would report success after binding any one of them."""
    host, port = split_address(address)
    try:
        entries = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise OptionError(f"There is no host {host!r} to listen on. Try 127.0.0.1.") from None
    return str(min(entries, key=lambda entry: entry[0] != socket.AF_INET)[4][0]), port


def _check_hosts(names: tuple[str, ...]) -> list[str]:
    for name in names:
        if not re.fullmatch(r"[\w.-]+", name, re.ASCII):
            raise OptionError(
                f"http_hosts has {name!r}, which is not a host name. Write each name in full, "
                "without scheme or port, such as decisions.example.com."
            )
    return [name.lower() for name in names]


def _check_tls(chain: Path | None, key: Path | None) -> tuple[Path, Path] | None:
    if chain is None and key is None:
        return None
    if chain is None or key is None:
        raise OptionError("TLS needs both tls_cert and tls_key.")
    chain, key = user_path(chain), user_path(key)
    for file in (chain, key):
        if file.exists() and not file.is_file():  # reading a pipe or a device may never end
            raise FileError(f"TLS needs PEM files, and {file} is a folder, pipe or device.")
    try:  # check them here, since gRPC reports a bad certificate or key as a failure to bind
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(chain, key, password="")
    except OSError as error:
        raise FileError(
            f"Cannot use {chain} and {key} for TLS: {error.strerror}. They must be a PEM "
            "certificate and its own key, without a password."
        ) from None
    return chain, key
