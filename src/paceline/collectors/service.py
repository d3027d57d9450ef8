"""An object that lives in a worker process and answers its trainer's orders."""

import pickle
import socket
import traceback
from collections.abc import Callable
from typing import Any, Protocol

from paceline.collectors.pool import ActorFailedError
from paceline.envs import Pulse
from paceline.errors import OptionError, PacelineError


class Service(Protocol):
    def answer(self, order: Any) -> Any:
        """Anything but None."""

    def close(self) -> None: ...


Opener = Callable[[Pulse], Service]


class Host:
    """Opens a service at its first order. Failures are replies too, so that the trainer hears
    of them in their turn."""

    def __init__(self, pickled_opener: bytes, pulse: Pulse) -> None:
        self._pickled_opener, self._pulse = pickled_opener, pulse
        self._service: Service | None = None
        self._failure: Exception | None = None

    def answer(self, order: Any) -> Any:
        if self._failure is None:
            try:
                self._service = self._service or unpickle(self._pickled_opener)(self._pulse)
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
