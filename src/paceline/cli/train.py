"""`paceline train` and `paceline resume`."""

from typing import Any

from paceline.api import RESUME_OPTIONS, resume, train
from paceline.cli.flags import add_command, add_option_flags
from paceline.config import Options

ENV_HELP = "a Gymnasium or PettingZoo id, module:id, module:factory or file.py:factory"


def add_commands(commands: Any) -> None:
    parser = add_command(commands, "train", train, "Train a policy.")
    parser.add_argument("env", metavar="ENV", nargs="?", default=None, help=ENV_HELP)
    parser.add_argument("--config", metavar="FILE", help="a TOML file of options; flags win")
    add_option_flags(parser, Options.model_fields)

    parser = add_command(commands, "resume", resume, "Carry a run on from its latest checkpoint.")
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument("--env", help=f"where the run's was a Python object: {ENV_HELP}")
    add_option_flags(parser, RESUME_OPTIONS, show_defaults=False)
