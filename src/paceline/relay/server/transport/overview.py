"""A policy's status in words and tables. The status page and `paceline status` both show these."""

from collections.abc import Sequence
from typing import NamedTuple

from paceline.data.decisions import RULE_VERSION
from paceline.runs.intervals import verdict
from paceline.runs.report.estimates import number
from paceline.wire import relay_pb2 as pb

# The fields of DecisionCounts, by the names under which people and Prometheus read them.
DECISION_COUNTS = ("made", "waiting", "rewarded", "defaulted", "conflicting", "repeated")
REWARD_COUNTS = {
    "late": "late_rewards",
    "repeated": "repeated_rewards",
    "unknown": "unmatched_rewards",
    "incomplete": "incomplete_rewards",
}


class Section(NamedTuple):
    title: str
    sentences: Sequence[str] = ()
    rows: Sequence[dict[str, str]] = ()  # a table; each row has its cells by column
    note: str = ""  # how to read it


def answer(policy: pb.PolicyStatus) -> str:
    """Whether the release is better than the rule, by how much, and how surely."""
    if policy.released == RULE_VERSION:
        return "Your rule is the release. A policy replaces it once it has won a trial."
    release = f"The release, version {policy.released},"
    if policy.HasField("gain"):
        return f"{release} is {_compared(policy.gain, f'the {policy.reference}', policy)}."
    if policy.reference:
        return f"{release} has not been measured against the {policy.reference} yet."
    return f"{release} has no rule to be compared with."


def warnings(policy: pb.PolicyStatus) -> list[str]:
    """What the operator should know first."""
    lines = []
    if policy.paused:
        lines.append("Paused: all traffic goes to the release, until `paceline unpause`.")
    elif policy.held:
        lines.append("After the rollback, nothing is promoted until `paceline unpause`.")
    for guardrail in policy.guardrails:
        if guardrail.state == "breached":
            lines.append(f"A candidate has broken the guardrail {guardrail.name}.")
        if guardrail.canary_shrunk:
            lines.append(f"The canary has shrunk, to keep {guardrail.name} within its margin.")
    if policy.drift:
        names = ", ".join(drift.feature for drift in policy.drift)
        lines.append(f"Drift: traffic has left the range that the release knows, in {names}.")
    if policy.HasField("reward_fall"):
        before, now = policy.reward_fall.before, policy.reward_fall.now
        before_text, now_text = (number(mean, before - now) for mean in (before, now))
        lines.append(
            f"Drift: the release's mean reward has fallen from {before_text} to {now_text}."
        )
    return lines


def trial(policy: pb.PolicyStatus) -> Section:
    if not policy.HasField("trial"):
        return Section("Trial", ["No trial is under way."])
    test = policy.trial
    rival = "the rule" if test.against == RULE_VERSION else f"version {test.against}"
    standing = f"on trial against {rival}, with no figures yet"
    if test.gain.count:
        standing = f"so far {_compared(test.gain, rival, policy)}"
    progress = f"The trial has {test.progress:.0%} of the evidence that it needs."
    waiting = f" It waits for {test.waits_for}." if test.waits_for else ""
    return Section("Trial", [f"Version {test.candidate} is {standing}.", progress + waiting])


def details(policy: pb.PolicyStatus) -> list[Section]:
    """The sections after the trial's, without those that do not apply."""
    makers = (_sides, _guardrails, _drift, _releases, _decisions, _learning)
    sections = (make(policy) for make in makers)
    return [section for section in sections if section.sentences or section.rows]


def version_name(version: int) -> str:
    """Only a policy has a version. The rule and the program's own choices have negative codes."""
    return str(version) if version >= 0 else "-"


def plain_time(iso_time: str) -> str:
    return iso_time.replace("T", " ").replace("+00:00", " UTC")


def tabulated(rows: Sequence[dict[str, str]]) -> tuple[list[str], list[list[str]]]:
    """A section's rows as a header, and lines with a cell for every column."""
    header = list(dict.fromkeys(column for row in rows for column in row))
    return header, [[row.get(column, "") for column in header] for row in rows]


def _sides(policy: pb.PolicyStatus) -> Section:
    rows = []
    for side in policy.sides:
        row = {"Side": side.side, "Version": version_name(side.version)}
        row["Share"] = f"{side.share:.0%}" if side.side != "recorded" else "-"
        if side.decisions:
            row |= {"Decisions": f"{side.decisions:,}", "Reward (95%)": _interval(side.reward)}
        if side.HasField("mean_return"):
            row["Return"] = f"{side.mean_return:.5g}"
        if side.HasField("reward_per_step") and not side.decisions:
            row["Reward a step"] = f"{side.reward_per_step:.5g}"
        rows.append(row)
    note = (
        "The share is of the traffic now. The other figures are of recent traffic, and count a "
        "decision only once it and all earlier ones have their rewards."
    )
    return Section("Traffic", rows=rows, note=note)


def _guardrails(policy: pb.PolicyStatus) -> Section:
    reference = policy.reference or "first release"
    rows = [
        {
            "Metric": guardrail.name,
            f"Mean of the {reference}": f"{guardrail.reference_mean:.4g}"
            if guardrail.HasField("reference_mean")
            else "-",
            "Margin": f"{guardrail.margin:+g}",
            "All traffic (95%)": _rise(guardrail, "traffic"),
            "Candidate (95%)": _rise(guardrail, "candidate"),
            "State": guardrail.state,
        }
        for guardrail in policy.guardrails
    ]
    note = (
        f"The figures are rises above the {reference}. No candidate is promoted until it is shown "
        "to stay within every margin."
    )
    return Section("Guardrails", rows=rows, note=note)


def _drift(policy: pb.PolicyStatus) -> Section:
    rows = [
        {
            "Feature": drift.feature,
            "In training": f"{drift.trained_low:.4g} to {drift.trained_high:.4g}",
            "Median outside it": f"{drift.median:.4g}",
            "Outside the range": f"{drift.share_outside:.0%}",
        }
        for drift in policy.drift
    ]
    is_calm = policy.decisions.made and not (rows or policy.HasField("reward_fall"))
    return Section("Drift", ["None has been found."] if is_calm else [], rows)


def _releases(policy: pb.PolicyStatus) -> Section:
    released = "the rule" if policy.released == RULE_VERSION else f"version {policy.released}"
    sentences = [
        f"Policy {policy.policy}: released {released}, latest {policy.latest}, "
        f"canary {policy.canary:g}."
    ]
    if policy.promotable:
        versions = ", ".join(f"{v}" if v >= 0 else f"{v} (the rule)" for v in policy.promotable)
        sentences.append(f"Versions that can be promoted: {versions}.")
    rows = [
        {"Time": plain_time(event.time), "Event": event.text} for event in reversed(policy.history)
    ]
    return Section("Releases", sentences, rows)


def _decisions(policy: pb.PolicyStatus) -> Section:
    if not policy.HasField("decisions"):
        return Section("Decisions")
    counts = policy.decisions
    decisions = ", ".join(f"{getattr(counts, name):,} {name}" for name in DECISION_COUNTS)
    rewards = ", ".join(f"{getattr(counts, f):,} {name}" for name, f in REWARD_COUNTS.items())
    note = (
        "A defaulted decision had no reward in time. Conflicting ones shared an id, and are left "
        "out. An unknown reward had no decision, and an incomplete one lacked a guardrail's metric."
    )
    return Section("Decisions", [f"Decisions: {decisions}.", f"Rewards: {rewards}."], note=note)


def _learning(policy: pb.PolicyStatus) -> Section:
    drops = ", ".join(f"{n:,} {reason}" for reason, n in sorted(policy.dropped.items()) if n)
    sentences = [
        f"Steps: {policy.received:,} received, {policy.learned:,} learned, {policy.queued:,} "
        f"queued; dropped: {drops or 'none'}.",
    ]
    if policy.learned:
        since, lag = policy.seconds_since_update, policy.lag
        sentences.append(f"Last update: {since:,.0f} s ago, at a lag of {lag:.1f}.")
    return Section("Learning", sentences)


def _compared(measured: pb.Gain, rival: str, policy: pb.PolicyStatus) -> str:
    """Words that follow "The policy is"."""
    gain = measured.gain
    evidence = f"{measured.count:,} {'decisions' if policy.decisions.made else 'episodes'}"
    if not (gain.HasField("low") and gain.low < gain.high):
        difference = number(gain.mean, sign="+")
        return f"not clearly different from {rival}: the difference is {difference} in {evidence}"
    words = verdict(gain.mean, (gain.low, gain.high), measured.reference_mean, rival)
    return f"{words}, over {evidence}"


def _rise(guardrail: pb.GuardrailStatus, field: str) -> str:
    return _interval(getattr(guardrail, field), "+") if guardrail.HasField(field) else "-"


def _interval(interval: pb.Interval, sign: str = "") -> str:
    if not interval.HasField("low"):
        return number(interval.mean, sign=sign)
    reach = (interval.high - interval.low) / 2
    mean, low, high = (number(x, reach, sign) for x in (interval.mean, interval.low, interval.high))
    return f"{mean} ({low} to {high})"
