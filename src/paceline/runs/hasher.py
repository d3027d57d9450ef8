"""joblib's hash of an object, with a few kinds of object counted by content instead of by name."""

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

from paceline.acting.policy import Policy

# Objects that lie deeper are hashed afterwards, so Python's recursion limit is never reached.
_DEEPEST, _MOST_PUT_OFF = 50, 100_000
_OWN_FOLDERS = (sysconfig.get_path("stdlib"), Path(__file__).parents[1])  # Python's and Paceline's


class ContentHasher(NumpyHasher):  # type: ignore[misc]
    """joblib hashes what pickle writes. But pickle writes only the name of a function or a class,
    writes equal tables differently if they were built differently, and refuses some objects."""

    def __init__(self) -> None:
        super().__init__("sha1")
        self._depth, self._put_off = 0, list[Any]()

    def dump(self, value: Any) -> None:
        self._put_off.append(value)
        for part in islice(self._put_off, _MOST_PUT_OFF):  # which grows on the way
            super().dump(part)

    def save(self, value: Any) -> None:
        if self._depth == _DEEPEST:
            self._put_off.append(value)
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
        """It makes no difference whether two equal constants are one object."""
        if not isinstance(value, tuple | frozenset | np.generic | CodeType | Path):
            super().memoize(value)

    def reducer_override(self, value: Any) -> Any:
        """Pickle's hook. The content is given as the state, which may refer back to the object."""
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
    # Random streams move on as they are used, and often start from the system's entropy.
    if isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
        return (type(value),)
    if isinstance(value, gymnasium.Space):
        # A Box fills in the two texts when it is first printed.
        return type(value), vars(value) | dict.fromkeys(["_np_random", "low_repr", "high_repr"])
    if isinstance(value, Policy):
        return ({name: own.describe() for name, own in value._file.policies.items()},)
    if pandas and isinstance(value, pandas.DataFrame):
        with suppress(TypeError):  # cells that hold lists or arrays
            rows = pandas.util.hash_pandas_object(value).to_numpy()
            return list(value.columns), list(map(str, value.dtypes)), rows
    if pandas and isinstance(value, pandas.Series):
        return (value.to_frame(),)
    if torch and isinstance(value, torch.Tensor):
        return str(value.dtype), value.detach().cpu().double().numpy()
    if isinstance(value, staticmethod | classmethod):
        return (value.__func__,)
    if callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):
        return (value.__wrapped__,)  # as functools.cache and Numba leave a function
    return None


def _function(function: FunctionType) -> tuple[Any, ...]:
    cells = [_held(cell) for cell in function.__closure__ or ()]
    bound = (function.__name__, function.__defaults__, function.__kwdefaults__, cells)
    code, namespace = function.__code__, function.__globals__
    if _is_in_library(namespace.get("__file__")):
        return function.__module__, *bound
    # A global that the function assigns to is a counter or a cache, and no setting.
    names = set(_globals(code, "LOAD_GLOBAL")) - set(_globals(code, "STORE_GLOBAL"))
    read = {name: namespace[name] for name in names if name in namespace}
    for name, module in read.items():
        if isinstance(module, ModuleType) and _is_users(module):  # as in `settings.LEVEL`
            read[name] = {key: part for key, part in vars(module).items() if key in code.co_names}
    return code, *bound, read


def _globals(code: CodeType, operation: str) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname == operation:
            yield instruction.argval
        elif isinstance(instruction.argval, CodeType):
            yield from _globals(instruction.argval, operation)


def _held(cell: CellType) -> object:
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
    """A library's code counts by name. Its registries and caches change as it is used."""
    path = Path(file or "")
    installed = {"site-packages", "dist-packages"} & set(path.parts)
    return bool(installed) or any(path.is_relative_to(str(folder)) for folder in _OWN_FOLDERS)
