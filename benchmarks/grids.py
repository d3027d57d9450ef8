"""The grid model's rate of training on each engine, beside the cnn model's.

The task is MiniGrid's DoorKey-5x5, from its codes. It needs: pip install minigrid
"""

from functools import partial

from benchmarks.common import flags
from benchmarks.common.processes import calling, run
from benchmarks.common.rounds import in_rounds
from benchmarks.common.tables import print_rates
from benchmarks.contenders.ours import rate_of, train_quietly
from benchmarks.learning import minigrid_from_codes

FLAGS = [flags.ROUNDS, flags.seconds(3)]
# The first is the one that the others are compared with.
SETTINGS = [("grid", "torch"), ("grid", "fused"), ("cnn", "torch")]


def rate(model: str, engine: str, seconds: float) -> float:
    return rate_of(partial(train_quietly, minigrid_from_codes, model=model, engine=engine), seconds)


def main(rounds: int, seconds: float) -> None:
    trials = {
        ", ".join(setting): partial(run, *calling("grids:rate", *setting, seconds))
        for setting in SETTINGS
    }
    print_rates(in_rounds(trials, rounds))
