"""The working tree against an earlier commit: the same weights, and the same speed?

Each side runs in child processes, through the public interface alone. The exit status is 1 if any
case of `weights` differs or fails.
"""

import io
import itertools
import os
import subprocess
import tarfile
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import gymnasium
import numpy as np
from safetensors.numpy import load_file

from benchmarks import RESULTS, ROOT, BenchmarkError
from benchmarks.common import calls, evaluations, flags
from benchmarks.common.processes import GRACE_SECONDS, calling, run
from benchmarks.common.rounds import in_rounds, median_and_range
from benchmarks.common.server import serving
from benchmarks.common.tables import print_table
from benchmarks.common.workloads import MLP_WORKLOADS, SPREAD, WORKLOADS

CALLS = ("policy-act", "episode-act")
FLAGS = [
    flags.flag("commit", "the commit to compare with", metavar="COMMIT"),
    flags.some_of("--parts", ("weights", "speed", "evaluate")),
    flags.some_of("--workloads", (*MLP_WORKLOADS, *CALLS)),
    flags.ROUNDS,
    flags.seconds(3),
]
CLOCK_COLUMNS = ("Time", "StepsPerSec")

Arrays = dict[str, np.ndarray]
Outcome = tuple[Arrays, Arrays] | str  # the policy's tensors and the history, or a traceback


def main(commit: str, parts: list[str], workloads: list[str], rounds: int, seconds: float) -> None:
    sides = {commit: unpack(commit), "working tree": ROOT / "src"}
    differing = compare_weights(sides) if "weights" in parts else []
    if "speed" in parts:
        compare_speed(sides, workloads, rounds, seconds)
    if "evaluate" in parts:
        evaluations.compare(sides, call_on, rounds)
    if differing:
        raise BenchmarkError(f"{len(differing)} of {len(CASES)} cases differ or failed.")


def unpack(commit: str) -> Path:
    """The commit's source. It is kept, and with it the kernels that it compiles."""
    name = git("rev-parse", "--verify", f"{commit}^{{commit}}").decode().strip()
    source = RESULTS / "commits" / name
    if not source.exists():
        source.parent.mkdir(parents=True, exist_ok=True)
        with (
            tarfile.open(fileobj=io.BytesIO(git("archive", name, "src"))) as archive,
            tempfile.TemporaryDirectory(dir=source.parent) as folder,
        ):
            archive.extractall(folder)
            Path(folder, "src").rename(source)
    return source


def git(*words: str) -> bytes:
    done = subprocess.run(["git", *words], cwd=ROOT, capture_output=True)
    if done.returncode:
        raise BenchmarkError(f"git {' '.join(words)}: {done.stderr.decode().strip()}")
    return done.stdout


def on_path(source: Path) -> dict[str, str]:
    return {"PYTHONPATH": os.pathsep.join([str(source), os.environ["PYTHONPATH"]])}


def call_on(source: Path, function: str, *arguments: object, seconds: float = 0) -> Any:
    return run(*calling(function, *arguments), env=on_path(source), timeout=seconds + GRACE_SECONDS)


# Weights


def scalar_cartpole() -> gymnasium.Env:
    return gymnasium.make("CartPole-v1")


def cartpole_as_pixels() -> gymnasium.Env:
    def draw(obs: np.ndarray) -> np.ndarray:
        return np.resize(127 + 127 * np.tanh(obs), space.shape).astype(np.uint8)

    space = gymnasium.spaces.Box(0, 255, (40, 40, 3), np.uint8)
    return gymnasium.wrappers.TransformObservation(scalar_cartpole(), draw, space)


SMALL = {"seed": 1, "steps": 512, "num_envs": 4, "actors": 0, "max_episode_steps": 40}
BATCHES = {"rollout_len": 32, "epochs": 2, "minibatch_size": 64}
EPISODES = {"episodes_per_update": 4}
SPACES = {"discrete": scalar_cartpole, "continuous": "Pendulum-v1"}
ALGORITHMS = {"ppo": BATCHES, "reinforce": EPISODES, "vpg": EPISODES}
PPO = {"env": scalar_cartpole, **BATCHES}
REPLAY = {"steps": 400, "learning_starts": 100, "hidden": (32, 32)}
ON_BOTH_ENGINES = {
    "sac": REPLAY | {"env": "Pendulum-v1", "algo": "sac"},
    "dqn": REPLAY | {"env": scalar_cartpole, "algo": "dqn"},
    "lstm, discrete": PPO | {"model": "lstm"},
    "lstm, continuous": PPO | {"env": "Pendulum-v1", "model": "lstm", "hidden": (24, 16)},
    **{
        f"{algo}, {kind}": {"env": env, "algo": algo, **sizes}
        for algo, sizes in ALGORITHMS.items()
        for kind, env in SPACES.items()
    },
    "mappo, parallel": PPO | {"env": SPREAD, "algo": "mappo"},
    "mappo, turn-based": PPO | {"env": "classic/tictactoe-v3", "algo": "mappo"},
}
CASES = {
    **{
        f"{name}, lag {lag}, {engine}": options | {"max_lag": lag, "engine": engine}
        for name, options in ON_BOTH_ENGINES.items()
        for lag, engine in itertools.product((0, 1), ("fused", "torch"))
    },
    "lstm, images": PPO | {"env": cartpole_as_pixels, "model": "lstm", "hidden": (32,)},
    "lstm, mappo": PPO | {"env": SPREAD, "algo": "mappo", "model": "lstm"},
    "dqn, cnn": REPLAY | {"env": cartpole_as_pixels, "algo": "dqn", "steps": 160},
    "ppo, two threads": PPO | {"threads": 2, "rollout_len": 128, "minibatch_size": 256},
    "sac, two threads": REPLAY | {"env": "Pendulum-v1", "algo": "sac", "threads": 2},
    "cnn": PPO | {"env": cartpole_as_pixels, "model": "cnn", "hidden": (32,)},
    "vector environment": PPO | {"env": "CartPole-v1"},
    "actors=2": PPO | {"actors": 2, "max_lag": 1},
    "learners=2": PPO | {"learners": 2},
}


def train_cases() -> dict[str, Outcome]:
    import paceline

    outcomes: dict[str, Outcome] = {}
    for number, (name, options) in enumerate(CASES.items()):
        try:
            done = paceline.train(**SMALL | options, out=f"run-{number}", quiet=True)
        except Exception:
            outcomes[name] = traceback.format_exc(limit=-3)
            continue
        columns = [column for column in done.history[-1] if column not in CLOCK_COLUMNS]
        history = {column: np.array([row[column] for row in done.history]) for column in columns}
        outcomes[name] = load_file(done.path / "policy.safetensors"), history
    return outcomes


def compare_weights(sides: dict[str, Path]) -> list[str]:
    """Returns the cases that are not the same."""
    with ThreadPoolExecutor() as pool:
        outcomes = list(pool.map(partial(call_on, function="release:train_cases"), sides.values()))
    verdicts = {}
    for name in CASES:
        pair = [side[name] for side in outcomes]
        for side, outcome in zip(sides, pair, strict=True):
            if isinstance(outcome, str):
                print(f"## {name} failed on {side}\n\n```\n{outcome}```\n")
                verdicts[name] = ["failed", "failed"]
        if name not in verdicts:
            verdicts[name] = list(map(verdict, *pair))
    rows = [[name, *cells] for name, cells in verdicts.items()]
    print_table(["Case", "Weights", "History"], rows, "The same seed and options")
    return [name for name, cells in verdicts.items() if set(cells) != {"same"}]


def verdict(old: Arrays, new: Arrays) -> str:
    if odd := sorted(old.keys() ^ new.keys()):
        return f"different: only one has {odd[0]}"
    gaps = {}
    for name, before in old.items():
        after = new[name]
        if (before.shape, before.dtype) != (after.shape, after.dtype):
            return f"different: the shape or type of {name}"
        if before.tobytes() != after.tobytes():
            agreed = (before == after) | (np.isnan(before) & np.isnan(after))
            gap = np.abs(before[~agreed].astype(float) - after[~agreed])
            gaps[name] = np.where(np.isnan(gap), np.inf, gap).max(initial=0)
    if not gaps:
        return "same"
    worst = max(gaps, key=gaps.get)
    return f"different: by up to {gaps[worst]:.2g}, in {worst}"


# Speed


def training_rate(workload: str, max_lag: int, seconds: float) -> float:
    from benchmarks.contenders import ours

    return ours.measure(WORKLOADS[workload], seconds, max_lag=max_lag)


def call_time(call: str, seconds: float) -> float:
    import paceline

    if call == "policy-act":
        policy = paceline.train("CartPole-v1", steps=1, hidden=(64, 64), quiet=True).policy
        return calls.time_calls(partial(calls.play, policy.act), seconds).median
    with serving("--hidden", 64, 64) as server, paceline.Agent(server.address) as agent:
        return calls.time_calls(partial(calls.play_relayed, agent), seconds).median


def warm_up(workloads: list[str]) -> None:
    """Fills the kernel cache."""
    from benchmarks.contenders import ours

    for name in workloads:
        if name in CALLS:
            ours.train(WORKLOADS["cartpole"], steps=1)  # A server learns with the same kernels.
            call_time(name, 0)
        else:
            ours.train(WORKLOADS[name], steps=1)


def compare_speed(
    sides: dict[str, Path], workloads: list[str], rounds: int, seconds: float
) -> None:
    measures = {}
    for name in workloads:
        if name in CALLS:
            measures[f"{name}: us a call"] = ("release:call_time", name)
        else:
            for lag in (1, 0):
                measures[f"{name}, lag {lag}: steps/s"] = ("release:training_rate", name, lag)
    for source in sides.values():
        call_on(source, "release:warm_up", workloads)
    trials = {
        (label, side): partial(call_on, source, *measure, seconds, seconds=seconds)
        for label, measure in measures.items()
        for side, source in sides.items()
    }
    figures, rows = in_rounds(trials, rounds), []
    for label, (_, name, *_) in measures.items():
        old, new = (figures[label, side] for side in sides)
        cells = (median_and_range(own, digits=2 if name in CALLS else 0) for own in (old, new))
        rows.append([label, *cells, f"{median(new) / median(old):.2f}"])
    print_table(["", *sides, "Tree over commit"], rows, "Speed: median (min-max)")
