"""Policy files and checkpoints, whole and damaged, and the folder that holds them."""

import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from toys import TOYS, Drift, Toy, saved_arrays, train

import paceline


class Bomb:
    def __reduce__(self):
        return os.mkdir, ("exploded",)


def edit_metadata(path, edit):
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()
    del metadata["checksum"]  # as in older files, which only the later checks protect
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


@pytest.mark.parametrize(
    ("has_table", "message"), [(True, "does not fit its model"), (False, "do not fit its layers")]
)
def test_a_policy_whose_layers_do_not_fit_its_weights_is_refused(has_table, message):
    def widen(metadata):
        tree = json.loads(metadata["tree"])
        blueprint = tree["policies"]["agent"]["blueprint"]
        blueprint["hidden"] = [9000]
        if not has_table:  # as in older files
            del blueprint["layers"], blueprint["distribution_parameters"]
        return {"tree": json.dumps(tree)}

    file = train(Toy, hidden=(8,)).path / "policy.safetensors"
    edit_metadata(file, widen)
    with pytest.raises(paceline.PacelineError, match=message):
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
