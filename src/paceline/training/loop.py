"""The only training loop: publish weights, collect, update, report."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import cached_property
from math import nan
from typing import Any, cast

import numpy as np

from paceline.acting.policy import Policy
from paceline.algorithms.base import UpdateLostError
from paceline.algorithms.imitation import IMITATION
from paceline.collectors.base import Collector, EnvCollector
from paceline.data.checks import DataChecks
from paceline.data.experience import Experience
from paceline.data.values import encode
from paceline.data.weights import Weights
from paceline.envs.calls import EnvCall
from paceline.errors import EnvError, FileError, OptionError, TrainingError
from paceline.evaluation.periodic import EVALUATION_COLUMNS, SCORE
from paceline.runs.progress import Row
from paceline.training.interrupts import Interrupts
from paceline.training.options import Options
from paceline.training.run_log import RunLog
from paceline.training.steering import Turn

Callback = Callable[[Row], object]


def check_callback(callback: object) -> None:
    if callback is not None and not callable(callback):
        raise OptionError(f"callback must be a function of one row, not {callback!r}.")


class TrainingLoop:
    """The loop of every run: local, clustered, served or imitating.

    However it stops between updates, it leaves a checkpoint.
    """

    def __init__(
        self,
        log: RunLog,
        open_collector: Callable[[], Collector],
        *,
        rank_by_returns: bool = True,
        after_update: Callable[[Row], None] | None = None,
    ) -> None:
        """Without evaluation, the best policy has the best training returns, or is the latest."""
        self.log, self.resources, self.closed = log, ExitStack(), False
        self.state = log.state
        self._state, self._open_collector, self._after_update = (
            log.state,
            open_collector,
            after_update,
        )
        self._options: Options = log.state.run.options
        self._evaluator = log.state.run.evaluator
        self._rank_by_returns = rank_by_returns and not (self._evaluator or self._state.pool)
        self._checks = {name: DataChecks(spec) for name, spec in log.state.run.specs.items()}
        # The number of the next rollout to ask for, and how many calls the environments have had.
        self._requested, self._called = self._state.counters.updates, len(self._state.calls_made())
        self._signals, self._workers = Interrupts(), ExitStack()
        self._started = self._mid_update = False
        self._turn: Turn | None = (
            None  # the latest row's, until the user is known to be done with it
        )
        # The places of the calls that were made by a body which an error then cut short.
        steering = self._state.steering
        first = steering.cut_short.first_call if steering.cut_short else len(steering.calls)
        self._unfinished_calls = range(first, len(steering.calls))

    def start(self) -> None:
        if not self._started:
            self._started, self._ticked_at = True, time.perf_counter()
            self.resources.enter_context(self._signals)
            self.resources.enter_context(self._signals.allowed())

    def rows(self, *, hold_signals: bool) -> Iterator[Row]:
        """Train to the planned total. A checkpoint waits until its row has been used.

        With `hold_signals`, so does a first signal.
        """
        self.start()
        steering = self._state.steering
        self._turn, steering.cut_short = steering.cut_short, None
        if self._turn:
            self.log.reopen_row(self._turn.row)
            yield from self._hand_over(dict(self._turn.row), hold_signals)
        while self._state.counters.steps < self._options.steps:
            asked = time.perf_counter()
            with self._noting_failure(), self._signals.allowed():
                self._request(self._depth)
                experience = self._collector.receive()
            with self._signals.deferred():
                row = self._learn(experience, waited=time.perf_counter() - asked)
            if row is not None:
                yield from self._hand_over(row, hold_signals)

    def run(self, callback: Callback | None) -> None:
        """All of `rows`, then `close`. A callback cannot steer the run, so nothing waits for it."""
        self._state.steering.cut_short = None
        try:
            for row in self.rows(hold_signals=True):
                with self._signals.deferred():
                    self._turn = None
                    if self._state.counters.steps < self._options.steps:
                        self._request(self._depth)
                    self.log.save_if_due()
                    verdict = callback(row) if callback else None
                if verdict is False or verdict is np.False_:
                    break
        except BaseException as error:
            self.close(error)
            raise
        self.close(None)

    def call_envs(self, name: str, arguments: Any) -> list[Any]:
        """The call comes after the rollouts that a lag has already asked for."""
        self.start()
        state = self._state
        self._undo_unfinished_calls(name)
        with self._noting_failure():
            self._request(self._depth - 1 if state.counters.updates else 0)
            call = EnvCall(self._requested, name, arguments)
            answers = cast(EnvCollector, self._collector).call(call)
        if isinstance(answers, str):
            raise EnvError(
                f"call_envs({name!r}) failed, and a resume will not repeat it. {answers}"
            )
        # A call before the first rollout sets the task up, and leaves none behind.
        if call.rollout and state.steering.changes_task(call, answers):
            state.curriculum.due.add(call.rollout)
        state.steering.calls.insert(self._called, call)
        self._called += 1
        return [answer.value for answer in answers]

    def save(self) -> None:
        if not (self.closed or self._mid_update):
            with self._signals.deferred():
                self.log.save()

    def close(self, error: BaseException | None) -> None:
        """`error` is what stopped the run, if anything did."""
        if self.closed:
            return
        log, console = self.log, self.log.console
        if self._turn and (error or self._signals.has_cut_in):
            self._state.steering.cut_short = self._turn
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
                console.finish()  # after saving: the console may be a pipe that has closed
                if isinstance(error, TrainingError):
                    console.record(str(error))
                if error:
                    console.warn(log.how_to_resume())
                else:
                    console.say(log.summary())

    @property
    def _depth(self) -> int:
        return len(self._state.requests)

    @cached_property
    def _collector(self) -> Collector:
        return self._workers.enter_context(closing(self._open_collector()))

    def _hand_over(self, row: Row, hold_signals: bool) -> Iterator[Row]:
        if not hold_signals:
            self._signals.raise_if_received()  # one that came during the update
        with self._signals.deferred() if hold_signals else nullcontext():
            yield row
            self._turn, self._unfinished_calls = None, range(0)
        with self._signals.deferred():
            self.log.save_if_due()

    def _undo_unfinished_calls(self, name: str) -> None:
        """When a body that was cut short begins to make its calls again, none may count twice."""
        calls, places = self._state.steering.calls, self._unfinished_calls
        if self._turn and places and calls[places.start].name == name:
            del calls[places.start : places.stop]
            self._turn = self._turn._replace(first_call=len(calls))
            self._unfinished_calls = range(0)
            # Environments that are open have had those calls, so they are made anew.
            self._workers.close()
            vars(self).pop("_collector", None)
            self._requested = self._state.counters.updates
            self._called = len(self._state.calls_made())

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        """While the loop waits for environments, which may fail."""
        try:
            yield
        except Exception as error:
            self._state.note_failure(error)
            raise

    def _request(self, depth: int) -> None:
        """Have this many requests open. A resumed run's calls come between them as they did."""
        state, calls, collector = self._state, self._state.steering.calls, self._collector
        while True:
            while self._called < len(calls) and calls[self._called].rollout <= self._requested:
                if isinstance(
                    fault := cast(EnvCollector, collector).call(calls[self._called]), str
                ):
                    raise EnvError(
                        f"Repeating call_envs({calls[self._called].name!r}) failed. {fault}"
                    )
                self._called += 1
            if (open_requests := self._requested - state.counters.updates) >= depth:
                return
            collector.request(state.request(open_requests))
            self._requested += 1

    def _learn(self, experience: Experience, waited: float) -> Row | None:
        """One update and its row, unless it was lost."""
        state, console = self._state, self.log.console
        for name, batch in experience.batches.items():
            experience.notices.extend(self._checks[name].notices(batch))
        for notice in experience.notices:
            console.warn(notice)
        if self._options.init_from is not None and not state.counters.updates:
            self._test(state.requests[0])  # a trained policy stays the best until it is beaten
        self._mid_update = True
        try:
            metrics = self._update(experience, waited)
        except UpdateLostError:
            self._mid_update = False
            return None
        self._mid_update = False
        try:
            metrics |= self._evaluate(experience.steps)
        finally:  # the update has been made, so it gets its row
            row = self.log.add_row(metrics | self._count(experience))
            self._turn = Turn(dict(row), len(state.steering.calls))
        if self._options.algo != IMITATION:
            for notice in state.health.notices(row, experience.batches):
                console.warn(notice)
        state.run.algorithm.after_update(dict(row))
        if state.counters.updates == 1:  # sooner than at a checkpoint, when much more is lost
            encode(state.run.algorithm.save_state(), "What save_state() returns")
        if self._after_update:
            self._after_update(row)
        return row

    def _update(self, experience: Experience, waited: float) -> Row:
        state, counters, began = self._state, self._state.counters, time.perf_counter()
        progress, batches = counters.steps / self._options.steps, experience.batches
        state.follow_curriculum(self._rank_by_returns)
        learned = [
            (len(batch) or 1, state.learners[name].update(batch, progress, state.changes()))
            for name, batch in batches.items()
        ]
        current = experience.current or batches
        scores, is_best = state.episode_stats.record(current, by_policy=len(state.learners) > 1)
        infos = (info for own in experience.infos.values() for info in own)
        scores |= state.info_stats.record(infos, scores["Episodes"] > 0, self.log.console.warn)
        if is_best and self._rank_by_returns:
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
        options = self._options
        counters.waiting += waited if options.actors or options.remote else 0
        return _weighted_means(learned) | scores | experience.metrics

    def _evaluate(self, new_steps: int) -> Row:
        steps = self._state.counters.steps
        if self._evaluator and not self._evaluator.is_due(steps - new_steps, steps):
            return dict.fromkeys(EVALUATION_COLUMNS, nan)
        return self._test(self._state.requests[-1])

    def _test(self, weights: dict[str, Weights]) -> Row:
        """Play the evaluation's episodes, if the run has any, and keep the best weights."""
        if not self._evaluator:
            return {}
        state = self._state
        metrics = self._evaluator.measure(Policy(state.policy_file(weights)))
        if state.best_test_score is None or metrics[SCORE] >= state.best_test_score:
            state.best, state.best_test_score = weights, metrics[SCORE]
        return metrics

    def _count(self, experience: Experience) -> Row:
        counters, now = self._state.counters, time.perf_counter()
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
    """Each metric over the policies that have it, weighted by their steps."""
    means = {}
    for name in dict.fromkeys(name for _, metrics in learned for name in metrics):
        pairs = [(count, metrics[name]) for count, metrics in learned if name in metrics]
        means[name] = sum(n * value for n, value in pairs) / sum(n for n, _ in pairs)
    return means
