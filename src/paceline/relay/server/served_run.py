"""A run whose experience comes from remote agents."""

import shlex
from contextlib import ExitStack, closing, suppress

from paceline.acting.policy_file import PolicyFile, PolicyState
from paceline.algorithms import find_algorithm
from paceline.data.weights import Weights
from paceline.engines import check_device
from paceline.envs.task import Kind
from paceline.relay.server.collector import Closed, RemoteCollector
from paceline.relay.server.endpoint import PolicyEndpoint
from paceline.relay.server.listener import Access, Listener
from paceline.relay.server.metrics import MetricsPage
from paceline.relay.server.options import LOCAL_ONLY, ServeOptions
from paceline.relay.server.recording import Recording
from paceline.relay.server.release_folder import ReleaseFolder
from paceline.relay.server.releases import Releases
from paceline.relay.server.sequence_tracker import SequenceTracker
from paceline.relay.server.served_policy import ServedPolicy
from paceline.relay.server.service import Service
from paceline.relay.server.settings import Settings
from paceline.relay.server.step_count import StepCount
from paceline.relay.throttle import Throttle
from paceline.runs.console import Console
from paceline.runs.folder import RunFolder, policy_folder
from paceline.training.loop import Callback, TrainingLoop
from paceline.training.run_log import RunLog, open_console
from paceline.training.setup import resolve
from paceline.training.state import RunState


class ServedRun:
    """A run that is open to agents. Everything it opens is closed by `resources`."""

    def __init__(self, settings: Settings, access: Access, resources: ExitStack) -> None:
        """Resolve the options and take the ports. Nothing is written yet."""
        given, usual = settings.options, ServeOptions()
        check_device(given.device)
        algorithm = find_algorithm(given.algo)
        local_only = (*LOCAL_ONLY, *["max_lag"] * algorithm.replays)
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
        self._notices = settings.notices + [f"A server has no use for {', '.join(idle)}."] * bool(
            idle
        )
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
        sequences, count = SequenceTracker(), StepCount(folder.root / ".steps-taken", run.specs)
        self._state = state = RunState(run, learners, 1, {"ledger": sequences, "settled": count})
        again = f"serve it again, as before, with --out {shlex.quote(str(folder.path))}"
        self._log = RunLog(state, folder, self._config, console, again)

        self._recording = None
        if options.record:
            self._recording = Recording(folder.episodes, run.specs, options, console.warn)
            keep(closing(self._recording))
        left = options.steps - state.counters.steps
        self._policies = {name: self._open_policy(name, folder, console) for name in run.specs}
        self._services.callback(self._save_releases)
        warn = Throttle(console.warn)
        self.collector = RemoteCollector(
            self._policies, sequences, count, left, self._recording, self._between_updates, warn
        )
        if lost := sum(queue.dropped["restart"] for queue in self.collector.queues.values()):
            console.warn(
                f"The restart lost {lost:,} steps that were queued, or learned after the last "
                "checkpoint."
            )
        self.collector.request(state.weights())
        self._rewind_learners()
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
            if self._recording:
                self._recording.close()

    def _open_policy(self, name: str, folder: RunFolder, console: Console) -> ServedPolicy:
        state, spec = self._state, self.run.specs[name]

        def policy_file(weights: Weights) -> PolicyFile:
            policy = PolicyState(spec, weights, name in state.masked)
            return PolicyFile({name: policy}, self.run.options.max_episode_steps)

        def say(message: str) -> None:
            console.say(f"{name}: {message}" if len(state.learners) > 1 else message)

        path = policy_folder(folder.releases, name)
        options, files = self.run.options, ReleaseFolder(path, spec, policy_file)
        from_scratch = options.init_from is None
        releases = Releases(state.learners[name], files, options, say, from_scratch=from_scratch)
        return ServedPolicy(name, self._endpoints[name], releases)

    def _between_updates(self) -> None:
        options = self.run.options
        self._rewind_learners()
        self._log.save_if_due()
        self._save_releases(options.checkpoint_every)
        if options.max_log_mb:
            self._log.trim(options.max_log_mb * 2**20)
        if self._recording:
            self._recording.flush_if_due()

    def _rewind_learners(self) -> None:
        if sum(policy.releases.rewind_learner() for policy in self._policies.values()):
            self._state.requests.append(self._state.weights())
            self.collector.request(self._state.requests[-1])

    def _save_releases(self, every: float = 0.0) -> None:
        for policy in self._policies.values():
            policy.releases.save(every)
