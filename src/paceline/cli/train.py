"""`paceline train` and `paceline resume`."""

import shlex
from contextlib import chdir
from pathlib import Path
from typing import Any

from paceline.api import resume, train
from paceline.cli.flags import add_command, add_option_flags
from paceline.errors import OptionError
from paceline.runs.folder import read_given_config
from paceline.training.options import Options
from paceline.training.trainer import RESUME_OPTIONS

ENV_HELP = "a Gymnasium or PettingZoo id, module:id, module:factory or file.py:factory"


def add_commands(commands: Any) -> None:
    parser = add_command(commands, "train ENV", _train, "Train a policy.")
    parser.add_argument("env", metavar="ENV", nargs="?", default=None, help=ENV_HELP)
    parser.add_argument("--config", metavar="FILE", help="a TOML file of options; flags win")
    parser.add_argument("--seeds", type=int, metavar="N", help="train N seeds, into OUT/seed-K")
    add_option_flags(parser, Options.model_fields)

    parser = add_command(
        commands, "resume RUN", resume, "Carry a run on from its latest checkpoint."
    )
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument("--env", help=f"where the run's was a Python object: {ENV_HELP}")
    add_option_flags(parser, RESUME_OPTIONS, show_defaults=False)


def _train(env: str | None, seeds: int | None = None, **given: Any) -> None:
    if seeds is None:
        train(env, **given)
        return
    if seeds < 1:
        raise OptionError(f"--seeds must be at least 1, not {seeds}.")
    if env is not None:
        given["env"] = env
    if "config" in given:  # once for all seeds, as it may be a pipe
        given = read_given_config(given.pop("config")).overridden_by(given)
    first = Options.parse({name: given.get(name) for name in ("seed", "out")})
    paths = []
    for seed in range(first.seed, first.seed + seeds):
        given |= {"seed": seed, "out": first.out and first.out / f"seed-{seed}"}
        with chdir(Path.cwd()):  # and back to it, if an environment went elsewhere
            paths.append(train(**given).path)
    print(f"To compare them: {shlex.join(['paceline', 'report', *map(str, paths)])}")
