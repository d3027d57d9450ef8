"""`Server`, the public class that starts, controls and closes a run with remote agents."""

import math
import os
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from paceline.data.spaces.tree import Space
from paceline.data.storage import PathLike
from paceline.errors import OptionError, require
from paceline.runtime.machine import working_folder
from paceline.training.loop import Callback, check_callback
from paceline.training.run import Run
from paceline.wire.protocol import RelayError

if TYPE_CHECKING:  # this import needs the relay extra, and `import paceline` must work without it
    from paceline.relay.server.releases.control import Releases

_WAKE_SECONDS = 0.2
_SWITCH_SECONDS = 20e-6
_switch_lock = threading.Lock()
_program_intervals: list[float] = []  # the switch interval when each open server was made


class Server:
    """Learns from what its agents send, in a background thread, from the moment it is made.

    Attributes:
        address: The HOST:PORT that agents connect to, with the real port if 0 was asked for.
        http_address: The HOST:PORT of the HTTP routes and the status page, or None.
        metrics_address: The HOST:PORT of the Prometheus metrics, or None.
        path: The run folder.
    """

    _is_command = False  # true under `paceline serve`

    def __init__(
        self,
        observation_space: Space | Mapping[str, Space] | None = None,
        action_space: Space | Mapping[str, Space] | None = None,
        *,
        config: PathLike | None = None,
        callback: Callback | None = None,
        token: str | None = None,
        admin_token: str | None = None,
        **options: Any,
    ) -> None:
        """Listen for agents, and start a run in the folder `out` or carry on the run there.

        Args:
            observation_space: A Gymnasium space, or for several policies a dict of spaces by
                policy name. Leave both spaces out if they come from `spaces_from`, from `obs_dim`
                and `act_dim`, from `config`, or from the run in `out`.
            action_space: A space or a dict of spaces, as for `observation_space`.
            config: A TOML file of options, or a RelayRL config.json. Keywords win over the file.
            callback: Called in the server's thread with each update's row of metrics, a dict.
                Training stops if it returns False.
            token: The secret that agents must present. By default, `PACELINE_TOKEN` if it is set.
            admin_token: The secret that `paceline promote`, `rollback`, `pause` and `unpause` must
                present. By default, `PACELINE_ADMIN_TOKEN`. Without one, the server refuses them.
            **options: The options of `train`, and a server's own in docs/server.md, such as
                `address`, `canary` and `record`.
        """
        for module in ("grpc", "grpc_health", "prometheus_client", "fastapi", "uvicorn"):
            require(module, "relay", "A Server")
        from paceline.relay.server.served_run import ServedRun
        from paceline.relay.server.settings import Settings

        check_callback(callback)
        options |= {"observation_space": observation_space, "action_space": action_space}
        base = Path(*working_folder())  # read first, as an environment may call os.chdir
        options |= {"token": token, "admin_token": admin_token}
        settings = Settings.gather(options, config, self._is_command)
        with ExitStack() as resources:
            if not self._is_command:
                resources.enter_context(_short_switch_interval())
            self._serving = serving = ServedRun(settings, base, resources)
            self._resources = resources.pop_all()

        self.path, self.address = serving.folder.path, serving.port.address
        self.http_address, self.metrics_address = serving.http_ports.addresses
        self._closed, self._reported, self._pid = False, False, os.getpid()
        self._outcome: Future[None] = Future()
        self._thread = threading.Thread(
            target=self._train, args=(callback,), name="paceline-training", daemon=True
        )
        self._thread.start()

    @property
    def released_version(self) -> int | dict[str, int]:
        """The version that agents play outside the canary, or -1 while that is their rule. For
        several policies, a dict by name."""
        policies = self._serving.policies
        versions = {name: p.releases.served.released_version for name, p in policies.items()}
        return versions if len(versions) > 1 else versions.popitem()[1]

    def promote(self, policy: str | None = None, *, version: int | None = None) -> int:
        """Release a version, whatever its trial says.

        Args:
            policy: The name of the policy. Needed only where the server has several.
            version: An earlier release, a recent candidate or update, or -1 for the rule. By
                default the candidate on trial, or without a trial the latest version.

        Returns:
            The version that is now released.
        """
        if isinstance(version, bool) or not isinstance(version, Integral | None):
            raise OptionError(f"version must be a whole number, not {version!r}.")
        return self._releases(policy).promote(None if version is None else int(version)).after

    def rollback(self, policy: str | None = None) -> int:
        """Restore the previous release, and restart learning from it. The first release is the
        rule, if there is one. No trial promotes anything afterwards, until `unpause`.

        Args:
            policy: The name of the policy. Needed only where the server has several.

        Returns:
            The version that is now released.
        """
        return self._releases(policy).rollback().after

    def pause(self, policy: str | None = None) -> None:
        """Give all traffic to the release, and keep that release, until `unpause`.

        Args:
            policy: The name of the policy. Needed only where the server has several.
        """
        self._releases(policy).pause()

    def unpause(self, policy: str | None = None) -> None:
        """Let the canary play and trials promote again, after `pause` or `rollback`.

        Args:
            policy: The name of the policy. Needed only where the server has several.
        """
        self._releases(policy).unpause()

    def wait(self, timeout: float | None = None) -> Run:
        """Wait until the run has learned from all its `steps` or is stopped, and return it.

        If training failed, this raises the cause. Agents get the last weights until `close`.

        Args:
            timeout: Seconds after which to raise TimeoutError. By default there is no limit.
        """
        self._check_process()
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        # Windows handles Ctrl-C only once a wait for a lock has ended, so wait in short turns.
        while not self._outcome.done() and (left := deadline - time.monotonic()) > 0:
            wait([self._outcome], min(left, _WAKE_SECONDS))
        if error := self._outcome.exception(0):
            self._reported = True
            raise error
        return Run(self._serving.folder.path, self._serving.run.options.model)

    def close(self) -> None:
        """Finish the update under way, write a checkpoint, and stop listening.

        If training failed and `wait` has not raised the cause, this raises it.
        """
        if os.getpid() != self._pid:  # the child of a fork has none of the server's threads
            return
        if threading.current_thread() is self._thread:  # a callback cannot wait for its own thread
            self._serving.collector.close()
            return
        with self._resources:
            self._closed = True
            try:  # first, so that the last checkpoint has the steps of open episodes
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
        if not isinstance(policy, str | None):
            raise OptionError(f"policy is a name, not {policy!r}. For a version, write version=.")
        if self._closed:
            raise RelayError("This server is closed. Start one on its folder to change a release.")
        return self._serving.service.find_policy(policy or "").releases

    def _train(self, callback: Callback | None) -> None:
        try:
            self._serving.train(callback)
        except BaseException as error:
            self._outcome.set_exception(error)
        else:
            self._outcome.set_result(None)


@contextmanager
def _short_switch_interval() -> Iterator[None]:
    """Shorten Python's switch interval until the last server of this process has closed.

    The training thread releases the GIL hundreds of times per update, at each kernel, system call
    and large NumPy operation. If the user's program is busy in Python, getting the GIL back takes a
    whole interval each time, 5 ms by default. The interval has no effect while no thread waits.
    """
    with _switch_lock:
        _program_intervals.append(sys.getswitchinterval())
        sys.setswitchinterval(min(sys.getswitchinterval(), _SWITCH_SECONDS))
    try:
        yield
    finally:
        with _switch_lock:
            original = _program_intervals.pop()
            unchanged = round(sys.getswitchinterval() * 1e6) == round(_SWITCH_SECONDS * 1e6)
            if unchanged and not _program_intervals:  # keep any interval that the user has set
                # Python rounds the interval down to whole microseconds, so add half of one.
                sys.setswitchinterval((round(original * 1e6) + 0.5) / 1e6)
