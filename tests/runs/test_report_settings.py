"""How the report tells settings apart, names them, and shows their options."""

import re
from pathlib import Path

import pandas as pd
import pytest
from report_pages import table_after
from toys import TOYS, Toy, train

import paceline
from paceline.cli import main


@pytest.fixture(autouse=True)
def _without_charts(monkeypatch):
    """Drawing takes most of a report's time, and these tests read only its tables."""
    for drawing in ("chart", "what_it_does"):
        monkeypatch.setattr(f"paceline.runs.report.page.{drawing}", lambda *arguments: "")


class Lenient(Toy):
    def __init__(self, **arguments):
        super().__init__()

    def set_level(self, level):
        self.level = level


def table(heading):
    assert main(["report", "runs"]) == 0
    return table_after(Path("report.html").read_text(encoding="utf-8"), heading)


def test_runs_on_different_tables_are_different_settings():
    for seed, price in enumerate([1.5, 1.5, 2.5]):
        arguments = {"prices": pd.DataFrame({"price": [price]}), "fee": price * 2, "shop": "a"}
        train(Lenient, env_kwargs=arguments, steps=1, seed=seed, out=f"runs/{seed}")
    assert [
        (row["env_kwargs.prices"], row["env_kwargs.fee"]) for row in table("Options that differ")
    ] == [
        ("DataFrame(...) #1", "3.0"),
        ("DataFrame(...) #2", "5.0"),
    ]


@pytest.mark.parametrize("extra", [0, None, Path("no TOML")], ids=["toml", "json", "object"])
def test_only_the_arguments_that_differ_are_shown_and_never_a_secret(extra):
    for n in (1, 2):
        arguments = {
            "shared": "hush",
            "extra": extra,
            "apiKey": f"hush{n}",
            "pin": 987650 + n,
            "database": {"password": f"hush{n}", "pool": n},
            "address": f"postgres://me:hush{n}@db/shop",
            "flags": ["--token", f"hush{n}"],
            "id": f"hush4f9a0c77e1b25d{n}",
            "max_tokens": n,
            "note": f"<b>{n}</b>",
        }
        train(Lenient, env_kwargs=arguments, steps=1)
    shown = {
        name.removeprefix("env_kwargs."): text
        for name, text in table("Options that differ")[1].items()
    }
    assert not re.search("hush|98765[12]|<b>", Path("report.html").read_text(encoding="utf-8"))
    withheld = ("apiKey", "pin", "database.password", "address", "flags", "id")
    del shown["Setting"]
    assert shown == dict.fromkeys(withheld, "withheld #2") | {
        "database.pool": "2",
        "max_tokens": "2",
        "note": "<b>2</b>",
    }


def test_a_setting_has_its_folders_name_if_the_user_chose_one():
    folders = {
        0.1: ["runs/defaults/seed-0"],
        0.2: ["runs/tuned_s0", "runs/tuned_s1"],
        0.3: [None],
        0.4: ["runs/mixed-0", "runs/other"],
    }
    for lr, outs in folders.items():
        for seed, out in enumerate(outs):
            train(Toy, steps=1, lr=lr, seed=seed, out=out)
    assert [row["Setting"] for row in table("Learning curves")] == [
        "lr 0.3",
        "defaults",
        "lr 0.4",
        "tuned",
    ]


def test_what_a_loop_did_to_a_run_makes_it_another_setting():
    small = {"steps": 8, "num_envs": 1, "rollout_len": 8, "actors": 0, "quiet": True}
    for seed, (lr, level) in enumerate([(0.1, 1), (0.1, 1), (0.2, 1), (0.1, 2)]):
        with paceline.Trainer(Lenient, seed=seed, **small) as trainer:
            trainer.set(lr=lr)
            trainer.call_envs("set_level", level)
            list(trainer)
    assert [row["Seeds"] for row in table("Learning curves")] == ["2", "1", "1"]


def test_an_edited_environment_file_makes_another_setting_unless_only_comments_changed():
    for seed, edit in enumerate(["", "# A remark.", "Toy.pay = lambda self, action: 2.0"]):
        Path("mine.py").write_text(f"{TOYS.read_text()}\n{edit}\n")
        train("mine.py:Toy", steps=64, num_envs=1, rollout_len=64, seed=seed)
    assert [row["Seeds"] for row in table("Learning curves")] == ["2", "1"]
