"""The applications behind a server's HTTP ports."""

from collections.abc import Mapping
from contextlib import ExitStack, closing
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.exposition import choose_encoder

from paceline.relay.server.transport.access import Access
from paceline.relay.server.transport.http.guard import Guard, no_refusals
from paceline.relay.server.transport.http.metrics import ServerMetrics
from paceline.relay.server.transport.http.port import HttpPort
from paceline.relay.server.transport.http.routes import make_app
from paceline.relay.server.transport.service import Service


class HttpPorts:
    """The ports of `http_address` and `metrics_address`, as far as they are asked for. They are
    bound at once, and closed by `resources`."""

    def __init__(self, access: Access, resources: ExitStack) -> None:
        self._access = access
        self.http, self.metrics = (
            resources.enter_context(closing(HttpPort(address, access.tls))) if address else None
            for address in (access.http_address, access.metrics_address)
        )
        self.addresses = [port.address if port else None for port in (self.http, self.metrics)]
        # The lines that the server adds to the first line of its log.
        self.headline = f"\nMetrics at {self.metrics.address}" if self.metrics else ""
        if self.http:
            scheme = "https" if access.tls else "http"
            self.headline += f"\nStatus page and HTTP routes at {scheme}://{self.http.address}/"

    def start(self, service: Service, grpc_refusals: Mapping[str, int]) -> None:
        refusals, registry = no_refusals(), CollectorRegistry()
        registry.register(ServerMetrics(service, grpc_refusals, refusals))
        ProcessCollector(registry=registry)

        def metrics(request: Request) -> Response:
            """Prometheus metrics."""
            encode, media_type = choose_encoder(request.headers.get("accept", ""))
            return Response(encode(registry), media_type=media_type)

        if self.metrics:
            app = FastAPI(openapi_url=None)
            app.add_api_route("/{any_path:path}", metrics)
            self.metrics.start(Guard(app, self._access, self.metrics.address, refusals))
        if self.http:
            app = make_app(service, has_token=bool(self._access.header))
            text: Any = {200: {"content": {"text/plain": {}}}}
            app.add_api_route("/metrics", metrics, responses=text, response_class=Response)
            self.http.start(Guard(app, self._access, self.http.address, refusals))
