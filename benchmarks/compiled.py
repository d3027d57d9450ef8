"""The guide's simulator in Python and compiled: the rate of training, and the time to compile."""

import time
from functools import partial

import paceline

from benchmarks import ROOT
from benchmarks.common import flags
from benchmarks.common.processes import calling, run
from benchmarks.common.rounds import in_rounds, median_and_range
from benchmarks.common.tables import print_rates
from benchmarks.contenders.ours import rate_of, train_quietly

FLAGS = [flags.ROUNDS, flags.seconds(2)]
FORMS = {"in Python": "inventory", "compiled": "compiled_inventory"}
SETTINGS = {"defaults": {}, "4 epochs": {"epochs": 4, "num_envs": 64, "minibatch_size": 512}}


def rate(form: str, setting: str, seconds: float) -> float:
    env = f"{ROOT}/examples/{FORMS[form]}.py:Inventory"
    return rate_of(partial(train_quietly, env, steps=2_900_000, **SETTINGS[setting]), seconds)


def compile_seconds() -> float:
    """Of a first reset and step, in a new process that has loaded Paceline's own kernels."""
    from examples.compiled_inventory import Inventory

    paceline.train("CartPole-v1", steps=1, quiet=True)
    began, env = time.perf_counter(), Inventory()
    env.reset(seed=0)
    env.step(0)
    return time.perf_counter() - began


def main(rounds: int, seconds: float) -> None:
    for setting in SETTINGS:
        print(f"## With {setting}\n")
        trials = {
            form: partial(run, *calling("compiled:rate", form, setting, seconds)) for form in FORMS
        }
        print_rates(in_rounds(trials, rounds))
    times = [run(*calling("compiled:compile_seconds")) for _ in range(rounds)]
    print(f"Seconds to compile: {median_and_range(times, digits=2)}")
