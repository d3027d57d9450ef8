"""A Server inside a program whose loop never waits, against `paceline serve` beside it.

The same agent plays as fast as it can, with default options, until the server has learned from
its steps. The time runs from the agent's first step, so it leaves out starting Python.
"""

import time
from functools import partial
from statistics import median

import gymnasium
import paceline

from benchmarks.common import flags
from benchmarks.common.processes import calling, run
from benchmarks.common.rounds import in_rounds, median_and_range
from benchmarks.common.server import serving
from benchmarks.common.tables import print_table

# Environment, algorithm and steps.
TASKS = {
    "cartpole": ("CartPole-v1", "ppo", 400_000),
    "acrobot": ("Acrobot-v1", "ppo", 400_000),
    "cartpole-dqn": ("CartPole-v1", "dqn", 400_000),
    "pendulum-sac": ("Pendulum-v1", "sac", 100_000),
}
WARM_UP_STEPS = 5000
FLAGS = [flags.some_of("--tasks", TASKS), flags.ROUNDS]


def main(tasks: list[str], rounds: int) -> None:
    rows = []
    for task in tasks:
        env, algo, steps = TASKS[task]
        measure("inside", env, algo, WARM_UP_STEPS)  # compiles the kernels
        ways = {way: partial(measure, way, env, algo, steps) for way in ("beside", "inside")}
        seconds = in_rounds(ways, rounds)
        ratios = [a / b for a, b in zip(seconds["inside"], seconds["beside"], strict=True)]
        times = [f"{median(seconds[way]):.1f}" for way in ways]
        rows.append([task, f"{steps:,}", *times, median_and_range(ratios, 2)])
    header = ["Task", "Steps", "Seconds, paceline serve", "Seconds, Server"]
    print_table([*header, "Ratio: median (min-max)"], rows)


def measure(way: str, env: str, algo: str, steps: int) -> float:
    return run(*calling(f"relay_inside:{way}", env, algo, steps))


def inside(env: str, algo: str, steps: int) -> float:
    options = {"algo": algo, "steps": steps}
    with paceline.Server(spaces_from=env, address="127.0.0.1:0", **options) as server:
        return seconds_to_teach(server.address, env)


def beside(env: str, algo: str, steps: int) -> float:
    with serving("--algo", algo, env=env, steps=steps) as server:
        return seconds_to_teach(server.address, env)


def seconds_to_teach(address: str, env_id: str) -> float:
    env = gymnasium.make(env_id)
    env.reset(seed=0)
    with paceline.Agent(address, seed=0) as agent:
        began = time.perf_counter()
        while not agent.status.finished:
            episode, (obs, _) = agent.episode(), env.reset()
            terminated = truncated = False
            while not (terminated or truncated):
                obs, reward, terminated, truncated, _ = env.step(episode.act(obs))
                episode.reward(reward)
            if terminated:
                episode.end()
            else:
                episode.truncate(obs)
        return time.perf_counter() - began
