"""The `paceline` command."""

import gc
import signal
import sys
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from importlib.metadata import version

from paceline.cli import evaluate, export, logs, operate, train, tune
from paceline.cli.flags import Parser
from paceline.errors import PacelineError
from paceline.runtime.streams import forgiving

_USE_LESS = "Lower num_envs, rollout_len, hidden or buffer_size, or make the spaces smaller."


def main(arguments: Sequence[str] | None = None) -> int:
    gc.freeze()  # imported objects are never garbage, and scanning them would slow the exit
    with redirect_stdout(forgiving(sys.stdout)) as output, redirect_stderr(forgiving(sys.stderr)):
        try:
            return _run(arguments)
        finally:
            output.flush()


def _run(arguments: Sequence[str] | None) -> int:
    parser = Parser(prog="paceline", description="Fast actor-learner reinforcement learning.")
    parser.add_argument("--version", action="version", version=version("paceline"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (train, tune, logs, evaluate, export, operate):
        module.add_commands(commands)
    try:
        values = vars(parser.parse_args(arguments))
        values.pop("command")(**values)
    except PacelineError as error:
        print(f"paceline: {error}", file=sys.stderr)
        return 1
    except MemoryError as error:  # possible, as the memory check before a run underestimates
        print(f"paceline: Out of memory. {error} {_USE_LESS}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0
