"""The guide's code at a small size, its simulator, and the examples that it links to."""

import re
import runpy
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[1]


def run_example(name):
    return runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


def test_the_guide_runs_from_the_rule_to_an_exported_policy(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    page, names = (ROOT / "docs/guide.md").read_text(encoding="utf-8"), {}
    for code in re.findall(r"^```py\n(.*?)^```", page, re.DOTALL | re.MULTILINE):
        if "paceline.tune(" not in code:  # it takes minutes, and has tests of its own
            exec(code, names)
        names |= {"STEPS": 3_500, "SEEDS": 2, "EPISODES": 2}

    report = Path("shop.html").read_text(encoding="utf-8")
    assert all(text in report for text in ("than the rule", "Info/fill_rate"))
    assert names["result"].gain < 0  # two updates cannot beat the rule
    assert names["orders"].tolist() == names["policy"].act_batch(names["stock"])


def test_an_order_is_sold_after_the_lead_time_and_unmet_demand_is_lost():
    env = run_example("inventory.py")["Inventory"](days=5)
    env.reset(seed=0)
    env.demands = [2, 9, 5, 5, 7]
    steps = [env.step(order) for order in (8, 0, 0, 0, 0)]
    observations, rewards, terminated, truncated, infos = zip(*steps, strict=True)
    assert np.array(observations)[:, 0].tolist() == [8, 5, 5, 8, 1]
    assert rewards == (-3, -4, 0, 0, -1)
    assert (any(terminated), truncated) == (False, (False,) * 4 + (True,))
    assert infos[-1] == {"holding_cost": 1, "lost_sales": 0, "fill_rate": 27 / 28}


def test_the_curriculum_climbs_to_the_real_task():
    history = run_example("curriculum.py")["trainer"].run.history
    levels = [row["Level"] for row in history]
    assert (levels, set(levels)) == (sorted(levels), {0, 1, 2})
    assert history[-1]["AverageTestEpRet"] > 100  # a random policy gets 22


def test_mlflow_gets_every_row_and_the_policy(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{Path('mlflow.db').absolute()}")
    pytest.importorskip("mlflow")
    history = run_example("mlflow_logging.py")["run"].history
    with closing(sqlite3.connect("mlflow.db")) as store:
        counts = dict(store.execute("select key, count(*) from metrics group by key"))
    assert (counts["KL"], counts["AverageTestEpRet"]) == (len(history), 3)
    assert list(Path("mlruns").glob("**/best.safetensors"))
