"""Standard output and error that are closed, or cannot show a message."""

import io
import os
import sys
from pathlib import Path

import pytest
from hosts import program, run
from toys import Toy, train

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


def test_a_run_goes_on_when_nobody_reads_its_output(closed_pipe):
    code = """
    class Chatty(Toy):
        def pay(self, action):
            print("paid", flush=True)
            return 1.0
    assert len(train(Chatty, actors=1, max_restarts=0, quiet=False).history) == 4
    """
    assert "BrokenPipe" not in run(program(code), stdout=closed_pipe).stderr


def test_a_command_ends_quietly_when_nobody_reads_its_output(closed_pipe):
    path = train("CartPole-v1").path
    command = [sys.executable, "-m", "paceline", "eval", path, "--episodes", "1"]
    assert "BrokenPipe" not in run(command, stdout=closed_pipe).stderr


@posix
def test_a_daemon_needs_no_standard_streams():
    code = """
    class Chatty(Toy):
        def pay(self, action):
            print("paid", flush=True), print("paid", file=sys.stderr, flush=True)
            return 1.0
    assert len(train(Chatty, actors=1, max_restarts=0, quiet=False).history) == 4
    """
    run(["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh", *program(code)])


def test_a_stream_that_the_program_has_closed_is_left_out(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.StringIO())
    sys.stdout.close()
    assert "Saved in" in (train(Toy, quiet=False).path / "run.log").read_text()


def test_what_the_locale_cannot_show_is_escaped(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "latin-1"))
    train(Toy, quiet=False, out="迷路")
    assert b"\\u8ff7\\u8def" in sys.stdout.buffer.getvalue()
    assert "迷路" in Path("迷路/run.log").read_text(encoding="utf-8")
