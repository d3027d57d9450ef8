"""Copying registered environments to workers, which do not run the user's script."""

import importlib
import pickle
import sys
import warnings
from contextlib import suppress
from typing import Any

import cloudpickle

_REGISTRIES = (
    ("gymnasium", "registry"),
    ("pettingzoo", "aec_registry"),
    ("pettingzoo", "parallel_registry"),
)
_IN_SCRIPT = "__main__:"


def pack_registries() -> list[bytes]:
    """Pickle each registered environment. Skip those that fail, since the run may not need them."""
    entries = []
    for module, registry in _REGISTRIES:
        for env_id, spec in list(getattr(sys.modules.get(module), registry, {}).items()):
            with suppress(Exception):
                entries.append(cloudpickle.dumps((module, registry, env_id, spec, _scripts(spec))))
    return entries


def unpack_registries(from_our_trainer: list[bytes]) -> None:
    # Unpickling imports modules, which register their ids a second time.
    warnings.filterwarnings("ignore", ".*Overriding environment")
    for entry in from_our_trainer:
        with suppress(Exception):  # another machine need not have every package
            module, registry, env_id, spec, scripts = pickle.loads(entry)
            getattr(importlib.import_module(module), registry)[env_id] = spec
            vars(sys.modules["__main__"]).update(scripts)


def _scripts(spec: Any) -> dict[str, Any]:
    """The classes and functions that `spec` names as `__main__:name`."""
    points = [part.entry_point for part in (spec, *getattr(spec, "additional_wrappers", ()))]
    points.append(getattr(spec, "vector_entry_point", None))
    texts = [point for point in points if isinstance(point, str) and point.startswith(_IN_SCRIPT)]
    names = [text.removeprefix(_IN_SCRIPT) for text in texts]
    return {name: getattr(sys.modules["__main__"], name) for name in names}
