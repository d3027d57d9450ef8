"""Run folders that earlier releases wrote open whole, act as they did then, and go on."""

import re
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
from numpy.testing import assert_allclose
from release_shared import (
    FIRST,
    UPDATE_STEPS,
    WAITING_STEPS,
    WITH_OBJECTS,
    config_of,
    copy_run,
    expected,
    from_json,
    numbers,
    objects_of,
    onnx_interface,
    play,
    replayed,
    send_episode,
    start_server,
    stored,
    tree_of,
    values_of,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import paceline
from paceline.acting.config import ActorConfig
from paceline.cli import main
from paceline.runs.report.past_run import read_runs
from paceline.runs.report.settings import group_settings

EXPORTED = ["masks", "lagged", "nested", "mappo", "turns", "lstm", "sac", "dqn-branches"]
REPLAYING = ["sac", "sac-warm", "dqn", "dqn-branches", "dqn-array", "sac-third", "dqn-joint"]
OTHERS = ["vector", "cnn", "own", "reinforce", "gaussian", "compiled", "selves", "warm"]
TRAINED = sorted({*EXPORTED, *REPLAYING, *OTHERS, "opponent"})
ALL = [*TRAINED, "served"]
# Room for another processor's rounding. One update moves the weights by far more.
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def load(name, file=""):
    return paceline.load(stored(f"runs/{name}") / file, model=expected(name)["model"])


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
def _seeds_of_the_release(name, monkeypatch):
    """The first evaluated on the seeds of training, which was wrong. With those, all else is the
    same."""
    if not stored(f"runs/{name}").is_relative_to(FIRST):
        return
    seed_of_env = ActorConfig.seed_of_env
    monkeypatch.setattr(
        ActorConfig, "seed_of_env", lambda c, *a: seed_of_env(replace(c, evaluation=False), *a)
    )


def same_episodes(name):
    """Where steps draw random numbers too, the later episodes now have seeds of their own."""
    drawing = ("cnn", "compiled", "dqn", "mappo", "masks", "nested", "reinforce", "served")
    return 1 if name.startswith(drawing) else 3


@pytest.mark.usefixtures("_seeds_of_the_release")
@pytest.mark.parametrize("name", ALL)
def test_an_evaluation_gives_the_same(name):
    old = expected(name) | objects_of(name)
    count, wanted = same_episodes(name), old["evaluation"]
    result = paceline.evaluate(load(name), old["env"], count, 7, env_kwargs=old["env_kwargs"])
    assert result.lengths == wanted["lengths"][:count]
    assert_allclose(result.returns, wanted["returns"][:count], **CLOSE)
    for agent, returns in wanted["agent_returns"].items():
        assert_allclose(result.agent_returns[agent], returns[:count], **CLOSE)


@pytest.mark.usefixtures("_seeds_of_the_release")
@pytest.mark.parametrize("name", [name for name in TRAINED if name not in WITH_OBJECTS])
def test_eval_finds_all_it_needs_in_the_folder(name, capsys):
    old = expected(name)
    count = same_episodes(name)
    assert main(["eval", str(copy_run(name)), "--episodes", str(count), "--seed", "7"]) == 0
    shown = float(re.search(r"Mean return (\S+)", capsys.readouterr().out)[1])
    assert shown == pytest.approx(fmean(old["evaluation"]["returns"][:count]), abs=0.006)


@pytest.mark.parametrize("name", REPLAYING)
def test_a_policy_gives_the_same_values(name):
    old = expected(name)
    assert_allclose(values_of(load(name), old["prompts"]), old["values"], **CLOSE)


def assert_holds(now, old, place):
    """Everything in `old` is in `now`, which may have gained entries since."""
    if isinstance(old, dict):
        for key, part in old.items():
            assert_holds(now[key], part, f"{place}/{key}")
    elif isinstance(old, list):
        for index, (new_part, part) in enumerate(zip(now, old, strict=True)):
            assert_holds(new_part, part, f"{place}/{index}")
    else:
        np.testing.assert_equal(now, old, err_msg=place)


@pytest.mark.parametrize("name", TRAINED)
def test_a_resumed_run_has_all_its_stored_state(name):
    (checkpoint,) = stored(f"runs/{name}/checkpoints").iterdir()
    old = tree_of(checkpoint)
    for learner in old["learners"].values():
        learner.pop("horizon", None)  # running means, which the next batch gives anew
        if checkpoint.is_relative_to(FIRST):
            for moments in learner["moments"].values():
                moments["variance"] += 1e-8  # that release added it at each use; loading does once
    with paceline.Trainer.resume(copy_run(name), quiet=True, **objects_of(name)) as trainer:
        now = trainer._state.describe()
        assert replayed(trainer) == expected(name).get("replayed")
    for part in ("learners", "requests", "best", "best_test_score", "actors", "snapshots"):
        assert_holds(now.get(part), old.get(part), part)
    for counter in ("updates", "steps"):
        assert now["counters"][counter] == old["counters"][counter]


@pytest.mark.parametrize("name", TRAINED)
def test_a_resumed_run_goes_on_learning(name):
    old = expected(name)
    run = paceline.resume(copy_run(name), quiet=True, **objects_of(name))

    after = tree_of(run.path / "policy.safetensors")["policies"]
    for policy, before in tree_of(stored(f"runs/{name}/policy.safetensors"))["policies"].items():
        change = after[policy]["weights"]["parameters"] - before["weights"]["parameters"]
        assert 0 < np.abs(change).max() < np.inf, policy
    log = (run.path / "run.log").read_text()
    assert old["starts_anew"] or "replayed" not in log
    assert "changed" not in log

    # The stored weights gather the next rollout, so its episodes are those that the release had.
    # Later ones depend on the arithmetic of learning, which may change.
    kept = len(old["history"])
    assert_rows_equal(run.history[:kept], old["history"])
    for column in ("Epoch", "TotalEnvInteracts", "Episodes", "AverageEpRet", "PolicyLag"):
        assert_allclose(run.history[kept][column], old["resumed_history"][0][column], **CLOSE)
    assert run.history[-1]["TotalEnvInteracts"] >= config_of(run.path)["steps"]
    events = EventAccumulator(str(run.path)).Reload().Scalars("Epoch")
    assert [event.step for event in events] == [row["TotalEnvInteracts"] for row in run.history]


@pytest.mark.parametrize(
    ("name", "changed"),
    [
        ("dqn-joint", lambda: {"env_kwargs": {"prizes": np.array([1.0, 0.25])}}),
        ("opponent", lambda: {"opponents": {"player_2": load("selves")}}),
    ],
)
def test_a_stored_fingerprint_still_tells_another_object_apart(name, changed, capsys):
    paceline.Trainer.resume(copy_run(name), quiet=True, **changed()).close()
    assert f"{next(iter(changed()))} changed" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["masks", "mappo", "gaussian"])
def test_a_stored_config_repeats_its_run(name):
    folder = stored(f"runs/{name}")
    run = paceline.train(config=folder / "config.toml", out="again", quiet=True)
    options = config_of(folder)
    del options["format"]
    assert config_of(run.path).items() >= options.items()
    assert run.history[-1]["TotalEnvInteracts"] == 160


@pytest.mark.parametrize(
    ("name", "algo"), [("gaussian", "ppo"), ("sac", "sac"), ("dqn-branches", "dqn")]
)
def test_a_new_run_starts_from_a_stored_policy(name, algo):
    old = expected(name)
    options = {"init_from": stored(f"runs/{name}"), "algo": algo, "actors": 0, "quiet": True}
    with paceline.Trainer(old["env"], max_episode_steps=7, steps=1000, **options) as trainer:
        actions = play(trainer.policy, old["prompts"], True)
        assert_allclose(actions, old["policy"]["likeliest"], **CLOSE)
        assert next(iter(trainer))["Epoch"] == 1


@pytest.mark.parametrize("name", ["stopped", "killed"])
def test_a_stored_server_learns_from_the_steps_that_were_waiting(name):
    with start_server(out=copy_run(name)) as server:
        send_episode(server, UPDATE_STEPS - WAITING_STEPS)
        (row,) = server.wait(120).history
    assert (row["TotalEnvInteracts"], row["Episodes"], row["Dropped"]) == (UPDATE_STEPS, 2, 0)
    assert (row["MinEpRet"], row["MaxEpRet"]) == (UPDATE_STEPS - WAITING_STEPS, WAITING_STEPS)


def test_a_stored_run_and_a_new_seed_of_it_are_one_setting():
    """This fails for a new option that `ConfigFile.read` does not add to older files."""
    folder = copy_run("sac-third")
    run = paceline.train(config=folder / "config.toml", seed=4, out="again", quiet=True)
    settings = group_settings(read_runs([folder, run.path])[0])
    assert [(setting.options, len(setting.runs)) for setting in settings] == [({}, 2)]


def test_the_report_shows_every_run():
    runs = [copy_run(name) for name in ALL]
    assert main(["report", *map(str, runs)]) == 0
    page = Path("report.html").read_text()
    for name in ALL:
        steps = expected(name)["history"][-1]["TotalEnvInteracts"]
        (row,) = (row for row in page.split("<tr>") if f">{name}</td></tr>" in row)
        assert f">{steps:,}<" in row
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
            inputs = leaves(from_json(prompt["obs"])) | {"mask": prompt["mask"], "memory": memory}
            feed = {key: np.array([inputs[key]]) for key in interface["inputs"]}
            outputs = dict(zip(names, session.run(names, feed), strict=True))
            memory = outputs.pop("next_memory", [memory])[0]
            assert_allclose(numbers(outputs), action, **CLOSE)


def leaves(obs):
    if isinstance(obs, tuple):
        obs = dict(enumerate(obs))
    if isinstance(obs, dict):
        return {f"obs.{key}": part for key, part in obs.items()}
    return {"obs": obs}
