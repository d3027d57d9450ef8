"""A server with no end, and what its operator reads."""

import shutil
import signal
import subprocess
import threading
from pathlib import Path

import pytest
from relay_kit import (
    OBS,
    ROOT,
    Client,
    episode_message,
    metric,
    recorded,
    serve,
    until,
)

import paceline
from paceline import Agent
from paceline.cli import main

ALERTS = ROOT / "examples/relay/alerts.yml"


def size(*paths):
    return sum(path.stat().st_size for path in paths)


def test_a_server_without_an_end_keeps_its_rate_and_caps_its_files(capsys):
    rows, caps = [], {"max_log_mb": 0.02, "max_record_mb": 0.03, "record": True}
    with serve(steps=None, out="run", callback=rows.append, quiet=False, **caps) as server:
        client = Client(server.address)
        for update in range(60):
            client.send(episode_message(64, update))
            until(lambda: len(rows) > update)  # noqa: B023
    run = server.path
    assert "left" not in capsys.readouterr().out
    assert 'steps = "none"' in (run / "config.toml").read_text()
    assert size(run / "progress.txt", run / "run.log", *run.glob("events.*")) < 0.021 * 2**20
    assert 0 < size(*run.glob("episodes/*/*")) <= 0.03 * 2**20
    assert 0 < min(row["version"] for row in recorded(run)) < 59
    epochs = [row["Epoch"] for row in paceline.Run(run).history]
    assert epochs == list(range(epochs[0], 61)) != list(range(1, 61))

    with paceline.Server(out="run", address="127.0.0.1:0") as server:
        with pytest.raises(TimeoutError):
            server.wait(0.1)
        assert not capsys.readouterr().err
    assert main(["report", "run"]) == 0


def test_an_episode_that_never_ends_is_scored_by_its_reward_per_step(capsys):
    with serve(steps=64, reward_window=1, quiet=False) as server, Agent(server.address) as agent:
        episode = agent.episode()
        for _ in range(70):
            episode.act(OBS)
            episode.reward(0.25)
        assert server.wait().history[0]["RewardPerStep"] == 0.25
        assert metric(server, "reward_per_step", side="released") == 0.25
    assert "reward 0.25 a step" in capsys.readouterr().out


def test_a_backlog_that_is_learned_last_does_not_pass_for_the_latest_return():
    def hold(row):
        rows.append(row)
        turns.acquire(timeout=60)

    rows, turns = [], threading.Semaphore(0)
    with serve(steps=64 * 12, callback=hold) as server:
        client = Client(server.address)
        for number in range(24):
            client.send(episode_message(16))  # six updates' worth, from a poor policy
            if number == 3:  # so that the rest all arrive while the learner has one version
                until(lambda: rows)
        for update in range(1, 7):
            until(lambda: len(rows) == update)  # noqa: B023
            client.send(episode_message(64, update))
            turns.release()
        turns.release(12)
        last = server.wait().history[-1]
    assert (last["Episodes"] > 1, last["AverageEpRet"]) == (True, 64)


def test_the_serve_command_has_no_end_unless_steps_are_given(monkeypatch):
    monkeypatch.setattr(paceline.Server, "wait", lambda _: signal.raise_signal(signal.SIGINT))
    command = ["serve", "--obs-dim", "2", "--act-dim", "2", "--address", "127.0.0.1:0"]
    Path("given.toml").write_text("steps = 500")
    for out, flags, steps in (("a", [], '"none"'), ("b", ["--config", "given.toml"], 500)):
        for _ in ("new", "carried on"):
            main([*command, "--out", out, *flags])
            assert f"\nsteps = {steps}\n" in Path(out, "config.toml").read_text()
            flags = []


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs Prometheus's promtool")
def test_promtool_accepts_the_alert_rules():
    subprocess.run(["promtool", "check", "rules", ALERTS], check=True)
