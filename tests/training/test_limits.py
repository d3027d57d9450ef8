"""Input past a limit is refused quickly, and odd input within one works."""

import itertools
import subprocess
import sys
import time
import tomllib
from contextlib import contextmanager
from functools import partial, reduce
from pathlib import Path

import numpy as np
import psutil
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from hosts import ON_WINDOWS
from toys import TOYS, Toy, train

import paceline
from paceline.cli import main
from paceline.data.spaces.description import rebuild

GIB = 2**30


@contextmanager
def little_room():
    """Half a GiB of address space to spare, on Linux, which alone enforces such a limit."""
    if sys.platform != "linux":
        yield
        return
    import resource

    limits = resource.getrlimit(resource.RLIMIT_AS)
    room = psutil.Process().memory_info().vms + GIB // 2
    resource.setrlimit(resource.RLIMIT_AS, (room, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


@contextmanager
def refused_quickly(message, error=paceline.PacelineError):
    """With little room, so that a late check fails and harms nothing."""
    began = time.process_time()
    with little_room(), pytest.raises(error, match=message) as caught:
        yield
    assert time.process_time() - began < 5
    assert len(str(caught.value)) < 500
    assert not Path("runs").exists()


@contextmanager
def output_of(command):
    """The path of a pipe, as a shell's `<(command)` gives it."""
    if ON_WINDOWS:
        pytest.skip("needs /dev/fd")
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        yield f"/dev/fd/{process.stdout.fileno()}"
        process.kill()


def nested(value, levels, wrap=lambda inner: [inner]):
    return reduce(lambda inner, _: wrap(inner), range(levels), value)


class Spaced(Toy):
    def __init__(self, observations=Toy.observation_space, actions=Toy.action_space, **ignored):
        super().__init__()
        self.observation_space, self.action_space = observations, actions

    def observe(self):
        return self.observation_space.sample()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("env_kwargs" + ".x" * 40_000 + " = 1", "nested too deeply"),
        ("[env_kwargs" + " . 'x.' . \"#\"" * 20_000 + "]", "nested too deeply"),
        ("".join(f"k{n}" + ".x" * 900 + " = 1\n" for n in range(500)), "nested too deeply"),
        ("env_kwargs = {x = " + "[" * 200 + "]" * 200 + "}", "nested too deeply"),
        ("env_kwargs = '" + '{"x":' * 50_000 + "'", "more than 64 deep"),
        ("opponents = '" + '{"x":' * 700 + "1" + "}" * 700 + "'", "more than 64 deep"),
        ("steps = " + "9" * 5000, "not valid TOML"),
        ("lr = '" + "x" * 500_000 + "'", "lr cannot be"),
    ],
    ids=["key", "table", "many keys", "array", "JSON", "opponents", "number", "text"],
)
def test_a_file_of_options_past_a_limit_is_refused(text, message):
    Path("options.toml").write_text(text)
    with refused_quickly(message):
        train(Toy, config="options.toml")


def test_dots_in_strings_and_comments_are_no_parts_of_a_key():
    dots = "x." * 100
    quotes = ["'", '"', "'''", '"""']
    lines = [f"text{n} = {quote}{dots}{quote}  # {dots}" for n, quote in enumerate(quotes)]
    text = "\n".join(["[env_kwargs]", *lines, f'escaped = "\\"{dots}"', f"sizes = {[0.5] * 100}"])
    Path("options.toml").write_text(text)
    run = train(Spaced, config="options.toml", steps=1)
    stored = tomllib.loads((run.path / "config.toml").read_text())
    assert stored["env_kwargs"] == tomllib.loads(text)["env_kwargs"]


@pytest.mark.parametrize("line", ["# nothing", "format = 1"])
def test_options_that_never_end_are_refused(line):
    with output_of(["yes", line]) as pipe, refused_quickly("larger than 1 MiB"):
        train(Toy, config=pipe)


def test_options_from_a_pipe_reach_every_seed():
    words = ["train", f"{TOYS}:Toy", "--seeds", "2", "--steps", "1", "--out", "all", "--quiet"]
    with output_of(["echo", "gamma = 0.25\nactors = 0\nrollout_len = 2"]) as pipe:
        assert main([*words, "--config", pipe]) == 0
    for seed in (0, 1):
        assert "gamma = 0.25" in Path(f"all/seed-{seed}/config.toml").read_text()


def test_arguments_too_deep_for_a_file_are_asked_for_again():
    arguments = {"tree": nested(0, 100)}
    run = train(Spaced, env_kwargs=arguments, steps=64)
    with pytest.raises(paceline.PacelineError, match=r"Pass again: .*env_kwargs="):
        paceline.resume(run.path)
    assert len(paceline.resume(run.path, env=Spaced, env_kwargs=arguments, steps=128).history) == 2


@pytest.mark.parametrize("side", ["observations", "actions"])
@pytest.mark.parametrize(
    ("space", "message"),
    [
        (Discrete(3 * 10**9), "more than 16,777,216"),
        (MultiDiscrete([2**62] * 4), "more than 16,777,216"),
        (Tuple([Discrete(10**7)] * 50), "more than 16,777,216"),
        (nested(Discrete(2), 2000, lambda inner: Tuple([inner])), "more than 64 deep"),
    ],
    ids=["choices", "a sum that overflows", "many leaves", "deep"],
)
def test_a_space_past_a_limit_is_refused_before_it_is_laid_out(side, space, message):
    with refused_quickly(message):
        train(partial(Spaced, **{side: space}))


def test_the_deepest_space_trains_and_loads():
    space = nested(Discrete(2), 64, lambda inner: Tuple([inner]))
    run = train(partial(Spaced, space, space), steps=1)
    assert paceline.load(run.path).act(space.sample()) in space


@pytest.mark.parametrize(
    ("space", "message"),
    [
        (Dict({(0, 1): Discrete(2)}), r"the key \(0, 1\)"),
        (Dict({b"raw": Discrete(2)}), "the key b'raw'"),
        (Box(0, 1, (1,), np.longdouble), "too wide a type"),
    ],
)
def test_a_space_that_no_file_could_hold_is_refused_before_training(space, message):
    with refused_quickly(message):
        train(partial(Spaced, space))


def test_numpys_numbers_serve_as_keys():
    space = Dict({key: Discrete(2) for key in np.arange(2)})
    run = train(partial(Spaced, space, space), steps=1)
    assert paceline.load(run.path).act(space.sample()) in space


@pytest.mark.parametrize("name", ["max_episode_steps", "seed", "eval_episodes"])
def test_a_number_of_thousands_of_digits_is_refused(name):
    Path("options.toml").write_text(f"{name} = 0x{'f' * 5000}")
    with refused_quickly("more than 100 digits"):
        train(Toy, config="options.toml")


@pytest.mark.parametrize(
    "command", ["train CartPole-v1 --out", "train --config", "resume", "eval", "export", "report"]
)
def test_a_path_that_cannot_be_used_is_explained(command, capsys):
    for path, cause in {"~nobody-at-all/run": "home folder", "x" * 300: "too long"}.items():
        assert main([*command.split(), path]) == 1
        assert cause in capsys.readouterr().err


def test_a_command_that_runs_out_of_memory_says_so(capsys):
    Path("greedy.py").write_text("import numpy\ndef make():\n    numpy.empty(2**59, 'u1')")
    assert main(["train", "greedy.py:make"]) == 1
    assert "Out of memory. Unable to allocate" in capsys.readouterr().err


def test_a_stored_space_is_counted_as_a_whole():
    box = {"type": "Box", "shape": [2**24], "low": [0], "high": [1], "dtype": "float32"}
    with refused_quickly("more than 16,777,216", ValueError):
        rebuild({"type": "Tuple", "items": [box] * 100})


def test_a_run_past_the_limit_on_address_space_is_refused():
    with refused_quickly("ulimit -v.*Lower buffer_size"):
        train(Toy, algo="dqn", buffer_size=GIB // 16)


@pytest.mark.parametrize(
    "spaces",
    [{"actions": Discrete(10**6)}, {"observations": Box(0, 255, (3000, 3000), np.uint8)}],
    ids=["last layer", "layer after the convolutions"],
)
def test_every_large_layer_counts_towards_the_memory(spaces):
    with refused_quickly("Lower hidden"):
        train(partial(Spaced, **spaces), hidden=10**6, num_envs=1, rollout_len=1)


WIDE = np.zeros(50_000, np.float32)


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        ([(WIDE, 1), None] * 30_000, "more than 4 GiB"),
        ([(WIDE, 1)] * 10_000, "no room"),
        (itertools.repeat((WIDE, 1)), "no room"),
        (itertools.repeat(None), "without end"),
    ],
    ids=["past the limit", "past the memory", "endless", "endless endings"],
)
def test_too_many_examples_are_refused(examples, message):
    spaces = {"observation_space": Box(-1, 1, WIDE.shape), "action_space": Discrete(2)}
    with refused_quickly(message):
        paceline.imitate(examples, **spaces, hidden=4, rollout_len=8)
