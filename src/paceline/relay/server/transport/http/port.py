"""A port on which Uvicorn serves an application, in a thread of its own."""

import asyncio
import logging
import socket
import threading
import time
from pathlib import Path
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from paceline.relay.server.transport.access import MOST_CALLS, port_in_use
from paceline.wire.protocol import join_address

REQUEST_SECONDS = 10.0  # from a request's first byte to its last
# Longer than the minute for which proxies keep a connection, so that they are the ones to close it.
_IDLE_SECONDS = 75
_GRACE_SECONDS = 2

# Uvicorn warns of every malformed request, which would let any caller fill the program's log.
_logger = logging.getLogger("paceline.http")
_logger.setLevel(logging.ERROR)


class HttpPort:
    """The constructor binds the port, so that a port in use is found before the run writes
    anything. Requests are answered only after `start`."""

    def __init__(self, address: tuple[str, int], tls: tuple[Path, Path] | None) -> None:
        family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        try:
            self._socket = socket.create_server(address, family=family)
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
        serving = self._server.serve([self._socket])
        self._thread = threading.Thread(None, asyncio.run, "paceline-http", [serving], daemon=True)
        self._thread.start()

    def close(self) -> None:
        if self._thread:
            self._server.should_exit = True
            self._thread.join()
        self._socket.close()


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
