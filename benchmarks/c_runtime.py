"""Exported C: agreement with Python, warnings, speed, and size on a Cortex-M4.

It needs gcc and clang, and for the Cortex-M4 arm-none-eabi-gcc with newlib, and qemu-system-arm.
"""

import itertools
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from statistics import median
from timeit import timeit

import numpy as np
from gymnasium.spaces import Box, Discrete
from scipy import stats

from benchmarks import BenchmarkError
from benchmarks.common import flags
from benchmarks.common.c_policies import (
    KINDS,
    SOURCES,
    STRICT,
    Exported,
    Kind,
    as_policy,
    build,
    compare,
    flatten,
    random_policy,
    situations,
)
from benchmarks.common.tables import print_table

NATIVE = ("-O3", "-march=native")
CORTEX = ("-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16")
# Each has two layers of 64, and the spaces of the Gymnasium task.
TASKS = {
    "CartPole, ppo": Kind(Box(-3, 3, (4,)), Discrete(2)),
    "LunarLander, dqn": Kind(Box(-3, 3, (8,)), Discrete(4), "EpsilonGreedy"),
    "HalfCheetah, sac": Kind(Box(-3, 3, (17,)), Box(-1, 1, (6,)), "SquashedGaussian"),
}
_folders = (Path(f"build-{number}") for number in itertools.count())


def agreement(observations: int) -> None:
    rows, failed = [], False
    for name, kind in KINDS.items():
        state = random_policy(kind)
        exported = Exported(state, next(_folders), ("gcc", "-std=c99", *NATIVE))
        differing, control, probability = compare(state, exported, observations)
        chances = sampling_test(state, exported, observations)
        least = min(chances) * len(chances)  # Bonferroni's correction, for this kind's tests
        rows.append(
            [name, str(differing), f"{control:.1e}", f"{probability:.1e}", f"{min(least, 1):.2g}"]
        )
        print(*rows[-1], file=sys.stderr, flush=True)
        failed |= bool(differing) or control > 1e-5 or least * len(KINDS) < 0.001
    header = ["Policy", "Choices that differ", "Control", "Probability", "Samples: p-value"]
    print_table(header, rows, f"Largest differences from Python, on {observations:,} observations")
    if failed:
        raise BenchmarkError("C does not agree with Python.")


def sampling_test(state, exported: Exported, count: int) -> list[float]:
    """A p-value for each number of the action, on one observation. Choices are tested against
    `policy.probabilities`, and controls against Python's samples, from another random stream."""
    spec, policy = state.spec, as_policy(state)
    observation, mask = next(  # the first masked one that leaves a choice to make
        (observation, mask)
        for observation, mask in situations(state, 40)[1::2]
        if mask is None or mask.sum() > len(spec.actions.branches)
    )
    flat, random = flatten(spec.observations.space, observation), np.array([1], np.uint64)
    ours, theirs = [], []
    count *= 1 if spec.actions.gaussians else 10  # choices need no slow samples from Python
    for number in range(count):
        exported.memory[:] = 0
        ours.append(exported.sample(flat, mask, random)[0])
        policy.reset(None if number else 2)
        if spec.actions.gaussians:
            theirs.append(flatten(spec.actions.space, policy.act(observation, mask, False)))
    policy.reset()
    branches = []
    if spec.actions.logits:
        chances = policy.probabilities(observation, mask).astype(float)
        branches = np.split(chances, spec.actions.branches.cumsum()[:-1])
    elements = [(part, low) for part in spec.actions.parts for low in part.mapping[2]]
    results = []
    for column, ((part, low), values) in enumerate(zip(elements, np.array(ours).T, strict=True)):
        if part.is_box:
            results.append(stats.ks_2samp(values, [action[column] for action in theirs]).pvalue)
            continue
        chances = branches.pop(0)
        seen, legal = np.bincount((values - low).astype(int), minlength=len(chances)), chances > 0
        if seen[~legal].any():
            raise BenchmarkError("C sampled an illegal action.")
        if legal.sum() > 1:
            expected = count * chances[legal] / chances.sum()
            results.append(stats.chisquare(seen[legal], expected).pvalue)
    return results


def warnings(_: int) -> None:
    compilers = {
        "gcc": ("-std=c99",),
        "clang": ("-std=c99",),
        "g++": ("-std=c++11", "-x", "c++"),
        "clang++": ("-std=c++17", "-x", "c++"),
    }
    names, levels = ("ppo, controls", "lstm", "candidates, bandit"), ("-O0", "-O2", "-O3")
    for name, (compiler, words), level in itertools.product(names, compilers.items(), levels):
        Exported(random_policy(KINDS[name]), next(_folders), (compiler, *words, level))
    print(f"No warnings with {' '.join(STRICT)}, from {', '.join(compilers)} at {levels}.\n")


def speed(_: int) -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from onnx.utils import extract_model
    from paceline.engines.onnx.runtime import open_session

    rows = []
    for name, kind in TASKS.items():
        policy, observation = as_policy(random_policy(kind)), kind.observations.sample()
        policy.export_c("policy.h")
        policy.export_onnx("policy.onnx")
        # ONNX Runtime would also work out the probabilities and the value, which C does not.
        extract_model("policy.onnx", "action.onnx", ["obs"], ["action"])
        session = open_session(Path("action.onnx").read_bytes())
        calls = {
            "act": partial(policy.act, observation),
            "onnx": partial(session.run, ["action"], {"obs": observation[None]}),
        }
        times = {key: [] for key in ("gcc", "clang", *calls)}
        for compiler in ("gcc", "clang"):
            build(compiler, *NATIVE, "-I.", SOURCES / "speed.c", "-o", compiler, "-lm")
        for _round in range(5):
            for compiler in ("gcc", "clang"):
                times[compiler].append(float(subprocess.check_output(f"./{compiler}")) / 1000)
            for key, call in calls.items():
                times[key].append(timeit(call, number=10_000) * 100)
        gcc, clang, act, onnx = map(median, times.values())
        ratios = (f"{other / max(gcc, clang):.1f}" for other in (act, onnx))
        rows.append([name, *(f"{time:.2f}" for time in (gcc, clang, act, onnx)), *ratios])
    header = ["Spaces", "gcc", "clang", "policy.act", "ONNX Runtime", "act / C", "ONNX / C"]
    print_table(header, rows, "Microseconds a call; the ratios are to the slower compiler")


def cortex(_: int) -> None:
    rows = []
    libraries = {"newlib-nano": ["--specs=nano.specs"], "newlib": []}
    for (name, kind), level, library in itertools.product(TASKS.items(), ("-Os", "-O2"), libraries):
        state = random_policy(kind)
        policy, cases = as_policy(state), np.array([case for case, _ in situations(state, 200)])
        policy.export_c("policy.h")
        Path("cases.bin").write_bytes(np.uint32(len(cases)).tobytes() + cases.tobytes())
        build(
            *("arm-none-eabi-gcc", *CORTEX, level, *STRICT, "-I.", SOURCES / "firmware.c"),
            *("-nostartfiles", "-T", SOURCES / "firmware.ld", "-Wl,--gc-sections"),
            *(*libraries[library], "-o", "firmware.elf", "-lm"),
        )
        sizes = subprocess.check_output(["arm-none-eabi-size", "firmware.elf"], text=True)
        text, data, bss = map(int, sizes.splitlines()[1].split()[:3])
        *actions, stack = emulate("firmware.elf", "cases.bin")
        expected = np.ravel([policy.act(case) for case in cases])
        error = np.abs(np.uint32(actions).view(np.float32) - expected).max()
        figures = (f"{size:,}" for size in (text + data, data + bss + stack, stack))
        rows.append([f"{name}, {level}, {library}", *figures, f"{error:.0e}"])
    header = ["Spaces", "Flash", "RAM", "Of that, stack", "Largest error"]
    print_table(header, rows, "Bytes of a whole program for a Cortex-M4, run under QEMU")


def emulate(firmware: str, cases: str) -> list[int]:
    board = ["qemu-system-arm", "-M", "mps2-an386", "-nographic", "-semihosting", "-nic", "none"]
    files = ["-kernel", firmware, "-device", f"loader,file={cases},addr=0x20100000"]
    settings = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 60}
    printed = subprocess.run(board + files, check=True, **settings).stderr
    return [int(line, 16) for line in printed.splitlines() if len(line) == 8]


PARTS = {part.__name__: part for part in (agreement, warnings, speed, cortex)}
FLAGS = [
    flags.some_of("--parts", PARTS),
    flags.number("--observations", 10_000, "for each kind of policy"),
]


def main(parts: list[str], observations: int) -> None:
    for part in parts:
        PARTS[part](observations)
