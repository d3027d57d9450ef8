"""An HTTP port behind the server's token and TLS."""

import socket
import ssl
import sys
import threading
from socketserver import TCPServer, ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer
from wsgiref.types import WSGIApplication

from paceline.relay.server.transport.grpc_port import Access, port_in_use
from paceline.wire.protocol import join_address


class _Handler(WSGIRequestHandler):
    timeout = 10.0  # seconds of silence, or each dead connection would keep a thread for ever

    def log_message(self, *_: Any) -> None:
        pass


class HttpPort(ThreadingMixIn, WSGIServer):
    """Serves one page. prometheus_client's own server shakes hands for TLS in the thread that
    accepts, where one silent connection stops all others."""

    daemon_threads = True

    def __init__(self, access: Access, address: tuple[str, int], page: WSGIApplication) -> None:
        self._access, self._page, (host, _) = access, page, address
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__(address, _Handler)
        except OSError:
            raise port_in_use(join_address(*address)) from None
        if access.tls:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            context.load_cert_chain(*access.tls)
            self.socket = context.wrap_socket(self.socket, True, do_handshake_on_connect=False)
        self.address = join_address(host, self.server_port)
        self.set_app(self._guarded)
        threading.Thread(None, self.serve_forever, "paceline-metrics", (0.1,), daemon=True).start()

    def server_bind(self) -> None:
        """As HTTPServer's, without its look-up of the host's name, which can take 35 s on macOS."""
        TCPServer.server_bind(self)
        self.server_name, self.server_port = self.socket.getsockname()[:2]
        self.setup_environ()

    def close(self) -> None:
        self.shutdown()
        self.server_close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # a peer's silence is no fault of ours
            super().handle_error(request, client_address)

    def _guarded(self, environ: dict[str, Any], respond: Any) -> Any:
        if self._access.admits(environ.get("HTTP_AUTHORIZATION")):
            return self._page(environ, respond)
        respond("401 Unauthorized", [("WWW-Authenticate", "Bearer")])
        return []
