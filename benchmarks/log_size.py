"""Time and memory to read a log of one million rows, and of ten million.

Each measurement is a new process. Memory is its peak, less what it held before reading. The last
row is a file that could not fit in memory, which must be refused.
"""

import multiprocessing
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import duckdb
import paceline
import psutil

from benchmarks import BenchmarkError
from benchmarks.common import flags

FORMATS = ("csv", "parquet", "jsonl")
FLAGS = [
    flags.number("--rows", 1_000_000, "of the smaller log"),
    flags.some_of("--formats", FORMATS, ("csv", "parquet")),
    flags.ROUNDS,
]
SENSORS = ["temp", "jacket", "feed", "setpoint"]
# Fifty episodes of a hundred rows run at a time, so their rows are interleaved.
_ROWS = f"""
    SELECT i // 5000 * 50 + i % 50 AS episode, ['north', 'south', 'east'][1 + i % 3] AS line,
        {", ".join(f"round(100 * random(), 4) AS {name}" for name in (*SENSORS, "valve", "reward"))}
    FROM range(?) AS rows(i)
"""


def write(path: Path, rows: int) -> None:
    with duckdb.connect() as connection:
        connection.execute("SET enable_progress_bar = false")
        connection.execute(f"COPY ({_ROWS}) TO '{path}'", [rows])


def read(path: Path) -> tuple[float, float, float, int]:
    """Seconds, CPU seconds, megabytes, and the number of rows, which is 0 if they were refused."""
    held, started, cpu = psutil.Process().memory_info().rss, time.monotonic(), time.process_time()
    try:
        roles = {"observation": [*SENSORS, "line"], "action": "valve", "episode": "episode"}
        rows = len(paceline.read_log(path, **roles))
    except paceline.PacelineError as error:
        if "no room in memory" not in str(error):
            raise
        rows = 0
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return time.monotonic() - started, time.process_time() - cpu, (peak - held) / 1e6, rows


def in_a_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure(path: Path, rows: int, rounds: int) -> list[float]:
    results = [in_a_new_process(read, path) for _ in range(rounds)]
    if any(result[-1] != rows for result in results):
        raise BenchmarkError(f"{path} gave {results[0][-1]:,} rows, and not {rows:,}.")
    path.unlink()
    return [statistics.median(values) for values in zip(*results, strict=True)][:-1]


def main(rows: int, formats: list[str], rounds: int) -> None:
    def show(name: str, values: list[float]) -> None:
        print(f"| {name} | {' | '.join(f'{value:,.2f}' for value in values)} |", flush=True)

    print("| Log | Seconds | CPU seconds | MB |\n|---|--:|--:|--:|")
    for suffix in formats:
        path, figures = Path(f"log.{suffix}"), []
        for count in (rows, 10 * rows):
            in_a_new_process(write, path, count)
            figures.append(measure(path, count, rounds))
            show(f"{suffix}, {count:,} rows", figures[-1])
        show(f"{suffix}, ratio", [large / small for small, large in zip(*figures, strict=True)])
    path = Path("huge.csv")
    in_a_new_process(write, path, 100_000)
    with path.open("ab") as file:  # the rest is a hole, which takes no room on the disk
        file.truncate(2 * psutil.virtual_memory().total)
    show("csv of twice the memory, refused", measure(path, 0, rounds))
