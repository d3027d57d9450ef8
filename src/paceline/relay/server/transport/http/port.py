"""A port on which Uvicorn serves an application, in a thread of its own."""

import asyncio
import logging
import math
import selectors
import socket
import threading
import time
from pathlib import Path
from typing import Any
from weakref import WeakSet

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from paceline.relay.server.transport.access import MOST_CALLS, port_in_use
from paceline.wire.protocol import join_address

REQUEST_SECONDS = 10.0  # from a request's first byte to its last
# Longer than the minute for which proxies keep a connection, so that they are the ones to close it.
_IDLE_SECONDS = 75
_GRACE_SECONDS = 2
# Where `select` is the only selector, as on Windows, more than 512 sockets would end the loop.
_MOST_CONNECTIONS = 500 if selectors.DefaultSelector.__name__ == "SelectSelector" else math.inf

# Uvicorn warns of every malformed request, which would let any caller fill the program's log.
_logger = logging.getLogger("paceline.http")
_logger.setLevel(logging.ERROR)


class HttpPort:
    """The constructor binds the port, so that a port in use is found before the run writes
    anything. Requests are answered only after `start`."""

    def __init__(self, address: tuple[str, int], tls: tuple[Path, Path] | None) -> None:
        family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        try:
            self._socket = _Listener(socket.create_server(address, family=family))
        except OSError:
            raise port_in_use(join_address(*address)) from None
        # Connections inherit this. Without it, a reply's body waits 40 ms behind its headers.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.address = join_address(address[0], self._socket.getsockname()[1])
        self._tls = tls
        self._thread: threading.Thread | None = None

    def start(self, app: ASGIApp) -> None:
        chain, key = map(str, self._tls) if self._tls else (None, None)
        config = uvicorn.Config(
            app,
            http=_Connection,
            ws="none",
            lifespan="off",
            log_config=None,  # logging belongs to the program, which may run a Uvicorn of its own
            proxy_headers=False,
            server_header=False,
            limit_concurrency=MOST_CALLS,
            timeout_keep_alive=_IDLE_SECONDS,
            timeout_graceful_shutdown=_GRACE_SECONDS,
            ssl_certfile=chain,
            ssl_keyfile=key,
        )
        config.load()  # here, so that the caller gets any error
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._serve, name="paceline-http", daemon=True)
        self._thread.start()

    def close(self) -> None:
        if self._thread:
            self._server.should_exit = True
            self._thread.join()
        self._socket.close()

    def _serve(self) -> None:
        # Windows's default loop closes the port for good if a client leaves while it is accepted.
        with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
            runner.run(self._server.serve([self._socket]))


class _Listener(socket.socket):
    """Hangs up on connections beyond the limit. Uvicorn's own limit would keep them open."""

    def __init__(self, bound: socket.socket) -> None:
        super().__init__(bound.family, fileno=bound.detach())
        self._accepted = WeakSet[socket.socket]()

    def accept(self) -> tuple[socket.socket, Any]:
        connection, peer = super().accept()
        if len(self._accepted) >= _MOST_CONNECTIONS:
            self._accepted = WeakSet(other for other in self._accepted if other.fileno() != -1)
        if len(self._accepted) >= _MOST_CONNECTIONS:
            connection.close()
            raise ConnectionAbortedError  # asyncio then waits for the next
        self._accepted.add(connection)
        return connection, peer


class _Connection(H11Protocol):
    """Drops a client that sends or reads too slowly. Uvicorn alone would wait for it for ever."""

    def connection_made(self, transport: Any) -> None:
        self.logger, self.access_log = _logger, False
        super().connection_made(transport)
        self._drop_at = time.monotonic() + REQUEST_SECONDS
        self._check_deadline()

    def data_received(self, data: bytes) -> None:
        self._drop_at = min(self._drop_at, time.monotonic() + REQUEST_SECONDS)
        super().data_received(data)

    def on_response_complete(self) -> None:
        self._drop_at = time.monotonic() + _IDLE_SECONDS
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def shutdown(self) -> None:
        super().shutdown()
        if self.transport.is_closing():  # TLS would wait for an idle client to say goodbye
            self.transport.abort()

    def _check_deadline(self) -> None:
        """One timer that repeats costs less than a timer for every request."""
        self._timer = self.loop.call_later(REQUEST_SECONDS / 10, self._check_deadline)
        request = self.cycle
        is_our_turn = request and not (
            request.more_body or request.response_complete or self.flow.write_paused
        )
        if time.monotonic() > self._drop_at and not is_our_turn:
            self.transport.abort()
