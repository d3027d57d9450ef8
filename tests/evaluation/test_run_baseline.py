"""`baseline` in a run, on the command line, and as a notebook shows it."""

import csv
import json
import pickle
from pathlib import Path

import pytest
from gymnasium.vector import SyncVectorEnv
from toys import Drift, TakeTurns, Toy, saved_arrays, timeless, train

import paceline
from paceline import PacelineError, evaluate
from paceline.cli import main
from paceline.runs.comparison import Comparison
from paceline.runs.folder import RunFolder
from paceline.runs.step_sample import read_sample

RULES = """
from toys import Toy

class Paid(Toy):
    def pay(self, action):
        return float(action * self.length + self.np_random.normal())

def never(obs):
    return 0

def always(obs):
    return 1
"""


def rest(obs):
    return {"push": [0.0], "side": 0}


def stored(run):
    return Comparison.read(RunFolder(Path(getattr(run, "path", run))))


def test_a_run_ends_with_its_gain_and_trains_as_it_would_without(capsys):
    plain = train(Drift, eval_every=128)
    run = train(Drift, eval_every=128, baseline=rest, quiet=False)
    assert saved_arrays(run) == saved_arrays(plain)
    assert str(timeless(run)) == str(timeless(plain))
    assert plain.gain is plain.gain_interval is stored(plain) is None

    comparison = stored(run)
    again = evaluate(run.policy, Drift, len(comparison.returns), comparison.seed, baseline=rest)
    assert (run.gain, run.gain_interval) == (pytest.approx(again.gain), again.gain_interval)
    assert pickle.loads(pickle.dumps(run)).gain == run.gain
    assert not set(comparison.returns) & set(evaluate(run.policy, Drift, 10, seed=0).returns)
    answer = str(run).partition(";")[0]
    for text in (capsys.readouterr().out, (run.path / "run.log").read_text()):
        assert "The rule, rest, has a mean return of" in text
        assert f"The policy is {answer}" in text
    assert read_sample(RunFolder(run.path).rule_sample)
    assert read_sample(RunFolder(plain.path).sample)


@pytest.mark.parametrize("make", [Drift, lambda: SyncVectorEnv([Drift] * 4)])
def test_one_simulator_is_enough(make):
    runs = [train(make(), num_envs=None, baseline=baseline) for baseline in (None, rest)]
    assert saved_arrays(runs[0]) == saved_arrays(runs[1])
    assert runs[1].gain is not None


@pytest.mark.parametrize(
    ("rule", "error", "message"),
    [
        (lambda obs: 0, PacelineError, "baseline played.*mask forbids"),
        (lambda obs: obs["stock"], IndexError, "While the baseline played"),
        ("nowhere", PacelineError, "no policy at"),
    ],
)
def test_a_faulty_rule_is_found_before_anything_is_written(rule, error, message):
    with pytest.raises(error, match=message):
        train(TakeTurns, baseline=rule, out="run")
    assert not Path("run").exists()


def test_a_resume_keeps_the_measurement_until_the_task_or_the_rule_changes():
    Path("rules.py").write_text(RULES)
    run = train("rules.py:Paid", baseline=lambda obs: 0, callback=lambda row: False)
    first = stored(run)
    assert first.steps == 64

    def resume(steps, **options):
        return stored(paceline.resume(run.path, steps=steps, quiet=True, **options))

    second = resume(2000)  # with these steps, a new measurement would have more episodes
    assert (second.rule_returns, second.steps) == (first.rule_returns, 2048)
    with pytest.raises(PacelineError, match=r"env_kwargs changed.*baseline="):
        resume(2100, env_kwargs={"length": 3})
    always = resume(2100, baseline="rules.py:always")
    assert (always.name, min(always.rule_returns) > 10) == ("always", True)
    assert resume(4000).rule_returns == always.rule_returns
    assert max(resume(4100, env_kwargs={"length": 1}).rule_returns) < 10


def test_an_interrupted_run_has_no_answer():
    run = train(Toy, baseline="random")

    def fail(row):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        paceline.resume(run.path, env=Toy, steps=1000, callback=fail)
    assert (run.gain, paceline.Run(run.path).gain) == (0, None)


def test_the_comparison_is_made_where_the_run_evaluates():
    with paceline.Trainer(
        Toy, steps=1, baseline="random", eval_env_kwargs={"length": 9}
    ) as trainer:
        next(iter(trainer))
    assert stored(trainer.run).on_eval_env
    assert set(stored(trainer.run).rule_returns) == set(stored(trainer.run).returns) == {9}


def test_a_policy_that_cannot_be_compared_is_still_returned(capsys):
    class Fragile(Toy):
        def pay(self, action):
            assert self.length == 5 or not Path("run/policy.safetensors").exists(), "it broke"
            return 1.0

    run = train(Fragile, baseline="random", eval_env_kwargs={"length": 2}, out="run")
    assert run.gain is None
    assert (
        "could not be compared with the rule. AssertionError: it broke" in capsys.readouterr().err
    )


def test_in_a_zero_sum_game_both_face_random_players():
    run = train("classic/tictactoe-v3", baseline=lambda obs, mask: mask.argmax())
    assert stored(run).against_random
    assert any(stored(run).rule_returns)


def test_a_copy_can_be_compared_with_its_teacher():
    assert paceline.imitate(rest, Drift, steps=200, epochs=1, baseline=rest, quiet=True).gain


def test_an_algorithm_keeps_an_option_of_the_same_name():
    class Mine(paceline.Algorithm):
        own_options = {"baseline": "mean"}  # noqa: RUF012

    assert train(Toy, algo=Mine, baseline="median").gain is None


def test_the_commands_take_a_baseline(capsys):
    Path("rules.py").write_text(RULES)
    small = ["--steps", "64", "--num-envs", "4", "--rollout-len", "16", "--actors", "0"]
    words = ["train", "rules.py:Paid", "--baseline", "rules.py:never", "--out", "a", "--seeds", "2"]
    assert main([*words, *small, "--workers", "1"]) == 0
    assert main(["train", "--config", "a/seed-1/config.toml", "--out", "b"]) == 0
    assert stored("b") == stored("a/seed-1")
    assert stored("b").label == stored("a/seed-0").label
    assert stored("b").rule_returns != stored("a/seed-0").rule_returns

    capsys.readouterr()
    assert main(["eval", "b", "--baseline", "a/seed-1", "--episodes", "2"]) == 0
    assert capsys.readouterr().out.startswith("The player is the same as the rule")
    Path("sizes.json").write_text(json.dumps([{"length": 1}, {"length": 3}]))
    words = ["eval", "rules.py:always", "--env", "rules.py:Paid", "--baseline", "rules.py:never"]
    assert (
        main([*words, "--episodes", "2", "--scenarios", "sizes.json", "--keep-steps", "s.csv"]) == 0
    )
    assert "the difference is +5.00" in capsys.readouterr().out
    rows = list(csv.DictReader(Path("s.csv").read_text().splitlines()))
    assert [row["episode"] for row in rows] == list("01222333")
    assert main([*words, "--scenarios", "[{"]) == 1
    assert "--scenarios is not valid JSON" in capsys.readouterr().err


def test_results_lead_with_the_answer_and_keep_text_as_text():
    class Marked(Toy):
        def info(self):
            return {"<b>cost": 1, **dict.fromkeys(map(str, range(50)), 0)}

        def pay(self, action):
            return action * (10 + self.np_random.random())

    def rule(obs):
        return 0

    rule.__qualname__ = "<b>rule"
    result = evaluate(lambda obs: 1, Marked, 500, baseline=rule, keep_steps=True)
    assert repr(result).startswith("<Evaluation: better than the rule by 52.")
    assert len(repr(result)) < 200
    assert str(evaluate(rule, Marked, 1)) == "mean return 0.00, with no interval; 1 episode"
    run = train(Marked, baseline=rule, out="<b>run")
    for shown in (result, result.baseline, run, train(Marked, out="<b>plain")):
        html = shown._repr_html_()
        assert "&lt;b&gt;" in html
        assert "<b>" not in html
        assert html.count("<tr>") < 15
        assert ("<svg" in html) == (shown is not result.baseline)
