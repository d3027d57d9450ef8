"""The releases' part of a policy's status, which the page, the metrics and the command all show."""

from collections.abc import Iterator

import numpy as np

from paceline.data.decisions import RULE_VERSION, Side
from paceline.data.sources import Source
from paceline.relay.server.releases.evidence import Tally
from paceline.relay.server.releases.history import History
from paceline.relay.server.releases.judge import Judge
from paceline.relay.server.releases.outcomes import REWARD
from paceline.relay.server.releases.served_versions import ServedVersions
from paceline.relay.server.releases.trial import Trial
from paceline.runs.intervals import mean_interval
from paceline.wire import relay_pb2 as pb

_EVENTS_SHOWN = 10
_FEWEST_SHOWN = 30  # an interval needs this many outcomes of each side
_KINDS = ("promotions", "rollbacks", "withdrawals", "takeovers")


def describe(
    history: History, served: ServedVersions, judge: Judge, episodes: list[pb.SideStatus]
) -> pb.PolicyStatus:
    """`episodes` has the figures of each side's episodes."""
    fall, events = judge.rewards.fall, history.events[-_EVENTS_SHOWN:]
    return pb.PolicyStatus(
        released=history.released_version,
        sides=_sides(served, judge, episodes),
        history=[pb.ReleaseEvent(time=time, text=text) for time, text in events],
        paused=history.paused,
        held=history.held,
        reference="rule" if history.has_rule else "first release" if history.first else "",
        gain=_gain(judge.release),
        trial=_trial(judge.trial, [*judge.guardrails], history) if judge.trial else None,
        guardrails=_guardrails(judge),
        drift=[
            pb.FeatureDrift(
                feature=drift.feature,
                trained_low=drift.low,
                trained_high=drift.high,
                share_outside=drift.share_outside,
                median=drift.median,
            )
            for drift in judge.features.drifting
        ],
        reward_fall=pb.RewardFall(before=fall.before, now=fall.now) if fall else None,
        release_counts=dict.fromkeys(_KINDS, 0) | history.counts,
    )


def _sides(
    served: ServedVersions, judge: Judge, episodes: list[pb.SideStatus]
) -> Iterator[pb.SideStatus]:
    known, recent = {side.side: side for side in episodes}, judge.recent
    rule = served.reference.version if served.reference else RULE_VERSION
    shares = [*served.shares(), 0.0]
    if "latest" not in known:  # the latest version is the released one, so that plays its share
        shares[Side.RELEASED] += shares[Side.LATEST]
    for side, share in zip(Side, shares, strict=True):
        name = "first" if side is Side.RULE and served.reference else side.name.lower()
        status, played = known.get(name), recent["side"] == side
        if side is Side.RULE and share:
            status = pb.SideStatus(side=name, version=rule)
        elif side is Side.RECORDED and played.any():
            status = status or pb.SideStatus(side=name, version=Source.RECORDED.code)
        if not status:
            continue
        if side is Side.CANDIDATE and judge.trial:
            played &= recent["version"] >= judge.trial.first_version
        elif side is Side.RELEASED and served.frozen:
            played &= recent["version"] == status.version
        status.share = share
        if len(rewards := recent["reward"][played].astype(float)):
            status.decisions = len(rewards)
            status.reward.mean = status.reward_per_step = rewards.mean()
            if len(rewards) >= _FEWEST_SHOWN and np.ptp(rewards):
                status.reward.low, status.reward.high = mean_interval(rewards.tolist())
        yield status


def _trial(trial: Trial, guardrails: list[str], history: History) -> pb.TrialStatus:
    gains, *within = trial.passed
    wanted = [] if gains else ["a clear gain in reward"]
    if unproven := [name for name, passed in zip(guardrails, within, strict=True) if not passed]:
        wanted.append(f"proof that the rise in {' and '.join(unproven)} is small enough")
    if history.paused or history.held:
        wanted.append("unpause")
    return pb.TrialStatus(
        candidate=trial.candidate.version,
        against=history.released_version,
        gain=_gain(trial.against_release),
        progress=trial.progress,
        waits_for=", and for ".join(wanted),
    )


def _guardrails(judge: Judge) -> Iterator[pb.GuardrailStatus]:
    trial, traffic = judge.trial, judge.traffic
    for index, name in enumerate(judge.guardrails):
        column, is_cause = index + 1, bool(judge.limit.causes[index])
        within = trial and trial.passed[column]
        yield pb.GuardrailStatus(
            name=name,
            margin=judge.guardrails[name],
            reference_mean=traffic.control_mean[column] if traffic.control_plays[column] else None,
            traffic=_interval(traffic, column),
            candidate=_interval(trial.metrics, column) if trial else None,
            state="within" if within else "breached" if is_cause else "undecided",
            canary_shrunk=is_cause,
        )


def _gain(tally: Tally) -> pb.Gain | None:
    if not (interval := _interval(tally, REWARD)):
        return None
    count = int(tally.outcomes[REWARD])
    return pb.Gain(gain=interval, reference_mean=tally.control_mean[REWARD], count=count)


def _interval(tally: Tally, column: int) -> pb.Interval | None:
    plays = min(tally.plays[column], tally.control_plays[column])
    if not plays:
        return None
    interval = pb.Interval(mean=tally.difference[column])
    if plays >= _FEWEST_SHOWN:
        interval.low, interval.high = (end[column] for end in tally.interval())
    return interval
