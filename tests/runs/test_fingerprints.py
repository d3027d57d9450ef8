"""Telling apart the Python objects that a run is given."""

import os
import subprocess
import sys
import threading
from functools import cache, partial
from pathlib import Path

import gymnasium
import numpy as np
import pandas as pd
import pytest
from toys import Toy, train

import paceline
from paceline.runs.fingerprint import fingerprint

length = 0  # shares its name with an attribute of Measured
LEVEL = 1


class Measured:
    def size(self):
        return self.length


class Guarded:
    def __init__(self, content):
        self.lock, self.content = threading.Lock(), content


class Refusing(Guarded):
    def __getstate__(self):
        raise RuntimeError("not to be copied")


class Slotted:
    __slots__ = ("content",)

    def __init__(self, content):
        self.content = content


def local_class(n):
    class Local:
        @property
        def size(self):
            return n

    return Local


def ring(n):
    links = [Guarded(place == 500 + n) for place in range(1000)]
    for link, successor in zip(links, links[1:] + links[:1], strict=True):
        link.successor = successor
    return links[0]


MAKERS = {
    "table": lambda n: pd.DataFrame({"price": [1.0] * 500 + [n] + [1.0] * 500, "shop": "a"}),
    "table of text": lambda n: pd.DataFrame({"shop": ["a", f"b{n}"]}),
    "table of lists": lambda n: pd.DataFrame({"basket": [[1], [2, n]]}),
    "column names": lambda n: pd.DataFrame({f"c{n}": [1]}),
    "dates": lambda n: pd.Series([1, 2], pd.date_range(f"202{n}", periods=2, tz="UTC")),
    "array": lambda n: np.arange(5000) == 2000 + n,
    "array of objects": lambda n: np.array([{"a": n}, "text"], object),
    "dtype": lambda n: np.zeros(3, ["i4", "f4"][n]),
    "sets": lambda n: [{"a", "b", "c", n}, frozenset(["a", "b", "c", str(n)])],
    "closure": lambda n: lambda word: word in {"a", "b", "c"} and n,
    "cached": lambda n: cache(lambda: n),
    "partial": lambda n: partial(Toy, length=n),
    "class": local_class,
    "method": lambda n: Toy(n).reset,
    "lock": Guarded,
    "refusal": Refusing,
    "slots": Slotted,
    "nested": lambda n: Guarded(Guarded(Guarded(Guarded([n])))),
    "ring": ring,
}


def fingerprints(n):
    return {kind: fingerprint(make(n)) for kind, make in MAKERS.items()}


def test_unequal_objects_have_unequal_fingerprints():
    first, second = fingerprints(0), fingerprints(1)
    assert [kind for kind in MAKERS if first[kind] == second[kind]] == []


def test_equal_objects_have_one_fingerprint_in_any_process():
    here = Path(__file__).parent
    paths = os.pathsep.join([str(here), str(here.parent), *sys.path])
    code = "import test_fingerprints as t; print(t.fingerprints(0))"
    variables = os.environ | {"PYTHONPATH": paths, "PYTHONHASHSEED": "7"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=variables, text=True)
    assert printed.strip() == str(fingerprints(0))


def test_a_space_keeps_its_fingerprint_once_it_has_been_printed():
    space = gymnasium.spaces.Box(0, 1, (2,))
    before = fingerprint(space)
    assert repr(space).startswith("Box")
    assert fingerprint(space) == before


def test_equal_data_has_one_fingerprint_however_it_was_built():
    grid = np.arange(6.0).reshape(3, 2)
    grown = pd.DataFrame({"a": grid[:, 0]}).assign(b=grid[:, 1])
    assert fingerprint(grown) == fingerprint(pd.DataFrame(grid, columns=["a", "b"]))
    assert fingerprint([grid, grid]) == fingerprint([grid.copy(), np.asfortranarray(grid)])


def test_code_counts_the_globals_that_it_reads_and_no_others(monkeypatch):
    def make():
        return [LEVEL for _ in range(2)]

    measured, made = fingerprint(Measured), fingerprint(make)
    monkeypatch.setitem(globals(), "length", 1)
    monkeypatch.setitem(globals(), "LEVEL", 2)
    assert fingerprint(Measured) == measured
    assert fingerprint(make) != made


def test_a_policy_counts_by_its_weights():
    first, second = (train(Toy, steps=1, seed=seed).path for seed in (0, 1))
    assert fingerprint(paceline.load(first)) == fingerprint(paceline.load(first))
    assert fingerprint(paceline.load(first)) != fingerprint(paceline.load(second))


@pytest.mark.parametrize("in_factory", [False, True])
def test_an_object_that_a_run_has_used_is_the_same_task_until_the_user_changes_it(
    in_factory, capsys
):
    toy = Toy()
    env = (lambda: toy) if in_factory else toy
    run = train(env, num_envs=1, steps=32)
    paceline.resume(run.path, env=env, steps=64, quiet=True)
    paceline.resume(run.path, env=env, steps=96, quiet=True)
    assert "changed" not in capsys.readouterr().err
    toy.length = 3
    paceline.resume(run.path, env=env, steps=128, quiet=True)
    assert "env changed" in capsys.readouterr().err
