"""The status page, `paceline status` and the metrics, which must tell the same."""

import os
import re
import shutil
import subprocess
import threading
from functools import partial
from html import unescape
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote

import pytest
from http_kit import serve_http
from relay_kit import ROOT, metric, metric_samples, until
from report_pages import table_after

from paceline.cli import main
from paceline.wire import relay_pb2 as pb

HOSTILE = "<img src=x onerror=alert(1)>\"'&amp;"
needs_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")


def gain(mean, low, high, count):
    interval = pb.Interval(mean=mean, low=low, high=high)
    return pb.Gain(gain=interval, reference_mean=0.2, count=count)


def eventful_status():
    """A status with something in every section."""
    reward, rise = pb.Interval(mean=0.24, low=0.23, high=0.25), gain(0.004, 0.003, 0.005, 0).gain
    policy = pb.PolicyStatus(
        policy="agent",
        released=12,
        latest=40,
        canary=0.2,
        reference="rule",
        gain=gain(0.04, 0.025, 0.055, 9000),
        trial=pb.TrialStatus(
            candidate=31, against=12, gain=gain(0.01, -0.01, 0.03, 800), progress=0.4
        ),
        sides=[
            pb.SideStatus(side="released", version=12, share=0.75, decisions=7500, reward=reward)
        ],
        decisions=pb.DecisionCounts(made=12_345, late_rewards=7, unmatched_rewards=3),
        guardrails=[pb.GuardrailStatus(name=HOSTILE, margin=0.002, traffic=rise, state="breached")],
        drift=[pb.FeatureDrift(feature=HOSTILE, trained_high=1, median=9, share_outside=0.6)],
        reward_fall=pb.RewardFall(before=0.3, now=0.24),
        history=[pb.ReleaseEvent(time="2025-01-01T00:00:00", text=HOSTILE)],
    )
    return pb.StatusReply(state="training", policies=[policy])


def test_the_page_the_command_and_the_metrics_show_a_status_alike(monkeypatch, capsys):
    with serve_http() as web:
        monkeypatch.setattr(web.server._serving.collector, "status", eventful_status)
        page = web.get("/").text
        assert main(["status", web.server.address]) == 0
        samples = {sample.name: sample for sample in metric_samples(web.server)}
        assert metric(web.server, "faulty_rewards_total", reason="unknown") == 3
    for text in (unescape(page), capsys.readouterr().out):
        for words in (
            "version 12, is better than the rule by 0.040 (20.0%), with a 95% interval of 0.025 "
            "to 0.055, over 9,000 decisions",
            "Version 31 is so far not clearly better or worse than version 12",
            "40% of the evidence",
            "0.240 (0.230 to 0.250)",
            "+0.0040 (+0.0030 to +0.0050)",
            "12,345 made",
            "7 late, 0 repeated, 3 unknown",
            f"broken the guardrail {HOSTILE}",
            "fallen from 0.300 to 0.240",
        ):
            assert words in text
    assert table_after(page, "<h2>Drift")[0]["Feature"] == HOSTILE
    assert not re.search("<img|<script|<link|https?:|url\\(", page)
    assert samples["paceline_drift"].labels["feature"] == HOSTILE
    names = ("gain_low", "guardrail_breached", "reward_fell", "reward_per_step")
    assert [samples[f"paceline_{name}"].value for name in names] == [0.025, 1, 1, 0.24]
    alerts = (ROOT / "examples/relay/alerts.yml").read_text()
    assert set(re.findall(r"paceline_\w+", alerts)) <= samples.keys()


def test_the_page_shows_the_figures_of_real_traffic():
    with serve_http() as web:
        for number in range(60):
            web.ok("/v1/decide", id=str(number), observation=[0, 0])
            web.ok("/v1/reward", id=str(number), reward=number % 2)
        until(lambda: table_after(web.get("/").text, "Traffic")[0].get("Decisions") == "60")
        page = web.get("/?id=3").text
        assert "No decision with this id" in web.get("/?id=61").text
    assert table_after(page, "Traffic")[0]["Reward (95%)"].startswith("0.50 (0.3")
    assert table_after(page, "Decision 3")[0]["Reward"] == "1"


def in_chromium(url):
    """The page's markup, once its scripts have run. No name resolves but other.test."""
    command = [shutil.which("chromium"), "--headless", "--user-data-dir=profile", "--no-first-run"]
    switched_off = ("gpu", "quic", "background-networking", "component-update", "sync")
    command += [f"--disable-{feature}" for feature in switched_off]
    command += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    names = "MAP other.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    command += [f"--host-resolver-rules={names}", "--no-proxy-server"]
    command += ["--virtual-time-budget=5000", "--dump-dom", url]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


@needs_chromium
def test_ids_and_names_stay_text_in_a_browser():
    with serve_http(admin_token="boss") as web:
        web.ok("/v1/decide", id=HOSTILE, observation=[0, 0])
        web.ok("/v1/reward", id=HOSTILE, reward=1, metrics={"</p><img src=y>": 2})
        page = in_chromium(f"http://me:boss@{web.server.http_address}/?id={quote(HOSTILE)}")
    assert "<img" not in page
    assert f"Decision {HOSTILE}" in unescape(page)
    assert table_after(page, "Decision ")[0]["Reward"] == "1"


OTHER_SITE = """<body><script>
const body = JSON.stringify({id: "a", observation: [0, 0]}), method = "POST";
const headers = {"Content-Type": "application/json"};
Promise.allSettled([
  fetch("http://127.0.0.1:PORT/v1/decide", {method, body, headers}),
  fetch("http://127.0.0.1:PORT/v1/decide", {method, body, headers, mode: "no-cors"}),
  fetch("http://127.0.0.1:PORT/v1/decide", {method, body: new Blob([body]), mode: "no-cors"}),
  fetch("http://127.0.0.1:PORT/metrics", {mode: "no-cors"}),
  fetch("http://other.test:PORT/v1/decide", {method, body, mode: "no-cors"}),
]).then(() => document.body.append("All " + "tried"));
</script><iframe src="http://127.0.0.1:PORT/"></iframe>"""


@needs_chromium
def test_a_page_of_another_site_cannot_call_the_server():
    handler = partial(SimpleHTTPRequestHandler, directory=".")
    with serve_http() as web, ThreadingHTTPServer(("127.0.0.1", 0), handler) as site:
        Path("index.html").write_text(OTHER_SITE.replace("PORT", str(web.base_url.port)))
        threading.Thread(target=site.serve_forever, args=(0.05,), daemon=True).start()
        assert "All tried" in in_chromium(f"http://127.0.0.1:{site.server_port}/")
        site.shutdown()
        assert metric(web.server, "decisions_total") == 0
        assert metric(web.server, "http_refusals_total", status="403") == 5
        assert metric(web.server, "http_refusals_total", status="421") > 0
