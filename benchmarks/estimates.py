"""How often the intervals of `estimate` hold the truth, on simulated logs and on a real one."""

import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import paceline
from gymnasium.spaces import Discrete

from benchmarks.common import flags, logged_tasks
from benchmarks.common.logged_choices import KINDS
from benchmarks.common.tables import print_table

FLAGS = [
    flags.some_of("--parts", ["decisions", "tuning", "set-aside", "improved", "size"]),
    flags.number("--logs", 30, "of each kind of single decisions"),
    flags.flag("--seed", "of the first log", type=int, default=1000),
    flags.flag("--open-bandit", "the Open Bandit Dataset's obd/bts/men/men.csv", type=Path),
]
RUINOUS = 0.25  # A ruinous player loses at least this share of the logger's value.


def single_decisions(logs: int, seed: int) -> None:
    """A log that gets no answer counts as a miss."""
    results = {}
    for number, (name, kind) in enumerate(KINDS.items()):
        results[name] = []
        for trial in map(kind.trial, range(seed + number * logs, seed + (number + 1) * logs)):
            guess, plain = paceline.estimate(trial.player, trial.log), trial.weighted_rewards
            (low, high), reach = guess.interval, 1.96 * plain.std() / np.sqrt(len(plain))
            plain_holds = abs(plain.mean() - trial.truth) <= reach
            results[name].append([low <= trial.truth <= high, plain_holds, high - low, 2 * reach])
    results["all"] = [row for rows in results.values() for row in rows]
    table = []
    for name, rows in results.items():
        holds, plain_holds, widths, plain_widths = np.array(rows).T
        answered = ~np.isnan(widths)
        widths, plain_widths = widths[answered], plain_widths[answered]
        ratios = widths[plain_widths > 0] / plain_widths[plain_widths > 0]
        shares = [f"{flagged.mean():.1%}" for flagged in (answered, holds, plain_holds)]
        wider = [f"{widths.mean() / plain_widths.mean():.2f}", f"{ratios.mean():.2f}"]
        table.append([name, str(len(rows)), *shares, *wider])
    header = ["Kind", "Logs", "Answered", "Hold the truth", "Plain weights hold it"]
    print_table([*header, "Mean width over theirs", "Mean ratio"], table, "Single decisions")


def episodes(title: str, cases: dict[str, logged_tasks.Case], seed: int) -> None:
    table, holds, flattered = [], [], []
    for name, case in cases.items():
        log, logger = case.log(seed), case.truth()
        for label, player in case.players.items():
            guess, truth = paceline.estimate(player, log, case.gamma), case.truth(player)
            table.append([f"{name}: {label}", *_figures(guess, truth, logger)])
            if guess.supported:
                holds.append(guess.interval[0] <= truth <= guess.interval[1])
            if truth < logger - RUINOUS * abs(logger):
                flattered.append(guess.value > guess.logged)
    print_table(["Log: player", *_HEADER], table, title)
    print(
        f"{len(holds)} of {len(table)} pairs got an answer, and {sum(holds)} of those hold the "
        f"truth. {sum(flattered)} of {len(flattered)} ruinous players got a value above the "
        "logger's.\n"
    )


def improved_plant(seed: int) -> None:
    table = []
    for name in ("plant, noise 3", "plant, noise 10"):
        case = logged_tasks.TUNING[name]
        log = case.log(seed)
        policy = paceline.improve(log, quiet=True).policy
        guess = paceline.estimate(policy, log, case.gamma)
        table.append([name, *_figures(guess, case.truth(policy.act), case.truth())])
    print_table(["Log", *_HEADER], table, "Policies from improve")


def size() -> None:
    table = []
    for rows in (100_000, 1_000_000):
        decisions = replace(KINDS["rare clicks"], rows=rows).trial(0)
        plant = replace(logged_tasks.TUNING["plant, noise 10"], rows=rows)
        pairs = [("random", decisions.log), (decisions.player, decisions.log)]
        table.append([f"{rows:,}"])
        for player, log in [*pairs, (plant.players["gain 2"], plant.log(0))]:
            began = time.process_time()
            paceline.estimate(player, log)
            table[-1].append(f"{time.process_time() - began:.1f}")
    header = ["Rows", 'Decisions, "random"', "Decisions, a function", "Episodes, a function"]
    print_table(header, table, "Seconds of CPU time")


def real_clicks(path: Path) -> None:
    log = paceline.read_log(
        path,
        observation=["position", *(f"user_feature_{number}" for number in range(4))],
        action="item_id",
        reward="click",
        probability="propensity_score",
        action_space=Discrete(34),
    )
    print(f"## Open Bandit\n\n{paceline.estimate('random', log)}\n")


_HEADER = ["Truth", "Estimate", "Interval", "Logger's truth", "Logged"]


def _figures(guess: paceline.Estimate, truth: float, logger: float) -> list[str]:
    answer = [f"{guess.value:.4g}", "{:.4g} to {:.4g}".format(*guess.interval)]
    if not guess.supported:
        answer = ["cannot tell", ""]
    return [f"{truth:.4g}", *answer, f"{logger:.4g}", f"{guess.logged:.4g}"]


def main(parts: list[str], logs: int, seed: int, open_bandit: Path | None) -> None:
    if "decisions" in parts:
        single_decisions(logs, seed)
    if "tuning" in parts:
        episodes("Episodes: tasks that the constants were chosen on", logged_tasks.TUNING, seed)
    if "set-aside" in parts:
        episodes("Episodes: other tasks", logged_tasks.SET_ASIDE, seed)
    if "improved" in parts:
        improved_plant(seed)
    if "size" in parts:
        size()
    if open_bandit:
        real_clicks(open_bandit)
