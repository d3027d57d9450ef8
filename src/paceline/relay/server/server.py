"""Putting a server together, and its life from start to close."""

import os
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from paceline.data.spaces.tree import Space
from paceline.data.storage import PathLike
from paceline.errors import require
from paceline.relay.server.gil import quick_turns
from paceline.runs.folder import RunFolder
from paceline.runtime.machine import working_folder
from paceline.training.loop import Callback, check_callback
from paceline.training.run import Run
from paceline.wire.protocol import RelayError

if TYPE_CHECKING:  # it needs the relay extra, which `import paceline` does not
    from paceline.relay.server.releases.decisions import Releases

Spaces = Space | Mapping[str, Space]


class Server:
    """Trains in the background, from the moment it is made, on what its agents send.

    `address` is where it listens, and `path` is its run folder.
    """

    def __init__(
        self,
        observation_space: Spaces | None = None,
        action_space: Spaces | None = None,
        *,
        config: PathLike | None = None,
        callback: Callback | None = None,
        token: str | None = None,
        admin_token: str | None = None,
        **options: Any,
    ) -> None:
        """Listen at `address`, and start a run in `out`, or carry on the one that is there.

        For several policies, give each space as a dict from the policy's name. `options` are
        those of `train` and those in docs/relay.md, and win over the file `config`: TOML, or a
        RelayRL config.json. `callback` runs in the server's own thread.
        """
        for module in ("grpc", "grpc_health", "prometheus_client"):
            require(module, "relay", "A Server")
        from paceline.relay.server.served_run import ServedRun
        from paceline.relay.server.settings import Settings

        check_callback(callback)
        given = {"observation_space": observation_space, "action_space": action_space}
        tokens = {"token": token, "admin_token": admin_token}
        base = Path(*working_folder())  # making an environment may change it
        settings = Settings.gather({**options, **given, **tokens}, config)
        with ExitStack() as resources:
            lock = resources.enter_context(ExitStack())  # let go of last
            resources.enter_context(quick_turns())
            self._serving = ServedRun(settings, settings.access, resources)
            resolved = self._serving.run.options
            folder = settings.folder or RunFolder.create(resolved.out, "server", base)
            lock.enter_context(closing(folder))
            if settings.folder:
                folder.claim()
            self._serving.open(folder)
            self._resources = resources.pop_all()

        self.path, self._folder = folder.path, folder
        self.address = self._serving.listener.address
        self.metrics_address = self._serving.metrics.address if self._serving.metrics else None
        self._model, self._reported, self._pid = resolved.model, False, os.getpid()
        self._closed = False
        self._outcome: Future[None] = Future()
        self._thread = threading.Thread(
            target=self._train, args=(callback,), name="paceline-training", daemon=True
        )
        self._thread.start()

    @property
    def released_version(self) -> int | dict[str, int]:
        """The version that agents play outside the canary. With several policies, each one's."""
        policies = self._serving.collector.policies
        versions = {name: own.releases.served.released.version for name, own in policies.items()}
        return versions if len(versions) > 1 else versions.popitem()[1]

    def promote(self, policy: str | None = None) -> int:
        """Release the candidate on trial, or else the latest version. Returns the released one."""
        return self._releases(policy).promote().after

    def rollback(self, policy: str | None = None) -> int:
        """Restore the previous release, and learn on from it. Returns its version."""
        return self._releases(policy).rollback().after

    def wait(self, timeout: float | None = None) -> Run:
        """Wait until `steps` have been learned from, or the run is stopped. Raises what made it
        fail, if anything did, and TimeoutError after `timeout` seconds. Agents are served the
        last weights until `close`."""
        self._check_process()
        if error := self._outcome.exception(timeout):
            self._reported = True
            raise error
        return Run(self._folder.path, self._model)

    def close(self) -> None:
        """Stop after the update under way, with a checkpoint. Raises a failure of the run that
        `wait` has not."""
        if os.getpid() != self._pid:  # the child of a fork has none of its threads
            return
        if threading.current_thread() is self._thread:  # a callback: the rest is for the owner
            self._serving.collector.close()
            return
        with self._resources:
            self._closed = True
            try:  # the steps of open episodes come in before the last checkpoint
                self._serving.service.close()
            finally:
                self._serving.collector.close()
                self._thread.join()
        if not self._reported:
            self._reported = True
            self._outcome.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_process(self) -> None:
        if os.getpid() != self._pid:
            raise RelayError("This Server runs in the process that made it. Call it there.")

    def _releases(self, policy: str | None) -> "Releases":
        self._check_process()
        if self._closed:
            raise RelayError("This server is closed. Start one on its folder to change a release.")
        return self._serving.service.releases_of(policy or "")

    def _train(self, callback: Callback | None) -> None:
        try:
            self._serving.train(callback)
        except BaseException as error:
            self._outcome.set_exception(error)
        else:
            self._outcome.set_result(None)
