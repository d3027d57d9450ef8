"""Snapshots of a function and all that it reads: helpers, constants, and members of modules."""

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

# Numba implements the functions of these libraries itself, so they are not searched or copied.
_LIBRARIES = ("numpy", "numba", "math", "cmath", "operator", "random", "heapq")
_VALUES = (Number, str, bytes, tuple, Enum, BaseException, np.generic, np.dtype, dict, set)

_unhashable: dict[int, object] = {}  # keyed by id, and kept alive so that no id is reused


def freeze(function: Any, jit: Callable[[FunctionType], Any]) -> tuple[Any, Hashable]:
    """Copy a function together with all that it reads, and apply `jit` to it and its helpers.
    Also returns a key, which is equal only for functions that compile to the same code."""
    made: dict[Hashable, Any] = {}
    key: list[Hashable] = []

    def copy(value: Any, names: Names) -> Any:
        """`names` are the attributes that the calling function might read from this value."""
        if is_jitted(value):  # recompile it: the user's build has no checks, and may be stale
            value = value.py_func
        if isinstance(value, np.ndarray):
            key.append((value.dtype, value.shape, hashlib.blake2b(value.tobytes()).digest()))
            return value.copy()
        if isinstance(value, tuple | list):  # Numba cannot use a list as a constant
            key.append((type(value), len(value)))
            items = tuple(copy(item, names) for item in value)
            return items if type(value) in (tuple, list) else value
        parts, names = _parts(value, names)
        if not parts:
            key.append(_key_of_constant(value))
            return value
        mark = (id(value), names)
        if mark in made:
            key.append(list(made).index(mark))
            return made[mark]
        key.append(tuple(parts))
        if not isinstance(value, FunctionType):
            name = getattr(value, "__name__", type(value).__name__)
            module = made[mark] = ModuleType(name)
            vars(module).update({name: copy(part, names) for name, part in parts.items()})
            return module
        key.append((value.__code__, value.__code__.co_filename))
        cells = {name: CellType() for name in value.__code__.co_freevars}
        scope = {"__name__": "__main__", "__builtins__": builtins}  # Numba imports this module
        twin = FunctionType(value.__code__, scope, None, value.__defaults__, tuple(cells.values()))
        twin.__kwdefaults__ = value.__kwdefaults__
        made[mark] = jit(twin)  # stored before its parts are copied, since it may call itself
        for name, part in parts.items():
            if name in cells:
                cells[name].cell_contents = copy(part, names)
            else:
                scope[name] = copy(part, names)
        return made[mark]

    frozen = copy(function, frozenset())
    made.clear()  # `copy` is in a reference cycle, which would keep these arrays until the next GC
    return frozen, tuple(key)


def _key_of_constant(value: Hashable) -> Hashable:
    if isinstance(value, Number | np.generic):  # as keys, 1, 1.0 and True would be equal
        return type(value).__name__, repr(value)
    try:
        hash(value)
    except TypeError:  # even some objects that have `__hash__` raise, such as ctypes functions
        _unhashable[id(value)] = value
        return id(value)
    return value


def _parts(value: Any, names: Names) -> tuple[dict[str, Any], Names]:
    """What a function reads, by name; for a module or object, its attributes that are in `names`;
    for a constant, nothing. Also returns the attribute names to look for in those parts."""
    kind = value if isinstance(value, type) else type(value)
    home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    if str(home).partition(".")[0] in _LIBRARIES or issubclass(kind, _VALUES):
        return {}, names
    if isinstance(value, FunctionType):
        used, names = _names_in(value.__code__)
        parts = {name: value.__globals__[name] for name in used if name in value.__globals__}
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # a variable that has no value yet
                parts[name] = cell.cell_contents
        defaults = (value.__defaults__, *(value.__kwdefaults__ or {}).values())
        return parts | {"__defaults__": defaults}, names
    return {name: getattr(value, name) for name in sorted(names) if hasattr(value, name)}, names


@cache
def _names_in(code: CodeType) -> tuple[list[str], Names]:
    """The names of the globals, and of the attributes, that some code reads."""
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
