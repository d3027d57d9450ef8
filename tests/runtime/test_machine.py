"""Containers' limits, and what other systems do differently."""

import os

import psutil
import pytest

from paceline.engines.kernels.target import target_for
from paceline.runtime import machine
from paceline.runtime.files import despite_readers


@pytest.mark.parametrize(
    ("setting", "limited"), [("1000000\n", True), ("max\n", False), (f"{2**63 - 4096}\n", False)]
)
def test_a_containers_memory_limit_counts(tmp_path, monkeypatch, setting, limited):
    (tmp_path / "limit").write_text(setting)
    monkeypatch.setattr(machine, "_LIMIT_FILES", ("missing", "limit"))
    assert machine.usable_memory() == (1_000_000 if limited else psutil.virtual_memory().total)


def test_apple_silicon_gets_neons_tiles_though_llvm_lists_no_features():
    assert target_for("", "arm64").name == "neon"
    assert target_for("", "x86_64").name == "generic"


def test_a_file_is_replaced_once_its_reader_lets_go(tmp_path):
    refusals = [PermissionError(13, "Access is denied")] * 2

    def replace_as_windows_does(source, target):
        if refusals:
            raise refusals.pop()
        os.replace(source, target)

    (tmp_path / "new").write_text("new")
    despite_readers(replace_as_windows_does, "new", "policy")
    assert (tmp_path / "policy").read_text() == "new"
