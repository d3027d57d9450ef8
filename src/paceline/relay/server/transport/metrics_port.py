"""A server's metrics, for Prometheus."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, ProcessCollector, make_wsgi_app
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from paceline.relay.server.transport.grpc_port import Access
from paceline.relay.server.transport.http_port import HttpPort
from paceline.relay.server.transport.service import Service


class MetricsPage(Collector):
    """An HTTP page behind the server's token and TLS. Metrics are read only when asked for."""

    def __init__(self, access: Access, address: tuple[str, int]) -> None:
        self._registry = CollectorRegistry()
        self._port = HttpPort(access, address, make_wsgi_app(self._registry))
        self.address = self._port.address

    def start(self, service: Service) -> None:
        self._service = service
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def close(self) -> None:
        self._port.close()

    def collect(self) -> Iterator[Metric]:
        service, status = self._service, self._service.collector.status()
        count, level = CounterMetricFamily, GaugeMetricFamily
        yield level("paceline_agents", "Clients that called in the last 5 s", status.agents)
        yield level("paceline_training", "1 while the run goes on", status.state == "training")

        policies = {own.policy: own for own in status.policies}
        acting = service.inference
        for kind, name, meaning, sources, attribute in (
            (count, "steps_received", "Steps taken in", policies, "received"),
            (count, "steps_learned", "Steps handed to the learner", policies, "learned"),
            (level, "queue_steps", "Steps waiting for the learner", policies, "queued"),
            (level, "policy_version", "The learner's version", policies, "latest"),
            (level, "released_version", "The released version", policies, "released"),
            (level, "policy_lag", "Mean age of the latest batch, in versions", policies, "lag"),
            (level, "update_age_seconds", "Since the latest", policies, "seconds_since_update"),
            (count, "steps_acted", "Actions chosen on the server", acting, "steps"),
            (count, "acting_batches", "Network passes that chose them", acting, "batches"),
        ):
            family = kind(f"paceline_{name}", meaning, labels=["policy"])
            for policy, source in sources.items():
                family.add_metric([policy], getattr(source, attribute))
            yield family

        # The version is a value and not a label, since each new label would begin a new series.
        versions = level("paceline_side_version", "That a side plays", labels=["policy", "side"])
        for policy, own in policies.items():
            for side in own.sides:
                versions.add_metric([policy, side.side], side.version)
        yield versions
        for name, meaning in (
            ("mean_return", "Of about the last 100 episodes"),
            ("reward_per_step", "Of about the last 10,000 steps"),
        ):
            family = level(f"paceline_{name}", meaning, labels=["policy", "side"])
            for policy, own in policies.items():
                for side in (side for side in own.sides if side.HasField(name)):
                    family.add_metric([policy, side.side], getattr(side, name))
            yield family

        drops = count("paceline_steps_dropped", "Steps never learned", labels=["policy", "reason"])
        expired = count("paceline_rewards_expired", "Rewards that never came", labels=["policy"])
        for policy, own in policies.items():
            expired.add_metric([policy], own.dropped["expired"])
            for reason, steps in own.dropped.items():
                drops.add_metric([policy, reason], steps)
        yield from (drops, expired)
        refusals = count("paceline_refusals", "Calls answered with an error", labels=["code"])
        for code, calls in service.refusals.items():
            refusals.add_metric([code], calls)
        yield refusals
