"""Writes api.md from the docstrings of all that `paceline` exports."""

import dataclasses
import inspect
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import paceline
from paceline.relay.client.episode import Episode

PAGE = Path(__file__).with_name("api.md")
HEAD = """\
# API reference

<!-- Written by api_reference.py, from the docstrings. -->

All of these are attributes of `paceline`, but for `Episode`, which `Agent.episode` returns. Nothing
else in the package is public. `**options` are in [Options](options.md).
"""
# What a subclass replaces. The rest of that class is Paceline's own.
MEMBERS = {
    "Algorithm": (
        *("advantages", "policy_loss", "value_loss", "metrics"),
        *("after_update", "save_state", "load_state"),
    )
}


def call(name: str, function: object) -> str:
    """Without annotations, most of which name types that are not public."""
    parameters = inspect.signature(function).parameters.values()
    bare = [own.replace(annotation=own.empty) for own in parameters if own.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


def entry(level: int, name: str, usage: str, *described: object) -> Iterator[str]:
    texts = [inspect.cleandoc(own.__doc__) for own in described if own.__doc__]
    if not texts:
        raise ValueError(f"{name} has no docstring")
    yield f"{'#' * level} `{name}`"
    yield from [f"```py\n{usage}\n```"] * bool(usage) + texts


def class_entries(name: str, kind: type) -> Iterator[str]:
    if dataclasses.is_dataclass(kind):
        fields = ", ".join(f"`{field.name}`" for field in dataclasses.fields(kind))
        yield from (*entry(2, name, "", kind), f"Its fields are {fields}.")
    elif inspect.isfunction(made := vars(kind).get("__init__")) and made.__doc__:
        yield from entry(2, name, call(name, made), kind, made)
    else:
        yield from entry(2, name, "", kind)
    for member in MEMBERS.get(name) or [own for own in vars(kind) if not own.startswith("_")]:
        found, title = getattr(kind, member), f"{name}.{member}"
        if isinstance(found, property | cached_property):
            yield from entry(3, title, "", found)
        elif inspect.isroutine(found):
            yield from entry(3, title, call(member, found), found)


def page() -> str:
    exported = {name: getattr(paceline, name) for name in paceline.__all__} | {"Episode": Episode}
    parts = [HEAD.rstrip()]
    for name, found in sorted(exported.items(), key=lambda own: (own[0][0].isupper(), own[0])):
        is_class = inspect.isclass(found)
        parts += (
            class_entries(name, found) if is_class else entry(2, name, call(name, found), found)
        )
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
