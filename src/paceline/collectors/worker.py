"""The inside of an actor process."""

import ctypes
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from contextlib import closing, suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

from paceline.acting.actor import Actor
from paceline.collectors.pool import ActorFailedError
from paceline.collectors.shared_memory import SharedSlots
from paceline.errors import PacelineError
from paceline.rollout import Rollout
from paceline.weights import Weights

_PR_SET_PDEATHSIG = 1


def serve(
    connection: "Connection[Any, Any]",
    weights: SharedSlots,
    rollouts: SharedSlots,
    progress: SharedSlots,
) -> None:
    """Take a plan and a start, then answer each slot number with one rollout in that slot."""
    end_with_trainer()
    try:
        _collect_on_request(connection, weights, rollouts, progress)
    except Exception as error:
        failure = ActorFailedError(f"raised:\n{traceback.format_exc().rstrip()}")
        with suppress(OSError):  # the trainer is gone
            connection.send(error if isinstance(error, PacelineError) else failure)


def _collect_on_request(
    connection: "Connection[Any, Any]",
    shared_weights: SharedSlots,
    shared_rollouts: SharedSlots,
    progress: SharedSlots,
) -> None:
    counters = progress.views()[0][""]["counters"].data
    published = shared_weights.views()
    slots = [
        {policy: Rollout.from_arrays(arrays) for policy, arrays in slot.items()}
        for slot in shared_rollouts.views()
    ]

    def pulse(steps: int) -> None:
        counters[0] += 1
        counters[1] += steps

    def next_request() -> tuple[dict[str, Weights], dict[str, Rollout]]:
        slot = connection.recv()
        return {name: Weights.rebuild(w) for name, w in published[slot].items()}, slots[slot]

    plan, start = pickle.loads(connection.recv_bytes())  # from our own trainer
    weights, into = next_request()
    deciders = plan.warm_deciders(weights)
    pulse(0)
    with closing(Actor(plan, start, deciders, pulse)) as actor:
        while True:
            share = actor.collect(weights, into)
            # Only whole episodes that outgrew their slot travel through the pipe.
            outgrown = {name: r for name, r in share.rollouts.items() if r[0] is not into[name]}
            connection.send(replace(share, rollouts=outgrown))
            weights, into = next_request()


def end_with_trainer() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the trainer to handle
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    trainer = multiprocessing.parent_process()
    assert trainer is not None

    def watch() -> None:
        trainer.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    if sys.platform == "linux":  # this works even while an environment hangs on to the GIL
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
