"""Run folders that release 9b841b5 wrote open whole, and give what they gave then."""

import re
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
from numpy.testing import assert_allclose
from release_shared import (
    STORED,
    config_of,
    copy_run,
    expected,
    from_json,
    numbers,
    onnx_interface,
    play,
    weights_of,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import paceline
from paceline.acting.config import ActorConfig
from paceline.cli import main

EXPORTED = ["masks", "lagged", "nested", "mappo", "turns", "lstm"]
TRAINED = [*EXPORTED, "vector", "cnn", "own", "reinforce"]
ALL = [*TRAINED, "served"]
# Room for another processor's rounding. One update moves the weights by far more.
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def load(name, file=""):
    return paceline.load(STORED / "runs" / name / file, model=expected(name)["model"])


def assert_rows_equal(rows, released):
    for row, old in zip(rows, released, strict=True):
        np.testing.assert_equal({column: row[column] for column in old}, old)


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize(("file", "key"), [("", "policy"), ("best.safetensors", "best")])
def test_a_policy_acts_the_same(name, file, key):
    old, policy = expected(name), load(name, file)
    for kind, deterministic in (("likeliest", True), ("sampled", False)):
        assert_allclose(play(policy, old["prompts"], deterministic), old[key][kind], **CLOSE)


@pytest.mark.parametrize("name", ALL)
def test_the_history_reads_the_same(name):
    old = expected(name)
    assert_rows_equal(paceline.Run(copy_run(name), old["model"]).history, old["history"])


@pytest.fixture
def _seeds_of_the_release(monkeypatch):
    """It evaluated on the seeds of training, which was wrong. With those, all else is the same."""
    seed_of_env = ActorConfig.seed_of_env
    monkeypatch.setattr(
        ActorConfig, "seed_of_env", lambda c, *a: seed_of_env(replace(c, evaluation=False), *a)
    )


def same_episodes(old):
    """With many agents, later episodes now have seeds of 31 bits."""
    return 1 if len(old["evaluation"]["agent_returns"]) > 1 else 3


@pytest.mark.usefixtures("_seeds_of_the_release")
@pytest.mark.parametrize("name", ALL)
def test_an_evaluation_gives_the_same(name):
    old = expected(name)
    count, wanted = same_episodes(old), old["evaluation"]
    result = paceline.evaluate(load(name), old["env"], count, 7, env_kwargs=old["env_kwargs"])
    assert result.lengths == wanted["lengths"][:count]
    assert_allclose(result.returns, wanted["returns"][:count], **CLOSE)
    for agent, returns in wanted["agent_returns"].items():
        assert_allclose(result.agent_returns[agent], returns[:count], **CLOSE)


@pytest.mark.usefixtures("_seeds_of_the_release")
@pytest.mark.parametrize("name", TRAINED)
def test_eval_finds_all_it_needs_in_the_folder(name, capsys):
    old = expected(name)
    count = same_episodes(old)
    assert main(["eval", str(copy_run(name)), "--episodes", str(count), "--seed", "7"]) == 0
    shown = float(re.search(r"Mean return (\S+)", capsys.readouterr().out)[1])
    assert shown == pytest.approx(fmean(old["evaluation"]["returns"][:count]), abs=0.006)


@pytest.mark.parametrize("name", TRAINED)
def test_a_run_resumes_to_the_same_weights(name):
    old = expected(name)
    run = paceline.resume(copy_run(name), quiet=True)

    now = weights_of(run.path / "policy.safetensors")
    for policy, weights in weights_of(STORED / "expected" / f"{name}.safetensors").items():
        for part, values in weights.items():
            assert_allclose(now[policy][part], values, **CLOSE, err_msg=f"{policy}: {part}")
    assert old["starts_anew"] or "replayed" not in (run.path / "run.log").read_text()

    kept = len(old["history"])
    assert_rows_equal(run.history[:kept], old["history"])
    for column in ("Epoch", "TotalEnvInteracts", "Episodes", "AverageEpRet", "PolicyLag"):
        released = [row[column] for row in old["resumed_history"]]
        assert_allclose([row[column] for row in run.history[kept:]], released, **CLOSE)
    events = EventAccumulator(str(run.path)).Reload().Scalars("Epoch")
    assert [event.step for event in events] == [row["TotalEnvInteracts"] for row in run.history]


@pytest.mark.parametrize("name", ["masks", "mappo"])
def test_a_stored_config_repeats_its_run(name):
    stored = STORED / "runs" / name
    run = paceline.train(config=stored / "config.toml", out="again", quiet=True)
    options = config_of(stored)
    del options["format"]
    assert config_of(run.path).items() >= options.items()
    assert run.history[-1]["TotalEnvInteracts"] == 160


def test_the_report_shows_every_run():
    runs = [copy_run(name) for name in ALL]
    assert main(["report", *map(str, runs)]) == 0
    page = Path("report.html").read_text()
    for name in ALL:
        steps = expected(name)["history"][-1]["TotalEnvInteracts"]
        (row,) = (row for row in page.split("<tr>") if f">{name}</td></tr>" in row)
        assert f">{steps}<" in row
    assert "MeanReward" in page
    assert "AverageEpRet/hunter" in page


@pytest.mark.parametrize("name", EXPORTED)
def test_an_export_has_the_same_interface_and_actions(name):
    import onnxruntime  # after conftest.py has turned its telemetry off

    old = expected(name)
    agent = old["prompts"][0]["agent"]
    load(name).export_onnx("policy.onnx", agent)
    session = onnxruntime.InferenceSession("policy.onnx")
    interface = onnx_interface(session)
    assert interface["inputs"] == old["onnx"]["inputs"]
    assert interface["outputs"].items() >= old["onnx"]["outputs"].items()

    names, memory = list(old["onnx"]["outputs"]), np.zeros(8, np.float32)
    for prompt, action in zip(old["prompts"], old["policy"]["likeliest"], strict=True):
        if prompt["agent"] == agent:
            given = leaves(from_json(prompt["obs"])) | {"mask": prompt["mask"], "memory": memory}
            feed = {key: np.array([given[key]]) for key in interface["inputs"]}
            outputs = dict(zip(names, session.run(names, feed), strict=True))
            memory = outputs.pop("next_memory", [memory])[0]
            assert_allclose(numbers(outputs), action, **CLOSE)


def leaves(obs):
    if isinstance(obs, tuple):
        obs = dict(enumerate(obs))
    if isinstance(obs, dict):
        return {f"obs.{key}": part for key, part in obs.items()}
    return {"obs": obs}
