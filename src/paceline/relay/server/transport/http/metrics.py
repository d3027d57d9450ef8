"""The server's Prometheus metrics."""

from collections.abc import Iterable, Mapping
from functools import partial

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from paceline.relay.server.transport.service import Service


class ServerMetrics(Collector):
    """Reads the metrics only when they are asked for."""

    def __init__(
        self, service: Service, refusals: Mapping[str, int], http_refusals: Mapping[int, int]
    ) -> None:
        self._service, self._refusals, self._http_refusals = service, refusals, http_refusals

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
        for number, count in list(self._http_refusals.items()):
            add_sample("http_refusals_total", "HTTP requests refused", count, status=str(number))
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
