"""`paceline improve` and `paceline estimate`."""

from typing import Any

from paceline.cli.flags import Commands, add_command, add_option_flags
from paceline.cli.table_flags import add_table_flags, read_if_described
from paceline.logs import open_log
from paceline.offline.estimate import estimate
from paceline.offline.improve import IMPROVE_OPTIONS, improve

_LOG_HELP = "a CSV, Parquet or JSON Lines file, a server's run folder, or a local Minari dataset"


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "improve LOG", _improve, "Learn a better policy from a log.")
    parser.add_argument("log", metavar="LOG", help=_LOG_HELP)
    add_table_flags(parser)
    add_option_flags(parser, IMPROVE_OPTIONS, show_defaults=False)

    summary = "Estimate from a log what a player would earn."
    parser = add_command(commands, "estimate PLAYER LOG", _estimate, summary)
    parser.add_argument(
        "player", metavar="PLAYER", help="a run or policy file, file.py:name, module:name or random"
    )
    parser.add_argument("log", metavar="LOG", help=_LOG_HELP)
    parser.add_argument("--gamma", help="the discount for each step of an episode (default: 0.99)")
    parser.add_argument("--sample", action="store_true", help="sample a policy's actions")
    parser.add_argument("--seed", help="fixes the random draws (default: 0)")
    add_table_flags(parser)


def _improve(log: str, **flags: Any) -> None:
    opened = open_log(read_if_described(log, flags))
    if not flags.get("quiet"):
        print(opened)
    improve(opened, **flags)


def _estimate(player: str, log: str, sample: bool = False, **flags: Any) -> None:
    opened = open_log(read_if_described(log, flags))
    print(opened)
    print(estimate(player, opened, deterministic=not sample, **flags))
