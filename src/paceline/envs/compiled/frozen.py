"""A function together with all that it reads: helpers, constants, and members of modules."""

import builtins
import dis
import hashlib
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from enum import Enum
from functools import cache
from numbers import Number
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from numba.extending import is_jitted

Names = frozenset[str]

# Numba has versions of its own of what is in these.
_LIBRARIES = ("numpy", "numba", "math", "cmath", "operator", "random", "heapq")
_VALUES = (Number, str, bytes, tuple, Enum, BaseException, np.generic, np.dtype, dict, set)


def key_of(value: Any, names: Names = frozenset(), seen: list[Any] | None = None) -> Hashable:
    """Equal only for values that compile to the same code. `names` are the attributes in use."""
    value, seen = _plain(value), [] if seen is None else seen
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, hashlib.blake2b(value.tobytes()).digest()
    if isinstance(value, tuple | list):
        return type(value), *(key_of(part, names, seen) for part in value)
    if isinstance(value, Number | np.generic):  # 1, 1.0 and True are equal, and NaN is not
        return type(value).__name__, repr(value)
    if (found := _parts(value, names)) is None:
        return value if isinstance(value, Hashable) else _Identity(value)
    parts, names = found
    if (mark := (id(value), names)) in seen:
        return seen.index(mark)
    seen.append(mark)
    code = (value.__code__, value.__code__.co_filename) if isinstance(value, FunctionType) else ()
    return *code, *((name, key_of(part, names, seen)) for name, part in parts.items())


def freeze(function: Any, jit: Callable[[FunctionType], Any]) -> Any:
    """A copy that reads only copies, with `jit` applied to it and to each of its helpers."""
    made: dict[Hashable, Any] = {}

    def copy(value: Any, names: Names) -> Any:
        value = _plain(value)
        if isinstance(value, np.ndarray):
            return value.copy()
        if type(value) in (tuple, list):  # Numba takes no list as a constant
            return tuple(copy(part, names) for part in value)
        if (found := _parts(value, names)) is None:
            return value
        parts, names = found
        if (mark := (id(value), names)) in made:
            return made[mark]
        if not isinstance(value, FunctionType):
            name = getattr(value, "__name__", type(value).__name__)
            module = made[mark] = ModuleType(name)
            vars(module).update({name: copy(part, names) for name, part in parts.items()})
            return module
        cells = {name: CellType() for name in value.__code__.co_freevars}
        scope = {"__name__": "__main__", "__builtins__": builtins}  # Numba imports that module
        twin = FunctionType(value.__code__, scope, None, value.__defaults__, tuple(cells.values()))
        twin.__kwdefaults__ = value.__kwdefaults__
        made[mark] = jit(twin)  # before its parts, of which it may be one
        for name, part in parts.items():
            if name in cells:
                cells[name].cell_contents = copy(part, names)
            else:
                scope[name] = copy(part, names)
        return made[mark]

    return copy(function, frozenset())


class _Identity:
    """Stands for an object that cannot be hashed, and keeps its `id` from being used again."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __hash__(self) -> int:
        return id(self._value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other._value is self._value


def _plain(value: Any) -> Any:
    """The user's own compiled function is compiled again: it has no checks, and may be stale."""
    return value.py_func if is_jitted(value) else value


def _parts(value: Any, names: Names) -> tuple[dict[str, Any], Names] | None:
    """What a function reads, or which of `names` a module, class or object has; then the names
    that may be read of those in turn. None for what Numba takes as it is."""
    kind = value if isinstance(value, type) else type(value)
    home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    if str(home).partition(".")[0] in _LIBRARIES or issubclass(kind, _VALUES):
        return None
    if isinstance(value, FunctionType):
        used, names = _names_in(value.__code__)
        parts = {name: value.__globals__[name] for name in used if name in value.__globals__}
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # a variable that has no value yet
                parts[name] = cell.cell_contents
        defaults = (value.__defaults__, *(value.__kwdefaults__ or {}).values())
        return parts | {"__defaults__": defaults}, names
    parts = {name: getattr(value, name) for name in sorted(names) if hasattr(value, name)}
    return (parts, names) if parts else None


@cache
def _names_in(code: CodeType) -> tuple[list[str], Names]:
    """The globals and the attributes that it reads."""
    steps = list(_instructions(code))
    return (
        sorted({step.argval for step in steps if step.opname == "LOAD_GLOBAL"}),
        frozenset(step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD")),
    )


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
