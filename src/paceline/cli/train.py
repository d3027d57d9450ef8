"""The commands that train a policy: `train`, `resume`, `imitate` and `serve`."""

import time
from contextlib import chdir
from pathlib import Path
from typing import Any

from paceline.api import resume, train
from paceline.cli.flags import ENV_HELP, Commands, add_command, add_option_flags
from paceline.cli.table_flags import add_table_flags, read_if_described
from paceline.errors import OptionError, TrainingError
from paceline.offline.imitation import IMITATION_OPTIONS, imitate
from paceline.options import option
from paceline.relay.server import Server
from paceline.relay.server.options import LOCAL_ONLY, ServeOptions
from paceline.runs.folder import read_given_config
from paceline.runtime.paths import shell_word
from paceline.training.interrupts import Interrupts
from paceline.training.local import RESUME_OPTIONS
from paceline.training.options import Options
from paceline.training.side_by_side import count_workers, train_side_by_side
from paceline.wire.protocol import ADMIN_TOKEN_VARIABLE, TOKEN_VARIABLE

_MOST_SEEDS = 10_000
_LINGER_SECONDS = 2.0  # time for a server's agents to fetch the last weights, before it closes


class _CommandServer(Server):
    """A service must not stop of itself, as a `Server` in a program does so that `wait` returns.
    Nor does it share the GIL with a program's busy loop."""

    _is_command = True


class _ServeFlags(ServeOptions):
    """The options as `--help` shows them."""

    steps: Any = option(None, "steps to learn from in all; none for no end")


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "train ENV", _train, "Train a policy.")
    parser.add_argument("env", metavar="ENV", nargs="?", help=ENV_HELP)
    parser.add_argument("--config", metavar="FILE", help="a TOML file of options; flags win")
    parser.add_argument("--seeds", type=int, metavar="N", help="train N seeds, into OUT/seed-K")
    parser.add_argument(
        "--workers", type=int, help="seeds side by side (default: as cores and memory allow)"
    )
    add_option_flags(parser, Options.model_fields)

    parser = add_command(
        commands, "resume RUN", resume, "Carry a run on from its latest checkpoint."
    )
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument("--env", help=f"where the run's was a Python object: {ENV_HELP}")
    add_option_flags(parser, RESUME_OPTIONS, show_defaults=False)

    parser = add_command(commands, "imitate TEACHER [ENV]", _imitate, "Copy a teacher.")
    parser.add_argument(
        "teacher",
        metavar="TEACHER",
        help="file.py:function, module:function or a policy, which need ENV; or a table, a "
        "server's run folder with recorded episodes, or a local Minari dataset",
    )
    parser.add_argument("env", metavar="ENV", nargs="?", help=ENV_HELP)
    parser.add_argument("--algo", help="sac or dqn, for a policy that those can go on from")
    add_table_flags(parser)
    add_option_flags(parser, IMITATION_OPTIONS, show_defaults=False)

    parser = add_command(commands, "serve", _serve, "Train on what remote agents send.")
    parser.add_argument(
        "--config", metavar="FILE", help="a TOML file of options, or a RelayRL config.json"
    )
    parser.add_argument(
        "--token", help=f"what agents must present; {TOKEN_VARIABLE} keeps it out of process lists"
    )
    parser.add_argument(
        "--admin-token", help=f"what the operator must present; or {ADMIN_TOKEN_VARIABLE}"
    )
    names = [name for name in ServeOptions.model_fields if name not in LOCAL_ONLY]
    add_option_flags(parser, names, declared_in=_ServeFlags)


def _imitate(teacher: str, **flags: Any) -> None:
    teacher_or_log = read_if_described(teacher, flags)
    imitate(teacher_or_log, **flags)


def _train(seeds: int | None = None, workers: int | None = None, **values: Any) -> None:
    if seeds is None and workers is not None:
        raise OptionError("--workers needs --seeds. For the processes of one run, give --actors.")
    if seeds is None:
        train(**values)
        return
    for flag, count in (("--seeds", seeds), ("--workers", workers)):
        if count is not None and not 1 <= count <= _MOST_SEEDS:
            raise OptionError(f"{flag} must be from 1 to {_MOST_SEEDS:,}, not {count}.")
    if "config" in values:  # read it once for all seeds, since it may be a pipe
        values = read_given_config(values.pop("config")).overridden_by(values)
    first = Options.parse({name: values.get(name) for name in ("seed", "out")})
    runs = {
        seed: values | {"seed": seed, "out": first.out and first.out / f"seed-{seed}"}
        for seed in range(first.seed, first.seed + seeds)
    }
    if workers is None and seeds > 1 and "env" in values:
        workers = count_workers(runs[first.seed])
    if (workers := min(workers or 1, seeds)) > 1:
        paths = train_side_by_side(runs, workers)
    else:
        paths = {seed: _train_here(run) for seed, run in runs.items()}
    if paths:
        print(f"To compare them: paceline report {' '.join(map(shell_word, paths.values()))}")
    if failed := [str(seed) for seed in runs if seed not in paths]:
        raise TrainingError(f"{len(failed)} of {seeds} seeds failed: {', '.join(failed)}.")


def _train_here(values: dict[str, Any]) -> Path:
    with chdir(Path.cwd()):  # come back afterwards, if an environment changes directory
        return train(**values).path


def _serve(**values: Any) -> None:
    with Interrupts() as interrupts, _CommandServer(**values) as server, interrupts.allowed():
        server.wait()
        time.sleep(_LINGER_SECONDS)
