"""Setting up a run whose experience comes from remote agents, and writing its run folder."""

import threading
from contextlib import ExitStack, closing, suppress
from itertools import takewhile
from pathlib import Path

from paceline.data.storage import writing
from paceline.errors import FileError
from paceline.relay.server.intake.collector import Closed, RemoteCollector
from paceline.relay.server.intake.journal import (
    FILE_MODE,
    FOLDER_MODE,
    Backlog,
    Journal,
    SequenceTracker,
)
from paceline.relay.server.intake.ledger import Ledger
from paceline.relay.server.intake.recording import Recording
from paceline.relay.server.intake.served_policy import ServedPolicy
from paceline.relay.server.intake.settling import Settler
from paceline.relay.server.releases.control import Releases
from paceline.relay.server.releases.folder import ReleaseFolder
from paceline.relay.server.settings import Settings
from paceline.relay.server.transport.grpc_port import GrpcPort
from paceline.relay.server.transport.http.apps import HttpPorts
from paceline.relay.server.transport.service import Service
from paceline.relay.throttle import Throttle
from paceline.runs.config_file import ConfigFile
from paceline.runs.console import Console
from paceline.runs.folder import RunFolder, policy_folder
from paceline.runtime.files import delete_file
from paceline.runtime.paths import shell_word
from paceline.training.loop import Callback
from paceline.training.opening import open_run
from paceline.training.run_log import RunLog
from paceline.training.state import RunState


class ServedRun:
    """A run that is open to agents. Everything that it opens is closed by `resources`."""

    def __init__(self, settings: Settings, base: Path, resources: ExitStack) -> None:
        """Start or carry on the run, and begin to answer calls. A new folder is made in `base`."""
        self.run, notices = settings.resolve()
        run, options, access = self.run, self.run.options, settings.access
        config = settings.config_file(run)
        self.policies = {
            name: ServedPolicy(name, spec, options, run.algorithm)
            for name, spec in run.specs.items()
        }
        services = resources.enter_context(ExitStack())  # closed after the ports
        # The ports are bound first, so that a port in use leaves no folder behind.
        self.port = resources.enter_context(closing(GrpcPort(access, options.max_message_bytes)))
        self.http_ports = HttpPorts(access, resources)
        self.folder = folder = settings.folder or RunFolder.create(options.out, "server", base)
        services.enter_context(closing(folder))
        if settings.folder:
            folder.claim()

        had_canary = folder.config.exists() and folder.read_config().values.get("canary", 1) != 1
        headline = f"Serving at {self.port.address} with {run.method}"
        headline += self.http_ports.headline
        backlog, sequences = Backlog(), SequenceTracker()
        self._loop = open_run(
            run,
            folder,
            config,
            services,
            lambda: self.collector,
            headline=headline,
            notices=notices,
            extras={"backlog": backlog, "ledger": sequences},
            make_log=ServedLog,
        )
        assert isinstance(self._loop.log, ServedLog)
        self._log, self._state = self._loop.log, self._loop.state
        restored = {name: weights.version for name, weights in self._state.requests[-1].items()}
        for name, policy in self.policies.items():
            policy.releases = self._open_releases(name, had_canary)
            services.callback(policy.releases.save_evidence, now=True)

        self._journal = services.enter_context(closing(Journal(folder.root / "journal")))
        recording = None
        if options.record:
            recording = Recording(folder.episodes, run.specs, options.max_record_mb)
        if options.default_reward is not None:
            for name, policy in self.policies.items():
                path = policy_folder(folder.root / "ledger", name) / "decisions.sqlite"
                policy.ledger = Ledger(path, name, policy.spec, policy.terms, recording)
                services.callback(policy.ledger.file.close)
        left, warn = options.steps - self._state.counters.steps, self._log.warn
        self.collector = RemoteCollector(
            self.policies, sequences, self._journal, recording, left, self._between_updates, warn
        )
        services.callback(self.collector.flush_recording)
        self._recover(backlog, restored)
        self.service = services.enter_context(closing(Service(self.collector, options.seed)))
        self.http_ports.start(self.service, self.port.refusals)
        self.port.start(self.service)
        # Last, since no wait for a reward may run out before the ports answer.
        for policy in self.policies.values():
            if policy.ledger:
                services.callback(Settler(policy, policy.ledger, self.collector, recording).close)

    def train(self, callback: Callback | None) -> None:
        """Train until the run has all its steps, or the callback or `collector.close` stops it."""
        try:
            with suppress(Closed):
                self._loop.run(callback)
                self.collector.request(self._state.requests[-1])
                self.collector.finished = True
        except BaseException:
            self.port.report_stopped()
            raise
        finally:
            self.collector.close()

    def _open_releases(self, name: str, had_canary: bool) -> Releases:
        state, log = self._state, self._log
        prefix = f"{name}: " if len(self.policies) > 1 else ""

        def announce(message: str) -> None:
            log.note_release()
            log.console.say(prefix + message)

        path, spec = policy_folder(log.folder.releases, name), self.run.specs[name]
        for earlier in takewhile(lambda other: other != name, self.policies):
            if path.exists() and path.samefile(policy_folder(log.folder.releases, earlier)):
                raise FileError(
                    f"The policies {earlier!r} and {name!r} would share {path}, as this file "
                    "system cannot tell their names apart. Rename one, and use a new folder."
                )
        folder = ReleaseFolder(path, spec, lambda weights: state.policy_file({name: weights}))
        return Releases(
            *(state.learners[name], folder, self.run.options, announce),
            lambda message: log.console.warn(prefix + message),
            had_canary=had_canary,
            one_step=self.run.algorithm.one_step,
        )

    def _recover(self, backlog: Backlog, restored: dict[str, int]) -> None:
        """Bring the learners and the queues from the checkpoint up to the moment when the server
        stopped. `restored` has each learner's version in the checkpoint."""
        rolled_back = [name for name, p in self.policies.items() if p.releases.rewind_learner()]
        self._publish()
        skipped = {name: p.queue.version - restored[name] for name, p in self.policies.items()}
        self.collector.recover(backlog, skipped)
        self._forget_withdrawn(rolled_back)
        self._log.attach(self.collector, backlog)
        if any(skipped.values()):
            self._log.save()
        if waiting := sum(policy.queue.steps for policy in self.policies.values()):
            self._log.console.say(f"{waiting:,} steps from before the restart are queued again")

    def _between_updates(self) -> None:
        options, log = self.run.options, self._log
        rolled_back = [name for name, p in self.policies.items() if p.releases.rewind_learner()]
        if rolled_back:
            self._forget_withdrawn(rolled_back)
            self._publish()
        log.save_if_due()
        # Checkpoint after a promotion or rollback, or a restart would learn some steps twice.
        decided = log.release_changed or rolled_back
        # With `canary` at 1, a crash sets agents back to the latest checkpoint. Early in a run that
        # is a random policy, so checkpoint whenever the number of updates has doubled.
        at_once = any(policy.releases.canary == 1 for policy in self.policies.values())
        doubled = at_once and self._state.counters.updates > 2 * log.saved_updates
        due = self.collector.needs_checkpoint(max(options.checkpoint_every, 1.0))
        if decided or doubled or due:
            log.save()
        for policy in self.policies.values():
            policy.releases.save_evidence()
        if options.max_log_mb:
            log.trim(options.max_log_mb * 2**20)
        self.collector.flush_recording()

    def _publish(self) -> None:
        self._state.requests.append(self._state.weights())
        self.collector.request(self._state.requests[-1])

    def _forget_withdrawn(self, rolled_back: list[str]) -> None:
        """Drop these policies' queued steps, which may be what made the rollback necessary. Also
        forget the best weights so far, if the rollback withdrew them."""
        state = self._state
        for name in rolled_back:
            self.collector.roll_back(name)
            withdrawn = self.policies[name].releases.history.withdrawn
            if state.best and state.best[name].version in withdrawn:
                state.best = state.best_test_score = None
                state.episode_stats.clear()


class ServedLog(RunLog):
    """A server's RunLog. Its policy files hold only released weights. Its checkpoints also hold
    the queued steps, so only their owner may read them."""

    def __init__(
        self, state: RunState, folder: RunFolder, config: ConfigFile, console: Console
    ) -> None:
        self.release_changed = False  # whether a release has changed since the latest checkpoint
        self._collector: RemoteCollector | None = None
        self._policies_lock, self.warn = threading.Lock(), Throttle(console.warn)
        self._private = [folder.root / "checkpoints"]
        if state.run.algorithm.replays:
            self._private.append(folder.root / "replay")
        for path in self._private:
            with writing(path):
                path.mkdir(FOLDER_MODE, exist_ok=True)
        self._keep_private([*self._private, folder.episodes])
        super().__init__(state, folder, config, console)
        out = shell_word(folder.path)
        self.resume_command = f"serve it again, as before, with --out {out}"
        self.saved_updates = state.counters.updates

    def attach(self, collector: RemoteCollector, backlog: Backlog) -> None:
        """From now on, save the collector's queues in checkpoints, and write its releases."""
        self._collector, self._backlog = collector, backlog
        self._write_policies()

    def save(self) -> None:
        self.release_changed = False
        if self._collector:
            self._collector.request(self.state.requests[-1])  # pass on the latest update's weights
            with self._collector.checkpointing(self._backlog):
                super().save()
        else:  # the run is still opening
            super().save()
        self.saved_updates = self.state.counters.updates
        self._keep_private(self._private)

    def note_release(self) -> None:
        """Rewrite the policy files after a promotion or a rollback. Any thread may call this."""
        self.release_changed = True
        try:
            self._write_policies()
        except FileError as error:
            self.warn("copy", f"The release has changed, but a copy of it is out of date. {error}")

    def _write_policies(self) -> None:
        # A folder with a policy and no checkpoint would count as damaged.
        if not (self._collector and self.folder.checkpoints()):
            return
        with self._policies_lock:
            policies, best = self._collector.policies, self.state.best
            saved = {name: policy.releases.save() for name, policy in policies.items()}
            released = {name: weights for name, weights in saved.items() if weights}
            if len(released) < len(saved):  # a rule is the release, and no file can stand for it
                with writing(self.folder.policy):
                    delete_file(self.folder.policy)
                    delete_file(self.folder.best)
                return
            if not (best and all(policies[n].releases.was_released(best[n]) for n in best)):
                best = released
            self.state.policy_file(released).write(self.folder.policy)
            self.state.policy_file(best).write(self.folder.best)

    def _keep_private(self, folders: list[Path]) -> None:
        for folder in folders:
            try:
                for path in (folder, *folder.rglob("*")):
                    with suppress(FileNotFoundError):
                        path.chmod(FOLDER_MODE if path.is_dir() else FILE_MODE)
            except OSError as error:
                self.warn(
                    folder.name,
                    f"{folder} holds what agents have sent, and other users may be able to read "
                    f"it, as its permissions cannot be set: {error.strerror or error}.",
                )
