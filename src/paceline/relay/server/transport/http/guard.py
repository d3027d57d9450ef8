"""What every HTTP request must pass before its body is read: host name, origin and token."""

import base64
import ipaddress
import re
from collections import Counter
from functools import lru_cache

from starlette.datastructures import QueryParams
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from paceline.relay.server.transport.access import Access
from paceline.wire.protocol import ADMIN_TOKEN_VARIABLE, split_address

DECISIONS_PATH = "/v1/decisions/"
_STATUSES = (400, 401, 403, 404, 405, 409, 413, 415, 421, 422, 429, 500, 503)
_HOST = re.compile(rb"(?:\[([0-9a-f:.]+)\]|([\w.-]+?)\.?)(?::\d*)?")
# A browser may not frame, embed, cache or reinterpret a reply, and runs no script in it.
_BROWSER_HEADERS = [
    (
        b"content-security-policy",
        b"default-src 'none'; style-src 'unsafe-inline'; form-action 'self'; "
        b"base-uri 'none'; frame-ancestors 'none'",
    ),
    (b"cross-origin-opener-policy", b"same-origin"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"x-content-type-options", b"nosniff"),
    (b"cache-control", b"no-store"),
]

Headers = dict[bytes, bytes]


class RefusalError(Exception):
    """A request that is answered with an error's status, and with `{"detail": reason}`."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status

    def response(self) -> JSONResponse:
        response = JSONResponse({"detail": str(self)}, self.status)
        if self.status == 401:
            for scheme in ("Basic", "Bearer"):
                response.headers.append("WWW-Authenticate", f'{scheme} realm="Paceline"')
        return response


def no_refusals() -> Counter[int]:
    """Counts by status. They begin at 0, as Prometheus sees no rise in a series that is new."""
    return Counter(dict.fromkeys(_STATUSES, 0))


class Guard:
    """ASGI middleware for the port at `address`. It counts error replies in `refusals`."""

    def __init__(self, app: ASGIApp, access: Access, address: str, refusals: Counter[int]) -> None:
        self._app, self._access, self._refusals = app, access, refusals
        self._is_exposed = not ipaddress.ip_address(split_address(address)[0]).is_loopback
        self._is_own_name = lru_cache(16)(self._names_this_server)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def finish(message: Message) -> None:
            if message["type"] == "http.response.start":
                if message["status"] >= 400:
                    self._refusals[message["status"]] += 1
                if scope["method"] != "POST":  # a browser's POST never gets past the checks
                    message["headers"] = [*message["headers"], *_BROWSER_HEADERS]
            await send(message)

        app, headers = self._app, dict(scope["headers"])
        try:
            self._check_host(headers)
            _check_site(scope, headers)
            self._check_token(scope, _as_bearer(headers.get(b"authorization", b"")))
        except RefusalError as refusal:
            app = refusal.response()
        await app(scope, receive, finish)

    def _check_host(self, headers: Headers) -> None:
        """A hostile site can point its own name at this server's address, which is called DNS
        rebinding. The browser then takes the server for a part of that site."""
        if self._is_own_name(headers.get(b"host", b"localhost")):  # browsers always send a name
            return
        # Beyond loopback, callers use names that we cannot know. Such a site has neither our
        # certificate nor a token, and a browser never sends a Bearer token by itself.
        access, header = self._access, headers.get(b"authorization")
        has_token = access.admits_operator(header) or (access.header and access.admits(header))
        if not (self._is_exposed and (access.tls or has_token)):
            raise RefusalError(
                421,
                "The header Host names another server. Call this one by its IP address, or start "
                "it with that name in http_hosts.",
            )

    def _names_this_server(self, host: bytes) -> bool:
        if not (match := _HOST.fullmatch(host.lower())):
            return False
        name = (match[1] or match[2]).decode()
        try:
            ipaddress.ip_address(name)  # an address cannot be pointed elsewhere
        except ValueError:
            return name in self._access.host_names
        return True

    def _check_token(self, scope: Scope, header: bytes) -> None:
        access, path = self._access, scope["path"]
        is_search = path == "/" and "id" in QueryParams(scope["query_string"])
        if is_search or path.startswith(DECISIONS_PATH):  # these show what users have sent
            if access.admits_operator(header) or not (access.header or access.admin_header):
                return
            reason = "Looking up a decision takes the admin token"
            if access.admin_header is None:
                raise RefusalError(
                    403,
                    f"{reason}, and the server was started without one ({ADMIN_TOKEN_VARIABLE}).",
                )
            is_agent = access.header and access.admits(header)
            # Only a 401 makes a browser ask for another token.
            status = 403 if is_agent and not is_search else 401
            raise RefusalError(status, f"{reason}, which is not the agents' token.")
        only_reads = scope["method"] != "POST"
        if not (access.admits(header) or (only_reads and access.admits_operator(header))):
            raise RefusalError(
                401,
                "The token is missing or wrong. Send the header 'Authorization: Bearer TOKEN'. In "
                "a browser, give the token as the password.",
            )


def _check_site(scope: Scope, headers: Headers) -> None:
    """Refuse what a page of another site makes a browser send. A token is no defence here: the
    browser adds the operator's by itself, once it has been typed in."""
    origin, site = headers.get(b"origin"), headers.get(b"sec-fetch-site", b"none")
    is_foreign = origin is not None and origin.partition(b"://")[2] != headers.get(b"host")
    if site not in (b"none", b"same-origin"):
        # A link to the status page is harmless, since the site that has it cannot read the page.
        is_link = headers.get(b"sec-fetch-dest") == b"document" and scope["path"] == "/"
        is_foreign = is_foreign or not is_link
    if is_foreign:
        raise RefusalError(403, "Pages of other sites may not call this server (header Origin).")
    # Browsers that send neither header still ask before they send this type to another site.
    media_type = headers.get(b"content-type", b"").partition(b";")[0].strip().lower()
    if scope["method"] == "POST" and media_type != b"application/json":
        raise RefusalError(415, "Send JSON, with the header 'Content-Type: application/json'.")


def _as_bearer(header: bytes) -> bytes:
    """The header `Authorization` as gRPC has it. In HTTP Basic the token is the password, or
    without a password the user's name."""
    scheme, _, credentials = header.partition(b" ")
    if scheme.lower() != b"basic":
        return b"Bearer " + credentials if scheme.lower() == b"bearer" else b""
    try:
        user, _, password = base64.b64decode(credentials).partition(b":")
    except ValueError:
        return b""
    return b"Bearer " + (password or user)
