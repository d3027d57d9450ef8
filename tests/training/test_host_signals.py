"""Signals, in a program that may have its own plans for them."""

import signal
from pathlib import Path

import pytest
from hosts import ON_WINDOWS, program, run
from toys import Toy, train

import paceline

hangs_up = pytest.mark.skipif(ON_WINDOWS, reason="Windows has no SIGHUP")


@pytest.fixture(autouse=True)
def _restore_handlers():
    changed = [number for number in signal.Signals if number.name in ("SIGHUP", "SIGTERM")]
    handlers = {number: signal.getsignal(number) for number in changed}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


@hangs_up
def test_a_terminal_that_closes_leaves_a_checkpoint():
    code = """
    import pty, signal
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    terminal, ours = pty.openpty()
    report = os.fdopen(os.dup(1), "w")
    os.dup2(ours, 1), os.dup2(ours, 2)
    class HangsUp(paceline.Algorithm):
        updates = 0
        def metrics(self, steps, options):  # in the middle of an update
            self.updates += 1
            if self.updates == 3:
                os.close(terminal)
                os.killpg(0, signal.SIGHUP), os.killpg(0, signal.SIGHUP)  # the kernel, the shell
            return {}
    try:
        train(Toy, algo=HangsUp, actors=1, quiet=False, steps=10**6, out="run")
    except SystemExit as stop:
        print(stop.code, *os.listdir("run/checkpoints"), file=report, flush=True)
    """
    result = run(program(code), start_new_session=True)
    assert result.stdout == "129 update-000000003.safetensors\n"
    assert "Restarting" not in Path("run/run.log").read_text()


@hangs_up
@pytest.mark.parametrize("handler", [signal.SIG_IGN, lambda *_: None], ids=["nohup", "reload"])
def test_a_hang_up_that_the_program_ignores_or_handles_stops_nothing(handler):
    signal.signal(signal.SIGHUP, handler)
    assert len(train(Toy, callback=lambda row: signal.raise_signal(signal.SIGHUP)).history) == 4


def test_the_programs_own_handler_runs_once_there_is_a_checkpoint():
    seen = []

    def requeue(number, frame):
        seen.append((number, len(list(Path("run/checkpoints").iterdir()))))

    signal.signal(signal.SIGTERM, requeue)
    with pytest.raises(SystemExit):
        train(Toy, out="run", callback=lambda row: signal.raise_signal(signal.SIGTERM))
    assert seen == [(signal.SIGTERM, 1)]
    assert signal.getsignal(signal.SIGTERM) is requeue


def test_ctrl_c_in_the_last_update_still_stops_the_program():
    with pytest.raises(KeyboardInterrupt):
        train(Toy, steps=1, out="run", callback=lambda row: signal.raise_signal(signal.SIGINT))
    assert paceline.load("run")


@pytest.mark.skipif(not ON_WINDOWS, reason="only Windows has Ctrl-Break")
def test_ctrl_break_leaves_a_checkpoint():
    with pytest.raises(SystemExit, match=str(128 + signal.SIGBREAK)):
        train(Toy, out="run", callback=lambda row: signal.raise_signal(signal.SIGBREAK))
    assert len(list(Path("run/checkpoints").iterdir())) == 1
