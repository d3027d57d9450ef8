"""Paceline's own source files, and which of them a module's code can depend on."""

import ast
import hashlib
from collections.abc import Iterable
from functools import cache
from importlib.util import resolve_name
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
# By dotted path, such as "paceline.data.__init__". They are read when Paceline is imported, since
# a file that is edited or upgraded later no longer says what this process runs.
_TEXTS = {
    ".".join(path.relative_to(_PACKAGE.parent).with_suffix("").parts): path.read_bytes()
    for path in _PACKAGE.rglob("*.py")
}


def files_behind(modules: Iterable[str]) -> list[str]:
    """The files of these modules and of all that they import, directly or not, within Paceline."""
    found, waiting = set[str](), _files_of(modules)
    while waiting:
        found.add(file := waiting.pop())
        waiting |= _imported_by(file) - found
    return sorted(found)


def digest(files: Iterable[str]) -> str:
    """It changes when any of these files is edited or removed."""
    return hashlib.sha256(b"\0".join(_TEXTS.get(file, b"") for file in files)).hexdigest()


def _files_of(modules: Iterable[str]) -> set[str]:
    return {file for name in modules for file in (name, f"{name}.__init__") if file in _TEXTS}


@cache
def _imported_by(file: str) -> set[str]:
    """An import inside a function is left out, since compiled code reads only globals."""
    modules, statements = [], ast.parse(_TEXTS[file]).body
    outer = [own for own in statements if not isinstance(own, ast.FunctionDef | ast.ClassDef)]
    for node in ast.walk(ast.Module(outer, [])):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), file.rpartition(".")[0])
            modules += [base, *(f"{base}.{alias.name}" for alias in node.names)]
    return _files_of(modules)
