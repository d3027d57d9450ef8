"""The HTTP port that serves Prometheus metrics, behind the server's token and TLS."""

import socket
import ssl
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from socketserver import TCPServer, ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer
from wsgiref.types import StartResponse, WSGIEnvironment

from prometheus_client import CollectorRegistry, ProcessCollector, make_wsgi_app
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from paceline.relay.server.transport.access import Access, port_in_use
from paceline.relay.server.transport.service import Service
from paceline.wire.protocol import join_address

# Each metric's type, name and help text, and the attribute that holds its value.
_POLICY_METRICS = (
    (Counter, "steps_received", "Steps taken in", "received"),
    (Counter, "steps_learned", "Steps handed to the learner", "learned"),
    (Gauge, "queue_steps", "Steps waiting for the learner", "queued"),
    (Gauge, "policy_version", "The learner's version", "latest"),
    (Gauge, "released_version", "The released version", "released"),
    (Gauge, "policy_lag", "Mean age of the latest batch, in versions", "lag"),
    (Gauge, "update_age_seconds", "Time since the latest update", "seconds_since_update"),
)
_ACTING_METRICS = (
    ("steps_acted", "Actions chosen on the server", "steps"),
    ("acting_batches", "Network passes that chose actions on the server", "batches"),
)
_SIDE_METRICS = (
    # The version is a value and not a label, since each new label would begin a new series.
    ("side_version", "The version that a side plays", "version"),
    ("mean_return", "Mean return of about the last 100 episodes", "mean_return"),
    ("reward_per_step", "Mean reward of about the last 10,000 steps", "reward_per_step"),
)


class _Handler(WSGIRequestHandler):
    timeout = 10.0  # seconds of silence, or each dead connection would keep a thread for ever

    def log_message(self, *_: Any) -> None:
        pass


class MetricsPort(ThreadingMixIn, WSGIServer, Collector):
    """Serves the metrics, which it reads only when they are asked for.

    prometheus_client's server will not do: it does the TLS handshake in the thread that accepts
    connections, so one silent connection stops all others.
    """

    daemon_threads = True

    def __init__(self, access: Access, address: tuple[str, int]) -> None:
        self._access, self._registry = access, CollectorRegistry()
        self.address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        try:
            super().__init__(address, _Handler)
        except OSError:
            raise port_in_use(join_address(*address)) from None
        if access.tls:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            context.load_cert_chain(*access.tls)
            self.socket = context.wrap_socket(self.socket, True, do_handshake_on_connect=False)
        self.address = join_address(address[0], self.server_port)
        self.set_app(self._page)
        threading.Thread(None, self.serve_forever, "paceline-metrics", (0.1,), daemon=True).start()

    def start(self, service: Service, refusals: Mapping[str, int]) -> None:
        self._service, self._refusals = service, refusals
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def close(self) -> None:
        self.shutdown()
        self.server_close()

    def server_bind(self) -> None:
        """Bind without HTTPServer's look-up of the host's name, which can take 35 s on macOS."""
        TCPServer.server_bind(self)
        self.server_name, self.server_port = self.socket.getsockname()[:2]
        self.setup_environ()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # a dead connection deserves no traceback
            super().handle_error(request, client_address)

    def collect(self) -> Iterator[Metric]:
        status = self._service.collector.status()
        yield Gauge("paceline_agents", "Clients that called in the last 5 s", status.agents)
        yield Gauge("paceline_training", "1 while the run goes on", status.state == "training")
        policies, acting = status.policies, self._service.inference
        for kind, name, meaning, attribute in _POLICY_METRICS:
            rows = [(policy.policy, getattr(policy, attribute)) for policy in policies]
            yield _family(kind, name, meaning, ["policy"], rows)
        for name, meaning, attribute in _ACTING_METRICS:
            rows = [(policy, getattr(server, attribute)) for policy, server in acting.items()]
            yield _family(Counter, name, meaning, ["policy"], rows)
        for name, meaning, attribute in _SIDE_METRICS:
            sides = [
                (policy.policy, side.side, getattr(side, attribute))
                for policy in policies
                for side in policy.sides
                if attribute == "version" or side.HasField(attribute)
            ]
            yield _family(Gauge, name, meaning, ["policy", "side"], sides)
        drops = [(policy.policy, *entry) for policy in policies for entry in policy.dropped.items()]
        yield _family(Counter, "steps_dropped", "Steps never learned", ["policy", "reason"], drops)
        rows = [(policy.policy, policy.dropped["expired"]) for policy in policies]
        yield _family(Counter, "rewards_expired", "Rewards that never came", ["policy"], rows)
        yield _family(Counter, "refusals", "Calls refused", ["code"], self._refusals.items())

    def _page(self, environ: WSGIEnvironment, respond: StartResponse) -> Any:
        if self._access.admits(environ.get("HTTP_AUTHORIZATION")):
            return make_wsgi_app(self._registry)(environ, respond)
        respond("401 Unauthorized", [("WWW-Authenticate", "Bearer")])
        return []


def _family(
    kind: type[Counter | Gauge], name: str, meaning: str, labels: list[str], rows: Iterable[Any]
) -> Metric:
    """A metric with one sample for each row. A row holds the labels' values, then the number."""
    family = kind(f"paceline_{name}", meaning, labels=labels)
    for *label_values, number in rows:
        family.add_metric(label_values, number)
    return family
