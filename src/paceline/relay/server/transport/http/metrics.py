"""The server's Prometheus metrics."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from paceline.relay.server.transport.overview import REWARD_COUNTS
from paceline.relay.server.transport.service import Service
from paceline.wire import relay_pb2 as pb

Add = Callable[..., None]  # takes a metric's name, meaning and value, and then its labels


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
            for add_group in (
                _add_sides,
                _add_decisions,
                _add_releases,
                _add_guardrails,
                _add_drift,
            ):
                add_group(add, policy)
        return families.values()


def _add_sides(add: Add, policy: pb.PolicyStatus) -> None:
    for side in policy.sides:
        add_side = partial(add, side=side.side)
        # The version is a value and not a label, since each new label begins a new series.
        add_side("side_version", "The version that a side plays", side.version)
        add_side("side_share", "A side's share of the traffic", side.share)
        if side.HasField("mean_return"):
            add_side("mean_return", "Mean return of the last 100 episodes", side.mean_return)
        if side.decisions or side.HasField("reward_per_step"):
            mean = side.reward.mean if side.decisions else side.reward_per_step
            add_side("reward_per_step", "Mean of the last 10,000 rewards", mean)


def _add_decisions(add: Add, policy: pb.PolicyStatus) -> None:
    counts = policy.decisions
    add("decisions_total", "Decisions by id", counts.made)
    add("decisions_waiting", "Decisions that are not settled yet", counts.waiting)
    add("decisions_rewarded_total", "Decisions settled by a reward", counts.rewarded)
    add("decisions_defaulted_total", "Decisions settled by default_reward", counts.defaulted)
    add("decisions_conflicting_total", "Decisions left out for sharing an id", counts.conflicting)
    add("decisions_repeated_total", "Decisions that came again", counts.repeated)
    for reason, field in REWARD_COUNTS.items():
        count = getattr(counts, field)
        add(
            "faulty_rewards_total",
            "Rewards that were of no use, or incomplete",
            count,
            reason=reason,
        )


def _add_releases(add: Add, policy: pb.PolicyStatus) -> None:
    add("paused", "1 while paused, or held after a rollback", policy.paused or policy.held)
    add("trial_progress", "The trial's share of the evidence needed", policy.trial.progress)
    for event, count in policy.release_counts.items():
        add("release_events_total", "Changes of the release or the canary", count, event=event)
    if policy.HasField("gain"):
        _add_interval(add, "gain", "The release's gain over the rule", policy.gain.gain)


def _add_guardrails(add: Add, policy: pb.PolicyStatus) -> None:
    for guardrail in policy.guardrails:
        add_metric = partial(add, metric=guardrail.name)
        add_metric("guardrail_margin", "How far the metric's mean may rise", guardrail.margin)
        is_breached = guardrail.state == "breached" or guardrail.canary_shrunk
        add_metric(
            "guardrail_breached", "1 after a breach, while the canary is shrunk", is_breached
        )
        if guardrail.HasField("traffic"):
            _add_interval(add_metric, "guardrail_rise", "All traffic's rise", guardrail.traffic)


def _add_drift(add: Add, policy: pb.PolicyStatus) -> None:
    add("reward_fell", "1 while the release's reward is down", policy.HasField("reward_fall"))
    add("drifting_features", "Features that have left the trained range", len(policy.drift))
    for drift in policy.drift:
        meaning = "Share of recent traffic in which the feature is outside the trained range"
        add("drift", meaning, drift.share_outside, feature=drift.feature)


def _add_interval(add: Add, name: str, meaning: str, interval: pb.Interval) -> None:
    add(name, meaning, interval.mean)
    if interval.HasField("low"):
        add(f"{name}_low", f"{meaning}: the low end of its 95% interval", interval.low)
        add(f"{name}_high", f"{meaning}: the high end of its 95% interval", interval.high)
