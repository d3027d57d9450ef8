"""Writes api.md from the docstrings of all that `paceline` exports."""

import inspect
import re
import textwrap
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import paceline
from paceline.relay.client.episode import Episode

PAGE = Path(__file__).with_name("api.md")
HEAD = """\
# API reference

<!-- Written by api_reference.py, from the docstrings. -->

All of these are attributes of `paceline`, but for `Episode`, which `Agent.episode` returns. Nothing
else in the package is public. `**options` are in [Options](options.md).
"""
# Classes of which only these members are public. For Algorithm, a subclass replaces them.
MEMBERS = {
    "Algorithm": (
        *("advantages", "policy_loss", "value_loss", "metrics"),
        *("after_update", "save_state", "load_state"),
    ),
    "Log": ("observation_space", "action_space", "episodic", "masked"),
}
# A Google-style section: its title, then lines that are indented or blank.
SECTION = re.compile(r"^(Args|Attributes|Returns|Yields|Raises):\n((?:(?: +.*)?(?:\n|\Z))+)", re.M)
LIST_HEADINGS = {"Args": "Arguments", "Attributes": "Attributes", "Raises": "Raises"}


class Entry(NamedTuple):
    """One heading of the page."""

    name: str
    docstrings: list[str | None]
    function: Callable | None = None  # whose signature is shown


def entries() -> Iterator[Entry]:
    """Everything public: the functions, then each class with its members."""
    exported = {name: getattr(paceline, name) for name in paceline.__all__} | {"Episode": Episode}
    for name in sorted(exported, key=lambda name: (name[0].isupper(), name)):
        if inspect.isclass(exported[name]):
            yield from class_entries(name, exported[name])
        else:
            yield Entry(name, [exported[name].__doc__], exported[name])


def class_entries(name: str, cls: type) -> Iterator[Entry]:
    """A constructor without a docstring is not for users, and is left out."""
    constructor = vars(cls).get("__init__")
    if inspect.isfunction(constructor) and constructor.__doc__:
        yield Entry(name, [cls.__doc__, constructor.__doc__], constructor)
    else:
        yield Entry(name, [cls.__doc__])
    for member in MEMBERS.get(name) or [key for key in vars(cls) if not key.startswith("_")]:
        value = getattr(cls, member)
        if isinstance(value, property | cached_property):
            yield Entry(f"{name}.{member}", [value.__doc__])
        elif inspect.isroutine(value):
            yield Entry(f"{name}.{member}", [value.__doc__], value)


def signature(function: Callable) -> inspect.Signature:
    """Without `self`, and without annotations, most of which name types that are not public."""
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature(
        [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    )


def items(section: str) -> dict[str, str]:
    """Read a section's `name: text` items. A more deeply indented line continues the text."""
    lines = re.sub(r"\s*\n +", " ", textwrap.dedent(section)).splitlines()
    pairs = (line.partition(":") for line in lines if line)
    return {name: text.strip() for name, _, text in pairs}


def documented(docstring: str, title: str) -> list[str]:
    """The names that a docstring describes in the sections with this title."""
    sections = SECTION.findall(inspect.cleandoc(docstring))
    return [name for heading, body in sections if heading == title for name in items(body)]


def markdown(docstring: str) -> str:
    def render(section: re.Match) -> str:
        title, body = section.groups()
        if title not in LIST_HEADINGS:
            return f"**{title}:** {' '.join(body.split())}\n\n"
        bullets = "".join(f"- `{name}`: {text}\n" for name, text in items(body).items())
        return f"**{LIST_HEADINGS[title]}**\n\n{bullets}\n"

    return SECTION.sub(render, inspect.cleandoc(docstring)).rstrip()


def page() -> str:
    parts = [HEAD.rstrip()]
    for name, docstrings, function in entries():
        if not all(docstrings):
            raise ValueError(f"{name} has no docstring")
        parts.append(f"{'###' if '.' in name else '##'} `{name}`")
        if function:
            parts.append(f"```py\n{name.rpartition('.')[2]}{signature(function)}\n```")
        parts += map(markdown, docstrings)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8", newline="\n")
