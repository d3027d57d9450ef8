"""What a step of SAC costs as its replay buffer grows, checkpoints included."""

from functools import partial

import paceline

from benchmarks.common import flags
from benchmarks.common.rounds import in_rounds
from benchmarks.common.stopwatch import Stopwatch
from benchmarks.common.tables import print_rates

FLAGS = [flags.ROUNDS, flags.seconds(3)]
SIZES = (100_000, 1_000_000)


def fill(size: int) -> None:
    """A run that has filled its buffer, and is about to learn."""
    options = {"buffer_size": size, "learning_starts": size, "steps": 10**10, "quiet": True}
    paceline.train(
        "paceline/Pendulum-v1",
        algo="sac",
        out=f"run-{size}",
        checkpoint_every=1,
        callback=lambda row: row["TotalEnvInteracts"] < size,
        **options,
    )


def rate(size: int, seconds: float) -> float:
    stopwatch = Stopwatch(seconds)
    paceline.resume(
        f"run-{size}", quiet=True, callback=lambda row: stopwatch.lap(row["TotalEnvInteracts"])
    )
    return stopwatch.steps_per_second()


def main(rounds: int, seconds: float) -> None:
    for size in SIZES:
        fill(size)
    print_rates(in_rounds({f"{n:,} steps held": partial(rate, n, seconds) for n in SIZES}, rounds))
