"""Writes the runs and expected values that a release is held to. Run it by hand:

    PYTHONPATH=RELEASE/src python tests/release/release_write.py tests/release/COMMIT

What a release has written is never written again: a later one gets a folder of its own, and an
entry in WRITERS for what it added.
"""

import json
import os
import shutil
import sys
import tempfile
import threading
import time
from contextlib import chdir
from pathlib import Path

import gymnasium
import numpy as np
import release_tasks
from release_shared import (
    FIRST,
    SECOND,
    THIRD,
    UPDATE_STEPS,
    WAITING_STEPS,
    columns_of,
    new_server,
    objects_of,
    onnx_interface,
    play,
    play_frozen,
    replayed,
    send_episode,
    to_json,
    values_of,
)

import paceline
from paceline.wire import relay_pb2 as pb

SMALL = {"hidden": [4], "num_envs": 2, "rollout_len": 16, "epochs": 2, "minibatch_size": 16}
USUAL = {"steps": 160, "seed": 3, "lr": 0.02, "actors": 0, "keep_checkpoints": 1, "quiet": True}
FIRST_RUNS = {
    "masks": ("Corridor", {**SMALL, "hidden": [6, 4], "env_kwargs": {"length": 2}}),
    "lagged": ("Drift", {**SMALL, "max_lag": 1, "max_episode_steps": 7}),
    "nested": ("Panel", {**SMALL, "activation": "relu"}),
    "vector": ("CartPole-v1", SMALL),
    "lstm": ("Corridor", {**SMALL, "model": "lstm", "sequence_len": 4}),
    "cnn": ("Screen", {**SMALL, "lr": 0.002, "activation": "tanh"}),
    "own": ("Corridor", {**SMALL, "model": "release_own:Model", "algo": "release_own:Plain"}),
    "mappo": ("Chase", {**SMALL, "algo": "mappo"}),
    "turns": ("Nim", SMALL),
    "reinforce": ("Corridor", {"hidden": [4], "algo": "reinforce", "episodes_per_update": 3}),
}
# A replay file is written once 128 KiB of steps have passed through the buffer. Each of these runs
# stops just after that, so its small buffer lies partly in a file and partly in the checkpoint.
REPLAYING = {"hidden": [4], "num_envs": 2, "minibatch_size": 8, "buffer_size": 96}
REPLAYING |= {"updates_per_step": 0.02, "learning_starts": 16, "steps": 7000}
SAC, DQN = REPLAYING | {"algo": "sac", "max_episode_steps": 7}, REPLAYING | {"algo": "dqn"}
SECOND_RUNS = {
    "gaussian": ("Slide", {**SMALL, "max_episode_steps": 7, "eval_every": 32, "eval_episodes": 2}),
    "compiled": ("Tank", {**SMALL, "env_kwargs": {"mark": 3.0}}),
    "selves": ("Nim", {**SMALL, "past_selves": 0.5, "steps": 480, "updates": 12}),
    "warm": ("Slide", {**SMALL, "max_episode_steps": 7, "init_from": "runs/gaussian"}),
    "sac": ("Slide", {**SAC, "rollout_len": 803}),
    "sac-warm": ("Slide", {**SAC, "rollout_len": 8, "steps": 160, "init_from": "runs/sac"}),
    "dqn": ("Corridor", {**DQN, "rollout_len": 860, "env_kwargs": {"length": 2}}),
    "dqn-branches": ("Switches", {**DQN, "rollout_len": 785}),
    "dqn-array": ("Switches", {**DQN, "rollout_len": 785}),
}
THIRD_RUNS = {
    "opponent": ("Nim", SMALL),
    "sac-third": ("Slide", {**SAC, "rollout_len": 8, "steps": 160, "updates_per_step": 0.5}),
    "dqn-joint": ("Switches", {**DQN, "rollout_len": 8, "steps": 160, "updates_per_step": 0.5}),
}
EXPORTED = ("masks", "lagged", "nested", "mappo", "turns", "lstm", "sac", "dqn-branches")


def save(path, value):
    """JSON, with one line for each key."""
    path.parent.mkdir(exist_ok=True)
    lines = (f"{json.dumps(key)}: {json.dumps(part)}" for key, part in value.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def make_prompts(task):
    env = gymnasium.make(task) if task == "CartPole-v1" else getattr(release_tasks, task)()
    agents, prompts = getattr(env, "possible_agents", [None]), []
    for index in range(12):
        agent, mask = agents[index % len(agents)], None
        first = env.reset(seed=index)
        if task == "Nim":
            env.stones = index + 1
            obs = env.observe(agent)
        elif agent:
            obs = first[0][agent]
        elif task == "Corridor":
            env.place, env.time = index % 3, index
            obs, mask = env.look()
            mask = mask.tolist()
        else:
            obs = first[0]
        prompts.append({"obs": to_json(obs), "mask": mask, "agent": agent})
    return prompts


def observe_run(run, task, env, env_kwargs=None, model=None):
    prompts = make_prompts(task)
    outcome = {"env": env, "env_kwargs": env_kwargs, "model": model, "prompts": prompts}
    for file in ("policy", "best"):
        policy = paceline.load(run.path / f"{file}.safetensors", model=model)
        outcome[file] = {"likeliest": play(policy, prompts, True)}
        outcome[file]["sampled"] = play(policy, prompts, False)
    result = paceline.evaluate(run.policy, env, 3, 7, env_kwargs=env_kwargs)
    scores = {key: getattr(result, key) for key in ("returns", "agent_returns", "lengths")}
    return outcome | {"history": run.history, "evaluation": scores}


def write_run(name, task, options):
    env = task if task == "CartPole-v1" else f"release_tasks:{task}"
    options = USUAL | options | objects_of(name) | {"out": f"runs/{name}"}
    updates = options.pop("updates", 3)
    run = paceline.train(env, callback=lambda row: row["Epoch"] < updates, **options)
    # A warm start notes where its source was. A run that is copied elsewhere will not find it.
    for file in (run.path / "config.toml", run.path / "run.log"):
        file.write_text(file.read_text().replace(str(Path.cwd()), "/elsewhere"))
    model, objects = options["model"] if name == "own" else None, objects_of(name)
    outcome = observe_run(run, task, env, options.get("env_kwargs"), model)
    outcome |= dict.fromkeys(objects)  # JSON cannot hold them either
    with tempfile.TemporaryDirectory() as scratch:
        if name in EXPORTED:
            import onnxruntime

            run.policy.export_onnx(f"{scratch}/policy.onnx", outcome["prompts"][0]["agent"])
            outcome["onnx"] = onnx_interface(onnxruntime.InferenceSession(f"{scratch}/policy.onnx"))
        copy = shutil.copytree(run.path, f"{scratch}/run")
        if "buffer_size" in options:
            with paceline.Trainer.resume(copy, quiet=True, **objects) as trainer:
                outcome["replayed"] = replayed(trainer)
            outcome["values"] = values_of(run.policy, outcome["prompts"])
        resumed = paceline.resume(copy, quiet=True, **objects)
        outcome["resumed_history"] = resumed.history[len(run.history) :]
        outcome["starts_anew"] = "replayed" in (resumed.path / "run.log").read_text()
    save(Path(f"expected/{name}.json"), outcome)


def play_as_agent(agent, space):
    """Both endings, late rewards, and an episode that leaves in several fragments."""
    for length in (5, 9, UPDATE_STEPS - 14):
        episode = agent.episode()
        for step in range(length):
            episode.act(space.sample(), np.arange(3) != step % 3)
            episode.reward(0.5, max(0, step - 1))
        episode.truncate(space.sample()) if length == 9 else episode.end()
        time.sleep(0.3)


def write_served():
    """The server `served` has made one update of its two."""
    out, updated = "runs/served", threading.Event()
    space = release_tasks.Corridor().observation_space
    space.seed(0)
    options = {"steps": 2 * UPDATE_STEPS, "lr": 0.02, "keep_checkpoints": 1}
    with new_server(out=out, callback=lambda row: updated.set(), **options) as server:
        with paceline.Agent(server.address, seed=1) as agent:
            play_as_agent(agent, space)
        assert updated.wait(60)
    outcome = observe_run(paceline.Run(out), "Corridor", "release_tasks:Corridor")
    save(Path("expected/served.json"), outcome)
    save(Path("expected/recording-masks.json"), columns_of(out))


def write_waiting_steps():
    """Steps wait in the checkpoint of the server `stopped`, and in the journal of `killed`."""
    with new_server(out="runs/stopped", steps=UPDATE_STEPS, keep_checkpoints=1) as server:
        send_episode(server, WAITING_STEPS)
        shutil.copytree("runs/stopped", "runs/killed")


def play_until(agent, condition):
    """Episodes of Corridor, in which a rule takes the first step."""
    env = release_tasks.Corridor(length=2)
    env.reset(seed=0)
    while not condition():
        episode, (obs, info), ended, cut = agent.episode(), env.reset(), False, False
        while not (ended or cut):
            mask = info["action_mask"]
            if episode.steps:
                action = episode.act(obs, mask)
            else:
                episode.record(obs, action := np.flatnonzero(mask)[-1], mask)
            obs, reward, ended, cut, info = env.step(action)
            episode.reward(reward)
        episode.end() if ended else episode.truncate(obs)
        time.sleep(0.05)


def write_releases():
    """The server `canary` has released two versions, and its latest is neither of them."""
    rows, out, prompts = [], Path("runs/canary"), make_prompts("Corridor")
    options = {"steps": None, "lr": 0.1, "canary": 0.5, "keep_checkpoints": 1}
    with new_server(out=out, callback=rows.append, **options) as server:
        with paceline.Agent(server.address, seed=1, cache="cache.safetensors") as agent:
            play_until(agent, lambda: len(rows) >= 1)
            released = server.promote()
            play_until(agent, lambda: len(rows) >= released + 2)
        with paceline.Agent(server.address, frozen=True) as agent:
            frozen = play_frozen(agent, prompts)
    Path("cache.safetensors.lock").unlink(missing_ok=True)
    outcome = {"prompts": prompts, "history": paceline.Run(out).history, "frozen": frozen}
    outcome |= {"released_version": released, "latest_version": len(rows)}
    files = {"first": "releases/policy=agent/version-0", "latest": "policy"}
    files["released"] = f"releases/policy=agent/version-{released}"
    for key, file in files.items():
        outcome[key] = values_of(paceline.load(out / f"{file}.safetensors"), prompts)
    assert outcome["first"] != outcome["released"] != outcome["latest"]
    save(Path("expected/canary.json"), outcome)
    save(Path("expected/recording-canary.json"), columns_of(out))


def write_first():
    for name, (task, options) in FIRST_RUNS.items():
        write_run(name, task, options)
    write_served()


def write_second():
    shutil.copy(Path(pb.__file__).with_name("relay.proto"), ".")
    for name, (task, options) in SECOND_RUNS.items():
        write_run(name, task, options)
    write_releases()


def write_third():
    for name, (task, options) in THIRD_RUNS.items():
        write_run(name, task, options)
    write_waiting_steps()


WRITERS = {FIRST.name: write_first, SECOND.name: write_second, THIRD.name: write_third}


def main(folder):
    print(f"Writing with {paceline.__file__}")
    write = WRITERS[folder.name]
    folder.mkdir()
    with chdir(folder):
        write()


if __name__ == "__main__":
    os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1"}
    main(Path(sys.argv[1]))
