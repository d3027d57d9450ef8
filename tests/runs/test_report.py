"""Several seeds, and the HTML report."""

from html.parser import HTMLParser
from pathlib import Path

import numpy as np
from toys import TOYS, Toy, saved_arrays, train

import paceline
from paceline.cli import main
from paceline.runs.report.past_run import read_runs
from paceline.runs.report.settings import Band, group_settings


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= dict(attributes).keys()

    def handle_data(self, text):
        self.texts.append(text)


def test_seeds_of_one_setting_make_one_band_and_differences_are_listed():
    small = [f"{TOYS}:Drift", "--steps", "256", "--num-envs", "2", "--rollout-len", "32"]
    assert main(["train", *small, "--seeds", "2", "--seed", "5", "--out", "all/a"]) == 0
    assert main(["train", *small, "--lr", "0.01", "--out", "all/b"]) == 0
    assert saved_arrays("all/a/seed-5") != saved_arrays("all/a/seed-6")

    first, second = group_settings(read_runs([Path("all")])[0])
    assert (first.label, len(first.runs)) == ("a", 2)
    assert second.options == {"lr": "0.01", "vf_lr": "0.01"}
    assert main(["report", "all"]) == 0
    page = Page("report.html")
    assert {"0.01", "vf_lr", "Return by time", "KL", "Waiting"} <= set(page.texts)
    assert page.tags.count("polygon") >= 2 * page.tags.count("svg") == 22
    assert not page.attributes & {"src", "href"}


def test_a_band_counts_each_run_only_as_far_as_it_went():
    band = Band.of([np.array([[0.0, 10], [0, 10]]), np.array([[0.0, 5], [4, 9]])])
    assert (band.low[0], band.mean[0], band.high[0]) == (0, 2, 4)
    assert (band.low[-1], band.mean[-1], band.high[-1]) == (10, 10, 10)


def test_no_line_joins_the_end_of_one_run_to_the_start_of_another():
    band = Band.of([np.array([[0.0, 1], [0, 10]]), np.array([[9.0, 10], [0, 10]])])
    assert [(piece.mean[0], piece.mean[-1]) for piece in band.pieces()] == [(0, 10), (0, 10)]


def test_users_text_stays_text_and_odd_runs_are_shown():
    markup = '"><script>alert(1)</script>'

    class Odd(paceline.Algorithm):
        def metrics(self, steps, options):
            return {markup: 1}

    train(lambda note: Toy(999), algo=Odd, env_kwargs={"note": markup}, out="runs/<b>", steps=1)
    train(Toy, algo="vpg")
    assert main(["report", "runs", "--out", "odd.html"]) == 0
    page = Page("odd.html")
    assert not {"script", "b"} & set(page.tags)
    assert markup in page.texts
    assert "nan" not in Path("odd.html").read_text()
    assert main(["report", "nowhere"]) == 1
