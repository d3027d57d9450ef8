"""The HTTP port that serves Prometheus metrics, behind the server's token and TLS."""

import socket
import ssl
import sys
import threading
from collections.abc import Iterable, Mapping
from functools import partial
from socketserver import ThreadingTCPServer
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from paceline.relay.server.transport.access import Access, port_in_use
from paceline.relay.server.transport.service import Service
from paceline.wire.protocol import join_address


class _Handler(MetricsHandler):
    server: "MetricsPort"
    timeout = 10.0  # in seconds; without it, each dead connection would hold a thread for ever

    def do_GET(self) -> None:  # noqa: N802 - http.server chooses the name
        if self.server.access.admits(self.headers["Authorization"]):
            super().do_GET()
        else:
            self.send_response(401)
            self.send_header("WWW-Authenticate", "Bearer")
            self.end_headers()


class MetricsPort(ThreadingTCPServer, Collector):
    """Serves the metrics, which it reads only when they are asked for.

    prometheus_client's server is not used: it does the TLS handshake in the thread that accepts
    connections, so one silent connection blocks all others. HTTPServer is not used either, as it
    looks up the host's name, which can take 35 s on macOS.
    """

    daemon_threads = allow_reuse_address = True

    def __init__(self, access: Access, address: tuple[str, int]) -> None:
        self.access, self._registry = access, CollectorRegistry()
        self.address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        try:
            super().__init__(address, _Handler.factory(self._registry))
        except OSError:
            raise port_in_use(join_address(*address)) from None
        if access.tls:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            context.load_cert_chain(*access.tls)
            self.socket = context.wrap_socket(self.socket, True, do_handshake_on_connect=False)
        self.address = join_address(address[0], self.server_address[1])
        threading.Thread(None, self.serve_forever, "paceline-metrics", (0.1,), daemon=True).start()

    def start(self, service: Service, refusals: Mapping[str, int]) -> None:
        self._service, self._refusals = service, refusals
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def close(self) -> None:
        self.shutdown()
        self.server_close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # a dead connection deserves no traceback
            super().handle_error(request, client_address)

    def collect(self) -> Iterable[Metric]:
        families: dict[str, CounterMetricFamily | GaugeMetricFamily] = {}

        def add_sample(name: str, meaning: str, value: float, **labels: str) -> None:
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            families.setdefault(name, kind(f"paceline_{name}", meaning, labels=list(labels)))
            families[name].add_metric(list(labels.values()), value)

        status = self._service.collector.status()
        add_sample("agents", "Clients that called in the last 5 s", status.agents)
        add_sample("training", "1 while the run goes on", status.state == "training")
        for code, count in self._refusals.items():
            add_sample("refusals_total", "Calls refused", count, code=code)
        for policy in status.policies:
            add = partial(add_sample, policy=policy.policy)
            add("steps_received_total", "Steps taken in", policy.received)
            add("steps_learned_total", "Steps handed to the learner", policy.learned)
            add("queue_steps", "Steps waiting for the learner", policy.queued)
            add("policy_version", "The learner's version", policy.latest)
            add("released_version", "The released version", policy.released)
            add("policy_lag", "Mean age of the latest batch, in versions", policy.lag)
            add("update_age_seconds", "Time since the latest update", policy.seconds_since_update)
            add("rewards_expired_total", "Rewards that never came", policy.dropped["expired"])
            for reason, count in policy.dropped.items():
                add("steps_dropped_total", "Steps never learned", count, reason=reason)
            acting = self._service.inference[policy.policy]
            add("steps_acted_total", "Actions chosen on the server", acting.steps)
            add("acting_batches_total", "Network passes that chose those actions", acting.batches)
            for side in policy.sides:
                add = partial(add_sample, policy=policy.policy, side=side.side)
                # The version is a value and not a label, since each new label begins a new series.
                add("side_version", "The version that a side plays", side.version)
                if side.HasField("mean_return"):
                    add("mean_return", "Mean return of the last 100 episodes", side.mean_return)
                if side.HasField("reward_per_step"):
                    add("reward_per_step", "Mean of the last 10,000 rewards", side.reward_per_step)
        return families.values()
