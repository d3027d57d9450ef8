"""`paceline imitate`."""

from typing import Any

from paceline.cli.flags import add_command, add_option_flags
from paceline.cli.train import ENV_HELP
from paceline.offline.imitation import IMITATION_OPTIONS, imitate


def add_commands(commands: Any) -> None:
    parser = add_command(commands, "imitate TEACHER [ENV]", _imitate, "Copy a teacher.")
    parser.add_argument(
        "teacher",
        metavar="TEACHER",
        help="file.py:function, module:function or a policy, which need ENV; or a server's run "
        "folder with recorded episodes, or a local Minari dataset",
    )
    parser.add_argument("env", metavar="ENV", nargs="?", default=None, help=ENV_HELP)
    parser.add_argument("--algo", help="sac or dqn, for a policy that those can go on from")
    add_option_flags(parser, IMITATION_OPTIONS, show_defaults=False)


def _imitate(teacher: str, env: str | None, **given: Any) -> None:
    imitate(teacher, env, **given)
