"""How the report scores and compares settings, and its evaluation and info charts."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from report_pages import chart_titles, table_after, write_run
from scipy import stats
from toys import Toy, train

from paceline.cli import main
from paceline.runs.report.estimates import interquartile_mean, margin_of
from paceline.runs.report.past_run import read_runs
from paceline.runs.report.settings import group_settings


def write_seeds(name, scores, column="AverageEpRet", **options):
    for seed, score in enumerate(scores):
        write_run(f"{name}{seed}", {column: [0, score]}, seed=seed, **options)


def report():
    """The page, and its table of scores as a dict for each setting."""
    assert main(["report", "runs"]) == 0
    page = Path("report.html").read_text(encoding="utf-8")
    return page, table_after(page, "Learning curves")


@pytest.mark.parametrize(
    ("scores", "expected"),
    [([7], 7), ([1, 2, 9], 4), ([100, 1, 3, -50], 2), ([9, 1, 2, 3, 7, 8, 5, 1e9, -1e9], 5)],
)
def test_the_interquartile_mean_drops_a_quarter_at_each_end(scores, expected):
    assert interquartile_mean(scores) == expected


@pytest.mark.parametrize("failing", [0, 0.5])
def test_the_interval_of_five_seeds_holds_the_true_score_95_times_in_100(failing):
    random = np.random.default_rng(0)
    trials = random.normal(0, 0.05, (600, 5)) + (random.random((600, 5)) >= failing)
    held = [abs(interquartile_mean(s) - (1 - failing)) <= margin_of(s) for s in trials.tolist()]
    assert 0.92 < np.mean(held) < 0.985


def test_a_seed_that_failed_widens_a_difference_to_welchs_interval():
    scores, baseline = [-50, 4, 5, 6, 7, 8, 9, 10], [0, 1, 2, 3, 30]
    welchs = stats.ttest_ind(scores, baseline, equal_var=False).confidence_interval()
    assert 2 * margin_of(scores, baseline) == pytest.approx(np.ptp(welchs))


def test_intervals_repeat_whatever_the_order_and_need_five_seeds():
    scores = np.random.default_rng(0).normal(size=9).tolist()
    assert interquartile_mean(scores) == interquartile_mean(scores[::-1])
    assert margin_of(scores) == margin_of(scores[::-1])
    assert margin_of(scores[:5])
    assert margin_of(scores[:4]) is None
    assert margin_of(scores, scores[:4]) is None
    assert margin_of(scores, scores) > 0.1


def test_settings_are_compared_with_the_first_that_is_scored_alike():
    write_seeds("a", [20] * 7 + [60], lr=1)
    write_seeds("b", [50] * 5, lr=2)
    write_seeds("c", [10, 30], lr=3)
    write_seeds("d", [70], env="Other-v0")
    write_seeds("e", [80], "AverageTestEpRet", lr=4)
    page, rows = report()
    assert [(row["Score (IQM)"], row["Difference"], row["Seeds"]) for row in rows] == [
        ("20.0 (8.18 to 31.8)", "", "8"),
        ("50.0 (50.0 to 50.0)", "+30.0 (+18.2 to +41.8)", "5"),
        ("20.0 (too few seeds)", "+0.00 (too few seeds)", "2"),
        ("70.0 (too few seeds)", "", "1"),
        ("80.0 (too few seeds)", "", "1"),
    ]
    assert "may be luck" in page


def test_a_seed_counts_once_however_often_it_was_run():
    for copy in "abcde":
        write_seeds(copy, [10])
    write_run("short", {"AverageEpRet": [30]}, seed=1)
    page, (row,) = report()
    assert (row["Score (IQM)"], row["Seeds"]) == ("20.0 (too few seeds)", "2")
    assert table_after(page, "<h2>Runs")[0]["Steps"] == "1 to 2"


def test_evaluations_give_the_score_and_sparse_or_late_columns_are_drawn():
    gap, markup = float("nan"), "Info/<script>&"
    columns = {
        "AverageEpRet": [1, 1, 1, 1, 1],
        "AverageTestEpRet": [gap, 20, gap, 40, gap],
        "TestEpLen": [gap, 9, gap, 9, gap],
        markup: [gap, gap, gap, gap, 1],
        "Sum/cost": [gap, 1, 2, 3, 4],
        "Info/never": [gap] * 5,
    }
    write_run("a", columns, seed=0)
    write_run("b", {"AverageEpRet": [1], "AverageTestEpRet": [gap]}, seed=1)
    page, (row,) = report()
    assert (row["Score (IQM)"], row["Returns of"]) == ("40.0 (too few seeds)", "evaluation")
    assert chart_titles(page) == [
        *("Evaluation return by steps", "Evaluation return by time"),
        *("Return by steps", "Return by time", markup, "Sum/cost", "TestEpLen"),
    ]
    assert "<script" not in page
    assert "nan" not in page


def test_warm_starts_are_grouped_by_their_policy_and_not_by_its_place():
    one, other = (train(Toy, steps=1, seed=seed) for seed in (0, 1))
    shutil.copytree(one.path, "moved")
    for seed, start in enumerate([one.path, "moved", one.policy, other.policy]):
        train(Toy, steps=1, seed=seed, init_from=start, out=f"warm/{seed}")
    settings = group_settings(read_runs([Path("warm")])[0])
    assert [len(setting.runs) for setting in settings] == [3, 1]

    Path("warm/3/init.safetensors").write_text("damaged")
    runs, (fault,) = read_runs([Path("warm")])
    assert (len(runs), "init.safetensors" in fault) == (4, True)


def test_every_episode_counts_the_same_in_a_score():
    returns, episodes = [0] * 27 + [500, 10, 10, 10], [1] * 27 + [49, 1, 0, 0]
    write_run("a", {"AverageEpRet": returns, "Episodes": episodes})
    (row,) = report()[1]
    assert row["Score (IQM)"].startswith("490.2 ")


def test_close_scores_and_many_settings_can_be_told_apart():
    for number in range(9):
        write_run(f"s{number}", {"AverageEpRet": [1e6, 1e6 + 10 * number]}, lr=number)
    write_seeds("t", [100.01, 100.02, 100.03, 100.04, 100.05], env="Other-v0")
    page, rows = report()
    assert rows[-1]["Score (IQM)"] == "100.030 (100.007 to 100.053)"
    assert len(set(re.findall(r"fill: (#\w+); fill-opacity", page))) == 10


def test_a_server_is_no_baseline_for_an_environment():
    write_run("a", {"AverageEpRet": [1]}, spaces={"agent": {"agents": ["agent"]}})
    config = Path("runs/a/config.toml")
    config.write_text(config.read_text().replace('env = "Toy-v0"', ""))
    write_run("b", {"AverageEpRet": [2]})
    assert [row.get("Difference") for row in report()[1]] == [None, None]
