"""The tasks that defaults may be tuned on, by name. `set_aside` has the rest."""

from benchmarks.applied import (
    admission,
    autoscaling,
    battery,
    caching,
    dispatch,
    inventory,
    maintenance,
    pricing,
    routing,
)
from benchmarks.applied.task import Task

TASKS: dict[str, Task] = {
    "inventory": inventory.TASK,
    "battery": battery.TASK,
    "maintenance": maintenance.TASK,
    "admission": admission.TASK,
    "routing": routing.TASK,
    "autoscaling": autoscaling.TASK,
    "pricing": pricing.TASK,
    "dispatch": dispatch.TASK,
    "caching": caching.TASK,
}
