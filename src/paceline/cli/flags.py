"""The argument parser, and the flags that are made from the declarations of the options."""

import argparse
from collections.abc import Callable, Collection
from typing import Any, NoReturn, TypeAlias

from pydantic.fields import FieldInfo

from paceline.option_hints import hint_for
from paceline.training.options import Options

Commands: TypeAlias = "argparse._SubParsersAction[Parser]"
ENV_HELP = "a Gymnasium or PettingZoo id, module:id, module:factory or file.py:factory"


class Parser(argparse.ArgumentParser):
    """Passes on only the flags that were given, and suggests the nearest match for a wrong one."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **settings)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        values, unknown = super().parse_known_args(args, namespace)
        if unknown:
            word = unknown[0].partition("=")[0]
            flags = (flag for action in self._actions for flag in action.option_strings)
            names = [_name(flag) for flag in flags if flag.startswith("--")]
            hint = hint_for(_name(word), names, getattr(values, "algo", None), _flag)
            self.error(f"unknown argument {word!r}.{hint}")
        return values, unknown

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\nSee {self.prog} --help\n")


def add_command(
    commands: Commands, usage: str, function: Callable[..., object], summary: str
) -> Parser:
    """Add a command that calls `function`. `usage` is its name, then its positional arguments."""
    name, usage = usage.split()[0], f"paceline {usage} [options]"
    parser = commands.add_parser(name, usage=usage, help=summary, description=summary)
    parser.set_defaults(command=function)
    return parser


def add_option_flags(
    parser: Parser,
    names: Collection[str],
    *,
    show_defaults: bool = True,
    declared_in: type[Options] = Options,
) -> None:
    """Add a flag for each named option. Values stay text here, and `Options` parses them."""
    for subject, members in declared_in.by_subject().items():
        group = parser.add_argument_group(subject)  # --help does not show an empty group
        for name in (name for name in members if name in names):
            field = declared_in.model_fields[name]
            text = str(field.description)
            if show_defaults:
                text += f" (default: {default_of(field)})"
            # argparse treats help as a format string, so "%" must be escaped.
            settings: dict[str, Any] = {"help": text.replace("%", "%%")}
            if field.annotation is bool:
                settings["action"] = argparse.BooleanOptionalAction
            elif name == "opponents":
                settings |= {"nargs": "+", "action": "extend", "metavar": "AGENT=PLAYER"}
            elif word := {"hidden": "WIDTH", "filters": "COUNT", "info_sums": "KEY"}.get(name):
                settings |= {"nargs": "+", "action": _JoinWords, "metavar": word}
            group.add_argument(_flag(name), **settings)


def default_of(field: FieldInfo) -> str:
    extra = field.json_schema_extra
    if isinstance(extra, dict) and extra["chosen"]:
        return "chosen from the task"
    return "none" if field.default == () else str(field.default).lower()


class _JoinWords(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        setattr(namespace, self.dest, " ".join(values))


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _name(flag: str) -> str:
    return flag.lstrip("-").replace("-", "_")
