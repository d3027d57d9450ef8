"""Several seeds, and the HTML report."""

import re
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from toys import TOYS, Toy, saved_arrays, train

import paceline
from paceline.cli import main
from paceline.runs.report.chart import Band, chart, colour
from paceline.runs.report.past_run import read_runs
from paceline.runs.report.settings import group_settings


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= dict(attributes).keys()

    def handle_data(self, text):
        self.texts.append(text)


def test_seeds_of_one_setting_make_one_band_and_differences_are_listed():
    small = [f"{TOYS}:Drift", "--steps", "256", "--num-envs", "2", "--rollout-len", "32"]
    seeds = ["--seeds", "2", "--seed", "5", "--workers", "1"]
    assert main(["train", *small, *seeds, "--out", "all/a"]) == 0
    assert main(["train", *small, "--lr", "0.01", "--out", "all/b"]) == 0
    assert saved_arrays("all/a/seed-5") != saved_arrays("all/a/seed-6")

    first, second = group_settings(read_runs([Path("all")])[0])
    assert (first.label, len(first.runs)) == ("a", 2)
    assert second.options == {"lr": "0.01", "vf_lr": "0.01"}
    assert main(["report", "all"]) == 0
    page = Page("report.html")
    assert {"0.01", "vf_lr", "Return by time", "KL", "Waiting"} <= set(page.texts)
    charts = (
        Path("report.html")
        .read_text(encoding="utf-8")
        .partition("Diagnostics")[2]
        .split("<svg")[1:]
    )
    assert len(charts) == 12
    shared = [drawn for drawn in charts if 'aria-label="Lr"' not in drawn]  # b's rate is fixed
    assert all(f"fill: {colour(index)}" in drawn for drawn in shared for index in (0, 1))
    assert not page.attributes & {"src", "href"}
    assert not re.search('href="[^#]', "".join(charts))


def band_of(*curves):
    return Band.of(np.array([x, y, np.ones(len(x))]) for x, y in curves)


def test_a_band_counts_each_run_only_as_far_as_it_went():
    band = band_of(([0, 10], [0, 10]), ([0, 5], [4, 9]))
    assert (band.low[0], band.mean[0], band.high[0]) == (0, 2, 4)
    assert (band.low[-1], band.mean[-1], band.high[-1]) == (10, 10, 10)


def test_no_line_joins_the_end_of_one_run_to_the_start_of_another():
    drawn = chart("", "", [band_of(([0, 1], [0, 10]), ([9, 10], [0, 10]))], 360, 190)
    (line,) = re.findall(r'<path d="([^"]*)"[^>]*stroke-width: 2', drawn)
    assert line.count("M") == 2


@pytest.mark.parametrize(
    ("ends", "some_ticks"),
    [([1e6, 1e6 + 80], {"1M", "1.00008M"}), ([-0.3, 0.3], {"-0.2", "0"}), ([0.1, 0.1], {"0.1"})],
)
def test_ticks_are_short_and_all_differ(ends, some_ticks):
    drawn = chart("", "", [band_of(([0, 5000], ends))], 360, 190)
    ticks = re.findall(r"text-anchor: end[^>]*>(.*?)<", drawn)
    assert len(set(ticks)) == len(ticks) >= 3
    assert some_ticks <= set(ticks)


def test_huge_early_losses_do_not_hide_the_gap_to_the_rule():
    bands = [band_of(([0, 1, 100], [-60_000, -1_500, -900]))]
    assert {"-1k", "-1.4k"} <= set(
        re.findall(">([^<]*)</text>", chart("", "", bands, levels=[-1000]))
    )


def test_a_chart_neither_reads_nor_changes_the_programs_matplotlib_settings():
    bands = [band_of(([0, 1], [0, 10]))]
    plain = chart("", "", bands, 360, 190)
    with matplotlib.rc_context({"text.usetex": True, "svg.fonttype": "path", "font.size": 30}):
        before = list(dict.items(matplotlib.rcParams))  # plain reading would choose a backend
        assert chart("", "", bands, 360, 190) == plain
        assert list(dict.items(matplotlib.rcParams)) == before


def test_only_a_report_imports_matplotlib_and_never_pyplot():
    train(Toy, steps=1)
    code = """if True:
        import sys
        from paceline.cli import main
        assert not {"matplotlib", "scipy.stats"} & sys.modules.keys()
        assert main(["report", "runs"]) == 0
        assert "matplotlib.figure" in sys.modules and "matplotlib.pyplot" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.filterwarnings("error")
def test_users_text_stays_text_and_odd_runs_are_shown():
    markup = '"><script>alert(1)</script>'
    names = [markup, "$cost$", "$\\bad{$", "_hidden", "得点"]

    class Odd(paceline.Algorithm):
        def metrics(self, steps, options):
            return dict.fromkeys(names, 1)

    train(lambda note: Toy(999), algo=Odd, env_kwargs={"note": markup}, out="runs/<b>", steps=1)
    train(Toy, algo="vpg")
    assert main(["report", "runs", "--out", "odd.html"]) == 0
    page = Page("odd.html")
    assert not {"script", "b"} & set(page.tags)
    assert set(names) <= set(page.texts)
    assert "nan" not in Path("odd.html").read_text(encoding="utf-8")
    assert main(["report", "nowhere"]) == 1
