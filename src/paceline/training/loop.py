"""The only training loop: publish weights, collect, update, report."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, nullcontext
from functools import cached_property
from itertools import chain
from math import nan
from typing import Any, cast

import numpy as np

from paceline.acting.policy import Policy
from paceline.algorithms.base import UpdateLostError
from paceline.collectors.base import Collector, EnvCollector
from paceline.data.checks import DataChecks
from paceline.data.experience import Experience
from paceline.data.values import encode
from paceline.data.weights import Weights
from paceline.distributed.learner_pool import LearnerPool
from paceline.envs.calls import EnvCall
from paceline.errors import EnvError, FileError, OptionError, TrainingError
from paceline.evaluation.periodic import EVALUATION_COLUMNS, SCORE
from paceline.runs.progress import Row
from paceline.training.baseline import Baseline
from paceline.training.interrupts import Interrupts
from paceline.training.rehearsal import Rehearsal
from paceline.training.run import Run
from paceline.training.run_log import RunLog
from paceline.training.state import RunState
from paceline.training.steering import Turn

Callback = Callable[[Row], object]


def check_callback(callback: object) -> None:
    if callback is not None and not callable(callback):
        raise OptionError(f"callback must be a function of one row, not {callback!r}.")


class TrainingLoop:
    """The loop of every run, whether it is local, on a cluster, served or imitating.

    Whatever stops the loop between two updates, it leaves a checkpoint.
    """

    def __init__(
        self,
        state: RunState,
        log: RunLog,
        open_collector: Callable[[], Collector],
        rehearsal: Rehearsal,
        baseline: Baseline | None = None,
    ) -> None:
        self.state, self.log, self.console = state, log, log.console
        self.resources, self.closed = ExitStack(), False  # `close` closes the resources
        self.learner_pool: LearnerPool | None = None  # set if there are several learner processes
        self._run, self._options = state.run, state.run.options
        self._open_collector, self._baseline = open_collector, baseline
        self._rehearsal = rehearsal
        self._checks = {name: DataChecks(spec) for name, spec in state.run.specs.items()}
        self._next_rollout, self._calls_sent = state.counters.updates, len(state.calls_made())
        self._signals, self._workers = Interrupts(), ExitStack()
        self._started = self._mid_update = False
        self._turn: Turn | None = None  # set while the user's loop body may still be running
        # Indices in `steering.calls` of the calls made by a loop body that an error interrupted.
        steering = state.steering
        first = steering.cut_short.first_call if steering.cut_short else len(steering.calls)
        self._unfinished_calls = range(first, len(steering.calls))

    def start(self) -> None:
        """Start the clock, and take over the signals that stop a run."""
        if not self._started:
            self._started, self._ticked_at = True, time.perf_counter()
            self.resources.enter_context(self._signals)
            self.resources.enter_context(self._signals.allowed())

    def rows(self, *, hold_signals: bool) -> Iterator[Row]:
        """Train to the planned number of steps, and yield the row of each update.

        A periodic checkpoint is written only once the caller asks for the next row. With
        `hold_signals`, a first Ctrl-C or other signal is also held back until then.
        """
        self.start()
        steering = self.state.steering
        self._turn, steering.cut_short = steering.cut_short, None
        if self._turn:  # the user's loop body was interrupted on this row, so yield the row again
            self.log.latest_row = self._turn.row
            yield from self._hand_over(dict(self._turn.row), hold_signals)
        while self.state.counters.steps < self._options.steps:
            asked_at = time.perf_counter()
            with self.state.noting_failure(), self._signals.allowed():
                self._request(len(self.state.requests))
                experience = self._collector.receive()
            with self._signals.deferred():
                row = self._learn(experience, waited=time.perf_counter() - asked_at)
            if row is not None:
                yield from self._hand_over(row, hold_signals)

    def run(self, callback: Callback | None) -> None:
        """Train until the planned steps are done or `callback` returns False, then close."""
        self.state.steering.cut_short = None
        try:
            for row in self.rows(hold_signals=True):
                with self._signals.deferred():
                    # A callback cannot change the run, so actors and checkpoints need not wait.
                    self._turn = None
                    if self.state.counters.steps < self._options.steps:
                        self._request(len(self.state.requests))
                    self.log.save_if_due()
                    verdict = callback(row) if callback else None
                if verdict is False or verdict is np.False_:
                    break
        except BaseException as error:
            self.close(error)
            raise
        self.close(None)

    def result(self) -> Run:
        if self.closed:
            return Run(self.log.folder.path, self._options.model)
        return Run(self.log.folder.path, policy=Policy(self.state.policy_file()))

    def call_envs(self, name: str, arguments: object) -> list[Any]:
        """Call a method of every environment, after the rollouts that are already requested."""
        self.start()
        state = self.state
        self._undo_unfinished_calls(name)
        with state.noting_failure():
            self._request(len(state.requests) - 1 if state.counters.updates else 0)
            call = EnvCall(self._next_rollout, name, arguments)
            answers = cast(EnvCollector, self._collector).call(call)
        if isinstance(answers, str):
            raise EnvError(
                f"call_envs({name!r}) failed, and a resume will not repeat it. {answers}"
            )
        # A call before the first rollout only sets the task up: there are no old steps to drop.
        if call.rollout and state.steering.changes_task(call, answers):
            state.curriculum.due.add(call.rollout)
        state.steering.calls.insert(self._calls_sent, call)
        self._calls_sent += 1
        return [answer.value for answer in answers]

    def save(self) -> None:
        """Write a checkpoint, unless an interrupted update has left the state half changed."""
        if not (self.closed or self._mid_update):
            with self._signals.deferred():
                self.log.save()

    def close(self, error: BaseException | None) -> None:
        """Save, end the workers, and report. `error` is what stopped the run, if anything did."""
        if self.closed:
            return
        if self._turn and (error or self._signals.has_interrupted):
            self.state.steering.cut_short = self._turn
        with self.resources, self._signals.deferred():
            try:
                with self._workers:
                    if not isinstance(error, FileError):
                        self.save()
            except BaseException as failure:
                error = failure
                raise
            finally:
                self.closed = True
                self.console.finish()  # after saving: the console may be a pipe that has closed
                if isinstance(error, TrainingError):
                    self.console.record(str(error))
                if error:
                    self.console.warn(self.log.how_to_resume())
                else:
                    self.console.say(self.log.summary())
            if self._baseline and not error:
                with self._signals.allowed():  # the run is saved, so Ctrl-C need not wait
                    self._baseline.compare_policy(self.log)

    @cached_property
    def _collector(self) -> Collector:
        return self._workers.enter_context(closing(self._open_collector()))

    def _hand_over(self, row: Row, hold_signals: bool) -> Iterator[Row]:
        if not hold_signals:
            self._signals.raise_if_received()  # a signal may have come during the update
        with self._signals.deferred() if hold_signals else nullcontext():
            yield row
            self._turn, self._unfinished_calls = None, range(0)
        with self._signals.deferred():
            self.log.save_if_due()

    def _undo_unfinished_calls(self, name: str) -> None:
        """After a resume, the user's interrupted loop body runs again. Once it repeats its first
        `call_envs`, forget the calls of the interrupted attempt, so that none is made twice."""
        calls, unfinished = self.state.steering.calls, self._unfinished_calls
        if self._turn and unfinished and calls[unfinished.start].name == name:
            del calls[unfinished.start : unfinished.stop]
            self._turn = self._turn._replace(first_call=len(calls))
            self._unfinished_calls = range(0)
            # Any open environments have already received those calls, so they are made anew.
            self._workers.close()
            vars(self).pop("_collector", None)
            self._next_rollout = self.state.counters.updates
            self._calls_sent = len(self.state.calls_made())

    def _request(self, wanted: int) -> None:
        """Ask the collector for rollouts until `wanted` requests are open.

        After a resume, each stored `call_envs` is repeated before the rollout it first preceded.
        """
        state, collector = self.state, self._collector
        while True:
            for call in state.steering.calls[self._calls_sent :]:
                if call.rollout > self._next_rollout:
                    break
                answers = cast(EnvCollector, collector).call(call)
                if isinstance(answers, str):
                    raise EnvError(f"Repeating call_envs({call.name!r}) failed. {answers}")
                self._calls_sent += 1
            open_requests = self._next_rollout - state.counters.updates
            if open_requests >= wanted:
                return
            collector.request(state.request(open_requests))
            self._next_rollout += 1

    def _learn(self, experience: Experience, waited: float) -> Row | None:
        """Make one update and log its row. Returns None if a learner process died during it."""
        state, evaluator = self.state, self._run.evaluator
        for name, batch in experience.batches.items():
            experience.notices.extend(self._checks[name].notices(batch))
        for notice in experience.notices:
            self.console.warn(notice)
        if self._options.init_from is not None and not state.counters.updates:
            self._evaluate(state.requests[0])  # the starting policy competes for the best too
        self._rehearsal.follow_update()
        self._mid_update = True
        try:
            metrics = self._update(experience, waited)
        except UpdateLostError:
            self._mid_update = False
            return None
        self._mid_update = False
        if not self._options.remote:  # a server's steps are its users' data
            self.log.sample.add(experience.batches)
        try:
            steps = state.counters.steps
            if evaluator and not evaluator.is_due(steps - experience.steps, steps):
                metrics |= dict.fromkeys(EVALUATION_COLUMNS, nan)
            else:
                metrics |= self._evaluate(state.requests[-1])
        finally:  # the update has been made, so it gets its row even if evaluation fails
            row = self.log.add_row(metrics | self._progress_columns(experience))
            self._turn = Turn(dict(row), len(state.steering.calls))
        if self._run.judge_returns:
            for notice in state.health.notices(row, experience.batches):
                self.console.warn(notice)
        self._run.algorithm.after_update(dict(row))
        if state.counters.updates == 1:  # fail early if the algorithm's state cannot be saved
            encode(self._run.algorithm.save_state(), "What save_state() returns")
        if self.learner_pool:
            self.learner_pool.after_update(row)
        return row

    def _update(self, experience: Experience, waited: float) -> Row:
        state, counters, began = self.state, self.state.counters, time.perf_counter()
        progress, batches = counters.steps / self._options.steps, experience.batches
        state.follow_curriculum()
        changes = state.changes()
        if self.learner_pool:
            metrics = self.learner_pool.update(experience, progress, changes)
        else:
            metrics = {n: state.learners[n].update(batches[n], progress, changes) for n in batches}
        learned = [(len(batch) or 1, metrics[name]) for name, batch in batches.items()]
        current = experience.current or batches
        scores, is_best = state.episode_stats.record(current, by_policy=len(state.learners) > 1)
        infos = chain.from_iterable(experience.infos.values())
        scores |= state.info_stats.record(infos, scores["Episodes"] > 0, self.console.warn)
        if is_best and state.rank_by_returns:
            state.best = state.requests[0]
        state.requests.append(state.weights())
        if state.pool:
            scores |= state.pool.record(experience.games, state.requests[-1])
        state.masked |= experience.masked
        state.actors = experience.state

        counters.updates += 1
        counters.failures = counters.reseeds = 0
        counters.steps += experience.steps
        counters.environment += experience.env_seconds
        counters.acting += experience.acting_seconds
        counters.learning += time.perf_counter() - began
        if self._options.actors or self._options.remote:  # otherwise this process was acting
            counters.waiting += waited
        return _weighted_means(learned) | scores | experience.metrics

    def _evaluate(self, weights: dict[str, Weights]) -> Row:
        """Score `weights` if the run has `eval_every`, and keep them if they are the best yet."""
        if not self._run.evaluator:
            return {}
        state = self.state
        metrics = self._run.evaluator.measure(state.policy_file(weights))
        if state.best_test_score is None or metrics[SCORE] >= state.best_test_score:
            state.best, state.best_test_score = weights, metrics[SCORE]
        return metrics

    def _progress_columns(self, experience: Experience) -> Row:
        counters, now = self.state.counters, time.perf_counter()
        seconds, self._ticked_at = now - self._ticked_at, now
        counters.elapsed += seconds
        return {
            "Epoch": counters.updates,
            "TotalEnvInteracts": counters.steps,
            "Dropped": experience.dropped,
            "StepsPerSec": experience.steps / seconds,
            "Time": counters.elapsed,
        }


def _weighted_means(learned: list[tuple[int, Row]]) -> Row:
    """Average each metric over the policies that report it, weighted by their batches' steps."""
    means = {}
    for name in dict.fromkeys(name for _, metrics in learned for name in metrics):
        pairs = [(count, metrics[name]) for count, metrics in learned if name in metrics]
        means[name] = sum(n * value for n, value in pairs) / sum(n for n, _ in pairs)
    return means
