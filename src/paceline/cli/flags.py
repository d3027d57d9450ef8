"""Flags, made from the declaration of the options."""

import argparse
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from pydantic.fields import FieldInfo

from paceline.config import OTHER_NAMES, Options
from paceline.errors import did_you_mean


class Parser(argparse.ArgumentParser):
    """Passes on only the flags that were given, and offers the nearest match for a wrong one."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **settings)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        values, unknown = super().parse_known_args(args, namespace)
        if unknown:
            word = unknown[0].partition("=")[0]
            ours = self._option_string_actions
            theirs = {_flag(a): _flag(b) for a, b in OTHER_NAMES.items() if _flag(b) in ours}
            self.error(f"unknown argument {word!r}.{did_you_mean(word, ours, theirs)}")
        return values, unknown

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\nSee {self.prog} --help\n")


def add_command(commands: Any, name: str, function: Callable[..., object], summary: str) -> Parser:
    parser: Parser = commands.add_parser(name, help=summary, description=summary)
    parser.set_defaults(command=function)
    return parser


def add_option_flags(
    parser: Parser,
    names: Iterable[str],
    *,
    show_defaults: bool = True,
    declared_in: type[Options] = Options,
) -> None:
    """Values stay text here: `Options` reads and checks them, as it does those from TOML."""
    for name in names:
        field = declared_in.model_fields[name]
        text = f"{field.description} (default: {default_of(field)})"
        settings: dict[str, Any] = {"help": text if show_defaults else field.description}
        if field.annotation is bool:
            settings["action"] = argparse.BooleanOptionalAction
        elif name == "hidden":
            settings |= {"nargs": "+", "action": _JoinWords, "metavar": "WIDTH"}
        parser.add_argument(_flag(name), **settings)


def default_of(field: FieldInfo) -> str:
    extra = field.json_schema_extra
    if isinstance(extra, dict) and extra["chosen"]:
        return "chosen from the task"
    return str(field.default).lower()


class _JoinWords(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        setattr(namespace, self.dest, " ".join(values))


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
