"""Writes the runs, calls and expected values that a release is held to. Run it by hand:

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
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, contextmanager
from pathlib import Path

import grpc
import gymnasium
import numpy as np
import release_tasks
from release_shared import (
    FIRST,
    SECOND,
    SERVERS,
    SERVICE,
    THIRD,
    UPDATE_STEPS,
    calling,
    columns_of,
    new_server,
    objects_of,
    onnx_interface,
    play,
    play_frozen,
    replayed,
    start_server,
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
    found = {"env": env, "env_kwargs": env_kwargs, "model": model, "prompts": prompts}
    for file in ("policy", "best"):
        policy = paceline.load(run.path / f"{file}.safetensors", model=model)
        found[file] = {"likeliest": play(policy, prompts, True)}
        found[file]["sampled"] = play(policy, prompts, False)
    result = paceline.evaluate(run.policy, env, 3, 7, env_kwargs=env_kwargs)
    scores = {key: getattr(result, key) for key in ("returns", "agent_returns", "lengths")}
    return found | {"history": run.history, "evaluation": scores}


def write_run(name, task, options):
    env = task if task == "CartPole-v1" else f"release_tasks:{task}"
    options = USUAL | options | objects_of(name) | {"out": f"runs/{name}"}
    updates = options.pop("updates", 3)
    run = paceline.train(env, callback=lambda row: row["Epoch"] < updates, **options)
    # A warm start notes where its source was. A run that is copied elsewhere will not find it.
    for file in (run.path / "config.toml", run.path / "run.log"):
        file.write_text(file.read_text().replace(str(Path.cwd()), "/elsewhere"))
    model, objects = options["model"] if name == "own" else None, objects_of(name)
    found = observe_run(run, task, env, options.get("env_kwargs"), model)
    found |= dict.fromkeys(objects)  # JSON cannot hold them either
    with tempfile.TemporaryDirectory() as scratch:
        if name in EXPORTED:
            import onnxruntime

            run.policy.export_onnx(f"{scratch}/policy.onnx", found["prompts"][0]["agent"])
            found["onnx"] = onnx_interface(onnxruntime.InferenceSession(f"{scratch}/policy.onnx"))
        copy = shutil.copytree(run.path, f"{scratch}/run")
        if "buffer_size" in options:
            with paceline.Trainer.resume(copy, quiet=True, **objects) as trainer:
                found["replayed"] = replayed(trainer)
            found["values"] = values_of(run.policy, found["prompts"])
        resumed = paceline.resume(copy, quiet=True, **objects)
        found["resumed_history"] = resumed.history[len(run.history) :]
        found["starts_anew"] = "replayed" in (resumed.path / "run.log").read_text()
    save(Path(f"expected/{name}.json"), found)


@contextmanager
def listening_in(server, calls):
    """Gives the address of a go-between that notes each request and reply."""

    def handler(method):
        def forward(request, context):
            calls[method].append((request, call(method, request)))
            return calls[method][-1][1]

        return grpc.unary_unary_rpc_method_handler(forward)

    between = grpc.server(ThreadPoolExecutor(1))
    methods = {method: handler(method) for method in ("Join", "Exchange")}
    between.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, methods)])
    port = between.add_insecure_port("127.0.0.1:0")
    with calling(server.address) as call:
        between.start()
        yield f"127.0.0.1:{port}"
        between.stop(1).wait()


def spaces_of(name, policy):
    pair = {key: SERVERS[name][key] for key in ("observation_space", "action_space")}
    return {key: spaces[policy] if policy else spaces for key, spaces in pair.items()}


def play_as_agent(agent, space, masked):
    """Both endings, late rewards, and an episode that leaves in several fragments."""
    for length in (5, 9, UPDATE_STEPS - 14):
        episode = agent.episode()
        for step in range(length):
            episode.act(space.sample(), np.arange(3) != step % 3 if masked else None)
            episode.reward(0.5, max(0, step - 1))
        episode.truncate(space.sample()) if length == 9 else episode.end()
        time.sleep(0.3)


def act_requests(joined, space, masked, frozen=False):
    """Two episodes of three actions, as a client without a runtime sends them."""

    def tensors(value):
        arrays = value if isinstance(value, tuple) else [value]
        return [
            pb.Tensor(dtype=pb.FLOAT64, shape=array.shape, data=array.astype("<f8").tobytes())
            for array in arrays
        ]

    for step in range(4):
        turns = [pb.Turn(episode=episode, step=step) for episode in range(2)]
        for turn, ending in zip(turns, (pb.TERMINATED, pb.TRUNCATED), strict=True):
            turn.ending = ending if step == 3 else pb.OPEN
            if turn.ending != pb.TERMINATED:
                turn.observation.extend(tensors(space.sample()))
            if masked and step < 3:
                turn.mask.CopyFrom(tensors(np.arange(3) != step)[0])
            if step:
                turn.rewards.extend([pb.Reward(value=1), pb.Reward(value=0.5, step=0)])
        client = "frozen" if frozen else "learning"
        who = pb.Caller(server=joined.server, policy=joined.policy, client=client)
        who.sequence = step + 1
        yield pb.ActRequest(caller=who, turns=turns, frozen=frozen).SerializeToString()


def record_acts(server, join, space, masked, frozen=False):
    with calling(server.address) as call:
        joined = pb.JoinReply.FromString(call("Join", join))
        return [(data, call("Act", data)) for data in act_requests(joined, space, masked, frozen)]


def write_calls(name, policy, scratch):
    """The server of `masks` is also stored, as the run `served`."""
    spaces, masked = spaces_of(name, policy), name == "masks"
    space, calls, updated = (
        spaces["observation_space"],
        {"Join": [], "Exchange": []},
        threading.Event(),
    )
    space.seed(0)
    out = Path("runs/served") if masked else scratch / name
    options = {"steps": 2 * UPDATE_STEPS, "lr": 0.02, "keep_checkpoints": 1}
    with new_server(name, out=out, callback=lambda row: updated.set(), **options) as server:
        with (
            listening_in(server, calls) as address,
            paceline.Agent(address, policy=policy, seed=1, **spaces) as agent,
        ):
            play_as_agent(agent, space, masked)
        assert updated.wait(60)
    ((join, reply),) = calls["Join"]
    joined = pb.JoinReply.FromString(reply)
    joined.ClearField("graph")  # it names the source files that it was made from
    calls["Join"] = [(join, joined.SerializeToString())]
    calls["Exchange"] = [
        call
        for call in calls["Exchange"]
        if pb.ExchangeRequest.FromString(call[0]).fragments.ByteSize()
    ]
    if name != "lstm":
        with new_server(name, out=scratch / f"{name}-acting") as server:
            calls["Act"] = record_acts(server, join, space, masked)
    if masked:
        with start_server(out=shutil.copytree(out, scratch / "again")) as server:
            calls["FrozenAct"] = record_acts(server, join, space, masked, frozen=True)
        found = observe_run(paceline.Run(out), "Corridor", "release_tasks:Corridor")
        save(Path("expected/served.json"), found)
    texts = {m: [[b64encode(data).decode() for data in c] for c in own] for m, own in calls.items()}
    save(Path(f"calls/{name}.json"), texts)
    save(Path(f"expected/recording-{name}.json"), columns_of(out))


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
    with new_server("masks", out=out, callback=rows.append, **options) as server:
        with paceline.Agent(server.address, seed=1, cache="cache.safetensors") as agent:
            play_until(agent, lambda: len(rows) >= 1)
            released = server.promote()
            play_until(agent, lambda: len(rows) >= released + 2)
        with paceline.Agent(server.address, frozen=True) as agent:
            frozen = play_frozen(agent, prompts)
    Path("cache.safetensors.lock").unlink(missing_ok=True)
    found = {"prompts": prompts, "history": paceline.Run(out).history, "frozen": frozen}
    found |= {"released_version": released, "latest_version": len(rows)}
    files = {"first": "releases/policy=agent/version-0", "latest": "policy"}
    files["released"] = f"releases/policy=agent/version-{released}"
    for key, file in files.items():
        found[key] = values_of(paceline.load(out / f"{file}.safetensors"), prompts)
    assert found["first"] != found["released"] != found["latest"]
    save(Path("expected/canary.json"), found)
    save(Path("expected/recording-canary.json"), columns_of(out))


def write_first():
    shutil.copy(Path(pb.__file__).with_name("relay.proto"), ".")
    for name, (task, options) in FIRST_RUNS.items():
        write_run(name, task, options)
    with tempfile.TemporaryDirectory() as scratch:
        for name, policy in (("masks", None), ("nested", "panel"), ("lstm", None)):
            write_calls(name, policy, Path(scratch))


def write_second():
    shutil.copy(Path(pb.__file__).with_name("relay.proto"), ".")
    for name, (task, options) in SECOND_RUNS.items():
        write_run(name, task, options)
    write_releases()


def write_third():
    for name, (task, options) in THIRD_RUNS.items():
        write_run(name, task, options)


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
