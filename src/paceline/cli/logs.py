"""`paceline improve`."""

from typing import Any

from paceline.cli.flags import Commands, add_command, add_option_flags
from paceline.cli.table_flags import add_table_flags, read_if_described
from paceline.logs import open_log
from paceline.offline.improve import IMPROVE_OPTIONS, improve

_LOG_HELP = "a CSV, Parquet or JSON Lines file, a server's run folder, or a local Minari dataset"


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "improve LOG", _improve, "Learn a better policy from a log.")
    parser.add_argument("log", metavar="LOG", help=_LOG_HELP)
    add_table_flags(parser)
    add_option_flags(parser, IMPROVE_OPTIONS, show_defaults=False)


def _improve(log: str, **flags: Any) -> None:
    opened = open_log(read_if_described(log, flags))
    if not flags.get("quiet"):
        print(opened)
    improve(opened, **flags)
