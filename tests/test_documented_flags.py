"""Flags and files of options that the manual shows, and that no test of one part passes."""

import json
import re
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, MultiBinary, MultiDiscrete, Tuple
from toys import TOYS, Toy, train

import paceline
from paceline.cli import main

ENV = f"{TOYS}:Toy"
MODEL = """
from torch import nn

def make(shape):
    actor, critic = nn.Linear(shape.features, shape.outputs), nn.Linear(shape.features, 1)
    return nn.ModuleDict({"actor": actor, "critic": critic})
"""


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


def config_of(run):
    return tomllib.loads(Path(run, "config.toml").read_text())


def test_flags_win_over_a_file_and_reach_the_runs_config(capsys):
    Path("options.toml").write_text("seed = 9\ngamma = 0.91\nanneal_lr = false")
    options = {"seed": 4, "steps": 16, "num_envs": 2, "rollout_len": 8, "actors": 0}
    options |= {"env_kwargs": {"length": 2}, "normalize_obs": False, "anneal_lr": True}
    words = ["--config", "options.toml", "--hidden", "5,3", "--out", "run", "--quiet"]
    assert main(["train", ENV, *words, *flags(options)]) == 0
    assert config_of("run").items() >= (options | {"gamma": 0.91, "hidden": [5, 3]}).items()
    assert capsys.readouterr().out == ""


def test_the_flags_of_resume_change_the_runs_config():
    run = train(ENV, steps=64)
    options = {"steps": 128, "engine": "torch", "keep_checkpoints": 2, "env_kwargs": {"length": 3}}
    assert main(["resume", str(run.path), "--quiet", *flags(options)]) == 0
    assert config_of(run.path).items() >= options.items()
    assert paceline.Run(run.path).history[-1]["TotalEnvInteracts"] == 128


def test_eval_and_export_take_the_users_model(capsys):
    Path("mine.py").write_text(MODEL)
    run = train(Toy, model="mine.py:make", steps=1)
    best, model = str(run.path / "best.safetensors"), ["--model", "mine.py:make"]
    options = {"env": ENV, "env_kwargs": {"length": 9}, "episodes": 2, "seed": 1}
    assert main(["eval", best, *model, *flags(options)]) == 0
    assert "2 episodes of mean length 9.0" in capsys.readouterr().out
    assert main(["export", best, *model]) == 0
    assert (run.path / "best.onnx").stat().st_size


def test_export_and_video_have_default_names(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")
    run = train("CartPole-v1", steps=1, max_episode_steps=2)
    assert main(["export", str(run.path)]) == 0
    assert (run.path / "policy.onnx").stat().st_size
    assert main(["eval", str(run.path), "--episodes", "1", "--video"]) == 0
    assert Path("policy.mp4").read_bytes()[4:8] == b"ftyp"


def test_the_command_has_its_version_and_exit_codes(capsys):
    assert main(["resume", "nowhere"]) == 1
    with pytest.raises(SystemExit, match="2"):
        main(["train", "--no-such-flag"])
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert re.match(r"\d+\.\d+", capsys.readouterr().out)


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
    with paceline.Server(config="spaces.toml", address="127.0.0.1:0", quiet=True) as server:
        for name, (observations, actions) in spaces.items():
            pair = {"observation_space": observations, "action_space": actions}
            with paceline.Agent(server.address, policy=name, frozen=True, **pair) as agent:
                assert agent.episode().act(observations.sample()) in actions


def test_serve_reads_the_files_of_its_tls_flags(capsys):
    options = {"address": "127.0.0.1:0", "tls_cert": "absent.pem", "tls_key": "absent.key"}
    assert main(["serve", "--spaces-from", ENV, *flags(options)]) == 1
    assert "absent.pem" in capsys.readouterr().err


def test_the_flags_of_serve_change_a_stored_servers_config():
    """The stored run has all its steps already, so the command ends by itself."""
    shutil.copytree(Path(__file__).parent / "release/9b841b5/runs/served", "served")
    options = {"steps": 64, "lr": 0.011, "max_lag": 1, "reward_window": 9, "queue_steps": 999}
    options |= {"max_message_mb": 2.0, "record": False}
    listening = {"address": "127.0.0.1:0", "metrics_address": "127.0.0.1:0", "token": "sesame"}
    assert main(["serve", "--out", "served", "--quiet", *flags(options | listening)]) == 0
    assert config_of("served").items() >= options.items()
