"""joblib's hash of an object, extended to code and to objects that pickle refuses.

Run folders store these hashes. If the hash of an unchanged object changes, a resume concludes
that the run's task has changed, and empties the replay buffer.
"""

import dis
import random
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from types import CellType, CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import gymnasium
import numpy as np
from joblib.hashing import NumpyHasher

from paceline.acting.policy import Policy, file_of

# Objects nested deeper than this are hashed afterwards, to stay within Python's recursion limit.
_MAX_DEPTH, _MAX_DEFERRED = 50, 100_000
_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), Path(__file__).parents[1])  # and Paceline itself


class ContentHasher(NumpyHasher):  # type: ignore[misc]
    """joblib hashes what pickle writes. But pickle writes only the name of a function or a class,
    writes equal DataFrames differently if they were built differently, and refuses some objects."""

    def __init__(self) -> None:
        super().__init__("sha1")
        self._depth, self._deferred = 0, list[Any]()

    def dump(self, value: Any) -> None:
        self._deferred.append(value)
        for part in islice(self._deferred, _MAX_DEFERRED):  # `save` appends to this list meanwhile
            super().dump(part)

    def save(self, value: Any) -> None:
        if self._depth == _MAX_DEPTH:
            self._deferred.append(value)
            return
        if type(value) in (np.ndarray, np.memmap):
            value = np.asarray(value, order="C")
        self._depth += 1
        try:
            super().save(value)
        except Exception:  # a lock or a connection, say, or an object that refuses to be pickled
            super().save((type(value).__qualname__, getattr(value, "__dict__", None)))
        finally:
            self._depth -= 1

    def memoize(self, value: Any) -> None:
        """Write constants in full each time, so that sharing one does not change the hash."""
        if not isinstance(value, tuple | frozenset | np.generic | CodeType | Path):
            super().memoize(value)

    def reducer_override(self, value: Any) -> Any:
        """Pass the content as pickle's state: unlike arguments, it may refer back to the object."""
        content = _content(value)
        return NotImplemented if content is None else (str, (), content)


def _content(value: Any) -> tuple[Any, ...] | None:
    """What to hash in the value's place, or None to leave it to joblib."""
    pandas, torch = sys.modules.get("pandas"), sys.modules.get("torch")
    if isinstance(value, FunctionType):
        return _function(value)
    if isinstance(value, type) and _is_users(sys.modules.get(value.__module__)):
        members = {
            name: member
            for name, member in vars(value).items()
            if not name.startswith("__") or isinstance(member, FunctionType)
        }
        return value.__name__, value.__bases__, members
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, value.co_consts
    if isinstance(value, ModuleType):
        return (value.__name__,)
    if isinstance(value, property):
        return value.fget, value.fset
    if isinstance(value, frozenset):
        return (set(value),)
    if isinstance(value, MappingProxyType):
        return (dict(value),)
    # A random generator counts by its type alone: its state changes with every draw.
    if isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
        return (type(value),)
    if isinstance(value, gymnasium.Space):
        # A Box sets `low_repr` and `high_repr` when it is first printed.
        return type(value), vars(value) | dict.fromkeys(["_np_random", "low_repr", "high_repr"])
    if isinstance(value, Policy):
        # Leave out the layer table: the rest of the spec determines it, and stored hashes lack it.
        policies = {
            name: policy.describe() | {"blueprint": policy.spec.describe_choices()}
            for name, policy in file_of(value).policies.items()
        }
        return (policies,)
    if pandas and isinstance(value, pandas.DataFrame):
        with suppress(TypeError):  # pandas cannot hash cells that hold lists or arrays
            rows = pandas.util.hash_pandas_object(value).to_numpy()
            return list(value.columns), list(map(str, value.dtypes)), rows
    if pandas and isinstance(value, pandas.Series):
        return (value.to_frame(),)
    if torch and isinstance(value, torch.Tensor):
        return str(value.dtype), value.detach().cpu().double().numpy()
    if isinstance(value, staticmethod | classmethod):
        return (value.__func__,)
    if callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):
        return (value.__wrapped__,)  # the function behind functools.cache or a Numba dispatcher
    return None


def _function(function: FunctionType) -> tuple[Any, ...]:
    """A function's code, with the defaults, closure variables and globals that it reads."""
    cells = [_cell_value(cell) for cell in function.__closure__ or ()]
    bound = (function.__name__, function.__defaults__, function.__kwdefaults__, cells)
    code, namespace = function.__code__, function.__globals__
    if _is_in_library(namespace.get("__file__")):
        return function.__module__, *bound
    # A global that the function assigns to is left out: it is probably a counter or a cache.
    names = set(_globals(code, "LOAD_GLOBAL")) - set(_globals(code, "STORE_GLOBAL"))
    read = {name: namespace[name] for name in names if name in namespace}
    for name, module in read.items():
        if isinstance(module, ModuleType) and _is_users(module):  # read as `settings.LEVEL`
            read[name] = {key: part for key, part in vars(module).items() if key in code.co_names}
    return code, *bound, read


def _globals(code: CodeType, operation: str) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname == operation:
            yield instruction.argval
        elif isinstance(instruction.argval, CodeType):
            yield from _globals(instruction.argval, operation)


def _cell_value(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # a variable that has no value yet
        return None


def _is_users(module: ModuleType | None) -> bool:
    if module is None:
        return True
    built_in = module.__name__.partition(".")[0] in sys.stdlib_module_names
    return not built_in and not _is_in_library(getattr(module, "__file__", None))


def _is_in_library(file: str | None) -> bool:
    """Library code is hashed by name alone, since its registries and caches change with use."""
    path = Path(file or "")
    installed = {"site-packages", "dist-packages"} & set(path.parts)
    return bool(installed) or any(path.is_relative_to(str(folder)) for folder in _LIBRARY_FOLDERS)
