"""Has four agent processes teach a server, and scores the policy on 100 deterministic episodes.

With --local, `paceline.train` runs beside it on the same options. A Markdown report goes to stdout.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

import paceline

import machine
from relay_server import serving
from returns import moving_returns
from tables import markdown_table

AGENT = Path(__file__).resolve().parents[1] / "examples" / "relay" / "gym_agent.py"
# Environment, algorithm, steps and goal.
TASKS = {
    "cartpole": ("CartPole-v1", "ppo", 200_000, 475),
    "cartpole-reinforce": ("CartPole-v1", "reinforce", 300_000, 450),
    "lunar": ("LunarLander-v3", "ppo", 400_000, 200),
}
JUDGED_EPISODES = 50


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--local", action="store_true")
    args = parser.parse_args()
    rows = []
    for task in args.tasks:
        for seed in args.seeds:
            for where, train in [("server", taught), *[("local", local)] * args.local]:
                began = time.perf_counter()
                run, played = train(task, seed)
                seconds = f"{time.perf_counter() - began:.0f}"
                rows.append([task, where, str(seed), f"{played:,}", seconds, *judge(task, run)])
                print(*rows[-1], file=sys.stderr)
    header = ["Task", "Run", "Seed", "Steps played", "Seconds", "Steps learned"]
    header += ["To the goal", "Mean lag", "Score"]
    print(f"{machine.describe()}\n\n{markdown_table(header, rows)}")


def taught(task: str, seed: int) -> tuple[paceline.Run, int]:
    env, algo, steps, _ = TASKS[task]
    with serving("--algo", algo, "--seed", seed, env=env, steps=steps) as server:
        command = [sys.executable, AGENT, env, server.address, "--seed"]
        agents = [
            subprocess.Popen([*command, str(4 * seed + n)], stdout=subprocess.PIPE, text=True)
            for n in range(4)
        ]
        try:
            server.process.communicate()
            played = sum(int(agent.communicate(timeout=30)[0].split()[1]) for agent in agents)
        finally:
            for agent in agents:
                agent.kill()
        return paceline.Run(server.path), played


def local(task: str, seed: int) -> tuple[paceline.Run, int]:
    env, algo, steps, _ = TASKS[task]
    with tempfile.TemporaryDirectory() as out:
        run = paceline.train(env, algo=algo, steps=steps, seed=seed, out=out, quiet=True)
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


if __name__ == "__main__":
    main()
