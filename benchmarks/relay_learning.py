"""What a server learns from four agent processes, or with sac from one slow one.

The final policy is scored on 100 deterministic episodes.
"""

import sys
import time
from contextlib import ExitStack
from statistics import fmean

import paceline

from benchmarks import ROOT
from benchmarks.common import flags
from benchmarks.common.processes import running
from benchmarks.common.returns import moving_returns
from benchmarks.common.server import serving
from benchmarks.common.tables import print_table
from benchmarks.contenders.ours import train_quietly

AGENT = ROOT / "examples" / "relay" / "gym_agent.py"
# Environment, algorithm, steps and goal.
TASKS = {
    "cartpole": ("CartPole-v1", "ppo", 200_000, 475),
    "cartpole-reinforce": ("CartPole-v1", "reinforce", 300_000, 450),
    "lunar": ("LunarLander-v3", "ppo", 400_000, 200),
    "pendulum-sac": ("Pendulum-v1", "sac", 15_000, -200),
}
SLOW_AGENT = ("--rate", 200)
JUDGED_EPISODES = 50
FLAGS = [
    flags.some_of("--tasks", TASKS),
    flags.flag("--seeds", "one run for each", nargs="+", type=int, default=[0, 1, 2]),
    flags.flag("--local", "also run paceline.train on the same options", action="store_true"),
]


def main(tasks: list[str], seeds: list[int], local: bool) -> None:
    trainers = {"server": taught} | ({"local": trained_locally} if local else {})
    rows = []
    for task in tasks:
        for seed in seeds:
            for where, train in trainers.items():
                began = time.perf_counter()
                run, played = train(task, seed)
                seconds = f"{time.perf_counter() - began:.0f}"
                rows.append([task, where, str(seed), f"{played:,}", seconds, *judge(task, run)])
                print(*rows[-1], file=sys.stderr)
    header = ["Task", "Run", "Seed", "Steps played", "Seconds", "Steps learned"]
    print_table([*header, "To the goal", "Mean lag", "Score"], rows)


def taught(task: str, seed: int) -> tuple[paceline.Run, int]:
    env, algo, steps, _ = TASKS[task]
    with (
        serving("--algo", algo, "--seed", seed, env=env, steps=steps) as server,
        ExitStack() as stack,
    ):
        count, pace = (1, SLOW_AGENT) if algo == "sac" else (4, ())
        command = [sys.executable, AGENT, env, server.address, *pace, "--seed"]
        agents = [stack.enter_context(running(*command, 4 * seed + n)) for n in range(count)]
        server.process.communicate()
        played = sum(int(agent.communicate(timeout=30)[0].split()[1]) for agent in agents)
        return paceline.Run(server.path), played


def trained_locally(task: str, seed: int) -> tuple[paceline.Run, int]:
    env, algo, steps, _ = TASKS[task]
    run = train_quietly(env, algo=algo, steps=steps, seed=seed)
    return run, int(run.history[-1]["TotalEnvInteracts"])


def judge(task: str, run: paceline.Run) -> list[str]:
    env, _, _, goal = TASKS[task]
    score = paceline.evaluate(run.policy, env, episodes=100, seed=0).mean_return
    lag = fmean(row["PolicyLag"] for row in run.history)
    learned = run.history[-1]["TotalEnvInteracts"]
    return [f"{learned:,}", steps_to(goal, run), f"{lag:.1f}", f"{score:.1f}"]


def steps_to(goal: float, run: paceline.Run) -> str:
    """Steps learned from when the latest training episodes first averaged `goal`."""
    reached = (row for row, mean in moving_returns(run.history, JUDGED_EPISODES) if mean >= goal)
    return next((f"{row['TotalEnvInteracts']:,}" for row in reached), "never")
