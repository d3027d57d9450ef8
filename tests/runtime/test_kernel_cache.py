"""A cache of compiled kernels that cannot be written, is damaged, or is stale."""

import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from hosts import run

import paceline
from paceline.runtime.jit import kernel


def define(folder):
    """A new kernel, as a new process would have it, whose cache is in `folder`."""
    file = folder / "small.py"
    if not file.exists():
        file.write_text("def double(x):\n    return 2 * x\n")
    names = {"__name__": __name__}
    exec(compile(file.read_text(), file, "exec"), names)
    return kernel()(names["double"])


def test_a_read_only_installation_and_home_compile_and_go_on():
    # Permissions do not hold root back, so a file takes the place of each folder to write to.
    package, unwanted = Path(paceline.__file__).parent, shutil.ignore_patterns("__pycache__")
    copy = shutil.copytree(package, Path("site/paceline"), ignore=unwanted)
    for module in list(copy.rglob("__init__.py")):
        module.with_name("__pycache__").touch()
    Path("home").touch()
    home = str(Path("home").resolve())
    places = {"PYTHONPATH": "site", "HOME": home, "XDG_CACHE_HOME": home, "NUMBA_CACHE_DIR": ""}
    code = """
import numpy as np, paceline
from paceline.algorithms.advantages import Trajectories
assert "site" in paceline.__file__
ones, zeros = np.ones(2, "f"), np.zeros(2, "f")
print(Trajectories(ones, ones, ones, zeros, zeros, np.arange(2) > 0, ones).returns_to_go(0.5))
"""
    result = run([sys.executable, "-c", code], places)
    assert result.stdout == "[1.5 1. ]\n"
    assert "set NUMBA_CACHE_DIR" in result.stderr


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: content.replace(b"double", b"triple"),
    ],
    ids=["emptied", "cut", "altered"],
)
def test_a_damaged_cache_is_compiled_again_and_mended(tmp_path, damage):
    first = define(tmp_path)
    assert first(1) == 2
    [file] = Path(first.stats.cache_path).glob("small.*.nbc")
    file.write_bytes(damage(file.read_bytes()))
    second, third = define(tmp_path), define(tmp_path)
    assert second(2) == third(2) == 4
    assert second.stats.cache_misses
    assert third.stats.cache_hits


@contextmanager
def little_room():
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_cache_costs_only_a_warning(tmp_path, caplog):
    double = define(tmp_path)
    with little_room():
        results = double(1), double(np.float32(0.5))
    assert results == (2, 1.0)
    assert caplog.text.count("Cannot cache kernels") == 1


def test_a_failed_save_does_not_bring_back_the_code_from_before_an_edit(tmp_path):
    assert define(tmp_path)(1) == 2
    (tmp_path / "small.py").write_text("def double(x):\n    return 20 * x\n")
    with little_room():
        assert define(tmp_path)(1) == 20
    assert define(tmp_path)(1) == 20


def test_an_edit_is_compiled_again_where_a_kernel_can_read_it_and_nowhere_else():
    package, unwanted = Path(paceline.__file__).parent, shutil.ignore_patterns("__pycache__")
    copy = shutil.copytree(package, Path("site/paceline"), ignore=unwanted)
    (copy / "rates.py").write_text("RATE = 2")
    (copy / "fees.py").write_text("FEE = 0")
    (copy / "bill.py").write_text("""
from typing import Protocol
from paceline.rates import RATE
from paceline.runtime.jit import compiled_method, kernel
class Order(Protocol):
    @compiled_method
    def fee(self): ...
@kernel()
def total(order):
    return RATE * order.count + order.fee()
""")
    (copy / "orders.py").write_text("""
from typing import NamedTuple
from . import fees
class Small(NamedTuple):
    count: int
    def fee(self):
        return fees.FEE
""")
    code = """
from paceline import bill, orders
print(bill.total(orders.Small(5)), bool(bill.total.stats.cache_hits))
"""

    def after_writing(name, text):
        (copy / name).write_text(text)
        return run([sys.executable, "-c", code], {"PYTHONPATH": "site"}).stdout.strip()

    assert after_writing("notes.py", "") == "10 False"
    assert after_writing("rates.py", "RATE = 30") == "150 False"
    assert after_writing("fees.py", "FEE = 11") == "161 False"
    assert after_writing("notes.py", "# About runtime.jit") == "161 True"


def test_a_kernel_that_another_process_is_compiling_is_not_compiled_twice(tmp_path):
    define(tmp_path)
    code = """
import pathlib, time, small
from paceline.runtime.jit import kernel
from paceline.runtime.kernel_cache import on_miss

def wait_for_the_other():
    pathlib.Path(f"missed-{time.time_ns()}").touch()
    while len(list(pathlib.Path().glob("missed-*"))) < 2:
        time.sleep(0.01)

with on_miss(wait_for_the_other):
    double = kernel()(small.double)
    print(double(2), len(double.stats.cache_misses))
"""
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(run, [[sys.executable, "-c", code]] * 2))
    assert sorted(result.stdout for result in results) == ["4 0\n", "4 1\n"]
