"""What a Trainer accepts, its checkpoint holds. It refuses the rest, and the run goes on."""

import signal
from collections import Counter, OrderedDict, defaultdict
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from levels import Levels
from toys import Toy, saved_arrays, timeless, train

import paceline
from paceline import PacelineError, Trainer

SMALL = {"steps": 160, "num_envs": 2, "rollout_len": 16, "actors": 0, "quiet": True}


class Holder(Toy):
    held = ()

    def hold(self, value):
        self.held = (*self.held, value)

    def shown(self):
        return [repr(value) for value in self.held]

    def lengths(self):
        return [len(value) for value in self.held]


def test_values_come_back_from_a_checkpoint_with_their_types():
    values = [
        *(np.arange(3, dtype=kind) for kind in (">f8", ">i2", "<u8", "f2")),
        np.zeros((0, 2), ">f4"),
        np.array(3.5),
        np.arange(6).reshape(2, 3).T,
        (np.float32(0.1), np.bool_(True), float("nan"), -0.0, 2**200, "\udc80"),
        {(1, None): {2}, "$array": 1, np.int8(3): []},
        [OrderedDict(b=1, a=2), Counter("aab"), defaultdict(list, a=[1])],
        torch.arange(3),
    ]
    with Trainer(Holder, out="run", **SMALL) as trainer:
        next(iter(trainer))
        for value in values:
            trainer.call_envs("hold", value)
        expected = list(map(repr, values))
        values[0][:] = 9
    with Trainer.resume("run", env=Holder) as trainer:
        assert trainer.call_envs("shown") == [expected] * 2


def test_a_value_longer_than_the_header_of_a_file_may_be_is_held():
    text = "\0" * 15_000_000  # each takes seven bytes there
    with Trainer(Holder, out="run", **SMALL | {"num_envs": 1}) as trainer:
        trainer.call_envs("hold", text)
    with Trainer.resume("run", env=Holder) as trainer:
        assert trainer.call_envs("lengths") == [[len(text)]]


def test_what_a_checkpoint_would_change_is_refused_and_the_run_goes_on():
    unfit = [
        np.ma.masked_array([1, 2], [0, 1]),
        np.zeros(2, [("a", "f4")]),
        np.zeros(2, complex),
        10**5000,
        chr(0xD83D) + chr(0xDE00),
        defaultdict(lambda: 1),
        torch.zeros(2, dtype=torch.bfloat16),
        torch.zeros(2).to_sparse(),
        *([np.zeros(2, np.longdouble)] if np.dtype(np.longdouble).itemsize > 8 else []),
    ]
    with Trainer(Holder, out="run", **SMALL) as trainer:
        next(iter(trainer))
        for value in unfit:
            with pytest.raises(PacelineError, match="must fit in a checkpoint"):
                trainer.call_envs("hold", value)
        for columns in ({"a": 10**400}, {"\udc80": 1}, {"a" * 10**6: 1}, {"a": np.ma.masked}):
            with pytest.raises(PacelineError, match="log takes"):
                trainer.log(**columns)
        with pytest.raises(PacelineError, match="Give a value"):
            trainer.set(gamma="auto")
        trainer.log(Large=1e300, Whole=10**300)
    run = paceline.resume("run", env=Holder)
    assert saved_arrays(run) == saved_arrays(train(Holder, **SMALL))
    assert run.history[-1]["Whole"] == 10**300


def test_a_state_that_no_checkpoint_can_hold_is_refused_at_the_first_update():
    class Hoards(paceline.Algorithm):
        def save_state(self):
            return object()

    rows = []
    with pytest.raises(PacelineError, match=r"save_state\(\) returns must fit"):
        train(Toy, algo=Hoards, callback=rows.append)
    assert not rows


def steer(trainer, stop=None, *, within=True):
    """Returns the updates whose bodies ran to their ends. `stop` comes in the middle of one."""
    finished = []
    try:
        with trainer if within else nullcontext():
            trainer.call_envs("level")
            for row in trainer:
                trainer.call_envs("raise_level")
                if stop and row["Epoch"] == 3:
                    stop()
                trainer.call_envs("raise_level", 2)
                trainer.set(lr=0.01 / row["Epoch"])
                trainer.log(Stage=row["Epoch"])
                finished.append(row["Epoch"])
    except (KeyboardInterrupt, SystemExit, ZeroDivisionError):
        assert stop
    else:
        assert not stop
    return finished


def signals(*numbers):
    return lambda: [signal.raise_signal(number) for number in numbers]


@pytest.mark.parametrize(
    ("stop", "within", "lag", "last"),
    [
        (signals(signal.SIGTERM), True, 0, 3),
        (signals(signal.SIGINT), True, 1, 3),
        (signals(signal.SIGINT, signal.SIGINT), True, 0, 2),
        (signals(signal.SIGTERM), False, 0, 2),
        (lambda: 1 / 0, True, 1, 2),
    ],
    ids=["SIGTERM", "Ctrl-C", "Ctrl-C twice", "without with", "exception"],
)
def test_every_update_gets_its_whole_body_once(stop, within, lag, last):
    unbroken, stopped = (Trainer(Levels, max_lag=lag, **SMALL) for _ in range(2))
    steer(unbroken)
    before = steer(stopped, stop, within=within)
    after = steer(resumed := Trainer.resume(stopped.run.path, env=Levels, quiet=True))
    assert (before[-1], before + after) == (last, [1, 2, 3, 4, 5])
    assert saved_arrays(resumed.run) == saved_arrays(unbroken.run)
    assert timeless(resumed.run) == timeless(unbroken.run)


def test_the_calls_of_a_body_that_failed_stay_unless_it_is_run_again():
    steer(Trainer(Levels, out="run", **SMALL), lambda: 1 / 0)
    with Trainer.resume("run", env=Levels) as trainer:
        assert [row["Epoch"] for row in trainer] == [3, 4, 5]
        assert trainer.call_envs("level") == [7, 7]
