"""The connection between the learners of a run, over torch.distributed."""

import ipaddress
import os
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist
from torch.distributed import FileStore, Store, TCPStore  # type: ignore[attr-defined]

from paceline.collectors.worker import GRACE_SECONDS, WorkerFailedError

Value = TypeVar("Value")
Rendezvous = str | tuple[str, int]  # a file, or a host and a port

# This timeout catches a broken connection between learners that all still answer the trainer. It is
# long because one learner may be compiling kernels while the others wait.
_EXCHANGE_TIMEOUT = timedelta(minutes=5)


class Peers:
    """A process's link to the other learners. All must make the same calls in the same order."""

    def __init__(self, rank: int, count: int, device: str) -> None:
        self.rank, self.count, self.device = rank, count, torch.device(device)
        self._store: Store | None = None
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    def invite(self, host: str) -> Rendezvous:
        """Open the store at which all learners meet. Learner 0 calls this with its address."""
        if ipaddress.ip_address(host).is_loopback:
            # On one machine the store is a file: a TCPStore would do a DNS lookup of 127.0.0.1.
            # Windows cannot delete it while another learner has it open.
            self._folder = tempfile.TemporaryDirectory("", "paceline-", ignore_cleanup_errors=True)
            return os.path.join(self._folder.name, "rendezvous")
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        # Given no socket, PyTorch would listen on all interfaces.
        listener = socket.create_server((host, 0), family=family)
        port = listener.getsockname()[1]
        self._store = TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return host, port

    def join(self, rendezvous: Rendezvous) -> None:
        on_gpu = self.device.type == "cuda"
        if on_gpu:
            torch.cuda.set_device(self.device)
        with _exchange():
            if isinstance(rendezvous, str):
                self._store = FileStore(rendezvous, self.count)
                # Left alone, gloo would listen at whatever address the host's name has.
                os.environ["GLOO_SOCKET_IFNAME"] = _loopback_interface()
            elif self.rank:
                self._store = TCPStore(*rendezvous, timeout=_EXCHANGE_TIMEOUT)
            dist.init_process_group(
                "cpu:gloo,cuda:nccl" if on_gpu and dist.is_nccl_available() else "gloo",
                store=self._store,
                rank=self.rank,
                world_size=self.count,
                timeout=_EXCHANGE_TIMEOUT,
            )
        self.gather(None)
        if self._folder and not on_gpu:  # NCCL still needs the file, until the process exits
            self._folder.cleanup()

    def gather(self, value: Value) -> list[Value]:
        """Return every learner's value, in order of rank."""
        values: list[Any] = [None] * self.count
        with _exchange():
            dist.all_gather_object(values, value)
        return values

    def add_up(self, tensor: torch.Tensor) -> None:
        """Replace `tensor` with its sum over all learners, which is identical on each."""
        with _exchange():
            dist.all_reduce(tensor)

    def close(self) -> None:
        """Leave the group. Without this, gloo's threads may abort the process as it exits."""
        if dist.is_initialized():
            dist.destroy_process_group()


def _loopback_interface() -> str:
    """Its name as gloo knows it. On Windows, `socket.if_nameindex` gives another."""
    interfaces: dict[str, list[Any]] = psutil.net_if_addrs()
    return next(
        name
        for name, entries in interfaces.items()
        if any(entry.address in ("127.0.0.1", "::1") for entry in entries)
    )


@contextmanager
def _exchange() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # Another learner has probably died. Pause, so that the trainer sees and reports that death
        # first, but leave this learner time to close before the trainer kills it.
        time.sleep(GRACE_SECONDS / 2)
        raise WorkerFailedError(f"lost touch with the other learners: {error}") from None
