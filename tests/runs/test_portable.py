"""What differs on Windows: names, code pages, and files that others have open."""

import sys
import threading
from pathlib import Path

import pytest
from hosts import run
from relay_kit import ACTIONS, OBSERVATIONS, serve
from toys import TOYS, Toy, saved_arrays, train

import paceline
from paceline.runs.folder import RunFolder
from paceline.runs.policies import names_code


@pytest.mark.parametrize(
    ("player", "is_code"),
    [
        ("rules:best", True),
        (r"C:\work\rules.py:best", True),
        (r"C:\runs\gone", False),
        ("C:/runs/gone", False),
        ("runs/12:30/best.safetensors", False),
    ],
)
def test_a_colon_in_a_path_that_is_gone_does_not_make_it_code(player, is_code):
    assert names_code(player) == is_code


def test_the_resume_command_needs_no_quotes_for_its_separators():
    assert RunFolder(Path("runs", "Toy-1")).resume_command([]) == "paceline resume runs/Toy-1"


def test_policies_whose_names_differ_only_in_case_never_share_a_folder():
    spaces = [dict.fromkeys(("Buyer", "buyer"), space) for space in (OBSERVATIONS, ACTIONS)]
    Path("probe").touch()
    if Path("PROBE").exists():
        with pytest.raises(paceline.PacelineError, match="cannot tell their names apart"):
            serve(*spaces, out="run")
    else:
        serve(*spaces, out="run").close()
        assert len(list(Path("run/releases").iterdir())) == 2


def test_no_file_depends_on_the_code_page():
    """With these flags, any of our text files that is opened without an encoding is an error."""
    code = f"""
import warnings
warnings.filterwarnings("error", category=EncodingWarning, module="paceline")
from paceline.cli import main
out = "\\u8ff7\\u8def \\xe9"
small = ["--steps", "64", "--num-envs", "4", "--rollout-len", "16", "--actors", "1"]
assert not main(["train", {f"{TOYS}:Toy"!r}, "--out", out, *small])
assert not main(["resume", out, "--steps", "128", "--actors", "0"])
assert not main(["eval", out, "--episodes", "2"])
assert not main(["report", out, "--out", "report.html"])
"""
    run([sys.executable, "-X", "warn_default_encoding", "-c", code], errors="replace")
    assert len(paceline.Run("迷路 é").history) == 2
    assert "迷路 é" in Path("report.html").read_text(encoding="utf-8")


def test_a_reader_of_the_runs_files_only_delays_it():
    def read_for_a_while(row):
        for path in (*Path("run").glob("*.safetensors"), *Path("run").glob("checkpoints/*")):
            readers.append(threading.Timer(0.2, path.open("rb").close))
            readers[-1].start()

    readers = []
    options = {"checkpoint_every": 0, "keep_checkpoints": 1}
    read = train(Toy, out="run", callback=read_for_a_while, **options)
    for reader in readers:
        reader.join()
    assert len(readers) > 3
    assert len(list(Path("run/checkpoints").iterdir())) == 1
    assert saved_arrays(read) == saved_arrays(train(Toy, **options))
