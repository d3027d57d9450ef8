"""Training several seeds of one setting at the same time, each in a worker process."""

import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, chdir, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, TextIO, cast

from paceline.algorithms import find_algorithm
from paceline.collectors.process import ProcessWorker
from paceline.collectors.worker import POLL_SECONDS, WorkerFailedError, make_opener, stop_all
from paceline.runtime.machine import usable_cores, usable_memory
from paceline.training.interrupts import Interrupts
from paceline.training.local import LocalRun, start_run
from paceline.training.memory import memory_needs
from paceline.training.options import Options

Values = dict[str, Any]  # the environment and the options of one run

# `memory_needs` is a low estimate. To be safe, a run counts more, and its libraries on top.
_MEMORY_MARGIN, _BYTES_A_PROCESS = 1.5, 512 << 20


def count_workers(values: Values) -> int:
    """How many such runs the cores and the memory have room for. Raises if the run is faulty."""
    given = Options.parse({name: value for name, value in values.items() if name != "env"})
    with chdir(Path.cwd()), ExitStack() as resources:
        run = LocalRun(values["env"], given, resources)
    options, specs = run.options, run.actor_config.specs.values()
    # PyTorch may use every core or a GPU for one run, and its sums depend on its number of threads.
    if options.engine == "torch" or options.ray_address is not None:
        return 1
    cores = max(given.threads or 1, given.actors, given.learners)
    needs = memory_needs(specs, options, find_algorithm(options.algo))
    memory = _MEMORY_MARGIN * sum(needs.values()) + _BYTES_A_PROCESS * (1 + given.actors)
    return max(1, min(usable_cores() // cores, int(usable_memory() // memory)))


def train_side_by_side(runs: Mapping[int, Values], workers: int) -> dict[int, Path]:
    """Train the run of each seed, `workers` at a time. Returns the folders of those that finished.

    A seed that fails is reported, and the others go on. On Ctrl-C or another signal, every run
    writes its checkpoint. A second signal gives up on that.
    """
    waiting, folders, cores = deque(runs), dict[int, Path](), usable_cores()
    last_wave = list(runs)[-(len(runs) % workers or workers) :]
    opener = make_opener(lambda heartbeat: _SeedTrainer())
    busy: dict[ProcessWorker, int] = {}
    idle: list[ProcessWorker] = []
    with Interrupts() as interrupts, ExitStack() as cleanup:
        cleanup.callback(lambda: stop_all([*busy, *idle]))
        cleanup.callback(_wait_for_checkpoints, busy)
        while waiting or busy:
            while waiting and len(busy) < workers:
                worker = idle.pop() if idle else ProcessWorker(opener)
                busy[worker] = seed = waiting.popleft()
                share = max(1, cores // (len(last_wave) if seed in last_wave else workers))
                worker.submit("train", runs[seed], f"seed {seed}: ", share)
            for worker, seed in list(busy.items()):
                reply = worker.reply(POLL_SECONDS / 4 / workers)
                interrupts.raise_if_received()
                if isinstance(reply, Exception):
                    cause = "Its process " if isinstance(reply, WorkerFailedError) else ""
                    print(f"seed {seed} failed: {cause}{reply}", file=sys.stderr, flush=True)
                    stop_all([worker])
                    del busy[worker]
                elif reply is not None:
                    folders[busy.pop(worker)] = reply
                    idle.append(worker)
    return dict(sorted(folders.items()))


def _wait_for_checkpoints(busy: Mapping[ProcessWorker, int]) -> None:
    """Stop the runs, and wait for their processes to end. A large checkpoint may take long."""
    for worker in busy:
        worker.dismiss()
    for worker in busy:
        while not isinstance(worker.reply(POLL_SECONDS), WorkerFailedError):
            pass


class _SeedTrainer:
    """The object in a worker process, which trains one seed after another."""

    def train(self, values: Values, label: str, cores: int) -> Path:
        os.environ["LOKY_MAX_CPU_COUNT"] = str(cores)  # `usable_cores` heeds it, in actors too
        with (
            chdir(Path.cwd()),  # come back afterwards, if an environment changes directory
            redirect_stdout(cast(TextIO, _Labelled(sys.stdout, label))),
            redirect_stderr(cast(TextIO, _Labelled(sys.stderr, label))),
        ):
            loop = start_run(None, None, values)
            with _one_signal_only(loop.start):
                loop.run(None)
        return loop.log.folder.path

    def close(self) -> None:
        """Each run closes what it opens, so nothing is left."""


@contextmanager
def _one_signal_only(take_signals: Callable[[], None]) -> Iterator[None]:
    """Let a run take the signals, and hear of the first alone, as SIGTERM.

    One Ctrl-C reaches a worker twice: from the terminal, and from the process that started it. A
    run would take the second as an order to give up its checkpoint.
    """
    earlier = {number: signal.getsignal(number) for number in signal.valid_signals()}
    take_signals()
    taken = [number for number in earlier if signal.getsignal(number) != earlier[number]]
    handlers: list[Any] = [signal.getsignal(signal.SIGTERM)]

    def pass_on(_: int, frame: object) -> None:
        if handlers:
            handlers.pop()(signal.SIGTERM, frame)

    for number in taken:
        signal.signal(number, pass_on)
    try:
        yield
    finally:
        for number in taken if handlers else ():  # after a signal, the process only has to end
            signal.signal(number, earlier[number])


class _Labelled:
    """A stream that several processes share. It writes whole lines, each after a label."""

    def __init__(self, stream: TextIO, label: str) -> None:
        self._stream, self._label, self._unfinished = stream, label, ""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        *lines, self._unfinished = (self._unfinished + text).split("\n")
        self._stream.write("".join(f"{self._label}{line}\n" for line in lines))
        self._stream.flush()
        return len(text)

    def isatty(self) -> bool:
        return False  # the live bars of several runs would overwrite each other
