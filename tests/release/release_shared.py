"""What the tests share with release_write.py."""

import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import safetensors
from release_tasks import Corridor

import paceline

# What each release stored. No two of their runs have the same name.
RELEASES = [Path(__file__).parent / commit for commit in ("9b841b5", "254ddbc", "090b500")]
FIRST, SECOND, THIRD = RELEASES
WITH_OBJECTS = ("dqn-array", "dqn-joint", "opponent")
UPDATE_STEPS = 64  # of the stored servers
WAITING_STEPS = 40  # that the stored servers `stopped` and `killed` had not yet learned from


def objects_of(name):
    """The options that a run's config.toml could not hold, and that a resume is given again."""
    if name == "opponent":
        return {"opponents": {"player_2": paceline.load(FIRST / "runs/turns")}}
    if name in WITH_OBJECTS:
        return {"env_kwargs": {"prizes": np.array([1.0, 0.5])}}
    return {}


def new_server(**options):
    sizes = {"hidden": [4], "num_envs": 8, "rollout_len": 8, "epochs": 2, "reward_window": 4}
    env = Corridor()
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    return start_server(**spaces, **sizes, record=True, **options)


def start_server(**options):
    return paceline.Server(address="127.0.0.1:0", quiet=True, **options)


def send_episode(server, steps):
    """One episode whose return is `steps`, after a first action that the program chose itself."""
    with paceline.Agent(server.address, seed=1) as agent:
        episode = agent.episode()
        episode.record(np.zeros(3), 2)
        for step in range(steps):
            episode.act(np.full(3, step / 8))
            episode.reward(1.0)
        episode.end()


def stored(path):
    """The file or folder of whichever release wrote one at `path`."""
    (match,) = (release / path for release in RELEASES if (release / path).exists())
    return match


def copy_run(name):
    return shutil.copytree(stored(f"runs/{name}"), Path(name))


def expected(name):
    return json.loads(stored(f"expected/{name}.json").read_text())


def config_of(run):
    return tomllib.loads(Path(run, "config.toml").read_text())


def tree_of(path):
    """The content of a policy file or a checkpoint, read as docs/runs.md describes it."""
    with safetensors.safe_open(path, "numpy") as file:

        def bring_back(entry):
            return file.get_tensor(entry["$array"]) if "$array" in entry else entry

        return json.loads(file.metadata()["tree"], object_hook=bring_back)


def replayed(trainer):
    """All that the replay buffer of a resumed run holds, oldest first, if the run has one."""
    learner, *_ = trainer._state.learners.values()
    if not hasattr(learner, "replay"):
        return None
    buffer = learner.replay
    slots = buffer.copy_out(buffer.added - len(buffer), buffer.added)
    records = np.frombuffer(slots, buffer.records.dtype)
    fields = ("floats", "actions", "rewards", "links", "masks")
    return {field: records[field].tolist() for field in fields}


def columns_of(run):
    """The type and the values of each column of a server's recording."""
    table = pq.read_table(Path(run, "episodes"))
    table = table.sort_by([("episode", "ascending"), ("step", "ascending")])
    return {field.name: [str(field.type), table[field.name].to_pylist()] for field in table.schema}


def numbers(value):
    """A nested observation or action as one list."""
    if isinstance(value, dict):
        value = tuple(value[key] for key in sorted(value))
    if isinstance(value, tuple):
        return [number for part in value for number in numbers(part)]
    return np.ravel(value).tolist()


def to_json(value):
    if isinstance(value, dict):
        return {"dict": {key: to_json(part) for key, part in value.items()}}
    if isinstance(value, tuple):
        return {"tuple": [to_json(part) for part in value]}
    array = np.asarray(value)
    return {"dtype": array.dtype.name, "values": array.tolist()}


def from_json(entry):
    if "dict" in entry:
        return {key: from_json(part) for key, part in entry["dict"].items()}
    if "tuple" in entry:
        return tuple(map(from_json, entry["tuple"]))
    return np.array(entry["values"], entry["dtype"])[()]


def play(policy, prompts, deterministic):
    """The policy's actions for stored observations, taken as one episode."""
    policy.reset(seed=5)
    return [
        numbers(policy.act(from_json(p["obs"]), p["mask"], deterministic, p["agent"]))
        for p in prompts
    ]


def values_of(policy, prompts):
    """They tell two versions apart even where those choose the same actions."""
    return [float(policy.value(from_json(p["obs"]))) for p in prompts]


def play_frozen(agent, prompts):
    episode = agent.episode()
    return [numbers(episode.act(from_json(p["obs"]), p["mask"])) for p in prompts]


def onnx_interface(session):
    """Each input's and output's type, and its shape after the batch axis."""
    sides = {"inputs": session.get_inputs(), "outputs": session.get_outputs()}
    return {side: {x.name: [x.type, x.shape[1:]] for x in ends} for side, ends in sides.items()}
