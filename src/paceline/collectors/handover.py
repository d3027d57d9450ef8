"""Handing sockets to a new Python process, by the means that `multiprocessing` has for each system.

On POSIX the child inherits their descriptors. On Windows a socket can be copied only for a process
that exists, so the child asks for each over a named pipe, and proves that it knows the key.
"""

import multiprocessing
import pickle
import socket
from multiprocessing.context import set_spawning_popen
from multiprocessing.reduction import ForkingPickler
from typing import NamedTuple


class _Inherited(NamedTuple):
    descriptor: int

    def detach(self) -> int:
        return self.descriptor


class Handover:
    """Stands in for `multiprocessing`'s Popen while sockets are pickled, hence the members' names.

    Attributes:
        ticket: What the child must pass to `take_over`. It holds a secret.
        descriptors: What the child must inherit, for `subprocess`'s `pass_fds`.
    """

    DupFd = _Inherited

    def __init__(self, *sockets: socket.socket) -> None:
        self.descriptors: list[int] = []
        set_spawning_popen(self)  # type: ignore[arg-type]  # it holds for this thread alone
        try:
            pickled = bytes(ForkingPickler.dumps(sockets))
        finally:
            set_spawning_popen(None)
        self.ticket = pickle.dumps((bytes(multiprocessing.current_process().authkey), pickled))

    def duplicate_for_child(self, descriptor: int) -> int:
        self.descriptors.append(descriptor)
        return descriptor


def take_over(ticket: bytes) -> tuple[socket.socket, ...]:
    """Return the parent's sockets. This process also gets the parent's authentication key, which
    lets an environment use proxies of the program's Manager."""
    multiprocessing.current_process().authkey, pickled = pickle.loads(ticket)
    sockets: tuple[socket.socket, ...] = pickle.loads(pickled)
    for end in sockets:
        end.set_inheritable(False)
    return sockets
