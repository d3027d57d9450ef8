"""Damage is noticed, the last good copy survives, and what Paceline writes it can read."""

import csv
import pickle
import shutil
import sys
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toys import TOYS, Drift, Toy, column, saved_arrays, timeless, train

import paceline
from paceline.cli import main

DRIFT = f"{TOYS}:Drift"


def checkpoints(run):
    return sorted((run.path / "checkpoints").glob("*.safetensors"))


def edit(path, change):
    path.write_bytes(change(path.read_bytes()))


def zero_tensors(content):
    half = (len(content) - 8 - int.from_bytes(content[:8], "little")) // 2
    return content[:-half] + bytes(half)


def zero_middle(content):
    middle = len(content) // 2
    return content[:middle] + bytes(20) + content[middle + 20 :]


DAMAGE = {
    "zeroed tensors": zero_tensors,
    "one bit": lambda content: content[:-2] + bytes([content[-2] ^ 1]) + content[-1:],
    "metadata": lambda content: content.replace(b'version\\": ', b'version\\":1'),
    "tensor type": lambda content: content.replace(b'"F32"', b'"I32"', 1),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_resume_names_a_damaged_checkpoint_and_goes_back_to_a_good_one(damage, capsys):
    run = train(DRIFT, checkpoint_every=0)
    weights, newest = saved_arrays(run), checkpoints(run)[-1]
    edit(newest, DAMAGE[damage])
    resumed = paceline.resume(run.path, keep_checkpoints=1, quiet=True)
    assert f"{newest.name} is damaged" in capsys.readouterr().err
    assert (saved_arrays(resumed), timeless(resumed)) == (weights, timeless(run))
    assert checkpoints(run) == [newest]
    assert Path(f"{newest}.damaged").exists()


def test_damaged_checkpoints_never_push_out_a_good_one():
    run = train(DRIFT, checkpoint_every=0, keep_checkpoints=4)
    for path in checkpoints(run)[1:]:
        edit(path, zero_tensors)
    paceline.resume(run.path, keep_checkpoints=1, callback=lambda row: False)
    assert [path.stem[-1] for path in checkpoints(run)] == ["2"]


def test_with_no_good_checkpoint_resume_refuses_and_changes_nothing():
    run = train(DRIFT, checkpoint_every=0)
    for path in checkpoints(run):
        edit(path, zero_tensors)
    before = {path: path.read_bytes() for path in run.path.rglob("*.safetensors")}
    with pytest.raises(paceline.PacelineError, match="no other checkpoint"):
        paceline.resume(run.path, steps=999)
    assert before == {path: path.read_bytes() for path in run.path.rglob("*.safetensors")}


@pytest.mark.parametrize(
    ("name", "damage"),
    [*(("policy.safetensors", damage) for damage in DAMAGE), ("best.safetensors", "one bit")],
)
def test_a_damaged_policy_is_refused_and_a_resume_mends_it(name, damage):
    run = train(DRIFT)
    whole = load_file(run.path / name)
    edit(run.path / name, DAMAGE[damage])
    with pytest.raises(paceline.PacelineError, match=rf"{name} is damaged.*update-0+4\S+ is whole"):
        paceline.load(run.path / name)
    paceline.resume(run.path)
    np.testing.assert_equal(load_file(run.path / name), whole)


def test_a_checkpoint_loads_as_its_policy(capsys):
    settings = {"checkpoint_every": 0, "max_lag": 1, "max_episode_steps": 2}
    run, stopped = (
        train(DRIFT, callback=lambda r, n=n: r["Epoch"] < n, **settings) for n in (4, 2)
    )
    earlier = paceline.load(checkpoints(run)[0])
    assert paceline.evaluate(earlier, DRIFT, 3) == paceline.evaluate(stopped.policy, DRIFT, 3)
    assert paceline.evaluate(earlier, DRIFT, 3) != paceline.evaluate(run.policy, DRIFT, 3)
    assert main(["eval", str(checkpoints(run)[0]), "--episodes", "1"]) == 0
    assert "mean length 2.0" in capsys.readouterr().out


def test_a_checkpoint_without_a_checksum_or_a_time_limit_loads_with_its_runs_limit():
    run = train(DRIFT, max_episode_steps=2)
    (path,) = checkpoints(run)
    with safe_open(path, "numpy") as file:
        metadata = {key: text for key, text in file.metadata().items() if key != "checksum"}
    metadata["tree"] = metadata["tree"].replace('"max_episode_steps": 2, ', "")
    save_file(load_file(path), path, metadata)
    assert paceline.evaluate(paceline.load(path), DRIFT, 2).lengths == [2, 2]


def test_after_going_back_the_policy_file_is_the_older_checkpoints_at_once():
    run = train(DRIFT, checkpoint_every=0)
    expected = saved_arrays(train(DRIFT, callback=lambda row: row["Epoch"] < 2))
    for path in checkpoints(run)[1:]:
        path.unlink()
    seen = []
    paceline.resume(
        run.path, checkpoint_every=999, callback=lambda row: seen.append(saved_arrays(run))
    )
    assert seen[0] == expected


@pytest.mark.parametrize(
    ("change", "lost"),
    [
        (lambda text: text + bytes(4096), []),
        (lambda text: text + bytes(200_000) + b"\n", []),
        (lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n") + b"\r\n" + bytes(9), []),
        (lambda text: text.replace(b"\n2\t", b"\n\xff\0\t"), [2]),
        (lambda text: bytes(50) + text[50:], []),
    ],
    ids=["zeros", "a line of zeros", "CRLF", "a row", "the header"],
)
def test_a_run_with_a_damaged_history_resumes_with_every_row_that_is_left(change, lost, capsys):
    # Settings that follow the run add columns, whose names only the header holds.
    fixed = {"gamma": 0.99, "lam": 0.95, "lr": 1e-3, "ent_coef": 0}
    expected = timeless(train(DRIFT, **fixed))
    run = train(DRIFT, **fixed, callback=lambda row: row["Epoch"] < 3)
    edit(run.path / "progress.txt", change)
    damaged = (run.path / "progress.txt").read_bytes()
    resumed = paceline.resume(run.path)
    assert timeless(resumed) == [row for row in expected if row["Epoch"] not in lost]
    if lost:
        assert "only 2 of the run's 3 rows" in capsys.readouterr().err
        assert (run.path / "progress.txt.damaged").read_bytes() == damaged


@pytest.mark.parametrize("change", [zero_middle, lambda content: content[:-9]])
def test_damaged_events_are_written_again(change):
    run = train(DRIFT, callback=lambda row: row["Epoch"] < 3)
    edit(run.path / "events.out.tfevents.paceline", change)
    paceline.resume(run.path)
    events = EventAccumulator(str(run.path)).Reload().Scalars("Epoch")
    assert [event.value for event in events] == [1, 2, 3, 4]


@pytest.mark.parametrize("before", [b"format", b"gamma", b"[env_kwargs]", b"truncates"])
def test_defaults_never_stand_in_for_options_that_were_cut_off(before):
    run = train(Toy, gamma=0.5, env_kwargs={"length": 3, "truncates": True})
    edit(run.path / "config.toml", lambda text: text[: text.index(before)])
    with pytest.raises(paceline.PacelineError, match=r"config\.toml is cut off"):
        paceline.resume(run.path, env=Toy, steps=320)


def test_a_report_names_damage_and_shows_the_rest(capsys):
    runs = [train(DRIFT, seed=seed, out=f"all/run{seed}") for seed in range(4)]
    edit(runs[1].path / "config.toml", zero_middle)
    edit(runs[2].path / "progress.txt", zero_middle)
    edit(checkpoints(runs[3])[0], lambda content: content[:99])
    assert main(["report", "all"]) == 0
    page, errors = Path("report.html").read_text(encoding="utf-8"), capsys.readouterr().err
    assert "all/run0, all/run2, all/run3" in page
    for name in ("run1/config.toml", "run2/progress.txt", "run3/checkpoints"):
        assert str(Path(name)) in page
        assert str(Path(name)) in errors


def test_runs_share_a_band_only_if_their_python_objects_are_alike(monkeypatch):
    monkeypatch.setattr("paceline.runs.report.page.chart", lambda *arguments: "")  # slow to draw

    def lasting(length):
        return lambda: Toy(length)

    class Mine(paceline.Algorithm):
        def __init__(self, weight=0):
            self.weight = weight

    class Yours(Mine):
        pass

    settings = [
        lambda: {"env": Toy},
        lambda: {"env": Toy, "algo": Mine},
        lambda: {"env": Toy, "algo": Yours},
        lambda: {"env": Toy, "algo": Mine(1)},
        lambda: {"env": Toy, "algo": Mine(2)},
        lambda: {"env": lasting(3)},
        lambda: {"env": lasting(4)},
        lambda: {"env": lambda: Toy(6)},
        lambda: {"env": lambda: Toy(7)},
        lambda: {"env": partial(Toy, 8)},
        lambda: {"env": partial(Toy, 9)},
        lambda: {"env": Toy, "env_kwargs": {"length": np.int8(2)}},
        lambda: {"env": Toy, "env_kwargs": {"length": np.int8(3)}},
    ]
    for number, setting in enumerate(settings):
        for seed in (0, 1):
            train(**setting(), steps=1, seed=seed, out=f"all/{number}-{seed}")
    assert main(["report", "all"]) == 0
    page = Path("report.html").read_text(encoding="utf-8")
    assert all(f">all/{n}-0, all/{n}-1</td>" in page for n in range(len(settings)))


def with_table(table):
    return Toy(len(table) % 7 + 1)


def test_a_config_of_any_size_is_read_back():
    table = ["x" * 1000] * 1100
    run = train(with_table, env_kwargs={"table": table}, steps=64)
    assert (run.path / "config.toml").stat().st_size > 2**20
    assert len(paceline.resume(run.path, env=with_table, steps=128).history) == 2


def test_arguments_that_a_file_would_change_are_asked_for_again():
    run = train(with_table, env_kwargs={"table": {1: 0.5}}, steps=64)
    with pytest.raises(paceline.PacelineError, match=r"Pass again: env_kwargs="):
        paceline.resume(run.path, env=with_table, steps=128)


def test_odd_metric_names_stay_text_and_come_back_as_they_were():
    names = ["=1+1", "+a", "-b", "@c", " =d", "e\tf", "g\nh", "i\rj", "'=1+1", 'k"l', "m\\t", "é"]

    class Odd(paceline.Algorithm):
        def metrics(self, steps, options):
            return {name: index for index, name in enumerate(names)}

    run = train(Toy, algo=Odd, callback=lambda row: False)
    run = paceline.resume(run.path, env=Toy, algo=Odd)
    assert [[row[name] for name in names] for row in run.history] == [list(range(12))] * 4
    lines = (run.path / "progress.txt").read_text(encoding="utf-8").splitlines()
    assert [line.count("\t") + 1 for line in lines] == [len(run.history[0])] * 5
    header = next(csv.reader(lines, "excel-tab"))
    assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in header)


def test_memory_does_not_grow_with_the_history_even_when_a_column_comes_late():
    class Late(paceline.Algorithm):
        late = False

        def metrics(self, steps, options):
            return {"Late": 1} if self.late else {}

    run, rows = train(Toy, algo=Late, steps=64), 8_000
    edit(run.path / "progress.txt", lambda text: text + text.partition(b"\n")[2] * (rows - 1))
    Late.late = True
    tracemalloc.start()
    resumed = paceline.resume(run.path, env=Toy, algo=Late, steps=128)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6e6
    assert np.array_equal(column(resumed, "Late"), [np.nan] * rows + [1], equal_nan=True)


def test_a_history_is_that_of_its_moment_whatever_becomes_of_the_folder():
    stopped = train(DRIFT, callback=lambda row: False)
    resumed = paceline.resume(stopped.path)
    shutil.rmtree(resumed.path)
    assert column(stopped, "Epoch") == [1]
    assert column(pickle.loads(pickle.dumps(resumed)), "Epoch") == [1, 2, 3, 4]


@pytest.mark.skipif(sys.platform != "linux", reason="needs a device that is always full")
@pytest.mark.parametrize(
    ("update", "said"), [(1, "64, with no checkpoint"), (3, "192, with a checkpoint from step 128")]
)
def test_a_full_disk_is_followed_by_what_is_really_saved(update, said, capsys):
    class Filling(paceline.Algorithm):
        def metrics(self, steps, options):
            Path("run/checkpoints").mkdir(exist_ok=True)
            link = Path(f"run/checkpoints/update-{update:09}.safetensors.partial")
            link.unlink(missing_ok=True)
            link.symlink_to("/dev/full")
            return {}

    with pytest.raises(paceline.PacelineError, match="No space left") as caught:
        train(Toy, algo=Filling, out="run", checkpoint_every=0)
    assert "intact" not in str(caught.value)
    assert f"Stopped at step {said}." in capsys.readouterr().err


def test_weights_that_are_not_finite_promise_no_checkpoint(capsys):
    class Broken(paceline.Algorithm):
        def advantages(self, steps, options):
            return steps.rewards * np.nan, steps.rewards * np.nan

    with pytest.raises(paceline.PacelineError, match="not finite") as caught:
        train(Drift, algo=Broken)
    assert "intact" not in str(caught.value)
    assert "with no checkpoint" in capsys.readouterr().err
