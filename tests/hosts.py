"""Other people's programs, with Paceline inside."""

import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

PRELUDE = f"""
import os, sys
sys.path.append({str(Path(__file__).parent)!r})
import gymnasium, paceline
from toys import Toy, column, saved_arrays, train
"""
ON_WINDOWS = sys.platform == "win32"
# For Popen: the process gets a terminal's signals by `signal_terminal`, and this one does not.
OWN_TERMINAL = (
    {"creationflags": subprocess.CREATE_NO_WINDOW} if ON_WINDOWS else {"start_new_session": True}
)
# What stops a service. One process cannot send SIGTERM to another on Windows.
STOP = signal.SIGINT if ON_WINDOWS else signal.SIGTERM
_PRESS_CTRL_C = """
import ctypes, signal, sys
system = ctypes.windll.kernel32
signal.signal(signal.SIGINT, signal.SIG_IGN)
system.FreeConsole()
assert system.AttachConsole(int(sys.argv[1])) and system.GenerateConsoleCtrlEvent(0, 0)
"""


def signal_terminal(process, number):
    """Send SIGINT or STOP to a process with OWN_TERMINAL and to all its children, as a key does."""
    if ON_WINDOWS:
        run([sys.executable, "-c", _PRESS_CTRL_C, str(process.pid)])
    else:
        os.killpg(process.pid, number)


def program(code):
    """The command that runs `code` as a script, after the usual imports."""
    Path("program.py").write_text(PRELUDE + textwrap.dedent(code), encoding="utf-8")
    return [sys.executable, "program.py"]


def run(command, variables=(), **settings):
    """The output of a command that must succeed without a traceback."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    environment = os.environ | {"PYTHONUNBUFFERED": ""} | dict(variables)
    result = subprocess.run(command, env=environment, timeout=200, **pipes | settings)
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in (result.stderr or ""), result.stderr
    return result
