"""What a run must be like to have several learners."""

import cloudpickle

from paceline.acting.actor import Plan
from paceline.config import Options
from paceline.errors import OptionError, require
from paceline.learning.algorithms import Algorithm


def check_group(plan: Plan, algorithm: Algorithm, options: Options) -> None:
    """Refuse what `options.learners` processes could not do."""
    learners = options.learners
    require("torch", "torch", f"Averaging the gradients of {learners} learners")
    if learners > options.num_envs:
        raise OptionError(
            f"{learners} learners cannot share {options.num_envs} environments. "
            "Lower learners or raise num_envs."
        )
    kind, _, index = options.device.partition(":")
    if kind not in ("cpu", "cuda") or (index and not index.isdigit()):
        raise OptionError(
            f"Several learners cannot use the device {options.device!r}. Use cpu or cuda."
        )
    if kind == "cuda" and options.ray_address is None:
        import torch

        if (missing := int(index or 0) + learners - torch.cuda.device_count()) > 0:
            raise OptionError(
                f"{learners} learners need a GPU each, from {options.device} on, and this machine "
                f"lacks {missing}. Lower learners, or use the device cpu."
            )
    try:
        cloudpickle.dumps((plan, algorithm, options))
    except Exception as error:
        raise OptionError(
            f"The environment, model or algorithm cannot be sent to a learner process: {error}. "
            "Create such objects where they are used, or set learners=1."
        ) from None
