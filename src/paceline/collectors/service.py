"""An object that lives in a worker process and answers its trainer's orders."""

import pickle
import socket
import traceback
from typing import Any, Protocol

from paceline.acting.actor import Actor, Plan, Start
from paceline.collectors.pool import ActorFailedError
from paceline.envs import Pulse
from paceline.errors import OptionError, PacelineError
from paceline.experience import Experience
from paceline.rollout import Rollout
from paceline.weights import Weights

GRACE_SECONDS = 2.0  # for a service to close its environments


class Service(Protocol):
    def answer(self, order: Any, /) -> Any:
        """Anything but None."""

    def close(self) -> None: ...


class ActorService:
    """An actor that starts with its first weights. A subclass says how its data travels."""

    def __init__(self, plan: Plan, start: Start, pulse: Pulse) -> None:
        self._plan, self._start, self._pulse = plan, start, pulse
        self._actor: Actor | None = None

    def collect(self, described: dict[str, Any], into: dict[str, Rollout]) -> Experience:
        weights = {name: Weights.rebuild(own) for name, own in described.items()}
        if self._actor is None:
            deciders = self._plan.warm_deciders(weights)
            self._pulse(0)
            self._actor = Actor(self._plan, self._start, deciders, self._pulse)
        return self._actor.collect(weights, into)

    def close(self) -> None:
        if self._actor:
            self._actor.close()


class Host:
    """Opens a service at its first order. Failures are replies too, so that the trainer hears
    of them in their turn."""

    def __init__(self, pickled_opener: bytes, pulse: Pulse, *more: Any) -> None:
        self._pickled_opener, self._arguments = pickled_opener, (pulse, *more)
        self._service: Service | None = None
        self._failure: Exception | None = None

    def answer(self, order: Any) -> Any:
        if self._failure is None:
            try:
                self._service = self._service or unpickle(self._pickled_opener)(*self._arguments)
                return self._service.answer(order)
            except PacelineError as error:
                self._failure = error
            except Exception:
                self._failure = ActorFailedError(f"raised:\n{traceback.format_exc().rstrip()}")
        return self._failure

    def close(self) -> None:
        if self._service:
            self._service.close()


def unpickle(from_our_trainer: bytes) -> Any:
    try:
        return pickle.loads(from_our_trainer)
    except ModuleNotFoundError as error:
        raise OptionError(
            f"The run needs the module {error.name!r}, which a worker on {socket.gethostname()} "
            "cannot import. Install it there, or name your own code as file.py:name, which is "
            "sent along."
        ) from None
