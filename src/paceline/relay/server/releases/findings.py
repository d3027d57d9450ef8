"""The sentences that tell the operator what was found, in the log and among the events."""

from paceline.data.decisions import RULE_VERSION
from paceline.relay.server.releases.drift import Drift, Fall
from paceline.relay.server.releases.judge import Judge
from paceline.relay.server.releases.outcomes import REWARD, Doubles
from paceline.relay.server.releases.trial import Trial, Verdict


def name(version: int) -> str:
    return "the rule" if version == RULE_VERSION else f"version {version}"


def scores(trial: Trial, verdict: Verdict) -> str:
    tally = trial.against_release
    low, high = (end[REWARD] for end in tally.interval())
    return (
        f"{verdict.value}: it scored {tally.mean[REWARD]:.4g} in {tally.plays[REWARD]:,.0f} tries, "
        f"against {tally.control_mean[REWARD]:.4g} in {tally.control_plays[REWARD]:,.0f}; the "
        f"difference is {low:+.3g} to {high:+.3g}, at 95%"
    )


def withdrawn(judge: Judge, rises: Doubles, version: int) -> str:
    return f"Withdrew version {version}, as it {_breaches(judge, rises)}. {_limit(judge)}"


def shrunk(judge: Judge, rises: Doubles) -> str:
    return f"The canary {_breaches(judge, rises)}. {_limit(judge)}"


def drift(drifts: list[Drift]) -> str:
    features = "; ".join(
        f"{d.feature} was {d.low:.4g} to {d.high:.4g}, and now {d.share_outside:.0%} of its values "
        f"are outside, with a median of {d.median:.4g}"
        for d in drifts
    )
    return f"Drift: traffic has left the range that the release knows. {features}."


def fall(found: Fall, released: int) -> str:
    return (
        f"Drift: the mean reward of the release, {name(released)}, has fallen from "
        f"{found.before:.4g} to {found.now:.4g}."
    )


def _breaches(judge: Judge, rises: Doubles) -> str:
    return "breaks a guardrail: " + ", and ".join(
        f"{metric} rose by {rise:.3g} where the margin is {margin:g}"
        for metric, rise, margin in zip(judge.guardrails, rises, judge.margins, strict=True)
        if rise > margin
    )


def _limit(judge: Judge) -> str:
    return f"The canary now gets {100 * judge.limit.share:.2g}% of the traffic."
