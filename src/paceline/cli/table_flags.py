"""The flags that say how to read a table, for every command that takes a log."""

import json
from typing import Any

import numpy as np
from gymnasium import spaces

from paceline.cli.flags import Parser
from paceline.errors import OptionError
from paceline.logs import read_log

_LISTS = {
    "observation": "what was known when the action was chosen",
    "action": "what was done",
    "episode": "the same throughout an episode; without it, each row is a decision of its own",
    "mask": "for each choice, whether it was legal",
    "categories": "those that are categories, although they look like numbers",
}
_SINGLES = {
    "reward": "what the action earned (default: the column 'reward')",
    "terminated": "true where an episode really ended, and was not only cut off",
    "probability": "the chance with which the action was chosen",
}


def add_table_flags(parser: Parser) -> None:
    group = parser.add_argument_group("The columns of a table")
    for name, meaning in _LISTS.items():
        group.add_argument(f"--{name}", nargs="+", metavar="COLUMN", help=meaning)
    for name, meaning in _SINGLES.items():
        group.add_argument(f"--{name}", metavar="COLUMN", help=meaning)
    kinds = group.add_mutually_exclusive_group()
    kinds.add_argument(
        "--action-range",
        nargs="+",
        type=float,
        metavar="LOW HIGH",
        help="the bounds of each action that is an amount (default: the log's own range)",
    )
    kinds.add_argument(
        "--choices", nargs="+", metavar="VALUE", help="every action, or one number N for 0 to N-1"
    )
    group.add_argument("--policy", metavar="NAME", help="for a server with several policies")


def read_if_described(source: str, flags: dict[str, Any]) -> object:
    """Take the table's flags out of `flags`. Gives the Log if there were any, and else `source`."""
    arguments = {name: flags.pop(name) for name in (*_LISTS, *_SINGLES, "policy") if name in flags}
    if "action_range" in flags:
        arguments["action_space"] = _box(flags.pop("action_range"))
    if "choices" in flags:
        arguments["action_space"] = _choices(flags.pop("choices"))
    return read_log(source, **arguments) if arguments else source


def _box(bounds: list[float]) -> spaces.Box:
    lows, highs = bounds[::2], bounds[1::2]
    if len(lows) != len(highs) or not all(map(float.__lt__, lows, highs)):
        raise OptionError("--action-range takes a low and then a higher bound for each action.")
    return spaces.Box(np.array(lows, np.float32), np.array(highs, np.float32))


def _choices(words: list[str]) -> object:
    try:
        numbers = [json.loads(word) for word in words]
    except ValueError:
        return words
    is_count = len(numbers) == 1 and isinstance(numbers[0], int) and numbers[0] > 0
    return spaces.Discrete(numbers[0]) if is_count else numbers
