"""What each seed scores with default options, in training and afterwards."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np
import paceline

from benchmarks.common import flags
from benchmarks.common.games import CONNECT_FOUR, LateReward, connect_four_scores, late_scores
from benchmarks.common.returns import moving_returns
from benchmarks.common.workloads import SPREAD
from benchmarks.contenders.ours import train_quietly

Env = str | Callable[[], Any]
Scores = dict[str, float]


def mean_return(policy: paceline.Policy, env: Env) -> Scores:
    return {"return": paceline.evaluate(policy, env, episodes=100).mean_return}


def on_gymnasiums(policy: paceline.Policy, env: str) -> Scores:
    return mean_return(policy, env.removeprefix("paceline/"))


def team_return(policy: paceline.Policy, env: Env) -> Scores:
    trained = paceline.evaluate(policy, env, episodes=300)
    at_random = paceline.evaluate(policy, env, 300, random_agents=list(trained.agent_returns))
    return {"return": trained.mean_return, "random team": at_random.mean_return}


def chasers_against_random_prey(policy: paceline.Policy, env: Env) -> Scores:
    trained = paceline.evaluate(policy, env, 300, random_agents=["agent_0"])
    at_random = paceline.evaluate(policy, env, 300, random_agents=list(trained.agent_returns))
    baseline = float(np.mean(at_random.agent_returns["adversary_0"]))
    return {"return": trained.mean_return, "random chasers": baseline}


def games_against_a_random_player(policy: paceline.Policy, env: Env) -> Scores:
    """500 games from each seat. An illegal move costs its player 1 and earns the other nothing."""
    result = paceline.evaluate(policy, env, 1000, opponents="random")
    wins, _, losses = np.sum(list(result.outcomes.values()), axis=0) / 10
    shares, sums = (
        {"won %": wins, "lost %": losses},
        np.sum(list(result.agent_returns.values()), axis=0),
    )
    return shares | {"illegal moves": np.count_nonzero(sums)}


def cartpole_without_velocities() -> gymnasium.Env:
    env = gymnasium.make("CartPole-v1")
    space = gymnasium.spaces.Box(env.observation_space.low[::2], env.observation_space.high[::2])
    return gymnasium.wrappers.TransformObservation(env, lambda seen: seen[::2], space)


def minigrid_from_pixels() -> gymnasium.Env:
    from minigrid.wrappers import ImgObsWrapper, RGBImgPartialObsWrapper

    return ImgObsWrapper(RGBImgPartialObsWrapper(gymnasium.make("MiniGrid-Empty-Random-6x6-v0")))


def minigrid_from_codes() -> gymnasium.Env:
    from minigrid.wrappers import ImgObsWrapper

    return ImgObsWrapper(gymnasium.make("MiniGrid-DoorKey-5x5-v0"))


@dataclass(frozen=True)
class LearningTask:
    env: Env
    options: Mapping[str, Any] = field(default_factory=dict)
    seeds: int = 3
    score: Callable[[paceline.Policy, Env], Scores] = mean_return


TASKS = {
    "cartpole": LearningTask("CartPole-v1", seeds=5),
    "cartpole-reinforce": LearningTask("CartPole-v1", {"algo": "reinforce"}),
    "cartpole-vpg": LearningTask("CartPole-v1", {"algo": "vpg"}, seeds=10),
    "acrobot": LearningTask("Acrobot-v1"),
    "pendulum": LearningTask("Pendulum-v1"),
    "double-pendulum": LearningTask("InvertedDoublePendulum-v5", seeds=5),
    "lunar": LearningTask("LunarLander-v3"),
    "lunar-lag1": LearningTask("LunarLander-v3", {"max_lag": 1}),
    "hopper": LearningTask("Hopper-v4"),
    "walker": LearningTask("Walker2d-v4"),
    "cheetah": LearningTask("HalfCheetah-v4"),
    "bipedal": LearningTask("BipedalWalker-v3", {"steps": 5_000_000}),
    "mountain-car": LearningTask("MountainCarContinuous-v0", {"steps": 300_000}, seeds=5),
    "cartpole-compiled": LearningTask("paceline/CartPole-v1", score=on_gymnasiums),
    "pendulum-compiled": LearningTask("paceline/Pendulum-v1", score=on_gymnasiums),
    "sac-pendulum": LearningTask("Pendulum-v1", {"algo": "sac", "steps": 15_000}),
    "sac-lunar": LearningTask("LunarLanderContinuous-v3", {"algo": "sac", "steps": 300_000}, 1),
    "sac-cheetah": LearningTask("HalfCheetah-v5", {"algo": "sac", "steps": 300_000}, 1),
    "dqn-cartpole": LearningTask("CartPole-v1", {"algo": "dqn", "steps": 100_000}),
    "dqn-acrobot": LearningTask("Acrobot-v1", {"algo": "dqn", "steps": 100_000}),
    "dqn-lunar": LearningTask("LunarLander-v3", {"algo": "dqn", "steps": 300_000}),
    "taxi": LearningTask("Taxi-v4"),
    "blind-lstm": LearningTask(cartpole_without_velocities, {"model": "lstm", "steps": 200_000}),
    "blind-mlp": LearningTask(cartpole_without_velocities, {"steps": 200_000}),
    "minigrid": LearningTask(minigrid_from_pixels, {"steps": 40_000}),
    "doorkey": LearningTask(minigrid_from_codes, seeds=1),
    "spread-ippo": LearningTask(SPREAD, {"algo": "ippo"}, score=team_return),
    "spread-mappo": LearningTask(SPREAD, {"algo": "mappo"}, score=team_return),
    "speaker": LearningTask(
        "mpe2:mpe/simple_speaker_listener-v4", {"steps": 100_000}, score=team_return
    ),
    "tag": LearningTask(
        "mpe2:mpe/simple_tag-v4", {"steps": 100_000}, score=chasers_against_random_prey
    ),
    "late": LearningTask(LateReward, {"steps": 300_000}, 1, late_scores),
    "connect-four": LearningTask(CONNECT_FOUR, {"steps": 3_000_000}, 1, connect_four_scores),
    "tictactoe": LearningTask("classic/tictactoe-v3", score=games_against_a_random_player),
}
FLAGS = [
    flags.some_of("--tasks", TASKS),
    flags.flag("--seeds", "by default the task's own number, from 0", nargs="+", type=int),
    flags.flag("--actors", "changes the time taken, not the scores", type=int),
]


def main(tasks: list[str], seeds: list[int] | None, actors: int | None) -> None:
    for name in tasks:
        task = TASKS[name]
        for seed in seeds or range(task.seeds):
            run = train_quietly(task.env, seed=seed, actors=actors, **task.options)
            _, in_training = list(moving_returns(run.history, episodes=100))[-1]
            scores = {"training return": in_training} | task.score(run.policy, task.env)
            figures = ", ".join(f"{label} {value:.2f}" for label, value in scores.items())
            steps = run.history[-1]["TotalEnvInteracts"]
            print(f"{name}, seed {seed}, {steps:,} steps: {figures}", flush=True)
