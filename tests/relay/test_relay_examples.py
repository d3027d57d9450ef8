"""The programs in examples/relay, run as their readers would."""

import re
import shutil
import subprocess
import sys

import pytest
from http_kit import serve_http
from relay_kit import ROOT, metric, serve_command, until

import paceline

EXAMPLES = ROOT / "examples" / "relay"


def output_of(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_a_gymnasium_agent_plays_until_the_serve_command_has_learned_enough():
    flags = "--spaces-from CartPole-v1 --steps 5000 --address 127.0.0.1:0 --out run"
    with serve_command(*flags.split()) as (server, address):
        assert "Played" in output_of(
            sys.executable, EXAMPLES / "gym_agent.py", "CartPole-v1", address
        )
        assert server.wait() == 0
    assert paceline.Run("run").history[-1]["TotalEnvInteracts"] >= 5000
    assert paceline.load("run").act([0, 0, 0, 0]) in (0, 1)
    assert 'env = "CartPole-v1"' in (paceline.Run("run").path / "config.toml").read_text()


@pytest.mark.slow
def test_the_serve_command_and_a_gymnasium_agent_learn_cartpole():
    flags = "--spaces-from CartPole-v1 --steps 200000 --address 127.0.0.1:0 --out run"
    with serve_command(*flags.split()) as (server, address):
        output_of(sys.executable, EXAMPLES / "gym_agent.py", "CartPole-v1", address)
        assert server.wait() == 0
    score = paceline.evaluate(paceline.load("run"), "CartPole-v1", 20).mean_return
    print(f"CartPole scores {score:.0f}")
    assert score >= 475


def test_the_trained_scheduler_beats_a_random_one_on_unseen_traces():
    report = output_of(sys.executable, EXAMPLES / "scheduler.py", "--steps", "250000")
    lines = re.findall(r"^([a-z, ]+): ([\d.]+)$", report, re.MULTILINE)
    slowdowns = {name: float(slowdown) for name, slowdown in lines}
    assert 1 <= slowdowns["first fit"] < slowdowns["random"]
    # An untrained policy may be a few percent better than chance, by luck.
    assert 1 <= slowdowns["learned"] < 0.9 * slowdowns["random"]


def test_the_web_services_two_workers_report_every_decision_and_click():
    demo = ROOT / "examples/web_service/demo.py"
    report = output_of(sys.executable, demo, "--visitors", "500", "--out", "run")
    assert "The last decision: {'id'" in report
    assert "Decisions: 500 made" in report


@pytest.mark.skipif(not shutil.which("node"), reason="needs Node.js")
def test_the_node_client_decides_and_rewards_over_http(monkeypatch):
    monkeypatch.setenv("PACELINE_TOKEN", "secret")
    with serve_http() as web:
        report = output_of("node", EXAMPLES / "node/client.js", str(web.base_url), "400")
        assert "Clicks a visit" in report
        until(lambda: metric(web.server, "decisions_rewarded_total", token="secret") == 400)
        assert metric(web.server, "decisions_total", token="secret") == 400
