"""The options of release 9b841b5, as keywords, keys of a file and flags; and its commands."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from release_shared import FIRST, config_of, copy_run, start_server

import paceline
from paceline.cli import main

ENV = "release_tasks:Corridor"
# Wherever it is cheap, a value that is not the default.
LEARNING = {
    "algo": "reinforce",
    "steps": 20,
    "seed": 4,
    "env_kwargs": {"length": 2},
    "max_episode_steps": 6,
    "policies": "agent",
    "num_envs": 2,
    "rollout_len": 8,
    "episodes_per_update": 4,
    "vf_iters": 2,
    "epochs": 2,
    "minibatch_size": 12,
    "lr": 0.011,
    "vf_lr": 0.012,
    "anneal_lr": False,
    "gamma": 0.91,
    "lam": 0.81,
    "clip": 0.3,
    "ent_coef": 0.02,
    "vf_coef": 0.4,
    "max_grad_norm": 0.7,
    "target_kl": "none",
    "model": "mlp",
    "hidden": [5, 3],
    "activation": "relu",
    "sequence_len": 4,
    "normalize_obs": False,
    "normalize_returns": False,
    "max_lag": 1,
    "engine": "torch",
    "device": "cpu",
    "checkpoint_every": 30.0,
    "keep_checkpoints": 2,
}
PLACES = {
    "actors": 0,
    "learners": 1,
    "ray_address": "none",
    "actor_timeout": 50.0,
    "max_restarts": 5,
}
RESUMING = PLACES | {
    "env": ENV,
    "steps": 192,
    "engine": "torch",
    "device": "cpu",
    "checkpoint_every": 30.0,
    "keep_checkpoints": 2,
    "model": "mlp",
    "algo": "ppo",
    "env_kwargs": {"length": 3},
    "policies": "agent",
}
SERVING = {"reward_window": 9, "queue_steps": 999, "max_message_mb": 2.0, "record": False}
LISTENING = {"address": "127.0.0.1:0", "metrics_address": "127.0.0.1:0", "allow_no_token": True}
# Those that the manual gives as a value, and not as chosen from the task.
DEFAULTS = {
    "steps": 1_000_000,
    "seed": 0,
    "env_kwargs": {},
    "max_episode_steps": "none",
    "policies": "role",
    "episodes_per_update": 8,
    "vf_iters": 20,
    "anneal_lr": True,
    "clip": 0.2,
    "vf_coef": 0.5,
    "max_grad_norm": "auto",
    "target_kl": 0.05,
    "sequence_len": 32,
    "normalize_obs": True,
    "normalize_returns": True,
    "device": "cpu",
    "checkpoint_every": 60.0,
    "keep_checkpoints": 3,
}


def flags(options):
    words = []
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif isinstance(value, list):
            words += [f"--{flag}", *map(str, value)]
        else:
            words += [f"--{flag}", json.dumps(value) if isinstance(value, dict) else str(value)]
    return words


def as_file(options):
    Path("options.toml").write_text(tomli_w.dumps(options))
    return "options.toml"


@pytest.mark.parametrize(
    "train",
    [
        lambda options: paceline.train(ENV, **options | {"target_kl": None}),
        lambda options: paceline.train(config=as_file(options | {"env": ENV})),
        lambda options: main(["train", ENV, *flags(options)]),
        lambda options: main(
            ["train", ENV, "--config", as_file(options | {"seed": 9}), "--seed=4"]
        ),
    ],
    ids=["keywords", "file", "flags", "flags over a file"],
)
def test_train_takes_every_option(train, capsys):
    train(LEARNING | PLACES | {"out": "run", "quiet": True})
    assert config_of("run").items() >= (LEARNING | PLACES | {"env": ENV}).items()
    assert paceline.Run("run").history[-1]["TotalEnvInteracts"] >= 20
    assert capsys.readouterr().out == ""


def test_train_has_its_defaults():
    run = paceline.train(ENV, actors=0, callback=lambda row: False)
    own = {"algo": "ppo", "model": "mlp", "learners": 1, "ray_address": "none", "max_lag": 0}
    own |= {"actor_timeout": 60.0, "max_restarts": 10, "engine": "fused"}
    assert config_of(run.path).items() >= (DEFAULTS | own).items()


def test_train_takes_seeds_and_other_spellings():
    words = "--seeds 2 --seed 3 --out all --steps 1e1 --hidden 4,2 --minibatch-size none --actors 0"
    assert main(["train", ENV, *words.split(), "--anneal-lr", "--no-quiet"]) == 0
    for seed in (3, 4):
        given = {"seed": seed, "steps": 10, "hidden": [4, 2], "minibatch_size": "none"}
        assert config_of(f"all/seed-{seed}").items() >= given.items()
    assert main(["report", "all", "--out", "seeds.html"]) == 0
    assert "seed-4" in Path("seeds.html").read_text()


@pytest.mark.parametrize(
    "resume",
    [
        lambda run, options: paceline.resume(run, **options),
        lambda run, options: main(["resume", run, *flags(options)]),
    ],
    ids=["keywords", "flags"],
)
def test_resume_takes_every_option(resume):
    resume(str(copy_run("masks")), RESUMING | {"quiet": True})
    assert config_of("masks").items() >= RESUMING.items()
    assert paceline.Run("masks").history[-1]["TotalEnvInteracts"] == 192


def test_eval_takes_every_flag(capsys):
    file = copy_run("own") / "best.safetensors"
    options = {"env": ENV, "episodes": 2, "sample": True, "seed": 1, "max_episode_steps": 3}
    options |= {"env_kwargs": {"length": 9}, "model": "release_own:Model"}
    assert main(["eval", str(file), *flags(options)]) == 0
    assert re.match(r"Mean return -0.38 .* 2 episodes of mean length 3.0", capsys.readouterr().out)
    assert main(["eval", str(copy_run("mappo")), "--random-agents", "hunter_0", "hunter_1"]) == 0
    assert re.search(r"(?s)100 episodes.*hunter_1 \(random\)", capsys.readouterr().out)


@pytest.mark.parametrize(("words", "file"), [([], "policy.mp4"), (["pole.mp4"], "pole.mp4")])
def test_eval_records_a_video(words, file, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")
    run = str(copy_run("vector"))
    assert (
        main(["eval", run, "--episodes", "1", "--max-episode-steps", "2", "--video", *words]) == 0
    )
    assert Path(file).read_bytes()[4:8] == b"ftyp"


def test_export_takes_every_flag():
    run = copy_run("masks")
    assert main(["export", str(run)]) == main(["export", str(run / "best.safetensors")]) == 0
    assert {file.name for file in run.glob("*.onnx")} == {"policy.onnx", "best.onnx"}
    options = {"out": "runner.onnx", "agent": "runner_0", "model": "release_own:Model"}
    assert main(["export", str(FIRST / "runs/mappo"), *flags(options)]) == 0
    assert Path("runner.onnx").stat().st_size


def test_the_command_has_its_version_and_exit_codes(capsys):
    assert main(["resume", "nowhere"]) == 1
    with pytest.raises(SystemExit, match="2"):
        main(["train", "--no-such-flag"])
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert re.match(r"\d+\.\d+", capsys.readouterr().out)


@pytest.mark.parametrize("in_file", [False, True], ids=["keywords", "file"])
def test_a_server_takes_every_option(in_file):
    options = LEARNING | PLACES | SERVING | LISTENING | {"spaces_from": ENV, "record": True}
    options |= {"out": "run", "quiet": True, "token": "sesame"}
    with paceline.Server(**{"config": as_file(options)} if in_file else options) as server:
        assert server.metrics_address.startswith("127.0.0.1:")
        with pytest.raises(paceline.PacelineError):
            paceline.Agent(server.address)
    assert config_of("run").items() >= (LEARNING | SERVING | {"record": True}).items()


def test_a_server_has_its_defaults():
    with start_server(obs_dim=3, act_dim=2) as server:
        paceline.Agent(server.address, action_space=Discrete(2)).close()
    own = {"max_lag": 64, "reward_window": 256, "max_message_mb": 16.0, "record": False}
    assert config_of(server.path).items() >= (DEFAULTS | own).items()


def test_a_server_reads_spaces_from_a_file():
    Path("spaces.toml").write_text("""
        [spaces.arm]
        observation_space = {type = "Dict", items = {angles = {type = "Box", shape = [6]}}}
        action_space = {type = "Box", shape = [6], low = -2, high = 2}
        [spaces.dispatcher]
        observation_space = {type = "Tuple", items = [{type = "MultiBinary", shape = [8]}]}
        action_space = {type = "MultiDiscrete", nvec = [3, 2]}
    """)
    spaces = {
        "arm": (Dict(angles=Box(-np.inf, np.inf, (6,))), Box(-2, 2, (6,))),
        "dispatcher": (Tuple([MultiBinary(8)]), MultiDiscrete([3, 2])),
    }
    with start_server(config="spaces.toml") as server:
        for name, (seen, done) in spaces.items():
            pair = {"observation_space": seen, "action_space": done}
            with paceline.Agent(server.address, policy=name, frozen=True, **pair) as agent:
                assert agent.episode().act(seen.sample()) in done


def test_serve_takes_every_flag():
    """The stored run has all its steps already, so the command ends by itself."""
    fixed = {"algo": "ppo", "hidden": [4], "activation": "tanh", "steps": 64}
    options = LEARNING | SERVING | fixed
    others = {"out": copy_run("served"), "spaces_from": ENV, "token": "sesame", "quiet": True}
    assert main(["serve", *flags(options | LISTENING | others)]) == 0
    assert config_of("served").items() >= options.items()


def test_serve_reads_the_files_of_its_tls_flags(capsys):
    options = {"address": "127.0.0.1:0", "tls_cert": "absent.pem", "tls_key": "absent.key"}
    assert main(["serve", "--spaces-from", ENV, *flags(options)]) == 1
    assert "absent.pem" in capsys.readouterr().err


def test_serve_reads_the_config_of_relayrl():
    theirs = {"with_vf_baseline": False, "discrete": True, "seed": 2, "gamma": 0.9, "lam": 0.8}
    theirs |= {"traj_per_epoch": 3, "pi_lr": 0.01, "vf_lr": 0.02, "train_vf_iters": 5}
    server = {"training_server": {"host": "127.0.0.1", "port": "0"}}
    config = {"algorithms": {"REINFORCE": theirs}, "server": server}
    Path("config.json").write_text(json.dumps(config))
    words = "-m paceline serve --config config.json --obs-dim 3 --act-dim 2 --no-discrete --out run"
    with subprocess.Popen([sys.executable, *words.split()], stdout=subprocess.PIPE) as process:
        try:
            address = re.search(r"127\.0\.0\.1:\d+", process.stdout.readline().decode())[0]
            with paceline.Agent(address, action_space=Box(-1, 1, (2,)), frozen=True) as agent:
                assert agent.episode().act(np.zeros(3)).shape == (2,)
        finally:
            process.terminate()
            process.communicate()
    ours = {"algo": "vpg", "hidden": [128, 128], "seed": 2, "gamma": 0.9, "lam": 0.8}
    ours |= {"episodes_per_update": 3, "lr": 0.01, "vf_lr": 0.02, "vf_iters": 5}
    assert config_of("run").items() >= ours.items()
