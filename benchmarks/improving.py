"""What `improve` makes of a log: against the logger, against d3rlpy, and when it trains on."""

import time
from pathlib import Path

import gymnasium
import numpy as np
import paceline

from benchmarks.applied import admission, pricing
from benchmarks.applied.set_aside import bidding
from benchmarks.common import flags
from benchmarks.common.plant import LENGTH, SENSORS, Tank, controller, plant_log, plant_table
from benchmarks.common.processes import calling, run
from benchmarks.common.step_logs import as_log, half_trained, play, with_noise
from benchmarks.contenders import CPU_ONLY
from benchmarks.contenders.venvs import peer_python

PARTS = ("plant", "unseen", "served", "onward", "gym", "peer")
FLAGS = [
    flags.some_of("--parts", PARTS, PARTS[:-1]),
    flags.flag("--seeds", "by default 0 to 2", nargs="+", type=int),
]
# For each task: the training return that counts as half trained, the episodes that score a policy,
# and the gradient steps of each of d3rlpy's algorithms that fits.
GYM_TASKS = {
    "Hopper-v5": (1200, 20, {"TD3+BC": 10_000, "IQL": 10_000}),
    "LunarLander-v3": (0, 50, {"CQL": 20_000}),
}
ROWS, TEST_STEPS = 20_000, 5000
GYM_ROWS, FIRST_TEST_SEED = 100_000, 1000
# These had no part in the choice of any default: the task, a mediocre rule, and the rule's noise.
UNSEEN_TASKS = {
    "admission, with masks": (admission.TASK, admission.trunk_reservation(2, 0), 0.3),
    "pricing": (pricing.TASK, pricing.TASK.make_rule(list_price=40, markdown=0.2, response=0.1), 5),
    "bidding, single decisions": (bidding.TASK, bidding.bid_shading(0.85, 0.1), 0.1),
}


def timed_improve(log: paceline.Log, seed: int) -> tuple[paceline.Policy, str]:
    began = time.process_time()
    policy = paceline.improve(log, seed=seed, threads=1, quiet=True).policy
    return policy, f"in {time.process_time() - began:.0f} s of a core"


def tank_score(player: object) -> float:
    return paceline.evaluate(player, Tank, 100).mean_return


def plant(seed: int) -> None:
    for noise in (3, 0):
        policy, seconds = timed_improve(plant_log(noise, seed=seed), seed)
        scores = f"{tank_score(policy):.0f} against {tank_score(controller):.0f}"
        print(f"plant with noise {noise}, seed {seed}: {scores}, {seconds}", flush=True)


def unseen(seed: int) -> None:
    for name, (task, rule, noise) in UNSEEN_TASKS.items():
        env = task.env()
        steps = play(env, with_noise(rule, env.action_space, noise, seed), ROWS, seed)
        policy, seconds = timed_improve(as_log(steps, env.action_space), seed)
        exam = task.test._replace(episodes=TEST_STEPS * int(steps["last"].sum()) // ROWS)
        scores = [f"{task.returns(p, exam).mean():.5g}" for p in (policy, rule, task.rule)]
        print(
            f"{name}, seed {seed}: {scores[0]} against {scores[1]} for the logger's rule and "
            f"{scores[2]} for a tuned one, {seconds}",
            flush=True,
        )


def served(seed: int) -> None:
    """The plant's log goes into a SAC server through `record`."""
    for noise in (3, 0):
        table = plant_table(noise, seed=seed)
        observations = np.transpose([table[name] for name in SENSORS])
        spaces = (Tank.observation_space, Tank.action_space)
        options = {"algo": "sac", "steps": len(observations), "seed": seed, "quiet": True}
        with paceline.Server(*spaces, address="127.0.0.1:0", **options) as server:
            with paceline.Agent(server.address) as agent:
                for first in range(0, len(observations), LENGTH):
                    episode = agent.episode()
                    for row in range(first, first + LENGTH):
                        episode.record(observations[row], [table["valve"][row]])
                        episode.reward(table["reward"][row])
                    episode.truncate(observations[row])
            score = tank_score(server.wait().policy)
        print(f"recorded into SAC with noise {noise}, seed {seed}: {score:.0f}", flush=True)


def onward(seed: int) -> None:
    """`init_from` in the simulator, under each of the two algorithms for episodes."""
    task, rule, noise = UNSEEN_TASKS["admission, with masks"]
    env = task.env()
    steps = play(env, with_noise(rule, env.action_space, noise, seed), ROWS, seed)
    logs = {Tank: plant_log(3, seed=seed), task.env: as_log(steps, env.action_space)}
    for env, log in logs.items():
        policy, _ = timed_improve(log, seed)
        watched = {"eval_every": 1000, "eval_episodes": 10, "seed": seed, "quiet": True}
        history = paceline.train(env, init_from=policy, steps=15_000, **watched).history
        scores = np.array([row["AverageTestEpRet"] for row in history])
        first, *later = scores[np.isfinite(scores)]
        print(
            f"on from the log of {env.__name__}, seed {seed}: first {first:.0f}, "
            f"lowest {min(later):.0f}, last {later[-1]:.0f}",
            flush=True,
        )


def gym_log(env_id: str) -> Path:
    """The file with the steps of a half-trained policy. All seeds and contenders share it."""
    path = Path(f"{env_id}.npz").absolute()
    if not path.exists():
        policy = half_trained(env_id, GYM_TASKS[env_id][0])
        policy.reset(0)
        env = gymnasium.make(env_id)
        steps = play(env, lambda obs, _: policy.act(obs, deterministic=False), GYM_ROWS)
        print(f"{env_id}: the log earns {steps['reward'].sum() / steps['last'].sum():.0f}")
        np.savez(path, **steps)
    return path


def test_seeds(env_id: str) -> list[int]:
    return list(range(FIRST_TEST_SEED, FIRST_TEST_SEED + GYM_TASKS[env_id][1]))


def gym_score(policy: paceline.Policy, env_id: str) -> float:
    """The mean return on the episodes that d3rlpy is scored on."""
    env = gymnasium.make(env_id)
    episodes = (play(env, lambda obs, _: policy.act(obs), 1, seed) for seed in test_seeds(env_id))
    return float(np.mean([steps["reward"].sum() for steps in episodes]))


def gym(seed: int) -> None:
    for env_id in GYM_TASKS:
        log = as_log(dict(np.load(gym_log(env_id))), gymnasium.make(env_id).action_space)
        policy, seconds = timed_improve(log, seed)
        print(f"{env_id}, seed {seed}: {gym_score(policy, env_id):.0f} {seconds}", flush=True)


def peer(seed: int) -> None:
    for env_id, (*_, algos) in GYM_TASKS.items():
        for algo, steps in algos.items():
            arguments = (algo, env_id, str(gym_log(env_id)), steps, seed, test_seeds(env_id))
            python = peer_python("d3rlpy")
            command = calling("contenders.d3rlpy_peer:learn", *arguments, python=python)
            score, seconds = run(*command, env=CPU_ONLY)
            result = f"{score:.0f} in {seconds:.0f} s of a core"
            print(f"{env_id} by d3rlpy's {algo}, seed {seed}: {result}", flush=True)


def main(parts: list[str], seeds: list[int] | None) -> None:
    for part in parts:
        for seed in seeds or range(3):
            globals()[part](seed)
