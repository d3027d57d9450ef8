"""`tune` with real workers. `trials` ends each search, so that no test depends on the clock."""

import json
import os
import subprocess
import sys
import time
import tomllib
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from hosts import ON_WINDOWS, OWN_TERMINAL, STOP, signal_terminal
from toys import TOYS, Toy, saved_arrays

import paceline
from paceline.cli import main
from paceline.errors import FileError, OptionError, TrainingError
from paceline.tuning.ledger import Ending, Job, Outcome, SearchFolder, Stage
from paceline.tuning.search import seed_for

pytest.importorskip("optuna")

SMALL = {"steps": 128, "num_envs": 2, "rollout_len": 16, "eval_episodes": 2}
FLAGS = [word for name, n in SMALL.items() for word in (f"--{name.replace('_', '-')}", str(n))]


def stored_runs(folder):
    ledger = Path(folder, "search.json")
    return json.loads(ledger.read_text())["outcomes"] if ledger.exists() else []


def test_a_search_survives_crashes_and_keeps_the_defaults_and_the_rule_if_they_are_as_good(capfd):
    class Fragile(paceline.Algorithm):
        """The second and the third trial fail, in different ways."""

        def metrics(self, steps, options):
            if options.out.name == "trial-1":
                raise FloatingPointError("<diverged>")
            if options.out.name == "trial-2":
                os._exit(3)
            return {}

    def make(password, length=3):
        return Toy(length)

    fixed = SMALL | {"algo": Fragile, "env_kwargs": {"password": "hunter2"}}
    scenarios = [{"length": length} for length in (1, 2, 3, 4)]
    search = {"trials": 5, "workers": 1, "scenarios": scenarios, "out": "search"}
    found = paceline.tune(make, 30, baseline=lambda obs: 0, **search, **fixed)

    endings = [trial["ending"] for trial in found.trials]
    assert endings == ["complete", "failed", "failed", "complete", "complete"]
    assert "FloatingPointError: <diverged>" in found.trials[1]["error"]
    assert "exited with code 3" in found.trials[2]["error"]
    assert not any(trial["changes"].keys() & fixed.keys() for trial in found.trials)
    assert (found.changes, found.options) == ({}, fixed)
    assert "The defaults are as good" in found.verdict
    assert "The rule is as good" in found.verdict
    # The trials met the first and third scenario, and the result meets the others.
    assert found.trials[0]["score"] == 2
    assert set(found.evaluation.returns) == set(found.evaluation.baseline.returns) == {2, 4}
    assert "over 2 scenarios" in str(paceline.report(found.run))
    assert (found.run.path / "baseline-steps.safetensors").exists()

    assert set(os.listdir("search")) - {".lock"} == {"run", "run.log", "search.json"}
    seed = tomllib.loads((found.run.path / "config.toml").read_text())["seed"]
    assert seed not in [trial["seed"] for trial in found.trials]
    again = paceline.train(make, **found.options, seed=seed, out="again", quiet=True)
    assert saved_arrays(again) == saved_arrays(found.run)

    output, errors = capfd.readouterr()
    assert found.verdict in output
    assert "study" not in errors
    assert "Keep the defaults" in found._repr_html_()
    assert "hunter2" not in output + found._repr_html_() + Path("search/search.json").read_text()


@pytest.mark.parametrize("number", [None, STOP], ids=["kill", "terminate"])
def test_a_stopped_search_leaves_no_process_and_goes_on_from_its_folder(number, capsys):
    words = ["tune", f"{TOYS}:Toy", "--minutes", "30", "--workers", "1", "--out", "search", *FLAGS]
    command = [sys.executable, "-m", "paceline", *words, "--quiet"]
    with subprocess.Popen(command, **OWN_TERMINAL) as process:
        while len(stored_runs("search")) < 3:
            assert process.poll() is None
            time.sleep(0.05)
        workers = psutil.Process(process.pid).children()
        if number:
            signal_terminal(process, number)
        else:
            process.kill()
    assert len(workers) == 1 + ON_WINDOWS  # there, its console is a process too
    while any(w.is_running() and w.status() != psutil.STATUS_ZOMBIE for w in workers):
        time.sleep(0.05)  # the test's time limit ends this, if a worker lives on
    before = stored_runs("search")

    assert main([*words, "--env-kwargs", '{"length": 2}']) == 1
    assert "another task, which differs in env_kwargs" in capsys.readouterr().err
    if number:
        assert process.returncode == 128 + number
        assert os.listdir("search/work") == ["trial-0"]
        return
    assert main([*words, "--trials", str(len(before) + 1), "--baseline", "random"]) == 0
    after = stored_runs("search")
    assert after[: len(before)] == before
    assert [run["job"]["stage"] for run in after].count("trials") == len(before) + 1
    assert f"Run: {Path('search/run')}" in capsys.readouterr().out
    assert paceline.Run("search/run").gain == 0  # so its report has the comparison too


def test_more_time_reopens_a_finished_search_on_new_seeds_and_keeps_its_result():
    folder = SearchFolder(Path("search"), "Toy", {"env": "Toy"}, 60)
    for stage in (Stage.TRIALS, Stage.PLAYOFF, Stage.VERDICT):
        job = Job(stage=stage, number=0, changes={}, steps=1, seed=0, episode_seed=0, folder=stage)
        folder.ledger.outcomes.append(Outcome(job=job, ending=Ending.COMPLETE, seconds=1, score=1))
    folder.ledger.stage = Stage.DONE
    folder.save()
    with pytest.raises(FileError, match="Another trainer is writing"):
        SearchFolder(Path("search"), "Toy", {"env": "Toy"}, 60)
    folder.close()

    with closing(SearchFolder(Path("search"), "Toy", {"env": "Toy"}, 60)) as same:
        assert (same.ledger, same.result) == (folder.ledger, folder.result)
    with closing(SearchFolder(Path("search"), "Toy", {"env": "Toy"}, 120)) as longer:
        assert longer.ledger.stage is Stage.TRIALS
        assert longer.ledger.outcomes == folder.ledger.outcomes[:1]
        assert longer.result != folder.result
        assert seed_for(0, longer.ledger, Stage.VERDICT) != seed_for(0, same.ledger, Stage.VERDICT)
    Path("search/search.json").write_text('{"format": 1, "outcomes": 3}')
    with pytest.raises(FileError, match="is damaged"):
        SearchFolder(Path("search"), "Toy", {"env": "Toy"}, 120)


def test_a_broken_rule_fails_before_any_trial():
    with pytest.raises(TrainingError, match="ZeroDivisionError"):
        paceline.tune(Toy, 30, baseline=lambda obs: 1 // 0, workers=1, out="search", quiet=True)
    assert stored_runs("search") == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"minutes": 0}, "minutes must be above 0"),
        ({"minutes": float("nan")}, "minutes must be above 0"),
        ({"minutes": "2"}, "minutes must be above 0"),
        ({"trials": 1}, "trials must be"),
        ({"workers": 10**6}, "workers must be"),
        ({"baseline": 3}, "not a player"),
        ({"scenarios": [{"length": 2}]}, "kept back for the verdict"),
        ({"gama": 0.9}, "Did you mean 'gamma'"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(arguments, message):
    with pytest.raises(OptionError, match=message):
        paceline.tune(Toy, **arguments)
    assert os.listdir() == []


def test_a_folder_with_other_files_is_left_alone():
    Path("search/work").mkdir(parents=True)
    with pytest.raises(FileError, match="not empty"):
        paceline.tune(Toy, out="search")
    assert Path("search/work").exists()


def test_without_optuna_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(paceline.PacelineError, match=r"pip install '\.\[tune\]'"):
        paceline.tune(Toy)
