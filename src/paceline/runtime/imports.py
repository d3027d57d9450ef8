"""Finding the user's own code from `module:name` or `file.py:name`."""

import hashlib
import importlib
import inspect
import sys
import threading
import types
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from paceline.errors import OptionError, did_you_mean
from paceline.runtime.machine import working_folder
from paceline.runtime.paths import user_path

# Held while a user's file runs, so that no other thread sees its module half initialised.
_RUNNING_SOURCE = threading.RLock()


@dataclass(frozen=True)
class Reference:
    """A name in the user's module or file. It carries a file's text, so workers need no copy."""

    module: str
    name: str
    source: bytes | None = None

    @classmethod
    def parse(cls, text: str) -> "Reference":
        module, _, name = text.rpartition(":")
        if not module.endswith(".py"):
            return cls(module, name)
        path = user_path(module)
        try:
            path = path.resolve()
            return cls(str(path), name, path.read_bytes())
        except OSError as error:
            raise OptionError(f"Cannot read {path} for {text!r}: {error.strerror}.") from None

    def __str__(self) -> str:
        return f"{self.module}:{self.name}"

    def load(self) -> Any:
        module = self.import_module()
        if not hasattr(module, self.name):
            hint = did_you_mean(self.name, dir(module))
            raise OptionError(f"{self.module} has no {self.name!r}.{hint}")
        return getattr(module, self.name)

    def import_module(self) -> types.ModuleType:
        if self.source is not None:
            with _RUNNING_SOURCE:
                return self._run_source(self.source)
        # `python -m` looks in the working folder, and the installed command should too.
        sys.path.extend(folder for folder in working_folder() if folder not in sys.path)
        if not all(part.isidentifier() for part in self.module.split(".")):
            raise OptionError(f"{str(self)!r} is neither module:name nor file.py:name.")
        try:
            return importlib.import_module(self.module)
        except ModuleNotFoundError as error:
            if not f"{self.module}.".startswith(f"{error.name}."):
                raise
            raise OptionError(
                f"There is no module {self.module!r} for {str(self)!r}. Install it, or name a "
                f"file as path/to/file.py:{self.name}."
            ) from None

    def _run_source(self, source: bytes) -> types.ModuleType:
        name = "paceline_user_" + hashlib.sha256(self.module.encode() + source).hexdigest()[:12]
        if name not in sys.modules:
            module = sys.modules[name] = types.ModuleType(name)
            module.__file__ = self.module
            sys.path.append(str(Path(self.module).parent))  # so it can import files beside it
            try:
                exec(compile(source, self.module, "exec"), module.__dict__)
            except BaseException:
                del sys.modules[name]
                raise
            # Pickle by value, as a vector environment's subprocesses cannot import this name.
            cloudpickle.register_pickle_by_value(module)
        return sys.modules[name]


def has_parameter(function: Callable[..., Any], name: str) -> bool:
    try:
        return name in inspect.signature(function).parameters
    except ValueError:  # some built-in functions have no signature
        return False
