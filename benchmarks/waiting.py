"""How long a user waits with default options, in the working tree and at an earlier commit.

`first-run` and `default-run` time whole commands, with an empty and with a filled kernel cache.
`score` times a run from its call until its policy first reaches a score. The policy is scored
after every fifth more steps, and the clock stands still meanwhile. Round N trains with seed N.
On an applied task the score is that of its tuned rule, which in these tasks is not optimal.
A run that never reaches its score counts with its whole time, which flatters it.
"""

import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

from benchmarks import ROOT
from benchmarks.common import flags
from benchmarks.common.processes import PACELINE, run
from benchmarks.common.rounds import alternating, gather, in_rounds, median_and_range
from benchmarks.common.tables import print_table
from benchmarks.release import call_on, on_path, unpack

# The score to reach, and how many episodes measure it. An applied task lists only the episodes.
GYMNASIUM = {"LunarLander-v3": (200, 10), "Hopper-v5": (2000, 3)}
APPLIED = {"inventory": 100, "battery": 100, "pricing": 1000}
FLAGS = [
    flags.flag("commit", "the commit to compare with", metavar="COMMIT"),
    flags.some_of("--parts", ("first-run", "default-run", "score")),
    flags.some_of("--tasks", (*GYMNASIUM, *APPLIED)),
    flags.ROUNDS,
]
FIRST_LOOK, GROWTH = 8000, 1.2


def main(commit: str, parts: list[str], tasks: list[str], rounds: int) -> None:
    sides = {commit: unpack(commit), "working tree": ROOT / "src"}
    seconds: dict[tuple[str, str], list[float]] = {}
    for part, timer in (("first-run", time_first_run), ("default-run", time_default_run)):
        if part in parts:
            trials = {(part, side): partial(timer, source) for side, source in sides.items()}
            seconds |= in_rounds(trials, rounds)
    for task in tasks if "score" in parts else []:
        seconds |= gather(
            ((task, side), time_on(sides[side], task, 1 + turn // 2))
            for turn, side in enumerate(alternating(sides, rounds))
        )
    rows, shares = [], {}
    for name in dict.fromkeys(name for name, _ in seconds):
        old, new = (seconds[name, side] for side in sides)
        shares[name] = median(new) / median(old)
        rows.append(
            [name, *(median_and_range(own, 1) for own in (old, new)), f"{shares[name]:.2f}"]
        )
    print_table(["", *sides, "Tree over commit"], rows, "Seconds: median (min-max)")
    if "score" in parts:
        sooner = 1 / geometric_mean(shares[task] for task in tasks)
        print(f"The tree reaches the scores {sooner:.2f} times as soon, as a geometric mean.")


def time_command(source: Path, *words: object, **variables: str) -> float:
    began = time.perf_counter()
    run(*PACELINE, "train", "CartPole-v1", *words, env=on_path(source) | variables)
    return time.perf_counter() - began


def time_first_run(source: Path) -> float:
    with tempfile.TemporaryDirectory() as cache:
        return time_command(source, "--steps", 60_000, NUMBA_CACHE_DIR=cache)


def time_default_run(source: Path) -> float:
    time_command(source, "--steps", 30_000)  # fills the cache
    with tempfile.TemporaryDirectory() as folder:
        seconds = time_command(source, "--out", Path(folder, "run"))
        score = call_on(source, "waiting:score_of", str(Path(folder, "run")))
    print(f"That run scores {score:.0f}.")
    return seconds


def score_of(folder: str) -> float:
    import paceline

    return paceline.evaluate(paceline.load(folder), "CartPole-v1", episodes=10).mean_return


def time_to_goal(task: str, seed: int) -> tuple[float, int | None]:
    import paceline

    if task in GYMNASIUM:
        env, (goal, episodes) = task, GYMNASIUM[task]
    else:
        from benchmarks.applied.registry import TASKS

        env, episodes = TASKS[task].env, APPLIED[task]
        goal = paceline.evaluate(TASKS[task].rule, env, episodes=episodes, seed=1000).mean_return
    paceline.train(env, steps=3000, quiet=True)  # compiles, which is not timed here
    began, next_look = time.perf_counter(), FIRST_LOOK
    with paceline.Trainer(env, seed=seed, quiet=True) as trainer:
        for row in trainer:
            if row["TotalEnvInteracts"] >= next_look:
                stopped, next_look = time.perf_counter(), GROWTH * row["TotalEnvInteracts"]
                result = paceline.evaluate(trainer.policy, env, episodes=episodes, seed=1000)
                if result.mean_return >= goal:
                    return stopped - began, row["TotalEnvInteracts"]
                began += time.perf_counter() - stopped
    return time.perf_counter() - began, None


def time_on(source: Path, task: str, seed: int) -> float:
    seconds, steps = call_on(source, "waiting:time_to_goal", task, seed)
    print(f"Reached after {steps:,} steps." if steps else "Never reached.", flush=True)
    return seconds
