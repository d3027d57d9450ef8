"""Tasks that had no part in choosing Paceline's defaults. Run them to check, and never to tune."""

from benchmarks.applied.set_aside import bidding, heating
from benchmarks.applied.task import Task

SET_ASIDE: dict[str, Task] = {"bidding": bidding.TASK, "heating": heating.TASK}
