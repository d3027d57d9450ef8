"""Fast actor-learner reinforcement learning."""

from paceline.acting.evaluation import Evaluation, evaluate
from paceline.acting.policy import Policy
from paceline.api import Run, load, resume, train
from paceline.errors import PacelineError
from paceline.learning.algorithms import Algorithm

__all__ = [
    "Algorithm",
    "Evaluation",
    "PacelineError",
    "Policy",
    "Run",
    "evaluate",
    "load",
    "resume",
    "train",
]
