"""Every public function documents its arguments, and the reference renders them."""

import dataclasses
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

import paceline

reference = SimpleNamespace(
    **runpy.run_path(str(Path(__file__).parents[1] / "docs/api_reference.py"))
)
FUNCTIONS = [entry for entry in reference.entries() if entry.function]


@pytest.mark.parametrize("entry", FUNCTIONS, ids=lambda entry: entry.name)
def test_a_public_function_documents_exactly_its_arguments(entry):
    names = [name for text in entry.docstrings for name in reference.documented(text, "Args")]
    arguments = reference.signature(entry.function).parameters
    assert sorted(name.lstrip("*") for name in names) == sorted(arguments)


def test_an_evaluation_documents_its_fields():
    fields = [field.name for field in dataclasses.fields(paceline.Evaluation)]
    assert reference.documented(paceline.Evaluation.__doc__, "Attributes") == fields


def test_sections_become_markdown():
    docstring = """Add up.

    Args:
        first: A number, as in
            this example: 3.
        **rest: More of them.

    Returns:
        Their sum, in
        the same unit.

    A closing remark.
    """
    assert reference.markdown(docstring) == (
        "Add up.\n\n**Arguments**\n\n- `first`: A number, as in this example: 3.\n"
        "- `**rest`: More of them.\n\n**Returns:** Their sum, in the same unit.\n\n"
        "A closing remark."
    )
