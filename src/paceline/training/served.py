"""Setting up a run whose experience comes from remote agents."""

import shlex
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from paceline.collectors.remote.collector import Closed, RemoteCollector
from paceline.collectors.remote.ledger import Ledger
from paceline.collectors.remote.listener import Access, Listener
from paceline.collectors.remote.metrics import MetricsPage
from paceline.collectors.remote.offer import Offer
from paceline.collectors.remote.options import LOCAL_ONLY, ServeOptions
from paceline.collectors.remote.recording import Recording
from paceline.collectors.remote.service import Service
from paceline.engines import check_device
from paceline.errors import OptionError
from paceline.learning.algorithms import Algorithm, find_algorithm
from paceline.runs.config_file import ConfigFile
from paceline.runs.console import Console
from paceline.runs.folder import RunFolder
from paceline.spaces.tree import Space
from paceline.training.choices import choose_engine, draw_blueprint
from paceline.training.defaults import with_task_defaults
from paceline.training.loop import Callback, Loop
from paceline.training.state import RunState


class Role(NamedTuple):
    """Whom one policy acts for."""

    agents: tuple[str, ...]
    spaces: tuple[Space, Space]


class ServedState(RunState):
    def __init__(self, run: "ServedRun") -> None:
        blueprints = {name: offer.blueprint for name, offer in run.offers.items()}
        super().__init__(blueprints, run.algorithm, run.options, depth=1)
        self.ledger = Ledger()

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"ledger": self.ledger.describe()}

    def restore(self, saved: dict[str, Any]) -> None:
        super().restore(saved)
        self.ledger.restore(dict(saved["ledger"]))


@dataclass(frozen=True)
class ServedRun:
    """A run with every option resolved and checked. Making one writes nothing."""

    offers: dict[str, Offer]
    options: ServeOptions
    algorithm: Algorithm
    engine_reason: str
    notices: list[str]

    @classmethod
    def resolve(cls, roles: Mapping[str, Role], given: ServeOptions) -> "ServedRun":
        check_device(given.device)
        algorithm = find_algorithm(given.algo)
        if algorithm.central_critic:
            raise OptionError(
                "A central critic, as in mappo, needs a global state, which remote agents do not "
                "send. Use algo ppo, with a named policy for each kind of agent."
            )
        usual = {name: field.default for name, field in ServeOptions.model_fields.items()}
        idle = [name for name in LOCAL_ONLY if getattr(given, name) != usual[name]]
        notices = [f"A server has no use for {', '.join(idle)}."] if idle else []
        options: Any = given.model_copy(update={name: usual[name] for name in idle})
        options = with_task_defaults(options, algorithm, [role.spaces for role in roles.values()])
        engine, reason = choose_engine(options, algorithm)
        options = options.model_copy(update={"engine": engine})
        kind = {"critic": algorithm.critic, "whole_episodes": algorithm.whole_episodes}
        offers = {
            name: Offer.of(draw_blueprint(*role, options), options, **kind)
            for name, role in roles.items()
        }
        return cls(offers, options, algorithm, reason, notices)


class Serving:
    """A run that is open to agents. Everything it opens is closed by `resources`."""

    def __init__(self, run: ServedRun, access: Access, resources: ExitStack) -> None:
        """Take the ports, and no more."""
        self._run = run
        self._services = resources.enter_context(ExitStack())  # closed after the ports
        limit = next(iter(run.offers.values())).terms.max_message_bytes
        self.listener = resources.enter_context(closing(Listener(access, limit)))
        self.metrics = None
        if access.metrics_address:
            page = MetricsPage(access, access.metrics_address)
            self.metrics = resources.enter_context(closing(page))

    def open(self, folder: RunFolder, config: ConfigFile, notices: list[str]) -> None:
        """Start or carry on, in a folder that is already claimed."""
        run, options, keep = self._run, self._run.options, self._services.enter_context
        if not folder.config.exists():
            config.write(folder.config)  # first of all, so that even now a kill leaves a run
        console = Console(folder.log, options.steps, quiet=options.quiet)
        algo = options.algo if isinstance(options.algo, str) else type(run.algorithm).__name__
        console.say(
            f"Serving at {self.listener.address} with {algo} on the {options.engine} engine "
            f"({run.engine_reason})"
        )
        if self.metrics:
            console.say(f"Metrics at {self.metrics.address}")
        for notice in (*notices, *run.notices):
            console.warn(notice)
        self._state = state = keep(closing(ServedState(run)))
        again = f"serve it again, as before, with --out {shlex.quote(str(folder.path))}"
        self._loop = Loop(state, folder, console, again)
        config.write(folder.config)  # what a restart changed, now that it has proved to fit

        recording = None
        if options.record:
            episodes = Recording(folder.path / "episodes", state.blueprints, console.warn)
            recording = keep(closing(episodes))
        left = options.steps - state.counters.steps
        self.collector = RemoteCollector(run.offers, state.ledger, left, recording)
        self.collector.request(state.weights())
        service = keep(closing(Service(self.collector, options.seed)))
        if self.metrics:
            self.metrics.start(service)
        self.listener.start(service)

    def train(self, callback: Callback | None) -> None:
        """Until the planned steps, the callback or the collector's `close` ends it."""
        try:
            with suppress(Closed):
                self._loop.run(lambda: self.collector, callback)
                self.collector.request(self._state.requests[-1])
                self.collector.finished = True
        except BaseException:
            self.listener.report_stopped()
            raise
