"""One measurement of one contender on one workload, in a fresh process."""

import contextlib
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

import machine
from contenders import CONTENDERS
from workloads import WORKLOADS

GRACE_SECONDS = 300  # For start-up, compilation and slow updates; any longer is a hang.
CPU_ONLY = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}


class TrialError(Exception):
    """A contender crashed or hung."""


@dataclass(frozen=True)
class Measurement:
    steps_per_second: float
    versions: str


def run_trial(python: Path, contender: str, workload: str, seconds: float) -> Measurement:
    with tempfile.TemporaryDirectory() as scratch:
        log, result = Path(scratch, "log.txt"), Path(scratch, "result.json")
        command = [python, Path(__file__).resolve(), contender, workload, str(seconds), result]
        failure = run_to_end(command, log, timeout=seconds + GRACE_SECONDS)
        if failure:
            raise TrialError(f"{failure}\n{log.read_text(errors='replace')}")
        return Measurement(**json.loads(result.read_text()))


def run_to_end(command: list[Path | str], log: Path, timeout: float) -> str | None:
    """Runs `command` in the folder of its log, and returns how it failed, if it did."""
    with log.open("w") as output:
        process = subprocess.Popen(
            command,
            stdout=output,
            stderr=subprocess.STDOUT,
            cwd=log.parent,
            # What a peer leaves in the temporary folder then goes with the log.
            env=os.environ | CPU_ONLY | {"TMPDIR": str(log.parent)},
            start_new_session=True,
        )
    try:
        return f"exit status {process.returncode}" if process.wait(timeout) else None
    except subprocess.TimeoutExpired:
        return f"no result after {timeout:.0f} s"
    finally:
        # A worker that outlived its trial would slow the next contender.
        if hasattr(os, "killpg"):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.wait()


def measure_here(name: str, workload: str, seconds: str, result: str) -> None:
    contender = CONTENDERS[name]
    module = importlib.import_module(f"contenders.{contender.module}")
    rate = module.measure(WORKLOADS[workload], float(seconds), **contender.options)
    Path(result).write_text(json.dumps(asdict(Measurement(rate, machine.library_versions()))))


if __name__ == "__main__":
    measure_here(*sys.argv[1:])
