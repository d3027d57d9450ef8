"""The one flat set of options that users see."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import create_model

from paceline.algorithms import AlgorithmOptions, look_up_algorithm, unused_options
from paceline.algorithms.imitation import IMITATION
from paceline.errors import OptionError
from paceline.options import CommonOptions, option


class Options(AlgorithmOptions, CommonOptions):
    """Everything that shapes a run."""

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """With the `own_options` of the algorithm that the values name."""
        algorithm = look_up_algorithm(values.get("algo") or "ppo")
        if not (own := algorithm.own_options):
            return cls.parse_exactly(values)
        for name in own.keys() - unused_options(algorithm):  # it may have another algorithm's name
            taken = name in cls.model_fields or hasattr(cls, name) or name in _NOT_OPTIONS
            if taken or not name.isidentifier() or name.startswith("_"):
                raise OptionError(f"own_options cannot have {name!r}: it is taken, or not a name.")
        extended: type[Self] = _extended(cls, dict(own))
        return extended.parse_exactly(values)

    @classmethod
    def parse_exactly(cls, values: Mapping[str, Any]) -> Self:
        """With the options that this class has, and no more."""
        return super().parse(values)

    def unused(self) -> set[str]:
        algorithm = look_up_algorithm("ppo" if self.algo == IMITATION else self.algo)
        return unused_options(algorithm) - algorithm.own_options.keys()


_NOT_OPTIONS = ("env", "config", "callback", "format", "unsaved", "following", "spaces", "token")


def _type_of(default: object) -> Any:
    """A whole number as a default does not rule out fractions."""
    if type(default) is int:
        return int | float
    return type(default) if isinstance(default, bool | float | str | tuple | list | dict) else Any


def _extended(base: type[Options], own: dict[str, Any]) -> Any:
    """The class with further options. A pickle makes it anew: older pydantic's cannot be sent."""
    fields: dict[str, Any] = {
        name: (_type_of(default), option(default, "an option of the algorithm's own"))
        for name, default in own.items()
    }
    extended: Any = create_model(base.__name__, __base__=base, **fields)
    extended.__reduce__ = lambda self: (_blank, (base, own), self.__getstate__())
    return extended


def _blank(base: type[Options], own: dict[str, Any]) -> Any:
    return object.__new__(_extended(base, own))
