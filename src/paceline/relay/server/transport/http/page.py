"""The status page. It has no script and fetches nothing, and every name and id in it is escaped."""

import json
from datetime import UTC, datetime
from typing import Any

from paceline.relay.server.transport import overview
from paceline.runs.report.markup import Html, document, heading, joined, paragraph, scoped, table
from paceline.wire import relay_pb2 as pb
from paceline.wire.protocol import LONGEST_ID

_STYLE = """<style>
.paceline header { display: flex; flex-wrap: wrap; gap: .6em 2em; align-items: center;
  justify-content: space-between; margin-bottom: 1.5em }
.paceline h1 { margin: 0 }
.paceline form { display: flex; gap: .4em; flex: 0 1 24rem }
.paceline :is(input, button) { font: inherit; padding: .3em .7em }
.paceline input { flex: 1; min-width: 0 }
.paceline .warning { padding: .4em .8em; border-left: 4px solid #d55e00; background: #d55e0018 }
.paceline .found { padding: .1em 1em .4em; margin-bottom: 2em; background: #8881 }
.paceline .found h2 { margin-top: .8em; overflow-wrap: anywhere }
.paceline progress { width: min(100%, 32rem); accent-color: #0072b2 }
.paceline .gain { position: relative; width: min(100%, 32rem); height: 3em }
.paceline .gain > * { position: absolute }
.paceline .gain .zero { height: 1.5em; border-left: 2px solid #888 }
.paceline .gain .reach { top: .45em; height: .6em; border-radius: .3em; opacity: .45 }
.paceline .gain .mean { top: .25em; width: 1em; height: 1em; margin-left: -.5em;
  border-radius: 50% }
.paceline .gain small { top: 1.6em; transform: translateX(-50%); white-space: nowrap }
</style>"""
_SEARCH = Html(
    '<form role="search"><input name="id" type="search" required aria-label="The id of a decision" '
    f'placeholder="The id of a decision" maxlength="{LONGEST_ID}"><button>Find</button></form>'
)
_BETTER, _WORSE, _UNCLEAR = "#009e73", "#d55e00", "#0072b2"


def render(status: pb.StatusReply, wanted: str, found: dict[str, dict[str, Any]]) -> str:
    """The page. After a search for the id `wanted`, `found` has its decision for each policy."""
    now = f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S} UTC"
    state = f"The server is {status.state}. Agents: {status.agents:,}. As of {now}."
    title = joined(heading("Paceline", level=1), paragraph(state, kind="note"))
    several = len(status.policies) > 1
    parts = [_STYLE, f"<header><div>{title}</div>{_SEARCH}</header>"]
    if wanted:
        parts.append(f'<section class="found">{_search_result(wanted, found, several)}</section>')
    for policy in status.policies:
        if several:
            parts.append(heading(f"Policy {policy.policy}"))
        parts.append(_policy(policy, level=3 if several else 2))
    return document("Paceline status", scoped(*parts))


def _policy(policy: pb.PolicyStatus, level: int) -> Html:
    parts = [paragraph(overview.answer(policy), kind="answer")]
    parts.append(_gain_bar(policy.gain.gain, policy.reference))
    parts += [paragraph(line, kind="warning") for line in overview.warnings(policy)]
    parts.append(_section(overview.trial(policy), level))
    if policy.HasField("trial"):
        progress = policy.trial.progress
        parts.append(Html(f'<progress aria-label="Evidence" value="{progress:.3f}"></progress>'))
    return joined(*parts, *(_section(section, level) for section in overview.details(policy)))


def _section(section: overview.Section, level: int) -> Html:
    return joined(
        heading(section.title, level=level),
        *map(paragraph, section.sentences),
        table(*overview.tabulated(section.rows)) if section.rows else "",
        paragraph(section.note, kind="note") if section.note else "",
    )


def _gain_bar(gain: pb.Interval, reference: str) -> Html:
    """The gain and its interval, drawn beside a mark for the rule."""
    if not gain.low < gain.high:
        return Html()
    start, end = min(gain.low, 0), max(gain.high, 0)
    zero, low, mean, high = (
        12 + 80 * (x - start) / (end - start) for x in (0, gain.low, gain.mean, gain.high)
    )
    label = "release" if abs(mean - zero) > 25 else ""  # or the two labels would overlap
    colour = _BETTER if gain.low > 0 else _WORSE if gain.high < 0 else _UNCLEAR
    return Html(
        f'<div class="gain" aria-hidden="true"><i class="zero" style="left:{zero:.1f}%"></i>'
        f'<i class="reach" style="left:{low:.1f}%;width:{high - low:.1f}%;background:{colour}"></i>'
        f'<i class="mean" style="left:{mean:.1f}%;background:{colour}"></i>'
        f'<small style="left:{zero:.1f}%">{joined(reference)}</small>'
        f'<small style="left:{mean:.1f}%">{label}</small></div>'
    )


def _search_result(wanted: str, found: dict[str, dict[str, Any]], several: bool) -> Html:
    parts = [heading(f"Decision {wanted}")]
    if not found:
        parts.append(paragraph("No decision with this id is waiting or in the recording."))
    for policy, decision in found.items():
        probability, reward = decision["probability"], decision["reward"]
        row = {"Policy": policy} if several else {}
        row |= {
            "Time": overview.plain_time(decision["time"]),
            "Side": decision["side"],
            "Version": overview.version_name(decision["version"]),
            "Action": json.dumps(decision["action"], ensure_ascii=False),
            "Probability": "unknown" if probability is None else f"{probability:.4g}",
            "Reward": "-" if reward is None else f"{reward:g}",
            "State": decision["state"],
        }
        parts.append(table(*overview.tabulated([row])))
        for key in ("metrics", "observation", "mask"):
            if decision[key] not in (None, {}):
                text = json.dumps(decision[key], ensure_ascii=False)
                parts.append(paragraph(f"{key.title()}: {text}"))
    return joined(*parts)
