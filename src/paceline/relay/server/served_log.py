"""Keeping a server's folder in step with its state, its queues and its releases."""

import threading
from collections.abc import Callable

from paceline.data.storage import writing
from paceline.errors import FileError
from paceline.relay.server.intake.backlog import Backlog
from paceline.relay.server.intake.collector import RemoteCollector
from paceline.relay.server.intake.privacy import FOLDER_MODE, keep_private
from paceline.relay.throttle import Throttle
from paceline.runs.config_file import ConfigFile
from paceline.runs.console import Console
from paceline.runs.folder import RunFolder
from paceline.training.run_log import RunLog
from paceline.training.state import RunState


class ServedLog(RunLog):
    """A RunLog whose policy files hold only what was released, and whose checkpoints are private,
    since they hold the steps that wait."""

    def __init__(
        self, state: RunState, folder: RunFolder, config: ConfigFile, console: Console, again: str
    ) -> None:
        self.release_changed = False  # since the latest checkpoint
        self._collector: RemoteCollector | None = None
        self._policies_lock = threading.Lock()
        throttle = Throttle(console.warn)
        self._warn: Callable[[str], None] = lambda message: throttle(message, message)
        self._private = [folder.root / "checkpoints"]
        if state.run.algorithm.replays:
            self._private.append(folder.root / "replay")
        for path in self._private:
            with writing(path):
                path.mkdir(FOLDER_MODE, exist_ok=True)
        for path in (*self._private, folder.episodes):
            keep_private(path, self._warn)
        super().__init__(state, folder, config, console, again)
        self.saved_updates = state.counters.updates

    def follow(self, collector: RemoteCollector, backlog: Backlog) -> None:
        """Once the releases are open and the queues are restored."""
        self._collector, self._backlog = collector, backlog
        backlog.follow(collector.look_at_queues)
        self._write_policies()

    def save(self) -> None:
        self.release_changed = False
        if self._collector:  # the latest update may not have been offered for release yet
            self._collector.request(self.state.requests[-1])
        super().save()
        self.saved_updates = self.state.counters.updates
        for path in self._private:
            keep_private(path, self._warn)
        if self._collector:
            self._collector.forget_uploads_before(self._backlog.mark)

    def note_release(self) -> None:
        """From any thread, after a promotion or a rollback."""
        self.release_changed = True
        try:
            self._write_policies()
        except FileError as error:
            self._warn(f"The release has changed, but a copy of it is out of date. {error}")

    def _write_policies(self) -> None:
        # A folder with a policy and no checkpoint would count as damaged.
        if not (self._collector and self.folder.checkpoints()):
            return
        with self._policies_lock:
            releases = {name: own.releases for name, own in self._collector.policies.items()}
            released = {name: own.save() for name, own in releases.items()}
            best = self.state.best
            if not (best and all(releases[name].vouches_for(best[name]) for name in best)):
                best = released
            self.state.policy_file(released).write(self.folder.policy)
            self.state.policy_file(best).write(self.folder.best)
