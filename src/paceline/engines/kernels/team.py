"""How the threads of one kernel share its numbered tasks, without the GIL and without locks.

    task = claim(counters, after)
    while task != NO_TASK:
        ...
        finish(counters)
        task = claim(counters, after)

Tasks begin in order, and a task begins only when `after[task]` tasks have finished. A thread waits
only for tasks that are already running, so the work gets done even if other threads never start.
"""

import sys
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from paceline.engines.base import Indices
from paceline.runtime.jit import inner

NO_TASK = -1
_CLAIMED, _FINISHED = 0, 1
_YIELD = "SwitchToThread" if sys.platform == "win32" else "sched_yield"


def new_counters() -> Indices:
    """Return the numbers of claimed and finished tasks, which the threads of one call share."""
    return np.zeros(2, np.int64)


@inner
def claim(counters: Indices, after: Indices) -> int:
    """Wait until the next task may begin, and return its number; or NO_TASK if none is left."""
    while True:
        task: int = _load(counters, _CLAIMED)
        if task == len(after):
            return NO_TASK
        if _load(counters, _FINISHED) < after[task]:
            _yield()
        elif _advance(counters, _CLAIMED, task):
            return task


@inner
def finish(counters: Indices) -> None:
    while not _advance(counters, _FINISHED, _load(counters, _FINISHED)):
        pass


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.gep(array.data, [arguments[1]])


def _atomic_load(_: Any, counters: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(_address(context, builder, signature, arguments), "acquire", 8)

    return types.int64(counters, types.intp), generate


def _atomic_advance(_: Any, counters: Any, index: Any, value: Any) -> Any:
    """Add 1 to a counter if the counter still equals `value`. Returns whether it did."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, old = _address(context, builder, signature, arguments), arguments[2]
        outcome = builder.cmpxchg(address, old, builder.add(old, old.type(1)), "acq_rel", "acquire")
        return builder.extract_value(outcome, 1)

    return types.boolean(counters, types.intp, types.int64), generate


def _system_yield(_: Any) -> Any:
    """Offer the core to another thread, which may hold the task that this thread waits for."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        kind = ir.FunctionType(ir.IntType(32), [])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, _YIELD), [])

    return types.void(), generate


_load, _advance, _yield = map(intrinsic, (_atomic_load, _atomic_advance, _system_yield))
