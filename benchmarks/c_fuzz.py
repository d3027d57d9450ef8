"""Fuzzes the loader of paceline.h with libFuzzer, under ASan and UBSan. It needs clang."""

import subprocess
from pathlib import Path

from paceline.acting.c.packing import pack

from benchmarks import BenchmarkError
from benchmarks.common import flags
from benchmarks.common.c_policies import KINDS, RUNTIME, SOURCES, build, random_policy

FLAGS = [flags.seconds(120)]


def main(seconds: float) -> None:
    Path("corpus").mkdir()
    for number, kind in enumerate(KINDS.values()):
        # With tiny layers, most mutations fall on the tables and not on the weights.
        state = random_policy(kind._replace(options=kind.options | {"hidden": (2, 2)}))
        Path("corpus", str(number)).write_bytes(pack(state.spec, state.weights).to_bytes())
    checks = "-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all"
    build("clang", "-g", "-O1", *checks, "-I", RUNTIME, SOURCES / "fuzz.c", "-o", "fuzz", "-lm")
    command = ["./fuzz", "corpus", f"-max_total_time={seconds:.0f}", "-timeout=10"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        inputs = [path.read_bytes().hex() for path in Path().glob("*-*")]
        raise BenchmarkError("\n".join([done.stderr[-6000:], "The input, in hex:", *inputs]))
    print("No fault.", *done.stderr.splitlines()[-2:], sep="\n")
