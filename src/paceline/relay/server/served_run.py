"""A run whose experience comes from remote agents."""

import shlex
from contextlib import ExitStack, closing, suppress

from paceline.acting.policy_file import PolicyFile, PolicyState
from paceline.algorithms import find_algorithm
from paceline.data.weights import Weights
from paceline.engines import check_device
from paceline.envs.task import Kind
from paceline.relay.server.intake.backlog import Backlog
from paceline.relay.server.intake.collector import Closed, RemoteCollector
from paceline.relay.server.intake.endpoint import PolicyEndpoint
from paceline.relay.server.intake.journal import Journal
from paceline.relay.server.intake.recording import Recording
from paceline.relay.server.intake.sequence_tracker import SequenceTracker
from paceline.relay.server.intake.served_policy import ServedPolicy
from paceline.relay.server.options import LOCAL_ONLY, ServeOptions
from paceline.relay.server.releases.decisions import Releases, Rewind
from paceline.relay.server.releases.folder import ReleaseFolder
from paceline.relay.server.served_log import ServedLog
from paceline.relay.server.settings import Settings
from paceline.relay.server.transport.grpc_port import Access, Listener
from paceline.relay.server.transport.metrics_port import MetricsPage
from paceline.relay.server.transport.service import Service
from paceline.relay.throttle import Throttle
from paceline.runs.console import Console
from paceline.runs.folder import RunFolder, policy_folder
from paceline.training.loop import Callback, TrainingLoop
from paceline.training.run_log import open_console
from paceline.training.setup import resolve
from paceline.training.state import RunState


class ServedRun:
    """A run that is open to agents. Everything it opens is closed by `resources`."""

    def __init__(self, settings: Settings, access: Access, resources: ExitStack) -> None:
        """Resolve the options and take the ports. Nothing is written yet."""
        given, usual = settings.options, ServeOptions()
        check_device(given.device)
        algorithm = find_algorithm(given.algo)
        local_only = (*LOCAL_ONLY, "max_lag") if algorithm.replays else LOCAL_ONLY
        idle = [name for name in local_only if getattr(given, name) != getattr(usual, name)]
        given = given.model_copy(update={name: getattr(usual, name) for name in idle})
        kind = settings.task.kind if settings.task else Kind.SCALAR
        fresh = not (settings.folder and settings.folder.checkpoints())
        self.run = run = resolve(
            settings.policies,
            kind,
            algorithm,
            given,
            task=settings.task,
            fresh=fresh,
        )
        self._config = settings.config_file(run.options)
        self._notices = list(settings.notices)
        if idle:
            self._notices.append(f"A server has no use for {', '.join(idle)}.")
        self._endpoints = {
            name: PolicyEndpoint.of(spec, run.options, run.algorithm)
            for name, spec in run.specs.items()
        }
        self._services = resources.enter_context(ExitStack())  # closed after the ports
        limit = next(iter(self._endpoints.values())).fragment_config.max_message_bytes
        self.listener = resources.enter_context(closing(Listener(access, limit)))
        self.metrics = None
        if access.metrics_address:
            page = MetricsPage(access, access.metrics_address)
            self.metrics = resources.enter_context(closing(page))

    def open(self, folder: RunFolder) -> None:
        """Start or carry on, in a folder that is already claimed."""
        run, options, keep = self.run, self.run.options, self._services.enter_context
        console = open_console(folder, self._config, options)
        console.say(f"Serving at {self.listener.address} with {run.method}")
        if self.metrics:
            console.say(f"Metrics at {self.metrics.address}")
        for notice in self._notices:
            console.warn(notice)
        learners = keep(run.open_learners())
        sequences, backlog = SequenceTracker(), Backlog()
        # In this order, a checkpoint has the sequence number of each upload before its mark.
        self._state = state = RunState(run, learners, 1, {"backlog": backlog, "ledger": sequences})
        had_canary = folder.read_config().values.get("canary", 1) != 1
        again = f"serve it again, as before, with --out {shlex.quote(str(folder.path))}"
        self._log = ServedLog(state, folder, self._config, console, again)
        restored = {name: own.version for name, own in state.requests[-1].items()}

        self._policies = {
            name: self._open_policy(name, folder, console, had_canary) for name in run.specs
        }
        self._services.callback(self._save_releases)
        self._journal = keep(closing(Journal(folder.root / "journal")))
        recording = None
        if options.record:
            recording = Recording(folder.episodes, run.specs, options.max_record_mb)
        left, warn = options.steps - state.counters.steps, Throttle(console.warn)
        self.collector = RemoteCollector(
            self._policies, sequences, self._journal, left, recording, self._between_updates, warn
        )
        self._services.callback(self.collector.flush_recording)
        self._recover(backlog, restored)
        self.service = keep(closing(Service(self.collector, options.seed)))
        if self.metrics:
            self.metrics.start(self.service)
        self.listener.start(self.service)

    def train(self, callback: Callback | None) -> None:
        """Until the planned steps, the callback or the collector's `close` ends it."""
        try:
            with suppress(Closed):
                TrainingLoop(self._log, lambda: self.collector).run(callback)
                self.collector.request(self._state.requests[-1])
                self.collector.finished = True
        except BaseException:
            self.listener.report_stopped()
            raise
        finally:
            self.collector.close()

    def _recover(self, backlog: Backlog, restored: dict[str, int]) -> None:
        """Bring the learners, which are at the `restored` versions, and the queues up to date."""
        rewinds = {name: own.releases.rewind_learner() for name, own in self._policies.items()}
        self._publish()
        skipped = {
            name: own.version - restored[name] for name, own in self.collector.queues.items()
        }
        self.collector.recover(backlog, skipped)
        self._forget_withdrawn(rewinds)
        self._log.follow(self.collector, backlog)
        if any(skipped.values()):
            self._log.save()
        if waiting := sum(queue.steps for queue in self.collector.queues.values()):
            self._log.console.say(f"{waiting:,} steps from before the restart are queued again")

    def _open_policy(
        self, name: str, folder: RunFolder, console: Console, had_canary: bool
    ) -> ServedPolicy:
        state, spec = self._state, self.run.specs[name]

        def policy_file(weights: Weights) -> PolicyFile:
            policy = PolicyState(spec, weights, name in state.masked)
            return PolicyFile({name: policy}, self.run.options.max_episode_steps)

        def announce(message: str) -> None:
            self._log.note_release()
            console.say(f"{name}: {message}" if len(state.learners) > 1 else message)

        path = policy_folder(folder.releases, name)
        options, files = self.run.options, ReleaseFolder(path, spec, policy_file)
        releases = Releases(
            state.learners[name],
            files,
            options,
            announce,
            from_scratch=options.init_from is None,
            had_canary=had_canary,
        )
        return ServedPolicy(name, self._endpoints[name], releases)

    def _between_updates(self) -> None:
        options, log = self.run.options, self._log
        rewinds = {name: own.releases.rewind_learner() for name, own in self._policies.items()}
        if any(rewinds.values()):
            self._forget_withdrawn(rewinds)
            self._publish()
        log.save_if_due()
        # A checkpoint that agrees with the releases keeps a restart from learning steps twice.
        decided = log.release_changed or any(rewinds.values())
        # Where every update is released, a kill takes agents back to the latest checkpoint. Early
        # in a run that would be a random policy, so it is never more than half of the run behind.
        young = options.canary == 1 and self._state.counters.updates > 2 * log.saved_updates
        if decided or young or self._journal.needs_checkpoint(max(options.checkpoint_every, 1.0)):
            log.save()
        if options.canary < 1:  # a trial may have begun, which uses up some of the error budget
            self._save_releases()
        if options.max_log_mb:
            log.trim(options.max_log_mb * 2**20)
        self.collector.flush_recording()

    def _publish(self) -> None:
        self._state.requests.append(self._state.weights())
        self.collector.request(self._state.requests[-1])

    def _forget_withdrawn(self, rewinds: dict[str, Rewind | None]) -> None:
        """What was gathered since the release that a rollback returns to may be the fault."""
        state = self._state
        for name, rewind in rewinds.items():
            if rewind is Rewind.ROLLBACK:
                self.collector.roll_back(name)
                withdrawn = self._policies[name].releases.history.withdrawn
                if state.best and state.best[name].version in withdrawn:
                    state.best = state.best_test_score = None
                    state.episode_stats.clear()

    def _save_releases(self) -> None:
        for policy in self._policies.values():
            policy.releases.save()
