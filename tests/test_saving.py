import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from toys import TOYS, Drift, Toy, saved_arrays, train

import paceline

OBSERVATIONS = np.random.default_rng(0).normal([100, 10], 10, (20, 2))


def pushes(policy):
    return [float(policy.act(observation)["push"][0]) for observation in OBSERVATIONS]


def test_a_policy_acts_alike_in_a_new_process_which_loads_no_extra():
    run = train(Drift, steps=1000)
    script = f"""
import json, sys, paceline
policy = paceline.load({str(run.path)!r})
pushes = [float(policy.act(o)["push"][0]) for o in {OBSERVATIONS.tolist()}]
paceline.train("CartPole-v1", steps=1, quiet=True)
extras = {{"torch", "pettingzoo", "grpc", "onnx", "onnxruntime", "ray"}} & set(sys.modules)
print(json.dumps([pushes, list(extras)]))
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    assert json.loads(output) == [pushes(run.policy), []]
    assert len(set(pushes(run.policy))) > 5
    shift = load_file(run.path / "policy.safetensors")["policy/policies/agent/weights/shift"]
    assert shift[0] == pytest.approx(100, abs=10)


def test_evaluation_moves_nothing_and_repeats():
    run = train(Drift)
    actions, files = pushes(run.policy), saved_arrays(run)
    first, again, other = (paceline.evaluate(run.policy, Drift, 5, seed) for seed in (1, 1, 2))
    assert first == again != other
    assert (pushes(run.policy), saved_arrays(run)) == (actions, files)


def test_samples_vary_and_follow_a_seed():
    policy = train(Drift).policy

    def samples(seed):
        policy.reset(seed)
        return [policy.act([100, 0], deterministic=False)["push"][0] for _ in range(5)]

    assert samples(1) == samples(1) != samples(2)


def test_a_policy_is_refused_an_environment_of_other_spaces():
    with pytest.raises(paceline.PacelineError, match=r"trained on Box.*but CartPole-v1 has"):
        paceline.evaluate(train(Drift).policy, "CartPole-v1")


class Bomb:
    def __reduce__(self):
        return os.mkdir, ("exploded",)


def edit_metadata(path, edit):
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()
    save_file(load_file(path), path, metadata | edit(metadata))


DAMAGE = {
    "pickle": (lambda path: path.write_bytes(pickle.dumps(Bomb())), "never a pickle"),
    "cut off": (lambda path: path.write_bytes(path.read_bytes()[:-9]), "cut off"),
    "empty": (lambda path: path.write_bytes(b""), "cut off"),
    "foreign": (lambda path: save_file({"w": np.zeros(1)}, path), "of another kind"),
    "newer": (lambda path: edit_metadata(path, lambda _: {"format": "2"}), "upgrade Paceline"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_policy_or_checkpoint_is_refused_and_nothing_runs(damage):
    spoil, message = DAMAGE[damage]
    run = train(f"{TOYS}:Toy")
    spoil(run.path / "best.safetensors")
    with pytest.raises(paceline.PacelineError, match=message):
        paceline.load(run.path / "best.safetensors")

    spoil(max((run.path / "checkpoints").iterdir()))
    before = {name: (run.path / name).read_bytes() for name in ("progress.txt", "config.toml")}
    with pytest.raises(paceline.PacelineError, match=message):
        paceline.resume(run.path, steps=999, quiet=True)
    assert before == {name: (run.path / name).read_bytes() for name in before}
    assert not Path("exploded").exists()


def test_a_policy_whose_layers_do_not_fit_its_weights_is_refused():
    file = train(Toy, hidden=(8,)).path / "policy.safetensors"
    edit_metadata(file, lambda old: {"tree": old["tree"].replace("[8]", "[9000]")})
    with pytest.raises(paceline.PacelineError, match="do not fit its layers"):
        paceline.load(file)


@pytest.fixture(scope="module")
def policy_bytes(tmp_path_factory):
    run = train(Drift, hidden=(2,), out=tmp_path_factory.mktemp("run"))
    return (run.path / "policy.safetensors").read_bytes()


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, 1500), st.sampled_from(b'019-"{[,:en\\\xff'))
def test_a_policy_with_a_changed_byte_is_refused_or_usable(policy_bytes, place, byte):
    content = bytearray(policy_bytes)
    content[place % len(content)] = byte
    Path("changed").write_bytes(content)
    try:
        action = paceline.load("changed").act(np.zeros(2))
    except paceline.PacelineError as error:
        refusal = str(error)
    else:
        refusal = None
    assert len(action) == 2 if refusal is None else "changed" in refusal or "space" in refusal


def test_an_existing_run_is_never_overwritten():
    first = train(Toy, out="run")
    before = saved_arrays(first)
    with pytest.raises(paceline.PacelineError, match="already exists"):
        train(Toy, out="run", seed=1)
    assert saved_arrays(first) == before
    assert [train(Toy).path.name for _ in range(2)] == ["Toy-1", "Toy-2"]


def test_the_best_policy_is_kept_beside_the_latest():
    class Unlearn(paceline.Algorithm):
        sign = 1

        def advantages(self, steps, options):
            advantages, returns = super().advantages(steps, options)
            return self.sign * advantages, returns

        def after_update(self, row):
            self.sign = -1 if row["Epoch"] >= 8 else 1

    run = paceline.train("CartPole-v1", algo=Unlearn, steps=50_000, anneal_lr=False, quiet=True)
    best, latest = (
        paceline.evaluate(paceline.load(path), "CartPole-v1", 10).mean_return
        for path in (run.path / "best.safetensors", run.path)
    )
    assert best > 100 > 30 > latest
