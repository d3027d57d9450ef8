import os
import re
import sys
import tomllib
from pathlib import Path

import pytest
from toys import TOYS, command

from paceline.cli import main


def test_train_then_eval_in_plain_lines(capsys):
    flags = "--steps 3e3 --num-envs 4 --hidden 8 8 --no-normalize-obs --target-kl none"
    trained = command("train", "CartPole-v1", *flags.split())
    assert trained.returncode == 0, trained.stderr
    first, *progress, summary, saved = trained.stdout.splitlines()
    assert re.match(r"Training CartPole-v1 with ppo on the fused engine \(built-in MLP", first)
    assert re.match(r"[\d,]+/3,000 steps  return [\d.]+  [\d,]+ steps/s", progress[-1])
    assert re.search(r"environment .* acting .* learning .* waiting", summary)
    assert "\x1b" not in trained.stdout

    run = Path(saved.removeprefix("Saved in "))
    config = tomllib.loads((run / "config.toml").read_text())
    assert [config[k] for k in ("hidden", "normalize_obs", "target_kl")] == [[8, 8], False, "none"]
    assert main(["eval", str(run), "--episodes", "3"]) == 0
    assert re.match(r"Mean return [\d.]+ .* over 3 ", capsys.readouterr().out)


def test_eval_takes_the_runs_environment_and_arguments(capsys):
    words = ["--env-kwargs", '{"length": 3}', "--steps", "1", "--out", "a run", "--quiet"]
    assert main(["train", f"{TOYS}:Toy", *words]) == 0
    for arguments, score in (
        (["a run"], 3),
        (["a run/best.safetensors", "--sample"], 3),
        (["a run", "--env", "toys:Toy"], 5),
        (["a run", "--max-episode-steps", "2"], 2),
    ):
        assert main(["eval", *arguments, "--episodes", "2"]) == 0
        assert capsys.readouterr().out.startswith(f"Mean return {score}.00")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train CartPol-v1", "Did you mean 'CartPole-v1'"),
        ("train CartPole-v1 --num-env 3", "Did you mean '--num-envs'"),
        ("train CartPole-v1 --lr fast", "lr cannot be 'fast'"),
        ("eval nowhere", "no policy at nowhere"),
        ("resume nowhere", "not a run folder"),
    ],
)
def test_a_mistake_prints_one_message_and_no_traceback(words, message, capsys):
    with pytest.raises(SystemExit, match=r"^[12]$"):  # any other exception would be a traceback
        sys.exit(main(words.split()))
    assert message in capsys.readouterr().err


SUBJECTS = {
    "The run": "--steps",
    "The environment": "--max-episode-steps",
    "Collecting experience": "--max-lag",
    "The model": "--hidden",
    "The engine": "--device",
    "Evaluation during training": "--eval-every",
}
OF_ALGORITHMS = {"The algorithm": "--algo", "Learning": "--gamma", "PPO and REINFORCE": "--clip"}
OF_A_LOCAL_RUN = {"Processes and clusters": "--actors"}
OF_A_SERVER = {
    "The spaces": "--spaces-from",
    "Listening": "--address",
    "Taking in experience": "--reward-window",
}


@pytest.mark.parametrize(
    ("name", "subjects", "ungrouped"),
    [
        ("train", SUBJECTS | OF_A_LOCAL_RUN | OF_ALGORITHMS, ["--config", "--seeds", "--workers"]),
        ("serve", OF_A_SERVER | SUBJECTS | OF_ALGORITHMS, ["--config", "--token", "--admin-token"]),
    ],
    ids=["train", "serve"],
)
def test_help_is_grouped_by_subject(name, subjects, ungrouped, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    sections = re.findall(r"^(\S.*):\n((?: .*\n)+)", capsys.readouterr().out, re.MULTILINE)
    flags = {title: re.findall(r"^  (--[\w-]+)", text, re.MULTILINE) for title, text in sections}
    flags.pop("positional arguments", None)
    assert flags.pop("options") == ungrouped
    assert [title for title in flags if title in subjects] == list(subjects)
    for subject, flag in subjects.items():
        assert [title for title in flags if flag in flags[title]] == [subject]


def test_the_users_own_exception_keeps_its_traceback():
    Path("mine.py").write_text("def make():\n    return 1 / 0\n")
    result = command("train", "mine.py:make")
    assert result.returncode != 0
    assert re.search(r'mine.py", line 2, in make.*ZeroDivisionError', result.stderr, re.DOTALL)


def test_a_module_may_register_its_environment():
    Path("mine.py").write_text(
        "import gymnasium\nfrom gymnasium.envs.classic_control import CartPoleEnv\n"
        "class Mine(CartPoleEnv): pass\ngymnasium.register('Mine-v0', Mine)\n"
    )
    for env in ("mine:Mine-v0", "mine.py:Mine-v0"):
        result = command("train", env, "--steps", 1, "--actors", 1)
        assert result.returncode == 0, result.stderr
        assert "Saved in" in result.stdout


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_terminal_gets_a_live_bar():
    import pty
    import subprocess

    reader, terminal = pty.openpty()
    words = [sys.executable, "-m", "paceline", "train", "CartPole-v1", "--steps", "9000"]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(words, stdout=terminal, env=environment):
        shown = b""
        while b"Saved in" not in shown:
            shown += os.read(reader, 4096)
    os.close(reader), os.close(terminal)
    text = re.sub(r"\x1b\[[\d;?]*\w", "", shown.decode())
    assert re.search(r"━+ 100% .* return [\d.]+ +[\d,]+ steps/s +[\d:-]+ left", text)


def test_compiling_is_announced_once_and_then_cached(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    first, second = (
        command("train", "CartPole-v1", "--steps", 1, "--hidden", width, env=environment)
        for width in (8, 33)
    )
    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
    assert (first.stderr.count("Compiling kernels"), second.stderr) == (1, "")
