import tomllib
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from toys import TOYS, Spot, Toy, saved_arrays, train

import paceline
from paceline.runs.config_file import ConfigFile
from paceline.training.local import LocalRun
from paceline.training.options import Options


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (Toy, {"gama": 0.9}, "Did you mean 'gamma'"),
        (Toy, {"learning_rate": 0.1}, "Did you mean 'lr'"),
        (Toy, {"gamma": 1.5}, "gamma cannot be 1.5.*less than or equal to 1"),
        (Toy, {"lr": float("nan")}, "lr cannot be nan"),
        (Toy, {"steps": True}, "steps cannot be True"),
        (Toy, {"hidden": (64, 0)}, "hidden cannot be"),
        (Toy, {"activation": "gelu"}, "'tanh' or 'relu'"),
        (Toy, {"algo": "reinforse"}, "Did you mean 'reinforce'"),
        (Toy, {"algo": object()}, "does not derive from paceline.Algorithm"),
        (Toy, {"algo": "mappo"}, "needs a PettingZoo environment"),
        (Toy, {"model": "lsmt"}, "Did you mean 'lstm'"),
        (Toy, {"model": "cnn"}, "needs an image"),
        (Toy, {"model": "grid"}, "at most 400 cells"),
        (Toy, {"filters": 8}, "other models take none"),
        (Spot, {"filters": ()}, "at least one number in `filters`"),
        (Spot, {"model": "lstm", "engine": "fused"}, "not the lstm model on images"),
        (Toy, {"device": "gpu"}, "no device 'gpu'"),
        (Toy, {"actors": 9}, "9 actors cannot share 4 environments"),
        (Toy, {"env_kwargs": {"lenght": 3}}, "does not take these env_kwargs"),
        (Toy, {"config": "absent.toml"}, "Cannot read absent.toml"),
        (Toy(), {}, "pass a function"),
        (dict, {}, "gave a dict"),
        (lambda: SyncVectorEnv([Toy] * 3), {}, "num_envs is 3 and not 4"),
        ("cartpol-v1", {}, "Did you mean 'CartPole-v1'"),
        ("LunarLander-v2", {}, "Did you mean 'LunarLander-v3'"),
        ("nowhere:make", {}, "no module 'nowhere'"),
        ("nowhere.py:make", {}, "Cannot read .*nowhere.py"),
        (f"{TOYS}:Drfit", {}, "Did you mean 'Drift'"),
        (None, {}, "Name an environment"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_folder(env, options, message):
    with pytest.raises(paceline.PacelineError, match=message):
        train(env, **options)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("name", "typed", "meant"),
    [
        ("steps", "1e6", 1_000_000),
        ("steps", 2e5, 200_000),
        ("steps", "50_000", 50_000),
        ("steps", np.int64(5), 5),
        ("lr", "3e-4", 3e-4),
        ("hidden", "64,32", (64, 32)),
        ("hidden", "[64, 32]", (64, 32)),
        ("hidden", 8, (8,)),
        ("target_kl", "None", None),
        ("env_kwargs", '{"g": null}', {"g": None}),
    ],
)
def test_values_are_read_as_people_type_them(name, typed, meant):
    assert getattr(Options.parse({name: typed}), name) == meant


def test_keywords_win_over_a_file_as_windows_saves_it():
    lines = [f"env = '{TOYS}:Toy'", "gamma = 0.5", "lam = 0.5", "rollout-len = 8", "[env_kwargs]"]
    Path("a.toml").write_text("\n".join([*lines, "length = 3"]), "utf-8-sig", newline="\r\n")
    run = paceline.train(config="a.toml", lam=0.25, steps=1, quiet=True)
    resolved = tomllib.loads((run.path / "config.toml").read_text())
    assert [resolved[key] for key in ("gamma", "lam", "rollout_len")] == [0.5, 0.25, 8]
    assert run.history[0]["EpLen"] == 3


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"algo = ppo", "not valid TOML.*line 1"),
        ("lr = 1".encode("utf-16"), "Save it as UTF-8"),
        (b"hidden = " + b"[" * 5000, "nested too deeply"),
        (b"#" * 2**21, "larger than 1 MiB"),
        (b"format = 2", "upgrade Paceline"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_a_bad_file_of_options_is_explained(content, message):
    Path("a.toml").write_bytes(content)
    with pytest.raises(paceline.PacelineError, match=message):
        train(Toy, config="a.toml")


def test_a_runs_config_repeats_the_run():
    first = train("Pendulum-v1", env_kwargs={"g": 3.0, "render_mode": None}, target_kl=None)
    again = paceline.train(config=first.path / "config.toml", quiet=True)
    assert saved_arrays(again) == saved_arrays(first)


_values = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 99) | st.floats() | st.text(max_size=6),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=3,
)


@settings(max_examples=400, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from(
        sorted(Options.model_fields.keys() - {"out", "quiet", "init_from", "eval_env", "baseline"})
    ),
    _values,
)
def test_any_value_is_refused_or_survives_the_config_file(name, value):
    try:
        options = Options.parse({name: value})
        unused = options.unused()  # which looks the algorithm up
    except paceline.PacelineError as error:
        refusal = str(error)
    else:
        refusal = None
        ConfigFile.of("id", options).write(Path("config.toml"))
        values = ConfigFile.read(Path("config.toml")).values
        assert values.pop("env") == "id"
        if name in unused:
            assert name not in values
        else:
            assert name == "algo" or repr(Options.parse(values)) == repr(options)
    assert refusal is None or name in refusal


@pytest.mark.parametrize(
    ("env", "given", "expected"),
    [
        ("Pendulum-v1", {}, {"ent_coef": 0, "rollout_len": 128}),
        ("classic/tictactoe-v3", {}, {"model": "grid", "ent_coef": 0.2, "hidden": ()}),
        ("classic/connect_four-v3", {}, {"model": "grid", "lam": 0.6, "hidden": ()}),
        ("classic/connect_four-v3", {"model": "mlp"}, {"ent_coef": 0.4, "hidden": (256, 256)}),
        ("Pendulum-v1", {"lr": 2e-4}, {"vf_lr": 2e-4}),
        ("CartPole-v1", {"steps": 9, "algo": "vpg"}, {"minibatch_size": None, "gamma": 0.997}),
    ],
)
def test_defaults_follow_the_spaces_and_the_other_options(env, given, expected):
    options = LocalRun(env, Options.parse(given | {"actors": 0}), ExitStack()).options
    assert {name: getattr(options, name) for name in expected} == expected


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", "classic/connect_four-v3"])
def test_only_the_copies_of_a_vector_environment_depend_on_the_number_of_steps(env):
    def chosen(steps):
        options = LocalRun(env, Options.parse({"steps": steps, "actors": 0}), ExitStack()).options
        varying = ("steps", "num_envs", "rollout_len") if env == "CartPole-v1" else ("steps",)
        return options.explicit_values() | dict.fromkeys(varying)

    assert chosen(10_000) == chosen(1_000_000) == chosen(100_000_000)


@pytest.mark.parametrize(
    ("given", "shape"),
    [
        ({"steps": 60_000}, (16, "auto")),
        ({"steps": 250_000}, (25, 81)),
        ({}, (100, 64)),
        ({"rollout_len": 8}, (16, 8)),
    ],
)
def test_a_long_run_has_more_copies_of_a_vector_environment(given, shape):
    run = paceline.train("CartPole-v1", callback=lambda row: False, quiet=True, **given)
    stored = tomllib.loads((run.path / "config.toml").read_text(encoding="utf-8"))
    assert (stored["num_envs"], stored["rollout_len"]) == shape
