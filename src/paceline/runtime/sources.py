"""Paceline's own source files, and which of them a module's code can depend on."""

import ast
import hashlib
from collections.abc import Iterable
from functools import cache
from importlib.util import resolve_name
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
# The text of each source file, by a dotted name such as "paceline.data.__init__". The files are
# read on import, since one that is edited or upgraded later is not the code that this process runs.
_TEXTS = {
    ".".join(path.relative_to(_PACKAGE.parent).with_suffix("").parts): path.read_bytes()
    for path in _PACKAGE.rglob("*.py")
}


def files_behind(modules: Iterable[str]) -> list[str]:
    """The files of these modules and of all that they import, directly or not, within Paceline."""
    visited, waiting = set[str](), _files_of(modules)
    while waiting:
        file = waiting.pop()
        visited.add(file)
        waiting |= _imported_by(file) - visited
    return sorted(visited)


def digest(files: Iterable[str]) -> str:
    """A hash that changes when any of these source files is edited or removed."""
    return hashlib.sha256(b"\0".join(_TEXTS.get(file, b"") for file in files)).hexdigest()


def _files_of(modules: Iterable[str]) -> set[str]:
    return {file for name in modules for file in (name, f"{name}.__init__") if file in _TEXTS}


@cache
def _imported_by(file: str) -> set[str]:
    """The files that `file` imports at its top level. Compiled code can read no other imports."""
    modules, statements = [], ast.parse(_TEXTS[file]).body
    outer = [node for node in statements if not isinstance(node, ast.FunctionDef | ast.ClassDef)]
    for node in ast.walk(ast.Module(outer, [])):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), file.rpartition(".")[0])
            modules += [base, *(f"{base}.{alias.name}" for alias in node.names)]
    return _files_of(modules)
