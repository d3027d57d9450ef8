"""The functions that start and resume a run. Each runs a Trainer's loop to its end."""

from typing import Any

from paceline.data.storage import PathLike
from paceline.training.loop import Callback, check_callback
from paceline.training.run import Run
from paceline.training.trainer import Trainer


def train(
    env: Any = None,
    *,
    config: PathLike | None = None,
    callback: Callback | None = None,
    **options: Any,
) -> Run:
    """Train a policy, and save the run in a new folder.

    `env` is a registered id, `module:id`, `module:factory`, `file.py:factory`, a callable, or one
    environment. `options` are listed in docs/options.md, and win over those in the TOML file
    `config`. `callback` gets each new row of the history; returning False stops the run with a
    checkpoint.
    """
    check_callback(callback)
    return _finish(Trainer(env, config=config, **options), callback)


def resume(
    run: PathLike, *, env: Any = None, callback: Callback | None = None, **options: Any
) -> Run:
    """Carry a run on from its newest good checkpoint, to its planned `steps` or a new total.

    Pass again whichever of `env`, `model`, `algo` and `opponents` was a Python object. The run's
    config.toml names code to import, so resume only runs that you would trust as scripts.
    """
    check_callback(callback)
    return _finish(Trainer.resume(run, env=env, **options), callback)


def _finish(trainer: Trainer, callback: Callback | None) -> Run:
    trainer._loop.run(callback)
    return trainer.run
